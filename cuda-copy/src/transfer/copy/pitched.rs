//! Two- and three-dimensional copies.

use bytemuck::Pod;
use cuda_rt::{Memcpy, Pitched};

use super::Route;
use crate::support::invalid;
use crate::sys::driver::CUresult;
use crate::{Fence, Result, Slice, SliceMut, Stream, Submission};

/// Within pinned memory, the driver takes rows as a list, which costs the host about a microsecond each.
/// A host function stalls the stream for some tens of them, and copies more slowly than the link does.
/// So it is for more than this many rows, of less than this many bytes.
const FEW_ROWS: usize = 64;
const WIDE_ROW: usize = 64 << 10;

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

/// The width, rows and layers of a box, and its row and layer pitches, in elements; or `None` if it is
/// empty. Fails as [`Stream::copy_pitched`] does for the `side` that has `len` elements.
pub(crate) fn measure_box(
    side: &str,
    pitch: Pitch,
    extent: Extent,
    len: usize,
) -> Result<Option<[usize; 5]>> {
    if extent.is_empty() {
        return Ok(None);
    }
    let [row, layer] = pitch.check(side, extent, len)?;
    Ok(Some([extent.width, extent.rows, extent.layers, row, layer]))
}

/// A rectangle to copy, in bytes.
#[derive(Clone, Copy)]
struct Plane {
    first_row: Memcpy,
    rows: usize,
    dst_pitch: usize,
    src_pitch: usize,
}

impl Plane {
    fn is_dense(self) -> bool {
        let len = self.first_row.len;
        self.rows == 1 || self.dst_pitch == len && self.src_pitch == len
    }

    fn row(self, index: usize) -> Memcpy {
        let Memcpy { dst, src, len } = self.first_row;
        Memcpy {
            dst: dst + (index * self.dst_pitch) as u64,
            src: src + (index * self.src_pitch) as u64,
            len,
        }
    }
}

impl Stream {
    /// [`Queue::copy_pitched`](crate::Queue::copy_pitched), on this stream.
    pub(crate) fn copy_pitched<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        dst_pitch: Pitch,
        src: impl Into<Slice<'a, T>>,
        src_pitch: Pitch,
        extent: Extent,
    ) -> Result<Fence> {
        let (dst, src, size) = (dst.into(), src.into(), size_of::<T>());
        if extent.is_empty() {
            return Ok(Fence::default());
        }
        let [dst_row, dst_layer] = dst_pitch
            .check("destination", extent, dst.len())?
            .map(|pitch| pitch * size);
        let [src_row, src_layer] = src_pitch
            .check("source", extent, src.len())?
            .map(|pitch| pitch * size);
        let mut operation = self.operation();
        let (route, start) = operation.transfer(dst.into_bytes(), src.into_bytes())?;
        if size == 0 {
            return Ok(Fence::default());
        }

        // One driver call for each plane, so the planes run along the longer of the two axes.
        let first_row = Memcpy {
            len: extent.width * size,
            ..start
        };
        let mut plane = Plane {
            first_row,
            rows: extent.rows,
            dst_pitch: dst_row,
            src_pitch: src_row,
        };
        let mut stack = Plane {
            first_row,
            rows: extent.layers,
            dst_pitch: dst_layer,
            src_pitch: src_layer,
        };
        if (dst_layer, src_layer)
            == (
                plane.rows.saturating_mul(dst_row),
                plane.rows.saturating_mul(src_row),
            )
        {
            (plane.rows, stack.rows) = (plane.rows * stack.rows, 1);
        } else if stack.rows > plane.rows {
            std::mem::swap(&mut plane, &mut stack);
        }
        if plane.is_dense() {
            plane.first_row.len *= std::mem::replace(&mut plane.rows, 1);
            stack.first_row = plane.first_row;
        }
        let mut planes = (0..stack.rows).map(move |index| Plane {
            first_row: stack.row(index),
            ..plane
        });
        let is_fine_grained = plane.rows * stack.rows > FEW_ROWS && plane.first_row.len < WIDE_ROW;
        // SAFETY: `check` proved that the box lies in both slices, and never overlaps itself.
        operation.submit_ours(|submission| unsafe {
            if route.is_on_host() && is_fine_grained {
                let rows = |plane: Plane| (0..plane.rows).map(move |index| plane.row(index));
                return submission.copy_by_host_function(planes.flat_map(rows));
            }
            planes.try_for_each(|plane| submission.copy_plane(route, plane))
        })
    }
}

impl Submission<'_> {
    /// Enqueues a copy of `rows` rows, between the stream's device and any memory that it can address.
    /// The pitches are the destination's and the source's.
    ///
    /// # Safety
    ///
    /// The operation must name both ends, the destination as written, and no row may overlap one that
    /// is written.
    pub(crate) unsafe fn copy_rows(
        &self,
        first_row: Memcpy,
        rows: usize,
        [dst_pitch, src_pitch]: [usize; 2],
    ) -> Result<()> {
        let plane = Plane {
            first_row,
            rows,
            dst_pitch,
            src_pitch,
        };
        // Rows too far apart go one by one, and not as `copy_plane`'s list, since an end may be host memory.
        // SAFETY: the caller's terms. On this route a plane, and a lone row, go by calls that look up
        // the kind of memory themselves.
        unsafe {
            if dst_pitch.max(src_pitch) <= self.stream.device().abilities().max_pitch {
                return self.copy_plane(Route::LOCAL, plane);
            }
            (0..rows).try_for_each(|index| self.copy(Route::LOCAL, &[plane.row(index)]))
        }
    }

    /// # Safety
    ///
    /// As for [`copy`](Self::copy), for each row.
    unsafe fn copy_plane(&self, route: Route, plane: Plane) -> Result<()> {
        let Plane {
            first_row: Memcpy { dst, src, len },
            rows,
            dst_pitch,
            src_pitch,
        } = plane;
        if rows == 1 {
            // SAFETY: the caller's terms.
            return unsafe { self.copy(route, &[plane.first_row]) };
        }
        let row_by_row = || {
            let rows: Vec<_> = (0..rows).map(|index| plane.row(index)).collect();
            // SAFETY: the caller's terms.
            unsafe { self.copy(route, &rows) }
        };
        if route.is_on_host()
            || dst_pitch.max(src_pitch) > self.stream.device().abilities().max_pitch
        {
            return row_by_row();
        }
        let end = |address, pitch| Pitched {
            address,
            pitch,
            layer_rows: rows,
        };
        let (dst, src) = (end(dst, dst_pitch), end(src, src_pitch));
        // SAFETY: the caller's terms; the contexts live as long as the slices.
        let outcome = self.enqueue(|stream| unsafe {
            match self.peers(route) {
                Some(contexts) => stream.memcpy_3d_peer_async(dst, src, [len, rows, 1], contexts),
                None => stream.memcpy_2d_async(dst, src, [len, rows]),
            }
        });
        match outcome {
            // The manual lets the driver refuse any pitch that it did not choose itself.
            Err(error) if error.is(CUresult::CUDA_ERROR_INVALID_VALUE) => row_by_row(),
            other => other
                .map_err(|error| error.context(format_args!("copying {rows} rows of {len} bytes"))),
        }
    }
}
