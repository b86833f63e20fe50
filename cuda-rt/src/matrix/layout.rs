//! The arithmetic of a matrix's shape and strides.

use std::ops::Range;

use crate::Result;
use crate::error::invalid;

/// A matrix as cuBLAS can take it: lines of neighbouring elements that do not overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// Whether the lines are rows.
    pub(crate) row_major: bool,
    /// From the start of one line to the next. At least a line's length, and at least 1.
    pub(crate) leading: usize,
}

impl Layout {
    pub(super) fn dense(rows: usize, cols: usize) -> Self {
        Self {
            rows,
            cols,
            row_major: true,
            leading: cols.max(1),
        }
    }

    /// Proves that the strides are usable, and that the matrix fits in `len` elements.
    pub(super) fn strided(
        rows: usize,
        cols: usize,
        row_stride: usize,
        col_stride: usize,
        len: usize,
    ) -> Result<Self> {
        // A stride along an axis of one element is never used, so it is not judged.
        let as_lines = |lines: usize, length: usize, between: usize, within: usize| {
            let leading = if lines > 1 { between } else { length };
            ((length == 1 || within == 1) && leading >= length).then_some(leading)
        };
        let layout = if rows == 0 || cols == 0 {
            Self::dense(rows, cols)
        } else if let Some(leading) = as_lines(rows, cols, row_stride, col_stride) {
            Self {
                rows,
                cols,
                row_major: true,
                leading,
            }
        } else if let Some(leading) = as_lines(cols, rows, col_stride, row_stride) {
            Self {
                rows,
                cols,
                row_major: false,
                leading,
            }
        } else {
            return Err(invalid!(
                "a {rows}×{cols} matrix cannot have strides ({row_stride}, {col_stride}): use (at least {cols}, 1) or (1, at least {rows})"
            ));
        };
        match layout.wide_span() {
            span if span <= len as u128 => Ok(layout),
            span => Err(invalid!(
                "a {rows}×{cols} matrix with strides ({row_stride}, {col_stride}) spans {span} elements, but the slice has {len}"
            )),
        }
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.rows == 0 || self.cols == 0
    }

    #[inline]
    pub(super) fn strides(self) -> (usize, usize) {
        if self.row_major {
            (self.leading, 1)
        } else {
            (1, self.leading)
        }
    }

    /// The number of lines, and the length of one.
    #[inline]
    pub(crate) fn lines(self) -> (usize, usize) {
        if self.row_major {
            (self.rows, self.cols)
        } else {
            (self.cols, self.rows)
        }
    }

    fn wide_span(self) -> u128 {
        let (lines, length) = self.lines();
        if self.is_empty() {
            0
        } else {
            (lines as u128 - 1) * self.leading as u128 + length as u128
        }
    }

    /// The elements from the first to the last, of a layout that is known to fit a slice.
    #[inline]
    pub(super) fn span(self) -> usize {
        let (lines, length) = self.lines();
        if self.is_empty() {
            0
        } else {
            (lines - 1) * self.leading + length
        }
    }

    pub(super) fn transpose(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            row_major: !self.row_major,
            ..self
        }
    }

    /// The offset and layout of a part, whose ranges are within bounds.
    pub(super) fn part(self, rows: Range<usize>, cols: Range<usize>) -> (usize, Self) {
        let (part, (row_stride, col_stride)) = (
            Self {
                rows: rows.len(),
                cols: cols.len(),
                ..self
            },
            self.strides(),
        );
        (
            if part.is_empty() {
                0
            } else {
                rows.start * row_stride + cols.start * col_stride
            },
            part,
        )
    }
}
