//! The product kernels, as PTX, and their parameters.
//!
//! This is an agreement between `cuda-copy` and `cuda-sim` of the same version, and no part of the
//! stable interface.
//!
//! | Kernel | Parameters | Does |
//! |---|---|---|
//! | [`Kind::Uniform`] | [`Uniform`], [`Table`] of `[u64; 3]` | small products of one shape |
//! | [`Kind::Panels`] | [`Panels`], [`Table`] as its [`Listing`] says | a panel of a product of any size in each block |
//! | [`Kind::Mixed`] | [`Scaling`], [`Table`] of [`Product`] | a product of any shape in each block |
//! | [`Kind::Repack`] | [`Table`] of [`Repack`] | a strided copy in each column of the grid |
//! | [`Kind::Tables`] | [`Tables`] | writes cuBLAS's pointer tables for a batch of two levels |
//! | [`Kind::Sort`] | [`Sort`] | sorts rows by their ids, for the next kernel |
//! | [`Kind::Routed`] | [`Routed`] | rows times the matrices that their ids name |
//! | [`Kind::Ends`] | [`Ends`] | makes the ends of sums ascend, for the next kernel |
//! | [`Kind::Indexed`] | [`Indexed`] | sums of the products that two lists of indices name |
//!
//! Arrays are in the order A, B, C, and strides count elements. Blocks have one dimension, and a
//! multiple of 32 threads up to [`Kind::most_threads`].

mod block;
mod images;
mod indexed;
mod levels;
mod panels;
mod region;
mod routed;
mod sort;
mod staging;
mod tile;
mod uniform;

use core::hash::{Hash, Hasher};

use bytemuck::{Pod, Zeroable};

pub use self::images::{IMAGES, Image, Input, Kind};
pub use self::indexed::{Ends, Indexed, IndexedBatch};
pub use self::levels::{Levels, Tables};
pub use self::panels::{Cut, Listing, PanelBatch, PanelGeometry, Panels, STAGES};
pub use self::region::Region;
pub use self::routed::{Routed, RoutedBatch, Sheet};
pub use self::sort::{Phase, Sort};
pub use self::staging::{Division, Divisor, Operand};
pub use self::tile::Tile;
pub use self::uniform::{Batch, Gpu, Spacing, Uniform};

/// The most threads in a block of the kernels that multiply or repack.
pub const MOST_THREADS: u32 = 256;
/// The most threads in a block of the two kernels that prepare indices.
const MOST_INDEX_THREADS: u32 = 1024;

/// A launch whose grid has one dimension.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Geometry<P> {
    /// The kernel's first parameter.
    pub parameter: P,
    /// The blocks that share the work out.
    pub blocks: u32,
    /// The threads of a block.
    pub threads: u32,
    /// Its dynamic shared memory.
    pub shared_bytes: u32,
}

/// The operands of products whose factors indices on the device choose.
#[derive(Clone, Copy, Debug)]
pub struct Operands {
    /// The type of A and B.
    pub input: Input,
    /// That of each product. Its C is not empty.
    pub shape: Shape,
    /// Where each operand's first matrix starts.
    pub addresses: [u64; 3],
    /// From one matrix to the next, or 0 if there is no second.
    pub steps: [u64; 3],
    /// Each operand's matrices.
    pub counts: [u32; 3],
    /// How sums become elements of C. If there is nothing to sum, k and alpha must both be zero.
    pub scaling: Scaling,
}

/// The sizes and strides of one product, and which of its factors count as their conjugates.
#[repr(C)]
#[derive(Clone, Copy, Debug, Eq, Pod, Zeroable)]
pub struct Shape {
    /// C is m × n, and k is the length of each sum.
    pub mnk: [u32; 3],
    /// From one row to the next, and from one column to the next.
    pub strides: [[u32; 2]; 3],
    /// Bit 0 for A and bit 1 for B. It is 0 for real types.
    pub conjugates: u32,
}

// Every product of a list is compared. The derived form would store it, and then stall on loading it
// in wider words.
impl PartialEq for Shape {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let ([m, n, k], [a, b, c]) = (self.mnk, self.strides);
        let differences =
            |[down, across]: [u32; 2], theirs: [u32; 2]| (down ^ theirs[0]) | (across ^ theirs[1]);
        let sizes = (m ^ other.mnk[0]) | (n ^ other.mnk[1]) | (k ^ other.mnk[2]);
        let [x, y, z] = other.strides;
        let strides = differences(a, x) | differences(b, y) | differences(c, z);
        sizes | strides | (self.conjugates ^ other.conjugates) == 0
    }
}

impl Hash for Shape {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(bytemuck::bytes_of(self));
    }
}

impl Shape {
    /// A product with no conjugate.
    #[inline]
    pub fn new(mnk: [u32; 3], strides: [[u32; 2]; 3]) -> Self {
        Self {
            mnk,
            strides,
            conjugates: 0,
        }
    }

    /// Whether an operand counts as its conjugate.
    #[inline]
    pub fn is_conjugated(&self, operand: usize) -> bool {
        self.conjugates >> operand & 1 != 0
    }

    /// The rows and columns of each operand.
    #[inline]
    pub fn extents(&self) -> [[u32; 2]; 3] {
        let [m, n, k] = self.mnk;
        [[m, k], [k, n], [m, n]]
    }

    /// The elements of each operand.
    #[inline]
    pub fn elements(&self) -> [u64; 3] {
        let (m, n, k) = (
            u64::from(self.mnk[0]),
            u64::from(self.mnk[1]),
            u64::from(self.mnk[2]),
        );
        [m * k, k * n, m * n]
    }

