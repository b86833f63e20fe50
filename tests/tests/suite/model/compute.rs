//! Steps that launch kernels and multiply matrices.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use cuda_copy::{Activation, ErrorKind, F8E4M3, Fusion, LaunchConfig, MatRef, Slice};
use cuda_copy_tests::pieces::carve;
use fastrand::Rng;

use super::turn::{Turn, pick, place};
use super::world::{Entry, Lane};

/// The bytes of `count` words at some place in `entry`, which has room for them.
fn place_words(rng: &mut Rng, count: usize, entry: &Entry) -> Range<usize> {
    let words = place(rng, count, entry.len() / 4);
    4 * words.start..4 * words.end
}

impl Entry {
    pub fn words<T: Pod>(&self, bytes: &Range<usize>) -> Result<Slice<'_, T>> {
        Ok(self.buffer.slice(bytes.clone())?.cast()?)
    }

    pub fn model<T: Pod>(&self, bytes: &Range<usize>) -> Vec<T> {
        pod_collect_to_vec(&self.bytes[bytes.clone()])
    }

    /// Makes a range hold small natural numbers as `f32`, whose products are exact in any order.
    pub fn make_exact(&mut self, rng: &mut Rng, lane: &Lane, bytes: &Range<usize>) -> Result<()> {
        let is_small = |value: &f32| f32::from(*value as u8).to_bits() == value.to_bits();
        if lane.repeats || !self.model(bytes).iter().all(is_small) {
            let values: Vec<_> = (0..bytes.len() / 4)
                .map(|_| f32::from(rng.u8(..5)))
                .collect();
            let dst = self.buffer.slice_mut(bytes.clone())?.cast()?;
            lane.queue.write(dst, &values)?;
            self.bytes[bytes.clone()].copy_from_slice(cast_slice(&values));
        }
        Ok(())
    }

    fn set_to_sums(&mut self, bytes: Range<usize>, words: Vec<u32>, addend: u32) {
        let sums: Vec<_> = words.iter().map(|word| word.wrapping_add(addend)).collect();
        self.bytes[bytes].copy_from_slice(cast_slice(&sums));
    }
}

fn grid() -> LaunchConfig {
    LaunchConfig::new(2, 64)
}

/// Keeps a real GPU busy, so that the next steps queue up and then run back to back.
pub fn stall(turn: &mut Turn<'_>) -> Result<()> {
    let (queue, one_thread) = (&turn.lane.queue, LaunchConfig::new(1, 1));
    // SAFETY: the kernel takes a time in nanoseconds, and touches no memory.
    unsafe { queue.launch(&turn.kernels.spin, one_thread, 200_000_u64) }?;
    Ok(())
}

pub fn launch(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, .. } = turn;
    let count = rng.usize(..=(a.len().min(b.len()) / 4).min(256));
    let (to, from) = (place_words(rng, count, a), place_words(rng, count, b));
    let (dst, addend) = (a.buffer.slice_mut(to.clone())?.cast::<u32>()?, rng.u32(..));
    let arguments = (dst, b.words::<u32>(&from)?, addend, count as u64);
    // SAFETY: these are the kernel's parameters, and both slices have `count` elements.
    unsafe { turn.lane.queue.launch(&turn.kernels.add, grid(), arguments) }?;
    a.set_to_sums(to, b.model(&from), addend);
    Ok(())
}

pub fn launch_reading_pointers(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, c, .. } = turn;
    let count = rng.usize(1..5);
    let len = rng.usize(..=((a.len() / count).min(b.len()).min(c.len()) / 4).min(64));
    let (mut sources, mut stacked) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let source = pick(rng, [&**b, &**c]);
        let from = place_words(rng, len, source);
        sources.push(source.words::<u32>(&from)?);
        stacked.extend_from_slice(&source.bytes[from]);
    }
    let (queue, maker) = (&turn.lane.queue, pick(rng, [&turn.lane, &turn.other]));
    let table = maker.queue.pointer_array(sources)?;
    let dims = maker.queue.upload(&[count as u64, len as u64])?;
    let to = place_words(rng, count * len, a);
    let dst = a.buffer.slice_mut(to.clone())?.cast::<u32>()?;
    // SAFETY: the table lists `count` arrays of `len` elements, and `dst` has room for them all.
    unsafe { queue.launch(&turn.kernels.stack, grid(), (dst, &table, &dims)) }?;
    a.bytes[to].copy_from_slice(&stacked);
    Ok(())
}

