//! The one owner of memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use super::recorder::check_space;
use super::{Allocation, Recorder, Region};
use crate::fence::{Marks, Mode};
use crate::heap::{ALIGNMENT, Block, Request};
use crate::support::{invalid, lock};
use crate::{Device, Fence, Rejected, Result, Slice, SliceMut, Space, Stream};

/// Elements in device, pinned or managed memory: the GPU's `Box<[T]>`.
///
/// A buffer remembers the work enqueued on it, and later work on any stream is ordered behind that.
/// This is per allocation and not per range: two halves of one buffer take turns, unless it is cut
/// [into parts](Self::into_parts).
///
/// Dropping a buffer does not wait, unless the owner given to [`from_raw`](Self::from_raw) does. Its memory is reused once the GPU has finished with it.
pub struct Buffer<T> {
    pub(crate) allocation: Arc<Allocation>,
    /// From the allocation's [base](Allocation::base).
    pub(crate) offset: u64,
    /// The `len` elements from `offset` are within the allocation, aligned, and no other buffer's.
    len: usize,
    _elements: PhantomData<T>,
}

/// The size of `len` elements, if a slice could have it.
pub(crate) fn bytes_of<T>(len: usize) -> Result<usize> {
    let size = size_of::<T>();
    len.checked_mul(size)
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .ok_or_else(|| invalid!("{len} elements of {size} bytes overflow the address space"))
}

/// A block of the heap, for between 1 and `isize::MAX` bytes.
#[inline]
pub(super) fn allocate(stream: &Stream, request: Request, bytes: usize) -> Result<Allocation> {
    let heap = stream.device().heap();
    let (block, marks) = (heap.allocate(stream.core(), request, bytes))
        .map_err(|refusal| heap.explain(refusal, request.space, bytes))?;
    Ok(Allocation::new(stream.device(), block, marks))
}

/// As [`Buffer::new`] in pinned memory, for a caller that itself limits how much it has in flight.
/// The retire budget does not apply. Unless it `may_wait`, it fails where that would wait for room.
pub(crate) fn staging(stream: &Stream, bytes: usize, may_wait: bool) -> Result<Buffer<u8>> {
    Buffer::request(stream, Request::staging(may_wait), bytes)
}

/// Drops the buffers that `take` gets out of a [cache](crate::heap::Cache). All of that is under `releasing`, so that
/// a second thread that empties the cache finds them in the heap.
pub(crate) fn release_kept<K: IntoIterator<Item = Buffer<u8>>>(
    releasing: &Mutex<()>,
    take: impl FnOnce() -> K,
) {
    let releasing = lock(releasing);
    let mut kept = take().into_iter().peekable();
    // If their keeper has just gone, these may be the last to hold the device, which closes after the lock.
    let _device = kept.peek().map(|it| it.device().clone());
    drop((kept, releasing));
}

