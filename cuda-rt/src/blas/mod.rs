//! Matrix products through cuBLAS.

mod call;
mod element;
mod handles;
mod shape;

use cuda_sys::cublas::cublasHandle_t;

pub use self::call::GemmBatch;
pub use self::element::{Element, Output};
use self::handles::BlasHandle;
pub(crate) use self::handles::Handles;
pub use self::shape::{GemmShape, batch_size};
use crate::error::invalid;
use crate::ledger::Mode;
use crate::memory::Region;
use crate::{
    Buffer, Error, Fence, MatMut, MatRef, Matrices, MatricesMut, Operation, Result, Space, Stream,
    Submission,
};

/// cuBLAS on one stream: C = alpha × A × B + beta × C.
///
/// Sums of halves are kept in `f32`. With a beta of zero, C is not read.
///
/// Making one is free. The first product on a device loads cuBLAS, and the first on a stream may
/// have to make its handle; both wait for the whole device, as may cuBLAS's first use of each of its
/// kernels. After that no method blocks. All fail with
/// [`ErrorKind::Unavailable`](crate::ErrorKind::Unavailable) if cuBLAS cannot be loaded.
#[derive(Clone, Debug)]
#[doc(alias = "cublasHandle_t")]
pub struct Blas {
    stream: Stream,
    tf32: bool,
}

impl Blas {
    /// cuBLAS on `stream`.
    pub fn new(stream: &Stream) -> Self {
        Self {
            stream: stream.clone(),
            tf32: false,
        }
    }

    /// Lets `f32` products round their inputs to TF32, which is faster on tensor cores. It is off by
    /// default.
    #[must_use]
    pub fn tf32(self, allow: bool) -> Self {
        Self {
            tf32: allow,
            ..self
        }
    }

    /// The stream that the products run on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Loads cuBLAS, makes this stream's handle and runs one small product. Blocks until that is done.
    pub fn warm_up(&self) -> Result<()> {
        let input = Buffer::<f32>::zeros(&self.stream, Space::Device, 32 * 32)?;
        let mut output = Buffer::<f32>::new(&self.stream, Space::Device, 32 * 32)?;
        let input = input.matrix(32, 32)?;
        self.gemm(1.0, input, input, 0.0, output.matrix_mut(32, 32)?)?
            .wait()
    }

    /// Enqueues one product. Fails if the shapes do not fit together, if a size is past `i32::MAX`,
    /// or if an operand is in another device's memory.
    #[doc(alias = "cublasGemmEx", alias = "cublasSgemm", alias = "matmul")]
    pub fn gemm<I: Element, O: Output<I>>(
        &self,
        alpha: I::Scalar,
        a: MatRef<'_, I>,
        b: MatRef<'_, I>,
        beta: I::Scalar,
        c: MatMut<'_, O>,
    ) -> Result<Fence> {
        self.gemm_strided_batched(alpha, a, b, beta, c)
    }