pub fn launch_writing_pointers(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, .. } = turn;
    let len = rng.usize(..=(a.len().min(b.len()) / 4).min(64));
    let (first, second) = (place_words(rng, len, a), place_words(rng, len, b));
    let targets = [
        a.buffer.slice_mut(first.clone())?.cast::<u32>()?,
        b.buffer.slice_mut(second.clone())?.cast()?,
    ];
    let (queue, maker) = (&turn.lane.queue, pick(rng, [&turn.lane, &turn.other]));
    let (table, addend) = (maker.queue.pointer_array_mut(targets)?, rng.u32(..));
    let arguments = (&table, 2_u64, len as u64, addend);
    // SAFETY: the table lists two distinct arrays of `len` elements.
    unsafe { queue.launch(&turn.kernels.bump_each, grid(), arguments) }?;
    drop(table);
    for (entry, range) in [(a, first), (b, second)] {
        entry.set_to_sums(range.clone(), entry.model(&range), addend);
    }
    Ok(())
}

pub fn gemm(turn: &mut Turn<'_>) -> Result<()> {
    multiply(turn, None)
}

pub fn gemm_batched(turn: &mut Turn<'_>) -> Result<()> {
    let count = turn.rng.usize(1..6);
    multiply(turn, Some(count))
}

/// Elements of the first buffer become sums that are long enough to be sliced. Each is the square of a part of one
/// temporary vector, which has ones behind a few elements of the second buffer.
pub fn gemm_long_sums(turn: &mut Turn<'_>) -> Result<()> {
    const TERMS: usize = 1 << 16;
    const HEAD: usize = 8;
    let Turn { rng, a, b, .. } = turn;
    let (count, even, one_shape) = (rng.usize(1..4), rng.bool(), rng.u8(..3) > 0);
    let (Some(outs), Some(heads)) = (
        lay_out(rng, (0..count).map(|_| 1), even, a),
        lay_out(rng, [HEAD].into_iter(), true, b),
    ) else {
        return Ok(());
    };
    b.make_exact(rng, &turn.other, &heads[0])?;
    let (queue, maker) = (&turn.lane.queue, pick(rng, [&turn.lane, &turn.other]));
    let mut terms = maker.queue.alloc::<f32>(HEAD + TERMS)?;
    maker.queue.fill(&mut terms, 1.0)?;
    queue.copy(terms.slice_mut(..HEAD)?, b.words::<f32>(&heads[0])?)?;

    let parts = Vec::from_iter((0..count).map(|index| {
        let start = if even { index } else { rng.usize(..HEAD) };
        start..start + TERMS - if one_shape { 0 } else { 100 * index }
    }));
    let (mut rows, mut results) = (Vec::new(), Vec::new());
    for (part, out) in (parts.iter()).zip(carve(a.buffer.as_slice_mut(), outs.iter().cloned())?) {
        rows.push(terms.slice(part.clone())?.matrix(1, part.len())?);
        results.push(out.cast::<f32>()?.matrix_mut(1, 1)?);
    }
    let columns = rows.iter().map(|row| row.transpose());
    queue.gemm_batched(1.0, rows.clone(), columns, 0.0, results)?;

    let head = b.model::<f32>(&heads[0]);
    for (part, out) in parts.into_iter().zip(outs) {
        let squares: f32 = head[part.start..].iter().map(|it| it * it).sum();
        let sum = squares + (part.end - HEAD) as f32;
        a.bytes[out].copy_from_slice(&sum.to_ne_bytes());
    }
    Ok(())
}

