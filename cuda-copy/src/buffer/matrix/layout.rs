//! The arithmetic of a matrix's shape and strides.

use std::ops::Range;

use crate::Result;
use crate::support::invalid;

/// Element (i, j) is at `i * strides.0 + j * strides.1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) strides: (usize, usize),
}

/// A matrix as cuBLAS can take it: lines of neighbouring elements that do not overlap.
#[derive(Clone, Copy)]
pub(crate) struct Lines {
    /// Whether the lines are rows.
    pub(crate) row_major: bool,
    /// From the start of one line to the next. At least a line's length, and at least 1.
    pub(crate) leading: usize,
}

impl Lines {
    #[inline]
    pub(crate) fn strides(self) -> (usize, usize) {
        if self.row_major {
            (self.leading, 1)
        } else {
            (1, self.leading)
        }
    }
}

impl Layout {
    #[inline]
    pub(super) fn dense(rows: usize, cols: usize) -> Self {
        Self {
            rows,
            cols,
            strides: (cols.max(1), 1),
        }
    }

    /// The same elements, with a stride that is never used replaced by a harmless one.
    pub(super) fn strided(rows: usize, cols: usize, row_stride: usize, col_stride: usize) -> Self {
        if rows == 0 || cols == 0 {
            return Self::dense(rows, cols);
        }
        let used = |len, stride| if len > 1 { stride } else { 0 };
        let given = Self {
            rows,
            cols,
            strides: (used(rows, row_stride), used(cols, col_stride)),
        };
        Self {
            strides: given
                .lines_by_used_strides()
                .map_or(given.strides, Lines::strides),
            ..given
        }
    }

    /// Proves that the matrix fits in `len` elements.
    pub(super) fn within(self, len: usize) -> Result<Self> {
        let Self {
            rows,
            cols,
            strides,
        } = self;
        let reach = |len: usize, stride: usize| len.saturating_sub(1) as u128 * stride as u128;
        let last = reach(rows, strides.0).saturating_add(reach(cols, strides.1));
        if self.is_empty() || last < len as u128 {
            return Ok(self);
        }
        Err(invalid!(
            "a {rows}×{cols} matrix with strides {strides:?} spans {} elements, but the slice has {len}",
            last.saturating_add(1)
        ))
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.rows == 0 || self.cols == 0
    }

    /// The matrix as lines, if it is made of them. A vector can be seen both ways, and keeps the one
    /// that its strides state.
    #[inline(always)]
    pub(crate) fn lines(self) -> Option<Lines> {
        let (row_major, between, lines, length) = match self.strides {
            (between, 1) if between >= self.cols => (true, between, self.rows, self.cols),
            (1, between) if between >= self.rows => (false, between, self.cols, self.rows),
            _ => return self.lines_by_used_strides(),
        };
        // With at most one line, or only empty ones, the stride is unused and need only be legal.
        let is_used = lines > 1 && length > 0;
        let leading = if is_used { between } else { length.max(1) };
        Some(Lines { row_major, leading })
    }

    /// The strides, such that one which is never used does not tell equal layouts apart.
    #[inline(always)]
    pub(crate) fn plain_strides(self) -> (usize, usize) {
        if self.rows > 1 && self.cols > 1 {
            return self.strides;
        }
        self.lines().map_or(self.strides, Lines::strides)
    }

    fn lines_by_used_strides(self) -> Option<Lines> {
        self.as_lines(true).or_else(|| self.as_lines(false))
    }

    /// The matrix as rows, or as columns, if it can be seen so.
    pub(crate) fn as_lines(self, row_major: bool) -> Option<Lines> {
        let Self {
            rows: lines,
            cols: length,
            strides: (between, within),
        } = if row_major { self } else { self.transpose() };
        let is_used = lines > 1 && length > 0;
        let leading = if is_used { between } else { length.max(1) };
        let fits = (length == 1 || within == 1) && leading >= length;
        (fits || self.is_empty()).then_some(Lines { row_major, leading })
    }

    /// The elements from the first to the last, of a layout that is known to fit a slice.
    #[inline]
    pub(crate) fn span(self) -> usize {
        if self.is_empty() {
            0
        } else {
            (self.rows - 1) * self.strides.0 + (self.cols - 1) * self.strides.1 + 1
        }
    }

    pub(super) fn transpose(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            strides: (self.strides.1, self.strides.0),
        }
    }

    /// The offset and layout of a part, whose ranges are within bounds.
    pub(super) fn part(self, rows: Range<usize>, cols: Range<usize>) -> (usize, Self) {
        let part = Self {
            rows: rows.len(),
            cols: cols.len(),
            ..self
        };
        let offset = if part.is_empty() {
            0
        } else {
            rows.start * self.strides.0 + cols.start * self.strides.1
        };
        (offset, part)
    }
}
