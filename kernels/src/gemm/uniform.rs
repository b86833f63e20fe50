//! The launch of the kernel for small products of one shape.

use bytemuck::{Pod, Zeroable};

use super::block::{Block, box_in};
use super::staging::{Access, Divisor, Operand, Source};
use super::{Geometry, Input, Levels, Scaling, Shape, Tile};

/// The most shared memory that a block takes, which leaves room for a second.
const MOST_SHARED_BYTES: u32 = 110 << 10;
/// The most elements of one product. A [`Divisor`] then splits the units of one matrix exactly. Those of several
/// are exact too, since each has at most half of the shared memory.
const MOST_ELEMENTS: u32 = (1_u32 << 31).isqrt();
/// The shared memory for one product's addresses.
const LIST_BYTES: u32 = 24;
/// What an operand needs besides its matrices, for alignment.
const SLACK: u32 = 32;
/// What a block should copy in one piece, where matrices interleave.
const PIECE_BYTES: u32 = 64;
/// The most bytes of an inner batch that a block takes whole for that reason.
const WHOLE_BYTES: u64 = 52 << 10;
/// A matrix that an inner batch shares counts as shared by at most so many products of a block.
const MOST_SHARERS: u64 = 8;

/// The first parameter of the uniform kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Uniform {
    /// How sums become elements of C.
    pub scaling: Scaling,
    /// The products of a whole block, and of the last along the level that blocks divide. That is the inner level if
    /// it has several blocks.
    pub products: [u32; 2],
    /// Those of a whole block along the inner level.
    pub inner_products: Divisor,
    /// The blocks along that level.
    pub inner_blocks: u32,
    /// The place of the last block along the level that blocks divide.
    pub last_block: u32,
    /// 1 if the table lists the products' addresses, and 0 if they are evenly spaced.
    pub listed: u32,
    /// As in [`Shape`].
    pub conjugates: u32,
    /// As in [`Shape`].
    pub mnk: [u32; 3],
    /// The place of a tile in [`Tile::UNIFORM`].
    pub tile: u32,
    /// The tiles in a column of C.
    pub tiles_down: u32,
    unused: u32,
    /// The tiles in C.
    pub tiles: Divisor,
    /// The tiles in a row of C.
    pub tiles_across: Divisor,
    /// The three operands, with A and B swapped if the kernel computes the transpose.
    pub operands: [Operand; 3],
}

/// What a launch depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Gpu {
    /// The major compute capability.
    pub major: u32,
    pub multiprocessors: u32,
    /// The most shared memory for a block.
    pub shared_bytes: u32,
}

impl Gpu {
    /// Whether it has the asynchronous copies and the tensor cores of the panel kernel.
    pub fn has_panels(self) -> bool {
        self.major >= 8
    }

    /// Whether its image of the uniform kernel multiplies `input` on the tensor cores.
    pub fn has_warp_tiles(self, input: Input) -> bool {
        self.major >= 8 && input.bytes() == 2
    }
}

/// Where the matrices of a batch are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spacing {
    /// As the [`Levels`] say.
    Even {
        /// The first product's addresses.
        first: [u64; 3],
    },
    /// In a table.
    Listed {
        /// Each operand's addresses, or-ed together.
        bits: [u64; 3],
    },
}

/// One or more products of one shape, whose C is not empty.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Batch {
    pub input: Input,
    pub shape: Shape,
    pub spacing: Spacing,
    /// A list has one level, with steps of 0.
    pub levels: Levels,
    pub scaling: Scaling,
}

impl Uniform {
    /// The most registers that a thread of the kernel has.
    pub fn registers(input: Input) -> u32 {
        match input.bytes() {
            16 => 128,
            8 => 80,
            _ => 64,
        }
    }
}

