//! Batches of equal blocks, chosen by index.

use bytemuck::Pod;
use cuda_rt::Memcpy;

use super::indices::IndexSet;
use super::plan::Copies;
use crate::fence::Mode;
use crate::queue::Direction;
use crate::support::invalid;
use crate::transfer::copy::Route;
use crate::{Buffer, ErrorKind, Fence, Queue, Result, Slice, SliceMut, Space, Stream};

/// Blocks that are spread over more than so many times their number have few neighbours.
const MOST_SPREAD: usize = 4;

/// Index pairs that have been checked against two slices.
struct Blocks {
    /// `(destination, source)`, each in range, and no destination twice.
    pairs: Vec<(usize, usize)>,
    /// The bytes in a block.
    size: usize,
    destinations: IndexSet,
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
                destinations: IndexSet::default(),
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
        let destinations = IndexSet::of(pairs.iter().map(|&(dst, _)| dst)).map_err(|block| {
            invalid!(
                "block {block} is the destination of two pairs: their order would be undefined"
            )
        })?;
        Ok(Self {
            destinations,
            size: if pairs.is_empty() {
                0
            } else {
                block_len * size_of::<T>()
            },
            pairs,
        })
    }

    /// Sorts the pairs by one of their indices, in linear time, if those lie close together. There are some.
    fn order_by(&mut self, index: impl Fn((usize, usize)) -> usize) {
        let indices = || self.pairs.iter().map(|&it| index(it));
        let (low, high) = indices().fold((usize::MAX, 0), |(low, high), it| {
            (low.min(it), high.max(it))
        });
        if (high - low) / MOST_SPREAD >= self.pairs.len() || indices().is_sorted() {
            return;
        }
        let mut starts = vec![0; high - low + 2];
        indices().for_each(|it| starts[it - low + 1] += 1);
        (1..starts.len()).for_each(|at| starts[at] += starts[at - 1]);
        for pair in self.pairs.clone() {
            let start = &mut starts[index(pair) - low];
            self.pairs[*start] = pair;
            *start += 1;
        }
    }

    /// No more than the destination holds, since each of its blocks appears at most once.
    fn bytes(&self) -> usize {
        self.pairs.len() * self.size
    }
}

