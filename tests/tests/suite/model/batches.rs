//! Steps that make many copies in one call.

use anyhow::Result;
use cuda_copy_tests::pieces::{blocks_copied, carve};
use fastrand::Rng;

use super::turn::{Turn, noise, pick, pieces, place};

pub fn write_many(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let mut writes: Vec<_> = pieces(rng, a.len().min(turn.lane.longest))
        .into_iter()
        .map(|range| (range.start, noise(rng, range.len())))
        .collect();
    rng.shuffle(&mut writes);
    let queue = &turn.lane.queue;
    queue.write_many(&mut a.buffer, writes.iter().copied())?;
    for (offset, bytes) in writes {
        a.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    Ok(())
}

pub fn download_many(turn: &mut Turn<'_>) -> Result<()> {
    let (mut sources, mut expected) = (Vec::new(), Vec::new());
    for entry in [&*turn.a, &*turn.b, &*turn.c, &*turn.a] {
        for range in pieces(&mut turn.rng, entry.len()).into_iter().take(6) {
            sources.push(entry.buffer.slice(range.clone())?);
            expected.extend_from_slice(&entry.bytes[range]);
        }
    }
    let download = turn.lane.queue.download_many(sources)?;
    turn.settle(download, expected);
    Ok(())
}

pub fn copy_many(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, c, .. } = turn;
    let mut copies = Vec::new();
    for to in pieces(rng, a.len()) {
        let source = pick(rng, [&**b, &**b, &**c]);
        if to.end <= source.len() {
            // The same offsets at both ends make neighbours, which are merged.
            let elsewhere = place(rng, to.len(), source.len());
            let from = if rng.bool() { to.clone() } else { elsewhere };
            copies.push((to, source.buffer.slice(from.clone())?, &source.bytes[from]));
        }
    }
    let targets = copies.iter().map(|(to, ..)| to.clone());
    let targets = carve(a.buffer.as_slice_mut(), targets)?;
    let sources = copies.iter().map(|&(_, src, _)| src);
    turn.lane
        .queue
        .copy_many(targets.into_iter().zip(sources))?;
    for (to, _, bytes) in copies {
        a.bytes[to].copy_from_slice(bytes);
    }
    Ok(())
}

/// A block length, and pairs of block indices with no destination twice.
fn block_pairs(rng: &mut Rng, dst_len: usize, src_len: usize) -> (usize, Vec<(usize, usize)>) {
    let len = pick(rng, [1, 7, 16, 48, 256, 5000]);
    let [targets, sources] = [dst_len, src_len].map(|total| (total / len).min(32));
    if sources == 0 {
        return (len, Vec::new());
    }
    let mut targets: Vec<_> = (0..targets).collect();
    let in_order = rng.u8(..4) == 0;
    if !in_order {
        rng.shuffle(&mut targets);
    }
    targets.truncate(pick(rng, [1, 3, 9, 20]));
    let pairs = targets.into_iter().map(|dst| match in_order {
        true => (dst, (dst + 16) % sources),
        false => (dst, rng.usize(..sources)),
    });
    (len, pairs.collect())
}

pub fn copy_blocks(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, b, .. } = turn;
    let (len, pairs) = block_pairs(rng, a.len(), b.len());
    let queue = &turn.lane.queue;
    queue.copy_blocks(&mut a.buffer, &b.buffer, len, pairs.clone())?;
    a.bytes = blocks_copied(&a.bytes, &b.bytes, len, &pairs);
    Ok(())
}

pub fn copy_blocks_within(turn: &mut Turn<'_>) -> Result<()> {
    let Turn { rng, a, .. } = turn;
    let (len, pairs) = block_pairs(rng, a.len(), a.len());
    let queue = &turn.lane.queue;
    queue.copy_blocks_within(&mut a.buffer, len, pairs.clone())?;
    a.bytes = blocks_copied(&a.bytes, &a.bytes, len, &pairs);
    Ok(())
}
