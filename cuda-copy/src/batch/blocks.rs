//! Batches of equal blocks, chosen by index.

use bytemuck::Pod;
use cuda_rt::raw::{RawCopy, Route};
use cuda_rt::{Buffer, ErrorKind, Fence, Operation, Result, Slice, SliceMut, Space, Stream};

use super::overlap::find_overlap;
use super::plan::Copies;
use crate::Queue;
use crate::queue::Direction;
use crate::support::invalid;

/// Index pairs that have been checked against two slices.
struct Blocks {
    /// `(destination, source)`, each in range, and no destination twice.
    pairs: Vec<(usize, usize)>,
    /// The bytes in a block.
    size: usize,
}

/// Which indices a leg of a block copy uses. The other side is scratch, in the order of the pairs.
#[derive(Clone, Copy)]
enum Leg {
    Direct,
    Gather,
    Scatter,
}

impl Blocks {
    fn check<T>(
        pairs: impl IntoIterator<Item = (usize, usize)>,
        block_len: usize,
        dst_len: usize,
        src_len: usize,
    ) -> Result<Self> {
        if block_len == 0 {
            return Ok(Self {
                pairs: Vec::new(),
                size: 0,
            });
        }
        let (dst_blocks, src_blocks) = (dst_len / block_len, src_len / block_len);
        // With more pairs than blocks, one of the checks below fails, so the rest are not needed.
        let pairs = pairs.into_iter().take(dst_blocks.saturating_add(1));
        let pairs: Vec<_> = pairs.collect();
        if let Some(index) = pairs
            .iter()
            .position(|&(dst, src)| dst >= dst_blocks || src >= src_blocks)
        {
            let (dst, src) = pairs[index];
            return Err(invalid!(
                "pair {index} copies block {src} to block {dst}, but the source has {src_blocks} blocks of {block_len} elements and the destination has {dst_blocks}"
            ));
        }
        if let Some(block) = find_repeat(&pairs, |&(dst, _)| dst) {
            return Err(invalid!(
                "block {block} is the destination of two pairs: their order would be undefined"
            ));
        }
        Ok(Self {
            size: if pairs.is_empty() {
                0
            } else {
                block_len * size_of::<T>()
            },
            pairs,
        })
    }

    /// No more than the destination holds, since each of its blocks appears at most once.
    fn bytes(&self) -> usize {
        self.pairs.len() * self.size
    }
}

/// A block that occurs twice. Each is below `usize::MAX`, since it is in range.
fn find_repeat<T>(items: &[T], block: impl Fn(&T) -> usize) -> Option<usize> {
    find_overlap(items, |item| block(item)..block(item) + 1).map(|[first, _]| first.start)
}