impl<T: Pod> Buffer<T> {
    /// Allocates `len` elements, aligned to 256 bytes. Their contents are unspecified, and may be what
    /// this process had there before. Device memory comes
    /// from the device's pool in the order of `stream`, and other memory exists at once. The buffer
    /// may then be used on any stream.
    ///
    /// Does not wait for the GPU, except past the [retire budget](crate::Pool::set_retire_budget)
    /// and when memory has run out. Growing the pinned or managed pool takes a while. Fails if
    /// the size overflows, if `T` needs more alignment, if live buffers leave no room, or for device
    /// memory while another library is capturing `stream`.
    #[doc(
        alias = "cudaMalloc",
        alias = "cudaMallocAsync",
        alias = "cudaMallocHost",
        alias = "cudaMallocManaged"
    )]
    pub fn new(stream: &Stream, space: Space, len: usize) -> Result<Self> {
        stream.device().resume_put_off();
        if space == Space::Device && !stream.core().records && len > 0 && size_of::<T>() > 0 {
            // Also where a cached block would need no driver call.
            stream.refuse_capture()?;
        }
        Self::request(stream, Request::buffer(space), len)
    }

    pub(crate) fn request(stream: &Stream, request: Request, len: usize) -> Result<Self> {
        let recorder = Recorder::of(stream)?;
        if recorder.is_some() {
            check_space(request.space)?;
        }
        let allocation = match (bytes_of::<T>(len)?, recorder) {
            (0, _) => Allocation::new(stream.device(), Block::empty(request.space), Marks::new()),
            _ if align_of::<T>() > ALIGNMENT => {
                return Err(invalid!(
                    "the element needs {}-byte alignment, but buffers have {ALIGNMENT}",
                    align_of::<T>()
                ));
            }
            (bytes, None) => allocate(stream, request, bytes)?,
            (bytes, Some(recorder)) => return Ok(Self::whole(recorder.allocate(bytes)?, len)),
        };
        Ok(Self::whole(allocation, len))
    }

    pub(crate) fn whole(allocation: impl Into<Arc<Allocation>>, len: usize) -> Self {
        Self {
            allocation: allocation.into(),
            offset: 0,
            len,
            _elements: PhantomData,
        }
    }

    fn region(&self) -> Region<'_> {
        Region {
            allocation: &self.allocation,
            offset: self.offset,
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
        self.allocation.device()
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
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut buffer = Buffer::<u32>::new(&stream, Space::Pinned, 2)?;
    /// stream.fill(&mut buffer, 7)?;
    /// assert_eq!(buffer.view()?, [7, 7]);
    /// # Ok::<(), Error>(())
    /// ```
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
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let bytes = Buffer::<u8>::zeros(&stream, Space::Device, 12)?;
    /// let floats = bytes.cast::<f32>()?;
    /// assert_eq!(floats.len(), 3);
    /// // Twelve bytes are no whole number of these, so the buffer comes back.
    /// assert_eq!(floats.cast::<f64>().unwrap_err().into_inner().len(), 3);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn cast<U: Pod>(self) -> Result<Buffer<U>, Rejected<Self>> {
        match self.region().count_of::<U>() {
            Ok(len) => Ok(Buffer {
                allocation: self.allocation,
                offset: self.offset,
                len,
                _elements: PhantomData,
            }),
            Err(error) => Err(Rejected { value: self, error }),
        }
    }

    /// Keeps the first `at` elements and returns the rest as a buffer of its own. The two share one
    /// allocation, and so their fences, until both are dropped. Fails if `at` is past the end.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut front = Buffer::<u32>::zeros(&stream, Space::Device, 5)?;
    /// let back = front.split_off(2)?;
    /// assert_eq!([front.len(), back.len()], [2, 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let rest = self.slice(at..)?;
        let (offset, len) = (rest.region().offset, rest.len());
        self.len = at;
        Ok(Self {
            allocation: self.allocation.clone(),
            offset,
            len,
            _elements: PhantomData,
        })
    }

    /// Cuts the buffer into parts of the given lengths, each with fences of its own. Later work on one
    /// part follows the work that the whole had until now, and none on another part. The memory is
    /// freed with the last of them.
    ///
    /// Does not block. Fails, and hands the buffer back, if the lengths do not add up to its own, if a
    /// [graph](crate::Graph) holds it, or if it was lost to a driver failure. Inside the capture that made
    /// the buffer it works, but the parts share their fences.
    ///
    /// ```
    /// # use cuda_copy::{Buffer, Device, Space, Stream};
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let (first, second) = (Stream::new(&device)?, Stream::new(&device)?);
    /// let mut parts = Buffer::<f32>::new(&first, Space::Device, 1024)?.into_parts(&[512, 512])?;
    /// first.fill(&mut parts[0], 1.0)?;
    /// second.fill(&mut parts[1], 2.0)?; // does not wait for the other fill
    /// # Ok::<(), cuda_copy::Error>(())
    /// ```
    pub fn into_parts(self, lens: &[usize]) -> Result<Vec<Self>, Rejected<Self>> {
        self.parts(lens)
            .map_err(|error| Rejected { value: self, error })
    }

    /// The caller must drop `self` if this succeeds.
    fn parts(&self, lens: &[usize]) -> Result<Vec<Self>> {
        let total: u128 = lens.iter().map(|&len| len as u128).sum();
        if total != self.len as u128 {
            return Err(invalid!(
                "the parts have {total} elements in all, but the buffer has {}: truncate it, or add a part for the rest",
                self.len
            ));
        }
        let shares_fences = self.allocation.is_of_open_capture();
        if !shares_fences {
            (self.allocation).refuse_held("its replays could not order the parts")?;
        }
        let mut next = match shares_fences {
            true => self.offset,
            false => self.region().address() - self.allocation.storage().block.address,
        };
        let part = |&len: &usize| {
            let offset = next;
            next += (len * size_of::<T>()) as u64;
            Ok(Self {
                allocation: match shares_fences {
                    true => self.allocation.clone(),
                    false => Arc::new(self.allocation.fork()?),
                },
                offset,
                len,
                _elements: PhantomData,
            })
        };
        lens.iter().map(part).collect()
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
