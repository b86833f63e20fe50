//! The families of calls, and how each is drawn.

use fastrand::Rng;

use super::{Choice, Draw, Skew, Spacing, Type};
use crate::data::log_uniform;
use crate::data::{MIB, pick};
use crate::product::Product;

/// What the largest operand fills in a draw that is timed.
pub const FULL_BYTES: usize = 128 * MIB;
/// The most products of a batch, and the most rows of a tall product.
const MOST: usize = 4 << 20;

/// The calls of [`Family::Named`], at [`FULL_BYTES`].
pub const NAMED: [&str; 10] = [
    "named bf16 1x824x1816 nn beta=0 listed=44",
    "named f16 33554432x2x1 nn beta=0 gemm=1",
    "named f32 1x1x97 nn beta=0 even=691843",
    "named f16 1x1x1024 nn beta=0 even=131072",
    "named f16 1x1x1024 nt beta=0 even=131072",
    "named f32 106x105x12 nn beta=0 listed=1024",
    "named c64 3x3x3 nn beta=0 even=4000000",
    "named c64 3x3x3 nc beta=0 even=4000000",
    "named c64 8x8x64 nc beta=0 gram=65536",
    "named f32 3x3x3 nn beta=0 innermost=1000000",
];

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// Even batches with sides of 1 to 32.
    Small,
    /// Even batches with sides of 8 to 128.
    Medium,
    /// Even batches with m and n up to 16, and k from 64 to 8,192.
    Long,
    /// One product with a long m or a long n, and other sides up to 32.
    Tall,
    /// 4 to 256 listed products of 1 to 8 rows, with n and k multiples of 8 from 128 to 4,096.
    Experts,
    /// 1,024 listed products with sides of 8 to 128.
    Listed,
    /// Even batches with sides of 1 to 256, and one A or one B for all.
    Shared,
    /// 16 to 4,096 listed products: each with its own sides up to 128, or experts with 1 to 64 rows each.
    Mixed,
    /// One of the first four, with 1 to 16 elements of padding behind each line.
    Padded,
    /// One of the first six, with operands that start 1 to 7 elements off a multiple of 16 bytes.
    Offset,
    /// 1 to 64 even products with m and n up to 512, and k up to 65,536.
    Few,
    /// The fixed calls of [`NAMED`], in turn.
    Named,
    /// 1 to 8,192 rows of x, each routed to up to 8 of 2 to 1,024 matrices, with n and k from 16 to 4,096. In seven
    /// draws of eight, those are multiples of 8.
    Routed,
    /// The same, with most matrices idle, with one that gets every row, or by Zipf's law.
    Skewed,
    /// Indexed sums with sides of 1 to 32, and 1 to 64 terms on average. In one draw of four, most sums are empty.
    Indexed,
    /// `Small` in the complex types, with either input conjugated or not.
    Complex,
    /// The same for one of the next seven families, or for `Few` or `Indexed`.
    ComplexOthers,
    /// Sides of 1 to 32 in two levels, of which the inner has 2 to 64 products: heads, or an input that one level shares.
    Levels,
    /// Sides of 1 to 32 with the batch innermost, or in every other element.
    Strided,
}

impl Family {
    /// Every family.
    pub const ALL: [Self; 19] = [
        Self::Small,
        Self::Medium,
        Self::Long,
        Self::Tall,
        Self::Experts,
        Self::Listed,
        Self::Shared,
        Self::Mixed,
        Self::Padded,
        Self::Offset,
        Self::Few,
        Self::Named,
        Self::Routed,
        Self::Skewed,
        Self::Indexed,
        Self::Complex,
        Self::ComplexOthers,
        Self::Levels,
        Self::Strided,
    ];

