//! Batches of several shapes in one cuBLAS call.

use super::caller::Caller;
use super::product::Product;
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
                    // A missing function, or types or scalars that it does not take: it has enqueued nothing.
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

    /// The grouped call has kernels of its own, which split no sum.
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
        let (first, groups) = (&products[0], || {
            products.iter().map(|it| (it.gemm(), it.count))
        });
        // SAFETY: the caller's terms. The shapes' tables lie end to end, and the handle is bound to the operation's stream.
        let call = |_: &_| unsafe {
            self.handle
                .gemm_grouped_batched(groups(), first.addresses())
        };
        let multiply = || self.submission.enqueue(call);
        (self.retrying(first, multiply))
            .map_err(|error| error.context(format_args!("multiplying {} shapes", products.len())))
    }
}