/// The first buffer's matrices become the ReLU of the second's × a shared one of the third + its bias.
pub fn gemm_fused(turn: &mut Turn<'_>) -> Result<()> {
    let Turn {
        rng,
        a: out,
        b: left,
        c: right,
        ..
    } = turn;
    let [count, m, n, k] = [(); 4].map(|()| rng.usize(1..5));
    let (Some(outs), Some(lefts), Some(rights)) = (
        lay_out(rng, [count * m * n].into_iter(), true, out),
        lay_out(rng, [count * m * k].into_iter(), true, left),
        lay_out(rng, [k * n, n].into_iter(), true, right),
    ) else {
        return Ok(());
    };
    left.make_exact(rng, &turn.other, &lefts[0])?;
    right.make_exact(rng, &turn.other, &(rights[0].start..rights[1].end))?;
    turn.lane.queue.gemm_fused(
        -1.0,
        left.words::<f32>(&lefts[0])?.matrices(m, k)?,
        right.words::<f32>(&rights[0])?.matrix(k, n)?,
        0.0,
        out.buffer
            .slice_mut(outs[0].clone())?
            .cast::<f32>()?
            .matrices_mut(m, n)?,
        Fusion::new()
            .bias(right.words(&rights[1])?)
            .activation(Activation::Relu),
    )?;
    let [lhs, rhs, bias] = [
        left.model::<f32>(&lefts[0]),
        right.model(&rights[0]),
        right.model(&rights[1]),
    ];
    let sum = |at: usize| {
        (0..k)
            .map(|i| lhs[at / n * k + i] * rhs[i * n + at % n])
            .sum::<f32>()
    };
    let values = Vec::from_iter((0..count * m * n).map(|at| (bias[at % n] - sum(at)).max(0.0)));
    out.bytes[outs[0].clone()].copy_from_slice(cast_slice(&values));
    Ok(())
}

/// The first buffer's matrices become products of 8-bit ones, with scales for their rows in the second buffer and for their
/// columns in the third. Only some machines have that.
pub fn gemm_scaled(turn: &mut Turn<'_>) -> Result<()> {
    const K: usize = 16;
    let Turn { rng, a, b, c, .. } = turn;
    let (count, m, n) = (rng.usize(1..3), rng.usize(1..4), 4);
    let lens = [pick(rng, [1, m, count * m]), pick(rng, [1, n])];
    let (Some(outs), Some(rows), Some(columns)) = (
        lay_out(rng, [count * m * n].into_iter(), true, a),
        lay_out(rng, [lens[0]].into_iter(), true, b),
        lay_out(rng, [lens[1]].into_iter(), true, c),
    ) else {
        return Ok(());
    };
    b.make_exact(rng, &turn.other, &rows[0])?;
    c.make_exact(rng, &turn.lane, &columns[0])?;
    let queue = &turn.lane.queue;
    let (ones, mut aligned) = (
        queue.upload(&[F8E4M3::from_f32(1.0); 6 * K])?,
        queue.alloc::<f32>(count * m * n)?,
    );
    let (x, weights) = (
        ones.slice(..count * m * K)?.matrices(m, K)?,
        ones.slice(..n * K)?.matrix(n, K)?,
    );
    let fusion = Fusion::new().scales(b.words(&rows[0])?, c.words(&columns[0])?);
    match queue.gemm_fused(
        1.0,
        x,
        weights.transpose(),
        0.0,
        aligned.matrices_mut(m, n)?,
        fusion,
    ) {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(()),
        outcome => outcome?,
    };
    queue.copy(
        a.buffer.slice_mut(outs[0].clone())?.cast::<f32>()?,
        &aligned,
    )?;
    let (rows, columns) = (b.model::<f32>(&rows[0]), c.model::<f32>(&columns[0]));
    let values = Vec::from_iter(
        (0..count * m * n).map(|at| K as f32 * rows[at / n % lens[0]] * columns[at % lens[1]]),
    );
    a.bytes[outs[0].clone()].copy_from_slice(cast_slice(&values));
    Ok(())
}

