//! Products through cuBLAS and cuBLASLt, with the ways round their faults.
//!
//! A call checks a handle out, binds it to its stream, and gives it the stream's [workspace]. So there are as many
//! handles as threads that multiply at once. On a full device, the handle's own workspace is used. cuBLASLt gets the
//! same handle and workspace.

mod batch;
mod caller;
mod faults;
mod fused;
mod grouped;
mod loan;
mod lt;
mod product;
mod scalars;
mod scratch;
mod shape;
mod workspace;

use cuda_copy_kernels::gemm::Scaling;
use smallvec::SmallVec;

pub(super) use self::batch::GemmBatch;
use self::caller::Caller;
use self::faults::{Fault, Faults};
pub use self::fused::{Activation, Fusion};
pub(super) use self::loan::Loan;
pub(super) use self::product::Product;
use self::scratch::{Moves, Scratch};
pub(super) use self::shape::{GemmShape, Sizes, batch_size};
use crate::launch::RawLaunch;
use crate::{Device, Fence, GemmElement, Operation, Output, Queue, Result, Submission};

/// A line on each published fault of `device`'s cuBLAS, for a diagnosis. Loads cuBLAS.
pub(crate) fn describe_faults(device: &Device) -> Result<Vec<String>> {
    Faults::of(device).map(Faults::describe)
}

impl Product {
    /// The faults to keep clear of, unless there is no cuBLAS, or a way round one takes scratch memory.
    #[inline]
    pub(super) fn faults_if_one_call(&self, device: &Device) -> Result<Option<Faults>> {
        if device.platform().libraries().cublas().is_err() {
            return Ok(None);
        }
        let faults = Faults::of(device)?;
        Ok((!scratch::needs_addresses(faults, self)).then_some(faults))
    }

    /// Enqueues a [lone](Self::lone) product as `operation`, which is of `queue`'s stream.
    ///
    /// # Safety
    ///
    /// `operation` must name the three matrices, C as written, and C may share no element with the others. `faults`
    /// must be [the product's](Self::faults_if_one_call) on the operation's device.
    #[inline]
    pub(super) unsafe fn submit(
        &mut self,
        queue: &Queue,
        operation: Operation<'_>,
        faults: Faults,
    ) -> Result<Fence> {
        queue.with_scalars(
            operation,
            faults,
            std::slice::from_mut(self),
            |operation, one| {
                // SAFETY: the caller's terms, and the operation names any copy of the scalars.
                Loan::multiply(operation, faults, |it| unsafe {
                    it.multiply_piece(&one[0])
                })
            },
        )
    }
}

impl Queue {
    /// Enqueues the kernels `before`, then `batches` through cuBLAS, then the kernels `after`, as `operation`.
    /// With no products it needs no cuBLAS.
    ///
    /// # Safety
    ///
    /// - `operation` must be of the queue's stream, and name every matrix and table, those of C as written.
    /// - Each address must be of a matrix with the batch's shape, and each table must hold `count` of
    ///   them, all with the [alignment that a table needs](GemmShape::table_alignment).
    /// - No matrix of C may share an element with any other matrix or table.
    /// - The launches must meet the terms of [`Submission::launch`].
    pub(super) unsafe fn submit_products<I: GemmElement, O: Output<I>>(
        &self,
        operation: Operation<'_>,
        [before, after]: [&[RawLaunch<'_>]; 2],
        scalars: [[f64; 2]; 2],
        batches: &[GemmBatch<I, O>],
    ) -> Result<Fence> {
        let launch = |submission: &Submission<'_>, launches: &[RawLaunch<'_>]| {
            // SAFETY: the caller's terms.
            (launches.iter()).try_for_each(|launch| unsafe { submission.launch(launch) })
        };
        let mut products = SmallVec::<[Product; 1]>::with_capacity(batches.len());
        for batch in batches {
            products.extend(batch.product(scalars, self.options().tf32)?);
        }
        if products.is_empty() {
            if before.is_empty() && after.is_empty() {
                return Ok(Fence::default());
            }
            return operation.submit_ours(|submission| {
                launch(submission, before).and_then(|()| launch(submission, after))
            });
        }
        let faults = Faults::of(self.device())?;
        self.submit_protected(
            operation,
            faults,
            &mut products,
            |caller, products, moves| {
                launch(caller.submission, before)?;
                // SAFETY: the caller's terms, and the operation names the scratch and any copy of the scalars too.
                unsafe { moves.around(caller.submission, || caller.multiply_all(products)) }?;
                launch(caller.submission, after)
            },
        )
    }

    /// Rewrites `products` as ones that cuBLAS gets right, names the memory that this takes in `operation`, and
    /// submits that. `enqueue` gets the new products, and the copies to make around them.
    #[inline]
    fn submit_protected(
        &self,
        operation: Operation<'_>,
        faults: Faults,
        products: &mut [Product],
        enqueue: impl FnOnce(&Caller<'_>, &[Product], &Moves) -> Result<()>,
    ) -> Result<Fence> {
        self.with_scalars(operation, faults, products, |operation, products| {
            let mut scratch = Scratch::new(self.stream(), faults);
            (products.iter_mut()).try_for_each(|product| scratch.protect(product))?;
            // Declared again after the scratch, which it borrows.
            let mut operation = operation;
            let moves = scratch.join(&mut operation)?;
            Loan::multiply(operation, faults, |caller| enqueue(caller, products, moves))
        })
    }

    /// Whether a fault of this cuBLAS makes the other kind of batch the better one: pointer tables for a
    /// strided batch, and strided batches for tables. May load cuBLAS, and fails as a product does.
    pub(super) fn wants_other_spacing<I: GemmElement, O: Output<I>>(
        &self,
        beta: [f64; 2],
        batch: &GemmBatch<I, O>,
    ) -> Result<bool> {
        if batch.is_ordinary_table() {
            return Ok(false);
        }
        let Some(product) = batch.product([Scaling::ONE, beta], self.options().tf32)? else {
            return Ok(false);
        };
        let faults = Faults::of(self.device())?;
        let needs_addresses = scratch::needs_addresses(faults, &product);
        Ok(match product.is_listed {
            true => needs_addresses,
            false => !needs_addresses && faults.threaten(&Fault::OF_STRIDES, &product),
        })
    }
}
