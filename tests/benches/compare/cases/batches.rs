//! Many small copies in one call.

use anyhow::Result;
use cuda_copy::{Queue, Space};
use cuda_copy_tests::data::shuffled;

use crate::KIB;
use crate::bench::Bench;
use crate::rig::{POISON, Target};
use crate::row::Figure;

const BATCH_CALL: &str = "batch call";

/// Copies of `size` bytes between the even blocks of two buffers, so that none has a neighbour to
/// merge with.
struct Scatter {
    /// The block of the destination, and that of the source.
    pairs: Vec<(usize, usize)>,
    size: usize,
}

impl Scatter {
    fn random(b: &Bench, count: usize, size: usize) -> Self {
        let count = b.scale(count, 300);
        let blocks = |seed| shuffled(seed, count).into_iter().map(|block| 2 * block);
        Self {
            pairs: blocks(1).zip(blocks(2)).collect(),
            size,
        }
    }

    fn bytes(&self) -> usize {
        self.pairs.len() * self.size
    }

    fn source<'a>(&self, b: &'a Bench, turn: usize) -> &'a [u8] {
        b.host.source(2 * self.bytes(), turn)
    }

    fn block<'a>(&self, bytes: &'a [u8], index: usize) -> &'a [u8] {
        &bytes[index * self.size..][..self.size]
    }

    fn addresses(&self, dst: u64, src: u64) -> impl Iterator<Item = (u64, u64)> {
        let at = |base, block| base + (block * self.size) as u64;
        self.pairs
            .iter()
            .map(move |&(to, from)| (at(dst, to), at(src, from)))
    }

    /// The destination, whose odd blocks must stay as they were. A source in a buffer does not rotate.
    fn target<'a>(&'a self, b: &'a Bench, rotates: bool) -> Result<Target<'a, u8>> {
        let gap = vec![POISON; self.size];
        Target::new(b, Space::Device, 2 * self.bytes(), move |found, turn| {
            let source = self.source(b, if rotates { turn } else { 0 });
            self.pairs.iter().all(|&(to, from)| {
                self.block(found, to) == self.block(source, from)
                    && self.block(found, to + 1) == gap
            })
        })
    }

    /// Each write's offset and bytes.
    fn writes<'a>(&'a self, b: &'a Bench, turn: usize) -> impl Iterator<Item = (usize, &'a [u8])> {
        let source = self.source(b, turn);
        self.pairs
            .iter()
            .map(move |&(to, from)| (to * self.size, self.block(source, from)))
    }

    fn time_writes(&self, b: &Bench, queue: &Queue) -> Result<Figure> {
        b.time(&mut self.target(b, true)?, |dst, turn| {
            Ok(queue
                .write_many(&mut dst.buffer, self.writes(b, turn))?
                .wait()?)
        })
    }

    fn time_blocks(&self, b: &Bench, queue: &Queue) -> Result<Figure> {
        let (src, _) = b.place(Space::Device, self.source(b, 0))?;
        b.time(&mut self.target(b, false)?, |dst, _| {
            Ok(queue
                .copy_blocks(&mut dst.buffer, &src, self.size, self.pairs.iter().copied())?
                .wait()?)
        })
    }
}

pub fn write_many(b: &Bench) -> Result<()> {
    let size = 256;
    let scatter = Scatter::random(b, 10_000, size);
    let ours = b.ours(|queue| scatter.time_writes(b, queue))?;
    let mut dst = scatter.target(b, true)?;
    let cudarc = b.cudarc(|cudarc| {
        // SAFETY: the length is the buffer's, and each side waits for its work on it.
        let mut slice = unsafe { cudarc.borrow::<u8>(dst.address, dst.buffer.len()) };
        b.time(&mut dst, |_, turn| {
            for (offset, src) in scatter.writes(b, turn) {
                cudarc
                    .stream
                    .memcpy_htod(src, &mut slice.slice_mut(offset..offset + size))?;
            }
            Ok(cudarc.stream.synchronize()?)
        })
    });
    b.compare(&ours, cudarc);
    let batch = b.raw(BATCH_CALL, |raw| {
        b.time(&mut dst, |dst, turn| {
            let src = scatter.source(b, turn).as_ptr().expose_provenance() as u64;
            // SAFETY: the blocks are distinct and within their buffers, which are idle.
            unsafe { raw.copy_batch(scatter.addresses(dst.address, src), size) }
        })
    });
    b.compare(&ours, batch);
    Ok(())
}

pub fn download_many(b: &Bench) -> Result<()> {
    const SIZE: usize = 256;
    let scatter = Scatter::random(b, 10_000, SIZE);
    let offsets = || scatter.pairs.iter().map(|&(_, from)| from * SIZE);
    let data = scatter.source(b, b.timer.next_turn());
    let expected: Vec<u8> = offsets()
        .flat_map(|at| &data[at..at + SIZE])
        .copied()
        .collect();
    let (src, from) = b.place(Space::Device, data)?;
    let ours = b.ours(|queue| {
        let step = |_| {
            let slices = offsets().map(|at| src.slice(at..at + SIZE).expect("within the buffer"));
            Ok(queue.download_many(slices)?.wait()?)
        };
        b.time_output(step, |found, _| Ok(*found == *expected))
    })?;
    let mut dst = Target::new(b, Space::Pinned, expected.len(), |found: &[u8], _| {
        found == expected
    })?;
    let batch = b.raw(BATCH_CALL, |raw| {
        b.time(&mut dst, |dst, _| {
            let pairs = (dst.address..)
                .step_by(SIZE)
                .zip(offsets().map(|at| from + at as u64));
            // SAFETY: the blocks are distinct and within their buffers, which are idle.
            unsafe { raw.copy_batch(pairs, SIZE) }
        })
    });
    b.compare(&ours, batch);
    Ok(())
}

pub fn copy_blocks(b: &Bench) -> Result<()> {
    let scatter = Scatter::random(b, 10_000, 4 * KIB);
    let bytes = scatter.bytes();
    let ours = b.ours(|queue| Ok(scatter.time_blocks(b, queue)?.moving(bytes)))?;
    let (_src, from) = b.place(Space::Device, scatter.source(b, 0))?;
    let mut dst = scatter.target(b, false)?;
    let batch = b.raw(BATCH_CALL, |raw| {
        // SAFETY: the blocks are distinct and within their buffers, which are idle.
        b.time(&mut dst, |dst, _| unsafe {
            raw.copy_batch(scatter.addresses(dst.address, from), scatter.size)
        })
    });
    b.compare(&ours, batch);
    Ok(())
}
