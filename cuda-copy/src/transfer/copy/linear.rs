//! Copies of contiguous elements between buffers, and prefetching.

use std::ops::RangeBounds;

use bytemuck::Pod;

use super::Route;
use crate::buffer::resolve;
use crate::fence::{Mode, StreamCore};
use crate::operation::Author;
use crate::support::{check_lengths, invalid};
use crate::{Buffer, Fence, Result, Slice, SliceMut, Space, Stream};

/// A copy of so many bytes takes some tens of microseconds.
const BRIEF: usize = 1 << 20;

/// As [`Stream::copy_blocking`], and calls `meanwhile` before it waits.
#[inline]
pub(crate) fn copy_and_wait<'a, T: Pod>(
    stream: &Stream,
    dst: SliceMut<'a, T>,
    src: Slice<'a, T>,
    meanwhile: impl FnOnce(),
) -> Result<()> {
    stream.refuse_recording()?;
    let copied = stream.copy(dst, src)?;
    meanwhile();
    match &copied.0[..] {
        [end] if src.region().bytes <= BRIEF => {
            end.wait_behind(&src.region().allocation.fence(Mode::Read)?.0)
        }
        _ => copied.wait(),
    }
}

impl Stream {
    /// Enqueues a copy between buffers of any spaces and devices.
    ///
    /// Does not block. Fails if the lengths differ, and between the host and another device than the
    /// stream's, unless it has peer access.
    #[doc(alias = "cudaMemcpyAsync", alias = "cudaMemcpyPeerAsync")]
    pub fn copy<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        src: impl Into<Slice<'a, T>>,
    ) -> Result<Fence> {
        let (dst, src) = (dst.into(), src.into());
        check_lengths(dst.len(), src.len())?;
        self.copy_bytes(dst.into_bytes(), src.into_bytes())
    }

    fn copy_bytes(&self, dst: SliceMut<'_, u8>, src: Slice<'_, u8>) -> Result<Fence> {
        self.copy_after(dst, src, || Ok(()))
    }

    /// As [`copy`](Self::copy), for equal lengths. If the copy comes to be enqueued, `first` is called just
    /// before, and must enqueue nothing.
    #[inline]
    pub(crate) fn copy_after(
        &self,
        dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
        first: impl FnOnce() -> Result<()>,
    ) -> Result<Fence> {
        let mut operation = self.operation();
        let (route, copy) = operation.transfer(dst, src)?;
        if copy.len == 0 {
            return Ok(Fence::default());
        }
        operation.submit_by(Author::Us, |submission| {
            first()?;
            // SAFETY: the copy is the one that `transfer` returned, and `dst` is exclusive.
            unsafe { submission.copy(route, &[copy]) }
        })
    }

    /// As [`copy`](Self::copy), and blocks until the copy is complete.
    #[doc(alias = "cudaMemcpy")]
    pub fn copy_blocking<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        src: impl Into<Slice<'a, T>>,
    ) -> Result<()> {
        copy_and_wait(self, dst.into(), src.into(), || {})
    }

    /// Enqueues a copy of the range `src` to position `dst` of the same slice. The two may overlap,
    /// which costs a temporary buffer.
    ///
    /// Does not block, except as [`Buffer::new`] does for that buffer. Fails if either range is out
    /// of bounds, or if there is no room for it.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut buffer = Buffer::from_vec(&stream, vec![1, 2, 3, 4])?;
    /// stream.copy_within(&mut buffer, 1, ..3)?;
    /// assert_eq!(buffer.view()?, [1, 1, 2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn copy_within<'a, T: Pod>(
        &self,
        slice: impl Into<SliceMut<'a, T>>,
        dst: usize,
        src: impl RangeBounds<usize>,
    ) -> Result<Fence> {
        let slice = slice.into().into_slice();
        let range = resolve(src, slice.len())?;
        let len = range.len();
        if dst.checked_add(len).is_none_or(|end| end > slice.len()) {
            return Err(invalid!(
                "{len} elements at {dst} do not fit in a length of {}",
                slice.len()
            ));
        }
        let (to, from) = (
            SliceMut::new(slice.part(dst, len)),
            slice.part(range.start, len),
        );
        if dst.abs_diff(range.start) >= len {
            return self.copy(to, from);
        }
        // Checked now, so that the second copy cannot be refused after the first is enqueued.
        Route::between(from, from, self.device())?;
        let _step = self.step([(to.region(), Mode::Write), (from.region(), Mode::Read)])?;
        let space = if slice.space() == Space::Pinned {
            Space::Pinned
        } else {
            Space::Device
        };
        let mut temporary = Buffer::<u8>::new(self, space, from.region().bytes)?;
        self.copy(&mut temporary, from.into_bytes())?;
        self.copy(to.into_bytes(), &temporary)
    }

    /// Enqueues the migration of managed memory to the stream's device, or with [`Space::Pinned`] as
    /// `to`, to the host. It is only a hint, and does nothing without concurrent managed access.
    ///
    /// Does not block. Fails if the memory is not managed, or if `to` is [`Space::Managed`].
    #[doc(alias = "cudaMemPrefetchAsync")]
    pub fn prefetch<'a, T: Pod>(&self, slice: impl Into<Slice<'a, T>>, to: Space) -> Result<Fence> {
        let slice = slice.into().into_bytes();
        if slice.space() != Space::Managed || to == Space::Managed {
            return Err(invalid!(
                "cannot prefetch {} memory to {to} memory: only managed memory moves, to the device or the host",
                slice.space()
            ));
        }
        let mut operation = self.operation();
        let (address, bytes) = (operation.read(slice)?, slice.len());
        if bytes == 0 || !self.device().abilities().concurrent_managed_access {
            return Ok(Fence::default());
        }
        let prefetch = |on: &StreamCore| {
            // SAFETY: the range is managed memory that the operation keeps alive, and the call is made alone.
            on.enqueue_alone(|it| unsafe { it.prefetch_async(address, bytes, to) })
        };
        operation.submit_ours(|submission| submission.apart(prefetch))
    }
}
