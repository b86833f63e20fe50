//! The one owner of memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Allocation, Region};
use crate::error::invalid;
use crate::fence::Marks;
use crate::heap::{ALIGNMENT, Block};
use crate::ledger::Mode;
use crate::{Device, Fence, Rejected, Result, Slice, SliceMut, Space, Stream};

/// Elements in device, pinned or managed memory: the GPU's `Box<[T]>`.
///
/// A buffer remembers the work enqueued on it, and later work on any stream is ordered behind that.
/// This is per allocation and not per range: two halves of one buffer take turns, so double
/// buffering needs two buffers.
///
/// Dropping a buffer never waits. Its memory is reused once the GPU has finished with it.
pub struct Buffer<T> {
    pub(super) allocation: Arc<Allocation>,
    pub(super) address: u64,
    /// The `len` elements from `address` are within the allocation, aligned, and no other buffer's.
    pub(super) len: usize,
    pub(super) _elements: PhantomData<T>,
}

/// The size of `len` elements, if a slice could have it.
pub(super) fn bytes_of<T>(len: usize) -> Result<usize> {
    let size = size_of::<T>();
    len.checked_mul(size)
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .ok_or_else(|| invalid!("{len} elements of {size} bytes overflow the address space"))
}

impl<T: Pod> Buffer<T> {
    /// Allocates `len` elements with unspecified contents, aligned to 256 bytes. Device memory comes
    /// from the device's pool in the order of `stream`, and other memory exists at once. The buffer
    /// may then be used on any stream.
    ///
    /// Does not wait for the GPU, except past the [retire budget](crate::Pool::set_retire_budget)
    /// and when memory has run out. Growing the pinned or managed pool takes milliseconds. Fails if
    /// the size overflows, if `T` needs more alignment, or if live buffers leave no room.
    #[doc(
        alias = "cudaMalloc",
        alias = "cudaMallocAsync",
        alias = "cudaMallocHost",
        alias = "cudaMallocManaged"
    )]
    pub fn new(stream: &Stream, space: Space, len: usize) -> Result<Self> {
        let (block, marks) = match bytes_of::<T>(len)? {
            0 => (Block::empty(space), Marks::new()),
            _ if align_of::<T>() > ALIGNMENT => {
                return Err(invalid!(
                    "the element needs {}-byte alignment, but buffers have {ALIGNMENT}",
                    align_of::<T>()
                ));
            }
            bytes => stream
                .device()
                .heap()
                .allocate(stream.core(), space, bytes)?,
        };
        Ok(Self::whole(
            Allocation::new(stream.device(), block, marks),
            len,
        ))
    }

    /// As [`new`](Self::new), and enqueues a fill with zeros on `stream`.
    pub fn zeros(stream: &Stream, space: Space, len: usize) -> Result<Self> {
        let mut buffer = Self::new(stream, space, len)?;
        stream.fill(buffer.as_slice_mut().into_bytes(), 0)?;
        Ok(buffer)
    }

    pub(super) fn whole(allocation: Allocation, len: usize) -> Self {
        Self {
            address: allocation.block.address,
            allocation: Arc::new(allocation),
            len,
            _elements: PhantomData,
        }
    }

    fn region(&self) -> Region<'_> {
        Region {
            allocation: &self.allocation,
            address: self.address,
            bytes: self.len * size_of::<T>(),
        }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the memory is.
    pub fn space(&self) -> Space {
        self.region().space()
    }

    /// The device whose pool the memory came from.
    pub fn device(&self) -> &Device {
        &self.allocation.device
    }

    /// Borrows the whole buffer for reading.
    #[inline]
    pub fn as_slice(&self) -> Slice<'_, T> {
        Slice::new(self.region(), self.len)
    }

    /// Borrows the whole buffer for writing.
    #[inline]
    pub fn as_slice_mut(&mut self) -> SliceMut<'_, T> {
        SliceMut::new(self.as_slice())
    }

    /// Borrows the whole buffer for writing through a shared reference, for tensors that share
    /// storage behind an `Arc`. Work on the result is fenced like any other.
    ///
    /// # Safety
    ///
    /// Fences order calls that are made one after another, and the caller must supply the rest of
    /// what `&mut` would: while a call writes elements through the result, or a host view made from
    /// it lives, no other call, other argument or host view may use those elements.
    pub unsafe fn as_slice_mut_unchecked(&self) -> SliceMut<'_, T> {
        SliceMut::new(self.as_slice())
    }

    /// Borrows a range for reading. Fails if it is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        self.as_slice().slice(range)
    }

    /// Borrows a range for writing. Fails if it is out of bounds.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_, T>> {
        self.as_slice_mut().slice(range)
    }

    /// The elements, for the host to read. Blocks and fails as [`Slice::view`] does.
    pub fn view(&self) -> Result<&[T]> {
        self.as_slice().view()
    }

    /// The elements, for the host to change. Blocks and fails as [`SliceMut::view_mut`] does.
    pub fn view_mut(&mut self) -> Result<&mut [T]> {
        self.as_slice_mut().view_mut()
    }

    /// A fence for all work enqueued on the buffer so far. Does not block; fails if the buffer was
    /// lost to a driver failure.
    pub fn fence(&self) -> Result<Fence> {
        self.allocation.fence(Mode::Write)
    }

    /// Whether all work enqueued on the buffer has finished. Does not block; fails if it failed.
    pub fn is_ready(&self) -> Result<bool> {
        self.fence()?.is_ready()
    }

    /// The same bytes as elements of another type. Does not block. Fails, and hands the buffer back,
    /// if they are not a whole number of `U` or not aligned for it.
    pub fn cast<U: Pod>(self) -> Result<Buffer<U>, Rejected<Self>> {
        match self.region().count_of::<U>() {
            Ok(len) => Ok(Buffer {
                allocation: self.allocation,
                address: self.address,
                len,
                _elements: PhantomData,
            }),
            Err(error) => Err(Rejected { value: self, error }),
        }
    }

    /// Keeps the first `at` elements and returns the rest as a buffer of its own. The two share one
    /// allocation, and so their fences, until both are dropped. Fails if `at` is past the end.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let rest = self.slice(at..)?;
        let (address, len) = (rest.region().address, rest.len());
        self.len = at;
        Ok(Self {
            allocation: self.allocation.clone(),
            address,
            len,
            _elements: PhantomData,
        })
    }

    /// Shortens the buffer to at most `len` elements. No memory is freed.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.allocation.describe::<T>(f, "Buffer", self.len)
    }
}
