//! Copying a window on the CPU. No byte between its rows is read or written: those of an array's view may be
//! another thread's.

use std::ptr::copy_nonoverlapping;
use std::slice;

use super::{HostPlan, wide};
use crate::transfer::window::{Axis, DST, SRC, Stack, Window};

/// The host copies a row of this many bytes as fast as a long run.
const STREAMING_ROW: usize = 32 << 10;
/// Memory that is gone through in shorter rows costs so many times as much, and a layer as much as so many bytes.
const ROW_EFFORT: usize = 3;
const LAYER_BYTES: usize = 32;

impl Window {
    /// How many times a plain copy's work the host has with it. The cache fetches the gaps between narrow rows too.
    pub(crate) fn effort(&self) -> usize {
        let width = self.width;
        let Some(rows) = self.axes.first().filter(|_| width < STREAMING_ROW) else {
            return 1;
        };
        let pitch = widest(*rows).clamp(width, width + wide::LINE);
        (ROW_EFFORT * pitch + LAYER_BYTES / rows.len).div_ceil(width)
    }
}

fn widest(axis: Axis) -> usize {
    axis.strides[DST]
        .unsigned_abs()
        .max(axis.strides[SRC].unsigned_abs())
}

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

    #[inline(always)]
    fn fetch(self) {
        wide::fetch_line(self.0);
        wide::fetch_line(self.1);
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
            for stack in window.part(bytes).stacks(1) {
                // SAFETY: the caller's terms, and no other share has these bytes of the destination.
                unsafe { self.copy_stack(ends.offset(stack.offsets), stack) };
            }
        });
    }

    /// # Safety
    ///
    /// As for [`copy_window`](Self::copy_window), for the rows that start at `first`.
    unsafe fn copy_stack(self, first: Ends, stack: Stack) {
        let width = stack.width;
        // SAFETY: the caller's terms, and each function gets the widths that it states.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if x86::suits(stack) {
                return x86::copy(first, stack);
            }
            match width {
                1 => copy_in_pieces::<1>(first, stack),
                2..4 => copy_in_pieces::<2>(first, stack),
                4..8 => copy_in_pieces::<4>(first, stack),
                8..16 => copy_in_pieces::<8>(first, stack),
                16..32 => copy_in_pieces::<16>(first, stack),
                32..64 => copy_in_pieces::<32>(first, stack),
                _ => each_row(first, stack, |Ends(dst, src)| {
                    self.copy_here(
                        slice::from_raw_parts_mut(dst, width),
                        slice::from_raw_parts(src, width),
                    );
                }),
            }
        }
    }
}

/// The CPU's own prefetcher stops at the end of each page, so memory is fetched about this far ahead.
const AHEAD: usize = 4096;

/// The way to a row that is about that far on, in the same layer if those are long.
fn ahead(Stack { rows, layers, .. }: Stack) -> [isize; 2] {
    let along = match layers.len > 1 && rows.len.saturating_mul(widest(rows)) < AHEAD {
        true => layers,
        false => rows,
    };
    let steps = (AHEAD / widest(along).max(1)).max(8).cast_signed();
    along.strides.map(|it| it.wrapping_mul(steps))
}

#[inline(always)]
fn each_row(mut layer: Ends, stack: Stack, copy: impl Fn(Ends)) {
    let ahead = ahead(stack);
    for _ in 0..stack.layers.len {
        let mut row = layer;
        for _ in 0..stack.rows.len {
            row.offset(ahead).fetch();
            copy(row);
            row = row.offset(stack.rows.strides);
        }
        layer = layer.offset(stack.layers.strides);
    }
}

/// Copies the first and the last `N` bytes of each row, which takes no call.
///
/// # Safety
///
/// As for [`HostPlan::copy_stack`], with a width from `N` to twice that.
unsafe fn copy_in_pieces<const N: usize>(first: Ends, stack: Stack) {
    // SAFETY: the caller's terms, and both pieces lie within the row.
    let piece = |Ends(dst, src), at| unsafe { copy_nonoverlapping(src.add(at), dst.add(at), N) };
    match stack.width - N {
        0 => each_row(first, stack, |row| piece(row, 0)),
        last => each_row(first, stack, |row| {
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
    /// With fewer rows to a vector, they are as fast one by one.
    const FEWEST_ROWS: usize = 4;

    pub(super) fn suits(Stack { width, rows, .. }: Stack) -> bool {
        let pitches = width.cast_signed()..=(VECTOR / FEWEST_ROWS).cast_signed();
        rows.len >= FEWEST_ROWS
            && rows.strides.iter().all(|it| pitches.contains(it))
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("avx512bw")
    }

    /// # Safety
    ///
    /// As for [`HostPlan::copy_stack`], with a stack that [`suits`].
    #[target_feature(enable = "avx512vbmi2,avx512bw")]
    pub(super) unsafe fn copy(mut layer: Ends, stack: Stack) {
        let (
            Stack {
                width,
                rows,
                layers,
                ..
            },
            ahead,
        ) = (stack, ahead(stack));
        let most = VECTOR / widest(rows);
        let masks = |count: usize| {
            let mask = |pitch: isize| {
                (0..count).fold(0, |all, row| {
                    all | ((1_u64 << width) - 1) << (row * pitch as usize)
                })
            };
            rows.strides.map(mask)
        };
        let copy = |rows: Ends, [to, from]: [u64; 2]| {
            rows.offset(ahead).fetch();
            // SAFETY: the masks have the bytes of rows of the stack, and no other byte is accessed.
            unsafe {
                let dense =
                    _mm512_maskz_compress_epi8(from, _mm512_maskz_loadu_epi8(from, rows.1.cast()));
                _mm512_mask_storeu_epi8(rows.0.cast(), to, _mm512_maskz_expand_epi8(to, dense));
            }
        };
        let (times, last) = ((rows.len - 1) / most, (rows.len - 1) % most + 1);
        let (whole, rest, step) = (
            masks(most),
            masks(last),
            rows.strides.map(|it| it * most.cast_signed()),
        );
        for _ in 0..layers.len {
            let mut next = layer;
            for _ in 0..times {
                copy(next, whole);
                next = next.offset(step);
            }
            copy(next, rest);
            layer = layer.offset(layers.strides);
        }
    }
}