    /// Call number `index` of this family for `seed`, with as many products or rows as fill `bytes`
    /// in the largest operand. Sides are halved where one product would not fit.
    pub fn draw(self, seed: u32, index: u32, bytes: usize) -> Draw {
        let salt = Rng::with_seed(self as u64).u64(..);
        let rng = &mut Rng::with_seed(salt ^ (u64::from(seed) << 32 | u64::from(index)));
        let element = match self {
            Self::Complex | Self::ComplexOthers => pick(rng, [Type::C64, Type::C128]),
            Self::Levels | Self::Strided => pick(rng, Type::ALL),
            _ => pick(rng, [Type::F16, Type::Bf16, Type::F32, Type::F64]),
        };
        let mut product = Product::new([1; 3], [0; 3]);
        product.transposed = [rng.bool(), rng.bool()];
        if element.is_complex() {
            product.conjugated = [rng.bool(), rng.bool()];
        }
        let kind = match self {
            Self::Complex | Self::Levels | Self::Strided => Self::Small,
            Self::ComplexOthers => match rng.usize(1..10) {
                8 => Self::Few,
                9 => {
                    return Draw {
                        family: self,
                        ..Self::Indexed.draw_with_indices(rng, element, product, bytes)
                    };
                }
                index => Self::ALL[index],
            },
            Self::Named => return named(index, bytes),
            Self::Routed | Self::Skewed | Self::Indexed => {
                return self.draw_with_indices(rng, element, product, bytes);
            }
            Self::Padded => {
                product.padding = [(); 3].map(|()| rng.usize(1..=16));
                Self::ALL[rng.usize(..4)]
            }
            Self::Offset => {
                let offsets = Vec::from_iter((1..8).filter(|it| it * element.size() % 16 != 0));
                product.starts = [(); 3].map(|()| offsets[rng.usize(..offsets.len())]);
                Self::ALL[rng.usize(..6)]
            }
            _ => self,
        };
        let (spacing, count);
        (product.mnk, spacing, count) = kind.draw_shape(rng);
        let mut draw = Draw {
            family: self,
            element,
            product,
            adds: rng.bool(),
            spacing,
            count,
            choice: Choice::default(),
            seed: if spacing.is_listed() {
                rng.u32(1..10_000)
            } else {
                0
            },
        };
        match kind {
            Self::Experts => draw.fit(bytes, bytes, 4),
            Self::Mixed => draw.fit(bytes / 16, bytes, 16),
            _ => draw.fit(bytes, bytes, 1),
        }
        match kind {
            Self::Tall => draw.stretch(rng.usize(..2), bytes, self == Self::Offset),
            Self::Few if draw.count == 1 => draw.spacing = Spacing::Single,
            _ => {}
        }
        match self {
            Self::Levels => draw.nest(rng),
            Self::Strided if rng.bool() => draw.spacing = Spacing::Innermost,
            Self::Strided => {
                (draw.spacing, draw.count) = (Spacing::Alternate, draw.count.div_ceil(2))
            }
            _ => {}
        }
        draw
    }

    /// The sides, the spacing and the most products.
    fn draw_shape(self, rng: &mut Rng) -> ([usize; 3], Spacing, usize) {
        let (coin, mut size) = (rng.bool(), |least, most| log_uniform(rng, least, most));
        match self {
            Self::Small => ([(); 3].map(|()| size(1, 32)), Spacing::Even, MOST),
            Self::Medium => ([(); 3].map(|()| size(8, 128)), Spacing::Even, MOST),
            Self::Long => (
                [size(1, 16), size(1, 16), size(64, 8192)],
                Spacing::Even,
                MOST,
            ),
            Self::Tall => ([(); 3].map(|()| size(1, 32)), Spacing::Single, 1),
            Self::Experts => {
                let mnk = [size(1, 8), 8 * size(16, 512), 8 * size(16, 512)];
                (mnk, Spacing::Listed, 256)
            }
            Self::Listed => ([(); 3].map(|()| size(8, 128)), Spacing::Listed, 1024),
            Self::Shared => (
                [(); 3].map(|()| size(1, 256)),
                Spacing::Shared(coin.into()),
                MOST,
            ),
            Self::Mixed if coin => ([128; 3], Spacing::Mixed, size(16, 4096)),
            Self::Mixed => {
                let mnk = [64, 8 * size(16, 512), 8 * size(16, 512)];
                (mnk, Spacing::MixedRows, size(16, 4096))
            }
            Self::Few => (
                [size(1, 512), size(1, 512), size(1, 65_536)],
                Spacing::Even,
                size(1, 64),
            ),
            _ => unreachable!("it has no shapes of this kind"),
        }
    }

