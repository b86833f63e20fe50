//! The launch of the panel kernel, for a given way of cutting the products up.

use bytemuck::{Pod, Zeroable};

use super::region::{Region, Window};
use super::{Divisor, Input, Levels, MOST_THREADS, Product, Scaling, Tile};

/// The chunks of terms that a block holds at once.
pub const STAGES: u32 = 3;

/// Where the panel kernel finds each product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    /// As the [`Levels`] say.
    Even,
    /// The table has the addresses of A, B and C.
    Addresses,
    /// The table has the addresses of B, A and C.
    SwappedAddresses,
    /// The table has a [`Product`] for each.
    Products,
}

/// The first parameter of the panel kernel. The grid has a column for each panel of each product, and a row for
/// each slice.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Panels {
    /// How sums become elements of C. With an alpha of zero, each k must be zero.
    pub scaling: Scaling,
    /// The first product, as far as the table does not give it.
    pub first: Product,
    /// If there are several slices, the address of a panel of sums for each block.
    pub partials: u64,
    /// The number of products, and their distances if they are evenly spaced.
    pub levels: Levels,
    /// The number of a [`Listing`].
    pub listing: u32,
    unused: u32,
    /// The rows and columns of a panel.
    pub panel: [u32; 2],
    /// The panels in a column and in a row of the largest C.
    pub panels: [u32; 2],
    /// The terms in a stage, which take a multiple of 16 bytes.
    pub chunk: u32,
    /// From one stage to the next.
    pub stage_bytes: u32,
    /// The tiles that a block works on at once, for each part of their sums.
    pub part_slots: Divisor,
    /// The terms that all parts take in one step.
    pub stride: Divisor,
    /// The blocks that share each sum.
    pub slices: u32,
    /// The terms of each.
    pub slice_terms: u32,
    /// 1 for the launch that adds the slices up, whose grid has a row for each 32 elements of a panel.
    /// 0 for the one that multiplies.
    pub collects: u32,
    /// Bit 0 for A and bit 1 for B, if all blocks read it, and it fits in the L1 cache.
    pub hot: u16,
    /// 1 if neighbouring threads take neighbouring terms of one tile, and 0 if they take neighbouring tiles.
    pub parts_first: u16,
    /// A and B in the first stage, and C.
    pub regions: [Region; 3],
}

/// How products are cut up among blocks and threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// What one thread or warp sums.
    pub tile: Tile,
    /// The rows and columns of C that a block takes.
    pub panel: [u32; 2],
    /// The threads of a block.
    pub threads: u32,
    /// The threads or warps that share each sum. If there are several, the block has some for each tile.
    pub parts: u32,
    /// The terms in a stage. If a block has more tiles than it takes at once, that is all of them.
    pub chunk: u32,
    /// The blocks that share each sum.
    pub slices: u32,
}

/// Products for the panel kernel, whose C is not empty. Every matrix [has lines](super::Shape::has_lines_along).
#[derive(Clone, Copy, Debug)]
pub struct PanelBatch {
    /// The type of A and B.
    pub input: Input,
    /// As in [`Panels`].
    pub scaling: Scaling,
    /// As in [`Panels`]. With [`Listing::Products`], it has the largest m, n and k.
    pub first: Product,
    /// The axis that each operand's lines run along.
    pub inner: [usize; 3],
    /// Where the products are.
    pub listing: Listing,
    /// As in [`Panels`].
    pub levels: Levels,
}

/// A launch of the panel kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PanelGeometry {
    /// The kernel's first parameter.
    pub parameter: Panels,
    /// Which kernel it is.
    pub tile: Tile,
    /// The columns and rows of the grid.
    pub grid: [u32; 2],
    /// The threads of a block.
    pub threads: u32,
    /// Its dynamic shared memory.
    pub shared_bytes: u32,
}

impl PanelBatch {
    /// The elements from one line of an operand to the next, unless that differs between products.
    #[inline]
    pub fn line_step(&self, operand: usize) -> Option<u32> {
        let strides = self.first.shape.strides[operand];
        (self.listing != Listing::Products).then_some(strides[1 - self.inner[operand]])
    }

    /// The size of an operand's elements.
    #[inline]
    pub fn element_bytes(&self, operand: usize) -> u32 {
        match operand {
            2 => self.scaling.c_bytes,
            _ => self.input.bytes(),
        }
    }

