//! Which calls a batch of products becomes, and what it costs the host.

use std::iter::repeat_n;

use anyhow::{Context, Result};
use cuda_copy::sys::Library;
use cuda_copy::{ErrorKind, MatRef, Queue, QueueOptions, Space, bf16, f16};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::heap::bytes_allocated;
use cuda_copy_tests::routes::Routes;
use cuda_copy_tests::{Env, register};
use cuda_sim::{Failure, Profile, Sim};

use super::products::{Case, PLACEMENTS, Placement, check, for_every_type, of_shapes};
use super::support::*;

/// Too large for the uniform kernel, in any type.
const LARGE_SHAPE: [usize; 3] = [2, 168, 168];

/// The launches, and the single, strided, table and grouped cuBLAS calls, that `body` makes.
fn calls(sim: &Sim, body: impl FnOnce() -> Result<()>) -> Result<[u64; 5]> {
    let names: [&[&str]; 5] = [
        &["cuLaunchKernel"],
        &["cublasGemmEx", "cublasLtMatmul"],
        &["cublasGemmStridedBatchedEx"],
        &["cublasGemmBatchedEx"],
        &["cublasGemmGroupedBatchedEx"],
    ];
    let count = || names.map(|names| names.iter().map(|it| sim.calls_to(it)).sum::<u64>());
    let before = count();
    body()?;
    Ok(std::array::from_fn(|at| count()[at] - before[at]))
}

fn route(env: &Env, case: &Case) -> Result<[u64; 5]> {
    let queue = Queue::new(&env.device())?;
    let mut batch = case.upload::<f32, f32>(&queue)?;
    let found = calls(env.expect_sim(), || batch.multiply(&queue).map(drop))?;
    batch.verify(&queue).map(|()| found)
}

fn small_products_take_one_launch_and_never_load_cublas(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let mixed = of_shapes((0..90).map(|i| [1 + i % 32, 32 - i % 7, 1 + i % 5]));
    let uniform = PLACEMENTS.map(|placement| Case::new(70, [32, 5, 9], placement));
    for case in uniform.into_iter().chain([mixed]) {
        let case = Case {
            skew: [1, 2, 3],
            padding: 1,
            ..case
        };
        assert_eq!(route(env, &case)?, [1, 0, 0, 0, 0]);
        for_every_type!(check(&queue, &case));
    }
    assert!(!env.expect_sim().is_loaded(Library::Cublas));
    Ok(())
}

fn a_large_shape_takes_one_call_strided_if_evenly_spaced(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    assert_eq!(
        route(env, &Case::new(9, LARGE_SHAPE, Placement::Even))?,
        [0, 0, 1, 0, 0]
    );
    assert_eq!(
        route(env, &Case::new(9, LARGE_SHAPE, Placement::Scattered))?,
        [0, 0, 0, 1, 0]
    );
    Ok(())
}

fn large_shapes_share_the_grouped_call_or_take_one_each(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let mut case = of_shapes((1..=6).map(|m| [m, 8, LONG_SUM]).chain([[2; 3], [3; 3]]));
    assert_eq!(route(env, &case)?, [1, 0, 0, 0, 1]);
    case.column_major = [true; 3];
    assert_eq!(route(env, &case)?, [1, 0, 0, 0, 1]);
    on(Profile::Cuda12_0, |env, _| {
        assert_eq!(route(env.through_cublas(), &case)?, [1, 6, 0, 0, 0]);
        Ok(())
    })
}

fn misaligned_products_take_no_call_each(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (skew, mixed) = ([1; 3], of_shapes((1..=30).map(|m| [m, 3, LONG_SUM])));
    let uniform = Case::new(30, LARGE_SHAPE, Placement::Scattered);
    assert_eq!(route(env, &Case { skew, ..uniform })?, [2, 0, 0, 1, 0]);
    assert_eq!(route(env, &Case { skew, ..mixed })?, [2, 0, 0, 0, 1]);
    Ok(())
}

