//! Where a draw's matrices lie in the three buffers.

use cuda_copy_tests::draws::{Draw, Spacing};
use cuda_copy_tests::product::Product;
use fastrand::Rng;

pub struct Placement {
    pub draw: Draw,
    /// Each product of a list. It is empty for any other call.
    pub list: Vec<Product>,
    /// The elements that each operand's buffer needs.
    pub ends: [usize; 3],
}

impl Placement {
    pub fn new(draw: Draw) -> Self {
        let Product { starts, .. } = draw.product;
        if !draw.spacing.is_listed() {
            let spread = 1 + usize::from(draw.spacing == Spacing::Alternate);
            let ends = [0, 1, 2]
                .map(|it| starts[it] + spread * draw.matrices(it) * draw.product.lens()[it]);
            return Self {
                draw,
                list: Vec::new(),
                ends,
            };
        }
        let (mut list, mut rng) = (
            Vec::from_iter(draw.shapes()),
            Rng::with_seed(!u64::from(draw.seed)),
        );
        let ends = [0, 1, 2].map(|operand| {
            let mut order = Vec::from_iter(0..list.len());
            // Slots in rising or falling order would be evenly spaced.
            while order.len() > 2 && (order.is_sorted() || order.iter().rev().is_sorted()) {
                rng.shuffle(&mut order);
            }
            order.into_iter().fold(0, |end: usize, index| {
                let product = &mut list[index];
                product.starts[operand] += end.next_multiple_of(16 / draw.element.size());
                product.starts[operand] + product.lens()[operand]
            })
        });
        Self { draw, list, ends }
    }

    pub fn product(&self, index: usize) -> Product {
        self.list.get(index).copied().unwrap_or_else(|| {
            let ((first, steps), inner) = (self.draw.placed(), self.draw.levels()[1]);
            let starts = [0, 1, 2].map(|it| {
                first.starts[it] + index / inner * steps[it][0] + index % inner * steps[it][1]
            });
            Product { starts, ..first }
        })
    }
}
