//! Evenly spaced matrices of one shape.

use std::iter::FusedIterator;
use std::ops::{Range, RangeBounds};

use bytemuck::Pod;

use super::{Layout, MatMut, MatRef};
use crate::buffer::{Runs, Start, resolve};
use crate::element::input_of;
use crate::support::invalid;
use crate::{Buffer, GemmElement, Result, Slice, SliceMut};

/// Evenly spaced matrices of one shape, or evenly spaced batches of them, borrowed for reading: an iterator, which a product
/// takes whole in [`gemm_batched`](crate::Queue::gemm_batched). No method blocks.
#[derive(Clone, Debug)]
pub struct Matrices<'a, T> {
    /// Each matrix lies within what this borrows, at `offset` and its place in `spacing`. In a `MatricesMut` it shares no
    /// element with another.
    start: Start<'a, T>,
    pub(crate) layout: Layout,
    /// As in [`MatRef`].
    pub(crate) conjugated: usize,
    offset: usize,
    spacing: Spacing,
    indices: Range<usize>,
}

/// As [`Matrices`], borrowed for writing.
#[derive(Debug)]
pub struct MatricesMut<'a, T>(pub(crate) Matrices<'a, T>);

/// Matrix `i` of `count` is `i / inner * outer_step + i % inner * step` elements past the first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spacing {
    pub(crate) count: usize,
    pub(crate) step: usize,
    /// It divides `count`, unless there is one level.
    pub(crate) inner: usize,
    pub(crate) outer_step: usize,
}

impl Spacing {
    /// That of a single matrix.
    pub(crate) const ONE: Self = Self::flat(1, 0);

    #[inline]
    pub(crate) const fn flat(count: usize, step: usize) -> Self {
        Self {
            count,
            step: if count > 1 { step } else { 0 },
            inner: usize::MAX,
            outer_step: 0,
        }
    }

    #[inline]
    pub(crate) fn is_flat(&self) -> bool {
        self.inner == usize::MAX
    }

    /// The bytes of the matrices, where `first` is not empty and is at `address`.
    pub(crate) fn runs<T: Pod>(self, address: u64, first: MatRef<'_, T>) -> Runs {
        let (
            Layout {
                rows,
                cols,
                strides,
            },
            inner,
        ) = (first.layout, self.inner.min(self.count));
        let axes = [
            (rows, strides.0),
            (cols, strides.1),
            (inner, self.step),
            (self.count / inner, self.outer_step),
        ];
        // The stride of an axis of length 1 may be any number, and is not used.
        let in_bytes = |(len, stride): (usize, usize)| {
            (len, stride.wrapping_mul(size_of::<T>()).cast_signed())
        };
        Runs::new(address, size_of::<T>(), axes.map(in_bytes))
    }
}

impl<'a, T: Pod> Matrices<'a, T> {
    /// The caller has checked that they lie within what `start` borrows.
    pub(super) fn new(start: Start<'a, T>, layout: Layout, spacing: Spacing) -> Self {
        Self {
            start,
            layout,
            conjugated: 0,
            offset: 0,
            spacing,
            indices: 0..spacing.count,
        }
    }

    #[inline]
    fn get(&self, index: usize) -> MatRef<'a, T> {
        let Spacing {
            step,
            inner,
            outer_step,
            ..
        } = self.spacing;
        let place = match index < inner {
            true => index * step,
            false => index / inner * outer_step + index % inner * step,
        };
        MatRef {
            start: self.start.skip(self.offset + place),
            layout: self.layout,
            conjugated: self.conjugated,
        }
    }

    /// That of the matrices that are left, unless those are parts of several inner batches.
    #[inline]
    pub(crate) fn spacing(&self) -> Option<Spacing> {
        let (Range { start, end }, count, inner) = (&self.indices, self.len(), self.spacing.inner);
        if self.spacing.is_flat() || count == 0 || start / inner == (end - 1) / inner {
            return Some(Spacing::flat(count, self.spacing.step));
        }
        (start % inner == 0 && end % inner == 0).then_some(Spacing {
            count,
            ..self.spacing
        })
    }

    /// The elements from one matrix to the next, or 0 if there is no second. Fails for a batch of two levels.
    #[inline]
    pub(crate) fn step(&self) -> Result<usize> {
        let flat = self.spacing().filter(Spacing::is_flat);
        flat.map(|it| it.step).ok_or_else(|| {
            invalid!(
                "this call takes evenly spaced matrices, but these are batches of {} each: make a call for each batch",
                self.spacing.inner
            )
        })
    }

    /// The transpose of each matrix.
    #[must_use]
    pub fn transpose(self) -> Self {
        Self {
            layout: self.layout.transpose(),
            ..self
        }
    }

    /// The same block of each matrix, which is how to leave padding out. Fails if a range is out of
    /// bounds.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let padded = Buffer::<f32>::new(&stream, Space::Device, 5 * 3 * 8)?;
    /// let mut batch = padded.matrices(3, 8)?.submatrices(.., ..6)?;
    /// assert_eq!(batch.len(), 5);
    /// assert!(batch.all(|it| it.cols() == 6 && it.strides() == (8, 1)));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn submatrices(
        self,
        rows: impl RangeBounds<usize>,
        cols: impl RangeBounds<usize>,
    ) -> Result<Self> {
        let (rows, cols) = (
            resolve(rows, self.layout.rows)?,
            resolve(cols, self.layout.cols)?,
        );
        if self.indices.is_empty() {
            // Nothing has proved that such a matrix fits in memory, so its offsets may overflow.
            return Ok(Self {
                layout: Layout::dense(rows.len(), cols.len()),
                ..self
            });
        }
        let (offset, layout) = self.layout.part(rows, cols);
        Ok(Self {
            layout,
            offset: self.offset + offset,
            ..self
        })
    }
}

