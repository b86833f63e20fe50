//! Evenly spaced matrices of one shape.

use std::iter::FusedIterator;
use std::ops::{Range, RangeBounds};

use bytemuck::Pod;

use super::{Layout, MatMut, MatRef};
use crate::buffer::{Start, resolve};
use crate::support::invalid;
use crate::{Buffer, Result, Slice, SliceMut};

/// Evenly spaced matrices of one shape, borrowed for reading: an iterator, which a product takes whole
/// in [`gemm_batched`](crate::Queue::gemm_batched). No method blocks.
#[derive(Clone, Debug)]
pub struct Matrices<'a, T> {
    /// Matrix `i` lies within what this borrows, at `offset + i * stride`. In a `MatricesMut` it shares no element
    /// with another.
    start: Start<'a, T>,
    pub(crate) layout: Layout,
    offset: usize,
    stride: usize,
    indices: Range<usize>,
}

/// As [`Matrices`], borrowed for writing.
#[derive(Debug)]
pub struct MatricesMut<'a, T>(pub(crate) Matrices<'a, T>);

impl<'a, T: Pod> Matrices<'a, T> {
    pub(super) fn new(start: Start<'a, T>, layout: Layout, stride: usize, count: usize) -> Self {
        Self {
            start,
            layout,
            offset: 0,
            stride,
            indices: 0..count,
        }
    }

    /// Matrices with any strides, in the order batch, rows, columns. The caller has checked that they lie
    /// within `span`.
    pub(crate) fn strided(
        span: Slice<'a, T>,
        [count, rows, cols]: [usize; 3],
        [next, down, across]: [usize; 3],
    ) -> Self {
        let layout = match count {
            0 => Layout::dense(rows, cols),
            _ => Layout::strided(rows, cols, down, across),
        };
        let stride = if count > 1 && !layout.is_empty() {
            next
        } else {
            0
        };
        Self::new(span.start(), layout, stride, count)
    }

    /// For writing, if each is made of lines and no two can share an element. The caller has them to itself.
    pub(crate) fn into_disjoint(self) -> Option<MatricesMut<'a, T>> {
        let Layout {
            rows,
            cols,
            strides,
        } = self.layout;
        let mut axes = [
            (self.stride, self.len()),
            (strides.0, rows),
            (strides.1, cols),
        ];
        let is_empty = axes.iter().any(|&(_, size)| size == 0);
        axes.sort_unstable();
        // Each step must clear all that the shorter ones reach.
        let mut used = axes.into_iter().filter(|&(_, size)| size > 1 && !is_empty);
        used.try_fold(0, |last, (stride, size)| {
            (stride > last).then(|| last + (size - 1) * stride)
        })?;
        self.layout.lines().map(|_| MatricesMut(self))
    }

    #[inline]
    fn get(&self, index: usize) -> MatRef<'a, T> {
        MatRef::at(self.start, self.offset + index * self.stride, self.layout)
    }

    /// The elements from one matrix to the next, or 0 if there is no second.
    #[inline]
    pub(crate) fn step(&self) -> usize {
        if self.len() > 1 { self.stride } else { 0 }
    }

    /// From the first matrix to the end of the last, if there are any. As [`MatRef::span`], it must never be handed out.
    #[inline]
    pub(crate) fn span(&self) -> Option<Slice<'a, T>> {
        let last = self.indices.clone().next_back()?;
        Some(self.get(self.indices.start).span_through(self.get(last)))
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
        Self::new(matrix.start, matrix.layout, 0, 1)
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
                each,
                self.len().checked_div(each).unwrap_or(1),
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
