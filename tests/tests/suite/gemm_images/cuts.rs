//! Random work for the panel kernel: a valid cut, and products for it to cut up.

use cuda_copy_kernels::gemm::{
    Cut, Input, Levels, Listing, MOST_THREADS, PanelBatch, Product, STAGES, Scaling, Shape, Tile,
};
use cuda_copy_tests::data::pick;
use fastrand::Rng;

/// What every card with the panel kernel gives a block.
const SHARED_BYTES: u32 = 96 << 10;

pub const LISTINGS: [Listing; 4] = [
    Listing::Even,
    Listing::Addresses,
    Listing::SwappedAddresses,
    Listing::Products,
];

/// How threads and blocks share the work of a panel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    /// Each tile has a thread or a warp.
    Tiles,
    /// The same, with more chunks than there are stages.
    Ring,
    /// There are more tiles than the block takes at once.
    Rounds,
    /// Several threads or warps share each sum.
    Parts,
    /// Several blocks do, and perhaps their threads too.
    Slices,
}

impl Sharing {
    pub const ALL: [Self; 5] = [
        Self::Tiles,
        Self::Ring,
        Self::Rounds,
        Self::Parts,
        Self::Slices,
    ];
}

/// What the caller chooses of a [`Work`].
#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub input: Input,
    pub c_bytes: u32,
    pub tile: Tile,
    pub listing: Listing,
    pub sharing: Sharing,
    /// Whether every k is 0.
    pub is_empty: bool,
    /// About the most multiplications.
    pub budget: u64,
}

#[derive(Debug)]
pub struct Work {
    pub cut: Cut,
    pub batch: PanelBatch,
    /// Their addresses count the elements from the start of each operand's buffer.
    pub products: Vec<Product>,
    /// The elements of each buffer.
    pub lens: [usize; 3],
}

impl Order {
    pub fn draw(&self, rng: &mut Rng) -> Work {
        let fits = |work: &Work| {
            let cost = |it: &Product| it.shape.elements()[2] * u64::from(it.shape.mnk[2] + 8);
            work.products.iter().map(cost).sum::<u64>() <= self.budget
                && (work.batch.geometry(work.cut)).is_some_and(|it| it.shared_bytes <= SHARED_BYTES)
        };
        let mut draws = std::iter::repeat_with(|| self.draw_any(rng));
        draws.find(fits).expect("the draws have no end")
    }

    /// A cut, and a k that suits it.
    fn cut(&self, rng: &mut Rng) -> (Cut, u32) {
        let (tile, sharing) = (self.tile, self.sharing);
        let most_slots = MOST_THREADS / tile.threads();
        let parts = match sharing {
            Sharing::Slices if rng.bool() => 1,
            Sharing::Parts | Sharing::Slices => {
                let most = pick(rng, [4, 8, 40, 256]).min(most_slots);
                rng.u32(2..=most)
            }
            _ => 1,
        };
        let across = rng.u32(1..=(most_slots / parts).min(8));
        let (down, threads) = if sharing == Sharing::Rounds {
            let threads = 32 * rng.u32(1..=3);
            (threads / tile.threads() / across + rng.u32(1..=4), threads)
        } else {
            let down = rng.u32(1..=(most_slots / parts / across).min(12));
            let warps = (down * across * parts * tile.threads()).div_ceil(32);
            let spare = rng.u32(..=MOST_THREADS / 32 - warps);
            (down, 32 * (warps + pick(rng, [0, 0, spare])))
        };
        let panel = [(0, down), (1, across)].map(|(axis, tiles)| {
            let side = tile.extents()[axis];
            let missing = rng.u32(..side);
            tiles * side - pick(rng, [0, missing])
        });

        // A chunk is whole steps, and a multiple of 16 bytes.
        let stride = parts * tile.terms(self.input);
        let mut multiples = (1..).map(|it| it * stride);
        let grain = multiples.find(|it| (it * self.input.bytes()).is_multiple_of(16));
        let chunk = grain.expect("eight steps are") * pick(rng, [1, 1, 2, 3, 8]);
        let slices = match sharing {
            Sharing::Slices => pick(rng, [2, 2, 3, 5, 11]),
            _ => 1,
        };
        let k = match sharing {
            _ if self.is_empty => 0,
            Sharing::Tiles | Sharing::Rounds => rng.u32(1..=chunk),
            Sharing::Ring => rng.u32(STAGES * chunk + 1..=(2 * STAGES + 1) * chunk),
            Sharing::Parts | Sharing::Slices => rng.u32(1..=(STAGES + 2) * chunk * slices),
        };
        let cut = Cut {
            tile,
            panel,
            threads,
            parts,
            chunk,
            slices,
        };
        (cut, k)
    }

