//! Two-dimensional copies by the driver.

use cuda_rt::{Memcpy, Pitched};

use super::Route;
use crate::sys::driver::CUresult;
use crate::{Result, Submission};

/// A rectangle to copy, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub(crate) first: Memcpy,
    pub(crate) count: usize,
    /// The destination's and the source's.
    pub(crate) pitches: [usize; 2],
}

impl Rows {
    fn row(self, index: usize) -> Memcpy {
        let Memcpy { dst, src, len } = self.first;
        Memcpy {
            dst: dst + (index * self.pitches[0]) as u64,
            src: src + (index * self.pitches[1]) as u64,
            len,
        }
    }
}

impl Submission<'_> {
    /// Enqueues a copy of `count` rows, between the stream's device and any memory that it can address.
    /// The pitches are the destination's and the source's.
    ///
    /// # Safety
    ///
    /// The operation must name both ends, the destination as written, and no row may overlap one that
    /// is written.
    pub(crate) unsafe fn copy_rows(
        &self,
        first: Memcpy,
        count: usize,
        pitches: [usize; 2],
    ) -> Result<()> {
        let rows = Rows {
            first,
            count,
            pitches,
        };
        // Rows too far apart go one by one, and not as `copy_plane`'s list, since an end may be host memory.
        // SAFETY: the caller's terms. On this route a plane, and a lone row, go by calls that look up
        // the kind of memory themselves.
        unsafe {
            if self.takes_pitches(rows) {
                return self.copy_plane(Route::LOCAL, rows);
            }
            (0..count).try_for_each(|index| self.copy(Route::LOCAL, &[rows.row(index)]))
        }
    }

    fn takes_pitches(&self, rows: Rows) -> bool {
        rows.pitches[0].max(rows.pitches[1]) <= self.stream.device().abilities().max_pitch
    }

    /// # Safety
    ///
    /// As for [`copy`](Self::copy), for each row.
    pub(crate) unsafe fn copy_plane(&self, route: Route, rows: Rows) -> Result<()> {
        let (Memcpy { dst, src, len }, count) = (rows.first, rows.count);
        if count == 1 {
            // SAFETY: the caller's terms.
            return unsafe { self.copy(route, &[rows.first]) };
        }
        let row_by_row = || {
            let rows: Vec<_> = (0..count).map(|index| rows.row(index)).collect();
            // SAFETY: the caller's terms.
            unsafe { self.copy(route, &rows) }
        };
        if route.is_on_host() || !self.takes_pitches(rows) {
            return row_by_row();
        }
        let end = |address, pitch| Pitched {
            address,
            pitch,
            layer_rows: count,
        };
        let (dst, src) = (end(dst, rows.pitches[0]), end(src, rows.pitches[1]));
        // SAFETY: the caller's terms; the contexts live as long as the slices.
        let outcome = self.enqueue(|stream| unsafe {
            match self.peers(route) {
                Some(contexts) => stream.memcpy_3d_peer_async(dst, src, [len, count, 1], contexts),
                None => stream.memcpy_2d_async(dst, src, [len, count]),
            }
        });
        match outcome {
            // The manual lets the driver refuse any pitch that it did not choose itself.
            Err(error) if error.code() == Some(CUresult::CUDA_ERROR_INVALID_VALUE.0) => {
                row_by_row()
            }
            other => other.map_err(|error| {
                error.context(format_args!("copying {count} rows of {len} bytes"))
            }),
        }
    }
}
