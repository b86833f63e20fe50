//! The launch of the kernel for routed rows, and the choice of its sheet.

use bytemuck::{Pod, Zeroable};

use super::staging::WIDEST;
use super::{Geometry, Gpu, Input, Operands, Scaling, Sort};

const STAGES: u32 = 3;

/// The part of the result that one block computes. All that a GPU has for a type give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sheet {
    /// Makes many blocks of little work.
    Thin,
    /// The same on the tensor cores, with twice the terms in a stage.
    Deep,
    /// Streams the weights past a few rows.
    Wide,
    /// For many rows to a matrix, on the tensor cores.
    Square,
}

impl Sheet {
    /// The threads of a block.
    pub const THREADS: u32 = 128;

    /// Those that a GPU of this major compute capability has for `input`.
    pub fn all(input: Input, major: u32) -> &'static [Self] {
        match (major, input.bytes()) {
            (..8, _) => &[Self::Thin],
            (_, 2) => &[Self::Deep, Self::Wide, Self::Square],
            _ => &[Self::Thin, Self::Wide],
        }
    }

    /// Its rows, its columns, and the bytes that a stage has of each.
    pub fn extents(self) -> [u32; 3] {
        match self {
            Self::Thin => [16, 32, 256],
            Self::Deep => [16, 32, 512],
            Self::Wide => [32, 128, 128],
            Self::Square => [128, 128, 128],
        }
    }

    /// The shared memory of a block, for sums of `k` terms: two addresses for each row, and then the stages, which
    /// the finished sums replace.
    pub fn shared_bytes(self, input: Input, k: u32) -> u32 {
        let [rows, columns, line] = self.extents();
        let stages = k.div_ceil(line / input.bytes()).min(STAGES);
        let sums = rows * (columns + 8) * input.sum_bytes();
        16 * rows + sums.max(stages * (rows + columns) * line)
    }

    /// The nanoseconds of a block with so many rows, fitted to an H200: what it takes of a busy multiprocessor, first
    /// once and then for each term, and what a term takes where the block is alone.
    fn costs(self, input: Input, rows: f32, major: u32) -> [f32; 3] {
        let words = input.bytes() as f32 / 4.0;
        match self {
            Self::Thin => [700.0, (3.6 + 0.2 * rows) * words, 11.0 * words],
            Self::Deep => [700.0, 1.5, 2.7],
            Self::Wide if input.bytes() > 2 => [1100.0, 30.0 * words, 42.0 * words],
            Self::Wide => [1100.0, 4.0 + rows / 32.0, 7.5],
            Self::Square => {
                let for_each_row = if major == 9 { 0.03 } else { 0.06 };
                let term = 4.5 + for_each_row * rows;
                [1700.0 + 18.0 * rows, term, 4.0 + term]
            }
        }
    }
}

/// The parameter of the routed kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Routed {
    /// How sums become elements of y.
    pub scaling: Scaling,
    /// Where x, the weights and y start.
    pub addresses: [u64; 3],
    /// The [`total`](Sort::total), the [`tiles`](Sort::tiles) and the [`order`](Sort::order) of the sort.
    pub sorted: [u64; 3],
    /// From one matrix of weights to the next.
    pub matrix_step: u64,
    /// As in [`Shape`](super::Shape).
    pub strides: [[u32; 2]; 3],
    /// The columns of y.
    pub n: u32,
    /// The length of each sum.
    pub k: u32,
    /// The rows of y for each row of x.
    pub fan_out: u32,
    /// The number of matrices.
    pub matrices: u32,
    /// The tiles that the grid has blocks for.
    pub most_tiles: u32,
    /// The sheets across y. With none, the kernel does nothing.
    pub bands: u32,
    /// 1 for each operand whose lines are neighbouring elements, and start aligned: to 16 bytes, or in y to as many
    /// elements as there are sums in 16 bytes.
    pub is_wide: [u8; 3],
    /// 1 if the lines of the weights are columns, and 0 if they are rows, as those of x and y are.
    pub has_columns: u8,
    unused: u32,
}

