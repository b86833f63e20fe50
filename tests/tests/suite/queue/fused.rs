//! Fused products: their fences, their cache of algorithms, and what they refuse.

use anyhow::Result;
use cuda_copy::{
    Activation, Buffer, ErrorKind, F8E4M3, Fence, Fusion, MatMut, MatRef, Queue, Space, Stream,
    bf16,
};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::{Env, register, skip};
use cuda_sim::{Failure, Profile};
use cuda_sys::Library;

use super::support::*;

const HEURISTIC: &str = "cublasLtMatmulAlgoGetHeuristic";

fn eights(queue: &Queue, len: usize) -> Result<Buffer<F8E4M3>> {
    Ok(queue.upload(&vec![F8E4M3::from_f32(1.0); len])?)
}

/// Multiplies 16 × 16 matrices of ones.
fn layer(
    queue: &Queue,
    ones: &Buffer<F8E4M3>,
    c: &mut Buffer<bf16>,
    fusion: Fusion<'_, bf16>,
) -> cuda_copy::Result<Fence> {
    let a = ones.matrix(16, 16)?;
    queue.gemm_fused(1.0, a, a.transpose(), 0.0, c.matrix_mut(16, 16)?, fusion)
}

fn the_bias_and_the_scales_are_fenced_both_ways(env: &Env) -> Result<()> {
    if env.device().abilities().compute_capability < (8, 9) {
        return skip("needs compute capability 8.9");
    }
    let (queue, other) = (warm_queue(env)?, Stream::new(&env.device())?);
    let (ones, mut c) = (eights(&queue, 256)?, queue.alloc(256)?);
    layer(&queue, &ones, &mut c, Fusion::new())?;
    for (offset, late) in [0, 1]
        .into_iter()
        .flat_map(|offset| (0..3).map(move |late| (offset, late)))
    {
        let mut bias = queue.zeros::<bf16>(16 + offset)?;
        let mut scales = [queue.zeros::<f32>(1 + offset)?, queue.zeros(1 + offset)?];
        let hold = match late {
            0 => hold_buffer(env, &mut bias)?,
            _ => hold_buffer(env, &mut scales[late - 1])?,
        };
        let writers = [(); 3].map(|()| Stream::new(&env.device()).unwrap());
        writers[0].fill(&mut bias, bf16::from_f32(4.0))?;
        writers[1].fill(&mut scales[0], 2.0)?;
        writers[2].fill(&mut scales[1], 3.0)?;
        let fusion = Fusion::new().bias(bias.slice(offset..)?);
        let fence = layer(
            &queue,
            &ones,
            &mut c,
            fusion.scales(scales[0].slice(offset..)?, scales[1].slice(offset..)?),
        )?;
        other.fill(&mut bias, bf16::ZERO)?;
        scales
            .iter_mut()
            .try_for_each(|it| other.fill(it, 0.0).map(drop))?;
        drop((bias, scales));
        pending(env, &fence);
        drop(hold);
        same(&queue.to_vec(&c)?, &[bf16::from_f32(100.0); 256]);
    }
    Ok(())
}

fn a_replay_reads_the_bias_as_it_is_then(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (one, mut bias) = (queue.upload(&[1.0_f32])?, queue.zeros::<f32>(2)?);
    let (graph, c) = queue.capture(|q| {
        let (mut c, one) = (q.alloc::<f32>(1)?, one.matrix(1, 1)?);
        let fusion = Fusion::new()
            .bias(bias.slice(1..)?)
            .activation(Activation::Relu);
        q.gemm_fused(1.0, one, one, 0.0, c.matrix_mut(1, 1)?, fusion)
            .map(|_| c)
    })?;
    drop(one);
    for (value, expected) in [(2.0, 3.0), (-2.0, 0.0)] {
        queue.fill(&mut bias, value)?;
        queue.replay(&graph)?;
        assert_eq!(queue.to_vec(&c)?, [expected]);
    }
    Ok(())
}

