//! The launches that sort routed rows into tiles, and their scratch memory.

use bytemuck::{Pod, Zeroable};

use super::{Geometry, MOST_INDEX_THREADS};

/// What a launch of the sort does. It is either `All`, or the other four in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Everything, in one block that counts in shared memory.
    All,
    /// Zeroes the counts and the total.
    Clear,
    /// Reads the ids, and gives each row a rank among those of its matrix.
    Count,
    /// Gives each matrix its tiles.
    Reserve,
    /// Writes the order and the tiles.
    Place,
}

/// The parameter of the sort. Its addresses are those of arrays of `u32`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Sort {
    /// The id of each row. One that is out of range counts as `matrices`.
    pub ids: u64,
    /// The result: the number of tiles.
    pub total: u64,
    /// The result: each tile's id, and its number of rows.
    pub tiles: u64,
    /// The result: each tile's rows, with room for a full tile.
    pub order: u64,
    /// Between phases: the rows of each id.
    pub counts: u64,
    /// Between phases: the first tile of each id.
    pub starts: u64,
    /// Between phases: each row's id and rank.
    pub ranks: u64,
    /// The number of rows. With none, the kernel does nothing.
    pub rows: u32,
    /// The number of matrices.
    pub matrices: u32,
    /// The rows of a full tile, as a power of two.
    pub tile_shift: u32,
    /// A [`Phase`].
    pub phase: u32,
}

impl Sort {
    /// The rows of one thread.
    pub const ITEMS: u32 = 4;
    /// The ids that a block can count in shared memory, the one for no matrix included.
    pub const NEAR_COUNTS: u32 = 4096;

    /// The sort of `rows` ids, of which there is at least one, and the bytes that it needs at `scratch`. That is a
    /// multiple of 8.
    pub(super) fn new(
        ids: u64,
        rows: u32,
        matrices: u32,
        height: u32,
        scratch: u64,
    ) -> (Self, u64) {
        let mut sort = Self {
            ids,
            rows,
            matrices,
            tile_shift: height.ilog2(),
            ..Self::zeroed()
        };
        let (tiles, mut end) = (u64::from(sort.most_tiles()), scratch);
        let mut take = |words: u64| {
            let start = end;
            end += 4 * words.next_multiple_of(2);
            start
        };
        (sort.total, sort.tiles) = (take(1), take(2 * tiles));
        sort.order = take(tiles * u64::from(height));
        if !sort.fits_one_block() {
            let ids = u64::from(matrices) + 1;
            (sort.counts, sort.starts) = (take(ids), take(ids));
            sort.ranks = take(2 * u64::from(rows));
        }
        (sort, end - scratch)
    }

    /// The most tiles that any ids come to: each id's first row opens one, and other rows do when they fill one.
    pub fn most_tiles(&self) -> u32 {
        let ids = self.rows.min(self.matrices + 1);
        ids + ((self.rows - ids) >> self.tile_shift)
    }

    fn fits_one_block(&self) -> bool {
        self.rows <= Self::ITEMS * MOST_INDEX_THREADS && self.matrices < Self::NEAR_COUNTS
    }

    /// Its launches, in order.
    pub fn launches(self) -> impl Iterator<Item = Geometry<Self>> {
        let phases: &[Phase] = match self.fits_one_block() {
            true => &[Phase::All],
            false => &[Phase::Clear, Phase::Count, Phase::Reserve, Phase::Place],
        };
        phases.iter().map(move |&phase| {
            let ids = self.matrices + 1;
            // Small blocks spread the rows over the GPU, until there are so many that their atomics collide.
            let for_rows = (self.rows / 256).clamp(256, MOST_INDEX_THREADS) & !31;
            let (blocks, threads) = match phase {
                Phase::All => {
                    let wanted = self.rows.max(ids).next_multiple_of(32);
                    (1, wanted.min(MOST_INDEX_THREADS))
                }
                Phase::Clear | Phase::Reserve => (ids.div_ceil(256), 256),
                Phase::Count | Phase::Place => {
                    (self.rows.div_ceil(Self::ITEMS * for_rows), for_rows)
                }
            };
            Geometry {
                parameter: Self {
                    phase: phase as u32,
                    ..self
                },
                blocks,
                threads,
                shared_bytes: 0,
            }
        })
    }
}
