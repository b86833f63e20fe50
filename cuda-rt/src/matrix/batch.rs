//! Evenly spaced matrices of one shape.

use std::iter::FusedIterator;
use std::ops::{Range, RangeBounds};

use bytemuck::Pod;

use super::{Layout, MatMut, MatRef};
use crate::error::invalid;
use crate::memory::resolve;
use crate::{Buffer, Result, Slice, SliceMut};

/// Evenly spaced matrices of one shape, borrowed for reading: an iterator, and also an operand of
/// [`Blas::gemm_strided_batched`](crate::Blas::gemm_strided_batched). No method blocks.
#[derive(Clone, Debug)]
pub struct Matrices<'a, T> {
    /// Matrix `i` lies within this, at `offset + i * stride`, and shares no element with another.
    span: Slice<'a, T>,
    layout: Layout,
    offset: usize,
    pub(crate) stride: usize,
    indices: Range<usize>,
}

/// As [`Matrices`], borrowed for writing.
#[derive(Debug)]
pub struct MatricesMut<'a, T>(pub(crate) Matrices<'a, T>);

impl<'a, T: Pod> Matrices<'a, T> {
    pub(super) fn new(span: Slice<'a, T>, layout: Layout, stride: usize, count: usize) -> Self {
        Self {
            span,
            layout,
            offset: 0,
            stride,
            indices: 0..count,
        }
    }

    #[inline]
    fn get(&self, index: usize) -> MatRef<'a, T> {
        MatRef::at(self.span, self.offset + index * self.stride, self.layout)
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
        Self::new(matrix.span, matrix.layout, 0, 1)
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
                self,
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
