//! Batches of several shapes in one cuBLAS call.

use super::caller::Caller;
use super::product::Product;
use crate::fence::enqueue;
use crate::{ErrorKind, Result};

/// cuBLAS sends each call's sizes to the device, and holds the host once a few MB of them wait.
const MOST_SHAPES: usize = 1024;

impl Caller<'_> {
    /// Enqueues products that are not fused: neighbours that allow it in grouped calls, where cuBLAS has
    /// them for these types, and the rest one by one.
    ///
    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply), for each. All must have the same types and scalars.
    pub(super) unsafe fn multiply_all(&self, products: &[Product]) -> Result<()> {
        let runs = products.chunk_by(|earlier, later| self.can_group(earlier, later));
        for products in runs.flat_map(|run| run.chunks(MOST_SHAPES)) {
            if products.len() > 1 {
                // SAFETY: the caller's terms.
                match unsafe { self.together(products) } {
                    // A missing function, or types that it lacks: it has enqueued nothing.
                    Err(error) if error.kind() == ErrorKind::Unsupported => {}
                    outcome => {
                        outcome?;
                        continue;
                    }
                }
            }
            for product in products {
                // SAFETY: the caller's terms.
                unsafe { self.multiply(product) }?;
            }
        }
        Ok(())
    }

    /// The grouped call has kernels of its own, which split no sum and are not of algorithm 66.
    fn can_group(&self, earlier: &Product, later: &Product) -> bool {
        let bytes = (earlier.count * size_of::<u64>()) as u64;
        (earlier.may_group && later.may_group)
            && earlier.sizes.swapped == later.sizes.swapped
            && later.operands.map(|it| it.address)
                == earlier.operands.map(|it| it.address.wrapping_add(bytes))
    }

    /// # Safety
    ///
    /// As for [`multiply_all`](Self::multiply_all), for neighbours that can be grouped.
    unsafe fn together(&self, products: &[Product]) -> Result<()> {
        let each = |field: fn(&Product) -> [i32; 3]| {
            [0, 1, 2].map(|index| Vec::from_iter(products.iter().map(|it| field(it)[index])))
        };
        let ([m, n, k], [lda, ldb, ldc]) = (each(|it| it.sizes.mnk), each(|it| it.sizes.leading));
        let [op_a, op_b] =
            [0, 1].map(|index| Vec::from_iter(products.iter().map(|it| it.operations()[index])));
        let counts = Vec::from_iter(products.iter().map(|it| it.count as i32));
        let (first, cublas) = (&products[0], self.libraries().cublas()?);
        let [alpha, beta] =
            [first.alpha, first.beta].map(|it| it.repeat(first.scalar, products.len()));
        let ([a, b, c], [input, _, output]) =
            (first.pointers(), first.operands.map(|it| it.element));
        // SAFETY: the caller's terms. Each array on the host has an entry for each shape, and cuBLAS
        // reads them before it returns. The shapes' tables lie end to end.
        let multiply = || unsafe {
            enqueue!(
                self.submission.stream.core(),
                cublas,
                cublasGemmGroupedBatchedEx(
                    self.handle,
                    op_a.as_ptr(),
                    op_b.as_ptr(),
                    m.as_ptr(),
                    n.as_ptr(),
                    k.as_ptr(),
                    alpha.as_ptr().cast(),
                    a.cast(),
                    input,
                    lda.as_ptr(),
                    b.cast(),
                    input,
                    ldb.as_ptr(),
                    beta.as_ptr().cast(),
                    c.cast(),
                    output,
                    ldc.as_ptr(),
                    products.len() as i32,
                    counts.as_ptr(),
                    first.compute,
                )
            )
        };
        (self.retrying(first, multiply))
            .map_err(|error| error.context(format_args!("multiplying {} shapes", products.len())))
    }
}