    /// The launch that multiplies, unless no grid is that large. A stage and a panel of `cut` must each be
    /// smaller than a few MiB.
    pub fn geometry(&self, cut: Cut) -> Option<PanelGeometry> {
        let ([m, n, k], [rows, columns]) = (self.first.shape.mnk, cut.panel);
        let Cut {
            tile,
            parts,
            chunk,
            slices,
            ..
        } = cut;
        let panels = [m.div_ceil(rows), n.div_ceil(columns)];
        let blocks =
            (u64::from(panels[0]) * u64::from(panels[1])).checked_mul(self.levels.count())?;
        let blocks = i32::try_from(blocks).ok()?.unsigned_abs();
        let [down, across] = tile.counts(rows, columns);
        let part_slots = (cut.threads / tile.threads() / parts).min(down * across);
        let slice_terms = k.div_ceil(slices).max(1).next_multiple_of(chunk);

        // Neighbouring threads should read neighbouring elements.
        let parts_first = self.inner[0] == 1 && (self.inner[1] == 0 || across == 1);
        let (terms, tiles) = match parts_first {
            true => (parts.min(32), 32_u32.div_ceil(parts)),
            false => (32_u32.div_ceil(part_slots).min(parts), 32),
        };
        let [at_once, wide, deep] = match tile.threads() {
            1 => [tiles.div_ceil(across).min(down), across.min(tiles), terms],
            _ => [8, 8, tile.terms(self.input).min(8)],
        };
        let accesses = [[at_once, deep], [deep, wide], [at_once, wide]];
        let extents = [[rows, chunk.min(k)], [chunk.min(k), columns], cut.panel];
        let [(a, a_bytes), (mut b, b_bytes), (mut c, c_bytes)] = [0, 1, 2].map(|operand| {
            Region::new(Window {
                extents: extents[operand],
                inner: self.inner[operand],
                step: self.line_step(operand),
                element_bytes: self.element_bytes(operand),
                access: accesses[operand],
                is_output: operand == 2,
            })
        });
        b.offset = a_bytes;
        let stage_bytes = a_bytes + b_bytes + tile.overreach(self.input);
        let ring = stage_bytes * k.min(slice_terms).div_ceil(chunk).clamp(1, STAGES);
        // Results take the place of the stages, unless those are still in use when C is.
        let results = if parts > 1 || slices > 1 {
            parts * rows * columns * self.input.sum_bytes()
        } else {
            if self.scaling.reads_c != 0 || down * across > part_slots {
                c.offset = ring;
            }
            c.offset + c_bytes
        };

        let is_hot = |operand: usize| {
            let elements =
                self.first.shape.elements()[operand].saturating_mul(self.levels.matrices(operand));
            u16::from(self.listing == Listing::Even && self.input.is_hot(elements, blocks))
        };
        Some(PanelGeometry {
            parameter: Panels {
                scaling: self.scaling,
                first: self.first,
                partials: 0,
                levels: self.levels,
                listing: self.listing as u32,
                unused: 0,
                panel: cut.panel,
                panels,
                chunk,
                stage_bytes,
                part_slots: Divisor::new(part_slots),
                stride: Divisor::new(parts * tile.terms(self.input)),
                slices,
                slice_terms,
                collects: 0,
                hot: is_hot(0) | is_hot(1) << 1,
                parts_first: parts_first.into(),
                regions: [a, b, c],
            },
            tile,
            grid: [blocks, slices],
            threads: cut.threads,
            shared_bytes: ring.max(results),
        })
    }
}

impl PanelGeometry {
    /// The partial sums that [`Panels::partials`] needs room for.
    pub fn partial_sums(&self) -> u64 {
        let ([blocks, slices], [rows, columns]) = (self.grid, self.parameter.panel);
        match slices {
            1 => 0,
            _ => u64::from(blocks) * u64::from(slices) * u64::from(rows * columns),
        }
    }

    /// The launch that must follow this one, if it has several slices.
    pub fn collection(&self) -> Option<Self> {
        let ([blocks, slices], [rows, columns]) = (self.grid, self.parameter.panel);
        (slices > 1).then(|| Self {
            parameter: Panels {
                collects: 1,
                ..self.parameter
            },
            tile: self.tile,
            grid: [blocks, (rows * columns).div_ceil(32)],
            threads: (32 * slices).min(MOST_THREADS),
            shared_bytes: MOST_THREADS * self.parameter.scaling.c_bytes.max(4),
        })
    }
}