/// Rows, each times the matrix that its id names.
#[derive(Clone, Copy, Debug)]
pub struct RoutedBatch {
    /// A and C are x and y, one matrix each, and m is the rows of y.
    pub operands: Operands,
    /// Where the ids are.
    pub ids: u64,
    /// The rows of y for each row of x.
    pub fan_out: u32,
}

impl RoutedBatch {
    /// The sheet that is estimated to be fastest if the rows are spread evenly. Other routings read fewer weights.
    pub fn sheet(&self, gpu: Gpu) -> Sheet {
        let Operands {
            input,
            shape,
            counts,
            ..
        } = self.operands;
        let ([rows, n, k], matrices) = (shape.mnk, counts[1].max(1) as f32);
        // A little under the expected number of matrices that get a row.
        let used = (rows as f32 * matrices / (rows as f32 + matrices / 2.0))
            .min(matrices)
            .min(rows as f32);
        let time = |sheet: &Sheet| {
            let [height, width, line] = sheet.extents();
            let tiles = used.max(rows as f32 / height as f32 + used / 2.0);
            let [once, busy, alone] = sheet.costs(input, rows as f32 / tiles, gpu.major);
            let terms = k.next_multiple_of(line / input.bytes()) as f32;
            let turns = tiles * n.div_ceil(width) as f32 / gpu.multiprocessors.max(1) as f32;
            (turns * (once + terms * busy)).max(once + terms * alone) as u64
        };
        let sheets = Sheet::all(input, gpu.major).iter().copied();
        let fits = |sheet: &Sheet| sheet.shared_bytes(input, k) <= gpu.shared_bytes;
        sheets
            .filter(fits)
            .min_by_key(time)
            .unwrap_or(Sheet::all(input, gpu.major)[0])
    }

    /// The sort that comes first, and the bytes that it needs at `scratch`, which is a multiple of 8.
    pub fn sort(&self, sheet: Sheet, scratch: u64) -> (Sort, u64) {
        let (rows, matrices) = (self.operands.shape.mnk[0], self.operands.counts[1]);
        Sort::new(self.ids, rows, matrices, sheet.extents()[0], scratch)
    }

    /// The launch that follows `sort`, unless it has more blocks than a grid can.
    pub fn geometry(&self, sheet: Sheet, sort: &Sort) -> Option<Geometry<Routed>> {
        let Operands {
            input,
            shape,
            addresses,
            steps,
            counts,
            scaling,
        } = self.operands;
        let ([_, n, k], weights_axis) = (shape.mnk, shape.inner_axis(1));
        let is_wide = |operand: usize, axis: usize, size: u32, unit: u32| {
            let (extents, strides) = (shape.extents()[operand], shape.strides[operand]);
            // The copies that zero the terms past k have the addresses of further rows of weights, even if there is one.
            let has_next = extents[1 - axis] > 1 || (operand, axis) == (1, 1);
            let between = if has_next { strides[1 - axis] } else { 0 };
            let bits = addresses[operand]
                | (steps[operand] | u64::from(between)).wrapping_mul(size.into());
            u8::from(strides[axis] == 1 && bits.is_multiple_of(unit.into()))
        };
        let piece = WIDEST / input.sum_bytes() * scaling.c_bytes;
        let (most_tiles, bands) = (sort.most_tiles(), n.div_ceil(sheet.extents()[1]));
        let blocks = i32::try_from(u64::from(most_tiles) * u64::from(bands)).ok()?;
        Some(Geometry {
            parameter: Routed {
                scaling,
                addresses,
                sorted: [sort.total, sort.tiles, sort.order],
                matrix_step: steps[1],
                strides: shape.strides,
                n,
                k,
                fan_out: self.fan_out,
                matrices: counts[1],
                most_tiles,
                bands,
                is_wide: [
                    is_wide(0, 1, input.bytes(), WIDEST),
                    is_wide(1, weights_axis, input.bytes(), WIDEST),
                    is_wide(2, 1, scaling.c_bytes, piece),
                ],
                has_columns: (weights_axis == 0).into(),
                unused: 0,
            },
            blocks: blocks.unsigned_abs(),
            threads: Sheet::THREADS,
            shared_bytes: sheet.shared_bytes(input, k),
        })
    }
}
