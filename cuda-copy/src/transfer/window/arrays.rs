//! Transfers of `ndarray`'s arrays. A buffer holds their elements in row-major order.

use ndarray::{Array, ArrayRef, Dimension, IntoDimension};
use smallvec::SmallVec;

use super::{Axis, DST, SRC, Window};
use crate::{Buffer, Error, ErrorKind, Kernel, Pod, Queue, Result, Slice, Space};

/// The host gathers rows of this many bytes from anywhere about as fast as in order.
const WIDE_ROW: usize = 256;
/// It also puts an array in order itself if that has fewer bytes than this share of
/// [`kernel_below`](crate::QueueOptions::kernel_below).
const SMALL_SHARE: usize = 16;

impl Window {
    /// An array that has bytes at the end `host`, with offsets from its first element, and a buffer at the other.
    fn of_array<T, D: Dimension>(array: &ArrayRef<T, D>, host: usize) -> Self {
        let size = size_of::<T>();
        let axis = |(&len, &stride): (&usize, &isize)| Axis {
            len,
            // That of an axis of one element may be any number.
            strides: [stride.wrapping_mul(size.cast_signed()); 2],
        };
        let axes = array.shape().iter().zip(array.strides()).rev().map(axis);
        Self::new(size, [0; 2], axes).packed(1 - host)
    }

    /// The same whole box, with its bytes in the order that they have at one end. Axes that repeat them come last.
    fn in_order_of(&self, end: usize) -> Self {
        let (mut offsets, mut axes) = (
            self.first_offsets(),
            SmallVec::<[Axis; 4]>::from_slice(&self.axes),
        );
        for axis in axes.iter_mut().filter(|it| it.strides[end] < 0) {
            offsets = axis.advance(offsets, axis.len - 1);
            axis.strides = axis.strides.map(|it| -it);
        }
        axes.sort_by_key(|it| (it.strides[end] == 0, it.strides[end]));
        Self::new(self.width, offsets, axes)
    }
}

fn check_shape(shape: &[usize], len: usize) -> Result<()> {
    let elements = (shape.iter()).try_fold(1_usize, |all, &size| all.checked_mul(size));
    if elements == Some(len) {
        return Ok(());
    }
    let message = format!("the buffer has {len} elements, but the array's shape is {shape:?}");
    Err(Error::new(ErrorKind::InvalidInput, message))
}

impl Queue {
    /// The way to copy an array. Where the kernel can put the elements in the buffer's order, the host goes through
    /// its memory from low to high.
    fn plan_array(
        &self,
        window: Window,
        host: usize,
        buffer: Slice<'_, u8>,
    ) -> Result<(Option<Kernel>, Window)> {
        let is_small = window.len() < self.options().kernel_below / SMALL_SHARE;
        if is_small || window.width >= WIDE_ROW || buffer.space() == Space::Pinned {
            return Ok((None, window));
        }
        let ordered = window.in_order_of(host);
        Ok(
            match self.kernel_if_it_can(&ordered.packed(host), &[buffer])? {
                Some(kernel) => (Some(kernel), ordered),
                None => (None, window),
            },
        )
    }

    /// Copies an array or a view with any strides to a new device buffer, in row-major order. Blocks and
    /// fails as [`upload`](Self::upload) does. The first view that is transposed or reversed also loads a kernel, unless
    /// [`warm_up`](Self::warm_up) has. It needs the feature `ndarray`.
    ///
    /// ```
    /// # let queue = cuda_copy::Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let matrix = ndarray::array![[1, 2, 3], [4, 5, 6]];
    /// let transposed = queue.upload_array(&matrix.t())?;
    /// assert_eq!(queue.to_array(&transposed, [3, 2])?, matrix.t());
    /// # Ok::<(), cuda_copy::Error>(())
    /// ```
    pub fn upload_array<T: Pod + Send + Sync, D: Dimension>(
        &self,
        src: &ArrayRef<T, D>,
    ) -> Result<Buffer<T>> {
        if let Some(elements) = src.as_slice() {
            return self.upload(elements);
        }
        let mut buffer = self.alloc_for_upload(src.len())?;
        let dst = buffer.as_slice_mut().into_bytes();
        if !dst.is_empty() {
            let (kernel, window) =
                self.plan_array(Window::of_array(src, SRC), SRC, dst.as_slice())?;
            // SAFETY: the window has the bytes of the array's elements, which are borrowed.
            unsafe { self.write_window(kernel, &window, dst, src.as_ptr().cast()) }?;
        }
        Ok(buffer)
    }

    /// Copies a buffer of any space into an array or a view with any strides, in row-major order. Blocks
    /// as [`read`](Self::read) does, and fails if the numbers of elements differ. It needs the feature
    /// `ndarray`.
    pub fn read_array<'a, T: Pod + Send + Sync, D: Dimension>(
        &self,
        dst: &mut ArrayRef<T, D>,
        src: impl Into<Slice<'a, T>>,
    ) -> Result<()> {
        let src = src.into();
        check_shape(dst.shape(), src.len())?;
        if let Some(elements) = dst.as_slice_mut() {
            return self.read(elements, src);
        }
        let src = src.into_bytes();
        if src.is_empty() {
            return self.refuse_capture("a read");
        }
        let (kernel, window) = self.plan_array(Window::of_array(dst, DST), DST, src)?;
        // SAFETY: the window has the bytes of the array's elements, which are exclusive, and any bytes are a `T`.
        unsafe { self.read_window(kernel, &window, dst.as_mut_ptr().cast(), src) }
    }

    /// As [`read_array`](Self::read_array), into a new array of this shape.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let matrix = queue.to_array(&queue.upload(&[1, 2, 3, 4])?, [2, 2])?;
    /// assert_eq!(matrix, ndarray::array![[1, 2], [3, 4]]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn to_array<'a, T: Pod, S: IntoDimension>(
        &self,
        src: impl Into<Slice<'a, T>>,
        shape: S,
    ) -> Result<Array<T, S::Dim>> {
        let (src, shape) = (src.into(), shape.into_dimension());
        check_shape(shape.slice(), src.len())?;
        Array::from_shape_vec(shape, self.to_vec(src)?).map_err(|error| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("no array has that shape: {error}"),
            )
        })
    }
}
