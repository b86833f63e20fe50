//! Matrix products that are empty, misshapen, misaligned or very large.

use anyhow::Result;
use cuda_copy::{Buffer, MatMut, MatRef, Output, Queue, QueueOptions, Space, bf16, f16};
use cuda_copy_tests::real::Real;
use cuda_copy_tests::{Env, register};

use super::gemm::{also_without_our_kernels, constant};
use super::support::*;

fn scales_c<T: Real<Scalar = S> + Output<T>, S: Real>(queue: &Queue) -> Result<()> {
    let stream = queue.stream();
    let empty = Buffer::<T>::new(stream, Space::Device, 0)?;
    for (batch, before, beta, after) in [
        (1, 3.0, 2.0, 6.0),
        (4, 3.0, 2.0, 6.0),
        (1, f64::NAN, 0.0, 0.0),
        (4, f64::NAN, 0.0, 0.0),
    ] {
        let mut c = constant::<T>(stream, batch * 6, before)?;
        queue.gemm_batched(
            S::of(5.0),
            empty.matrices(2, 0)?,
            empty.matrices(0, 3)?,
            S::of(beta),
            c.matrices_mut(2, 3)?,
        )?;
        holds_only(stream, &c, T::of(after))?;
    }
    Ok(())
}

fn ignores_nans<T: Real<Scalar = S> + Output<T>, S: Real>(queue: &Queue) -> Result<()> {
    let stream = queue.stream();
    for (batch, beta) in [(1, 0.0), (4, 0.0), (1, -0.0), (3, -0.0)] {
        let (ones, mut c) = (
            constant::<T>(stream, batch * 64, 1.0)?,
            constant::<T>(stream, batch * 64, f64::NAN)?,
        );
        queue.gemm_batched(
            S::of(1.0),
            ones.matrices(8, 8)?,
            ones.matrices(8, 8)?,
            S::of(beta),
            c.matrices_mut(8, 8)?,
        )?;
        holds_only(stream, &c, T::of(8.0))?;
    }
    Ok(())
}

fn multiplies_off_boundary<T: Real<Scalar = S> + Output<T>, S: Real>(queue: &Queue) -> Result<()> {
    const LEN: usize = 3 * 32 * 32;
    let stream = queue.stream();
    let (ones, mut c) = (
        constant::<T>(stream, LEN + 1, 1.0)?,
        constant::<T>(stream, LEN + 1, 32.0)?,
    );
    stream.fill(c.slice_mut(1..)?, T::of(0.0))?;
    let input = ones.slice(1..)?.matrices(32, 32)?;
    for tf32 in [false, true] {
        let output = c.slice_mut(1..)?.matrices_mut(32, 32)?;
        QueueOptions::new().tf32(tf32).over(stream).gemm_batched(
            S::of(0.5),
            input.clone(),
            input.clone(),
            S::of(1.0),
            output,
        )?;
    }
    holds_only(stream, &c, T::of(32.0))
}

macro_rules! for_every_type {
    ($($test:ident: $body:ident,)*) => {
        $(fn $test(env: &Env) -> Result<()> {
            also_without_our_kernels(env, |env| {
                let [stream] = streams(env);
                let queue = Queue::from_stream(&stream);
                $body::<f16, _>(&queue)?;
                $body::<bf16, _>(&queue)?;
                $body::<f32, _>(&queue)?;
                $body::<f64, _>(&queue)
            })
        })*
        register! { both: [$($test),*] }
    };
}
for_every_type! {
    a_k_of_zero_scales_c_by_beta: scales_c,
    a_beta_of_zero_ignores_nans: ignores_nans,
    matrices_one_element_off_a_boundary_multiply: multiplies_off_boundary,
}

fn an_empty_output_means_no_call(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let queue = Queue::from_stream(&stream);
    let (full, empty) = (
        constant::<f32>(&stream, 12, 1.0)?,
        Buffer::<f32>::new(&stream, Space::Device, 0)?,
    );
    let mut c = constant::<f32>(&stream, 12, 7.0)?;
    let calls = || env.sim().map(|sim| sim.calls());
    let before = calls();
    for (a, b, m, n) in [
        (&empty, &full, 0, 2),
        (&full, &empty, 2, 0),
        (&empty, &empty, 2, 2),
        (&empty, &empty, 0, 0),
    ] {
        let none = c.slice_mut(4..4)?.matrices_mut(m, n)?;
        assert!(
            queue
                .gemm_batched(1.0, a.matrices(m, 3)?, b.matrices(3, n)?, 0.0, none)?
                .is_ready()?
        );
    }
    assert_eq!(calls(), before);
    holds_only(&stream, &c, 7.0)
}

fn halves_are_summed_and_scaled_in_f32(env: &Env) -> Result<()> {
    env.also_through_cublas(|env| {
        const K: usize = 4096;
        let [stream] = streams(env);
        let queue = Queue::from_stream(&stream);
        // In f16 a sum of ones stops at 2,048, and 100,000 is infinite.
        for (alpha, value, expected) in [(1.0, 1.0, 4096.0), (100_000.0, 1.0 / 256.0, 6250.0)] {
            let (input, mut c) = (
                constant::<f16>(&stream, 8 * K, value)?,
                constant::<f16>(&stream, 64, 0.0)?,
            );
            queue.gemm(
                alpha,
                input.matrix(8, K)?,
                input.matrix(K, 8)?,
                0.0,
                c.matrix_mut(8, 8)?,
            )?;
            for found in download(&stream, &c)? {
                // Halves of this size are 4 apart.
                assert!(
                    (found.wide() - expected).abs() < 4.0,
                    "{found} is not {expected}"
                );
            }
        }
        let (ones, mut c) = (
            constant::<bf16>(&stream, 8 * K, 1.0)?,
            constant::<bf16>(&stream, 64, 0.0)?,
        );
        queue.gemm(
            1.0,
            ones.matrix(8, K)?,
            ones.matrix(K, 8)?,
            0.0,
            c.matrix_mut(8, 8)?,
        )?;
        holds_only(&stream, &c, bf16::of(4096.0))
    })
}

