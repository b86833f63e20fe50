//! The checked shape of a product, and cuBLAS's flags and sizes for it.

use std::marker::PhantomData;

use bytemuck::Pod;
use cuda_copy_kernels::gemm::Shape;
use cuda_rt::cublas::table_alignment;

use crate::buffer::{Layout, Lines};
use crate::element::input_of;
use crate::support::invalid;
use crate::{Error, GemmElement, MatMut, MatRef, Matrices, MatricesMut, Output, Result};

/// The checked shapes and strides of one product C = A × B. Products with equal shapes can share a
/// batched call. Arrays are in the order A, B, C.
#[derive(Debug)]
// In a `Result`, the error then shares its word with one whole pair. Across two, it keeps the shape out of
// registers, which doubles the time to walk a list.
#[repr(C, align(8))]
pub(in crate::gemm) struct GemmShape<I, O> {
    strides: [[u32; 2]; 3],
    /// All zero if C is empty.
    mnk: [u32; 3],
    /// As in [`Shape`]. It is 0 if there is nothing to sum.
    conjugates: u32,
    _elements: PhantomData<fn(I) -> O>,
}

/// The product in cuBLAS's column-major terms. Pairs are in the order of the call's operands.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::gemm) struct Sizes {
    /// A row-major C is computed as Cᵀ = Bᵀ × Aᵀ, with the operands swapped.
    pub(super) swapped: bool,
    pub(super) transposed: [bool; 2],
    pub(super) conjugated: [bool; 2],
    pub(super) mnk: [i32; 3],
    pub(super) leading: [i32; 3],
}

impl Sizes {
    /// Each size and leading dimension must be within `i32::MAX`.
    pub(super) fn new([m, n, k]: [i32; 3], [a, b, c]: [Lines; 3]) -> Self {
        let (first, second, mnk) = if c.row_major {
            (b, a, [n, m, k])
        } else {
            (a, b, [m, n, k])
        };
        Self {
            swapped: c.row_major,
            transposed: [first, second].map(|it| it.row_major != c.row_major),
            conjugated: [false; 2],
            mnk,
            leading: [first, second, c].map(|it| it.leading as i32),
        }
    }

    /// Which of A, B and C each operand of the call is.
    #[inline]
    pub(super) fn order(&self) -> [usize; 3] {
        if self.swapped { [1, 0, 2] } else { [0, 1, 2] }
    }
}

impl<I: GemmElement, O: Output<I>> GemmShape<I, O> {
    /// Checks the product that is number `index` of its batch.
    ///
    /// Fails if the shapes do not fit together, or if a size or stride is past `i32::MAX`.
    #[inline(always)]
    pub(in crate::gemm) fn new(
        index: usize,
        a: MatRef<'_, I>,
        b: MatRef<'_, I>,
        c: &MatMut<'_, O>,
    ) -> Result<Self> {
        let conjugates = (a.conjugated | b.conjugated << 1) as u32;
        let (a, b, c) = (a.layout, b.layout, c.0.layout);
        check_shapes(index, a, b, c)?;
        Self::narrow(index, a, b, c, conjugates)
    }

    /// Fails if a size or stride is past `i32::MAX`.
    pub(in crate::gemm) fn of(shape: &Shape) -> Result<Self> {
        let [a, b, c] = layouts(shape.mnk, shape.strides);
        Self::narrow(0, a, b, c, shape.conjugates)
    }

    // This runs for each product of a list. `array::map` is not inlined, and would triple its time.
    #[inline(always)]
    fn narrow(index: usize, a: Layout, b: Layout, c: Layout, conjugates: u32) -> Result<Self> {
        let mut shape = Self {
            mnk: [0; 3],
            strides: [[0; 2]; 3],
            conjugates: 0,
            _elements: PhantomData,
        };
        if c.is_empty() {
            return Ok(shape);
        }
        let (m, n, k) = (a.rows, b.cols, a.cols);
        let (a, b, c) = (a.plain_strides(), b.plain_strides(), c.plain_strides());
        if m | n | k | a.0 | a.1 | b.0 | b.1 | c.0 | c.1 > i32::MAX as usize {
            return Err(too_large(index, [m, n, k], [a, b, c]));
        }
        let pair = |(down, across)| [down as u32, across as u32];
        (shape.mnk, shape.strides) = ([m as u32, n as u32, k as u32], [pair(a), pair(b), pair(c)]);
        if input_of::<I>().is_complex() && k > 0 {
            shape.conjugates = conjugates;
        }
        Ok(shape)
    }

