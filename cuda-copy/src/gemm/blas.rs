//! A stream's cuBLAS handle: warming it up, and lending it for other cuBLAS calls.

use cuda_copy_kernels::gemm::Scaling;

use super::cublas::{GemmBatch, GemmShape, Loan};
use crate::support::{invalid, lock};
use crate::sys::cublas::cublasHandle_t;
use crate::{Error, Fence, Operation, Queue, Result, Submission};

/// cuBLAS on one stream, as a [queue's](Queue::blas) products use it.
///
/// The first product on a device that needs cuBLAS loads it, and one that finds every handle in use by other
/// threads or [reserved](Self::warm_up) makes another. Both wait for the whole device, as may cuBLAS's first use
/// of each of its kernels. Such a product, and each method here that needs a handle, fails with
/// [`Unavailable`](crate::ErrorKind::Unavailable) if cuBLAS cannot be loaded.
#[derive(Clone, Debug)]
#[doc(alias = "cublasHandle_t")]
#[repr(transparent)]
pub struct Blas(Queue);

impl Queue {
    /// cuBLAS on [`stream`](Self::stream). Does not block.
    pub fn blas(&self) -> &Blas {
        // SAFETY: a `Blas` is a transparent wrapper of a queue, and has no invariant of its own.
        unsafe { &*std::ptr::from_ref(self).cast::<Blas>() }
    }
}

impl Blas {
    /// Loads cuBLAS and our own product kernels, reserves a handle for as long as this stream lives, and runs one
    /// small product. Blocks until that is done. Fails inside a capture, and if a kernel that suits the card does not load.
    pub fn warm_up(&self) -> Result<()> {
        let queue = &self.0;
        queue.stream().refuse_recording()?;
        super::warm_up(queue.stream())?;
        lock(&queue.stream().blas_turn().claim).is_reserved = true;
        let (input, mut output) = (queue.zeros::<f32>(32 * 32)?, queue.alloc::<f32>(32 * 32)?);
        let (input, output) = (input.matrix(32, 32)?, output.matrix_mut(32, 32)?);
        // The planner would give so small a product to a kernel of ours.
        let (shape, mut operation) = (
            GemmShape::new(0, input, input, &output)?,
            queue.stream().operation(),
        );
        let batch = GemmBatch::strided(shape, operation.product(input, input, output)?, [0; 3], 1);
        // SAFETY: the operation names the three matrices, and C is borrowed exclusively.
        unsafe {
            queue.submit_products(operation, [&[]; 2], [Scaling::ONE, Scaling::ZERO], &[batch])
        }?
        .wait()
    }

    /// As [`Operation::submit`], and also lends `enqueue` a cuBLAS handle bound to the stream, for any
    /// other cuBLAS call. Its stream, workspace, pointer mode and math mode are reset afterwards; anything else
    /// that `enqueue` sets it must restore, and it must not keep or destroy the handle. A product on
    /// this stream meanwhile needs a second handle, and may block to make one.
    ///
    /// Fails as `submit` does, or if `operation` is of another stream.
    pub fn submit<E: From<Error>>(
        &self,
        operation: Operation<'_>,
        enqueue: impl FnOnce(&Submission<'_>, cublasHandle_t) -> Result<(), E>,
    ) -> Result<Fence, E> {
        if operation.stream().core().id() != self.0.stream().core().id() {
            return Err(invalid!(
                "the operation was started on another stream than this cuBLAS handle's"
            )
            .into());
        }
        Loan::lend(self.0.stream(), operation, enqueue)
    }
}
