//! Views with any strides, batches of two levels and conjugates: what they prove, what they cost and who refuses them.
//! `exact::tensors` has their products.

use std::collections::HashSet;

use anyhow::{Context, Result};
use cuda_copy::safetensors::{self, Checkpoint, View};
use cuda_copy::{Complex, Dtype, ErrorKind, F8E4M3, Fusion, MatMut, Matrices, MatricesMut, Queue};
use cuda_copy_tests::data::pick;
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::heap::bytes_allocated;
use cuda_copy_tests::routes::{Route, Routes};
use cuda_copy_tests::{Env, register};
use fastrand::Rng;

use super::exact::published::Release;
use super::support::{WAYS, invalid, on};

/// The place of each element of a tensor, in row-major order.
fn places(shape: &[usize], strides: &[usize]) -> Vec<usize> {
    (shape.iter().zip(strides)).fold(vec![0], |all, (&size, &stride)| {
        Vec::from_iter(
            all.into_iter()
                .flat_map(|start| (0..size).map(move |it| start + it * stride)),
        )
    })
}

/// Any slice of a dense tensor, with steps, and with its axes in any order.
fn sliced(rng: &mut Rng, shape: &[usize]) -> Vec<usize> {
    let (mut order, mut strides, mut next) =
        (Vec::from_iter(0..shape.len()), vec![0; shape.len()], 1);
    rng.shuffle(&mut order);
    for axis in order {
        let step = pick(rng, [1, 1, 2]);
        strides[axis] = next * step;
        next *= shape[axis].saturating_sub(1) * step + pick(rng, [1, 1, 2]);
    }
    strides
}

fn an_output_is_accepted_only_if_no_two_elements_meet(env: &Env) -> Result<()> {
    let (queue, rng) = (Queue::new(&env.device())?, &mut Rng::with_seed(0));
    let (mut buffer, mut outcomes) = (queue.alloc::<u8>(1 << 13)?, [0; 2]);
    let base = queue.stream().operation().read(&buffer)?;
    for _ in 0..30_000 {
        let shape = Vec::from_iter(
            (0..rng.usize(1..=4)).map(|_| pick(rng, [0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4])),
        );
        let (mut strides, mut is_slice) = (sliced(rng, &shape), true);
        // Most are a little off such a slice, which is where the proof could go wrong.
        for stride in &mut strides {
            let other = [*stride + 1, stride.saturating_sub(1), rng.usize(..30)];
            if rng.u8(..3) == 0 {
                (*stride, is_slice) = (pick(rng, other), false);
            }
        }
        let expected = places(&shape, &strides);
        let span = expected.iter().max().map_or(0, |last| last + 1);
        let len = (span + pick(rng, [0, 1, 1, 1, 2])).saturating_sub(1);
        let is_valid =
            span <= len && HashSet::<&usize>::from_iter(&expected).len() == expected.len();
        let is_readable = Matrices::with_strides(buffer.slice(..len)?, &shape, &strides).is_ok();
        assert_eq!(is_readable, span <= len, "{shape:?} {strides:?} in {len}");

        let outcome = MatricesMut::with_strides(buffer.slice_mut(..len)?, &shape, &strides);
        let is_accepted = outcome.is_ok();
        assert!(
            is_valid || !is_accepted,
            "{shape:?} {strides:?} in {len} is accepted"
        );
        assert!(
            is_accepted || !is_slice || span > len,
            "{shape:?} {strides:?} is refused"
        );
        outcomes[usize::from(is_accepted)] += 1;
        if let Ok(matrices) = outcome {
            let mut found = Vec::new();
            for matrix in matrices {
                let own = places(
                    &[matrix.rows(), matrix.cols()],
                    &<[_; 2]>::from(matrix.strides()),
                );
                let start = (queue.stream().operation().write_matrix(matrix)? - base) as usize;
                found.extend(own.into_iter().map(|it| start + it));
            }
            assert_eq!(found, expected, "{shape:?} {strides:?}");
        }
        if let (&[rows, cols], &[down, across]) = (&shape[..], &strides[..]) {
            assert_eq!(
                MatMut::with_strides(buffer.slice_mut(..len)?, rows, cols, down, across).is_ok(),
                is_accepted
            );
        }
    }
    assert!(outcomes.iter().all(|&it| it > 5000), "{outcomes:?}");
    Ok(())
}