fn a_product_of_nothing_still_gets_its_bias_and_activation(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (unread, bias) = (queue.upload(&[f32::NAN; 2])?, queue.upload(&[1.0; 2])?);
    for (alpha, k) in [(0.0, 1), (-0.0, 1), (0.0, 0), (2.0, 0)] {
        let mut c = queue.upload(&[-3.0_f32, 2.0])?;
        let (a, b) = (
            unread.slice(..k)?.matrix(1, k)?,
            unread.slice(..2 * k)?.matrix(k, 2)?,
        );
        let fusion = Fusion::new().bias(&bias).activation(Activation::Relu);
        queue.gemm_fused(alpha, a, b, 1.0, c.matrix_mut(1, 2)?, fusion)?;
        assert_eq!(queue.to_vec(&c)?, [0.0, 3.0], "{alpha} times {k} terms");
    }
    Ok(())
}

fn a_batch_past_65535_is_right(env: &Env) -> Result<()> {
    let (queue, values) = (
        Queue::new(&env.device())?,
        Vec::from_iter((0..70_001).map(|it| it as f32)),
    );
    let (a, two, mut c) = (
        queue.upload(&values)?,
        queue.upload(&[2.0_f32])?,
        queue.alloc::<f32>(values.len())?,
    );
    queue.gemm_fused(
        1.0,
        a.matrices(1, 1)?,
        two.matrix(1, 1)?,
        0.0,
        c.matrices_mut(1, 1)?,
        Fusion::new().bias(&two),
    )?;
    same(
        &queue.to_vec(&c)?,
        &Vec::from_iter(values.iter().map(|it| 2.0 * it + 2.0)),
    );
    Ok(())
}

fn an_algorithm_is_chosen_once_and_the_cache_is_bounded(env: &Env) -> Result<()> {
    let (sim, device) = (env.expect_sim(), env.device());
    let queues = [Queue::new(&device)?, Queue::new(&device)?];
    let (a, mut c) = (queues[0].zeros::<f32>(4096)?, queues[0].alloc::<f32>(1)?);
    let mut choices = |queue: usize, offset: usize, k: usize| {
        let (row, before) = (
            a.slice(offset..offset + k)?.matrix(1, k)?,
            sim.calls_to(HEURISTIC),
        );
        queues[queue].gemm_fused(
            1.0,
            row,
            row.transpose(),
            0.0,
            c.matrix_mut(1, 1)?,
            Fusion::new(),
        )?;
        anyhow::Ok(sim.calls_to(HEURISTIC) - before)
    };
    assert!(!sim.is_loaded(Library::CublasLt));
    assert_eq!(
        [choices(0, 0, 1)?, choices(1, 64, 1)?, choices(0, 1, 1)?],
        [1, 0, 1]
    );
    for k in 2..2100 {
        assert_eq!(choices(0, 0, k)?, 1);
        if k % 100 == 0 {
            assert_eq!(choices(0, 0, 1)?, 0);
        }
    }
    assert_eq!(choices(0, 1, 1)?, 1);
    Ok(())
}