    /// C is m × n, and k is the length of each sum. All three are zero if C is empty.
    #[inline]
    pub(in crate::gemm) fn mnk(&self) -> [u32; 3] {
        self.mnk
    }

    /// Each operand's elements from one row to the next, and from one column to the next.
    #[inline]
    pub(in crate::gemm) fn strides(&self) -> [[u32; 2]; 3] {
        self.strides
    }

    #[inline]
    pub(in crate::gemm) fn conjugates(&self) -> u32 {
        self.conjugates
    }

    /// Whether C has no elements, so that there is nothing to do.
    pub(in crate::gemm) fn is_empty(&self) -> bool {
        self.mnk[0] == 0
    }

    /// Whether cuBLAS can take each operand as it is: one stride is 1, and the other keeps the rows,
    /// or the columns, apart. The lines of a conjugate must also run across those of C.
    pub(in crate::gemm) fn suits_cublas(&self) -> [bool; 3] {
        let [a, b, c] = self.lines();
        let suits = |input: usize, lines: Option<Lines>| {
            let is_across = |it: Lines| c.is_some_and(|c| c.row_major != it.row_major);
            lines.is_some_and(|it| self.conjugates >> input & 1 == 0 || is_across(it))
        };
        [suits(0, a), suits(1, b), c.is_some()]
    }

    /// The alignment in bytes that matrices of A, B and C need to go in a pointer table: a power of
    /// two, and at most 16.
    ///
    /// cuBLAS cannot see such addresses, and picks vector loads by the sizes alone: an address that
    /// is less aligned than they suggest can fault the device. Other products need a strided call.
    pub(in crate::gemm) fn table_alignment(&self) -> [u64; 3] {
        let sum = u64::from(self.mnk[2]) * size_of::<I>() as u64;
        let (lines, sizes) = (
            self.lines(),
            [size_of::<I>(), size_of::<I>(), size_of::<O>()],
        );
        std::array::from_fn(|operand| {
            let bytes = lines[operand].map_or(0, |it| it.leading.wrapping_mul(sizes[operand]));
            table_alignment(sum, bytes as u64)
        })
    }

    #[inline(always)]
    fn lines(&self) -> [Option<Lines>; 3] {
        let [a, b, c] = layouts(self.mnk, self.strides);
        [a.lines(), b.lines(), c.lines()]
    }

    /// Fails unless every operand [suits cuBLAS](Self::suits_cublas).
    pub(in crate::gemm) fn sizes(&self) -> Result<Sizes> {
        let [Some(a), Some(b), Some(c)] = self.lines() else {
            return Err(invalid!("cuBLAS cannot take strides of {:?}", self.strides));
        };
        let sizes = Sizes::new(bytemuck::cast(self.mnk), [a, b, c]);
        let conjugated = [0, 1].map(|it| self.conjugates >> sizes.order()[it] & 1 != 0);
        Ok(Sizes {
            conjugated,
            ..sizes
        })
    }
}

#[inline]
fn layouts([m, n, k]: [u32; 3], [a, b, c]: [[u32; 2]; 3]) -> [Layout; 3] {
    let layout = |rows: u32, cols: u32, [down, across]: [u32; 2]| Layout {
        rows: rows as usize,
        cols: cols as usize,
        strides: (down as usize, across as usize),
    };
    [layout(m, k, a), layout(k, n, b), layout(m, n, c)]
}