fn a_tensor_that_is_no_batch_is_refused(env: &Env) -> Result<()> {
    let buffer = Queue::new(&env.device())?.alloc::<f32>(64)?;
    let view = |shape: &[usize], strides: &[usize]| Matrices::with_strides(&buffer, shape, strides);
    invalid(view(&[], &[]), &["give it an axis"]);
    invalid(view(&[2, 2, 2], &[2, 1]), &["a stride for each axis"]);
    invalid(view(&[2, 2, 2], &[61, 2, 1]), &["spans 65", "has 64"]);
    // Each of these fits if the arithmetic wraps.
    invalid(view(&[3, 2, 2], &[1 << 63, 2, 1]), &["has 64"]);
    invalid(view(&[usize::MAX; 3], &[usize::MAX; 3]), &["has 64"]);
    invalid(
        view(&[1 << 32, 1 << 32, 2, 2], &[0, 0, 2, 1]),
        &["too many matrices"],
    );
    invalid(view(&[2; 5], &[32, 4, 16, 2, 1]), &["more than two levels"]);
    assert_eq!(view(&[2; 6], &[32, 16, 0, 0, 2, 1])?.len(), 16);
    Ok(())
}

fn two_levels_are_neither_listed_by_the_host_nor_copied(env: &Env) -> Result<()> {
    for (way, route) in WAYS.into_iter().zip([Route::Uniform, Route::Tables]) {
        let (queue, routes) = (
            Queue::new(&way(env).device())?,
            Routes::of(env).context("a simulator")?,
        );
        let (ones, mut out) = (
            queue.upload(&[1.0_f32; 90 * 16])?,
            queue.alloc::<f32>(90 * 80 * 16)?,
        );
        let (outer, inner) = (90, 80);
        let mut cost = |is_held: bool| {
            let a = Matrices::with_strides(&ones, [outer, inner, 4, 4], [16, 0, 1, 4])?;
            let b = Matrices::with_strides(&ones, [outer, inner, 4, 4], [0, 16, 4, 1])?;
            let c = MatricesMut::with_strides(
                &mut out,
                [outer, inner, 4, 4],
                [inner * 16, 4, inner * 4, 1],
            )?;
            let (hold, before) = (
                is_held.then(|| env.hold(queue.stream())),
                env.expect_sim().calls(),
            );
            let (bytes, outcome) = bytes_allocated(|| queue.gemm_batched(1.0, a, b, 0.0, c));
            let calls = env.expect_sim().calls() - before;
            drop(hold);
            outcome?.wait()?;
            anyhow::Ok((bytes, calls))
        };
        cost(false)?;
        let (bytes, calls) = cost(true)?;
        // A list of these products would take 172,800 bytes.
        assert!(
            bytes < 20_000 && calls < 30,
            "{bytes} bytes and {calls} calls"
        );
        assert_eq!(queue.to_vec(&out)?, [4.0; 90 * 80 * 16]);
        assert_eq!(routes.take(), [route]);
    }
    Ok(())
}

fn levels_may_be_past_32_bits_apart(env: &Env) -> Result<()> {
    const FAR: usize = (1 << 32) + 64;
    env.also_through_cublas(|env| {
        let queue = Queue::new(&env.device())?;
        let mut far = queue.alloc::<cuda_copy::bf16>(FAR + 64)?;
        for (start, value) in [(0, 1.0), (FAR, 2.0)] {
            queue.fill(
                far.slice_mut(start..start + 64)?,
                cuda_copy::bf16::from_f32(value),
            )?;
        }
        for (shape, strides, expected) in [
            ([2, 3], [FAR, 4], [2, 2, 2, 8, 8, 8]),
            ([3, 2], [4, FAR], [2, 8, 2, 8, 2, 8]),
        ] {
            let a =
                Matrices::with_strides(&far, [shape, [2, 2]].concat(), [strides, [2, 1]].concat())?;
            let mut c = queue.alloc::<f32>(24)?;
            queue.gemm_batched(1.0, a.clone(), a, 0.0, c.matrices_mut(2, 2)?)?;
            assert_eq!(
                queue.to_vec(&c)?,
                expected.map(|it| [it as f32; 4]).concat()
            );
        }
        drop(far);
        queue.synchronize()?;
        Ok(queue.device().pool(cuda_copy::Space::Device).trim()?)
    })
}

