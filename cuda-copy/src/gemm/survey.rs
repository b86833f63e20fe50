//! Products of many shapes as one launch of the panel kernel, which is cut for a typical one.

use cuda_copy_kernels::gemm::{Levels, Listing, PanelBatch, Product, Shape};

use super::estimate::Work;
use super::plan::Planner;

/// What products of many shapes have in common.
pub(super) struct Survey {
    pub(super) batch: PanelBatch,
    /// So many products of a typical shape have as many elements.
    pub(super) work: Work,
    /// Whether the batch is of their transposes, so that m is typically the longer side.
    pub(super) is_transposed: bool,
    /// A number with the alignment of their least aligned line.
    pub(super) starts: u32,
}

impl Planner {
    /// `None` unless the card has the panel kernel, and each operand has its lines along the same axis in all
    /// `products`.
    pub(super) fn survey(&self, products: &[Product]) -> Option<Survey> {
        if !self.card.gpu.has_panels() {
            return None;
        }
        let (mut largest, mut axes, mut bits) = ([0; 3], [[true; 2]; 3], [0; 3]);
        let (mut elements, mut weighted) = (0.0, [0.0; 2]);
        for Product {
            shape, addresses, ..
        } in products
        {
            let [m, n, k] = shape.mnk.map(|side| side as f32);
            let own = (m + n) * k + m * n;
            (elements, weighted) = (
                elements + own,
                [weighted[0] + own * m, weighted[1] + own * n],
            );
            for it in 0..3 {
                largest[it] = shape.mnk[it].max(largest[it]);
                axes[it][0] &= shape.has_lines_along(it, 0);
                axes[it][1] &= shape.has_lines_along(it, 1);
                let pitch = shape.strides[it][0].max(shape.strides[it][1]);
                bits[it] |= addresses[it] as u32 | pitch.wrapping_mul(self.input.bytes());
            }
        }
        // A panel that holds most products whole spares them from reading an input twice.
        let typical = |it: usize| {
            let side = (1.5 * weighted[it] / elements).min(largest[it] as f32) as u32;
            side.next_power_of_two().min(largest[it])
        };
        let mut mnk = [typical(0), typical(1), largest[2]];
        let is_transposed = mnk[0] < mnk[1];
        if is_transposed {
            axes = [axes[1], axes[0], axes[2]].map(|[down, across]| [across, down]);
            mnk.swap(0, 1);
            largest.swap(0, 1);
            bits.swap(0, 1);
        }
        let [a, b, c] = axes.map(|axes| axes.iter().rposition(|&has_lines| has_lines));

        let dense = |mnk @ [_, n, k]: [u32; 3]| Shape::new(mnk, [[k, 1], [n, 1], [n, 1]]);
        let count = elements / dense(mnk).elements().iter().sum::<u64>() as f32;
        Some(Survey {
            batch: PanelBatch {
                input: self.input,
                scaling: self.scaling,
                // The kernel takes the addresses from its table, and the estimate wants only their alignment.
                first: Product::new(dense(largest), bits.map(u64::from)),
                inner: [a?, b?, c?],
                listing: Listing::Products,
                levels: Levels::flat(products.len() as u64, [0; 3]),
            },
            work: Work::new(self.input, &dense(mnk), count, [count; 3], &self.scaling),
            is_transposed,
            starts: bits[0] | bits[1] | bits[2],
        })
    }
}
