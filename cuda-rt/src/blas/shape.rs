//! From three matrices' strides to cuBLAS's flags and sizes.

use std::marker::PhantomData;

use super::{Element, Output};
use crate::error::invalid;
use crate::{MatMut, MatRef, Result};

/// The checked shapes and strides of one product C = A × B. Products with equal shapes can share a
/// batched call.
#[derive(Debug)]
pub struct GemmShape<I, O> {
    pub(super) sizes: Sizes,
    _elements: PhantomData<fn(I) -> O>,
}

/// The product in cuBLAS's column-major terms. Pairs are in the order of the call's operands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Sizes {
    /// A row-major C is computed as Cᵀ = Bᵀ × Aᵀ, with the operands swapped.
    pub(super) swapped: bool,
    pub(super) transposed: [bool; 2],
    pub(super) mnk: [i32; 3],
    pub(super) leading: [i32; 3],
}

impl<I: Element, O: Output<I>> GemmShape<I, O> {
    /// Checks the product that is number `index` of its batch.
    ///
    /// Fails if the shapes do not fit together, or if a size or stride is past `i32::MAX`.
    #[inline]
    pub fn new(
        index: usize,
        a: MatRef<'_, I>,
        b: MatRef<'_, I>,
        c: &MatMut<'_, O>,
    ) -> Result<Self> {
        let [a, b, c] = [a.layout, b.layout, c.0.layout];
        let (m, k, n) = (a.rows, a.cols, b.cols);
        if b.rows != k {
            return Err(invalid!(
                "matrix {index} of B is {}×{n}, but A's is {m}×{k}: B needs {k} rows",
                b.rows
            ));
        }
        if (c.rows, c.cols) != (m, n) {
            return Err(invalid!(
                "matrix {index} of C is {}×{}, but A's is {m}×{k} and B's is {k}×{n}: C needs to be {m}×{n}",
                c.rows,
                c.cols
            ));
        }
        if c.is_empty() {
            return Ok(Self {
                sizes: Sizes::default(),
                _elements: PhantomData,
            });
        }
        let narrow = |[x, y, z]: [usize; 3]| {
            Some([x.try_into().ok()?, y.try_into().ok()?, z.try_into().ok()?])
        };
        let (first, second, mnk) = if c.row_major {
            (b, a, [n, m, k])
        } else {
            (a, b, [m, n, k])
        };
        // With at most one line, or only empty ones, the stride is unused and need only be legal.
        let leading = [first, second, c].map(|layout| match layout.lines() {
            (lines, length) if lines <= 1 || length == 0 => length.max(1),
            _ => layout.leading,
        });
        let (Some(mnk), Some(leading)) = (narrow(mnk), narrow(leading)) else {
            return Err(invalid!(
                "product {index} is {m}×{k} by {k}×{n} with strides of {}, {} and {}, but cuBLAS takes at most {}: split it",
                a.leading,
                b.leading,
                c.leading,
                i32::MAX
            ));
        };
        let transposed = [first, second].map(|layout| layout.row_major != c.row_major);
        Ok(Self {
            sizes: Sizes {
                swapped: c.row_major,
                transposed,
                mnk,
                leading,
            },
            _elements: PhantomData,
        })
    }

    /// Whether C has no elements, so that there is nothing to do.
    pub fn is_empty(&self) -> bool {
        self.sizes.mnk[0] == 0
    }

    /// The alignment in bytes that matrices of A, B and C need to go in a pointer table: a power of
    /// two, and at most 16.
    ///
    /// cuBLAS cannot see such addresses, and picks vector loads by the sizes alone: an address that
    /// is less aligned than they suggest can fault the device. Other products need a strided call.
    pub fn table_alignment(&self) -> [u64; 3] {
        let Sizes {
            swapped,
            mnk: [.., k],
            leading: [first, second, c],
            ..
        } = self.sizes;
        let [a, b] = if swapped {
            [second, first]
        } else {
            [first, second]
        };
        // The manual's rule goes by k, and the kernels go by the strides: satisfy both.
        let by_k = match k.trailing_zeros() {
            0 => 1,
            1 | 2 => 4,
            _ => 16,
        };
        [
            (a, size_of::<I>()),
            (b, size_of::<I>()),
            (c, size_of::<O>()),
        ]
        .map(|(leading, size)| {
            (1 << (leading.trailing_zeros() + size.trailing_zeros()).min(4)).max(by_k)
        })
    }
}

impl<I, O> Clone for GemmShape<I, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I, O> Copy for GemmShape<I, O> {}

impl<I, O> PartialEq for GemmShape<I, O> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.sizes == other.sizes
    }
}

impl<I, O> Eq for GemmShape<I, O> {}

impl<I, O> std::hash::Hash for GemmShape<I, O> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.sizes.hash(state);
    }
}

/// The number of products in a batch whose operands give these numbers of matrices.
///
/// C sets it, and A and B each give that many or exactly one; otherwise this fails. A lone empty C
/// stands for any number, since an empty buffer cannot say how many empty matrices it holds.
pub fn batch_size(a: usize, b: usize, c: usize, c_is_empty: bool) -> Result<usize> {
    let size = if c == 1 && c_is_empty {
        if a == 1 { b } else { a }
    } else {
        c
    };
    match [("A", a), ("B", b)]
        .into_iter()
        .find(|&(_, count)| count != size && count != 1)
    {
        None => Ok(size),
        Some((name, count)) => Err(invalid!(
            "the batch has {size} products, but {name} has {count} matrices: it needs {size}, or 1 to share"
        )),
    }
}