/// Each of these needs one way round a fault of cuBLAS inside another.
fn detours_combine(_: &Env) -> Result<()> {
    // A shared input asks for tables, which an empty sum of complex numbers cannot have.
    on(Release([13, 1, 0], (12, 0), false).profile(), |env, _| {
        let queue = Queue::new(&env.through_cublas().device())?;
        let (zeros, mut c) = (
            queue.zeros::<Complex<f32>>(16)?,
            queue.upload(&[Complex::<f32>::I; 32])?,
        );
        let a = zeros.matrix(4, 4)?;
        queue.gemm_batched(Complex::ZERO, [a], [a], Complex::I, c.matrices_mut(4, 4)?)?;
        assert_eq!(queue.to_vec(&c)?, [-Complex::ONE; 32]);
        Ok(())
    })?;
    // Far lines need addresses, and the longer level is too far apart for a strided call.
    on(Release([13, 1, 0], (9, 0), false).profile(), |env, _| {
        let (queue, far) = (Queue::new(&env.through_cublas().device())?, 1 << 31);
        let (mut ones, mut c) = (
            queue.alloc::<cuda_copy::f16>(3 * far + 64)?,
            queue.alloc::<f32>(24)?,
        );
        for start in (0..4).map(|it| it * far) {
            queue.fill(ones.slice_mut(start..start + 64)?, cuda_copy::f16::ONE)?;
        }
        let a = Matrices::with_strides(ones.slice(16..)?, [3, 2, 2, 8], [far, 8, far - 8, 1])?;
        queue.gemm_batched(
            1.0,
            a,
            [ones.slice(..16)?.matrix(8, 2)?],
            0.0,
            c.matrices_mut(2, 2)?,
        )?;
        assert_eq!(queue.to_vec(&c)?, [8.0; 24]);
        Ok(())
    })
}

fn a_captured_output_keeps_every_matrix_of_both_levels(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let numbers = queue.upload(&[1.0_f32, 2.0, 3.0])?;
    let (graph, c) = queue.capture(|q| {
        let mut c = q.alloc::<f32>(6)?;
        let [a, b] = [[1, 0, 1, 1], [0, 1, 1, 1]]
            .map(|it| Matrices::with_strides(&numbers, [2, 3, 1, 1], it));
        q.gemm_batched(
            1.0,
            a?,
            b?,
            0.0,
            MatricesMut::with_strides(&mut c, [2, 3, 1, 1], [1, 2, 1, 1])?,
        )?;
        anyhow::Ok(c)
    })?;
    queue.replay(&graph)?;
    assert_eq!(queue.to_vec(&c)?, [1.0, 2.0, 2.0, 4.0, 3.0, 6.0]);
    Ok(())
}

fn calls_that_take_one_level_refuse_two(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (ones, ids, mut c) = (
        queue.upload(&[1.0_f32; 6])?,
        queue.zeros::<u32>(6)?,
        queue.zeros::<f32>(6)?,
    );
    let (flat, nested) = (
        ones.matrices(1, 1)?,
        Matrices::with_strides(&ones, [2, 3, 1, 1], [1, 0, 1, 1])?,
    );
    let phrases = &["evenly spaced", "batches of 3"];
    invalid(
        queue.gemm_fused(
            1.0,
            flat.clone(),
            nested.clone(),
            0.0,
            c.matrices_mut(1, 1)?,
            Fusion::new(),
        ),
        phrases,
    );
    invalid(
        queue.gemm_routed(
            1.0,
            ones.matrix(6, 1)?,
            nested.clone(),
            &ids,
            0.0,
            c.matrix_mut(6, 1)?,
        ),
        phrases,
    );
    invalid(
        queue.gemm_indexed(
            1.0,
            nested,
            &ids,
            flat,
            &ids,
            None,
            0.0,
            c.matrices_mut(1, 1)?,
        ),
        phrases,
    );
    assert_eq!(queue.to_vec(&c)?, [0.0; 6]);
    Ok(())
}

fn a_complex_matrix_that_is_half_an_element_off_is_refused(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (parts, ids, mut c) = (
        queue.zeros::<f64>(32)?,
        queue.zeros::<u32>(3)?,
        queue.zeros::<Complex<f64>>(3)?,
    );
    let row = |start: usize, len: usize| {
        parts
            .slice(start..start + 2 * len)?
            .cast::<Complex<f64>>()?
            .matrix(1, len)
    };
    let (one, phrases) = (Complex::ONE, &["of B", "multiple of 16 bytes"]);
    // The starts are all off, evenly spaced by halves, or off only at the end, and the lengths are equal or not.
    for (starts, lens) in [
        ([1, 3, 5], [1; 3]),
        ([0, 3, 6], [1; 3]),
        ([0, 4, 9], [1; 3]),
        ([0, 4, 9], [1, 2, 3]),
    ] {
        let a = lens.map(|len| row(0, len).unwrap());
        let b = [0, 1, 2].map(|it| row(starts[it], lens[it]).unwrap().transpose());
        invalid(
            queue.gemm_batched(one, a, b, one, c.matrices_mut(1, 1)?),
            phrases,
        );
    }
    invalid(
        queue.gemm_indexed(
            one,
            row(0, 1)?,
            &ids,
            row(1, 1)?,
            &ids,
            None,
            one,
            c.matrices_mut(1, 1)?,
        ),
        phrases,
    );
    Ok(queue.synchronize()?)
}