    /// The weights of routed rows may fill four times `bytes`, and the factors of all terms fill it.
    fn draw_with_indices(
        self,
        rng: &mut Rng,
        element: Type,
        product: Product,
        bytes: usize,
    ) -> Draw {
        let (room, choice) = (bytes / element.size(), Choice::default());
        let (adds, seed) = (rng.bool(), rng.u32(1..10_000));
        let mut draw = Draw {
            family: self,
            element,
            product,
            adds,
            spacing: Spacing::Indexed,
            count: MOST,
            choice,
            seed,
        };
        if self == Self::Indexed {
            draw.product.mnk = [(); 3].map(|()| log_uniform(rng, 1, 32));
            let ([a, b, c], each) = (draw.product.lens(), log_uniform(rng, 1, 64));
            draw.count = (room / a.max(b)).min(each * (room / c)).clamp(1, MOST);
            let pool = draw.count.div_ceil(log_uniform(rng, 1, 16));
            let skew = if each > 1 && rng.u8(..4) == 0 {
                Skew::Few
            } else {
                Skew::Uniform
            };
            draw.choice = Choice { each, pool, skew };
            return draw;
        }
        let grain = if rng.u8(..8) == 0 { 1 } else { 8 };
        let [n, k] = [(); 2].map(|()| grain * log_uniform(rng, 16 / grain, 4096 / grain));
        (draw.product.mnk, draw.product.transposed[0], draw.spacing) =
            ([1, n, k], false, Spacing::Routed);
        draw.count = log_uniform(rng, 2, 1024);
        draw.fit(2 * bytes, 4 * bytes, 2);
        draw.choice.each = pick(rng, [1, 2, 4, 8]).min(draw.count);
        let [_, n, k] = draw.product.mnk;
        draw.product.mnk[0] = log_uniform(rng, 1, 8192)
            .min(room / k.max(n * draw.choice.each))
            .max(1);
        if self == Self::Skewed {
            draw.choice.skew = pick(rng, [Skew::Zipf, Skew::Few, Skew::One]);
        }
        draw
    }
}

fn named(index: u32, bytes: usize) -> Draw {
    let line = NAMED[index as usize % NAMED.len()];
    let mut draw: Draw = line.parse().expect("the line is well formed");
    if bytes < FULL_BYTES {
        draw.fit(bytes, bytes, draw.count.min(4));
    }
    draw
}

impl Draw {
    /// Halves the longest side until no matrix has over `each` bytes, and then keeps as many
    /// products as fit in `total` bytes an operand, but at least `least`.
    fn fit(&mut self, each: usize, total: usize, least: usize) {
        let [each, room] = [each, total].map(|bytes| bytes / self.element.size());
        while self.product.lens().iter().any(|&len| len > each) && self.product.mnk != [1; 3] {
            let side = self.product.mnk.iter_mut().max().expect("three sides");
            *side = match *side > 8 && side.is_multiple_of(8) {
                true => (*side / 2).next_multiple_of(8),
                false => side.div_ceil(2),
            };
        }
        let fitting = match self.spacing.is_mixed() {
            true => {
                let mut ends = [0; 3];
                let fits = |product: &Product| {
                    let lens = product.lens();
                    ends = [0, 1, 2].map(|it| ends[it] + lens[it]);
                    ends.iter().all(|&end| end <= room)
                };
                self.shapes().take_while(fits).count()
            }
            false => (0..3)
                .filter(|&operand| self.spacing != Spacing::Shared(operand))
                .map(|operand| room / self.product.lens()[operand])
                .fold(self.count, usize::min),
        };
        self.count = fitting.max(least);
    }

    /// Gives an even batch two levels.
    fn nest(&mut self, rng: &mut Rng) {
        let (input, each) = (rng.usize(..2), log_uniform(rng, 2, 64).min(self.count));
        self.spacing = pick(
            rng,
            [
                Spacing::Heads,
                Spacing::InnerShared(input),
                Spacing::OuterShared(input),
            ],
        );
        (self.choice.each, self.count) = (each, self.count / each * each);
    }

    /// Makes m (0) or n (1) as long as fills `bytes` in the largest operand.
    fn stretch(&mut self, side: usize, bytes: usize, is_odd: bool) {
        let [fixed, with_one] = [0, 1].map(|length| {
            self.product.mnk[side] = length;
            self.product.lens()
        });
        let room = bytes / self.element.size();
        let most = |it: usize| {
            room.saturating_sub(fixed[it])
                .checked_div(with_one[it] - fixed[it])
        };
        let length = (0..3).filter_map(most).fold(MOST, usize::min).max(1);
        self.product.mnk[side] = if is_odd { (length - 1) | 1 } else { length };
    }
}