fn every_entry_of_a_batch_past_65_535_is_right(env: &Env) -> Result<()> {
    let [stream] = streams(env.through_cublas());
    let numbers: Vec<f32> = (0..2 * 140_001).map(|index| index as f32).collect();
    let (a, swap) = (
        upload(&stream, Space::Device, &numbers)?,
        upload(
            &stream,
            Space::Device,
            &[0.0, 1.0, 1.0, 0.0].repeat(140_001),
        )?,
    );
    let mut c = constant::<f32>(&stream, numbers.len(), 0.5)?;
    Queue::from_stream(&stream).gemm_batched(
        1.0,
        a.matrices(1, 2)?,
        swap.matrices(2, 2)?,
        1.0,
        c.matrices_mut(1, 2)?,
    )?;
    // The simulator takes a batch of any length, so there the split is counted.
    assert!(
        env.sim()
            .is_none_or(|sim| sim.calls_to("cublasGemmStridedBatchedEx") == 3)
    );
    let expected: Vec<f32> = (0..numbers.len())
        .map(|index| numbers[index ^ 1] + 0.5)
        .collect();
    holds(&stream, &c, &expected)
}

fn wrong_shapes_are_named(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let queue = Queue::from_stream(&stream);
    let (input, mut c) = (
        constant::<f32>(&stream, 12, 1.0)?,
        constant::<f32>(&stream, 12, 7.0)?,
    );
    let (a, b) = (input.matrix(3, 4)?, input.matrix(4, 3)?);
    invalid(
        queue.gemm(1.0, a, a, 0.0, c.matrix_mut(3, 4)?),
        &["B is 3×4", "A's is 3×4", "B needs 4 rows"],
    );
    invalid(
        queue.gemm(1.0, a, b, 0.0, c.matrix_mut(3, 4)?),
        &["C is 3×4", "needs to be 3×3"],
    );
    let product = queue.gemm_batched(
        1.0,
        input.matrices(2, 3)?,
        input.matrices(3, 2)?,
        0.0,
        c.matrices_mut(2, 2)?,
    );
    invalid(product, &["3 products", "A has 2 matrices"]);
    holds_only(&stream, &c, 7.0)
}

/// Only a few bytes of the buffers are touched, so the simulator can run this too.
fn multiply_past_31_bits(env: &Env) -> Result<()> {
    const STRIDE: usize = (1 << 31) + (1 << 16);
    let [stream] = streams(env);
    let queue = Queue::from_stream(&stream);
    let mut big = Buffer::<f16>::new(&stream, Space::Device, 2 * STRIDE)?;
    let halves = |values: [f64; 4]| values.map(f16::of);
    let small = upload(&stream, Space::Device, &halves([1.0, 2.0, 3.0, 4.0]))?;
    let mut back = constant::<f16>(&stream, 4, 0.0)?;
    let (rows, cols, weights) = (STRIDE >> 16, 1 << 16, small.matrix(2, 2)?);

    let far_apart = big.matrices_mut(rows, cols)?.submatrices(..1, ..2)?;
    queue.gemm_batched(1.0, small.matrices(1, 2)?, [weights], 0.0, far_apart)?;
    holds(
        &stream,
        big.slice(STRIDE..STRIDE + 2)?,
        &[15.0, 22.0].map(f16::of),
    )?;
    let far_apart = big.matrices(rows, cols)?.submatrices(..1, ..2)?;
    queue.gemm_batched(1.0, far_apart, [weights], 0.0, back.matrices_mut(1, 2)?)?;
    holds(&stream, &back, &halves([37.0, 54.0, 81.0, 118.0]))?;

    // Narrowed to 32 bits, this k would be 2.
    let (k, phrases) = ((1 << 32) + 2, &["at most 2147483647"]);
    let long = big.slice(..k)?;
    invalid(
        queue.gemm(
            1.0,
            long.matrix(1, k)?,
            long.matrix(k, 1)?,
            0.0,
            back.slice_mut(..1)?.matrix_mut(1, 1)?,
        ),
        phrases,
    );
    invalid(
        queue.gemm(
            1.0,
            MatRef::with_strides(&big, 2, 2, k, 1)?,
            weights,
            0.0,
            back.matrix_mut(2, 2)?,
        ),
        phrases,
    );
    invalid(
        queue.gemm(
            1.0,
            weights,
            weights,
            0.0,
            MatMut::with_strides(&mut big, 2, 2, 1, 1 << 31)?,
        ),
        phrases,
    );
    // The next run has a pool of its own.
    drop(big);
    stream.synchronize()?;
    Ok(env.device().pool(Space::Device).trim()?)
}

fn sizes_past_31_bits_are_right_or_refused(env: &Env) -> Result<()> {
    env.also_through_cublas(multiply_past_31_bits)
}

fn sizes_past_31_bits_are_right_or_refused_on_the_simulator(env: &Env) -> Result<()> {
    also_without_our_kernels(env, multiply_past_31_bits)
}

register! {
    both: [
        an_empty_output_means_no_call,
        halves_are_summed_and_scaled_in_f32,
        every_entry_of_a_batch_past_65_535_is_right,


        wrong_shapes_are_named,
    ],
    sim: [sizes_past_31_bits_are_right_or_refused_on_the_simulator],
    huge: [sizes_past_31_bits_are_right_or_refused],
}