impl Batch {
    /// The launch, unless one product is too large for shared memory.
    pub fn geometry(&self, gpu: Gpu) -> Option<Geometry<Uniform>> {
        let mut shape = self.shape;
        let mut scaling = self.scaling;
        // An infinite alpha times an empty sum is still nothing.
        if scaling.alpha == Scaling::ZERO || shape.mnk[2] == 0 {
            (shape.mnk[2], scaling.alpha) = (0, Scaling::ZERO);
        }
        let shared_bytes = gpu.shared_bytes.min(MOST_SHARED_BYTES);
        let most_elements = (shared_bytes / self.input.bytes()).min(MOST_ELEMENTS);
        if shape.elements().iter().sum::<u64>() > most_elements.into() {
            return None;
        }
        // The tiles are wide.
        let swapped = shape.mnk[0] > shape.mnk[1];
        if swapped {
            shape = shape.transpose();
        }
        let sources = [0, 1, 2].map(|role| {
            self.source(
                &shape,
                role,
                if swapped && role < 2 { 1 - role } else { role },
            )
        });
        let for_each_multiprocessor =
            (self.levels.count()).div_ceil(gpu.multiprocessors.max(1).into());
        let has_warp_tiles =
            gpu.has_warp_tiles(self.input) && !sources.iter().any(Source::has_batch_innermost);
        let tile = Tile::cheapest(
            self.input,
            shape.mnk,
            has_warp_tiles,
            for_each_multiprocessor,
        );
        let [down, across] = tile.counts(shape.mnk[0], shape.mnk[1]);
        let threads_each = down * across * tile.threads();
        let room = Room {
            batch: self,
            sources,
            accesses: [[down, 1], [1, across], [down, across]].map(|block| Access {
                block: if tile.threads() == 1 { block } else { [8, 8] },
                matrices: 32_u32.div_ceil(threads_each),
            }),
            overreach: tile.overreach(self.input),
        };

        let bytes @ [common, bytes_each] = room.needs();
        let most = u64::from(shared_bytes.checked_sub(common)? / bytes_each.max(1));
        let mut most = Some(most.min(self.levels.count()) as u32).filter(|&most| most > 0)?;
        let block = Block::choose(bytes, threads_each, most, for_each_multiprocessor);
        // A whole inner batch of matrices that interleave is often one run.
        let [outer, inner] = self.levels.counts;
        let is_whole = outer > 1
            && sources.iter().any(Source::is_interleaved)
            && inner * u64::from(bytes_each) <= WHOLE_BYTES;
        let wanted = if is_whole {
            block.products.max(inner as u32)
        } else {
            block.products
        };
        // The needs are exact only for one level whose matrices do not interleave.
        let (products, mut operands, end) = loop {
            let products = room.products(wanted, most);
            let (operands, end) = room.lay_out(products);
            if end <= shared_bytes {
                break (products, operands, end);
            }
            most = Some(products[0][0] * products[0][1] / 2).filter(|&most| most > 0)?;
        };

        let blocks = [0, 1].map(|it| self.levels.counts[it].div_ceil(products[0][it].into()));
        let all = i32::try_from(blocks[0] * blocks[1]).ok()?;
        for operand in operands.iter_mut().filter(|_| !self.is_listed()) {
            let entry = usize::from(operand.entry);
            let elements = self.shape.elements()[entry].saturating_mul(self.levels.matrices(entry));
            operand.is_hot = self.input.is_hot(elements, all.unsigned_abs()).into();
        }
        let in_all = products.map(|[outer, inner]| outer * inner);
        Some(Geometry {
            parameter: Uniform {
                scaling,
                products: in_all,
                inner_products: Divisor::new(products[0][1]),
                inner_blocks: blocks[1] as u32,
                last_block: blocks[usize::from(blocks[1] > 1)] as u32 - 1,
                listed: self.is_listed().into(),
                conjugates: shape.conjugates,
                mnk: shape.mnk,
                tile: tile as u32,
                tiles_down: down,
                unused: 0,
                tiles: Divisor::new(down * across),
                tiles_across: Divisor::new(across),
                operands,
            },
            blocks: all.unsigned_abs(),
            threads: block.threads_for(in_all[0], threads_each),
            shared_bytes: end,
        })
    }

