//! A matrix borrowed for reading.

use std::ops::RangeBounds;

use bytemuck::Pod;

use super::{Layout, Matrices};
use crate::error::invalid;
use crate::memory::resolve;
use crate::{Buffer, MatMut, Operation, Result, Slice};

/// A matrix borrowed for reading: a pointer, a shape and strides. No method blocks.
///
/// Row-major, column-major, transposed and padded matrices differ only in their strides, from which
/// a GEMM works out cuBLAS's flags.
#[derive(Clone, Copy, Debug)]
pub struct MatRef<'a, T> {
    /// From the first element to the last. What lies between the lines may be borrowed mutably by
    /// another matrix, so this must never be handed out.
    pub(crate) span: Slice<'a, T>,
    pub(crate) layout: Layout,
}

impl<'a, T: Pod> MatRef<'a, T> {
    /// A matrix whose element (i, j) is at `i * row_stride + j * col_stride` of `slice`.
    ///
    /// Fails unless one stride is 1 and the other keeps the rows, or columns, apart, or if the slice
    /// is too short. It may be longer.
    pub fn with_strides(
        slice: impl Into<Slice<'a, T>>,
        rows: usize,
        cols: usize,
        row_stride: usize,
        col_stride: usize,
    ) -> Result<Self> {
        let slice = slice.into();
        Ok(Self::at(
            slice,
            0,
            Layout::strided(rows, cols, row_stride, col_stride, slice.len())?,
        ))
    }

    /// The caller has checked that the matrix lies within `slice`.
    #[inline]
    pub(super) fn at(slice: Slice<'a, T>, offset: usize, layout: Layout) -> Self {
        Self {
            span: slice.part(offset, layout.span()),
            layout,
        }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.layout.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.layout.cols
    }

    /// The elements from one row to the next, and from one column to the next.
    pub fn strides(&self) -> (usize, usize) {
        self.layout.strides()
    }

    /// The transpose, as a view of the same memory.
    #[must_use]
    pub fn transpose(self) -> Self {
        Self {
            layout: self.layout.transpose(),
            ..self
        }
    }

    /// A block of this matrix. Fails if a range is out of bounds.
    pub fn submatrix(
        self,
        rows: impl RangeBounds<usize>,
        cols: impl RangeBounds<usize>,
    ) -> Result<Self> {
        let (offset, layout) = self
            .layout
            .part(resolve(rows, self.rows())?, resolve(cols, self.cols())?);
        Ok(Self::at(self.span, offset, layout))
    }

    /// The first `at` rows and the rest. Fails if there are fewer.
    pub fn split_rows(self, at: usize) -> Result<(Self, Self)> {
        Ok((self.submatrix(..at, ..)?, self.submatrix(at.., ..)?))
    }

    /// The first `at` columns and the rest. Fails if there are fewer.
    pub fn split_cols(self, at: usize) -> Result<(Self, Self)> {
        Ok((self.submatrix(.., ..at)?, self.submatrix(.., at..)?))
    }

    /// Bands of `rows` rows each. Fails unless they make up the matrix exactly.
    pub fn row_chunks(self, rows: usize) -> Result<Matrices<'a, T>> {
        self.bands(rows, "rows")
    }

    /// Bands of `cols` columns each, such as the heads of a `[seq, heads × dim]` matrix. Fails unless
    /// they make up the matrix exactly.
    pub fn col_chunks(self, cols: usize) -> Result<Matrices<'a, T>> {
        Ok(self.transpose().bands(cols, "columns")?.transpose())
    }

    fn bands(self, height: usize, unit: &str) -> Result<Matrices<'a, T>> {
        if height == 0 || !self.rows().is_multiple_of(height) {
            return Err(invalid!(
                "{} {unit} do not divide into chunks of {height}: split the remainder off first",
                self.rows()
            ));
        }
        let (band, count) = (
            Layout {
                rows: height,
                ..self.layout
            },
            self.rows() / height,
        );
        let stride = if count > 1 && !band.is_empty() {
            height * self.strides().0
        } else {
            0
        };
        Ok(Matrices::new(self.span, band, stride, count))
    }
}

impl<'a, T: Pod> Slice<'a, T> {
    /// The slice as one row-major matrix. Fails unless it has exactly `rows × cols` elements.
    pub fn matrix(self, rows: usize, cols: usize) -> Result<MatRef<'a, T>> {
        if rows.checked_mul(cols) != Some(self.len()) {
            return Err(invalid!(
                "a {rows}×{cols} matrix needs {} elements, but the slice has {}",
                rows as u128 * cols as u128,
                self.len()
            ));
        }
        Ok(MatRef::at(self, 0, Layout::dense(rows, cols)))
    }
}

impl<T: Pod> Buffer<T> {
    /// The buffer as one row-major matrix. Fails as [`Slice::matrix`] does.
    pub fn matrix(&self, rows: usize, cols: usize) -> Result<MatRef<'_, T>> {
        self.as_slice().matrix(rows, cols)
    }
}

impl<'a> Operation<'a> {
    /// As [`read`](Self::read), for a matrix. Returns the address of its first element.
    #[inline]
    pub fn read_matrix<T: Pod>(&mut self, matrix: MatRef<'a, T>) -> Result<u64> {
        self.read(matrix.span)
    }

    /// As [`write`](Self::write), for a matrix. Returns the address of its first element.
    #[inline]
    pub fn write_matrix<T: Pod>(&mut self, matrix: MatMut<'a, T>) -> Result<u64> {
        self.address(matrix.0.span.region(), crate::ledger::Mode::Write)
    }
}
