//! The fault sweep: whichever call fails, the outcome is an error or a right result.
//!
//! `CUDA_TEST_FAULT_ROUNDS` sets how many random cases of each of the model's steps are swept.

mod hand_overs;
mod jobs;
mod mappings;
mod sweep;
mod thin;

use std::pin::pin;
use std::task::{Context as TaskContext, Waker};

use anyhow::{Context, Result, ensure};
use cuda_copy::{Queue, QueueOptions};
use cuda_copy_tests::routes::{Route, Routes};
use cuda_copy_tests::threads::block_on;
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;
use fastrand::Rng;

use self::sweep::{Fault, Trial, expect_fault, sweep};
use crate::model::program::{OPS, Setup, Step};
use crate::model::setting;
use crate::model::world::{Machine, QUEUES, World};
use crate::queue::exact::published::{RELEASES, Release};
use crate::queue::random_transfers::{Twist, check};
use crate::queue::support::{PLANNED, WAYS, Way};

/// Sweeps a whole life: opening the device, `job`, and teardown.
fn sweep_job(profile: Profile, way: Way, job: impl Fn(&Queue) -> Result<()>) -> Result<()> {
    sweep(profile, |trial| {
        let platform = way(trial.env).platform();
        let open = || -> Result<Queue> {
            let options = QueueOptions::new().workers(2).large_from(256);
            let options = options.chunk_size(256).staging_cap(512);
            Ok(options.open(&platform.device(0)?)?)
        };
        trial.arm();
        let queue = trial.judge(open())?;
        if let Some(queue) = &queue {
            trial.judge(job(queue))?;
        }
        match (trial.has_struck(), trial.fault, queue) {
            (false, ..) | (true, Fault::Sticky, None) => Ok(()),
            (true, Fault::Sticky, Some(queue)) => trial.expect_dead(&queue),
            (true, _, queue) => job(&queue.map_or_else(open, Ok)?).context("the second try"),
        }
    })
}

fn the_main_job_survives_any_failure(_: &Env) -> Result<()> {
    [Profile::Cuda13, Profile::Cuda12_0, Profile::NoMemoryPools]
        .into_iter()
        .try_for_each(|profile| sweep_job(profile, PLANNED, jobs::upload_multiply_and_read))
}

fn detours_round_cublas_survive_any_failure(_: &Env) -> Result<()> {
    (RELEASES.into_iter()).try_for_each(|it| {
        sweep_job(
            it.profile(),
            Env::through_cublas,
            jobs::multiply_round_faults,
        )
    })
}

fn scalars_on_the_device_survive_any_failure(_: &Env) -> Result<()> {
    // On the first, long sums go to cuBLASLt. The second leaves batches to cuBLAS.
    [[13, 1, 0], [13, 8, 0]]
        .into_iter()
        .try_for_each(|version| {
            let profile = Release(version, (9, 0), false).profile();
            sweep_job(
                profile,
                Env::through_cublas,
                jobs::multiply_with_device_scalars,
            )
        })
}

fn the_panel_kernel_survives_any_failure(env: &Env) -> Result<()> {
    let routes = Routes::of(env).context("a simulator")?;
    jobs::multiply_in_panels(&Queue::new(&env.device())?)?;
    assert_eq!(routes.take(), Route::ALL[3..7]);
    sweep_job(Profile::Cuda13, PLANNED, jobs::multiply_in_panels)
}

/// With chunks of 256 bytes, these take scratch, the stream that feeds it, staging within pinned memory, and
/// batches that are sorted or split.
fn every_route_of_a_transfer_survives_any_failure(_: &Env) -> Result<()> {
    const LINES: [&str; 15] = [
        "write-pitched 100x3 pitch=4,5 layers=10",
        "read-pitched 100x3 pitch=4,5 layers=10",
        "pitched-device 100x3 pitch=4,5 layers=10",
        "pitched-up 100x3 pitch=4,5 layers=10",
        "pitched-up 289x1 pitch=2,9 layers=17",
        "pitched-down 100x3 pitch=3,5 layers=10",
        "pitched-down 289x1 pitch=2,2 layers=17",
        "pitched-host 100x3 pitch=4,5",
        "write-many 8x32 pitch=64,32",
        "download-many 8x32 pitch=32,64",
        "blocks-up 3x16384 pitch=16384,32768",
        "blocks-down 6x1024 pitch=1024,2048",
        "write-as 300x1 types=F32,U8 seed=1",
        "read-as 150x1 types=F16,F32",
        "fill 9x72 seed=1",
    ];
    LINES.into_iter().try_for_each(|line| {
        let draw = line.parse()?;
        sweep_job(Profile::Cuda13, PLANNED, |queue| {
            check(queue, draw, Twist::Plain)
        })
        .context(line)
    })
}

fn a_warm_up_that_succeeds_leaves_no_kernel_to_load(_: &Env) -> Result<()> {
    sweep(Profile::Cuda13, |trial| {
        let options = QueueOptions::new().chunk_size(256).staging_cap(512);
        let queue = options.open(&trial.env.platform().device(0)?)?;
        let sim = trial.env.expect_sim();
        trial.arm();
        let outcome = queue.warm_up();
        trial.disarm();
        if trial.judge(outcome.map_err(Into::into))?.is_some() && trial.fault != Fault::Sticky {
            let loads = sim.calls_to("cuModuleLoadDataEx");
            queue.warm_up()?;
            ensure!(sim.calls_to("cuModuleLoadDataEx") == loads);
        }
        Ok(())
    })
}

