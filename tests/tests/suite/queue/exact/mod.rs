//! Products of small integers, whose sums are exact: a seeded sweep, and cuBLAS's published faults.
//!
//! `CUDA_TEST_DRAWS` sets the length of the sweep, and `CUDA_TEST_FIRST_DRAW` the seed that it starts at.

mod draw;
mod explored;
mod fallbacks;
pub mod job;
mod posing;
pub mod published;
pub mod store;
mod tensors;
pub mod types;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use cuda_copy::{Device, Queue, QueueOptions};
use cuda_copy_kernels::gemm::{IMAGES, Input};
use cuda_copy_tests::{Env, register};

use self::draw::{Limits, draw};
use self::published::Release;
use self::tensors::TensorJob;
use super::support::{in_parallel, on};
use crate::model::setting;

impl Limits {
    fn of(device: &Device, is_simulated: bool) -> Result<Self> {
        let (threads, elements, work) = match is_simulated {
            true => (1, 20_000, 200_000),
            false => (12, 1 << 22, 1 << 33),
        };
        let version = cuda_rt::cublas::version(device.platform().libraries())?;
        Ok(Self {
            threads,
            elements,
            work,
            longest_sum: 100_000,
            span: (device.total_memory()? / 3 * 2).min(25 << 30),
            has_8_bit_floats: device.abilities().compute_capability >= (8, 9),
            has_integers: version >= [13, 0, 2],
            has_scale_vectors: device.abilities().compute_capability.0 == 9
                && version >= [12, 9, 0],
        })
    }
}

/// Runs the job of each seed. One in three is of tensors with any strides.
fn sweep(device: &Device, limits: Limits, seeds: Range<u32>) -> Result<()> {
    let far_turn = Mutex::new(());
    for_each_seed(device, limits.threads, seeds, |seed, queues| {
        if seed % 3 == 2 {
            // Its reference makes every multiplication.
            let (elements, work) = (limits.elements.min(1 << 20), limits.work.min(1 << 23));
            return TensorJob::draw(seed.into(), elements, work).check(&queues[0]);
        }
        let (job, is_far) = draw(seed.into(), limits);
        let _turn = is_far.then(|| far_turn.lock());
        job.check(&queues[usize::from(job.tf32)])
    })
}

/// `check` gets a queue without TF32, and one with. A failure does not end the sweep, so that one run
/// shows several.
fn for_each_seed(
    device: &Device,
    threads: usize,
    seeds: Range<u32>,
    check: impl Fn(u32, &[Queue; 2]) -> Result<()> + Sync,
) -> Result<()> {
    let failures = Mutex::new(Vec::new());
    in_parallel(0..threads, |thread| {
        let open = |tf32| QueueOptions::new().tf32(tf32).open(device);
        let queues = [open(false)?, open(true)?];
        for seed in seeds.clone().skip(thread).step_by(threads) {
            if let Err(error) = check(seed, &queues) {
                let mut failures = failures.lock().unwrap();
                failures.push(format!("{error:#}"));
                if failures.len() >= 20 {
                    break;
                }
            }
        }
        Ok(())
    })?;
    let failures = failures.into_inner()?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    println!("{} draws are exact", seeds.len());
    Ok(())
}

/// Takes the first number of draws on the simulator, and the second on a GPU.
fn sweep_as_set(env: &Env, [simulated, real]: [u32; 2]) -> Result<()> {
    let is_simulated = env.sim().is_some();
    let first = setting("CUDA_TEST_FIRST_DRAW", 0)?;
    let draws = setting(
        "CUDA_TEST_DRAWS",
        if is_simulated { simulated } else { real },
    )?;
    let limits = Limits::of(&env.device(), is_simulated)?;
    sweep(&env.device(), limits, first..first + draws)
}

fn random_products_of_small_integers_are_exact(env: &Env) -> Result<()> {
    sweep_as_set(env, [900, 60_000])
}

fn they_are_exact_through_cublas(env: &Env) -> Result<()> {
    sweep_as_set(env.through_cublas(), [450, 36_000])
}

fn they_are_exact_on_each_faulty_cublas(_: &Env) -> Result<()> {
    let draws = setting("CUDA_TEST_DRAWS", 100)?;
    (1..)
        .zip(published::RELEASES)
        .try_for_each(|(index, release)| {
            on(release.profile(), |env, _| {
                let limits = Limits::of(&env.device(), true)?;
                let first = index * draws;
                sweep(&env.device(), limits, first..first + draws / 5)?;
                sweep(&env.through_cublas().device(), limits, first..first + draws)
            })
        })
}

fn take_detours(release: Release, seeds: Range<u32>) -> Result<()> {
    let (device, Release(version, (major, _), _)) = (posing::device_with(release)?, release);
    let mut limits = Limits::of(&device, false)?;
    let mut jobs = published::other_triggers();
    jobs.retain(|it| limits.has_integers || !it.types.is_integer());
    // Without the detours for algorithm 66, the real one's faults would strike.
    match version >= [12, 6, 3] && major <= 11 {
        true => jobs.extend(published::triggers_of_algorithm_66()),
        false => (limits.longest_sum, limits.span) = (256, 0),
    }
    // Where that algorithm is ruled out, the real card may have no other for 8-bit floats.
    match major {
        10 | 11 => {
            limits.has_8_bit_floats = false;
            jobs.retain(|it| !it.types.is_narrow() || it.types.is_integer());
        }
        _ => published::add_and_apply_gelu(&Queue::new(&device)?)?,
    }
    jobs.iter()
        .try_for_each(|job| published::check(&device, job))?;
    sweep(&device, limits, seeds)
}

/// The simulator cannot show that the real cuBLAS takes the calls that a detour makes.
fn the_detours_for_other_releases_are_exact_on_this_cublas(_: &Env) -> Result<()> {
    let failure = |(index, release): (u32, Release)| {
        let outcome = take_detours(release, index * 100_000..index * 100_000 + 600);
        outcome.err().map(|error| format!("{release:?}: {error:#}"))
    };
    let failures = Vec::from_iter((1..).zip(published::RELEASES).filter_map(failure));
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// Short enough for compute-sanitizer, whose race check runs the tests with `gemm_` in their names.
fn small_gemm_draws_with_any_strides_are_exact(env: &Env) -> Result<()> {
    let launched = Arc::new(Mutex::new(BTreeSet::new()));
    let complex = IMAGES
        .iter()
        .filter(|it| it.kind.input().is_some_and(Input::is_complex));
    let complex = BTreeSet::from_iter(complex.map(|it| it.entry));
    for (sim, &entry) in env.sim().into_iter().cycle().zip(&complex) {
        let launched = launched.clone();
        sim.watch_kernel(entry, move |_| _ = launched.lock().unwrap().insert(entry));
    }
    for_each_seed(
        &env.device(),
        1,
        2_000_000..2_000_400,
        |seed, [queue, _]| TensorJob::draw(seed.into(), 12_000, 40_000).check(queue),
    )?;
    // The largest tile is for many sums.
    let many = "indexed c64 13x16x3 cj beta=1 indexed=3000 pool=3000 seed=1".parse()?;
    explored::tensor_job(&many, 0).check(&Queue::new(&env.device())?)?;
    assert!(
        env.sim().is_none() || *launched.lock().unwrap() == complex,
        "only {launched:?} ran"
    );
    Ok(())
}

register! {
    both: [small_gemm_draws_with_any_strides_are_exact],
    long: [random_products_of_small_integers_are_exact, they_are_exact_through_cublas],
    sim: [they_are_exact_on_each_faulty_cublas],
    huge: [the_detours_for_other_releases_are_exact_on_this_cublas],
}