fn misaligned_products_need_no_scratch_when_memory_is_full(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (queue, pool) = (Queue::new(&env.device())?, env.device().pool(Space::Device));
    let case = Case {
        skew: [1; 3],
        ..Case::new(4, LARGE_SHAPE, Placement::Scattered)
    };
    let mut batch = case.upload::<f32, f32>(&queue)?;
    pool.set_cap(Some(pool.usage()?.live))?;
    assert_eq!(
        calls(env.expect_sim(), || batch.multiply(&queue).map(drop))?,
        [0, 4, 0, 0, 0]
    );
    pool.set_cap(None)?;
    batch.verify(&queue)
}

fn misaligned_shapes_take_a_call_each_and_no_other_without_our_kernels(env: &Env) -> Result<()> {
    env.expect_sim()
        .inject(Failure::every("cuModuleLoadDataEx"));
    let case = Case {
        skew: [1, 0, 0],
        ..of_shapes([4, 8, 12].map(|m| [m, 4, 4]))
    };
    assert_eq!(route(env, &case)?, [0, 3, 0, 0, 0]);
    Ok(())
}

fn products_that_share_an_operand_are_folded_into_one(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (queue, sim, [m, n, k]) = (Queue::new(&env.device())?, env.expect_sim(), LARGE_SHAPE);
    let (ones, mut c) = (
        queue.upload(&vec![bf16::ONE; k * n])?,
        queue.zeros::<f32>(12 * m * n)?,
    );
    let (rows, weights) = (
        ones.slice(..12 * m * k)?.matrices(m, k)?,
        ones.matrix(k, n)?,
    );
    let found = calls(sim, || {
        queue.gemm_batched(1.0, rows.clone(), [weights], 0.0, c.matrices_mut(m, n)?)?;
        let walked = Vec::from_iter(rows.clone());
        queue.gemm_batched(1.0, walked, [weights; 12], 1.0, c.matrices_mut(m, n)?)?;
        let transposes = c.matrices_mut(m, n)?.transpose();
        Ok(queue
            .gemm_batched(1.0, [weights], rows.transpose(), 1.0, transposes)
            .map(drop)?)
    })?;
    assert_eq!(found, [0, 3, 0, 0, 0]);
    same(&queue.to_vec(&c)?, &vec![3.0 * k as f32; 12 * m * n]);
    Ok(())
}

fn heads_that_share_keys_take_one_route_at_any_length(env: &Env) -> Result<()> {
    for found in score_heads(env)? {
        assert_eq!(found.iter().sum::<u64>(), 1, "{found:?}");
    }
    assert_eq!(score_heads(env.through_cublas())?, [[0, 0, 1, 0, 0]; 3]);
    Ok(())
}

/// The [`calls`] for each length and layout of the keys.
fn score_heads(env: &Env) -> Result<Vec<[u64; 5]>> {
    let (queue, mut found) = (Queue::new(&env.device())?, Vec::new());
    for (len, by_token) in [(256, true), (257, false), (257, true)] {
        let values =
            Vec::from_iter((0..3 * 128 * len).map(|at| f16::from_f32((at / (128 * len)) as f32)));
        let (keys, heads) = (queue.upload(&values)?, queue.upload(&[f16::ONE; 12 * 128])?);
        let keys = if by_token {
            keys.matrices(len, 128)?.transpose()
        } else {
            keys.matrices(128, len)?
        };
        let (keys, mut c) = (keys.flat_map(|key| [key; 4]), queue.zeros::<f16>(12 * len)?);
        let (a, out) = (heads.matrices(1, 128)?, c.matrices_mut(1, len)?);
        let multiply = || Ok(queue.gemm_batched(1.0, a, keys, 0.0, out).map(drop)?);
        found.push(calls(env.expect_sim(), multiply)?);
        let scores = (0..12 * len).map(|at| f16::from_f32((at / (4 * len) * 128) as f32));
        same(&queue.to_vec(&c)?, &Vec::from_iter(scores));
    }
    Ok(found)
}

