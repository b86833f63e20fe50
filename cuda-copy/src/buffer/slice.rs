//! A shared borrow of part of a buffer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use super::{Allocation, AllocationId, Region};
use crate::fence::Mode;
use crate::support::invalid;
use crate::{Buffer, Device, Result, SliceMut, Space};

/// Elements of a [`Buffer`] borrowed for reading: the GPU's `&[T]`. Only [`view`](Self::view) blocks.
///
/// Calls that read take `impl Into<Slice>`, so `&buffer` will do.
#[derive(Clone, Copy)]
pub struct Slice<'a, T> {
    /// Exactly `len` elements, and aligned for them unless empty.
    region: Region<'a>,
    len: usize,
    _elements: PhantomData<&'a [T]>,
}

/// Where some borrowed elements start, without their number: half the size of a [`Slice`].
#[derive(Clone, Copy)]
pub(crate) struct Start<'a, T> {
    allocation: &'a Arc<Allocation>,
    offset: u64,
    _elements: PhantomData<&'a [T]>,
}

impl<'a, T: Pod> Start<'a, T> {
    /// The caller has checked that `offset` lies within what is borrowed.
    #[inline]
    pub(crate) fn skip(self, offset: usize) -> Self {
        let offset = self.offset + (offset * size_of::<T>()) as u64;
        Self { offset, ..self }
    }

    /// The caller has checked that so many elements are borrowed.
    #[inline]
    pub(crate) fn take(self, len: usize) -> Slice<'a, T> {
        let region = Region {
            allocation: self.allocation,
            offset: self.offset,
            bytes: len * size_of::<T>(),
        };
        Slice::new(region, len)
    }
}

impl<T> fmt::Debug for Start<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (space, device) = (self.allocation.space(), self.allocation.device().ordinal());
        write!(f, "in {space} memory of device {device}")
    }
}

/// Checks `range` against a length.
#[inline]
pub(crate) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    // Wide, so that an inclusive `usize::MAX` is just one more bound that is too large.
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&start) => start as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    match (usize::try_from(start), usize::try_from(end)) {
        (Ok(start), Ok(end)) if start <= end && end <= len => Ok(start..end),
        _ => Err(invalid!(
            "the range {start}..{end} does not lie within a length of {len}"
        )),
    }
}

impl<'a, T: Pod> Slice<'a, T> {
    #[inline]
    pub(super) fn new(region: Region<'a>, len: usize) -> Self {
        Self {
            region,
            len,
            _elements: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn region(self) -> Region<'a> {
        self.region
    }

    #[inline]
    pub(crate) fn start(self) -> Start<'a, T> {
        Start {
            allocation: self.region.allocation,
            offset: self.region.offset,
            _elements: PhantomData,
        }
    }

    /// The caller has checked that the bytes are `len` aligned elements of `U`.
    #[inline]
    pub(crate) fn assume_elements<U: Pod>(self, len: usize) -> Slice<'a, U> {
        Slice::new(self.region, len)
    }

    /// The caller has checked that the part lies within `self`.
    #[inline]
    pub(crate) fn part(self, start: usize, len: usize) -> Self {
        Self::new(
            self.region
                .part(start * size_of::<T>(), len * size_of::<T>()),
            len,
        )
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
        self.region.space()
    }

    /// The device whose pool the memory came from.
    pub fn device(&self) -> &'a Device {
        self.region.device()
    }

    /// Which allocation the elements are in.
    pub(crate) fn allocation(&self) -> AllocationId<'a> {
        self.region.id()
    }

    /// A range of this slice. Fails if it is out of bounds.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve(range, self.len)?;
        Ok(self.part(range.start, range.len()))
    }

    /// The first `at` elements and the rest. Fails if `at` is past the end.
    pub fn split_at(self, at: usize) -> Result<(Self, Self)> {
        Ok((self.slice(..at)?, self.part(at, self.len - at)))
    }

    /// Runs of `len` elements, of which the last may be shorter. Fails if `len` is zero.
    pub fn chunks(
        self,
        len: usize,
    ) -> Result<impl ExactSizeIterator<Item = Self> + DoubleEndedIterator + Clone> {
        if len == 0 {
            return Err(invalid!("a chunk needs at least one element"));
        }
        Ok((0..self.len)
            .step_by(len)
            .map(move |start| self.part(start, len.min(self.len - start))))
    }

    /// The same bytes as elements of another type. Fails if they are not a whole number of `U`, or
    /// not aligned for it.
    pub fn cast<U: Pod>(self) -> Result<Slice<'a, U>> {
        Ok(Slice::new(self.region, self.region.count_of::<U>()?))
    }

    /// The same memory as bytes.
    #[inline]
    pub fn into_bytes(self) -> Slice<'a, u8> {
        Slice::new(self.region, self.region.bytes)
    }

    /// The elements, for the host to read.
    ///
    /// Blocks until the writes enqueued on this allocation have finished, and for nothing else.
    /// Fails for device memory, for managed memory on a device without concurrent managed access,
    /// and if one of those writes failed.
    pub fn view(self) -> Result<&'a [T]> {
        let pointer = self.region.host_pointer(Mode::Read)?;
        // SAFETY: the memory is mapped on the host and holds `len` aligned elements, for which any
        // bytes will do. Earlier writes have finished, and the borrow rules out new ones.
        Ok(unsafe { std::slice::from_raw_parts(pointer, self.len) })
    }
}

impl<'a, T: Pod> From<&'a Buffer<T>> for Slice<'a, T> {
    #[inline]
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.as_slice()
    }
}

impl<'a, T: Pod> From<&Slice<'a, T>> for Slice<'a, T> {
    fn from(slice: &Slice<'a, T>) -> Self {
        *slice
    }
}

impl<'a, T: Pod> From<&'a SliceMut<'_, T>> for Slice<'a, T> {
    fn from(slice: &'a SliceMut<'_, T>) -> Self {
        slice.as_slice()
    }
}

impl<T> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.region.allocation.describe::<T>(f, "Slice", self.len)
    }
}