#[inline(always)]
pub(super) fn check_shapes(index: usize, a: Layout, b: Layout, c: Layout) -> Result<()> {
    if b.rows != a.cols || c.rows != a.rows || c.cols != b.cols {
        let [a, b, c] = [(a.rows, a.cols), (b.rows, b.cols), (c.rows, c.cols)];
        return Err(mismatch(index, a, b, c));
    }
    Ok(())
}

#[cold]
fn mismatch(
    index: usize,
    (m, k): (usize, usize),
    (rows, n): (usize, usize),
    c: (usize, usize),
) -> Error {
    if rows != k {
        return invalid!("matrix {index} of B is {rows}×{n}, but A's is {m}×{k}: B needs {k} rows");
    }
    invalid!(
        "matrix {index} of C is {}×{}, but A's is {m}×{k} and B's is {k}×{n}: C needs to be {m}×{n}",
        c.0,
        c.1
    )
}

#[cold]
pub(super) fn too_large(
    index: usize,
    [m, n, k]: [usize; 3],
    [a, b, c]: [(usize, usize); 3],
) -> Error {
    invalid!(
        "product {index} is {m}×{k} by {k}×{n} with strides of {a:?}, {b:?} and {c:?}, but a size or stride may be at most {}: split it",
        i32::MAX
    )
}

impl<I, O> Clone for GemmShape<I, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<I, O> Copy for GemmShape<I, O> {}

/// Evenly spaced products: the first one's matrices, the elements from each to the next, and their number.
pub(super) struct Even<'a, A, B, O> {
    pub(super) first: (MatRef<'a, A>, MatRef<'a, B>, MatMut<'a, O>),
    pub(super) strides: [usize; 3],
    pub(super) count: usize,
    /// The matrices that A and B give.
    pub(super) inputs: [usize; 2],
}

impl<'a, A: Pod, B: Pod, O: Pod> Even<'a, A, B, O> {
    /// `None` if there are no products. Fails as [`batch_size`] does, or for an operand of two levels.
    #[inline]
    pub(super) fn of(
        mut a: Matrices<'a, A>,
        mut b: Matrices<'a, B>,
        mut c: MatricesMut<'a, O>,
    ) -> Result<Option<Self>> {
        let counts = [a.len(), b.len(), c.len()];
        let strides = [a.step()?, b.step()?, c.0.step()?];
        let (a, b, c) = (a.next(), b.next(), c.next());
        let c_is_empty = c.as_ref().is_some_and(|c| c.0.layout.is_empty());
        let count = batch_size(counts[0], counts[1], counts[2], c_is_empty)?;
        Ok(match (a, b, c) {
            (Some(a), Some(b), Some(c)) => Some(Self {
                first: (a, b, c),
                strides,
                count,
                inputs: [counts[0], counts[1]],
            }),
            _ => None,
        })
    }
}

/// The number of products in a batch whose operands give these numbers of matrices.
///
/// C sets it, and A and B each give that many or exactly one; otherwise this fails. A lone empty C
/// stands for any number, since an empty buffer cannot say how many empty matrices it holds.
#[inline]
pub(in crate::gemm) fn batch_size(a: usize, b: usize, c: usize, c_is_empty: bool) -> Result<usize> {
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

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn table_alignment_goes_by_the_bytes_of_k_and_by_the_strides() {
        fn needs<I: GemmElement, O: Output<I>>(k: u32, leading: u32) -> [u64; 3] {
            let shape =
                GemmShape::<I, O>::of(&Shape::new([3, 3, k], [[leading, 1], [3, 1], [3, 1]]));
            shape.unwrap().table_alignment()
        }
        assert_eq!(needs::<f32, f32>(4, 5), [16; 3]);
        assert_eq!(needs::<f64, f64>(2, 3), [16; 3]);
        assert_eq!(needs::<f16, f32>(8, 9), [16; 3]);
        assert_eq!(needs::<f16, f16>(4, 5), [4; 3]);
        assert_eq!(needs::<bf16, bf16>(3, 8), [16, 2, 2]);
        assert_eq!(needs::<f32, f32>(1, 1), [4; 3]);
    }
}
