//! Matrix products through cuBLAS.

mod batch;
mod caller;
mod faults;
mod fused;
mod grouped;
mod loan;
mod lt;
mod product;
mod scratch;
mod shape;

use smallvec::SmallVec;

pub use self::batch::GemmBatch;
use self::faults::{Fault, Faults};
pub use self::fused::{Activation, Fusion};
use self::loan::Loan;
use self::product::Product;
use self::scratch::Scratch;
use self::shape::Even;
pub use self::shape::{GemmShape, batch_size};
use super::widen;
use crate::buffer::{Reach, Region};
use crate::fence::Mode;
use crate::launch::RawLaunch;
use crate::support::{invalid, lock};
use crate::sys::cublas::cublasHandle_t;
use crate::{
    Buffer, Device, Element, Error, Fence, FusedOutput, MatMut, MatRef, Matrices, MatricesMut,
    Operation, Output, Queue, Result, Space, Stream, Submission,
};

/// cuBLAS on one stream: C = alpha × A × B + beta × C.
///
/// Sums of halves are kept in `f32`. With a beta of zero, of either sign, C is not read, and with such an
/// alpha A and B do not count. A product that one of cuBLAS's known faults could strike takes another way,
/// which may need scratch memory.
///
/// Making one is free. The first product on a device loads cuBLAS, and a product that finds every
/// handle in use by other threads or [reserved](Self::warm_up) makes another; both wait for the whole
/// device, as may cuBLAS's first use of each of its kernels. Otherwise no method blocks. All fail with
/// [`ErrorKind::Unavailable`](crate::ErrorKind::Unavailable) if cuBLAS cannot be loaded.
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
    /// cuBLAS on `stream`.
    pub fn new(stream: &Stream) -> Self {
        Self(Queue::from_stream(stream))
    }

    /// Lets `f32` products round their inputs to TF32, which is faster on tensor cores. It is off by
    /// default.
    #[must_use]
    pub fn tf32(self, allow: bool) -> Self {
        Self(self.0.options().clone().tf32(allow).over(self.stream()))
    }

    /// The stream that the products run on.
    pub fn stream(&self) -> &Stream {
        self.0.stream()
    }

    /// Loads cuBLAS, reserves a handle for as long as this stream lives, and runs one small product. On a queue's `Blas` it
    /// also loads the queue's product kernels. Blocks until that is done.
    pub fn warm_up(&self) -> Result<()> {
        self.stream().refuse_recording()?;
        super::warm_up(self.stream())?;
        lock(&self.stream().blas_turn().claim).is_reserved = true;
        let input = Buffer::<f32>::zeros(self.stream(), Space::Device, 32 * 32)?;
        let mut output = Buffer::<f32>::new(self.stream(), Space::Device, 32 * 32)?;
        let input = input.matrix(32, 32)?;
        self.gemm(1.0, input, input, 0.0, output.matrix_mut(32, 32)?)?
            .wait()
    }

    /// Enqueues one product. Fails if the shapes do not fit together, if a size is past `i32::MAX`,
    /// if an input has strides that a [`MatMut`] could not have, or if an operand is in another
    /// device's memory.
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
        let Some(Even {
            first: (a, b, c),
            strides,
            count,
        }) = Even::of(a.into(), b.into(), c.into())?
        else {
            return Ok(Fence::default());
        };
        let shape = GemmShape::new(0, a, b, &c)?;
        let mut operation = self.stream().operation();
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
    /// the safe form. Fails, with nothing enqueued, if `operation` is of another stream or a shape has
    /// strides that a [`MatMut`] could not have. If cuBLAS fails, some batches may be enqueued.
    ///
    /// It is [`Unsupported`](crate::ErrorKind::Unsupported) for tables where only the matrices' addresses
    /// give a way round a fault of this cuBLAS:
    ///
    /// - an alpha of 0, where a k of 0 would need more alignment;
    /// - a k or an alpha of 0, before cuBLAS 12.6;
    /// - vectors of millions of elements, and lines that are many megabytes apart.
    ///
    /// # Safety
    ///
    /// - `operation` must name the allocation of every matrix and table, those of C as written.
    /// - Each address must be of a matrix with the batch's shape, and each table must hold `count` of
    ///   them, all with the [alignment that a table needs](GemmShape::table_alignment).
    /// - No matrix of C may share an element with any other matrix or table.
    /// - If the stream [is recording](Stream::is_recording), the tables must be so at each replay.
    pub unsafe fn gemm_batched<I: Element, O: Output<I>>(
        &self,
        operation: Operation<'_>,
        alpha: I::Scalar,
        beta: I::Scalar,
        batches: &[GemmBatch<I, O>],
    ) -> Result<Fence> {
        // SAFETY: the caller's terms, and there are no launches.
        unsafe { self.gemm_batched_between(operation, [&[], &[]], alpha, beta, batches) }
    }

    /// As [`gemm_batched`](Self::gemm_batched), with kernels `before` and `after` the products in the
    /// same operation. With no products it needs no cuBLAS. It also fails as
    /// [`Submission::launch`] does.
    ///
    /// # Safety
    ///
    /// As for `gemm_batched`, and for `Submission::launch`.
    pub(crate) unsafe fn gemm_batched_between<I: Element, O: Output<I>>(
        &self,
        operation: Operation<'_>,
        [before, after]: [&[RawLaunch<'_>]; 2],
        alpha: I::Scalar,
        beta: I::Scalar,
        batches: &[GemmBatch<I, O>],
    ) -> Result<Fence> {
        let launch = |submission: &Submission<'_>, launches: &[RawLaunch<'_>]| {
            // SAFETY: the caller's terms.
            (launches.iter()).try_for_each(|launch| unsafe { submission.launch(launch) })
        };
        let mut products = SmallVec::<[Product; 1]>::with_capacity(batches.len());
        for batch in batches {
            products.extend(batch.product([alpha, beta].map(widen), self.0.options().tf32)?);
        }
        if products.is_empty() {
            if before.is_empty() && after.is_empty() {
                return Ok(Fence::default());
            }
            self.check_stream(&operation)?;
            return operation.submit_ours(|submission| {
                launch(submission, before).and_then(|()| launch(submission, after))
            });
        }
        let faults = Faults::of(self.stream().device())?;
        self.check_stream(&operation)?;
        let mut scratch = Scratch::new(self.stream(), faults);
        (products.iter_mut()).try_for_each(|product| scratch.protect(product))?;
        // Declared again after the scratch, which it borrows.
        let mut operation = operation;
        let moves = scratch.join(&mut operation)?;
        Loan::multiply(self.stream(), operation, faults, |caller| {
            launch(caller.submission, before)?;
            // SAFETY: the caller's terms, and the operation names the scratch too.
            unsafe { moves.around(caller.submission, || caller.multiply_all(&products)) }?;
            launch(caller.submission, after)
        })
    }

    /// Whether a fault of this cuBLAS makes the other kind of batch the better one: pointer tables for a
    /// strided batch, and strided batches for tables. May load cuBLAS, and fails as a product does.
    pub(crate) fn wants_other_spacing<I: Element, O: Output<I>>(
        &self,
        beta: I::Scalar,
        batch: &GemmBatch<I, O>,
    ) -> Result<bool> {
        if batch.is_ordinary_table() {
            return Ok(false);
        }
        let scalars = [1.0, widen(beta)];
        let Some(product) = batch.product(scalars, self.0.options().tf32)? else {
            return Ok(false);
        };
        let faults = Faults::of(self.stream().device())?;
        let needs_addresses = scratch::needs_addresses(faults, &product);
        Ok(match product.is_listed {
            true => needs_addresses,
            false => !needs_addresses && faults.threaten(&[Fault::SharedInput], &product),
        })
    }

    /// A line on each published fault of `device`'s cuBLAS, for a diagnosis. Loads cuBLAS.
    pub(crate) fn describe_faults(device: &Device) -> Result<Vec<String>> {
        Faults::of(device).map(Faults::describe)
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
        self.check_stream(&operation)?;
        Loan::lend(self.stream(), operation, enqueue)
    }

    fn check_stream(&self, operation: &Operation<'_>) -> Result<()> {
        if operation.stream().core().id() == self.stream().core().id() {
            return Ok(());
        }
        Err(invalid!(
            "the operation was started on another stream than this cuBLAS handle's"
        ))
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
        Ok([
            self.operand("a matrix of A", a.span().region(), Mode::Read)?,
            self.operand("a matrix of B", b.span().region(), Mode::Read)?,
            self.operand("a matrix of C", c.0.span().region(), Mode::Write)?,
        ])
    }

    #[inline]
    fn operand(&mut self, name: &str, region: Region<'a>, mode: Mode) -> Result<u64> {
        let device = self.stream().device();
        if region.reach(device)? != Reach::Direct && region.space() == Space::Device {
            let (there, here) = (region.device().ordinal(), device.ordinal());
            return Err(invalid!(
                "{name} is on device {there}, but the product runs on device {here}: copy it over first"
            ));
        }
        self.address(region, mode)
    }
}
