//! The kernel that copies a box with any strides.
//!
//! It takes a [`Walk`] by value. No destination may overlap a source or another destination. Any one-dimensional
//! grid of at most 2²⁰ blocks of [`THREADS`] is right.
//!
//! A word's address needs no remainders. Each axis adds its stride once for every step that the walk has taken
//! along it since the first word, and the next axis takes the whole of it back at each of its own steps.

use bytemuck::{Pod, Zeroable};

/// The module that holds [`ENTRY`].
pub const PTX: &str = include_str!("strided.ptx");

/// The name of the kernel.
pub const ENTRY: &str = "cuda_copy_strided";

/// The threads in a block.
pub const THREADS: u32 = 256;

/// The words that a block copies at a time.
pub const BLOCK_WORDS: u64 = 4 * THREADS as u64;

/// The bytes in the widest word.
pub const WIDEST: u64 = 16;

/// The most axes of a box. The words of a row count as one.
pub const AXES: usize = 6;

/// The most words in a launch, which keeps its arithmetic within 31 bits.
pub const MOST_WORDS: u64 = 1 << 30;

/// An axis of the caller's box.
#[derive(Clone, Copy, Debug)]
pub struct Side {
    /// Its length, which is at least 1.
    pub len: u64,
    /// The place of the launch's first word along it.
    pub start: u64,
    /// The bytes from one place to the next, in the destination and in the source.
    pub strides: [i64; 2],
}

/// An axis as the kernel takes it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
struct Axis {
    /// What a step adds to the two addresses, modulo 2⁶⁴.
    steps: [u64; 2],
    start: u32,
    multiplier: u32,
    shift: u32,
    _padding: u32,
}

impl Axis {
    /// The steps along the next axis, after so many along this one. The kernel divides in the same way.
    fn carry(&self, steps: u32) -> u32 {
        let place = steps + self.start;
        (((u64::from(place) * u64::from(self.multiplier)) >> 32) as u32 + place) >> self.shift
    }
}

/// The kernel's parameter: a run of the words of a box, innermost axis first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Walk {
    /// The addresses of the first word, in the destination and in the source.
    first: [u64; 2],
    /// The number of words, up to [`MOST_WORDS`].
    pub count: u64,
    /// The bytes in a word: a power of two up to [`WIDEST`], which divides every address.
    pub word: u32,
    /// How many of the axes are in use.
    rank: u32,
    axes: [Axis; AXES],
}

impl Walk {
    /// `sides` has at most [`AXES`], and the words end within the box.
    pub fn new(first: [u64; 2], count: u64, word: u32, sides: impl Iterator<Item = Side>) -> Self {
        let (mut axes, mut rank, mut inner) = ([Axis::default(); AXES], 0, [0_u64; 2]);
        for side in sides {
            // A longer axis ends at most once in a launch, and so does a shorter one that ends at the same word.
            let len = side.len.min(MOST_WORDS);
            let shift = len.next_power_of_two().ilog2();
            let strides = side.strides.map(i64::cast_unsigned);
            axes[rank] = Axis {
                steps: [0, 1].map(|end| strides[end].wrapping_sub(inner[end])),
                start: len.saturating_sub(side.len - side.start) as u32,
                multiplier: ((((1 << shift) - len) << 32) / len + 1) as u32,
                shift,
                _padding: 0,
            };
            (rank, inner) = (rank + 1, strides.map(|it| it.wrapping_mul(side.len)));
        }
        Self {
            first,
            count,
            word,
            rank: rank as u32,
            axes,
        }
    }

    /// The two addresses of a word, as the kernel finds them.
    pub fn addresses(&self, index: u32) -> [u64; 2] {
        let (mut addresses, mut steps) = (self.first, index);
        for axis in &self.axes[..self.rank as usize] {
            let moved = axis.steps.map(|it| it.wrapping_mul(steps.into()));
            addresses = [0, 1].map(|end| addresses[end].wrapping_add(moved[end]));
            steps = axis.carry(steps);
        }
        addresses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_right_on_axes_of_any_length() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let lens = [(); 3].map(|()| {
                let (most, near) = (1 << rng.u32(1..36), MOST_WORDS - 1 + rng.u64(..3));
                [rng.u64(1..=most), near][usize::from(rng.u8(..8) == 0)]
            });
            let strides = lens.map(|_| [rng.i64(..), rng.i64(..)]);
            let digits = |word: u128| {
                let [a, b, _] = lens.map(u128::from);
                [word % a, word / a % b, word / a / b].map(|it| it as u64)
            };
            let addresses = |word| {
                [0, 1].map(|end| {
                    let terms = digits(word).into_iter().zip(strides);
                    terms.fold(0_u64, |sum, (at, by)| {
                        sum.wrapping_add(at.wrapping_mul(by[end] as u64))
                    })
                })
            };
            let all: u128 = lens.map(u128::from).iter().product();
            let first = rng.u128(..all);
            let count = (all - first).min(MOST_WORDS.into()) as u32;
            let sides = (0..3).map(|axis| Side {
                len: lens[axis],
                start: digits(first)[axis],
                strides: strides[axis],
            });
            let walk = Walk::new(addresses(first), count.into(), 1, sides);
            let end_of_row = (lens[0] - digits(first)[0]).min((count - 1).into()) as u32;
            for index in [
                0,
                end_of_row.max(1) - 1,
                end_of_row,
                rng.u32(..count),
                count - 1,
            ] {
                assert_eq!(
                    walk.addresses(index),
                    addresses(first + u128::from(index)),
                    "{lens:?}"
                );
            }
        }
    }
}
