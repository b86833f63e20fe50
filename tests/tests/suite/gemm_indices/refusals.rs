//! Arguments that the two calls refuse, and empty ones that they take.

use anyhow::Result;
use cuda_copy::{Buffer, Error, Fence, MatRef, Queue, Space};
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;

use super::case::Case;
use crate::queue::support::*;

/// The count, the rows and the columns of an operand.
type Sizes = [usize; 3];

fn zeros(queue: &Queue, sizes: [Sizes; 3]) -> Result<[Buffer<f32>; 3], Error> {
    let [a, b, c] = sizes.map(|it| queue.zeros(it.iter().product()));
    Ok([a?, b?, c?])
}

fn routed(
    queue: &Queue,
    x: [usize; 2],
    weights: Sizes,
    ids: usize,
    y: [usize; 2],
) -> Result<Fence, Error> {
    let [a, b, mut c] = zeros(queue, [[1, x[0], x[1]], weights, [1, y[0], y[1]]])?;
    let (ids, weights) = (
        queue.zeros::<u32>(ids)?,
        b.matrices(weights[1], weights[2])?,
    );
    queue.gemm_routed(
        1.0,
        a.matrix(x[0], x[1])?,
        weights,
        &ids,
        0.0,
        c.matrix_mut(y[0], y[1])?,
    )
}

fn indexed(
    queue: &Queue,
    sizes: [Sizes; 3],
    lists: [usize; 2],
    ends: Option<usize>,
) -> Result<Fence, Error> {
    let ([a, b, mut c], all) = (zeros(queue, sizes)?, queue.zeros::<u32>(16)?);
    let (a, b) = (
        a.matrices(sizes[0][1], sizes[0][2])?,
        b.matrices(sizes[1][1], sizes[1][2])?,
    );
    let (c, ends) = (
        c.matrices_mut(sizes[2][1], sizes[2][2])?,
        ends.map(|it| all.slice(..it)).transpose()?,
    );
    queue.gemm_indexed(
        1.0,
        a,
        all.slice(..lists[0])?,
        b,
        all.slice(..lists[1])?,
        ends,
        0.0,
        c,
    )
}

fn wrong_shapes_and_lengths_are_refused_before_a_launch(env: &Env) -> Result<()> {
    let (queue, weights) = (Queue::new(&env.device())?, [5, 3, 4]);
    for (x, ids, y, phrase) in [
        (
            [2, 7],
            6,
            [6, 4],
            "each matrix of weights is 3×4, but x is 2×7: it needs 7 rows",
        ),
        (
            [2, 3],
            6,
            [6, 5],
            "y is 6×5, but each matrix of weights is 3×4: it needs 4 columns",
        ),
        ([2, 3], 5, [5, 4], "y has 5 rows, but x has 2"),
        ([4, 3], 2, [2, 4], "y has 2 rows, but x has 4"),
        ([0, 3], 2, [2, 4], "y has 2 rows, but x has 0"),
        ([2, 3], 5, [6, 4], "there are 5 ids, but y has 6 rows"),
        ([2, 3], 7, [6, 4], "there are 7 ids, but y has 6 rows"),
    ] {
        invalid(routed(&queue, x, weights, ids, y), &[phrase]);
    }
    for (b, c, lists, ends, phrase) in [
        (
            [5, 7, 4],
            [6, 2, 4],
            [6, 6],
            None,
            "each matrix of B is 7×4, but each matrix of A is 2×3: it needs 3 rows",
        ),
        (weights, [6, 2, 5], [6, 6], None, "it needs 4 columns"),
        (weights, [6, 3, 4], [6, 6], None, "it needs 2 rows"),
        (
            weights,
            [6, 2, 4],
            [6, 5],
            None,
            "6 indices into A, but 5 into B",
        ),
        (
            weights,
            [6, 2, 4],
            [9, 10],
            Some(6),
            "9 indices into A, but 10 into B",
        ),
        (
            weights,
            [6, 2, 4],
            [5, 5],
            None,
            "there are 5 terms, but C has 6 matrices",
        ),
        (
            weights,
            [6, 2, 4],
            [7, 7],
            None,
            "there are 7 terms, but C has 6 matrices",
        ),
        (
            weights,
            [6, 2, 4],
            [6, 6],
            Some(5),
            "there are 5 ends, but C has 6 matrices",
        ),
        (
            weights,
            [6, 2, 4],
            [6, 6],
            Some(7),
            "there are 7 ends, but C has 6 matrices",
        ),
    ] {
        invalid(indexed(&queue, [[9, 2, 3], b, c], lists, ends), &[phrase]);
    }
    assert!(
        env.sim()
            .is_none_or(|it| it.calls_to("cuLaunchKernel") == 0)
    );
    Ok(())
}

