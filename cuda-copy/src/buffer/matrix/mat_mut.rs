//! A matrix borrowed for writing.

use std::ops::RangeBounds;

use bytemuck::Pod;

use super::strides::check_disjoint;
use super::{MatRef, MatricesMut};
use crate::{Buffer, Result, SliceMut};

/// A matrix borrowed for writing. It splits into parts that share no element, though their rows may
/// interleave. No method blocks, and each fails as its namesake on [`MatRef`] does.
///
/// Methods that narrow a matrix consume it; call [`reborrow`](Self::reborrow) first to keep it.
#[derive(Debug)]
pub struct MatMut<'a, T>(pub(crate) MatRef<'a, T>);

impl<'a, T: Pod> MatMut<'a, T> {
    /// A matrix whose element (i, j) is at `i * row_stride + j * col_stride` of `slice`.
    ///
    /// Fails if its elements [could overlap](MatricesMut::with_strides), or if the slice is too short. It may be longer.
    pub fn with_strides(
        slice: impl Into<SliceMut<'a, T>>,
        rows: usize,
        cols: usize,
        row_stride: usize,
        col_stride: usize,
    ) -> Result<Self> {
        let matrix = MatRef::with_strides(
            slice.into().into_slice(),
            rows,
            cols,
            row_stride,
            col_stride,
        )?;
        check_disjoint(&[rows, cols], &[row_stride, col_stride]).map(|()| Self(matrix))
    }

    /// Borrows the matrix for reading.
    pub fn as_matrix(&self) -> MatRef<'_, T> {
        self.0
    }

    /// Borrows the matrix for writing, for a shorter time.
    pub fn reborrow(&mut self) -> MatMut<'_, T> {
        MatMut(self.0)
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.0.rows()
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.0.cols()
    }

    /// The elements from one row to the next, and from one column to the next.
    pub fn strides(&self) -> (usize, usize) {
        self.0.strides()
    }

    /// The transpose, as a view of the same memory.
    #[must_use]
    pub fn transpose(self) -> Self {
        Self(self.0.transpose())
    }

    /// A block of this matrix.
    pub fn submatrix(
        self,
        rows: impl RangeBounds<usize>,
        cols: impl RangeBounds<usize>,
    ) -> Result<Self> {
        self.0.submatrix(rows, cols).map(Self)
    }

    /// The first `at` rows and the rest.
    pub fn split_rows(self, at: usize) -> Result<(Self, Self)> {
        self.0
            .split_rows(at)
            .map(|(top, bottom)| (Self(top), Self(bottom)))
    }

    /// The first `at` columns and the rest.
    pub fn split_cols(self, at: usize) -> Result<(Self, Self)> {
        self.0
            .split_cols(at)
            .map(|(left, right)| (Self(left), Self(right)))
    }

    /// Bands of `rows` rows each.
    pub fn row_chunks(self, rows: usize) -> Result<MatricesMut<'a, T>> {
        self.0.row_chunks(rows).map(MatricesMut)
    }

    /// Bands of `cols` columns each.
    pub fn col_chunks(self, cols: usize) -> Result<MatricesMut<'a, T>> {
        self.0.col_chunks(cols).map(MatricesMut)
    }
}

impl<'a, T: Pod> SliceMut<'a, T> {
    /// The slice as one row-major matrix. Fails unless it has exactly `rows × cols` elements.
    #[inline]
    pub fn matrix_mut(self, rows: usize, cols: usize) -> Result<MatMut<'a, T>> {
        self.into_slice().matrix(rows, cols).map(MatMut)
    }
}

impl<T: Pod> Buffer<T> {
    /// The buffer as one row-major matrix. Fails as [`SliceMut::matrix_mut`] does.
    pub fn matrix_mut(&mut self, rows: usize, cols: usize) -> Result<MatMut<'_, T>> {
        self.as_slice_mut().matrix_mut(rows, cols)
    }
}
