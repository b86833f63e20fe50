//! The launches of the kernels for indexed sums, and the choice of their tile.

use bytemuck::{Pod, Zeroable};

use super::{Geometry, Gpu, Input, MOST_INDEX_THREADS, Operands, Scaling, Shape, Tile};

/// The parameter of the kernel that makes ends ascend. Its addresses are those of arrays of `u32`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Ends {
    /// The caller's ends.
    pub given: u64,
    /// The result: each end, clamped to `terms` and raised to the largest before it.
    pub raised: u64,
    /// Between launches: the largest of each block, if there are several.
    pub peaks: u64,
    /// The number of ends.
    pub count: u32,
    /// The length of the lists of indices.
    pub terms: u32,
    /// 0 in the launch that raises each block's own ends, and 1 in that which raises them to the earlier peaks.
    pub carries: u32,
    unused: u32,
}

impl Ends {
    /// The ends of one thread.
    pub const ITEMS: u32 = 4;

    /// Raises `count` ends at `given`, of which there is at least one. Also gives the bytes that it needs at `scratch`.
    pub fn new(given: u64, count: u32, terms: u32, scratch: u64) -> (Self, u64) {
        let ends = Self {
            given,
            raised: scratch,
            peaks: scratch + 4 * u64::from(count),
            count,
            terms,
            ..Self::zeroed()
        };
        (ends, 4 * (u64::from(count) + u64::from(ends.blocks())))
    }

    fn blocks(&self) -> u32 {
        self.count.div_ceil(Self::ITEMS * MOST_INDEX_THREADS)
    }

    /// Its launches, in order.
    pub fn launches(self) -> impl Iterator<Item = Geometry<Self>> {
        let wanted = self.count.div_ceil(Self::ITEMS).next_multiple_of(32);
        (0..self.blocks().min(2)).map(move |carries| Geometry {
            parameter: Self { carries, ..self },
            blocks: self.blocks(),
            threads: wanted.min(MOST_INDEX_THREADS),
            shared_bytes: 0,
        })
    }
}

/// The parameter of the indexed kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Indexed {
    /// How sums become elements of C.
    pub scaling: Scaling,
    /// As in [`Operands`].
    pub addresses: [u64; 3],
    /// As in [`Operands`].
    pub steps: [u64; 3],
    /// Where the indices into A are, and those into B.
    pub lists: [u64; 2],
    /// Where the ends are, which ascend and stay within the lists; or 0 for one term in each sum.
    pub ends: u64,
    /// As in [`Operands`]. With no matrix of C, the kernel does nothing.
    pub counts: [u32; 3],
    /// That of each product. No matrix spans more than 2³² elements.
    pub shape: Shape,
    /// The tiles in a column and in a row of C.
    pub tiles: [u32; 2],
    unused: u32,
}

impl Tile {
    /// The tiles that a GPU of this major compute capability has an indexed kernel for.
    pub fn of_indexed(input: Input, major: u32) -> &'static [Self] {
        use Tile::{Thread2x2, Warp8x8, Warp16x16, Warp24x24, Warp32x32};
        match (input, major) {
            (Input::F32, _) => &[Thread2x2, Warp8x8, Warp16x16, Warp24x24, Warp32x32],
            (Input::C64, _) | (Input::C128, 8..) => &[Thread2x2, Warp8x8, Warp16x16],
            (_, ..8) => &[Thread2x2],
            (Input::F64, _) => &[Thread2x2, Warp8x8, Warp16x16, Warp24x24],
            _ => &[Thread2x2, Warp16x16, Warp32x32],
        }
    }
}

/// The terms that a tile loads at a time.
fn depth(tile: Tile, input: Input) -> u32 {
    match tile {
        Tile::Thread2x2 => 4,
        Tile::Warp16x16 if !input.is_complex() => 16,
        _ if input.bytes() == 2 => 16,
        _ => 8,
    }
}