fn gemm_takes_the_route_of_a_batch_of_one(env: &Env) -> Result<()> {
    let (queue, sim) = (Queue::new(&env.device())?, env.expect_sim());
    let routes = Routes::of(env).context("a simulator")?;
    for [m, n, k] in [[4; 3], [20_000, 2, 3], [2, 3, 1 << 16], [256; 3]] {
        let (a, b) = (queue.zeros::<f16>(m * k)?, queue.zeros::<f16>(k * n)?);
        let (a, b, mut c) = (a.matrix(m, k)?, b.matrix(k, n)?, queue.alloc::<f16>(m * n)?);
        let single = calls(sim, || {
            Ok(queue.gemm(1.0, a, b, 0.0, c.matrix_mut(m, n)?)?.wait()?)
        })?;
        let of_single = routes.take();
        let batched = calls(sim, || {
            let c = c.matrices_mut(m, n)?;
            Ok(queue.gemm_batched(1.0, [a], [b], 0.0, c)?.wait()?)
        })?;
        assert_eq!((single, of_single), (batched, routes.take()));
        assert_ne!(single, [0; 5]);
    }
    Ok(())
}

/// A walk over this many would outlast the test's time limit.
fn an_evenly_spaced_batch_is_not_walked(env: &Env) -> Result<()> {
    const COUNT: usize = 1 << 32;
    let (queue, sim) = (warm_queue(env)?, env.expect_sim());
    let (a, mut c) = (
        queue.alloc::<f16>(COUNT)?,
        queue.alloc::<f16>(COUNT - (1 << 20))?,
    );
    let (a, one) = (
        a.slice(..c.len())?.matrices(1, 1)?,
        a.slice(..1)?.matrix(1, 1)?,
    );
    let hold = env.hold(queue.stream());
    let (bytes, found) = bytes_allocated(|| {
        calls(sim, || {
            queue.gemm_batched(1.0, a.clone(), a.clone(), 0.0, c.matrices_mut(1, 1)?)?;
            queue.gemm_batched(1.0, Some(one), a.clone(), 0.0, c.matrices_mut(1, 1)?)?;
            queue.gemm_batched(
                1.0,
                a.clone(),
                repeat_n(one, a.len()),
                0.0,
                c.matrices_mut(1, 1)?,
            )?;
            Ok(())
        })
    });
    // The simulator would take as long to run them.
    sim.fault();
    drop(hold);
    assert_eq!(found?, [3, 0, 0, 0, 0]);
    assert!(bytes < 100_000, "{bytes} bytes were allocated");
    Ok(())
}

fn inputs_may_have_any_strides(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = Queue::new(&env.device())?;
        for (m, k, down, across) in [
            (23, 15, 0, 1),
            (23, 15, 150, 10),
            (160, 170, 1, 0),
            (160, 170, 1700, 10),
        ] {
            let values = Vec::from_iter((0..m * k * 10).map(|at| (at % 7) as f32));
            let (input, two) = (queue.upload(&values)?, queue.upload(&[2.0_f32])?);
            let a = |index| {
                MatRef::with_strides(input.slice(index..).unwrap(), m, k, down, across).unwrap()
            };
            let (b, mut c) = (
                MatRef::with_strides(&two, k, 1, 0, 0)?,
                queue.zeros::<f32>(10 * m)?,
            );
            queue.gemm_batched(1.0, (0..10).map(a), [b], 0.0, c.matrices_mut(m, 1)?)?;
            queue.gemm(1.0, a(9), b, 0.0, c.slice_mut(9 * m..)?.matrix_mut(m, 1)?)?;
            let sum = |at: usize| {
                (0..k)
                    .map(|i| 2.0 * values[at / m + at % m * down + i * across])
                    .sum()
            };
            same(
                &queue.to_vec(&c)?,
                &Vec::<f32>::from_iter((0..10 * m).map(sum)),
            );
        }
        Ok(())
    })
}

fn a_repeating_input_too_large_to_repack_is_out_of_memory(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (one, mut c) = (queue.upload(&[1.0_f64])?, queue.upload(&[7.0_f64; 90_000])?);
    let row = |k| MatRef::with_strides(&one, 300, k, 0, 0);
    let mut multiply =
        |a: MatRef<'_, f64>| queue.gemm(1.0, a, a.transpose(), 0.0, c.matrix_mut(300, 300)?);
    refused(
        multiply(row(i32::MAX as usize)?),
        ErrorKind::OutOfMemory,
        &[],
    );
    invalid(multiply(row(usize::MAX)?), &["at most 2147483647"]);
    same(&queue.to_vec(&c)?, &[7.0; 90_000]);
    Ok(())
}

