//! cuBLASLt's descriptors of one problem, and the two calls that take them.

use std::ffi::c_void;
use std::ptr::{self, null_mut, without_provenance_mut};

use cuda_sys::cublas::cublasHandle_t;
use cuda_sys::cublas_lt::{
    cublasLtMatmulDescAttributes_t as Product, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as Matrix, *,
};

use super::problem::Problem;
use crate::blas::settings::operation;
use crate::error::{call, quietly};
use crate::handles::Workspace;
use crate::stream_lock::enqueue;
use crate::{Error, ErrorKind, Result, Submission};

pub(super) struct Addresses {
    /// The first matrix of A, B and C.
    pub(super) matrices: [u64; 3],
    /// The bias and the scales of A and B, or zero for one that is absent.
    pub(super) vectors: [u64; 3],
}

/// Sets an attribute to a value, which must be of the attribute's type.
macro_rules! set {
    ($lt:expr, $function:ident($target:expr, $attribute:expr, $value:expr)) => {{
        let value = $value;
        call!(
            $lt,
            $function(
                $target,
                $attribute,
                ptr::from_ref(&value).cast(),
                size_of_val(&value)
            )
        )
    }};
}

/// They are the host's alone: enqueued work does not need them. Each is null until it is made.
pub(super) struct Descriptors<'a> {
    lt: &'a CublasLt,
    product: cublasLtMatmulDesc_t,
    layouts: [cublasLtMatrixLayout_t; 3],
    order: [usize; 3],
}

impl<'a> Descriptors<'a> {
    pub(super) fn new(lt: &'a CublasLt, problem: &Problem, addresses: &Addresses) -> Result<Self> {
        let (sizes, order) = (problem.sizes, problem.sizes.order());
        let mut this = Self {
            lt,
            product: null_mut(),
            layouts: [null_mut(); 3],
            order,
        };
        let ([m, n, k], [flip_a, flip_b]) = (sizes.mnk.map(|size| size as u64), sizes.transposed);
        let shapes = [
            if flip_a { (k, m) } else { (m, k) },
            if flip_b { (n, k) } else { (k, n) },
            (m, n),
        ];
        let [bias, scales @ ..] = addresses.vectors;
        // SAFETY: each pointer is to a live local or a descriptor just made, and each value has the
        // type that the header gives for its attribute. No address of the device is followed.
        unsafe {
            call!(
                lt,
                cublasLtMatmulDescCreate(&mut this.product, problem.compute, problem.scalar)
            )?;
            let (transposed, plain) = (
                operation(true).0,
                cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
            );
            for (attribute, value, is_needed) in [
                (Product::CUBLASLT_MATMUL_DESC_TRANSA, transposed, flip_a),
                (Product::CUBLASLT_MATMUL_DESC_TRANSB, transposed, flip_b),
                (
                    Product::CUBLASLT_MATMUL_DESC_EPILOGUE,
                    problem.epilogue.0,
                    problem.epilogue != plain,
                ),
                (
                    Product::CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE,
                    problem.bias.0,
                    bias != 0 && problem.bias != problem.types[2],
                ),
            ] {
                if is_needed {
                    set!(
                        lt,
                        cublasLtMatmulDescSetAttribute(this.product, attribute, value)
                    )?;
                }
            }
            for (attribute, address) in [
                (Product::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias),
                (
                    Product::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                    scales[order[0]],
                ),
                (
                    Product::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                    scales[order[1]],
                ),
            ] {
                if address != 0 {
                    set!(
                        lt,
                        cublasLtMatmulDescSetAttribute(this.product, attribute, address)
                    )?;
                }
            }
            for (it, layout) in this.layouts.iter_mut().enumerate() {
                let ((rows, cols), leading) = (shapes[it], sizes.leading[it].into());
                call!(
                    lt,
                    cublasLtMatrixLayoutCreate(layout, problem.types[it], rows, cols, leading)
                )?;
                if problem.count > 1 {
                    let count = Matrix::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
                    let stride = Matrix::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
                    set!(
                        lt,
                        cublasLtMatrixLayoutSetAttribute(*layout, count, problem.count)
                    )?;
                    set!(
                        lt,
                        cublasLtMatrixLayoutSetAttribute(*layout, stride, problem.strides[it])
                    )?;
                }
            }
        }
        Ok(this)
    }

