//! A stream's cuBLAS handle: warming it up, and lending it for other cuBLAS calls.

use cuda_copy_kernels::gemm::Scaling;

use super::cublas::{GemmBatch, GemmShape, Loan};
use crate::support::{invalid, lock};
use crate::sys::cublas::cublasHandle_t;
use crate::{
    Error, Fence, FusedOutput, Fusion, Matrices, MatricesMut, Operation, Pod, Queue, Result,
    Stream, Submission,
};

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
    /// That of [`Queue::from_stream`]. Does not block.
    pub fn new(stream: &Stream) -> Self {
        Self(Queue::from_stream(stream))
    }

    /// The stream that the handle is bound to.
    pub fn stream(&self) -> &Stream {
        self.0.stream()
    }

    /// Loads cuBLAS and our own product kernels, reserves a handle for as long as this stream lives, and runs one
    /// small product. Blocks until that is done. Fails inside a capture.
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

    /// Calls [`Queue::gemm_fused`], and blocks and fails as that does.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut ones = Buffer::new(&stream, Space::Device, 16 * 16)?;
    /// stream.fill(&mut ones, F8E4M3::from_f32(1.0))?;
    /// let mut scale = Buffer::new(&stream, Space::Device, 1)?;
    /// stream.fill(&mut scale, 0.5)?;
    /// let (x, mut y) = (ones.matrix(16, 16)?, Buffer::<f32>::new(&stream, Space::Pinned, 16 * 16)?);
    /// let fusion = Fusion::new().scales(&scale, &scale);
    /// Blas::new(&stream).gemm_fused(1.0, x, x.transpose(), 0.0, y.matrix_mut(16, 16)?, fusion)?;
    /// assert_eq!(y.view()?, [4.0; 256]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn gemm_fused<'a, A: Pod, B: Pod, O: FusedOutput<A, B>>(
        &self,
        alpha: O::Scalar,
        a: impl Into<Matrices<'a, A>>,
        b: impl Into<Matrices<'a, B>>,
        beta: O::Scalar,
        c: impl Into<MatricesMut<'a, O>>,
        fusion: Fusion<'a, O::Bias>,
    ) -> Result<Fence> {
        self.0.gemm_fused(alpha, a, b, beta, c, fusion)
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
        if operation.stream().core().id() != self.stream().core().id() {
            return Err(invalid!(
                "the operation was started on another stream than this cuBLAS handle's"
            )
            .into());
        }
        Loan::lend(self.stream(), operation, enqueue)
    }
}
