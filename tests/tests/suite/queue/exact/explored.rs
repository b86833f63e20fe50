//! The calls that the benchmark's explorer draws, as jobs.

use anyhow::{Result, anyhow};
use cuda_copy::{Queue, bf16, f16};
use cuda_copy_tests::data::MIB;
use cuda_copy_tests::draws::{self, Draw, Family, Type};
use cuda_copy_tests::product::Product;
use cuda_copy_tests::{Env, register};
use fastrand::Rng;

use super::job::{Call, Job};
use super::store::{Spacing, Store};
use super::tensors::{self, Tensor, TensorJob};
use super::{for_each_seed, types};
use crate::gemm_indices::case::Case;
use crate::model::setting;

fn store(draw: &Draw, product: &Product, operand: usize) -> Store {
    let count = if draw.spacing.is_mixed() {
        1
    } else {
        draw.matrices(operand)
    };
    let (lines, pitch) = (product.lines(operand)[0], product.pitch(operand));
    // Each slot of a list starts at a multiple of 16 bytes.
    let suits = |gap: &usize| {
        !draw.spacing.is_listed()
            || ((lines + gap) * pitch * draw.element.size()).is_multiple_of(16)
    };
    let gap = (0..8)
        .find(suits)
        .expect("eight lines make a multiple of 16 bytes");
    Store {
        offset: product.starts[operand],
        spacing: Spacing::Stacked { pitch, gap },
        ..Store::dense(count, product.shape(operand), product.is_row_major(operand))
    }
}

fn job(draw: &Draw, seed: u32) -> Job {
    let types = match draw.element {
        Type::F16 => types::F16,
        Type::Bf16 => types::BF16,
        Type::F32 => types::F32,
        Type::F64 => types::F64,
        Type::C64 => types::C64,
        Type::C128 => types::C128,
    };
    let call = match draw.spacing {
        draws::Spacing::Single => Call::Single,
        spacing if spacing.is_listed() => Call::Listed,
        _ => Call::Even,
    };
    let shapes = draw.shapes().take(if draw.spacing.is_mixed() {
        draw.count
    } else {
        1
    });
    Job {
        seed: seed.into(),
        runs: shapes
            .map(|product| [0, 1, 2].map(|it| store(draw, &product, it)))
            .collect(),
        beta: draw.adds.into(),
        conjugated: draw.product.conjugated,
        ..Job::new(types, call, 1, [1; 3])
    }
}

fn check_with_indices(draw: &Draw, queue: &Queue) -> Result<()> {
    let (mut lists, mnk) = (draw.lists().into_iter(), draw.product.mnk);
    let mut case = match (lists.next(), lists.next()) {
        (Some(left), Some(right)) => {
            Case::indexed(mnk, draw.choice.pool, [left, right], lists.next())
        }
        (ids, _) => Case::routed(mnk, draw.count, ids.unwrap_or_default()),
    };
    for (operand, store) in case.stores.iter_mut().enumerate() {
        *store = Store::dense(store.count, store.shape, draw.product.is_row_major(operand));
    }
    case.beta = draw.adds.into();
    match draw.element {
        Type::F16 => case.check::<f16, f16>(queue),
        Type::Bf16 => case.check::<bf16, bf16>(queue),
        Type::F32 => case.check::<f32, f32>(queue),
        Type::F64 => case.check::<f64, f64>(queue),
        Type::C64 | Type::C128 => unreachable!("those are jobs of tensors"),
    }
}

/// For a draw that is no list. Indexed sums get as many matrices in each operand.
pub fn tensor_job(draw: &Draw, seed: u32) -> TensorJob {
    let (mut even, mut call) = (*draw, tensors::Call::Batched([0; 2]));
    if draw.spacing.has_indices() {
        (even.spacing, even.count, call) = (
            draws::Spacing::Even,
            draw.matrices(2),
            tensors::Call::Indexed(draw.lists()),
        );
    }
    let tensor = |it: usize| {
        let [shape, strides] = even.tensor(it);
        Tensor {
            offset: draw.product.starts[it],
            shape,
            strides,
            is_conjugated: it < 2 && draw.product.conjugated[it],
        }
    };
    TensorJob {
        seed: seed.into(),
        element: draw.element,
        widens: false,
        tensors: [0, 1, 2].map(tensor),
        scalars: [1.0, draw.adds.into()].map(Into::into),
        call,
        is_replayed: false,
    }
}

/// Takes the families in turn. Each draw fills between 1/64 of `most_bytes` and all, so that counts vary.
fn sweep(env: &Env, threads: usize, most_bytes: usize, seeds: std::ops::Range<u32>) -> Result<()> {
    for_each_seed(&env.device(), threads, seeds, |seed, [queue, _]| {
        let bytes = most_bytes as f64 / 64_f64.powf(Rng::with_seed(seed.into()).f64());
        let families = Family::ALL.len() as u32;
        let family = Family::ALL[(seed % families) as usize];
        // The references for indices and for tensors are slow ones.
        let share = if matches!(
            family,
            Family::Routed | Family::Skewed | Family::Indexed | Family::ComplexOthers
        ) {
            16
        } else {
            1
        };
        let draw = family.draw(0, seed / families, bytes as usize / share);
        let is_plain = !draw.element.is_complex()
            && (draw.spacing.suits_cublas() || draw.spacing.has_indices());
        let outcome = match draw.spacing.has_indices() {
            _ if !is_plain && !draw.spacing.is_listed() => tensor_job(&draw, seed).check(queue),
            true => check_with_indices(&draw, queue),
            false => job(&draw, seed).check(queue),
        };
        // The line stands in for the job's own description, which lists every shape.
        outcome.map_err(|error| anyhow!("seed {seed}, `{draw}`: {}", error.root_cause()))
    })
}

fn the_explorers_draws_are_exact(env: &Env) -> Result<()> {
    let (threads, bytes, draws) = match env.sim() {
        Some(_) => (1, 64 << 10, 600),
        None => (12, 8 * MIB, 3000),
    };
    let first = setting("CUDA_TEST_FIRST_DRAW", 0)?;
    sweep(
        env,
        threads,
        bytes,
        first..first + setting("CUDA_TEST_DRAWS", draws)?,
    )
}

/// Short enough for compute-sanitizer, whose race check runs the tests with `gemm_` in their names.
fn small_gemm_draws_of_every_family_are_exact(env: &Env) -> Result<()> {
    let bytes = if env.sim().is_some() {
        16 << 10
    } else {
        512 << 10
    };
    sweep(env, 1, bytes, 1_000_000..1_000_156)
}

register! {
    long: [the_explorers_draws_are_exact],
    both: [small_gemm_draws_of_every_family_are_exact],
}