fn without_our_kernels_other_strides_are_refused_with_the_reason(env: &Env) -> Result<()> {
    env.expect_sim()
        .inject(Failure::every("cuModuleLoadDataEx").code(221));
    let queue = Queue::new(&env.device())?;
    let (one, mut c) = (queue.upload(&[1.0_f32])?, queue.upload(&[7.0_f32; 4])?);
    let a = MatRef::with_strides(&one, 2, 2, 0, 0)?;
    let outcome = queue.gemm(1.0, a, a, 0.0, c.matrix_mut(2, 2)?);
    refused(
        outcome,
        ErrorKind::Unsupported,
        &["stride of 1", "JIT_COMPILER_NOT_FOUND"],
    );
    same(&queue.to_vec(&c)?, &[7.0; 4]);
    Ok(())
}

fn single_elements_in_reverse_order_are_a_legal_table_with_tf32(env: &Env) -> Result<()> {
    env.expect_sim()
        .inject(Failure::every("cuModuleLoadDataEx"));
    let queue = QueueOptions::new().tf32(true).open(&env.device())?;
    let (input, mut c) = (queue.upload(&[1.0_f32, 2.0, 3.0])?, queue.zeros::<f32>(3)?);
    let all = input.matrices(1, 1)?;
    queue.gemm_batched(1.0, all.clone().rev(), all, 0.0, c.matrices_mut(1, 1)?)?;
    same(&queue.to_vec(&c)?, &[3.0, 4.0, 3.0]);
    assert_eq!(env.expect_sim().calls_to("cublasGemmBatchedEx"), 1);
    Ok(())
}

fn an_alpha_of_zero_reads_no_input(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let queue = Queue::new(&env.device())?;
        let (nans, mut c) = (
            queue.upload(&[f32::NAN; 2 * LONG_SUM])?,
            queue.upload(&[1.0_f32; 8])?,
        );
        for sums in [[3, 3], [3, 4], [LONG_SUM; 2]] {
            let a = sums.map(|k| nans.slice(..2 * k).unwrap().matrix(2, k).unwrap());
            queue.gemm_batched(
                -0.0,
                a,
                a.map(|a| a.transpose()),
                2.0,
                c.matrices_mut(2, 2)?,
            )?;
        }
        same(&queue.to_vec(&c)?, &[8.0; 8]);
        Ok(())
    })
}

/// Each route has its tables, and some their scratch, freed or reused while the stream is held.
fn no_route_waits_once_warm_or_lets_go_of_its_memory(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        let (queue, other) = (warm_queue(env)?, warm_queue(env)?);
        queue.blas().warm_up()?;
        let cases = [
            Case::new(100, [3; 3], Placement::Scattered),
            Case::new(3000, [1; 3], Placement::Scattered),
            of_shapes((0..100).map(|i| [1 + i % 3, 2, 2])),
            of_shapes((1..=30).map(|m| [m, 3, LONG_SUM])),
            Case::new(3, LARGE_SHAPE, Placement::Scattered),
        ];
        let mut batches = Vec::new();
        for (seed, case) in (0..).zip(cases.iter().chain(&cases)) {
            batches.push(
                Case {
                    seed,
                    skew: [1; 3],
                    ..case.clone()
                }
                .upload::<f32, f32>(&other)?,
            );
        }
        let hold = env.hold(queue.stream());
        for batch in &mut batches {
            pending(env, &batch.multiply(&queue)?);
            drop((std::mem::take(&mut batch.a), std::mem::take(&mut batch.b)));
            other.upload(&[u64::MAX; 4000])?;
        }
        drop(hold);
        batches.iter().try_for_each(|batch| batch.verify(&other))
    })
}

