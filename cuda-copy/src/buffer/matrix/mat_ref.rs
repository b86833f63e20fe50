//! A matrix borrowed for reading.

use std::ops::RangeBounds;

use bytemuck::Pod;

use super::{Layout, Matrices, Spacing};
use crate::buffer::{Start, resolve};
use crate::element::input_of;
use crate::support::invalid;
use crate::{Buffer, GemmElement, Result, Slice};

/// A matrix borrowed for reading: a pointer, a shape and strides. No method blocks.
///
/// Row-major, column-major, transposed, padded and repeating matrices differ only in their strides,
/// from which a GEMM works out how to read them.
#[derive(Clone, Copy, Debug)]
pub struct MatRef<'a, T> {
    /// The whole layout lies within what was borrowed.
    pub(super) start: Start<'a, T>,
    pub(crate) layout: Layout,
    /// 1 for a conjugate, which a real matrix never is, and 0 otherwise. With a `bool`, walking a list takes 40% longer.
    pub(crate) conjugated: usize,
}

impl<'a, T: Pod> MatRef<'a, T> {
    /// A matrix whose element (i, j) is at `i * row_stride + j * col_stride` of `slice`.
    ///
    /// Any strides will do: 0 repeats a row or a column, and neither need be 1. Only a
    /// [fused product](crate::Queue::gemm_fused) needs one of 1, and lines that do not overlap.
    ///
    /// Fails if the slice is too short. It may be longer.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let buffer = Buffer::<f32>::new(&stream, Space::Device, 6)?;
    /// let column_major = MatRef::with_strides(&buffer, 2, 3, 1, 2)?;
    /// assert_eq!(column_major.strides(), buffer.matrix(3, 2)?.transpose().strides());
    /// let one_row_repeated = MatRef::with_strides(&buffer, 100, 6, 0, 1)?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn with_strides(
        slice: impl Into<Slice<'a, T>>,
        rows: usize,
        cols: usize,
        row_stride: usize,
        col_stride: usize,
    ) -> Result<Self> {
        let slice = slice.into();
        let layout = Layout::strided(rows, cols, row_stride, col_stride).within(slice.len())?;
        Ok(Self::at(slice.start(), layout))
    }

    /// The caller has checked that the matrix lies within what `start` borrows.
    #[inline]
    fn at(start: Start<'a, T>, layout: Layout) -> Self {
        Self {
            start,
            layout,
            conjugated: 0,
        }
    }

    /// Parts of this matrix, which start where it does. The caller has checked that they lie within it.
    #[inline]
    pub(super) fn parts(self, part: Layout, spacing: Spacing) -> Matrices<'a, T> {
        let mut parts = Matrices::new(self.start, part, spacing);
        parts.conjugated = self.conjugated;
        parts
    }

    /// From the first element to the last. What lies between the lines may be borrowed mutably by
    /// another matrix, so this must never be handed out.
    #[inline]
    pub(crate) fn span(self) -> Slice<'a, T> {
        self.start.take(self.layout.span())
    }

    /// Numbers that are equal for matrices with one allocation and layout, and this one's offset there.
    /// A batch of products checks only the first of such matrices.
    #[inline(always)]
    pub(crate) fn identify(&self) -> ([usize; 5], u64) {
        let (region, layout) = (self.start.take(0).region(), self.layout);
        let (allocation, (down, across)) = (std::ptr::from_ref(region.allocation), layout.strides);
        (
            [allocation.addr(), layout.rows, layout.cols, down, across],
            region.offset,
        )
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
        self.layout.strides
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
        Ok(Self {
            start: self.start.skip(offset),
            layout,
            ..self
        })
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
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let queries = Buffer::<f16>::new(&stream, Space::Device, 10 * 4 * 64)?;
    /// let mut heads = queries.matrix(10, 4 * 64)?.col_chunks(64)?;
    /// assert_eq!(heads.len(), 4);
    /// assert!(heads.all(|head| (head.rows(), head.cols()) == (10, 64)));
    /// # Ok::<(), Error>(())
    /// ```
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
        Ok(self.parts(band, Spacing::flat(count, stride)))
    }
}

impl<T: GemmElement> MatRef<'_, T> {
    /// The complex conjugate, as a view of the same memory. That of a real matrix is the matrix. Only products
    /// take a conjugate: as a kernel's argument it is an error.
    #[must_use]
    #[doc(alias = "conj")]
    pub fn conjugate(self) -> Self {
        Self {
            conjugated: self.conjugated ^ usize::from(input_of::<T>().is_complex()),
            ..self
        }
    }

    /// The conjugate transpose.
    #[must_use]
    #[doc(alias = "CUBLAS_OP_C", alias = "hermitian")]
    pub fn adjoint(self) -> Self {
        self.conjugate().transpose()
    }
}

impl<'a, T: Pod> Slice<'a, T> {
    /// The slice as one row-major matrix. Fails unless it has exactly `rows × cols` elements.
    #[inline]
    pub fn matrix(self, rows: usize, cols: usize) -> Result<MatRef<'a, T>> {
        if rows.checked_mul(cols) != Some(self.len()) {
            return Err(invalid!(
                "a {rows}×{cols} matrix needs {} elements, but the slice has {}",
                rows as u128 * cols as u128,
                self.len()
            ));
        }
        Ok(MatRef::at(self.start(), Layout::dense(rows, cols)))
    }
}

impl<T: Pod> Buffer<T> {
    /// The buffer as one row-major matrix. Fails as [`Slice::matrix`] does.
    pub fn matrix(&self, rows: usize, cols: usize) -> Result<MatRef<'_, T>> {
        self.as_slice().matrix(rows, cols)
    }
}
