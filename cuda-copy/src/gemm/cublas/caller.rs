//! The calls that a product becomes: of cuBLAS, or of cuBLASLt where we must see the algorithm.

use std::ptr::without_provenance_mut;

use cuda_sys::Libraries;
use cuda_sys::cublas::*;

use super::faults::{Fault, Faults};
use super::product::{Cut, LONGEST_BATCH, Product};
use crate::device::Workspace;
use crate::fence::enqueue;
use crate::support::call;
use crate::{ErrorKind, Result, Submission};

/// A handle that is bound to an operation's stream and workspace, with its context current.
pub(super) struct Caller<'a> {
    pub(super) submission: &'a Submission<'a>,
    pub(super) handle: cublasHandle_t,
    pub(super) workspace: Workspace,
    pub(super) faults: Faults,
}

impl Caller<'_> {
    pub(super) fn libraries(&self) -> &Libraries {
        self.submission.stream.core().context().libraries()
    }

    /// How much of `product` one call may take.
    pub(super) fn cut(&self, product: &Product) -> Cut {
        let one_by_one = self
            .faults
            .threaten(&[Fault::FarMatrices, Fault::SharedInput], product);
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
        match product.beta.is_zero() {
            true => self.submission.stream.with_room(call),
            false => call(),
        }
    }

    /// Enqueues a product that is not fused.
    ///
    /// # Safety
    ///
    /// The operation must name its matrices and tables, those of C as written, and no matrix of C may
    /// share an element with another of them.
    pub(super) unsafe fn multiply(&self, product: &Product) -> Result<()> {
        product.pieces(self.cut(product)).try_for_each(|piece| {
            // SAFETY: the caller's terms.
            unsafe { self.multiply_piece(&piece) }.map_err(|error| {
                let ([m, n, k], count) = (piece.sizes.mnk, piece.count);
                let (rows, cols) = if piece.sizes.swapped { (n, m) } else { (m, n) };
                error.context(format_args!(
                    "multiplying {count} of {rows}×{k} by {k}×{cols}"
                ))
            })
        })
    }

    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply).
    unsafe fn multiply_piece(&self, piece: &Product) -> Result<()> {
        let threaten = |faults: &[Fault]| self.faults.threaten(faults, piece);
        if threaten(&[Fault::FarStep]) {
            // SAFETY: the caller's terms, and the algorithm is for this piece.
            return unsafe { self.matmul(piece, &self.algorithm(piece)?) };
        }
        if !threaten(&Fault::OF_ALGORITHM_66) {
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
            match threaten(&others) {
                true => self.gemm_ex(piece, cublasComputeType_t::CUBLAS_COMPUTE_32F_PEDANTIC),
                false => self.without_workspace(|| self.gemm_ex(piece, piece.compute)),
            }
        }
    }

    fn without_workspace(&self, multiply: impl FnOnce() -> Result<()>) -> Result<()> {
        let (cublas, (bytes, address)) = (
            self.libraries().cublas()?,
            self.workspace.unwrap_or_default(),
        );
        let address = without_provenance_mut(address as usize);
        // SAFETY: the handle is ours for this operation, and gets back the workspace that it had. After
        // a failure it is bound afresh.
        unsafe {
            call!(cublas, cublasSetWorkspace_v2(self.handle, address, 0))?;
            multiply()?;
            match self.workspace {
                Some(_) => call!(cublas, cublasSetWorkspace_v2(self.handle, address, bytes)),
                None => call!(
                    cublas,
                    cublasSetStream_v2(self.handle, self.submission.as_raw())
                ),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply), for one of a product's pieces.
    unsafe fn gemm_ex(&self, piece: &Product, compute: cublasComputeType_t) -> Result<()> {
        let (cublas, handle, stream) = (
            self.libraries().cublas()?,
            self.handle,
            self.submission.stream.core(),
        );
        let ([m, n, k], [lda, ldb, ldc]) = (piece.sizes.mnk, piece.sizes.leading);
        let ([op_a, op_b], [a, b, c]) = (piece.operations(), piece.pointers());
        let [step_a, step_b, step_c] = piece.operands.map(|it| it.stride as i64);
        let [input, _, output] = piece.operands.map(|it| it.element);
        let (alpha, beta, count) = (
            piece.alpha.as_ptr(),
            piece.beta.as_ptr(),
            piece.count as i32,
        );
        let algo = cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;
        // SAFETY: the caller's terms. cuBLAS reads the scalars before it returns.
        self.retrying(piece, || unsafe {
            match (piece.is_listed, count) {
                (true, _) => enqueue!(
                    stream,
                    cublas,
                    cublasGemmBatchedEx(
                        handle,
                        op_a,
                        op_b,
                        m,
                        n,
                        k,
                        alpha,
                        a.cast(),
                        input,
                        lda,
                        b.cast(),
                        input,
                        ldb,
                        beta,
                        c.cast(),
                        output,
                        ldc,
                        count,
                        compute,
                        algo,
                    )
                ),
                (false, 1) => enqueue!(
                    stream,
                    cublas,
                    cublasGemmEx(
                        handle, op_a, op_b, m, n, k, alpha, a, input, lda, b, input, ldb, beta, c,
                        output, ldc, compute, algo,
                    )
                ),
                (false, _) => enqueue!(
                    stream,
                    cublas,
                    cublasGemmStridedBatchedEx(
                        handle, op_a, op_b, m, n, k, alpha, a, input, lda, step_a, b, input, ldb,
                        step_b, beta, c, output, ldc, step_c, count, compute, algo,
                    )
                ),
            }
        })
    }
}
