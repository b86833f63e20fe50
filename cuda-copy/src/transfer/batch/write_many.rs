//! Batches from ordinary memory, packed into staging.

use bytemuck::Pod;
use cuda_rt::Memcpy;

use super::overlap::find_overlap;
use super::plan::Copies;
use crate::fence::Mode;
use crate::queue::Direction;
use crate::support::{BUFFER_ALIGNMENT, MOST_EXPECTED, bytes_of, invalid, total};
use crate::transfer::host::{HostPlan, wide};
use crate::transfer::{Flow, SMALLEST_CHUNK};
use crate::{Buffer, Fence, Queue, Result, Slice, SliceMut, Stream};

/// The kernel's widest access, which needs both ends equally far from such a boundary.
const WIDEST_ACCESS: usize = 16;

/// The CPU cannot guess where the next pieces are. So many bytes are fetched of the one that is so far ahead.
const FETCHED: usize = 1 << 10;
const AHEAD: usize = 12;
/// Scattered pieces cost the host about twice what one run does.
const EFFORT: usize = 2;

/// Bytes, and their offset in some destination.
type Piece<'a> = (usize, &'a [u8]);

/// Copies into `chunk`, which starts at offset `start`, whatever falls in it of `pieces`. Those are
/// disjoint and in order of offset.
fn pack(host_plan: HostPlan, pieces: &[Piece<'_>], start: usize, chunk: &mut [u8]) {
    host_plan.share_out(chunk, |offset, share| {
        let (start, end) = (start + offset, start + offset + share.len());
        let first = pieces.partition_point(|(at, bytes)| at + bytes.len() <= start);
        let pieces = &pieces[first..pieces.partition_point(|(at, _)| *at < end)];
        for (index, &(at, bytes)) in pieces.iter().enumerate() {
            if let Some((_, later)) = pieces.get(index + AHEAD) {
                wide::fetch(&later[..later.len().min(FETCHED)]);
            }
            let (from, to) = (at.max(start), (at + bytes.len()).min(end));
            host_plan.copy_here(
                &mut share[from - start..to - start],
                &bytes[from - at..to - at],
            );
        }
    });
}

impl Queue {
    /// Copies many slices of ordinary memory to new device buffers, in one transfer. This is also the
    /// way to send a kernel its dims and strides.
    ///
    /// The buffers share one allocation, and so their fences, and it is freed with the last of them.
    /// Blocks only while it copies the bytes out.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let buffers = queue.upload_many([&[1, 2][..], &[3]])?;
    /// assert_eq!(queue.to_vec(&buffers[1])?, [3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn upload_many<'a, T: Pod, S>(
        &self,
        sources: impl IntoIterator<Item = &'a S>,
    ) -> Result<Vec<Buffer<T>>>
    where
        S: AsRef<[T]> + ?Sized + 'a,
    {
        let sources: Vec<&[T]> = sources.into_iter().map(AsRef::as_ref).collect();
        if size_of::<T>() == 0 || align_of::<T>() > BUFFER_ALIGNMENT {
            return sources.iter().map(|src| self.alloc(src.len())).collect();
        }
        let padded = |src: &&[T]| size_of_val(*src).next_multiple_of(BUFFER_ALIGNMENT);
        let bytes = total(sources.iter().map(padded))?;
        let place = |end: &mut usize, src| {
            Some((std::mem::replace(end, *end + padded(src)), bytes_of(src)))
        };
        let pieces: Vec<Piece<'_>> = sources.iter().scan(0, place).collect();

        let (mut rest, host_plan) = (self.alloc_for_upload::<u8>(bytes)?, self.host_plan(bytes));
        self.write_chunks(rest.as_slice_mut(), Flow::of(bytes), |start, chunk| {
            pack(host_plan, &pieces, start, chunk);
            Result::<()>::Ok(())
        })?;
        let cut = |src| {
            let tail = rest.split_off(padded(src))?;
            let mut buffer = std::mem::replace(&mut rest, tail);
            buffer.truncate(size_of_val(*src));
            Ok(buffer.cast()?)
        };
        sources.iter().map(cut).collect()
    }

    /// Copies each `(offset, elements)` from ordinary memory to that offset of `dst`, in any space.
    ///
    /// Blocks only while it copies the bytes out. Fails, before anything moves, if a write is out of
    /// bounds or two overlap.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let mut buffer = queue.zeros::<i32>(5)?;
    /// queue.write_many(&mut buffer, [(3, &[3, 4]), (0, &[1, 2])])?;
    /// assert_eq!(queue.to_vec(&buffer)?, [1, 2, 0, 3, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "scatter")]
    pub fn write_many<'a, 'b, T: Pod, S>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        writes: impl IntoIterator<Item = (usize, &'b S)>,
    ) -> Result<Fence>
    where
        S: AsRef<[T]> + ?Sized + 'b,
    {
        let dst = dst.into();
        let writes = writes.into_iter();
        let mut pieces: Vec<Piece<'_>> =
            Vec::with_capacity(writes.size_hint().0.min(MOST_EXPECTED));
        for (index, (offset, src)) in writes.enumerate() {
            let src = src.as_ref();
            if offset
                .checked_add(src.len())
                .is_none_or(|end| end > dst.len())
            {
                return Err(invalid!(
                    "write {index} puts {} elements at {offset}, but the destination has {}",
                    src.len(),
                    dst.len()
                ));
            }
            if size_of_val(src) > 0 {
                pieces.push((offset * size_of::<T>(), bytes_of(src)));
            }
        }
        if let Some([first, second]) = find_overlap(&pieces, |(at, bytes)| *at..at + bytes.len()) {
            let [first, second] = [first, second]
                .map(|range| range.start / size_of::<T>()..range.end / size_of::<T>());
            return Err(invalid!(
                "the writes to {first:?} and {second:?} overlap: their order would be undefined"
            ));
        }

        let _step = self.stream().step([(dst.region(), Mode::Write)])?;
        let bytes = total(pieces.iter().map(|(_, bytes)| bytes.len()))?;
        let (stream, host_plan) = (
            self.stream_for(Some(Direction::Up), bytes)?,
            self.host_plan_with_effort(bytes, EFFORT),
        );
        // Each chunk costs a launch, so they are larger than those of a plain transfer.
        let mut chunk = self
            .options()
            .chunk_for(bytes.saturating_mul(2))
            .max(WIDEST_ACCESS);
        let (mut dst, mut rest, mut fence) = (dst.into_bytes(), &mut pieces[..], Fence::default());
        while !rest.is_empty() {
            match self.scatter_chunk(stream, host_plan, [chunk, bytes], dst.reborrow(), rest) {
                Ok((done, sent)) => (rest, fence) = (&mut rest[done..], sent),
                Err(error) if self.is_short_of_staging(&error) && chunk > SMALLEST_CHUNK => {
                    chunk /= 2
                }
                Err(error) => return Err(error),
            }
        }
        Ok(fence)
    }

    /// Sends as much of `pieces` as fits in one chunk and one window. Returns how many are done, and
    /// leaves the unsent end of the next in its place; a failure leaves them as they were. The pieces
    /// are disjoint and within `dst`, and the whole call has `total` bytes.
    fn scatter_chunk(
        &self,
        stream: &Stream,
        host_plan: HostPlan,
        [chunk, total]: [usize; 2],
        dst: SliceMut<'_, u8>,
        pieces: &mut [Piece<'_>],
    ) -> Result<(usize, Fence)> {
        dst.region().check_addressable(self.device())?;
        let skew = (dst.region().address() % WIDEST_ACCESS as u64) as usize;
        let (mut packed, mut used, mut done) =
            (Vec::with_capacity(pieces.len().min(self.window())), 0, 0);
        let mut unsent = None;
        for &(offset, bytes) in pieces.iter().take(self.window()) {
            let at = used + (skew + offset).wrapping_sub(used) % WIDEST_ACCESS;
            if at >= chunk {
                break;
            }
            let (now, later) = bytes.split_at(bytes.len().min(chunk - at));
            packed.push((at, now));
            used = at + now.len();
            if later.is_empty() {
                done += 1;
            } else {
                unsent = Some((offset + now.len(), later));
            }
        }

        let source = self.source(stream, used, |bytes| pack(host_plan, &packed, 0, bytes))?;
        let scatter = |dst: SliceMut<'_, u8>, src: Slice<'_, u8>| {
            let (mut operation, mut copies) = (stream.operation(), Copies::default());
            let (route, base) = operation.transfer(dst, src)?;
            copies.reserve(packed.len());
            for (&(at, bytes), &(offset, _)) in packed.iter().zip(&*pieces) {
                let (dst, src, len) = (base.dst + offset as u64, base.src + at as u64, bytes.len());
                copies.push(Memcpy { dst, src, len }, true);
            }
            copies.narrow(&mut operation, base);
            // SAFETY: `src` is as long as `source`, where the sources lie, and the destinations are disjoint parts of `dst`.
            unsafe { self.run(stream, operation, route, copies) }
        };
        let fence = match self.takes_two_legs(stream, packed.len(), used, total) {
            true => self.through_device(stream, dst, source.slice()?, scatter)?,
            false => scatter(dst, source.slice()?)?,
        };
        if let Some(unsent) = unsent {
            pieces[done] = unsent;
        }
        Ok((done, fence))
    }
}
