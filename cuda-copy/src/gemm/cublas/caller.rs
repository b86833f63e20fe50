//! The calls that a product becomes: of cuBLAS, or of cuBLASLt where we must see the algorithm or gain by keeping it.

use cuda_rt::cublas::{CublasHandle, Gemm};

use super::faults::{Fault, Faults};
use super::product::{Cut, LONGEST_BATCH, Product};
use crate::device::Workspace;
use crate::sys::cublas::cublasComputeType_t;
use crate::{ErrorKind, Result, Submission};

/// A handle that is bound to an operation's stream and workspace.
pub(super) struct Caller<'a> {
    pub(super) submission: &'a Submission<'a>,
    pub(super) handle: &'a CublasHandle,
    pub(super) workspace: Workspace,
    pub(super) faults: Faults,
}

impl Caller<'_> {
    /// How much of `product` one call may take.
    pub(super) fn cut(&self, product: &Product) -> Cut {
        let one_by_one = product.has_scale_vectors()
            || self.faults.threaten(&[Fault::FarMatrices], product)
            || self.faults.threaten(&Fault::OF_STRIDES, product);
        Cut {
            products: if one_by_one { 1 } else { LONGEST_BATCH },
            columns: usize::MAX,
        }
    }

    /// Makes a call, and again if it ran out of memory. cuBLAS does not promise that such a call has
    /// changed nothing, so that is only for one which does not read C.
    pub(super) fn retrying(
        &self,
        product: &Product,
        mut call: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        match product.reads_c() {
            true => call(),
            false => self.submission.stream.with_room(call),
        }
    }

    /// Enqueues a product that is not fused.
    ///
    /// # Safety
    ///
    /// The operation must name its matrices and tables, those of C as written, and no matrix of C may
    /// share an element with another of them.
    pub(super) unsafe fn multiply(&self, product: &Product) -> Result<()> {
        // SAFETY: the caller's terms.
        (product.pieces(self.cut(product))).try_for_each(|it| unsafe { self.multiply_piece(&it) })
    }

    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply), for a product that needs no [cut](Self::cut).
    pub(super) unsafe fn multiply_piece(&self, piece: &Product) -> Result<()> {
        // SAFETY: the caller's terms.
        unsafe { self.call(piece) }.map_err(|error| {
            let ([m, n, k], count) = (piece.sizes.mnk, piece.count);
            let (rows, cols) = if piece.sizes.swapped { (n, m) } else { (m, n) };
            error.context(format_args!(
                "multiplying {count} of {rows}×{k} by {k}×{cols}"
            ))
        })
    }

    /// # Safety
    ///
    /// As for [`multiply_piece`](Self::multiply_piece).
    unsafe fn call(&self, piece: &Product) -> Result<()> {
        // With its algorithm known, cuBLASLt takes the host a microsecond less than `cublasGemmEx`, which looks it up.
        if piece.is_lone_halves() && self.workspace.is_some() {
            // SAFETY: the caller's terms, and the algorithm is for this piece.
            match (self.algorithm(piece)).and_then(|it| unsafe { self.matmul(piece, &it) }) {
                // It has enqueued nothing.
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::Unsupported | ErrorKind::Unavailable
                    ) => {}
                outcome => return outcome,
            }
        }
        if self.faults.threaten(&[Fault::FarStep], piece) {
            // SAFETY: the caller's terms, and the algorithm is for this piece.
            return unsafe { self.matmul(piece, &self.algorithm(piece)?) };
        }
        if !self.faults.threaten(&Fault::OF_ALGORITHM_66, piece) {
            // SAFETY: the caller's terms.
            return unsafe { self.gemm_ex(piece, piece.compute) };
        }
        if !piece.is_listed || self.faults.lt_takes_tables() {
            match self.algorithm(piece) {
                // SAFETY: the caller's terms, and the algorithm is for this piece.
                Ok(algorithm) => return unsafe { self.matmul(piece, &algorithm) },
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                Err(error) => return Err(error),
            }
        }
        // cuBLAS does not show its algorithm. But pedantic sums keep it off the tensor cores, and it
        // cannot split a sum without a workspace.
        let others = [Fault::FarLines, Fault::TensorMemory, Fault::LargeCluster];
        // SAFETY: the caller's terms.
        unsafe {
            match self.faults.threaten(&others, piece) {
                true => self.gemm_ex(piece, cublasComputeType_t::CUBLAS_COMPUTE_32F_PEDANTIC),
                false => self.without_workspace(|| self.gemm_ex(piece, piece.compute)),
            }
        }
    }

    fn without_workspace(&self, multiply: impl FnOnce() -> Result<()>) -> Result<()> {
        let (bytes, address) = self.workspace.unwrap_or_default();
        // SAFETY: a workspace of no bytes is never touched.
        unsafe { self.handle.set_workspace(address, 0) }?;
        // After a failure, the handle is bound afresh.
        multiply()?;
        match self.workspace {
            // SAFETY: this is the workspace that the handle had, which the operation names.
            Some(_) => unsafe { self.handle.set_workspace(address, bytes) },
            None => self
                .handle
                .set_stream(self.submission.stream.core().inner()),
        }
    }

    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply), for one of a product's pieces.
    unsafe fn gemm_ex(&self, piece: &Product, compute: cublasComputeType_t) -> Result<()> {
        let (gemm, at) = (
            Gemm {
                compute,
                ..piece.gemm()
            },
            piece.addresses(),
        );
        // SAFETY: the caller's terms, and the handle is bound to the operation's stream.
        let call = |_: &_| unsafe {
            match (piece.is_listed, piece.count) {
                (true, count) => self.handle.gemm_batched(&gemm, at, count),
                (false, 1) => self.handle.gemm(&gemm, at),
                (false, count) => {
                    self.handle
                        .gemm_strided_batched(&gemm, at, piece.strides(), count)
                }
            }
        };
        self.retrying(piece, || self.submission.enqueue(call))
    }
}
