//! Steps that fill a buffer, or make one copy between buffers.

use anyhow::Result;
use cuda_copy::{Extent, Pitch, Space};
use fastrand::Rng;

use super::turn::{Turn, length, noise, pick, place, span};

pub fn fill(turn: &mut Turn<'_>) -> Result<()> {
    match turn.rng.u8(..5) {
        0 => fill_with::<1>(turn),
        1 => fill_with::<2>(turn),
        2 => fill_with::<3>(turn),
        3 => fill_with::<4>(turn),
        _ => fill_with::<8>(turn),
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

pub fn copy_pitched(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, .. } = turn;
    let (width, rows, layers) = (rng.usize(1..24), rng.usize(1..5), rng.usize(1..4));
    let lay_out = |rng: &mut Rng, total: usize| {
        let row = width + pick(rng, [0, 1, 8]);
        let layer = rows * row + pick(rng, [0, 0, 5]);
        let len = (layers - 1) * layer + (rows - 1) * row + width;
        (len <= total).then(|| (place(rng, len, total), row, layer))
    };
    let (Some((to, to_row, to_layer)), Some((from, from_row, from_layer))) =
        (lay_out(rng, a.len()), lay_out(rng, b.len()))
    else {
        return Ok(());
    };
    turn.lane.queue.stream().copy_pitched(
        a.buffer.slice_mut(to.clone())?,
        Pitch::new(to_row).layer(to_layer),
        b.buffer.slice(from.clone())?,
        Pitch::new(from_row).layer(from_layer),
        Extent::new(width, rows).layers(layers),
    )?;
    for (layer, row) in (0..layers).flat_map(|layer| (0..rows).map(move |row| (layer, row))) {
        let src = &b.bytes[from.start + layer * from_layer + row * from_row..][..width];
        a.bytes[to.start + layer * to_layer + row * to_row..][..width].copy_from_slice(src);
    }
    Ok(())
}

pub fn prefetch(turn: &mut Turn<'_>) -> Result<()> {
    let queue = &turn.lane.queue;
    queue.move_to(Space::Managed, &mut turn.a.buffer)?;
    let to = pick(&mut turn.rng, [Space::Device, Space::Pinned]);
    queue.stream().prefetch(&turn.a.buffer, to)?;
    Ok(())
}
