//! Seeded products, which the explorer times and the exactness sweep checks.

mod choice;
mod families;
pub(crate) mod line;
#[cfg(test)]
mod tests;

use fastrand::Rng;

pub use self::choice::{Choice, Skew, terms_of};
pub use self::families::{FULL_BYTES, Family, NAMED};
use crate::data::log_uniform;
use crate::product::Product;

/// The type of A, B and C.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Type {
    F16,
    Bf16,
    F32,
    F64,
    C64,
    C128,
}

impl Type {
    /// Every type.
    pub const ALL: [Self; 6] = [
        Self::F16,
        Self::Bf16,
        Self::F32,
        Self::F64,
        Self::C64,
        Self::C128,
    ];

    /// Whether it is a pair of `f32` or of `f64`.
    pub fn is_complex(self) -> bool {
        matches!(self, Self::C64 | Self::C128)
    }

    /// The bytes of an element.
    pub fn size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 | Self::C64 => 8,
            Self::C128 => 16,
        }
    }
}

/// How a call gets its matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spacing {
    /// One product, through `gemm`.
    Single,
    /// Matrices that lie end to end.
    Even,
    /// As `Even`, with one matrix for all as A (0) or as B (1).
    Shared(usize),
    /// As `Even`, and each B is the memory of its A.
    Gram,
    /// The batch is the innermost axis of all three operands.
    Innermost,
    /// As `Even`, in every other element.
    Alternate,
    /// Two levels, as in `[batch, lines, heads, length]`. The inner has the choice's `each`.
    Heads,
    /// Two levels that lie end to end, with one A (0) or B (1) for each inner batch.
    InnerShared(usize),
    /// The same, with one inner batch of A or B for all.
    OuterShared(usize),
    /// Lists of matrices of one shape, in shuffled slots that start at multiples of 16 bytes.
    Listed,
    /// As `Listed`, but each product has its own m, n and k, up to the draw's.
    Mixed,
    /// As `Listed`, but each product has its own m, up to the draw's.
    MixedRows,
    /// `gemm_routed`, with m rows of x and as many matrices as the draw's count.
    Routed,
    /// `gemm_indexed`, with as many terms as the draw's count.
    Indexed,
}

impl Spacing {
    /// Whether the call walks lists of views.
    pub fn is_listed(self) -> bool {
        self == Self::Listed || self.is_mixed()
    }

    /// Whether indices on the device choose the matrices.
    pub fn has_indices(self) -> bool {
        matches!(self, Self::Routed | Self::Indexed)
    }

    /// Whether the batch has two levels.
    pub fn has_levels(self) -> bool {
        matches!(
            self,
            Self::Heads | Self::InnerShared(_) | Self::OuterShared(_)
        )
    }

    /// Whether cuBLAS has a call for matrices that lie so.
    pub fn suits_cublas(self) -> bool {
        !(self.has_levels()
            || self.has_indices()
            || matches!(self, Self::Innermost | Self::Alternate))
    }

    /// Whether the products differ in shape.
    pub fn is_mixed(self) -> bool {
        matches!(self, Self::Mixed | Self::MixedRows)
    }
}

/// One call, with an alpha of 1. It prints as a line that parses back to it:
/// `FAMILY TYPE MxNxK LAYOUTS beta=0|1 SPACING=COUNT [pad=A,B,C] [off=A,B,C] [each=N] [pool=N] [skew=SKEW] [seed=N]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    /// What it was drawn as.
    pub family: Family,
    /// The type of all three operands.
    pub element: Type,
    /// The shape of each product. Its starts are each operand's offset from an aligned address.
    pub product: Product,
    /// Whether beta is 1, and not 0.
    pub adds: bool,
    /// How the matrices lie.
    pub spacing: Spacing,
    /// The number of products.
    pub count: usize,
    /// What the indices are like, if the call has any.
    pub choice: Choice,
    /// Decides a list's order and its mixed shapes, or the indices. It is 0 for any other call.
    pub seed: u32,
}

