//! Where the bytes of a pitched box lie in a slice.

use std::ops::Range;

use crate::transfer::copy::measure_box;
use crate::{Extent, Pitch, Result};

/// A box that is not empty, in bytes. Its own bytes are counted as if it were dense, and an *offset* is
/// a place in the slice.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    width: usize,
    rows: usize,
    layers: usize,
    row_pitch: usize,
    layer_pitch: usize,
}

/// Part of a window that is a box itself.
pub(super) struct Part {
    /// Its bytes among those asked for.
    pub(super) bytes: Range<usize>,
    pub(super) offset: usize,
    pub(super) extent: Extent,
    pub(super) pitch: Pitch,
    /// Its pitch where it is dense.
    pub(super) dense: Pitch,
}

impl Window {
    /// `None` if the box has no bytes. Fails unless it lies within `len` elements, without overlap.
    pub(super) fn new<T>(
        side: &str,
        pitch: Pitch,
        extent: Extent,
        len: usize,
    ) -> Result<Option<Self>> {
        let (size, measures) = (size_of::<T>(), measure_box(side, pitch, extent, len)?);
        Ok(measures
            .filter(|_| size > 0)
            .map(|[width, rows, layers, row, layer]| {
                let (mut width, mut row_pitch, layer_pitch) =
                    (width * size, row * size, layer * size);
                let (mut rows, mut layers) = (rows, layers);
                // Neighbours are joined, so that runs are as long as they can be.
                if row_pitch == width {
                    (width, rows, layers, row_pitch) = (width * rows, layers, 1, layer_pitch);
                } else if rows.checked_mul(row_pitch) == Some(layer_pitch) {
                    (rows, layers) = (rows * layers, 1);
                }
                if row_pitch == width {
                    (width, rows) = (width * rows, 1);
                    row_pitch = width;
                }
                let plane = (rows - 1) * row_pitch + width;
                let layer_pitch = if layers == 1 { plane } else { layer_pitch };
                Self {
                    width,
                    rows,
                    layers,
                    row_pitch,
                    layer_pitch,
                }
            }))
    }

    pub(super) fn len(self) -> usize {
        self.width * self.rows * self.layers
    }

    /// The layer, row and column of a byte.
    fn place(self, byte: usize) -> [usize; 3] {
        let row = byte / self.width;
        [row / self.rows, row % self.rows, byte % self.width]
    }

    fn offset(self, [layer, row, column]: [usize; 3]) -> usize {
        layer * self.layer_pitch + row * self.row_pitch + column
    }

    /// From the offset of the first of `bytes`, which is not empty, to just after that of the last.
    pub(super) fn span(self, bytes: &Range<usize>) -> Range<usize> {
        self.offset(self.place(bytes.start))..self.offset(self.place(bytes.end - 1)) + 1
    }

    /// How many of the window's bytes lie before `offset`, which is within its span.
    pub(super) fn bytes_before(self, offset: usize) -> usize {
        let (layer, rest) = (offset / self.layer_pitch, offset % self.layer_pitch);
        let row = (rest / self.row_pitch).min(self.rows - 1);
        (layer * self.rows + row) * self.width + (rest - row * self.row_pitch).min(self.width)
    }

    /// Calls `each` for the runs of neighbours that make up `bytes`, with a run's place among those, and
    /// its offsets.
    #[inline]
    pub(super) fn for_each_run(
        self,
        bytes: Range<usize>,
        mut each: impl FnMut(Range<usize>, Range<usize>),
    ) {
        let ([mut layer, mut row, mut column], mut done) = (self.place(bytes.start), 0);
        while done < bytes.len() {
            let len = (self.width - column).min(bytes.len() - done);
            let offset = self.offset([layer, row, column]);
            each(done..done + len, offset..offset + len);
            (done, column, row) = (done + len, 0, row + 1);
            if row == self.rows {
                (layer, row) = (layer + 1, 0);
            }
        }
    }

    /// The boxes that make up `bytes`: at most five.
    pub(super) fn parts(self, bytes: Range<usize>) -> impl Iterator<Item = Part> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let rest = Some(bytes.len() - done).filter(|&rest| rest > 0)?;
            let place @ [_, row, column] = self.place(bytes.start + done);
            let [width, rows, layers] = match rest / self.width {
                rows if column > 0 || rows == 0 => [rest.min(self.width - column), 1, 1],
                rows if row > 0 || rows < self.rows => [self.width, rows.min(self.rows - row), 1],
                rows => [self.width, self.rows, rows / self.rows],
            };
            let start = std::mem::replace(&mut done, bytes.len() - rest + width * rows * layers);
            Some(Part {
                bytes: start..done,
                offset: self.offset(place),
                extent: Extent::new(width, rows).layers(layers),
                pitch: Pitch::new(self.row_pitch).layer(self.layer_pitch),
                dense: Pitch::new(width),
            })
        })
    }
}