    /// Asks for the best algorithm.
    ///
    /// # Safety
    ///
    /// `handle` must be live, with its context current.
    pub(super) unsafe fn choose(
        &self,
        handle: cublasHandle_t,
        problem: &Problem,
    ) -> Result<cublasLtMatmulAlgo_t> {
        let (lt, [a, b, c], mut preference) = (self.lt, self.layouts, null_mut());
        let (mut best, mut found) = (cublasLtMatmulHeuristicResult_t::default(), 0);
        let [of_a, of_b, of_c, of_result] = problem.alignments;
        // The other schemes round partial sums to C's type.
        let exact = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE.0;
        // SAFETY: as in `new`, and a cuBLAS handle serves as one of cuBLASLt. There is room for the one
        // result, and the preference is not used after it is destroyed.
        let outcome = unsafe {
            call!(lt, cublasLtMatmulPreferenceCreate(&mut preference))?;
            let mut ask = || {
                for (attribute, value) in [
                    (
                        Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                        exact,
                    ),
                    (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, of_a),
                    (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, of_b),
                    (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, of_c),
                    (
                        Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                        of_result,
                    ),
                ] {
                    set!(
                        lt,
                        cublasLtMatmulPreferenceSetAttribute(preference, attribute, value)
                    )?;
                }
                let room = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
                set!(
                    lt,
                    cublasLtMatmulPreferenceSetAttribute(
                        preference,
                        room,
                        problem.workspace as u64
                    )
                )?;
                call!(
                    lt,
                    cublasLtMatmulAlgoGetHeuristic(
                        handle.cast(),
                        self.product,
                        a,
                        b,
                        c,
                        c,
                        preference,
                        1,
                        &mut best,
                        &mut found
                    )
                )
            };
            let outcome = ask();
            quietly(|| call!(lt, cublasLtMatmulPreferenceDestroy(preference)));
            outcome
        };
        const NONE: &str = "cuBLASLt has no kernel for these types, sizes and alignments: pad each line to a multiple of 16 bytes, or multiply without fusing";
        match outcome {
            Ok(()) if found > 0 && best.state == cublasStatus_t::CUBLAS_STATUS_SUCCESS => {
                Ok(best.algo)
            }
            Ok(()) => Err(Error::new(ErrorKind::Unsupported, NONE)),
            // It also calls some shapes that it has no kernel for invalid.
            Err(error)
                if error.kind() == ErrorKind::Unsupported
                    || error.code() == Some(cublasStatus_t::CUBLAS_STATUS_INVALID_VALUE.0) =>
            {
                Err(error.context(NONE).with_kind(ErrorKind::Unsupported))
            }
            Err(error) => Err(error),
        }
    }

    /// # Safety
    ///
    /// `handle` must be live, and the scalars of the problem's type. The operation must name the
    /// workspace, the vectors, and the problem's matrices, which start at `matrices` in the order A, B,
    /// C. `algorithm` must be chosen for the problem, and all must be as aligned as that says.
    pub(super) unsafe fn enqueue<S>(
        &self,
        submission: &Submission<'_>,
        handle: cublasHandle_t,
        algorithm: &cublasLtMatmulAlgo_t,
        scalars: [&S; 2],
        matrices: [u64; 3],
        workspace: Workspace,
    ) -> Result<()> {
        let pointer = |address: u64| without_provenance_mut::<c_void>(address as usize);
        let ([a, b, c], [of_a, of_b, of_c]) =
            (self.order.map(|it| pointer(matrices[it])), self.layouts);
        let [alpha, beta] = scalars.map(|it| ptr::from_ref(it).cast());
        let (bytes, workspace) = workspace.unwrap_or_default();
        // SAFETY: the caller's terms. The scalars are read before the call returns.
        unsafe {
            enqueue!(
                submission.stream.core(),
                self.lt,
                cublasLtMatmul(
                    handle.cast(),
                    self.product,
                    alpha,
                    a,
                    of_a,
                    b,
                    of_b,
                    beta,
                    c,
                    of_c,
                    c,
                    of_c,
                    algorithm,
                    pointer(workspace),
                    bytes,
                    submission.as_raw(),
                )
            )
        }
    }
}

impl Drop for Descriptors<'_> {
    fn drop(&mut self) {
        for layout in self.layouts.into_iter().filter(|it| !it.is_null()) {
            // SAFETY: the descriptor is ours, and not used again.
            quietly(|| unsafe { call!(self.lt, cublasLtMatrixLayoutDestroy(layout)) });
        }
        if !self.product.is_null() {
            // SAFETY: as above.
            quietly(|| unsafe { call!(self.lt, cublasLtMatmulDescDestroy(self.product)) });
        }
    }
}
