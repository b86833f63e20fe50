//! How the panel kernel lays a window of one operand out in shared memory.

use bytemuck::{Pod, Zeroable};

use super::staging::{BANK_ROW, WIDEST, odd_multiple};

/// A line that is shorter would be mostly its two ends, so such lines go as a run where they can.
const SHORT_LINE: u32 = 48;

/// Room for a window in shared memory. The window starts at `offset`, plus its own distance from a 16-byte
/// boundary in global memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Region {
    /// A multiple of 16.
    pub offset: u32,
    /// The axis that lines run along. Its stride is 1, unless it has one element.
    pub inner: u32,
    /// The least bytes from one line to the next. The kernel adds up to 14, so that the pitch equals the one in
    /// global memory modulo 16.
    pub pitch: u32,
    /// Lines that are at most so many elements apart are a run instead: they keep the pitch that they have.
    pub longest_run: u32,
}

/// The largest window of an operand. Pairs are rows and columns.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub(super) extents: [u32; 2],
    pub(super) inner: usize,
    /// The elements from one line to the next, unless that differs between products.
    pub(super) step: Option<u32>,
    pub(super) element_bytes: u32,
    /// The neighbouring rows and columns that one instruction of a warp touches.
    pub(super) access: [u32; 2],
    /// Whether it is copied out, where the ends of each line take narrow stores.
    pub(super) is_output: bool,
}

impl Window {
    /// How many lines of one access meet its first in a bank.
    fn conflicts(&self, pitch: u32) -> u32 {
        let span = (self.access[self.inner] * self.element_bytes).clamp(4, BANK_ROW);
        let lines = self.access[1 - self.inner].min(self.extents[1 - self.inner]);
        let meets = |line: &u32| {
            let distance = line * pitch + span - 1;
            distance >= BANK_ROW && distance % BANK_ROW < 2 * span - 1
        };
        (1..lines.min(BANK_ROW / span)).filter(meets).count() as u32
    }
}

impl Region {
    /// The layout of `window` at offset 0, and its bytes, which are a multiple of 16.
    pub(super) fn new(window: Window) -> (Self, u32) {
        let (size, inner) = (window.element_bytes, window.inner);
        let (lines, line) = (window.extents[1 - inner], window.extents[inner] * size);
        // No 16 bytes may hold parts of two lines.
        let least = line + WIDEST - size;
        let (pitch, widest, longest_run) = match window.step {
            None => {
                let pitch = odd_multiple(least, WIDEST);
                let longest = if window.is_output { pitch } else { SHORT_LINE };
                (pitch, pitch + WIDEST, longest.min(pitch + WIDEST) / size)
            }
            Some(step) => {
                let far = step.saturating_mul(size);
                let first = least + step.wrapping_mul(size).wrapping_sub(least) % WIDEST;
                let pitches = [first, first + WIDEST, first + 2 * WIDEST].into_iter();
                let rated = pitches.map(|pitch| (window.conflicts(pitch), pitch));
                let (conflicts, pitch) = rated.min().unwrap_or((0, first));
                let tolerated = match far % WIDEST {
                    0 => conflicts,
                    _ if line < SHORT_LINE || window.is_output => u32::MAX,
                    _ => conflicts + 1,
                };
                match far <= WIDEST || far <= pitch && window.conflicts(far) <= tolerated {
                    true => (far, far, step),
                    false => (pitch, pitch, 0),
                }
            }
        };
        let region = Self {
            offset: 0,
            inner: inner as u32,
            pitch,
            longest_run,
        };
        let bytes = lines.saturating_sub(1) * widest + line + WIDEST - size;
        (region, bytes.next_multiple_of(WIDEST))
    }
}