impl Queue {
    /// Enqueues a copy of one block of `block_len` elements for each `(destination, source)` pair of
    /// block indices, between buffers of any spaces: paged KV caches, embedding rows.
    ///
    /// A large swap between device and pinned memory passes through device scratch of its own size.
    /// The device buffer is then held only for a gather or scatter on the device, and work on it goes
    /// on while the blocks cross the link. They cross by a copy engine, which leaves the multiprocessors to that
    /// work, unless they lie in pinned memory in runs of under 16 KiB, or 128 KiB without the driver's batch call.
    /// Each run costs the host about 0.4 µs. Blocks of that size go straight into a device buffer that they
    /// mostly fill, such as a spare one.
    ///
    /// Does not block, unless the device is too full for the scratch: it then waits for dropped
    /// buffers, and does without if that is not enough. Fails, before anything moves, if an index is out of range or a destination
    /// occurs twice.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (table, mut rows) = (queue.upload(&[0, 1, 10, 11, 20, 21])?, queue.alloc(4)?);
    /// queue.copy_blocks(&mut rows, &table, 2, [(0, 2), (1, 0)])?;
    /// assert_eq!(queue.to_vec(&rows)?, [20, 21, 0, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "swap_blocks", alias = "gather")]
    pub fn copy_blocks<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        src: impl Into<Slice<'a, T>>,
        block_len: usize,
        pairs: impl IntoIterator<Item = (usize, usize)>,
    ) -> Result<Fence> {
        let (dst, src) = (dst.into(), src.into());
        let mut blocks = Blocks::check::<T>(pairs, block_len, dst.len(), src.len())?;
        let (dst, src) = (dst.into_bytes(), src.into_bytes());
        let direction = Direction::of(dst.space(), src.space());
        let link = self.stream_for(direction, blocks.bytes())?;
        Route::between(dst.as_slice(), src, self.device())?;
        if blocks.bytes() == 0 {
            return Ok(Fence::default());
        }
        let _step =
            (self.stream()).step([(dst.region(), Mode::Write), (src.region(), Mode::Read)])?;

        // On the way down, the gather must not queue behind an earlier trip over the link. On the way
        // up, the scatter waits for the link, and must not make the compute stream wait with it. A
        // buffer that is mostly overwritten is a spare one, which needs no second in front of it.
        let is_spare = blocks.bytes() > dst.region().allocation.storage().block.size / 2
            && blocks.size >= self.least_for_engine(link);
        let first = match (dst.space(), src.space()) {
            (Space::Pinned, Space::Device) => Some(self.stream()),
            (Space::Device, Space::Pinned) if !is_spare => Some(link),
            _ => None,
        };
        if let Some(first) = first.filter(|_| self.overlaps(blocks.bytes())) {
            match Buffer::<u8>::new(first, Space::Device, blocks.bytes()) {
                Ok(mut scratch) => {
                    // Scratch is in the order of the pairs, so neighbours on the host become one copy.
                    blocks.order_by(|(to, from)| {
                        if src.space() == Space::Pinned {
                            from
                        } else {
                            to
                        }
                    });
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
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let mut cache = queue.upload(&[0, 1, 10, 11])?;
    /// queue.copy_blocks_within(&mut cache, 2, [(0, 1), (1, 0)])?;
    /// assert_eq!(queue.to_vec(&cache)?, [10, 11, 0, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn copy_blocks_within<'a, T: Pod>(
        &self,
        buffer: impl Into<SliceMut<'a, T>>,
        block_len: usize,
        pairs: impl IntoIterator<Item = (usize, usize)>,
    ) -> Result<Fence> {
        let buffer = buffer.into();
        let blocks = Blocks::check::<T>(pairs, block_len, buffer.len(), buffer.len())?;
        let (buffer, stream) = (buffer.into_bytes(), self.stream());
        if blocks.bytes() == 0 {
            return Ok(Fence::default());
        }
        Route::between(buffer.as_slice(), buffer.as_slice(), self.device())?;
        let _step = stream.step([Mode::Read, Mode::Write].map(|mode| (buffer.region(), mode)))?;
        if (blocks.pairs.iter()).any(|&(_, src)| blocks.destinations.contains(src)) {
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
        // SAFETY: the pairs were checked against the buffer, and no block is both read and written.
        unsafe { self.run_windows(stream, buffer, None, &blocks, Leg::Direct) }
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
        // SAFETY: as said above, and `dst` is exclusive.
        unsafe { self.run_windows(stream, dst, Some(src), blocks, leg) }
    }

    /// With no `src`, the sources are in `dst` too.
    ///
    /// # Safety
    ///
    /// The slices must hold every block of the leg, and no block that is written may also be read.
    unsafe fn run_windows(
        &self,
        stream: &Stream,
        mut dst: SliceMut<'_, u8>,
        src: Option<Slice<'_, u8>>,
        blocks: &Blocks,
        leg: Leg,
    ) -> Result<Fence> {
        let (len, most, mut fence) = (blocks.size, self.window(), Fence::default());
        let mut pairs = blocks.pairs.iter().enumerate();
        while pairs.len() > 0 {
            let (mut operation, mut copies) = (stream.operation(), Copies::default());
            let (route, base) = match src {
                Some(src) => operation.transfer(&mut dst, src)?,
                None => operation.transfer_within(&mut dst)?,
            };
            copies.reserve(pairs.len().min(most));
            while copies.len() < most
                && let Some((index, &(dst, src))) = pairs.next()
            {
                let (dst, src) = match leg {
                    Leg::Direct => (dst, src),
                    Leg::Gather => (index, src),
                    Leg::Scatter => (dst, index),
                };
                let (dst, src) = (base.dst + (dst * len) as u64, base.src + (src * len) as u64);
                copies.push(Memcpy { dst, src, len }, true);
            }
            copies.narrow(&mut operation, base);
            // SAFETY: the caller's terms, and no destination occurs twice.
            fence = unsafe { self.run(stream, operation, route, copies) }?;
        }
        Ok(fence)
    }
}
