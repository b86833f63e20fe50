//! Batched GEMM over matrices from anywhere.

mod groups;

use cuda_rt::raw::GemmBatch;
use cuda_rt::{Element, Fence, MatMut, MatRef, Output, Result};
use smallvec::SmallVec;

use self::groups::{Groups, Product};
use crate::Queue;

/// Tables for at most this many products are read straight from pinned memory, which saves a copy.
const PINNED_TABLE_PRODUCTS: usize = 256;
/// Each thread block reads its pointers over the link, so that suits only matrices of a few blocks.
const PINNED_TABLE_ELEMENTS: usize = 128 * 128;

/// The strides in elements, if the products are evenly spaced and close enough for one call.
fn strides_of<I, O>(products: &[Product]) -> Option<[usize; 3]> {
    let [first, second, ..] = products else {
        return Some([0; 3]);
    };
    let mut strides = [0; 3];
    for (operand, size) in [size_of::<I>(), size_of::<I>(), size_of::<O>()]
        .into_iter()
        .enumerate()
    {
        let step = second[operand].checked_sub(first[operand])?;
        let even = products
            .array_windows()
            .all(|[a, b]| b[operand].wrapping_sub(a[operand]) == step);
        let stride = i32::try_from(step / size as u64)
            .ok()
            .filter(|_| even && step.is_multiple_of(size as u64))?;
        strides[operand] = usize::try_from(stride).ok()?;
    }
    Some(strides)
}

impl Queue {
    /// Enqueues C = alpha × A × B + beta × C for each matrix of C. A and B each give that many
    /// matrices, or exactly one for all to share.
    ///
    /// The matrices may come from any buffers, in any layouts and alignments, and shapes may differ
    /// from one product to the next. Each shape takes one cuBLAS call: a strided one if its matrices are
    /// evenly spaced, and otherwise one over pointer tables, which go up without a wait. Scattered
    /// matrices that are less aligned than their sizes suggest (16 bytes always suffice) take a call each.
    ///
    /// Does not block, apart from cuBLAS's [first-use costs](cuda_rt::Blas). Fails, before anything is
    /// enqueued, if the counts or shapes do not fit together, if a size is past `i32::MAX`, or if a matrix
    /// is on another device.
    #[doc(
        alias = "cublasGemmBatchedEx",
        alias = "cublasSgemmBatched",
        alias = "bmm"
    )]
    pub fn gemm_batched<'a, 'b, 'c, I: Element, O: Output<I>>(
        &self,
        alpha: I::Scalar,
        a: impl IntoIterator<Item = MatRef<'a, I>>,
        b: impl IntoIterator<Item = MatRef<'b, I>>,
        beta: I::Scalar,
        c: impl IntoIterator<Item = MatMut<'c, O>>,
    ) -> Result<Fence> {
        // Declared before the operation, which borrows whichever holds the tables.
        let (mut staged, uploaded);
        let mut operation = self.stream().operation();
        let mut groups =
            Groups::collect(&mut operation, a.into_iter(), b.into_iter(), c.into_iter())?;

        let mut batches: SmallVec<[GemmBatch<I, O>; 2]> = SmallVec::new();
        for (shape, products) in &mut groups.list {
            if let Some(strides) = strides_of::<I, O>(products) {
                batches.push(GemmBatch::strided(
                    *shape,
                    products[0],
                    strides,
                    products.len(),
                ));
                products.clear();
            }
            let [a, b, c] = shape.table_alignment().map(|bytes| bytes - 1);
            let misaligned = products.extract_if(.., |[x, y, z]| (*x & a | *y & b | *z & c) != 0);
            batches
                .extend(misaligned.map(|product| GemmBatch::strided(*shape, product, [0; 3], 1)));
        }

        let listed: usize = groups.list.iter().map(|(_, products)| products.len()).sum();
        if listed > 0 {
            let tables =
                if listed <= PINNED_TABLE_PRODUCTS && groups.largest <= PINNED_TABLE_ELEMENTS {
                    staged = self.stage::<u64>(self.stream(), 3 * listed)?;
                    groups.write_tables(staged.slice_mut()?.view_mut()?);
                    staged.slice()?
                } else {
                    let mut entries = vec![0; 3 * listed];
                    groups.write_tables(&mut entries);
                    uploaded = self.upload(&entries)?;
                    uploaded.as_slice()
                };
            let mut next = operation.read(tables)?;
            for (shape, products) in &groups.list {
                let bytes = size_of::<u64>() as u64 * products.len() as u64;
                batches.push(GemmBatch::tables(
                    *shape,
                    [next, next + bytes, next + 2 * bytes],
                    products.len(),
                ));
                next += 3 * bytes;
            }
        }
        // SAFETY: the operation names every matrix, whatever the route, and the tables, which hold only
        // addresses aligned for them. The matrices of C are exclusive borrows.
        unsafe { self.blas().gemm_batched(operation, alpha, beta, &batches) }
    }
}