    fn is_listed(&self) -> bool {
        matches!(self.spacing, Spacing::Listed { .. })
    }

    /// Operand `role` of `shape`, which is operand `entry` of the batch.
    fn source(&self, shape: &Shape, role: usize, entry: usize) -> Source {
        let element_bytes = match role {
            2 => self.scaling.c_bytes,
            _ => self.input.bytes(),
        };
        let (address, listed_bits) = match self.spacing {
            Spacing::Even { first } => (first[entry], None),
            Spacing::Listed { bits } => (0, Some(bits[entry])),
        };
        Source {
            entry: entry as u16,
            extents: shape.extents()[role],
            strides: shape.strides[role],
            element_bytes,
            inner: shape.inner_axis(role),
            address,
            listed_bits,
            steps: self.levels.steps.map(|steps| steps[entry]),
        }
    }
}

/// A block's shared memory.
struct Room<'a> {
    batch: &'a Batch,
    sources: [Source; 3],
    accesses: [Access; 3],
    /// What a tile may read past the end of B.
    overreach: u32,
}

impl Room<'_> {
    fn list_bytes(&self) -> u32 {
        LIST_BYTES * u32::from(self.batch.is_listed())
    }

    /// About the bytes that it needs whatever the number of products, and for each.
    fn needs(&self) -> [u32; 2] {
        let (mut common, mut each) = (3 * SLACK + self.overreach, self.list_bytes());
        for (source, &access) in self.sources.iter().zip(&self.accesses) {
            let (operand, bytes) = Operand::new(source, access, [[1, 2]; 2], false);
            match operand.level_pitches {
                [0, 0] => common += bytes,
                [_, 0] => {
                    each += u64::from(bytes).div_ceil(self.batch.levels.counts[1].min(MOST_SHARERS))
                        as u32
                }
                [_, pitch] => each += pitch,
            }
        }
        [common, each]
    }

    /// The products of a whole block and of the last, along each level.
    fn products(&self, wanted: u32, most: u32) -> [[u32; 2]; 2] {
        let Levels { counts, steps } = self.batch.levels;
        // Matrices that interleave are copied together, so those of a block should make up whole sectors.
        let grain = |level: usize| {
            let interleaved = self
                .sources
                .iter()
                .filter(|it| it.is_interleaved() && it.steps[level] > 0);
            let bytes = interleaved.map(|it| it.steps[level] * u64::from(it.element_bytes));
            let grains = bytes.map(|bytes| {
                (16 >> (bytes | 16).trailing_zeros()).max(PIECE_BYTES >> bytes.ilog2().min(31))
            });
            grains.max().unwrap_or(1)
        };
        let is_far = |level: usize| steps[level].iter().any(|&step| step > u32::MAX.into());
        let whole = match [is_far(0), is_far(1)] {
            [_, true] => [1, 1],
            [true, _] => box_in(wanted, [1, counts[1]], [1, grain(1)], most),
            _ => box_in(wanted, counts, [grain(0), grain(1)], most),
        };
        [
            whole,
            [0, 1].map(|it| ((counts[it] - 1) % u64::from(whole[it])) as u32 + 1),
        ]
    }

    /// The operands, and the bytes that they take in all.
    fn lay_out(&self, products: [[u32; 2]; 2]) -> ([Operand; 3], u32) {
        let mut end = products[0][1] * self.list_bytes();
        let operands = [0, 1, 2].map(|role| {
            let source = &self.sources[role];
            let (mut operand, bytes) = Operand::new(
                source,
                self.accesses[role],
                products,
                source.is_interleaved(),
            );
            operand.offset = end.next_multiple_of(16);
            end += SLACK + bytes + if role == 1 { self.overreach } else { 0 };
            operand
        });
        (operands, end)
    }
}
