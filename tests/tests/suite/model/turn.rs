//! What one step works with, and the random choices that steps share.

use std::ops::Range;
use std::sync::LazyLock;

use cuda_copy::Space;
use cuda_copy_tests::data::{self, MIB, SPACES};
use fastrand::Rng;

use super::world::{Entry, Kernels, Lane, Surroundings};

/// Ranges start within this many bytes, so that those of a large buffer overlap often.
const BUSY_BYTES: usize = 2048;

/// A step makes its call first and updates the model after, so a refused call changes neither.
pub struct Turn<'a> {
    pub rng: Rng,
    pub lane: Lane,
    /// Another queue of the same device, if there is one.
    pub other: Lane,
    pub kernels: &'a Kernels,
    pub a: &'a mut Entry,
    pub b: &'a mut Entry,
    pub c: &'a mut Entry,
    pub around: &'a mut Surroundings,
}

pub fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

pub fn space(rng: &mut Rng) -> Space {
    SPACES[pick(rng, [0, 0, 0, 1, 1, 2])]
}

/// `len` random bytes, up to 1 MiB.
pub fn noise(rng: &mut Rng, len: usize) -> &'static [u8] {
    static TAPE: LazyLock<Vec<u8>> = LazyLock::new(|| data::noise(1, 2 * MIB));
    &TAPE[rng.usize(..MIB)..][..len]
}

/// A length of at most `most`, and often just that.
pub fn length(rng: &mut Rng, most: usize) -> usize {
    match rng.u8(..3) {
        0 => most,
        1 => rng.usize(..=most),
        _ => rng.usize(..=most.min(BUSY_BYTES)),
    }
}

/// A range of exactly `len` within `total`.
pub fn place(rng: &mut Rng, len: usize, total: usize) -> Range<usize> {
    let start = rng.usize(..=(total - len).min(BUSY_BYTES));
    start..start + len
}

/// A range of at most `most` within `total`.
pub fn span(rng: &mut Rng, most: usize, total: usize) -> Range<usize> {
    let len = length(rng, most.min(total));
    place(rng, len, total)
}

/// Disjoint ranges within `total`, in order. Some are empty, and some are neighbours.
pub fn pieces(rng: &mut Rng, total: usize) -> Vec<Range<usize>> {
    let window = span(rng, BUSY_BYTES, total);
    let mut cuts: Vec<_> = (0..rng.usize(..20))
        .map(|_| rng.usize(window.start..=window.end))
        .collect();
    cuts.sort_unstable();
    let ranges = cuts.array_windows().map(|&[start, end]| start..end);
    ranges.filter(|_| rng.u8(..4) > 0).collect()
}
