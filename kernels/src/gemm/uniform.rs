//! The launch of the kernel for small products of one shape.

use bytemuck::{Pod, Zeroable};

use super::staging::{Access, Divisor, Operand, Source};
use super::{Geometry, Input, MOST_THREADS, Scaling, Shape, Tile};

/// The most shared memory that a block takes, which leaves room for a second.
const MOST_SHARED_BYTES: u32 = 110 << 10;
/// The most elements of one product. A [`Divisor`] then splits the units of one matrix exactly. Those of several
/// are exact too, since each has at most half of the shared memory.
const MOST_ELEMENTS: u32 = (1_u32 << 31).isqrt();
/// The shared memory for one product's addresses.
const LIST_BYTES: u32 = 24;

/// The first parameter of the uniform kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Uniform {
    /// How sums become elements of C.
    pub scaling: Scaling,
    /// The products in the batch.
    pub count: u64,
    /// 1 if the table lists their addresses, and 0 if they are evenly spaced.
    pub listed: u32,
    /// The products of each block but the last.
    pub block_products: u32,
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
    /// Each matrix is a fixed number of elements after the one before.
    Even {
        /// The first product's addresses.
        first: [u64; 3],
        /// The distances.
        steps: [u32; 3],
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
    pub count: u64,
    pub scaling: Scaling,
}

impl Batch {
    /// The launch, unless one product is too large for shared memory.
    pub fn geometry(&self, gpu: Gpu) -> Option<Geometry<Uniform>> {
        let mut shape = self.shape;
        let mut scaling = self.scaling;
        // An infinite alpha times an empty sum is still nothing.
        if scaling.alpha == 0.0 || shape.mnk[2] == 0 {
            (shape.mnk[2], scaling.alpha) = (0, 0.0);
        }
        let shared_bytes = gpu.shared_bytes.min(MOST_SHARED_BYTES);
        let most_elements = (shared_bytes / self.input.bytes()).min(MOST_ELEMENTS);
        if shape.elements().iter().sum::<u64>() > most_elements.into() {
            return None;
        }
        let for_each_multiprocessor = self.count.div_ceil(gpu.multiprocessors.max(1).into());
        let tile = Tile::cheapest(
            self.input,
            shape.mnk,
            gpu.has_warp_tiles(self.input),
            for_each_multiprocessor,
        );
        // The tiles are wide.
        let swapped = shape.mnk[0] > shape.mnk[1];
        if swapped {
            shape = shape.transpose();
        }
        let [down, across] = tile.counts(shape.mnk[0], shape.mnk[1]);
        let threads_each = down * across * tile.threads();
        let mut operands = [0, 1, 2].map(|role| {
            let entry = if swapped && role < 2 { 1 - role } else { role };
            let access = Access {
                block: match tile.threads() {
                    1 => [[down, 1], [1, across], [down, across]][role],
                    _ => [8, 8],
                },
                spans_matrices: threads_each < 32,
            };
            Operand::new(self.source(&shape, role, entry), access)
        });

        let listed = matches!(self.spacing, Spacing::Listed { .. });
        let list_bytes = if listed { LIST_BYTES } else { 0 };
        let mut fixed = [0, 1, 2].map(|role| operands[role].fixed_bytes(shape.extents()[role]));
        fixed[1] += tile.overreach(self.input);
        let bytes_each = list_bytes + operands.iter().map(|it| it.matrix_pitch).sum::<u32>();
        let common = fixed.iter().sum();
        let most = u64::from(shared_bytes.checked_sub(common)? / bytes_each.max(1)).min(self.count);
        let most = Some(most as u32).filter(|&most| most > 0)?;
        let Block { threads, products } = Block::choose(
            [common, bytes_each],
            threads_each,
            most,
            for_each_multiprocessor,
        );

        let mut end = products * list_bytes;
        for (operand, fixed) in operands.iter_mut().zip(fixed) {
            operand.offset = end.next_multiple_of(16);
            end += fixed + products * operand.matrix_pitch;
        }
        let blocks = i32::try_from(self.count.div_ceil(products.into())).ok()?;
        Some(Geometry {
            parameter: Uniform {
                scaling,
                count: self.count,
                listed: listed.into(),
                block_products: products,
                mnk: shape.mnk,
                tile: tile as u32,
                tiles_down: down,
                unused: 0,
                tiles: Divisor::new(down * across),
                tiles_across: Divisor::new(across),
                operands,
            },
            blocks: blocks.unsigned_abs(),
            threads,
            shared_bytes: end,
        })
    }

    /// Operand `role` of `shape`, which is operand `entry` of the batch.
    fn source(&self, shape: &Shape, role: usize, entry: usize) -> Source {
        let element_bytes = match role {
            2 => self.scaling.c_bytes,
            _ => self.input.bytes(),
        };
        let (address, listed_bits, step) = match self.spacing {
            Spacing::Even { first, steps } => (first[entry], 0, Some(steps[entry])),
            Spacing::Listed { bits } => (0, bits[entry], None),
        };
        Source {
            entry: entry as u16,
            extents: shape.extents()[role],
            strides: shape.strides[role],
            element_bytes,
            inner: shape.inner_axis(role),
            address,
            listed_bits,
            step,
        }
    }
}

/// The size of a block.
#[derive(Clone, Copy)]
struct Block {
    threads: u32,
    products: u32,
}

impl Block {
    /// Small blocks overlap their loads, sums and stores best, so long as each has about 400 bytes
    /// a thread and its rounds of tiles are nearly full. One that first reads `common` bytes for all its
    /// products has to be large, to make up for that. The sizes come from a sweep on an H200.
    fn choose(
        [common, bytes_each]: [u32; 2],
        threads_each: u32,
        most: u32,
        for_each_multiprocessor: u64,
    ) -> Self {
        let sized = |threads: u32, bytes: u32| {
            let fitting = (bytes / bytes_each.max(1)).clamp(1, most);
            let in_full_rounds = fitting * threads_each / threads * threads / threads_each;
            let [fitting, fewer] =
                [fitting, in_full_rounds.max(1)].map(|products| Self { threads, products });
            match fewer.percent_busy(threads_each) > fitting.percent_busy(threads_each) {
                true => fewer,
                false => fitting,
            }
        };
        let small = sized(
            64,
            if bytes_each <= 128 {
                12 << 10
            } else {
                24 << 10
            },
        );
        let large = sized(128, 48 << 10);
        let is_fuller = large.percent_busy(threads_each) > small.percent_busy(threads_each) + 6;
        let block = if common > 12 << 10 {
            sized(MOST_THREADS, 48 << 10)
        } else if common > 4 << 10 || bytes_each > 5000 || is_fuller {
            large
        } else {
            small
        };

        // A batch that cannot fill the GPU is done soonest when it is spread thin.
        match u32::try_from(for_each_multiprocessor.div_ceil(4)) {
            Ok(products) if products < block.products || products == 1 => {
                let wanted = (products * threads_each).max(products * bytes_each / 64);
                // All its blocks must be resident at once.
                let most = if for_each_multiprocessor > 2 {
                    MOST_THREADS / 2
                } else {
                    MOST_THREADS
                };
                let threads = wanted.next_multiple_of(32).clamp(32, most);
                Self { threads, products }
            }
            _ => block,
        }
    }

    fn percent_busy(self, threads_each: u32) -> u32 {
        let wanted = self.products * threads_each;
        100 * wanted / wanted.next_multiple_of(self.threads)
    }
}