fn only_a_product_takes_a_conjugate(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (complex, real) = (queue.zeros::<Complex<f32>>(4)?, queue.zeros::<f32>(4)?);
    let (mut operation, adjoint) = (queue.stream().operation(), complex.matrix(2, 2)?.adjoint());
    let part = adjoint
        .submatrix(1.., ..)?
        .col_chunks(1)?
        .next()
        .context("a column")?;
    invalid(operation.read_matrix(part), &["conjugate in the kernel"]);
    operation.read_matrix(adjoint.conjugate())?;
    operation.read_matrix(real.matrix(2, 2)?.adjoint())?;
    Ok(())
}

fn complex_numbers_pass_through_a_checkpoint(env: &Env) -> Result<()> {
    let (queue, folder, none) = (
        Queue::new(&env.device())?,
        tempfile::tempdir()?,
        Default::default(),
    );
    let (path, values) = (
        folder.path().join("a.safetensors"),
        [Complex::new(1.0_f32, -2.0), Complex::I],
    );
    safetensors::save(
        &queue,
        &path,
        [View::new("z", Dtype::C64, &[2], &queue.upload(&values)?)],
        &none,
    )?;
    let (checkpoint, mut loaded) = (Checkpoint::open(&path)?, queue.zeros::<Complex<f32>>(2)?);
    checkpoint.load_into(&queue, [(&mut loaded, "z")])?;
    assert_eq!(queue.to_vec(&loaded)?, values);
    let mut wide = queue.zeros::<Complex<f64>>(1)?;
    invalid(
        checkpoint.load_into(&queue, [(&mut wide, "z")]),
        &["Complex<f64>"],
    );
    invalid(
        safetensors::save(
            &queue,
            &path,
            [View::new("z", Dtype::C128, &[1], &wide)],
            &none,
        ),
        &["no type C128"],
    );
    Ok(())
}

fn scales_for_each_line_say_what_they_need(_: &Env) -> Result<()> {
    for (version, capability, found) in [
        ([12, 8, 4], (9, 0), "12.8 on 9.0"),
        ([13, 1, 0], (8, 9), "13.1 on 8.9"),
        ([12, 9, 0], (9, 0), ""),
    ] {
        on(Release(version, capability, false).profile(), |env, _| {
            let queue = Queue::new(&env.device())?;
            let (ones, scales) = (
                queue.upload(&[F8E4M3::from_f32(1.0); 64])?,
                queue.upload(&[1.0, 2.0, 3.0, 4.0])?,
            );
            let (a, mut c) = (ones.matrix(4, 16)?, queue.zeros::<f32>(16)?);
            let fusion = Fusion::new().scales(scales.slice(1..2)?, &scales);
            let outcome = queue.gemm_fused(1.0, a, a.transpose(), 0.0, c.matrix_mut(4, 4)?, fusion);
            match found {
                "" => assert_eq!(queue.to_vec(&c)?, [32.0, 64.0, 96.0, 128.0].repeat(4)),
                _ => {
                    _ = refused(
                        outcome,
                        ErrorKind::Unsupported,
                        &["needs cuBLAS 12.9", found],
                    )
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

register! {
    both: [
        a_tensor_that_is_no_batch_is_refused,
        a_captured_output_keeps_every_matrix_of_both_levels,
        calls_that_take_one_level_refuse_two,
        a_complex_matrix_that_is_half_an_element_off_is_refused,
        only_a_product_takes_a_conjugate,
        complex_numbers_pass_through_a_checkpoint,
    ],
    long: [levels_may_be_past_32_bits_apart],
    sim: [
        an_output_is_accepted_only_if_no_two_elements_meet,
        two_levels_are_neither_listed_by_the_host_nor_copied,
        scales_for_each_line_say_what_they_need,
        detours_combine,
    ],
}