fn what_does_not_fit_is_refused_before_any_call(env: &Env) -> Result<()> {
    let (sim, queue) = (env.expect_sim(), Queue::new(&env.device())?);
    let (ones, floats, bytes) = (
        eights(&queue, 2048)?,
        queue.zeros::<f32>(64)?,
        queue.zeros::<i8>(64)?,
    );
    let (mut c, mut wide, mut sums) = (
        queue.alloc::<bf16>(2048)?,
        queue.alloc::<f32>(64)?,
        queue.alloc::<i32>(64)?,
    );
    let (bias, words, calls) = (
        queue.zeros::<bf16>(16)?,
        queue.zeros::<i32>(4)?,
        sim.calls(),
    );

    let rows = |at: usize, k, leading| MatRef::with_strides(ones.slice(at..)?, 16, k, leading, 1);
    let (a, plain) = (rows(0, 16, 16)?, Fusion::new());
    let mut eight = |a: MatRef<'_, _>, b: MatRef<'_, F8E4M3>, (at, down, across), fusion| {
        let c = MatMut::with_strides(c.slice_mut(at..)?, 16, b.cols(), down, across)?;
        queue.gemm_fused::<F8E4M3, _, _>(1.0, a, b, 0.0, c, fusion)
    };
    let (b, dense) = (a.transpose(), (0, 16, 1));
    invalid(eight(b, b, dense, plain), &["row-major A"]);
    invalid(eight(a, a, dense, plain), &["column-major B", "transpose"]);
    invalid(
        eight(rows(0, 8, 16)?, rows(0, 8, 16)?.transpose(), dense, plain),
        &["each row has 8", "of 16"],
    );
    invalid(
        eight(a, rows(0, 16, 24)?.transpose(), dense, plain),
        &["in B the columns are 24 elements apart"],
    );
    invalid(
        eight(rows(8, 16, 16)?, b, dense, plain),
        &["A must start", "8 past"],
    );
    invalid(eight(a, b, (4, 16, 1), plain), &["C must start"]);
    invalid(
        eight(a, b.submatrix(.., ..4)?, dense, plain),
        &["in C each row has 4", "of 8"],
    );
    invalid(
        eight(a, b.submatrix(..8, ..)?, dense, plain),
        &["B needs 16 rows"],
    );
    invalid(eight(a, b, (0, 1, 16), plain.bias(&bias)), &["row-major C"]);
    invalid(
        eight(a, b, dense, plain.bias(bias.slice(1..)?)),
        &["15 elements", "16 columns"],
    );
    invalid(
        eight(a, b, dense, plain.scales(&floats, &floats)),
        &["A has 64 scales", "each of 16 rows"],
    );

    let (square, scale) = (floats.matrix(8, 8)?, floats.slice(..1)?);
    let mut full = |a: MatRef<'_, f32>, fusion| {
        queue.gemm_fused(1.0, a, square, 0.0, wide.matrix_mut(8, 8)?, fusion)
    };
    invalid(
        full(square, Fusion::new().scales(scale, scale)),
        &["only 8-bit"],
    );
    invalid(
        full(MatRef::with_strides(&floats, 8, 8, 0, 1)?, Fusion::new()),
        &["strides (0, 1)"],
    );

    let mut whole = |alpha, k, fusion| {
        let a = bytes.slice(..4 * k)?.matrix(4, k)?;
        queue.gemm_fused(
            alpha,
            a,
            a.transpose(),
            0,
            sums.slice_mut(..16)?.matrix_mut(4, 4)?,
            fusion,
        )
    };
    invalid(whole(1, 4, Fusion::new().bias(&words)), &["no bias"]);
    invalid(
        whole(1, 4, Fusion::new().activation(Activation::Relu)),
        &["no activation"],
    );
    invalid(whole(2, 4, Fusion::new()), &["0 or 1"]);
    invalid(whole(1, 6, Fusion::new()), &["each row has 6", "of 4"]);

    let none = floats.slice(..0)?.matrix(0, 8)?;
    queue.gemm_fused(
        1.0,
        none,
        square,
        0.0,
        wide.slice_mut(..0)?.matrix_mut(0, 8)?,
        Fusion::new(),
    )?;
    assert_eq!(sim.calls(), calls);
    Ok(())
}

fn what_the_machine_cannot_do_is_refused(_: &Env) -> Result<()> {
    for profile in [Profile::Pascal, Profile::TwoGpus] {
        on(profile, |env, sim| {
            let queue = Queue::new(&env.device())?;
            let (ones, mut c) = (eights(&queue, 256)?, queue.zeros(256)?);
            if profile == Profile::Pascal {
                refused(
                    layer(&queue, &ones, &mut c, Fusion::new()),
                    ErrorKind::Unsupported,
                    &["8.9", "has 6.0"],
                );
                return Ok(());
            }
            let far = Buffer::new(&Stream::new(&env.platform().device(1)?)?, Space::Device, 16)?;
            invalid(
                layer(&queue, &ones, &mut c, Fusion::new().bias(&far)),
                &["the bias is on device 1"],
            );
            sim.inject(Failure::next(HEURISTIC).code(15));
            refused(
                layer(&queue, &ones, &mut c, Fusion::new()),
                ErrorKind::Unsupported,
                &["no kernel", "capability 9.0"],
            );
            same(&queue.to_vec(&c)?, &[bf16::ZERO; 256]);
            Ok(layer(&queue, &ones, &mut c, Fusion::new())?.wait()?)
        })?;
    }
    Ok(())
}

register! {
    both: [
        a_replay_reads_the_bias_as_it_is_then,
        a_product_of_nothing_still_gets_its_bias_and_activation,
        a_batch_past_65535_is_right,
    ],
    held: [the_bias_and_the_scales_are_fenced_both_ways],
    sim: [
        an_algorithm_is_chosen_once_and_the_cache_is_bounded,
        what_does_not_fit_is_refused_before_any_call,
        what_the_machine_cannot_do_is_refused,
    ],
}
