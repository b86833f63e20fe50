//! How a caller describes a box of two or three dimensions, and checking that.

use super::{Axis, Window};
use crate::Result;
use crate::support::invalid;

/// The size of a box of elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    width: usize,
    rows: usize,
    layers: usize,
}

impl Extent {
    /// `rows` rows of `width` elements, in one layer.
    pub fn new(width: usize, rows: usize) -> Self {
        Self {
            width,
            rows,
            layers: 1,
        }
    }

    /// The same rectangle, `layers` deep.
    #[must_use]
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    fn is_empty(self) -> bool {
        self.width == 0 || self.rows == 0 || self.layers == 0
    }
}

/// How the rows and layers of a box lie in a slice, in elements. The box starts where the slice does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pitch {
    row: usize,
    layer: Option<usize>,
}

impl Pitch {
    /// Rows start `row` elements apart, and each layer follows the last row of the one before.
    pub fn new(row: usize) -> Self {
        Self { row, layer: None }
    }

    /// Layers start `layer` elements apart instead.
    #[must_use]
    pub fn layer(self, layer: usize) -> Self {
        Self {
            layer: Some(layer),
            ..self
        }
    }

    /// Proves that a box, which is not empty, fits in `len` elements without overlapping itself.
    /// Returns the row and layer pitches, each of which is then at most `len`.
    fn check(
        self,
        side: &str,
        Extent {
            width,
            rows,
            layers,
        }: Extent,
        len: usize,
    ) -> Result<[usize; 2]> {
        let [width, rows, layers, row] =
            [width, rows, layers, self.row].map(|number| number as u128);
        let (layer, plane) = (
            self.layer.map_or(rows * row, |layer| layer as u128),
            (rows - 1) * row + width,
        );
        if row < width {
            return Err(invalid!(
                "the {side}'s row pitch of {row} is below the width of {width}"
            ));
        }
        if layers > 1 && layer < plane {
            return Err(invalid!(
                "the {side}'s layer pitch of {layer} is below the {plane} elements that a layer spans"
            ));
        }
        let span = (layers - 1).saturating_mul(layer).saturating_add(plane);
        if span > len as u128 {
            return Err(invalid!(
                "a {width}×{rows}×{layers} box at these pitches spans {span} elements, but the {side} has {len}"
            ));
        }
        let pitches = [
            if rows > 1 { row } else { width },
            if layers > 1 { layer } else { plane },
        ];
        Ok(pitches.map(|pitch| usize::try_from(pitch).unwrap_or(len)))
    }
}

impl Window {
    /// The box of elements of `T` in a destination and a source, each given by its pitch and its length. `None` if it
    /// has no bytes. Fails unless it lies within both, without overlapping itself.
    pub(super) fn pitched<T>(
        (dst, dst_len): (Pitch, usize),
        (src, src_len): (Pitch, usize),
        extent: Extent,
    ) -> Result<Option<Self>> {
        if extent.is_empty() {
            return Ok(None);
        }
        let size = size_of::<T>();
        let pitches = [
            dst.check("destination", extent, dst_len)?,
            src.check("source", extent, src_len)?,
        ];
        let axis = |len, at: usize| Axis {
            len,
            strides: pitches.map(|it| (it[at] * size).cast_signed()),
        };
        let axes = [axis(extent.rows, 0), axis(extent.layers, 1)];
        Ok((size > 0).then(|| Self::new(extent.width * size, [0; 2], axes)))
    }
}
