//! How long each route would take, in microseconds.
//!
//! An estimate is a pure function of the products and of the card's ratings. It has three parts, which overlap
//! imperfectly: the bytes that memory and the L2 cache deliver, the instructions that a multiprocessor issues, and
//! the time for which blocks wait with too few others beside them. The constants come from a least-squares
//! fit to 10,000 of the explorer's draws on an H200, each run by every route, with a few moved to get close choices
//! right. Expect an estimate to be off by a tenth. They count clocks and shares of the bandwidth, so they carry over to
//! other cards roughly.

mod cublas;
mod ours;

use cuda_copy_kernels::gemm::{Gpu, Input, Scaling, Shape};

pub(super) use self::ours::mixed_steps;
use crate::device::Speeds;

/// Starting a kernel and seeing it end.
const LAUNCH: f32 = 5.0;
/// A further kernel behind the first.
pub(super) const NEXT_LAUNCH: f32 = 3.0;
/// The least that DRAM delivers at a time.
const SECTOR: u32 = 32;

/// What an estimate depends on besides the products.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Card {
    pub(super) gpu: Gpu,
    pub(super) speeds: Speeds,
}

/// Products of one shape, as an estimate sees them.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub(super) input: Input,
    pub(super) mnk: [u32; 3],
    pub(super) count: f32,
    /// The bytes of A, B and C that cross the memory bus.
    pub(super) bytes: [f32; 3],
    /// The lines that those are in.
    pub(super) lines: [f32; 3],
    pub(super) reads_c: bool,
}

impl Work {
    /// `count` products of `shape`, whose operands have so many different `matrices`.
    pub(super) fn new(
        input: Input,
        shape: &Shape,
        count: f32,
        matrices: [f32; 3],
        scaling: &Scaling,
    ) -> Self {
        let (c_bytes, reads_c) = (scaling.c_bytes, scaling.reads_c != 0);
        let [a, b, c] = [0, 1, 2].map(|operand| {
            let size = if operand == 2 { c_bytes } else { input.bytes() };
            let (extents, inner) = (shape.extents()[operand], shape.inner_axis(operand));
            let (lines, length) = (extents[1 - inner], extents[inner]);
            let gap = match lines {
                ..=1 => 0,
                _ => shape.strides[operand][1 - inner].saturating_sub(length),
            };
            let line = (length as f32 + gap.min(SECTOR / size) as f32) * size as f32;
            // To write part of a sector, the cache reads the rest.
            let passes = 1 + u8::from(operand == 2 && (reads_c || gap > 0));
            (line, lines as f32 * f32::from(passes) * matrices[operand])
        });
        Self {
            input,
            mnk: shape.mnk,
            count,
            bytes: [a, b, c].map(|(line, lines)| line * lines),
            lines: [a.1, b.1, c.1],
            reads_c,
        }
    }

    fn all_bytes(&self) -> f32 {
        self.bytes[0] + self.bytes[1] + self.bytes[2]
    }
}

impl Card {
    /// The time for `bytes` at the memory's peak.
    fn moving(&self, bytes: f32) -> f32 {
        bytes / self.speeds.megabytes_a_second as f32
    }

    fn lasting(&self, clocks: f32) -> f32 {
        clocks / self.speeds.megahertz as f32
    }

    /// How many times longer arithmetic on `input` takes than on the card of the fit.
    fn slowdown(&self, input: Input) -> f32 {
        match input {
            Input::F64 | Input::C128 => (self.speeds.f64_slowdown / 2).max(1) as f32,
            _ => 1.0,
        }
    }
}

/// The time of three things that go on at once, each of which holds the others up a little.
fn overlapped(times: [f32; 3]) -> f32 {
    let [a, b, c] = times.map(|time| time * time * time);
    (a + b + c).cbrt()
}
