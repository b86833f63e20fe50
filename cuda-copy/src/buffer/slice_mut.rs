//! An exclusive borrow of part of a buffer.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;

use super::{AllocationId, Region};
use crate::fence::Mode;
use crate::{Buffer, Device, Result, Slice, Space};

/// Elements of a [`Buffer`] borrowed for writing: the GPU's `&mut [T]`. Only
/// [`view_mut`](Self::view_mut) blocks.
///
/// Calls that write take `impl Into<SliceMut>`, so `&mut buffer` or `&mut slice` will do. Methods
/// that narrow a slice consume it; call [`reborrow`](Self::reborrow) first to keep it.
#[derive(Debug)]
pub struct SliceMut<'a, T>(Slice<'a, T>, PhantomData<&'a mut [T]>);

impl<'a, T: Pod> SliceMut<'a, T> {
    /// The caller has the elements to itself for `'a`.
    #[inline]
    pub(crate) fn new(slice: Slice<'a, T>) -> Self {
        Self(slice, PhantomData)
    }

    #[inline]
    pub(crate) fn region(&self) -> Region<'a> {
        self.0.region()
    }

    /// Gives up writing, and keeps the lifetime.
    pub(crate) fn into_slice(self) -> Slice<'a, T> {
        self.0
    }

    /// Borrows the elements for reading.
    #[inline]
    pub fn as_slice(&self) -> Slice<'_, T> {
        self.0
    }

    /// Borrows the elements for writing, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> SliceMut<'_, T> {
        SliceMut::new(self.0)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Where the memory is.
    pub fn space(&self) -> Space {
        self.0.space()
    }

    /// The device whose pool the memory came from.
    pub fn device(&self) -> &'a Device {
        self.0.device()
    }

    /// Which allocation the elements are in.
    pub(crate) fn allocation(&self) -> AllocationId<'a> {
        self.0.allocation()
    }

    /// A range of this slice. Fails if it is out of bounds.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self::new)
    }

    /// The first `at` elements and the rest. Fails if `at` is past the end.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut buffer = Buffer::from_vec(&stream, vec![1, 2, 0, 0])?;
    /// let (front, back) = buffer.as_slice_mut().split_at(2)?;
    /// stream.copy(back, &front)?;
    /// assert_eq!(buffer.view()?, [1, 2, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn split_at(self, at: usize) -> Result<(Self, Self)> {
        self.0
            .split_at(at)
            .map(|(head, tail)| (Self::new(head), Self::new(tail)))
    }

    /// Runs of `len` elements, of which the last may be shorter. Fails if `len` is zero.
    pub fn chunks(
        self,
        len: usize,
    ) -> Result<impl ExactSizeIterator<Item = Self> + DoubleEndedIterator> {
        Ok(self.0.chunks(len)?.map(Self::new))
    }

    /// The same bytes as elements of another type. Fails as [`Slice::cast`] does.
    pub fn cast<U: Pod>(self) -> Result<SliceMut<'a, U>> {
        self.0.cast().map(SliceMut::new)
    }

    /// The same memory as bytes.
    #[inline]
    pub fn into_bytes(self) -> SliceMut<'a, u8> {
        SliceMut::new(self.0.into_bytes())
    }

    /// The elements, for the host to change.
    ///
    /// Blocks until the reads and writes enqueued on this allocation have finished, and for nothing
    /// else. Fails as [`Slice::view`] does.
    pub fn view_mut(self) -> Result<&'a mut [T]> {
        let pointer = self.region().host_pointer(Mode::Write)?;
        // SAFETY: the memory is mapped on the host and holds `len` aligned elements, for which any
        // bytes will do. All earlier work has finished, and the borrow rules out any other access.
        Ok(unsafe { std::slice::from_raw_parts_mut(pointer, self.len()) })
    }
}

impl<'a, T: Pod> From<&'a mut Buffer<T>> for SliceMut<'a, T> {
    #[inline]
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        buffer.as_slice_mut()
    }
}

impl<'a, T: Pod> From<&'a mut SliceMut<'_, T>> for SliceMut<'a, T> {
    fn from(slice: &'a mut SliceMut<'_, T>) -> Self {
        slice.reborrow()
    }
}
