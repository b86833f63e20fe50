//! Copying a window on the CPU. No byte between its rows is read or written: those of an array's view may be
//! another thread's.

use std::ptr::copy_nonoverlapping;
use std::slice;

use super::HostPlan;
use crate::transfer::window::{DST, Plane, SRC, Window};

/// With this many rows, the cost of finding a plane does not show.
const ENOUGH_ROWS: usize = 64;

/// The memory at the two ends of a copy.
#[derive(Clone, Copy)]
struct Ends(*mut u8, *const u8);

// SAFETY: it only carries the pointers to the workers, which each write other bytes.
unsafe impl Sync for Ends {}

impl Ends {
    #[inline(always)]
    fn offset(&self, by: [isize; 2]) -> Self {
        Self(
            self.0.wrapping_offset(by[DST]),
            self.1.wrapping_offset(by[SRC]),
        )
    }
}

impl HostPlan {
    /// # Safety
    ///
    /// The window's bytes must be valid at both ends. Nothing else may write them, or read those at `dst`.
    pub(crate) unsafe fn copy_window(self, window: &Window, dst: *mut u8, src: *const u8) {
        let ends = Ends(dst, src);
        if window.is_dense() {
            let (Ends(dst, src), len) = (ends.offset(window.first_offsets()), window.len());
            // SAFETY: the caller's terms.
            return unsafe {
                self.copy(
                    slice::from_raw_parts_mut(dst, len),
                    slice::from_raw_parts(src, len),
                )
            };
        }
        self.share_ranges::<u8>(window.len(), 1, |bytes| {
            for plane in window.part(bytes).planes(ENOUGH_ROWS) {
                // SAFETY: the caller's terms, and no other share has these bytes of the destination.
                unsafe { self.copy_plane(ends.offset(plane.offsets), plane) };
            }
        });
    }

    /// # Safety
    ///
    /// As for [`copy_window`](Self::copy_window), for the rows that start at `first`.
    unsafe fn copy_plane(self, first: Ends, plane: Plane) {
        let width = plane.width;
        // SAFETY: the caller's terms, and each piece is within the bounds that its function states.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if x86::suits(plane) {
                return x86::copy(first, plane);
            }
            match width {
                1 => copy_in_pieces::<1>(first, plane),
                2..4 => copy_in_pieces::<2>(first, plane),
                4..8 => copy_in_pieces::<4>(first, plane),
                8..16 => copy_in_pieces::<8>(first, plane),
                16..32 => copy_in_pieces::<16>(first, plane),
                32..64 => copy_in_pieces::<32>(first, plane),
                _ => each_row(first, plane, |Ends(dst, src)| {
                    self.copy_here(
                        slice::from_raw_parts_mut(dst, width),
                        slice::from_raw_parts(src, width),
                    );
                }),
            }
        }
    }
}

#[inline(always)]
fn each_row(mut row: Ends, plane: Plane, copy: impl Fn(Ends)) {
    for _ in 0..plane.rows.len {
        copy(row);
        row = row.offset(plane.rows.strides);
    }
}

/// Copies the first and the last `N` bytes of each row, which takes no call.
///
/// # Safety
///
/// As for [`HostPlan::copy_plane`], with a width from `N` to twice that.
unsafe fn copy_in_pieces<const N: usize>(first: Ends, plane: Plane) {
    // SAFETY: the caller's terms, and both pieces lie within the row.
    let piece = |Ends(dst, src), at| unsafe { copy_nonoverlapping(src.add(at), dst.add(at), N) };
    match plane.width - N {
        0 => each_row(first, plane, |row| piece(row, 0)),
        last => each_row(first, plane, |row| {
            [0, last].into_iter().for_each(|at| piece(row, at))
        }),
    }
}

/// Rows that lie close together, as many at a time as a vector spans.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;

    const VECTOR: usize = 64;
    /// With fewer than four rows to a vector, they are as fast one by one.
    const WIDEST_PITCH: isize = 16;

    pub(super) fn suits(Plane { width, rows, .. }: Plane) -> bool {
        let pitches = width.cast_signed()..=WIDEST_PITCH;
        rows.len >= ENOUGH_ROWS
            && rows.strides.iter().all(|it| pitches.contains(it))
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("avx512bw")
    }

    /// # Safety
    ///
    /// As for [`HostPlan::copy_plane`], with a plane that [`suits`].
    #[target_feature(enable = "avx512vbmi2,avx512bw")]
    pub(super) unsafe fn copy(mut next: Ends, Plane { width, rows, .. }: Plane) {
        let pitches = rows.strides.map(isize::cast_unsigned);
        let most = VECTOR / pitches[DST].max(pitches[SRC]);
        for (at_once, times) in [(most, rows.len / most), (rows.len % most, 1)] {
            let mask = |pitch| {
                (0..at_once).fold(0, |all, row| all | ((1_u64 << width) - 1) << (row * pitch))
            };
            let ([to, from], step) = (
                pitches.map(mask),
                rows.strides.map(|it| it * at_once.cast_signed()),
            );
            for _ in 0..times {
                // SAFETY: the masks have the bytes of so many rows, and no other byte is accessed.
                unsafe {
                    let dense = _mm512_maskz_compress_epi8(
                        from,
                        _mm512_maskz_loadu_epi8(from, next.1.cast()),
                    );
                    _mm512_mask_storeu_epi8(next.0.cast(), to, _mm512_maskz_expand_epi8(to, dense));
                }
                next = next.offset(step);
            }
        }
    }
}