/// Where matrices of these numbers of elements lie in `entry`: disjoint, in order, and end to end or
/// not. `None` if they do not fit.
pub fn lay_out(
    rng: &mut Rng,
    lens: impl Iterator<Item = usize>,
    even: bool,
    entry: &Entry,
) -> Option<Vec<Range<usize>>> {
    let (mut ranges, mut end) = (Vec::new(), pick(rng, [0, 0, 0, 4, 64]));
    for len in lens {
        ranges.push(end..end + 4 * len);
        end += 4 * len;
        if !even {
            end = end.next_multiple_of(16) + pick(rng, [0, 0, 16, 32, 4]);
        }
    }
    (end <= entry.len()).then_some(ranges)
}

/// The first buffer's matrices become alpha × the second's × the third's + beta × themselves.
fn multiply(turn: &mut Turn<'_>, batch: Option<usize>) -> Result<()> {
    let Turn { rng, a, b, c, .. } = turn;
    let (out, left, right) = (a, b, c);
    let (mut count, even, one_shape) = (batch.unwrap_or(1), rng.u8(..3) == 0, rng.bool());
    let [mut m, mut n, mut k] = [(); 3].map(|()| rng.usize(1..5));
    // A long sum goes to the panel kernel or to cuBLAS. The rest shrinks to make room for it.
    let room = left.len().min(right.len()) / (4 * 144);
    if room >= count.min(3) && rng.u8(..4) > 0 {
        count = count.max(batch.map_or(1, |_| 3)).min(room);
        (m, n, k) = (
            m.min(room / count),
            n.min(room / count),
            pick(rng, [129, 132, 132]),
        );
    }
    let rows = Vec::from_iter((0..count).map(|index| if one_shape { m } else { 1 + index % 3 }));
    let (down, across) = pick(rng, [(n, 1), (n, 1), (1, k), (1, k), (0, 1), (1, 1)]);
    let [alpha, beta] = [pick(rng, [1.0_f32, 2.0]), pick(rng, [0.0, 1.0])];
    let right_count = pick(rng, [count, count, 1]);
    let (Some(outs), Some(lefts), Some(rights)) = (
        lay_out(rng, rows.iter().map(|m| m * n), even, out),
        lay_out(rng, rows.iter().map(|m| m * k), even, left),
        lay_out(rng, (0..right_count).map(|_| k * n), even, right),
    ) else {
        return Ok(());
    };
    let whole = |ranges: &[Range<usize>]| ranges[0].start..ranges[ranges.len() - 1].end;
    left.make_exact(rng, &turn.other, &whole(&lefts))?;
    right.make_exact(rng, &turn.lane, &whole(&rights))?;
    if beta != 0.0 {
        out.make_exact(rng, &turn.other, &whole(&outs))?;
    }

    let (mut lhs, mut rhs, mut results) = (Vec::new(), Vec::new(), Vec::new());
    for (range, &m) in lefts.iter().zip(&rows) {
        lhs.push(left.words::<f32>(range)?.matrix(m, k)?);
    }
    for range in &rights {
        let words = right.words::<f32>(range)?;
        rhs.push(MatRef::with_strides(words, k, n, down, across)?);
    }
    let parts = carve(out.buffer.as_slice_mut(), outs.iter().cloned())?;
    for (part, &m) in parts.into_iter().zip(&rows) {
        results.push(part.cast::<f32>()?.matrix_mut(m, n)?);
    }
    let queue = &turn.lane.queue;
    match batch {
        Some(_) => queue.gemm_batched(alpha, lhs, rhs, beta, results)?,
        None => queue.gemm(alpha, lhs[0], rhs[0], beta, results.remove(0))?,
    };

    for (index, range) in outs.into_iter().enumerate() {
        let lhs = left.model::<f32>(&lefts[index]);
        let rhs = right.model::<f32>(&rights[index % right_count]);
        let mut values = out.model::<f32>(&range);
        for (at, value) in values.iter_mut().enumerate() {
            let terms = (0..k).map(|i| lhs[at / n * k + i] * rhs[i * down + at % n * across]);
            *value = alpha * terms.sum::<f32>() + if beta == 0.0 { 0.0 } else { *value };
        }
        out.bytes[range].copy_from_slice(cast_slice(&values));
    }
    Ok(())
}
