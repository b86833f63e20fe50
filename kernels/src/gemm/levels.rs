//! Evenly spaced products, in one level or in two, and the kernel that lists them for cuBLAS.

use bytemuck::{Pod, Zeroable};

use super::{Geometry, MOST_THREADS};

/// A batch of batches. Pairs are the outer level and the inner, which a product's number counts along first.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Levels {
    /// The batches, and the products of each.
    pub counts: [u64; 2],
    /// The elements from one matrix of A, B and C to the next along each level. With 0 the level shares it.
    pub steps: [[u64; 3]; 2],
}

impl Levels {
    /// One level of `count` products.
    #[inline]
    pub fn flat(count: u64, steps: [u32; 3]) -> Self {
        Self {
            counts: [1, count],
            steps: [[0; 3], steps.map(u64::from)],
        }
    }

    /// The number of products.
    #[inline]
    pub fn count(&self) -> u64 {
        self.counts[0] * self.counts[1]
    }

    /// The number of an operand's different matrices.
    #[inline]
    pub fn matrices(&self, operand: usize) -> u64 {
        let along = |level: usize| match self.steps[level][operand] {
            0 => 1,
            _ => self.counts[level],
        };
        along(0) * along(1)
    }

    /// The elements from each operand's first matrix to that of product `index`.
    pub fn locate(&self, index: u64) -> [u64; 3] {
        let (outer, inner) = (index / self.counts[1], index % self.counts[1]);
        [0, 1, 2].map(|it| outer * self.steps[0][it] + inner * self.steps[1][it])
    }

    /// The same products, with the inner level as the outer.
    #[must_use]
    pub fn turned(mut self) -> Self {
        self.counts.swap(0, 1);
        self.steps.swap(0, 1);
        self
    }

    /// The same products as Cᵀ = Bᵀ × Aᵀ.
    #[inline]
    #[must_use]
    pub fn transpose(mut self) -> Self {
        self.steps.iter_mut().for_each(|steps| steps.swap(0, 1));
        self
    }
}

/// The parameter of the kernel that writes pointer tables.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Tables {
    /// Where all the addresses of A go, then those of B, and then those of C.
    pub address: u64,
    /// The first product's addresses.
    pub first: [u64; 3],
    /// Where the others are.
    pub levels: Levels,
    /// The size of each operand's elements.
    pub element_bytes: [u64; 3],
}

impl Tables {
    /// The launch, unless no grid is that large.
    pub fn geometry(self) -> Option<Geometry<Self>> {
        let blocks = i32::try_from(self.levels.count().div_ceil(MOST_THREADS.into())).ok()?;
        Some(Geometry {
            parameter: self,
            blocks: blocks.unsigned_abs(),
            threads: MOST_THREADS,
            shared_bytes: 0,
        })
    }
}