fn empty_results_launch_nothing_and_empty_lists_leave_no_terms(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    routed(&queue, [0, 3], [5, 3, 4], 0, [0, 4])?;
    routed(&queue, [2, 3], [5, 3, 4], 0, [0, 4])?;
    routed(&queue, [2, 3], [5, 3, 0], 4, [4, 0])?;
    indexed(&queue, [[9, 2, 3], [5, 3, 4], [0, 2, 4]], [0, 0], None)?;
    indexed(&queue, [[9, 2, 3], [5, 3, 4], [0, 2, 4]], [7, 7], Some(0))?;
    indexed(&queue, [[9, 0, 3], [5, 3, 4], [6, 0, 4]], [7, 7], Some(6))?;
    assert!(
        env.sim()
            .is_none_or(|it| it.calls_to("cuLaunchKernel") == 0)
    );
    Case::indexed([2, 4, 3], 5, [vec![], vec![]], Some(vec![0, 3, u32::MAX]))
        .check::<f32, f32>(&queue)
}

fn counts_and_sizes_past_the_limits_are_refused(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (one, id, mut y) = (
        queue.upload(&[2.0_f32])?,
        queue.upload(&[(1_u32 << 20) - 1])?,
        queue.zeros::<f32>(1)?,
    );
    let repeated = |rows, cols| MatRef::with_strides(&one, rows, cols, 0, 0);
    let mut route = |x, weights| queue.gemm_routed(1.0, x, weights, &id, 0.0, y.matrix_mut(1, 1)?);
    invalid(
        route(repeated(1, 1)?, repeated((1 << 20) + 1, 1)?.row_chunks(1)?),
        &["at most 1048576 matrices of weights"],
    );
    invalid(
        route(repeated(1, 1 << 31)?, repeated(1 << 31, 1)?.into()),
        &["x is 1×2147483648", "at most 2147483647"],
    );
    route(repeated(1, 1)?, repeated(1 << 20, 1)?.row_chunks(1)?)?;
    assert_eq!(queue.to_vec(&y)?, [4.0]);

    let mut sum = |count| {
        let pool = repeated(count, 1)?.row_chunks(1)?;
        queue.gemm_indexed(
            3.0,
            pool.clone(),
            &id,
            pool,
            &id,
            None,
            0.0,
            y.matrix_mut(1, 1)?,
        )
    };
    invalid(sum(1 << 31), &["at most 2147483647 matrices in an operand"]);
    sum((1 << 31) - 1)?;
    assert_eq!(queue.to_vec(&y)?, [12.0]);
    Ok(())
}

fn more_than_the_most_results_are_refused(env: &Env) -> Result<()> {
    const COUNT: usize = (1 << 28) + 1;
    let queue = Queue::new(&env.device())?;
    let (one, ids, mut out) = (
        queue.zeros::<f32>(1)?,
        queue.alloc::<u32>(COUNT)?,
        queue.alloc::<f32>(COUNT)?,
    );
    let one = one.matrix(1, 1)?;
    invalid(
        queue.gemm_routed(1.0, one, one, &ids, 0.0, out.matrix_mut(COUNT, 1)?),
        &["at most 268435456 rows"],
    );
    let outcome = queue.gemm_indexed(
        1.0,
        one,
        &ids,
        one,
        &ids,
        None,
        0.0,
        out.matrices_mut(1, 1)?,
    );
    invalid(outcome, &["at most 268435456 matrices of C"]);
    Ok(())
}

fn memory_of_another_device_is_refused(_: &Env) -> Result<()> {
    on(Profile::TwoGpus, |env, sim| {
        let (here, there) = (Queue::new(&env.device())?, Queue::new(&sim.device(1)?)?);
        here.device().enable_peer_access(there.device())?;
        let cases = [
            Case::routed([1, 1, 1], 1, vec![0]),
            Case::indexed([1; 3], 1, [vec![0], vec![0]], Some(vec![1])),
        ];
        for case in cases {
            for stray in 0..3 + case.indices.lists().len() {
                let mut uploaded = case.upload::<f32, f32>(&here)?;
                match stray {
                    0 | 1 => there.move_to(Space::Device, &mut uploaded.inputs[stray])?,
                    2 => there.move_to(Space::Device, &mut uploaded.output)?,
                    _ => there.move_to(Space::Device, &mut uploaded.lists[stray - 3])?,
                }
                let outcome = uploaded
                    .multiply(&here)
                    .map_err(|it| it.downcast::<Error>().unwrap());
                invalid(outcome, &["is on device 1"]);
            }
        }
        Ok(())
    })
}

register! {
    both: [
        wrong_shapes_and_lengths_are_refused_before_a_launch,
        empty_results_launch_nothing_and_empty_lists_leave_no_terms,
        counts_and_sizes_past_the_limits_are_refused,
    ],
    huge: [more_than_the_most_results_are_refused],
    sim: [memory_of_another_device_is_refused],
}
