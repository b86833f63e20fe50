//! What decides the bits of a result.

use anyhow::Result;
use cuda_copy::{Output, Queue, bf16};
use cuda_copy_tests::expect::same;
use cuda_copy_tests::real::Real;
use cuda_copy_tests::{Env, register};
use fastrand::Rng;

use super::case::Case;
use crate::queue::products::for_every_type;

/// Magnitudes that differ so much that any other order of a sum would round differently.
pub fn rough(rng: &mut Rng) -> f64 {
    (rng.f64() - 0.5) * (rng.f64() * 8.0 - 4.0).exp2()
}

fn alone_and_in_batches<I: Real, O: Real + Output<I>>(env: &Env) -> Result<()>
where
    I::Scalar: From<f32>,
{
    const ROWS: usize = 8192;
    const MATRICES: usize = 5;
    let (queue, rng) = (Queue::new(&env.device())?, &mut Rng::with_seed(0));
    let shapes: &[_] = if env.sim().is_some() {
        &[[2, 3]]
    } else {
        &[[520, 1000], [16, 4096], [333, 77], [1024, 16]]
    };
    for (&[n, k], is_transposed) in shapes.iter().flat_map(|it| [(it, false), (it, true)]) {
        let [x, weights] = [ROWS * k, MATRICES * k * n]
            .map(|len| Vec::from_iter((0..len).map(|_| I::of(rough(rng)))));
        let old = Vec::from_iter((0..ROWS * n).map(|_| O::of(rough(rng))));
        let ids = Vec::from_iter((0..ROWS).map(|_| rng.u32(..MATRICES as u32)));
        let (x, weights, ids) = (
            queue.upload(&x)?,
            queue.upload(&weights)?,
            queue.upload(&ids)?,
        );
        let weights = match is_transposed {
            true => weights.matrices(n, k)?.transpose(),
            false => weights.matrices(k, n)?,
        };
        let multiply = |first: usize, rows: usize| {
            let mut y = queue.upload(&old[first * n..][..rows * n])?;
            let (x, ids) = (
                x.matrix(ROWS, k)?.submatrix(first..first + rows, ..)?,
                ids.slice(first..first + rows)?,
            );
            queue.gemm_routed(
                0.3.into(),
                x,
                weights.clone(),
                ids,
                0.7.into(),
                y.matrix_mut(rows, n)?,
            )?;
            queue.to_vec(&y)
        };
        let all = multiply(0, ROWS)?;
        for rows in [1, 1, 1, 2, 17, 70, 200, 900] {
            let first = rng.usize(..=ROWS - rows);
            same(&multiply(first, rows)?, &all[first * n..][..rows * n]);
        }
    }
    Ok(())
}

fn a_row_gives_the_same_bits_alone_and_in_a_batch_of_8192(env: &Env) -> Result<()> {
    for_every_type!(alone_and_in_batches(env));
    Ok(())
}

/// The terms are 2⁶⁰, 1 and -2⁶⁰ in each element, so the 1 is lost unless it comes last.
fn in_order<I: Real, O: Real + Output<I>>(queue: &Queue) -> Result<()> {
    let (large, terms) = (2.0_f64.powi(30), vec![0, 1, 2, 0, 2, 1, 1, 2, 0]);
    for side in [1, 5, 13, 23, 32] {
        let case = Case::indexed(
            [side, side, 1],
            3,
            [terms.clone(), terms.clone()],
            Some(vec![3, 6, 9]),
        );
        let mut values = [[large, 1.0, large], [large, 1.0, -large], [0.0; 3]]
            .map(|it| it.into_iter().flat_map(move |it| vec![it; side]).cycle());
        let mut uploaded =
            case.upload_values::<I, O>(queue, |operand| values[operand].next().unwrap())?;
        uploaded.multiply(queue)?;
        let expected = [0.0, 1.0, 0.0]
            .map(|it| vec![O::of(it); side * side])
            .concat();
        assert_eq!(uploaded.result(queue)?, expected);
    }
    Ok(())
}

fn terms_are_added_in_the_order_listed(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    in_order::<bf16, f32>(&queue)?;
    in_order::<f32, f32>(&queue)?;
    in_order::<f64, f64>(&queue)
}

fn a_nan_reaches_only_the_results_that_it_is_a_term_of(env: &Env) -> Result<()> {
    fn check<I: Real, O: Real + Output<I>>(queue: &Queue) -> Result<()> {
        let ([rows, n, k], ids) = ([40, 24, 24], Vec::from_iter((0..40).map(|it| it % 2 * 2)));
        // Row 3 of x, and all of matrix 1, which no row names.
        let mut seen = [0_usize; 3];
        let mut uploaded =
            Case::routed([rows, n, k], 3, ids).upload_values::<I, O>(queue, |operand| {
                seen[operand] += 1;
                match (operand, (seen[operand] - 1) / [k, k * n, 1][operand]) {
                    (0, 3) | (1, 1) => f64::NAN,
                    _ => 1.0,
                }
            })?;
        uploaded.multiply(queue)?;
        for (row, values) in uploaded.result(queue)?.chunks(n).enumerate() {
            assert!(values.iter().all(|it| if row == 3 {
                it.wide().is_nan()
            } else {
                it.wide() == k as f64
            }));
        }
        Ok(())
    }
    let queue = Queue::new(&env.device())?;
    for_every_type!(check(&queue));
    Ok(())
}

fn an_infinite_alpha_times_no_terms_is_nothing(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    for (index, k) in [(7, 5), (0, 0)] {
        let lists = [vec![index; 2], vec![0; 2]];
        for case in [
            Case::routed([2, 3, k], 1, vec![index; 2]),
            Case::indexed([3, 3, k], 1, lists, Some(vec![0, 2])),
        ] {
            Case {
                alpha: f64::INFINITY,
                beta: 2.0,
                ..case
            }
            .check::<f32, f32>(&queue)?;
        }
    }
    Ok(())
}

register! {
    both: [
        a_row_gives_the_same_bits_alone_and_in_a_batch_of_8192,
        terms_are_added_in_the_order_listed,
        a_nan_reaches_only_the_results_that_it_is_a_term_of,
        an_infinite_alpha_times_no_terms_is_nothing,
    ],
}