    /// The axis along which an operand's elements are closest together, without being the same.
    pub fn inner_axis(&self, operand: usize) -> usize {
        let (extents, strides) = (self.extents()[operand], self.strides[operand]);
        let distance = |axis: usize| (extents[axis] <= 1, strides[axis].wrapping_sub(1));
        usize::from(distance(1) <= distance(0))
    }

    /// Whether an operand is lines of neighbouring elements that run along `axis`, and do not overlap.
    #[inline]
    pub fn has_lines_along(&self, operand: usize, axis: usize) -> bool {
        let (extents, strides) = (self.extents()[operand], self.strides[operand]);
        (extents[axis] <= 1 || strides[axis] == 1)
            && (extents[1 - axis] <= 1 || strides[1 - axis] >= extents[axis])
    }

    /// The axis of an operand's lines, if it has any. A vector's is the longer, where it can be.
    pub fn line_axis(&self, operand: usize) -> Option<usize> {
        let inner = self.inner_axis(operand);
        ([inner, 1 - inner].into_iter()).find(|&axis| self.has_lines_along(operand, axis))
    }

    /// The same product as Cᵀ = Bᵀ × Aᵀ.
    #[inline]
    #[must_use]
    pub fn transpose(&self) -> Self {
        let ([m, n, k], [a, b, c]) = (self.mnk, self.strides);
        Self {
            mnk: [n, m, k],
            strides: [[b[1], b[0]], [a[1], a[0]], [c[1], c[0]]],
            conjugates: self.conjugates >> 1 | (self.conjugates & 1) << 1,
        }
    }
}

/// One product: an entry of a table of many shapes. In the mixed kernel, neighbouring threads take
/// neighbouring columns.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Product {
    /// Where each matrix starts.
    pub addresses: [u64; 3],
    /// Its sizes and strides.
    pub shape: Shape,
}

impl Product {
    /// A product of `shape` at `addresses`.
    #[inline]
    pub fn new(shape: Shape, addresses: [u64; 3]) -> Self {
        Self { addresses, shape }
    }

    /// The same product as Cᵀ = Bᵀ × Aᵀ.
    #[inline]
    #[must_use]
    pub fn transpose(&self) -> Self {
        let [a, b, c] = self.addresses;
        Self::new(self.shape.transpose(), [b, a, c])
    }

    /// The threads that the mixed kernel can keep busy with it.
    #[inline]
    pub fn threads(&self) -> u32 {
        let [m, n, _] = self.shape.mnk;
        m.div_ceil(4).saturating_mul(n.div_ceil(4))
    }
}

/// How sums become elements of C. With an alpha of zero, A and B are not read.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Scaling {
    /// What each sum is multiplied by, as its real and its imaginary part. The type of the sums must hold it exactly.
    pub alpha: [f64; 2],
    /// The same for each element of C.
    pub beta: [f64; 2],
    /// 1 if C is read, and 0 if not.
    pub reads_c: u32,
    /// The size of an element of C, whose type is that of the inputs or of their sums.
    pub c_bytes: u32,
}

impl Scaling {
    /// A scalar of zero.
    pub const ZERO: [f64; 2] = [0.0; 2];
    /// A scalar of one.
    pub const ONE: [f64; 2] = [1.0, 0.0];

    /// With a beta of zero, of either sign, C is not read.
    pub fn new(alpha: [f64; 2], beta: [f64; 2], c_bytes: u32) -> Self {
        Self {
            alpha,
            beta,
            reads_c: (beta != Self::ZERO).into(),
            c_bytes,
        }
    }

    /// The same with real scalars.
    pub fn real(alpha: f64, beta: f64, c_bytes: u32) -> Self {
        Self::new([alpha, 0.0], [beta, 0.0], c_bytes)
    }
}

/// One side of a [`Repack`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Place {
    /// Where the first element is.
    pub address: u64,
    /// The stride along each axis.
    pub steps: [u32; 3],
    unused: u32,
}

impl Place {
    /// Elements from `address` on, `steps` apart.
    pub fn new(address: u64, steps: [u32; 3]) -> Self {
        Self {
            address,
            steps,
            unused: 0,
        }
    }
}

/// A copy of matrices from one set of strides to another: an entry of the repacking kernel's table.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Repack {
    /// The elements that are written.
    pub to: Place,
    /// The elements that are read.
    pub from: Place,
    /// The number of matrices, of lines in each, and of elements in a line.
    pub extents: [u32; 3],
    /// The size of an element: 2, 4, 8 or 16.
    pub element_bytes: u16,
    /// 1 if the elements are complex, and become their conjugates. 0 if not.
    pub conjugates: u16,
}

impl Repack {
    /// The warps that the kernel can keep busy with it.
    pub fn warps(&self) -> u64 {
        let [matrices, lines, length] = self.extents;
        (u64::from(matrices) * u64::from(lines)).saturating_mul(length.div_ceil(256).into())
    }
}

/// A kernel's table. A short one travels in the launch's own parameters.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Table {
    /// Where the entries are, or 0 if they are in `words`.
    pub address: u64,
    /// The entries of a short table.
    pub words: [u64; Table::WORDS],
}

impl Table {
    /// The most words of a table in the parameters. They could take 4 KB, but every launch pays for
    /// all of them: about 1 µs for each of the first two KB, and twice that beyond.
    pub const WORDS: usize = 192;

    /// The table at `address`.
    #[inline]
    pub fn at(address: u64) -> Self {
        Self {
            address,
            ..Self::zeroed()
        }
    }

    /// The table that holds `words` itself, if they fit.
    #[inline]
    pub fn holding(words: &[u64]) -> Option<Self> {
        let mut table = Self::zeroed();
        table.words.get_mut(..words.len())?.copy_from_slice(words);
        Some(table)
    }
}

const _: () = assert!(size_of::<Uniform>() + size_of::<Table>() <= 4096);