macro_rules! job_sweeps {
    ($way:expr; $($test:ident: $job:ident on $($profile:ident),+;)*) => {
        $(fn $test(_: &Env) -> Result<()> {
            [$(Profile::$profile),+].into_iter().try_for_each(|on| sweep_job(on, $way, jobs::$job))
        })*
        register! { sim: [$($test),*] }
    };
}

job_sweeps! {
    PLANNED;
    queries_survive_any_failure: ask_about_the_device on Cuda13;
    warming_up_survives_any_failure: warm_up on Cuda13;
    products_survive_any_failure: multiply_by_every_route on Cuda13, Cuda12_0;
    fused_products_survive_any_failure: multiply_fused on Cuda13;
    products_with_indices_survive_any_failure: multiply_by_indices on Cuda13;
    detours_survive_any_failure: overtake_on_the_link on Cuda13;
    graphs_survive_any_failure: capture_and_replay on Cuda13, NoMemoryPools;
    checkpoints_survive_any_failure: load_and_save on Cuda13;
    futures_survive_any_failure: await_results on Cuda13;
    modules_survive_any_failure: load_launch_and_unload on Cuda13;
    foreign_memory_survives_any_failure: trade_memory_with_other_code on Cuda13, NoMemoryPools;
    vectors_survive_any_failure: pin_vectors on RegisteredMemory;
    reclaiming_survives_any_failure: run_out_of_memory on Cuda13, NoMemoryPools, RegisteredMemory;
    peer_access_survives_any_failure: copy_to_a_peer on TwoGpus;
}

job_sweeps! {
    Env::through_cublas;
    pointer_tables_survive_any_failure: upload_multiply_and_read on Cuda13;
    two_levels_survive_any_failure: multiply_two_levels on Cuda13;
    graphs_with_a_workspace_survive_any_failure: capture_and_replay on Cuda13, NoMemoryPools;
    blas_handles_survive_any_failure: multiply_on_passing_streams on Cuda13;
}

/// Fails a call within one step, on buffers that other queues have just written.
fn fail_within(trial: &mut Trial<'_>, way: Way, setup: &Setup, step: &Step) -> Result<()> {
    let mut world = World::new(Machine::open(&way(trial.env).platform())?, setup)?;
    world.prepare(step)?;
    trial.arm();
    let outcome = world.apply(step);
    trial.disarm();
    let failed = trial.judge(outcome)?.is_none();
    if trial.fault == Fault::Sticky && trial.has_struck() {
        return trial.expect_dead(&world.around.lanes[step.queue].queue);
    }
    if failed {
        // Whatever the step did enqueue must be fenced, against a read and against a free.
        match trial.fault {
            Fault::Unknown => world.accept_contents()?,
            _ => world.drop_buffers()?,
        }
        world.step(step).context("the second try")?;
    }
    world.verify()
}

fn every_step_of_the_model_survives_any_failure(_: &Env) -> Result<()> {
    let mut rng = Rng::with_seed(0);
    for round in 0..setting("CUDA_TEST_FAULT_ROUNDS", 2)? as usize {
        for (index, &op) in OPS.iter().enumerate() {
            let profile = Profile::ALL[(index + 2 * round) % Profile::ALL.len()];
            let setup = Setup {
                batch_copy: rng.bool(),
                peer_access: true,
                retire_budget: if rng.bool() { 0 } else { 1 << 20 },
                queue_seeds: [(); QUEUES].map(|()| rng.u32(..)),
            };
            let step = Step {
                op,
                queue: 0,
                slots: [0, 1, 2],
                seed: rng.u32(..),
            };
            let is_planned = matches!(
                op.name,
                "gemm" | "gemm_batched" | "gemm_long_sums" | "gemm_strided"
            );
            for (at, &way) in WAYS[..1 + usize::from(is_planned)].iter().enumerate() {
                sweep(profile, |trial| fail_within(trial, way, &setup, &step))
                    .with_context(|| format!("{step:?}, way {at}"))?;
            }
        }
    }
    Ok(())
}

fn a_fault_reaches_every_wait_for_earlier_work(env: &Env) -> Result<()> {
    let (sim, queue) = (env.expect_sim(), Queue::new(&env.device())?);
    let hold = env.hold(queue.stream());
    let mut buffer = queue.alloc::<u32>(64)?;
    let fence = queue.fill(&mut buffer, 1)?;
    let download = queue.download(&buffer)?;
    let pinned = queue.copy_to(cuda_copy::Space::Pinned, &buffer)?;
    let mut asleep = pin!(fence.clone().into_future());
    let first_poll = (asleep.as_mut()).poll(&mut TaskContext::from_waker(Waker::noop()));
    ensure!(first_poll.is_pending());

    sim.fault();
    drop(hold);
    let waits = [
        block_on(asleep),
        fence.wait(),
        fence.is_ready().map(drop),
        block_on(fence),
        download.is_ready().map(drop),
        download.clone().wait().map(drop),
        block_on(download).map(drop),
        buffer.is_ready().map(drop),
        pinned.view().map(drop),
        queue.to_vec(&buffer).map(drop),
    ];
    waits.into_iter().try_for_each(expect_fault)
}

register! {
    sim: [
        the_main_job_survives_any_failure,
        detours_round_cublas_survive_any_failure,
        scalars_on_the_device_survive_any_failure,
        the_panel_kernel_survives_any_failure,
        every_route_of_a_transfer_survives_any_failure,
        a_warm_up_that_succeeds_leaves_no_kernel_to_load,
        every_step_of_the_model_survives_any_failure,
        a_fault_reaches_every_wait_for_earlier_work,
    ],
}
