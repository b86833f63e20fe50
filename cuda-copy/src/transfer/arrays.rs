//! Transfers of `ndarray`'s arrays. A buffer holds their elements in row-major order.

use std::ops::Range;

use ndarray::{
    Array, ArrayRef, ArrayView, ArrayViewMut, Dimension, IntoDimension, RawArrayViewMut,
};

use crate::transfer::Flow;
use crate::{Buffer, Error, ErrorKind, Pod, Queue, Result, Slice};

/// Cuts a run of elements, in row-major order, into boxes. `each` gets a box's range on every axis, its
/// shape, and its place within the run.
fn for_each_box<D: Dimension>(
    shape: &D,
    elements: Range<usize>,
    mut each: impl FnMut(&[Range<usize>], D, Range<usize>),
) {
    let (mut at, mut ranges) = (elements.start, vec![0..0; shape.ndim()]);
    while at < elements.end {
        // The box is whole on the innermost axes, for as long as it can be.
        let (mut sizes, mut step, mut len) = (shape.clone(), 1, 1);
        for (axis, &size) in shape.slice().iter().enumerate().rev() {
            let start = at / step % size;
            sizes[axis] = match len == step {
                true => ((elements.end - at) / step).clamp(1, size - start),
                false => 1,
            };
            ranges[axis] = start..start + sizes[axis];
            (step, len) = (step * size, len * sizes[axis]);
        }
        each(
            &ranges,
            sizes,
            at - elements.start..at - elements.start + len,
        );
        at += len;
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

/// An array whose elements several threads write, each its own.
struct Shared<T, D>(RawArrayViewMut<T, D>);

// SAFETY: it stands for a `&mut` of the elements, and each is given to one thread.
unsafe impl<T: Send, D: Sync> Sync for Shared<T, D> {}

impl<T, D: Dimension> Shared<T, D> {
    fn part(&self, ranges: &[Range<usize>]) -> RawArrayViewMut<T, D> {
        let mut part = self.0.clone();
        part.slice_each_axis_inplace(|it| ranges[it.axis.index()].clone().into());
        part
    }
}

const FITS: &str = "a box has as many elements as its shape";

impl Queue {
    /// Copies an array or a view with any strides to a new device buffer, in row-major order. Blocks and
    /// fails as [`upload`](Self::upload) does. It needs the feature `ndarray`.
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
        self.write_shares(
            buffer.as_slice_mut(),
            Flow::of(src.len()),
            |start, chunk| {
                for_each_box(
                    &src.raw_dim(),
                    start..start + chunk.len(),
                    |ranges, shape, place| {
                        let part = src.slice_each_axis(|it| ranges[it.axis.index()].clone().into());
                        (ArrayViewMut::from_shape(shape, &mut chunk[place]).expect(FITS))
                            .assign(&part);
                    },
                );
                Result::<()>::Ok(())
            },
        )?;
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
        let (shape, whole) = (dst.raw_dim(), Shared(dst.raw_view_mut()));
        self.read_shares(src, Flow::of(src.len()), |start, chunk| {
            for_each_box(
                &shape,
                start..start + chunk.len(),
                |ranges, shape, place| {
                    // SAFETY: `dst` is borrowed for the whole call, and no two boxes share an element.
                    let mut part = unsafe { whole.part(ranges).deref_into_view_mut() };
                    part.assign(&ArrayView::from_shape(shape, &chunk[place]).expect(FITS));
                },
            );
            Ok(())
        })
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
