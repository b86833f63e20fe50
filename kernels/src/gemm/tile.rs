//! The tiles that the kernels cut C into, and what each costs.

use super::Input;

/// The threads that keep a multiprocessor busy.
const BUSY_THREADS: u64 = 256;

/// The part of C that one thread sums, or one warp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Tile {
    Thread1x1,
    Thread1x4,
    Thread2x2,
    Thread4x4,
    Warp16x16,
    Warp16x32,
    Thread4x2,
    Warp32x8,
    Warp32x16,
    Warp64x32,
    Warp8x8,
    Warp24x24,
    Warp32x32,
}

impl Tile {
    /// The tiles of the uniform kernel, in the order of its numbers for them.
    pub const UNIFORM: [Self; 6] = [
        Self::Thread1x1,
        Self::Thread1x4,
        Self::Thread2x2,
        Self::Thread4x4,
        Self::Warp16x16,
        Self::Warp16x32,
    ];

    /// The tiles that have a panel kernel for `input`, from the smallest.
    pub fn of_panels(input: Input) -> &'static [Self] {
        match input {
            Input::F16 | Input::Bf16 => &[
                Self::Thread4x2,
                Self::Warp32x8,
                Self::Warp16x16,
                Self::Warp32x16,
                Self::Warp64x32,
            ],
            Input::F32 => &[Self::Thread4x2, Self::Thread4x4],
            Input::F64 => &[Self::Thread4x2, Self::Warp32x16],
            Input::C64 | Input::C128 => &[Self::Thread4x2],
        }
    }

    /// Its rows and columns.
    #[inline]
    pub fn extents(self) -> [u32; 2] {
        match self {
            Self::Thread1x1 => [1, 1],
            Self::Thread1x4 => [1, 4],
            Self::Thread2x2 => [2, 2],
            Self::Thread4x2 => [4, 2],
            Self::Thread4x4 => [4, 4],
            Self::Warp16x16 => [16, 16],
            Self::Warp16x32 => [16, 32],
            Self::Warp32x8 => [32, 8],
            Self::Warp32x16 => [32, 16],
            Self::Warp64x32 => [64, 32],
            Self::Warp8x8 => [8, 8],
            Self::Warp24x24 => [24, 24],
            Self::Warp32x32 => [32, 32],
        }
    }

    /// The threads that sum it.
    #[inline]
    pub fn threads(self) -> u32 {
        if self.extents()[0] < 8 { 1 } else { 32 }
    }

    /// The terms that it adds to each sum in one step.
    #[inline]
    pub fn terms(self, input: Input) -> u32 {
        match self.threads() {
            1 => 1,
            _ => 32 / input.bytes(),
        }
    }

    /// The most registers that a thread of its panel kernel has.
    #[inline]
    pub fn registers(self, input: Input) -> u32 {
        match self.extents()[0] {
            _ if input == Input::C128 => 128,
            ..16 => 64,
            16..=32 => 80,
            _ => 128,
        }
    }

    /// The instructions that a warp spends on each step, and on starting and storing the tile. They are
    /// fitted to times on an H200, so a wait for shared memory counts too. `is_aligned` says for A and B whether
    /// their lines start at multiples of 16 bytes.
    #[inline]
    pub fn instructions(self, input: Input, is_aligned: [bool; 2]) -> [u32; 2] {
        let [rows, columns] = self.extents();
        let (sums, loads) = (rows * columns, rows + columns);
        let [a, b] = is_aligned.map(|is_aligned| if is_aligned { 9 } else { 20 });
        match (self.threads(), input) {
            (1, Input::F32) => [sums + loads * 7 / 4 + 2, 50 + 8 * sums],
            (1, Input::F64) => [sums + loads * 9 / 4 + 2, 66 + 9 * sums],
            (1, Input::C64) => [4 * sums + loads * 13 / 4 + 2, 66 + 14 * sums],
            (1, Input::C128) => [7 * sums + loads * 5 + 2, 80 + 22 * sums],
            (1, _) => [sums + loads * 11 / 4 + 2, 66 + 9 * sums],
            (_, Input::F64) => [106, 150],
            _ => [
                38 + (a * rows + b * columns) / 8 + sums / 100,
                90 + sums * 3 / 10,
            ],
        }
    }

    /// The bytes that it may read past the end of a matrix in shared memory.
    pub fn overreach(self, input: Input) -> u32 {
        let [rows, columns] = self.extents();
        match self.threads() {
            1 => 0,
            _ => rows.max(columns) * input.bytes(),
        }
    }

    /// The tiles in a column and in a row of an m × n result.
    #[inline]
    pub fn counts(self, m: u32, n: u32) -> [u32; 2] {
        let [rows, columns] = self.extents();
        [m.div_ceil(rows), n.div_ceil(columns)]
    }

    /// The uniform kernel's tile that takes the fewest instructions for so many products, which fit in shared
    /// memory.
    pub(super) fn cheapest(
        input: Input,
        [m, n, k]: [u32; 3],
        has_warp_tiles: bool,
        for_each_multiprocessor: u64,
    ) -> Self {
        let cost = |tile: &Self| {
            let ([down, across], [step, fixed]) = (
                tile.counts(m.min(n), m.max(n)),
                tile.instructions(input, [false; 2]),
            );
            let threads = u64::from(down * across * tile.threads());
            // With fewer threads than this, a multiprocessor is no faster.
            (threads * for_each_multiprocessor.min(BUSY_THREADS)).max(BUSY_THREADS)
                * u64::from(k.div_ceil(tile.terms(input)) * step + fixed)
        };
        let usable = |tile: &Self| has_warp_tiles || tile.threads() == 1;
        let tiles = Self::UNIFORM.into_iter().filter(usable);
        tiles.min_by_key(cost).unwrap_or(Self::Thread4x4)
    }
}
