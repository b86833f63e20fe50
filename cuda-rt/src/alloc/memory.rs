//! An allocation that owns its memory, and the blocking copies that are safe on it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;

use super::Space;
use crate::error::{call, invalid, quietly};
use crate::{CuContext, CuStream, Error, ErrorKind, Result};

/// Bytes from [`CuContext::malloc`] or [`CuStream::malloc_async`], which are freed when this is dropped.
///
/// Its own methods are complete when they return. Work that is given its [address](Self::address) is
/// `unsafe`, and must be ordered before the drop. Work on the stream that allocated it always is. Work on
/// another stream needs events, both after the allocation and before the drop.
#[derive(Debug)]
pub struct CuMemory {
    /// Zero if there is nothing to free.
    address: u64,
    len: usize,
    kind: Space,
    context: CuContext,
    /// The stream that it was allocated on, if any.
    stream: Option<CuStream>,
    /// Whether one of its own copies may still be running, since the wait for that has failed.
    is_lost: AtomicBool,
}

impl CuMemory {
    pub(super) fn plain(context: &CuContext, kind: Space, address: u64, len: usize) -> Self {
        Self {
            address,
            len,
            kind,
            context: context.clone(),
            stream: None,
            is_lost: AtomicBool::new(false),
        }
    }

    pub(super) fn stream_ordered(stream: &CuStream, address: u64, len: usize) -> Self {
        let mut memory = Self::plain(stream.context(), Space::Device, address, len);
        memory.stream = Some(stream.clone());
        memory
    }

    /// The first byte, or zero if there is none.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Gives up ownership, and returns the address for [`CuContext::free`] or [`CuStream::free_async`]. It is
    /// valid only while the context lives.
    pub fn into_raw(mut self) -> u64 {
        std::mem::take(&mut self.address)
    }

    /// Copies `src` to the bytes from `offset` on.
    ///
    /// Blocks for the stream that allocated the memory, then for the legacy default stream, on which it
    /// copies, and returns when the copy is complete. Fails, and changes nothing, if `src` does not fit or
    /// either stream is capturing. If the copy cannot be waited for, the memory is lost: it refuses further
    /// copies, and is never freed.
    #[doc(alias = "cuMemcpyHtoD", alias = "cudaMemcpyHostToDevice")]
    pub fn write<T: Pod>(&mut self, offset: usize, src: &[T]) -> Result<()> {
        let (len, src) = (size_of_val(src), src.as_ptr().expose_provenance() as u64);
        // SAFETY: both ranges are borrowed, and the one that is written exclusively.
        unsafe { self.memcpy(self.ready_range(offset, len)?, src, len, None) }
    }

    /// Fills `dst` with the bytes from `offset` on. Blocks and fails as [`write`](Self::write) does.
    #[doc(alias = "cuMemcpyDtoH", alias = "cudaMemcpyDeviceToHost")]
    pub fn read<T: Pod>(&self, dst: &mut [T], offset: usize) -> Result<()> {
        let (len, dst) = (
            size_of_val(dst),
            dst.as_mut_ptr().expose_provenance() as u64,
        );
        // SAFETY: as in `write`, and any bytes are a `T`.
        unsafe { self.memcpy(dst, self.ready_range(offset, len)?, len, None) }
    }

    /// Copies all of `src`, which may be of any kind, to the bytes from `offset` on. Blocks and fails as
    /// [`write`](Self::write) does, for the streams of both, and fails if `src` is of another device.
    #[doc(alias = "cuMemcpyDtoD", alias = "cudaMemcpyDeviceToDevice")]
    pub fn copy_from(&mut self, offset: usize, src: &Self) -> Result<()> {
        (self.context.device()).check_same_device(src.context.device(), "source")?;
        let (dst, len) = (self.ready_range(offset, src.len)?, src.len);
        // SAFETY: as in `write`.
        unsafe { self.memcpy(dst, src.ready_range(0, len)?, len, Some(src)) }
    }

    /// The address of `len` bytes at `offset`, once they exist and their stream has finished with them.
    fn ready_range(&self, offset: usize, len: usize) -> Result<u64> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(invalid!(
                "{len} bytes at offset {offset} do not fit in an allocation of {}",
                self.len
            ));
        }
        if self.is_lost.load(Relaxed) {
            let message = "the memory is lost, since the wait for an earlier copy has failed";
            return Err(Error::new(ErrorKind::Driver, message));
        }
        if let Some(stream) = self.stream.as_ref().filter(|_| len > 0) {
            stream.refuse_capture()?;
            stream.synchronize()?;
        }
        Ok(self.address + offset as u64)
    }

    /// The synchronous call, because only that is promised to have finished with the host's memory when it
    /// returns. The device's side of it may still be running then.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid and disjoint. Nothing else may write either, or read `dst`. Each must be
    /// in `self`, in `other`, or on the host.
    unsafe fn memcpy(&self, dst: u64, src: u64, len: usize, other: Option<&Self>) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let (scope, legacy) = (self.context.enter()?, CuStream::legacy(&self.context));
        legacy.refuse_capture()?;
        // SAFETY: the caller's terms.
        unsafe { call!(scope.driver(), cuMemcpy(dst, src, len)) }?;
        let waited = legacy.synchronize();
        if waited.is_err() && legacy.synchronize().is_err() {
            [self]
                .into_iter()
                .chain(other)
                .for_each(|it| it.is_lost.store(true, Relaxed));
        }
        waited
    }
}

impl Drop for CuMemory {
    fn drop(&mut self) {
        if *self.is_lost.get_mut() {
            self.context.never_release();
        } else if self.address != 0 {
            // SAFETY: the memory is ours. Whoever has enqueued work on it has ordered that before this drop.
            quietly(|| unsafe {
                match &self.stream {
                    Some(stream) => stream.free_async(self.address),
                    None => self.context.free(self.kind, self.address),
                }
            });
        }
    }
}
