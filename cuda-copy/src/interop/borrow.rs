//! Using another library's memory for the length of a closure.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::adopt::check_address;
use crate::buffer::{Allocation, Recorder};
use crate::fence::Marks;
use crate::heap::{Block, Owner};
use crate::support::capturing;
use crate::{Buffer, Error, Fence, Result, Slice, SliceMut, Space, Stream};

/// Another library, inside [`Stream::borrowing`]: it turns that library's addresses into slices.
pub struct Lender<'s> {
    stream: &'s Stream,
    /// The stream's position at the start. Its library's capture has none.
    start: Option<Marks>,
    /// Slices refer to the buffers, which therefore stay until the end, and do not move.
    buffers: RefCell<Vec<Arc<Buffer<u8>>>>,
    /// Dropped after the end.
    owners: RefCell<Vec<Owner>>,
    /// Whether the host too must wait for the work. It is asked once the stream waits.
    must_finish: &'s (dyn Fn() -> bool + Sync),
}

impl Stream {
    /// Lets `work` use memory that stays another library's, and that the library uses on this stream,
    /// which is [adopted](Self::from_raw) from it.
    ///
    /// Work on the slices, on any stream, follows all that this stream has been given so far. When `work`
    /// returns or panics, this stream waits for that work. So the library may then use, free and reuse its
    /// memory in this stream's order, as if the work had been its own. A graph of ours refuses the slices.
    ///
    /// Does not block, unless the stream cannot be made to wait, as when a capture has begun on it
    /// meanwhile or [the device has no way to](Self::from_raw), or the end of some work cannot be recorded:
    /// the host then waits in its place. Fails with `work`'s error, or before calling it if the
    /// stream is being captured, except inside [`join_capture`](crate::Queue::join_capture).
    ///
    /// ```
    /// # use cuda_copy::{Buffer, Result, Space, Stream};
    /// /// # Safety
    /// ///
    /// /// `address` is of as many device elements as `src` has, which only `theirs` is using.
    /// unsafe fn deliver(theirs: &Stream, address: u64, ours: &Stream, src: &Buffer<f32>) -> Result<()> {
    ///     theirs.borrowing(|lender| {
    ///         // SAFETY: the caller's terms.
    ///         let dst = unsafe { lender.slice_mut(Space::Device, address, src.len()) }?;
    ///         ours.copy(dst, src).map(drop)
    ///     })
    /// }
    /// ```
    pub fn borrowing<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Lender<'_>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.borrowing_to_finish(&|| false, work)
    }

    /// As [`borrowing`](Self::borrowing), for a library whose later work may not follow this stream. If
    /// `must_finish` says so at the end, this blocks until the work on the slices has finished.
    pub(super) fn borrowing_to_finish<R, E: From<Error>>(
        &self,
        must_finish: &(dyn Fn() -> bool + Sync),
        work: impl FnOnce(&Lender<'_>) -> Result<R, E>,
    ) -> Result<R, E> {
        let is_joined = Recorder::of(self)?.is_some_and(|recorder| recorder.is_foreign);
        let mut lender = Lender {
            stream: self,
            start: (!is_joined)
                .then(|| self.fence())
                .transpose()?
                .map(|it| it.0),
            buffers: RefCell::default(),
            owners: RefCell::default(),
            must_finish,
        };
        let outcome = work(&lender);
        let ended = lender.end();
        let value = outcome?;
        ended?;
        Ok(value)
    }
}

impl Lender<'_> {
    /// `len` elements at `address`, to read. Does not block. Fails if the address is null or misaligned,
    /// or if the size overflows.
    ///
    /// # Safety
    ///
    /// - `address` must point to `len` elements in `space`, as for [`Buffer::from_raw`]. They must stay
    ///   valid until the stream has come to where it is when the closure returns.
    /// - Earlier writes must be finished, or ordered before the start of the borrow on its stream. Later
    ///   ones must be ordered behind its end.
    pub unsafe fn slice<T: Pod>(
        &self,
        space: Space,
        address: u64,
        len: usize,
    ) -> Result<Slice<'_, T>> {
        let size = check_address::<T>(address, len)?;
        let (block, start) = (Block::borrowed(address, space), self.start.clone());
        let allocation = Allocation::new(self.stream.device(), block, start.unwrap_or_default());
        if self.start.is_none() {
            allocation.ledger.withhold(&capturing!(
                "the memory was borrowed inside a capture, so only that capture's calls can use it"
            ));
        }
        let buffer = Arc::new(Buffer::<u8>::whole(allocation, size));
        // SAFETY: the list keeps the buffer until `end`, which needs every borrow of `self` to be over.
        let kept = unsafe { &*Arc::as_ptr(&buffer) };
        self.buffers.borrow_mut().push(buffer);
        Ok(kept.as_slice().assume_elements(len))
    }

    /// As [`slice`](Self::slice), to write.
    ///
    /// # Safety
    ///
    /// As for `slice`, and the same goes for earlier and later reads. No element that is written may be
    /// used through another slice.
    pub unsafe fn slice_mut<T: Pod>(
        &self,
        space: Space,
        address: u64,
        len: usize,
    ) -> Result<SliceMut<'_, T>> {
        // SAFETY: the caller's terms.
        unsafe { self.slice(space, address, len) }.map(SliceMut::new)
    }

    pub(crate) fn stream(&self) -> &Stream {
        self.stream
    }

    /// Drops `owner` once the stream waits for the work on the slices.
    pub(crate) fn keep(&self, owner: impl Send + 'static) {
        self.owners.borrow_mut().push(Owner(Box::new(owner)));
    }

    fn end(&mut self) -> Result<()> {
        let buffers = self.buffers.take();
        if self.start.is_none() {
            return Ok(());
        }
        let mut marks = Marks::new();
        let mut ledgers = buffers.iter().map(|buffer| &buffer.allocation.ledger);
        // Work whose end could not be recorded has been waited for already.
        ledgers.clone().for_each(|it| it.all_known(&mut marks));
        let work = Fence(marks);
        if !self.stream.core().follows(&work.0) {
            (self.stream.wait_for(&work))
                .or_else(|_| work.wait())
                .or_else(|_| work.wait())?;
        }
        if (self.must_finish)() {
            work.wait().or_else(|_| work.wait())?;
        }
        ledgers.try_for_each(|it| it.check())
    }
}

impl Drop for Lender<'_> {
    fn drop(&mut self) {
        // This has something to do only in a panic, which has nobody to report to.
        _ = self.end();
    }
}

impl fmt::Debug for Lender<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lender").field(self.stream).finish()
    }
}