    /// Enqueues a product for each matrix of C. A and B each give that many, or one for all to share.
    /// Fails if they do not, or as [`gemm`](Self::gemm) does.
    #[doc(
        alias = "cublasGemmStridedBatchedEx",
        alias = "cublasSgemmStridedBatched"
    )]
    pub fn gemm_strided_batched<'a, I: Element, O: Output<I>>(
        &self,
        alpha: I::Scalar,
        a: impl Into<Matrices<'a, I>>,
        b: impl Into<Matrices<'a, I>>,
        beta: I::Scalar,
        c: impl Into<MatricesMut<'a, O>>,
    ) -> Result<Fence> {
        let (mut a, mut b, mut c) = (a.into(), b.into(), c.into());
        let counts = [a.len(), b.len(), c.len()];
        let strides = [
            (a.stride, a.len()),
            (b.stride, b.len()),
            (c.0.stride, c.len()),
        ]
        .map(|(stride, len)| if len > 1 { stride } else { 0 });
        let (a, b, c) = (a.next(), b.next(), c.next());
        let count = batch_size(
            counts[0],
            counts[1],
            counts[2],
            c.as_ref().is_some_and(|c| c.0.layout.is_empty()),
        )?;
        let (Some(a), Some(b), Some(c)) = (a, b, c) else {
            return Ok(Fence::default());
        };

        let shape = GemmShape::new(0, a, b, &c)?;
        let mut operation = self.stream.operation();
        let addresses = operation.product(a, b, c)?;
        // SAFETY: each batch lies in the one allocation of its first matrix, which the operation
        // names, and the matrices of C are disjoint and borrowed exclusively.
        unsafe {
            self.gemm_batched(
                operation,
                alpha,
                beta,
                &[GemmBatch::strided(shape, addresses, strides, count)],
            )
        }
    }

    /// Enqueues batches over raw addresses or pointer tables, under one fence. `cuda-copy`'s queue has
    /// the safe form. Fails if `operation` is of another stream, or if cuBLAS does; some batches may
    /// then be enqueued.
    ///
    /// # Safety
    ///
    /// - `operation` must name the allocation of every matrix and table, those of C as written.
    /// - Each address must be of a matrix with the batch's shape, and each table must hold `count` of
    ///   them, all with the [alignment that a table needs](GemmShape::table_alignment).
    /// - No matrix of C may share an element with any other matrix or table.
    pub unsafe fn gemm_batched<I: Element, O: Output<I>>(
        &self,
        operation: Operation<'_>,
        alpha: I::Scalar,
        beta: I::Scalar,
        batches: &[GemmBatch<I, O>],
    ) -> Result<Fence> {
        if batches.iter().all(GemmBatch::is_empty) {
            return Ok(Fence::default());
        }
        let cublas = self.stream.core().context().libraries().cublas()?;
        // Threads that share a stream take turns, so that none has to make a second handle.
        let _turn = crate::sync::lock(self.stream.blas_turn());
        self.run(operation, true, |_, handle| {
            batches
                .iter()
                .filter(|batch| !batch.is_empty())
                .try_for_each(|batch| {
                    // SAFETY: the caller's terms.
                    unsafe { batch.enqueue(cublas, handle, [alpha, beta], self.tf32) }
                })
        })
    }

    /// As [`Operation::submit`], and also lends `enqueue` a cuBLAS handle bound to the stream, for any
    /// other cuBLAS call. Its stream, pointer mode and math mode are reset afterwards; anything else
    /// that `enqueue` sets it must restore, and it must not keep or destroy the handle. A product on
    /// this stream meanwhile needs a second handle, and may block to make one.
    ///
    /// Fails as `submit` does, or if `operation` is of another stream.
    pub fn submit<E: From<Error>>(
        &self,
        operation: Operation<'_>,
        enqueue: impl FnOnce(&Submission<'_>, cublasHandle_t) -> Result<(), E>,
    ) -> Result<Fence, E> {
        self.run(operation, false, enqueue)
    }

    fn run<E: From<Error>>(
        &self,
        operation: Operation<'_>,
        keeps_modes: bool,
        enqueue: impl FnOnce(&Submission<'_>, cublasHandle_t) -> Result<(), E>,
    ) -> Result<Fence, E> {
        if operation.stream().core().id() != self.stream.core().id() {
            return Err(invalid!(
                "the operation was started on another stream than this cuBLAS handle's"
            )
            .into());
        }
        let handle = self
            .stream
            .device()
            .blas_handles()
            .check_out(&self.stream)?;
        let mut loan = Loan {
            stream: &self.stream,
            handle: Some(handle),
            end: None,
        };
        let fence = operation.submit(|submission| {
            let Some(handle) = &mut loan.handle else {
                return Ok(());
            };
            let raw = handle.configure()?;
            handle.configured = keeps_modes;
            enqueue(submission, raw)
        })?;
        loan.end = Some(fence.clone());
        Ok(fence)
    }
}

/// Returns a handle on every exit, since dropping it would wait for the device.
struct Loan<'a> {
    stream: &'a Stream,
    handle: Option<BlasHandle>,
    end: Option<Fence>,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let Some(mut handle) = self.handle.take() else {
            return;
        };
        // Work may have been enqueued before a failure. If even its end cannot be marked, the handle
        // stays with this stream's id for good.
        match self.end.take().map_or_else(|| self.stream.fence(), Ok) {
            Ok(end) => handle.last_use = Some(end),
            Err(error) if error.kind() == crate::ErrorKind::Capturing => {}
            Err(_) => handle.last_use = None,
        }
        self.stream.device().blas_handles().check_in(handle);
    }
}

impl<'a> Operation<'a> {
    /// Notes that the work computes `c` from `a` and `b`, and returns their three addresses.
    ///
    /// Does not block. Fails if one is in the memory of another device, even a peer.
    #[inline]
    pub fn product<I: Element, O: Output<I>>(
        &mut self,
        a: MatRef<'a, I>,
        b: MatRef<'a, I>,
        c: MatMut<'a, O>,
    ) -> Result<[u64; 3]> {
        let regions = [a.span.region(), b.span.region(), c.0.span.region()];
        if self.last_product != Some(regions.map(Region::id)) {
            self.name_operands(regions)?;
        }
        Ok(regions.map(|region| region.address))
    }

    fn name_operands(&mut self, regions: [Region<'a>; 3]) -> Result<()> {
        let device = self.stream().device();
        for (region, (name, mode)) in
            regions
                .into_iter()
                .zip([("A", Mode::Read), ("B", Mode::Read), ("C", Mode::Write)])
        {
            if region.device() != device && region.space() == Space::Device {
                device.check_platform(region.device())?;
                let (there, here) = (region.device().ordinal(), device.ordinal());
                return Err(invalid!(
                    "a matrix of {name} is on device {there}, but the product runs on device {here}: copy it over first"
                ));
            }
            self.address(region, mode)?;
        }
        // An empty region names nothing, so it does not speak for its allocation.
        self.last_product = regions
            .iter()
            .all(|region| region.bytes > 0)
            .then(|| regions.map(Region::id));
        Ok(())
    }
}