impl<T: GemmElement> Matrices<'_, T> {
    /// The [conjugate](MatRef::conjugate) of each matrix.
    #[must_use]
    pub fn conjugate(self) -> Self {
        Self {
            conjugated: self.conjugated ^ usize::from(input_of::<T>().is_complex()),
            ..self
        }
    }

    /// The conjugate transpose of each matrix.
    #[must_use]
    pub fn adjoint(self) -> Self {
        self.conjugate().transpose()
    }
}

impl<T: Pod> MatricesMut<'_, T> {
    /// The transpose of each matrix.
    #[must_use]
    pub fn transpose(self) -> Self {
        Self(self.0.transpose())
    }

    /// The same block of each matrix. Fails if a range is out of bounds.
    pub fn submatrices(
        self,
        rows: impl RangeBounds<usize>,
        cols: impl RangeBounds<usize>,
    ) -> Result<Self> {
        self.0.submatrices(rows, cols).map(Self)
    }
}

macro_rules! iterator {
    ($batch:ident $(. $inner:tt)?, $item:ident, $wrap:expr) => {
        impl<'a, T: Pod> Iterator for $batch<'a, T> {
            type Item = $item<'a, T>;

            #[inline]
            fn next(&mut self) -> Option<Self::Item> {
                self.nth(0)
            }

            #[inline]
            fn nth(&mut self, skipped: usize) -> Option<Self::Item> {
                let index = self$(.$inner)?.indices.nth(skipped)?;
                Some($wrap(self$(.$inner)?.get(index)))
            }

            fn size_hint(&self) -> (usize, Option<usize>) {
                self$(.$inner)?.indices.size_hint()
            }
        }

        impl<T: Pod> DoubleEndedIterator for $batch<'_, T> {
            fn next_back(&mut self) -> Option<Self::Item> {
                let index = self$(.$inner)?.indices.next_back()?;
                Some($wrap(self$(.$inner)?.get(index)))
            }
        }

        impl<T: Pod> ExactSizeIterator for $batch<'_, T> {}
        impl<T: Pod> FusedIterator for $batch<'_, T> {}
    };
}
iterator!(Matrices, MatRef, std::convert::identity);
iterator!(MatricesMut.0, MatMut, MatMut);

/// A batch of one, which a GEMM shares among all its products.
impl<'a, T: Pod> From<MatRef<'a, T>> for Matrices<'a, T> {
    fn from(matrix: MatRef<'a, T>) -> Self {
        matrix.parts(matrix.layout, Spacing::ONE)
    }
}

impl<'a, T: Pod> From<MatMut<'a, T>> for MatricesMut<'a, T> {
    fn from(matrix: MatMut<'a, T>) -> Self {
        Self(matrix.0.into())
    }
}

impl<'a, T: Pod> Slice<'a, T> {
    /// The slice as row-major matrices, one after another. If the shape is empty, the slice must be
    /// too, and it gives one matrix that stands for any number.
    ///
    /// Fails unless the matrices make up the slice exactly.
    pub fn matrices(self, rows: usize, cols: usize) -> Result<Matrices<'a, T>> {
        match rows.checked_mul(cols) {
            Some(each) if self.len().is_multiple_of(each) => Ok(Matrices::new(
                self.start(),
                Layout::dense(rows, cols),
                Spacing::flat(self.len().checked_div(each).unwrap_or(1), each),
            )),
            _ => Err(invalid!(
                "{} elements are not a whole number of {rows}×{cols} matrices",
                self.len()
            )),
        }
    }
}

impl<'a, T: Pod> SliceMut<'a, T> {
    /// The slice as row-major matrices, one after another. Fails as [`Slice::matrices`] does.
    pub fn matrices_mut(self, rows: usize, cols: usize) -> Result<MatricesMut<'a, T>> {
        self.into_slice().matrices(rows, cols).map(MatricesMut)
    }
}

impl<T: Pod> Buffer<T> {
    /// The buffer as row-major matrices, one after another. Fails as [`Slice::matrices`] does.
    pub fn matrices(&self, rows: usize, cols: usize) -> Result<Matrices<'_, T>> {
        self.as_slice().matrices(rows, cols)
    }

    /// As [`matrices`](Self::matrices), for writing.
    pub fn matrices_mut(&mut self, rows: usize, cols: usize) -> Result<MatricesMut<'_, T>> {
        self.as_slice_mut().matrices_mut(rows, cols)
    }
}
