//! Steps that fill a buffer, or make one copy between buffers.

use std::ops::Range;

use anyhow::Result;
use cuda_copy::Space;
use cuda_copy_tests::pieces::Boxed;
use fastrand::Rng;

use super::turn::{Turn, length, noise, pick, place, span};

pub fn fill(turn: &mut Turn<'_>) -> Result<()> {
    match turn.rng.u8(..6) {
        0 => fill_with::<1>(turn),
        1 => fill_with::<2>(turn),
        2 => fill_with::<3>(turn),
        3 => fill_with::<4>(turn),
        4 => fill_with::<8>(turn),
        _ => fill_with::<67>(turn),
    }
}

fn fill_with<const N: usize>(turn: &mut Turn<'_>) -> Result<()> {
    let value: [u8; N] = noise(&mut turn.rng, N).try_into()?;
    let mut range = span(&mut turn.rng, 4096, turn.a.len());
    range.end -= range.len() % N;
    let dst = turn.a.buffer.slice_mut(range.clone())?.cast()?;
    turn.lane.queue.fill(dst, value)?;
    turn.a.bytes[range.clone()].copy_from_slice(&value.repeat(range.len() / N));
    Ok(())
}

pub fn copy(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, .. } = turn;
    let to = span(rng, b.len(), a.len());
    let from = place(rng, to.len(), b.len());
    let dst = a.buffer.slice_mut(to.clone())?;
    turn.lane.queue.copy(dst, b.buffer.slice(from.clone())?)?;
    a.bytes[to].copy_from_slice(&b.bytes[from]);
    Ok(())
}

pub fn copy_between_halves(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let at = rng.usize(..=a.len());
    let len = length(rng, at.min(a.len() - at));
    let (head, tail) = a.buffer.as_slice_mut().split_at(at)?;
    let src = head.as_slice().slice(..len)?;
    turn.lane.queue.copy(tail.slice(..len)?, src)?;
    a.bytes.copy_within(..len, at);
    Ok(())
}

pub fn copy_within(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let from = span(rng, usize::MAX, a.len());
    let to = place(rng, from.len(), a.len()).start;
    let stream = turn.lane.queue.stream();
    stream.copy_within(&mut a.buffer, to, from.clone())?;
    a.bytes.copy_within(from, to);
    Ok(())
}

/// A box in each of two slices of these lengths, and where in them it lies. `None` if it does not fit.
pub fn boxes(rng: &mut Rng, totals: [usize; 2]) -> Option<[(Boxed, Range<usize>); 2]> {
    let sizes = [
        rng.usize(1..24),
        pick(rng, [1, 2, 3, 4, 40]),
        rng.usize(1..4),
    ];
    let [to, from] = totals.map(|total| {
        let boxed = Boxed::random(rng, sizes);
        (boxed.span() <= total).then(|| (boxed, place(rng, boxed.span(), total)))
    });
    Some([to?, from?])
}

pub fn copy_pitched(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, .. } = turn;
    let Some([(to, dst), (from, src)]) = boxes(rng, [a.len(), b.len()]) else {
        return Ok(());
    };
    let (target, source) = (
        a.buffer.slice_mut(dst.clone())?,
        b.buffer.slice(src.clone())?,
    );
    (turn.lane.queue).copy_pitched(target, to.pitch(), source, from.pitch(), to.extent())?;
    let copied = to.copied(&a.bytes[dst.clone()], &from, &b.bytes[src]);
    a.bytes[dst].copy_from_slice(&copied);
    Ok(())
}

pub fn prefetch(turn: &mut Turn<'_>) -> Result<()> {
    let queue = &turn.lane.queue;
    turn.around.graphs.move_to(queue, Space::Managed, turn.a)?;
    let to = pick(&mut turn.rng, [Space::Device, Space::Pinned]);
    queue.stream().prefetch(&turn.a.buffer, to)?;
    Ok(())
}