impl Draw {
    /// The shape of each product, in order. All have the starts of [`product`](Self::product).
    pub fn shapes(self) -> impl Iterator<Item = Product> {
        let mut rng = Rng::with_seed(self.seed.into());
        let varying = match self.spacing {
            Spacing::Mixed => 3,
            Spacing::MixedRows => 1,
            _ => 0,
        };
        (0..self.count).map(move |_| {
            let mut product = self.product;
            for side in &mut product.mnk[..varying] {
                *side = log_uniform(&mut rng, 1, *side);
            }
            product
        })
    }

    /// The number of an operand's matrices. Routed rows count as a matrix of y for each of the fan-out.
    pub fn matrices(&self, operand: usize) -> usize {
        let Choice { each, pool, .. } = self.choice;
        match self.spacing {
            Spacing::Shared(shared) if shared == operand => 1,
            Spacing::InnerShared(shared) if shared == operand => self.count / each,
            Spacing::OuterShared(shared) if shared == operand => each,
            Spacing::Routed => [1, self.count, each][operand],
            Spacing::Indexed => [pool, pool, self.count.div_ceil(each)][operand],
            _ => self.count,
        }
    }

    /// For a call that is no list and has no indices: the first product as it lies, and the elements from one matrix of
    /// each operand to the next, along the outer level and the inner.
    pub fn placed(&self) -> (Product, [[usize; 2]; 3]) {
        let (mut first, inner) = (self.product, self.levels()[1]);
        let lengths = [0, 1, 2].map(|it| first.pitch(it));
        match self.spacing {
            Spacing::Innermost => first.across = self.count,
            Spacing::Alternate => first.across = 2,
            Spacing::Heads => {
                first.padding = [0, 1, 2].map(|it| first.padding[it] + (inner - 1) * lengths[it])
            }
            _ => {}
        }
        let steps = [0, 1, 2].map(|it| match (self.spacing, first.lens()[it]) {
            (Spacing::Shared(shared), _) if shared == it => [0, 0],
            (Spacing::InnerShared(shared), len) if shared == it => [len, 0],
            (Spacing::OuterShared(shared), len) if shared == it => [0, len],
            (Spacing::Innermost, _) => [0, 1],
            (Spacing::Heads, len) => [len, lengths[it]],
            (_, len) => [inner * len, len],
        });
        (first, steps)
    }

    /// The batches, and the products of each.
    pub fn levels(&self) -> [usize; 2] {
        let inner = if self.spacing.has_levels() {
            self.choice.each
        } else {
            self.count
        };
        [self.count / inner, inner]
    }

    /// The shape and the strides of an operand that is [placed](Self::placed).
    pub fn tensor(&self, operand: usize) -> [[usize; 4]; 2] {
        let (first, steps) = self.placed();
        [
            [self.levels(), first.shape(operand)],
            [steps[operand], first.strides(operand)],
        ]
        .map(bytemuck::cast)
    }

    /// The bytes that the call must move, and its multiplications. C counts twice if it is read,
    /// and padding does not count. Of routed rows' matrices only the chosen count, and each term of an indexed sum has its own, and two indices.
    pub fn work(&self) -> [usize; 2] {
        let of = |product: Product, [a, b, c]: [usize; 3], products: usize| {
            let [m, n, k] = product.mnk;
            let elements = a * m * k + b * k * n + c * m * n * (1 + usize::from(self.adds));
            [elements * self.element.size(), products * m * n * k]
        };
        let ([a, b, c], count) = ([0, 1, 2].map(|it| self.matrices(it)), self.count);
        match self.spacing {
            Spacing::Mixed | Spacing::MixedRows => {
                (self.shapes().map(|product| of(product, [1; 3], 1)))
                    .fold([0; 2], |sum, it| [sum[0] + it[0], sum[1] + it[1]])
            }
            Spacing::Routed => of(self.product, [a, self.chosen_matrices(), c], c),
            Spacing::Indexed => {
                let [bytes, multiplications] = of(self.product, [count, count, c], count);
                [bytes + 2 * count * size_of::<u32>(), multiplications]
            }
            Spacing::Gram => of(self.product, [a, 0, c], c),
            _ => of(self.product, [a, b, c], c),
        }
    }
}