impl Queue {
    /// Enqueues a copy of one block of `block_len` elements for each `(destination, source)` pair of
    /// block indices, between buffers of any spaces: paged KV caches, embedding rows.
    ///
    /// A large swap between device and pinned memory passes through device scratch of its own size.
    /// The device buffer is then held only for a gather or scatter on the device, and work on it goes
    /// on while the blocks cross the link.
    ///
    /// Does not block, unless the device is too full for the scratch: it then waits for dropped
    /// buffers, and does without if that is not enough. Fails, before anything moves, if an index is out of range or a destination
    /// occurs twice.
    #[doc(alias = "swap_blocks", alias = "gather")]
    pub fn copy_blocks<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        src: impl Into<Slice<'a, T>>,
        block_len: usize,
        pairs: impl IntoIterator<Item = (usize, usize)>,
    ) -> Result<Fence> {
        let (dst, src) = (dst.into(), src.into());
        let blocks = Blocks::check::<T>(pairs, block_len, dst.len(), src.len())?;
        let (mut dst, src) = (dst.into_bytes(), src.into_bytes());
        let direction = Direction::of(dst.space(), src.space());
        let link = self.stream_for(direction, blocks.bytes())?;
        link.operation().transfer(&mut dst, src)?;

        // On the way down, the gather must not queue behind an earlier trip over the link. On the way
        // up, the scatter waits for the link, and must not make the compute stream wait with it.
        let first = match (dst.space(), src.space()) {
            (Space::Pinned, Space::Device) => Some(self.stream()),
            (Space::Device, Space::Pinned) => Some(link),
            _ => None,
        };
        if let Some(first) = first.filter(|_| self.overlaps(blocks.bytes())) {
            match Buffer::<u8>::new(first, Space::Device, blocks.bytes()) {
                Ok(mut scratch) => {
                    self.run_leg(first, scratch.as_slice_mut(), src, &blocks, Leg::Gather)?;
                    return self.run_leg(link, dst, scratch.as_slice(), &blocks, Leg::Scatter);
                }
                // Swapping out is how a cache makes room, so it has to work on a full device.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                Err(error) => return Err(error),
            }
        }
        self.run_leg(link, dst, src, &blocks, Leg::Direct)
    }

    /// As [`copy_blocks`](Self::copy_blocks), within one buffer. Every source is read before any
    /// destination is written, so blocks may trade places; that costs scratch of the batch's size.
    pub fn copy_blocks_within<'a, T: Pod>(
        &self,
        buffer: impl Into<SliceMut<'a, T>>,
        block_len: usize,
        pairs: impl IntoIterator<Item = (usize, usize)>,
    ) -> Result<Fence> {
        let buffer = buffer.into();
        let blocks = Blocks::check::<T>(pairs, block_len, buffer.len(), buffer.len())?;
        let (mut buffer, stream) = (buffer.into_bytes(), self.stream());
        if blocks.bytes() == 0 {
            return Ok(Fence::default());
        }
        let mut sources: Vec<_> = blocks.pairs.iter().map(|&(_, src)| src).collect();
        sources.sort_unstable();
        sources.dedup();
        sources.extend(blocks.pairs.iter().map(|&(dst, _)| dst));
        if find_repeat(&sources, |&block| block).is_some() {
            let mut scratch = self.alloc::<u8>(blocks.bytes())?;
            self.run_leg(
                stream,
                scratch.as_slice_mut(),
                buffer.as_slice(),
                &blocks,
                Leg::Gather,
            )?;
            return self.run_leg(stream, buffer, scratch.as_slice(), &blocks, Leg::Scatter);
        }
        let mut operation = stream.operation();
        let (route, base) = operation.transfer_within(&mut buffer)?;
        // SAFETY: the pairs were checked against the buffer, and no block is both read and written.
        unsafe { self.run_windows(stream, &operation, (route, base), &blocks, Leg::Direct) }
    }

    /// `blocks` was checked against the slices that `leg` indexes, and the other holds all its bytes.
    fn run_leg(
        &self,
        stream: &Stream,
        dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
        blocks: &Blocks,
        leg: Leg,
    ) -> Result<Fence> {
        let mut operation = stream.operation();
        let transfer = operation.transfer(dst, src)?;
        // SAFETY: as said above, and `dst` is exclusive.
        unsafe { self.run_windows(stream, &operation, transfer, blocks, leg) }
    }

    /// # Safety
    ///
    /// `transfer` must come from `operation`, of `stream`, for slices that hold every block of the leg.
    /// No block that is written may also be read.
    unsafe fn run_windows(
        &self,
        stream: &Stream,
        operation: &Operation<'_>,
        (route, base): (Route, RawCopy),
        blocks: &Blocks,
        leg: Leg,
    ) -> Result<Fence> {
        let (mut copies, mut fence, len, most) = (
            Copies::default(),
            Fence::default(),
            blocks.size,
            self.window(),
        );
        copies.reserve(blocks.pairs.len().min(most));
        for (index, &(dst, src)) in blocks.pairs.iter().enumerate() {
            let (dst, src) = match leg {
                Leg::Direct => (dst, src),
                Leg::Gather => (index, src),
                Leg::Scatter => (dst, index),
            };
            copies.push(
                RawCopy {
                    dst: base.dst + (dst * len) as u64,
                    src: base.src + (src * len) as u64,
                    len,
                },
                true,
            );
            if copies.len() == most || index + 1 == blocks.pairs.len() {
                let mut window = stream.operation();
                window.include(operation)?;
                // SAFETY: the caller's terms, and no destination occurs twice.
                fence = unsafe { self.run(stream, window, route, std::mem::take(&mut copies)) }?;
            }
        }
        Ok(fence)
    }
}