/// A walk checks only the first of a run of like matrices, and another allocation must end the run.
fn a_late_product_in_its_own_buffers_is_fenced_too(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    for operand in 0..3 {
        let mut batch = Case::new(6, [4; 3], Placement::Separate).upload::<f32, f32>(&queue)?;
        queue.synchronize()?;
        let last = &mut [&mut batch.a, &mut batch.b, &mut batch.c][operand][5];
        let hold = hold_buffer(env, last)?;
        pending(env, &batch.multiply(&queue)?);
        for buffer in batch.a.iter().chain(&batch.b).chain(&batch.c) {
            pending(env, &buffer.fence()?);
        }
        drop(hold);
        batch.verify(&queue)?;
    }
    Ok(())
}

/// The second batch reuses a block whose own allocation has long passed.
fn scratch_is_not_given_back_while_products_use_it(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let queue = Queue::new(&env.device())?;
    for seed in 0..2 {
        let case = Case {
            seed,
            skew: [1; 3],
            ..of_shapes((1..=4).map(|m| [m, 3, LONG_SUM]))
        };
        let mut batch = case.upload::<f32, f32>(&queue)?;
        batch.multiply(&queue)?;
        if seed == 1 {
            env.device().pool(Space::Device).trim()?;
        }
        batch.verify(&queue)?;
        queue.synchronize()?;
    }
    Ok(())
}

fn either_warm_up_loads_the_product_kernels(_: &Env) -> Result<()> {
    let ways: [fn(&Queue) -> cuda_copy::Result<()>; 2] =
        [Queue::warm_up, |queue| queue.blas().warm_up()];
    ways.into_iter().try_for_each(|warm_up| {
        on(Profile::Cuda13, |env, sim| {
            let queue = Queue::new(&env.device())?;
            warm_up(&queue)?;
            let loads = sim.calls_to("cuModuleLoadDataEx");
            for case in [of_shapes([[2; 3]]), of_shapes([[2; 3], [3; 3]])] {
                for_every_type!(check(&queue, &case));
            }
            assert_eq!(sim.calls_to("cuModuleLoadDataEx"), loads);
            Ok(())
        })
    })
}

fn an_empty_input_does_not_stand_for_a_later_one_in_its_buffer(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    let (mut a, mut c) = (queue.zeros::<f32>(4)?, queue.zeros::<f32>(8)?);
    let (writer, hold) = (Queue::new(&env.device())?, hold_buffer(env, &mut a)?);
    writer.fill(&mut a, 1.0)?;
    let whole = a.matrix(2, 2)?;
    let (left, right) = (whole.submatrix(.., ..0)?, whole.submatrix(..0, ..)?);
    pending(
        env,
        &queue.gemm_batched(
            1.0,
            [left, whole],
            [right, whole],
            0.0,
            c.matrices_mut(2, 2)?,
        )?,
    );
    drop(hold);
    same(
        &queue.to_vec(&c)?,
        &[0.0, 0.0, 0.0, 0.0, 2.0, 2.0, 2.0, 2.0],
    );
    Ok(())
}

register! {
    both: [scratch_is_not_given_back_while_products_use_it, inputs_may_have_any_strides, an_alpha_of_zero_reads_no_input],
    alone: [a_repeating_input_too_large_to_repack_is_out_of_memory],
    held: [
        an_empty_input_does_not_stand_for_a_later_one_in_its_buffer,a_late_product_in_its_own_buffers_is_fenced_too, no_route_waits_once_warm_or_lets_go_of_its_memory],
    sim: [
        small_products_take_one_launch_and_never_load_cublas,
        a_large_shape_takes_one_call_strided_if_evenly_spaced,
        large_shapes_share_the_grouped_call_or_take_one_each,
        misaligned_products_take_no_call_each,
        misaligned_products_need_no_scratch_when_memory_is_full,
        misaligned_shapes_take_a_call_each_and_no_other_without_our_kernels,
        products_that_share_an_operand_are_folded_into_one,
        heads_that_share_keys_take_one_route_at_any_length,
        gemm_takes_the_route_of_a_batch_of_one,
        an_evenly_spaced_batch_is_not_walked,
        without_our_kernels_other_strides_are_refused_with_the_reason,
        single_elements_in_reverse_order_are_a_legal_table_with_tf32,
        either_warm_up_loads_the_product_kernels,
    ],
}