/// The nanoseconds that a tile takes of a busy multiprocessor, fitted to an H200: once, and for each load of terms.
fn costs(tile: Tile, input: Input) -> [f32; 2] {
    match (tile, input) {
        (Tile::Thread2x2, Input::C64) => [1.0, 1.5],
        (Tile::Thread2x2, Input::C128) => [1.4, 2.6],
        (Tile::Warp8x8, Input::C64 | Input::C128) => [20.0, 40.0],
        (_, Input::C64 | Input::C128) => [30.0, 100.0],
        (Tile::Thread2x2, Input::F64) => [0.8, 1.2],
        (Tile::Thread2x2, _) => [0.8, 1.0],
        (Tile::Warp8x8, Input::F64) => [17.0, 15.0],
        (Tile::Warp8x8, _) => [17.0, 22.0],
        (Tile::Warp16x16, Input::F64) => [20.0, 48.0],
        (Tile::Warp16x16, Input::F32) => [20.0, 80.0],
        (Tile::Warp16x16, _) => [24.0, 32.0],
        (Tile::Warp24x24, Input::F64) => [35.0, 54.0],
        (Tile::Warp24x24, _) => [35.0, 66.0],
        (_, Input::F32) => [50.0, 100.0],
        _ => [55.0, 56.0],
    }
}

/// Sums of the products that two lists of indices name.
#[derive(Clone, Copy, Debug)]
pub struct IndexedBatch {
    /// No matrix spans more than 2³² elements.
    pub operands: Operands,
    /// Where the indices into A are, and those into B.
    pub lists: [u64; 2],
    /// The length of each list.
    pub terms: u32,
}

impl IndexedBatch {
    /// The tile that is estimated to be fastest if the sums are equally long.
    pub fn tile(&self, gpu: Gpu) -> Tile {
        /// The nanoseconds that a load of terms waits for the cache.
        const WAIT: f32 = 300.0;
        let Operands {
            input,
            shape,
            counts,
            ..
        } = self.operands;
        let ([m, n, k], sums) = (shape.mnk, counts[2] as f32);
        let time = |tile: &Tile| {
            let ([down, across], [once, mut each]) = (tile.counts(m, n), costs(*tile, input));
            // Threads that share no line with their neighbours read a sector for each element.
            let is_apart = (across == 1 && shape.inner_axis(0) == 1)
                || (down == 1 && shape.inner_axis(1) == 0);
            if tile.threads() == 1 && is_apart && k > 4 {
                each *= 3.0;
            }
            let loads = self.terms as f32 / sums * k.div_ceil(depth(*tile, input)) as f32;
            let turns = sums * down as f32 * across as f32 / gpu.multiprocessors.max(1) as f32;
            (turns * (once + loads * each) + loads * (WAIT + each)) as u64
        };
        let tiles = Tile::of_indexed(input, gpu.major).iter().copied();
        tiles.min_by_key(time).unwrap_or(Tile::Thread2x2)
    }

    /// The launch, unless it has more blocks than a grid can. `ends` is as in [`Indexed`].
    pub fn geometry(&self, tile: Tile, ends: u64) -> Option<Geometry<Indexed>> {
        let Operands {
            shape,
            addresses,
            steps,
            counts,
            scaling,
            ..
        } = self.operands;
        let tiles = tile.counts(shape.mnk[0], shape.mnk[1]);
        let all = u64::from(tiles[0] * tiles[1]) * u64::from(counts[2]);
        // A block stays until its longest sum is done, so where lengths vary it takes few.
        let threads = if ends == 0 { 128 } else { 64 };
        let blocks = i32::try_from(all.div_ceil((threads / tile.threads()).into())).ok()?;
        Some(Geometry {
            parameter: Indexed {
                scaling,
                addresses,
                steps,
                lists: self.lists,
                ends,
                counts,
                shape,
                tiles,
                unused: 0,
            },
            blocks: blocks.unsigned_abs(),
            threads,
            shared_bytes: 0,
        })
    }
}
