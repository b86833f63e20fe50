//! Both sides of each size at which the indices are prepared in another way, and the largest calls.

use anyhow::{Result, ensure};
use cuda_copy::{MatMut, MatRef, Queue, bf16};
use cuda_copy_tests::expect::same;
use cuda_copy_tests::routes::{Route, Routes};
use cuda_copy_tests::{Env, register};
use fastrand::Rng;

use super::case::Case;
use super::draw;

fn the_sort_is_right_in_one_launch_and_in_several(env: &Env) -> Result<()> {
    let (queue, routes, rng) = (
        Queue::new(&env.device())?,
        Routes::of(env),
        &mut Rng::with_seed(0),
    );
    for (rows, matrices, route) in [
        (4096, 4095, Route::Sort),
        (4097, 4095, Route::LongSort),
        (3, 4096, Route::LongSort),
        (9000, 5000, Route::LongSort),
        (4097, 1, Route::LongSort),
    ] {
        // As many tiles as there can be, then one full matrix, and then any ids.
        let spread = Vec::from_iter((0..rows as u32).map(|row| row.min(matrices as u32)));
        for ids in [
            spread,
            vec![matrices as u32 - 1; rows],
            draw::indices(rng, rows, matrices),
        ] {
            Case::routed([rows, 2, 1], matrices, ids).check::<f32, f32>(&queue)?;
        }
        assert!(
            routes
                .as_ref()
                .is_none_or(|it| it.take() == [route, Route::Routed])
        );
    }
    Ok(())
}

fn an_end_is_raised_to_the_largest_before_it_however_far_back(env: &Env) -> Result<()> {
    let (queue, routes, rng) = (
        Queue::new(&env.device())?,
        Routes::of(env),
        &mut Rng::with_seed(0),
    );
    for sums in [129, 4096, 4097, 13_000] {
        let lists = [(); 2].map(|()| Vec::from_iter((0..sums).map(|_| rng.u32(..9))));
        for peak in [0, 3, 127, 4095, 4096, 8191]
            .into_iter()
            .filter(|&it| it < sums)
        {
            let mut ends = Vec::from_iter(1..=sums as u32);
            ends[peak] = sums as u32 - 2;
            Case::indexed([1, 2, 1], 9, lists.clone(), Some(ends)).check::<f32, f32>(&queue)?;
        }
        assert!(
            routes
                .as_ref()
                .is_none_or(|it| it.take().contains(&Route::LongEnds) == (sums > 4096))
        );
    }
    Ok(())
}

fn a_lone_row_of_weights_may_have_any_length(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    (32..37).try_for_each(|n| Case::routed([4, n, 1], 1, vec![0; 4]).check::<f32, f32>(&queue))
}

/// Multiplies ones by the numbers of the matrices, by both calls.
fn count_through(queue: &Queue, results: usize, matrices: usize) -> Result<()> {
    let ids = Vec::from_iter(
        (0..results as u32).map(|it| it.wrapping_mul(2_654_435_761) % matrices as u32),
    );
    let expected = Vec::from_iter(ids.iter().map(|&it| it as f32));
    let numbers = queue.upload(&Vec::from_iter((0..matrices).map(|it| it as f32)))?;
    let (one, ids, mut out) = (
        queue.upload(&[1.0_f32])?,
        queue.upload(&ids)?,
        queue.zeros::<f32>(results)?,
    );
    let (one, numbers) = (one.matrix(1, 1)?, numbers.matrices(1, 1)?);
    queue.gemm_routed(
        1.0,
        one,
        numbers.clone(),
        &ids,
        0.0,
        out.matrix_mut(results, 1)?,
    )?;
    same(&queue.to_vec(&out)?, &expected);

    queue.fill(&mut out, f32::NAN)?;
    let (zeros, ends) = (
        queue.zeros::<u32>(results)?,
        queue.upload(&Vec::from_iter(1..=results as u32))?,
    );
    queue.gemm_indexed(
        1.0,
        one,
        &zeros,
        numbers,
        &ids,
        Some(ends.as_slice()),
        0.0,
        out.matrices_mut(1, 1)?,
    )?;
    same(&queue.to_vec(&out)?, &expected);
    Ok(())
}

fn the_most_rows_and_sums_are_right_with_the_most_matrices(env: &Env) -> Result<()> {
    count_through(&Queue::new(&env.device())?, 1 << 28, 1 << 20)
}

fn a_million_rows_are_right(env: &Env) -> Result<()> {
    count_through(
        &Queue::new(&env.device())?,
        if env.sim().is_some() {
            70_000
        } else {
            1_200_000
        },
        2000,
    )
}

/// The third row of x and y, and the third matrix of each batch, start past 2³² elements.
fn operands_may_span_more_than_four_billion_elements(env: &Env) -> Result<()> {
    const APART: usize = i32::MAX as usize - 7;
    let queue = Queue::new(&env.device())?;
    let (mut input, mut output) = (
        queue.alloc::<bf16>(3 * APART + 8)?,
        queue.alloc::<bf16>(3 * APART + 8)?,
    );
    for row in 0..4 {
        queue.fill(
            input.slice_mut(row * APART..row * APART + 8)?,
            bf16::from_f32(row as f32 + 1.0),
        )?;
    }
    let (ids, rows) = (
        queue.upload(&[3, 2, 0, 3])?,
        MatRef::with_strides(&input, 4, 8, APART, 1)?,
    );
    let columns = rows.row_chunks(1)?.transpose();
    let expect = |output: &cuda_copy::Buffer<bf16>, values: [f32; 4]| {
        for (row, value) in values.into_iter().enumerate() {
            ensure!(
                queue.to_vec(output.slice(row * APART..=row * APART)?)?
                    == [bf16::from_f32(8.0 * value)]
            );
        }
        Ok(())
    };
    queue.gemm_routed(
        1.0,
        rows,
        columns.clone(),
        &ids,
        0.0,
        MatMut::with_strides(&mut output, 4, 1, APART, 1)?,
    )?;
    expect(&output, [4.0, 6.0, 3.0, 16.0])?;
    let c = MatMut::with_strides(&mut output, 4, 1, APART, 1)?.row_chunks(1)?;
    queue.gemm_indexed(1.0, rows.row_chunks(1)?, &ids, columns, &ids, None, 0.0, c)?;
    expect(&output, [16.0, 9.0, 1.0, 16.0])?;

    // One matrix of an indexed sum may span 2³² elements, and no more.
    let (first, b) = (ids.slice(2..3)?, input.slice(..8)?.matrix(8, 1)?);
    let c = MatMut::with_strides(&mut output, 3, 1, APART, 1)?;
    queue.gemm_indexed(1.0, rows.submatrix(1.., ..)?, first, b, first, None, 0.0, c)?;
    expect(&output, [2.0, 3.0, 4.0, 16.0])?;
    let outcome = queue.gemm_indexed(
        1.0,
        rows,
        first,
        b,
        first,
        None,
        0.0,
        output.slice_mut(..4)?.matrix_mut(4, 1)?,
    );
    cuda_copy_tests::expect::invalid(outcome, &["each matrix of A spans", "at most 2³²"]);
    Ok(())
}

register! {
    both: [
        the_sort_is_right_in_one_launch_and_in_several,
        a_lone_row_of_weights_may_have_any_length,
        an_end_is_raised_to_the_largest_before_it_however_far_back,
    ],
    long: [a_million_rows_are_right],
    huge: [
        the_most_rows_and_sums_are_right_with_the_most_matrices,
        operands_may_span_more_than_four_billion_elements,
    ],
}