    fn draw_any(&self, rng: &mut Rng) -> Work {
        let (cut, k) = self.cut(rng);
        let [m, n] = cut.panel.map(|side| {
            let more = rng.u32(1..=2 * side);
            side + pick(rng, [0, more])
        });
        // The tensor cores load aligned lines in a way of their own, so those must be common.
        let units = [self.input.bytes(), self.input.bytes(), self.c_bytes]
            .map(|size| pick(rng, [1, 1, 2, 16 / size]));
        let layout = [(); 3].map(|()| rng.usize(..2));
        let shape = |rng: &mut Rng, mnk: [u32; 3]| {
            let mut shape = Shape::new(mnk, [[1; 2]; 3]);
            if self.input.is_complex() {
                shape.conjugates = rng.u32(..4);
            }
            for (it, inner) in layout.into_iter().enumerate() {
                let pitch = shape.extents()[it][inner] + pick(rng, [0, 0, 0, 1, 3, 8, 37]);
                shape.strides[it][1 - inner] = pitch.next_multiple_of(units[it]);
            }
            shape
        };
        let (largest, count) = (shape(rng, [m, n, k]), rng.usize(1..=4));
        let is_mixed = self.listing == Listing::Products;
        let mut shapes = vec![largest; count];
        for smaller in shapes.iter_mut().skip(1).filter(|_| is_mixed) {
            let terms = rng.u32(..=k);
            let mnk = [
                rng.u32(1..=m),
                rng.u32(1..=n),
                pick(rng, [0, k, terms, terms]),
            ];
            *smaller = shape(rng, mnk);
        }

        let mut products = Vec::from_iter(shapes.iter().map(|&it| Product::new(it, [0; 3])));
        let (mut lens, mut steps) = ([0; 3], [0; 3]);
        for it in 0..3 {
            let is_shared = it < 2 && !is_mixed && rng.u8(..5) == 0;
            let (mut gap, mut end) = (rng.u32(..10), 0);
            let mut start = rng.u32(..10).next_multiple_of(units[it]);
            for product in &mut products {
                product.addresses[it] = start.into();
                let span = span(&product.shape, it);
                if self.listing != Listing::Even {
                    gap = rng.u32(..10);
                }
                steps[it] = u32::from(!is_shared) * (span + gap).next_multiple_of(units[it]);
                (end, start) = (start + span, start + steps[it]);
            }
            lens[it] = (end + pick(rng, [0, 9, 9])) as usize;
        }
        if self.listing != Listing::Even {
            rng.shuffle(&mut products);
            steps = [0; 3];
        }

        // A vector may have lines along either axis.
        let inner = [0, 1, 2].map(|it| {
            let other = 1 - layout[it];
            let has_lines = shapes.iter().all(|shape| shape.has_lines_along(it, other));
            match has_lines && rng.bool() {
                true => other,
                false => layout[it],
            }
        });
        let alpha = match self.is_empty {
            true => pick(rng, [1.0, 0.0, f64::INFINITY]),
            false => pick(rng, [1.0, 1.0, -2.0, 0.5]),
        };
        let beta = pick(rng, [0.0, -0.0, 1.0, -0.5]);
        let turn = if self.input.is_complex() {
            pick(rng, [0.0, 2.0])
        } else {
            0.0
        };
        Work {
            cut,
            batch: PanelBatch {
                input: self.input,
                scaling: Scaling::new(
                    [alpha, turn * alpha.min(1.0)],
                    [beta, -turn * beta],
                    self.c_bytes,
                ),
                first: Product::new(largest, [0; 3]),
                inner,
                listing: self.listing,
                levels: Levels::flat(count as u64, steps),
            },
            products,
            lens,
        }
    }
}

/// The elements from the first of a matrix to its last.
fn span(shape: &Shape, operand: usize) -> u32 {
    match (shape.extents()[operand], shape.strides[operand]) {
        ([0, _] | [_, 0], _) => 0,
        ([rows, columns], [down, across]) => (rows - 1) * down + (columns - 1) * across + 1,
    }
}
