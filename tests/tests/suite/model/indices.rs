//! Steps that multiply by indices on the device.
//!
//! The first buffer has the results, the second the factors, and the third the indices. Those are written first, or else
//! are whatever earlier steps have left there.

use std::ops::Range;

use anyhow::Result;
use bytemuck::cast_slice;
use cuda_copy::MatRef;

use super::compute::lay_out;
use super::turn::{Turn, pick};

/// So many ids or ends take several launches to prepare.
const MANY: usize = 4100;

/// Where a step's operands are, in bytes.
struct Operands {
    out: Range<usize>,
    factors: Vec<Range<usize>>,
    lists: Vec<Range<usize>>,
    beta: f32,
}

/// Lays out so many results, factors and indices, if they fit. Written indices are mostly below their list's bound.
fn prepare(
    turn: &mut Turn<'_>,
    results: usize,
    factors: [usize; 2],
    lists: &[(usize, usize)],
) -> Result<Option<Operands>> {
    let Turn { rng, a, b, c, .. } = turn;
    let (Some(mut out), Some(factors), Some(places)) = (
        lay_out(rng, [results].into_iter(), true, a),
        lay_out(rng, factors.into_iter(), false, b),
        lay_out(rng, lists.iter().map(|it| it.0), false, c),
    ) else {
        return Ok(None);
    };
    let (out, beta) = (out.remove(0), pick(rng, [0.0, 1.0]));
    b.make_exact(rng, &turn.other, &(factors[0].start..factors[1].end))?;
    if beta != 0.0 {
        a.make_exact(rng, &turn.other, &out)?;
    }
    for (bytes, &(len, bound)) in places.iter().zip(lists) {
        if rng.u8(..4) > 0 {
            let indices = Vec::from_iter((0..len).map(|_| rng.u32(..=bound as u32)));
            let writer = pick(rng, [&turn.lane, &turn.other]);
            writer
                .queue
                .write(c.buffer.slice_mut(bytes.clone())?.cast()?, &indices)?;
            c.bytes[bytes.clone()].copy_from_slice(cast_slice(&indices));
        }
    }
    Ok(Some(Operands {
        out,
        factors,
        lists: places,
        beta,
    }))
}

impl Operands {
    /// Sets each result in the model to its sum, plus beta times itself.
    fn finish(&self, turn: &mut Turn<'_>, sum: impl Fn(usize) -> f32) {
        let old = turn.a.model::<f32>(&self.out).into_iter().enumerate();
        let values =
            Vec::from_iter(old.map(|(at, old)| sum(at) + if self.beta == 0.0 { 0.0 } else { old }));
        turn.a.bytes[self.out.clone()].copy_from_slice(cast_slice(&values));
    }
}

pub fn gemm_routed(turn: &mut Turn<'_>) -> Result<()> {
    let [inputs, fan_out, matrices, n, k] = [(); 5].map(|()| turn.rng.usize(1..5));
    // A lone matrix that stands for many makes the sort a long one.
    let copies = if turn.rng.u8(..4) == 0 { MANY } else { 1 };
    let (rows, matrices) = (inputs * fan_out, if copies > 1 { 1 } else { matrices });
    let Some(it) = prepare(
        turn,
        rows * n,
        [inputs * k, matrices * k * n],
        &[(rows, matrices * copies)],
    )?
    else {
        return Ok(());
    };
    let (x, weights) = (
        turn.b.words::<f32>(&it.factors[0])?,
        turn.b.words::<f32>(&it.factors[1])?,
    );
    // Its rows are then all the same.
    let down = if copies > 1 { 0 } else { n };
    let weights =
        MatRef::with_strides(weights, matrices * copies * k, n, down, 1)?.row_chunks(k)?;
    let y = turn
        .a
        .buffer
        .slice_mut(it.out.clone())?
        .cast::<f32>()?
        .matrix_mut(rows, n)?;
    turn.lane.queue.gemm_routed(
        1.0,
        x.matrix(inputs, k)?,
        weights,
        turn.c.words(&it.lists[0])?,
        it.beta,
        y,
    )?;

    let ([x, weights], ids) = (
        [0, 1].map(|at| turn.b.model::<f32>(&it.factors[at])),
        turn.c.model::<u32>(&it.lists[0]),
    );
    it.finish(turn, |at| {
        let (row, id) = (at / n, ids[at / n] as usize);
        let terms = (0..k).filter(|_| id < matrices * copies);
        terms
            .map(|i| x[row / fan_out * k + i] * weights[(id * k + i) * down + at % n])
            .sum::<f32>()
            + 0.0
    });
    Ok(())
}

pub fn gemm_indexed(turn: &mut Turn<'_>) -> Result<()> {
    let [mut sums, pool, mut m, mut n, k] = [(); 5].map(|()| turn.rng.usize(1..5));
    let has_ends = turn.rng.u8(..4) > 0;
    if has_ends && turn.a.len().min(turn.c.len()) > 5 * MANY && turn.rng.bool() {
        (sums, m, n) = (MANY, 1, 1);
    }
    let terms = if has_ends { turn.rng.usize(..12) } else { sums };
    let lists = [(terms, pool), (terms, pool), (sums, terms + 1)];
    let Some(it) = prepare(
        turn,
        sums * m * n,
        [pool * m * k, pool * k * n],
        &lists[..2 + usize::from(has_ends)],
    )?
    else {
        return Ok(());
    };
    let (a, b) = (
        turn.b.words::<f32>(&it.factors[0])?,
        turn.b.words::<f32>(&it.factors[1])?,
    );
    let lists = it
        .lists
        .iter()
        .map(|it| turn.c.words::<u32>(it))
        .collect::<Result<Vec<_>>>()?;
    let c = turn
        .a
        .buffer
        .slice_mut(it.out.clone())?
        .cast::<f32>()?
        .matrices_mut(m, n)?;
    let (a, b, ends) = (a.matrices(m, k)?, b.matrices(k, n)?, lists.get(2).copied());
    turn.lane
        .queue
        .gemm_indexed(1.0, a, lists[0], b, lists[1], ends, it.beta, c)?;

    let [a, b] = [0, 1].map(|at| turn.b.model::<f32>(&it.factors[at]));
    let lists = Vec::from_iter(it.lists.iter().map(|it| turn.c.model::<u32>(it)));
    let mut bounds = vec![0];
    for sum in 0..sums {
        bounds.push(
            lists
                .get(2)
                .map_or(sum + 1, |ends| ends[sum] as usize)
                .clamp(bounds[sum], terms),
        );
    }
    it.finish(turn, |at| {
        let (sum, row, column) = (at / (m * n), at / n % m, at % n);
        let pairs = (bounds[sum]..bounds[sum + 1])
            .map(|term| [0, 1].map(|list| lists[list][term] as usize));
        let product = |[left, right]: [usize; 2]| -> f32 {
            (0..k)
                .map(|i| a[(left * m + row) * k + i] * b[(right * k + i) * n + column])
                .sum()
        };
        pairs
            .filter(|it| it[0] < pool && it[1] < pool)
            .map(product)
            .sum::<f32>()
            + 0.0
    });
    Ok(())
}
