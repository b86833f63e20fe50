//! cuBLASLt's GEMM, which has epilogues and lets its caller see and change the algorithm.

use std::fmt;
use std::ptr::{self, null_mut};

use bytemuck::{Pod, bytes_of};
use cuda_sys::cublas_lt::{
    cublasLtMatmulAlgoConfigAttributes_t as Setting, cublasLtMatmulDescAttributes_t as OfProduct,
    cublasLtMatmulPreferenceAttributes_t as OfPreference,
    cublasLtMatrixLayoutAttribute_t as OfMatrix, *,
};

use super::gemm::{Arguments, batch_count, pointers};
use super::{CublasHandle, ExitGuard, Gemm};
use crate::error::{call, quietly};
use crate::{CuStream, Result};

/// How the matrices of a [`Matmul`] are found.
#[derive(Clone, Copy, Debug)]
pub enum Batch {
    /// They are evenly spaced.
    Strided {
        /// The elements from one matrix to the next, for A, B and C.
        strides: [i64; 3],
        /// The number of GEMMs.
        count: usize,
    },
    /// They are listed in pointer tables, which cuBLASLt takes from version 12.9.
    Tables {
        /// The number of GEMMs.
        count: usize,
    },
}

/// What a [`Matmul`] does besides multiplying.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    /// The activation, and whether there is a bias.
    pub kind: cublasLtEpilogue_t,
    /// The address and the type of the bias.
    pub bias: Option<(u64, cudaDataType)>,
    /// The addresses of an `f32` factor for A and one for B.
    pub scales: Option<[u64; 2]>,
    /// Whether those are of a factor for each row of op(A) and for each column of op(B). cuBLASLt takes that from
    /// version 12.9, for one GEMM at a time.
    pub scales_are_vectors: bool,
}

impl Epilogue {
    /// Nothing but the product.
    pub const NONE: Self = Self {
        kind: cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
        bias: None,
        scales: None,
        scales_are_vectors: false,
    };
}

/// What an algorithm may count on.
#[derive(Clone, Copy, Debug)]
pub struct Preference {
    /// The bytes of workspace.
    pub workspace: usize,
    /// The alignment of every matrix of A, B, C and the result.
    pub alignments: [u32; 4],
}

/// One of cuBLASLt's kernels with its settings, which may be kept for GEMMs of the same description.
#[derive(Clone, Copy)]
#[doc(alias = "cublasLtMatmulAlgo_t")]
pub struct Algorithm(cublasLtMatmulAlgo_t);

impl fmt::Debug for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Algorithm").finish_non_exhaustive()
    }
}

/// cuBLASLt's descriptors of a batch of GEMMs. They are the host's alone, so enqueued work does not need them.
/// It holds an [`ExitGuard`], and is meant to be dropped soon. Its methods block as the handle's do.
///
/// ```
/// use cuda_rt::cublas::{Algorithm, Batch, CublasHandle, Epilogue, Gemm, Matmul, Preference};
/// use cuda_rt::sys::cublas_lt::{cublasLtEpilogue_t, cudaDataType};
///
/// # let context = cuda_sim::Sim::new().context(0)?;
/// let (stream, handle) = (cuda_rt::CuStream::new(&context)?, CublasHandle::new(&context)?);
/// let (mut a, c) = (stream.malloc_async(16)?, stream.malloc_async(16)?);
/// a.write(0, &[1.0_f32, -2.0, 3.0, 4.0])?;
///
/// let gemm = Gemm::new(cudaDataType::CUDA_R_32F, [2, 2, 2]);
/// let relu = Epilogue { kind: cublasLtEpilogue_t::CUBLASLT_EPILOGUE_RELU, ..Epilogue::NONE };
/// let matmul = Matmul::new(&handle, &gemm, Batch::Strided { strides: [0; 3], count: 1 }, &relu)?;
/// let best: Algorithm = matmul.heuristic(&Preference { workspace: 0, alignments: [256; 4] }, 1)?[0];
/// assert_eq!(matmul.workspace_for(&best)?, 0);
/// let matrices = [&a, &a, &c, &c].map(|it| it.address());
/// // SAFETY: each matrix is 2 × 2, and is used and freed in this stream's order. The algorithm is for this GEMM.
/// unsafe { matmul.enqueue(&stream, &best, matrices, (0, 0)) }?;
///
/// let mut found = [0.0_f32; 4];
/// c.read(&mut found, 0)?;
/// assert_eq!(found, [0.0, 0.0, 15.0, 10.0]);
/// # Ok::<(), cuda_rt::Error>(())
/// ```
#[doc(alias = "cublasLtMatmulDesc_t", alias = "cublasLtMatrixLayout_t")]
pub struct Matmul<'a> {
    handle: &'a CublasHandle,
    lt: &'a CublasLt,
    arguments: Arguments,
    /// Each of these is null until it is made.
    product: cublasLtMatmulDesc_t,
    layouts: [cublasLtMatrixLayout_t; 3],
    _guard: ExitGuard,
}

impl<'a> Matmul<'a> {
    /// Describes a batch. Fails as [`CublasHandle::gemm`] does for its sizes, or if cuBLASLt cannot be loaded.
    pub fn new(
        handle: &'a CublasHandle,
        gemm: &Gemm,
        batch: Batch,
        epilogue: &Epilogue,
    ) -> Result<Self> {
        let mut this = Self {
            handle,
            lt: handle.context().device().libraries().cublas_lt()?,
            arguments: gemm.check()?,
            product: null_mut(),
            layouts: [null_mut(); 3],
            _guard: ExitGuard::new()?,
        };
        this.describe_product(gemm, epilogue)?;
        (0..3).try_for_each(|operand| this.describe_operand(gemm, batch, operand))?;
        Ok(this)
    }

    /// Only what differs from the defaults is set, since each attribute costs a call, and older releases lack some.
    fn describe_product(&mut self, gemm: &Gemm, epilogue: &Epilogue) -> Result<()> {
        const VECTOR: cublasLtMatmulMatrixScale_t =
            cublasLtMatmulMatrixScale_t::CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
        let (lt, [op_a, op_b], output) = (self.lt, self.arguments.operations, gemm.types[2]);
        let scalar = self.arguments.scalar;
        // SAFETY: the pointer is to a live field.
        unsafe {
            call!(
                lt,
                cublasLtMatmulDescCreate(&mut self.product, gemm.compute, scalar)
            )
        }?;
        // SAFETY: the descriptor was just made, and each value has the type that the header gives for its
        // attribute. No address of the device is followed.
        let set = |which, bytes: &[u8]| unsafe {
            call!(
                lt,
                cublasLtMatmulDescSetAttribute(
                    self.product,
                    which,
                    bytes.as_ptr().cast(),
                    bytes.len()
                )
            )
        };
        if gemm.scalars_at.is_some() {
            let on_device = cublasLtPointerMode_t::CUBLASLT_POINTER_MODE_DEVICE;
            set(
                OfProduct::CUBLASLT_MATMUL_DESC_POINTER_MODE,
                bytes_of(&on_device.0),
            )?;
        }
        if gemm.transposed[0] {
            set(OfProduct::CUBLASLT_MATMUL_DESC_TRANSA, bytes_of(&op_a.0))?;
        }
        if gemm.transposed[1] {
            set(OfProduct::CUBLASLT_MATMUL_DESC_TRANSB, bytes_of(&op_b.0))?;
        }
        if epilogue.kind != Epilogue::NONE.kind {
            set(
                OfProduct::CUBLASLT_MATMUL_DESC_EPILOGUE,
                bytes_of(&epilogue.kind.0),
            )?;
        }
        if epilogue.scales_are_vectors {
            set(
                OfProduct::CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
                bytes_of(&VECTOR.0),
            )?;
            set(
                OfProduct::CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
                bytes_of(&VECTOR.0),
            )?;
        }
        if let Some((address, element)) = epilogue.bias {
            if element != output {
                set(
                    OfProduct::CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE,
                    bytes_of(&element.0),
                )?;
            }
            set(
                OfProduct::CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                bytes_of(&address),
            )?;
        }
        if let Some([of_a, of_b]) = epilogue.scales {
            set(
                OfProduct::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                bytes_of(&of_a),
            )?;
            set(
                OfProduct::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                bytes_of(&of_b),
            )?;
        }
        Ok(())
    }

    fn describe_operand(&mut self, gemm: &Gemm, batch: Batch, index: usize) -> Result<()> {
        let (lt, layout, leading) = (
            self.lt,
            &mut self.layouts[index],
            gemm.leading[index].into(),
        );
        let ([rows, cols], element) = (gemm.stored()[index].map(u64::from), gemm.types[index]);
        let (Batch::Strided { count, .. } | Batch::Tables { count }) = batch;
        let count = batch_count(count)?;
        // SAFETY: the pointer is to a live field.
        unsafe {
            call!(
                lt,
                cublasLtMatrixLayoutCreate(layout, element, rows, cols, leading)
            )
        }?;
        // SAFETY: as in `describe_product`.
        let set = |which, bytes: &[u8]| unsafe {
            call!(
                lt,
                cublasLtMatrixLayoutSetAttribute(
                    *layout,
                    which,
                    bytes.as_ptr().cast(),
                    bytes.len()
                )
            )
        };
        if count != 1 {
            set(
                OfMatrix::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                bytes_of(&count),
            )?;
        }
        match batch {
            Batch::Strided { count: 1, .. } => Ok(()),
            Batch::Strided { strides, .. } => set(
                OfMatrix::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                bytes_of(&strides[index]),
            ),
            Batch::Tables { .. } => set(
                OfMatrix::CUBLASLT_MATRIX_LAYOUT_BATCH_MODE,
                bytes_of(&cublasLtBatchMode_t::CUBLASLT_BATCH_MODE_POINTER_ARRAY.0),
            ),
        }
    }

    /// Up to `most` algorithms, best first, of those that keep partial sums in the type of the sums. Where it has
    /// none, cuBLASLt may give an empty list, or say that the GEMM is unsupported or invalid.
    #[doc(alias = "cublasLtMatmulAlgoGetHeuristic")]
    pub fn heuristic(&self, preference: &Preference, most: u8) -> Result<Vec<Algorithm>> {
        let (lt, product, [a, b, c]) = (self.lt, self.product, self.layouts);
        let mut results = vec![cublasLtMatmulHeuristicResult_t::default(); most.into()];
        let (mut raw, mut found, room) = (null_mut(), 0, results.as_mut_ptr());
        // SAFETY: the pointer is to a live local.
        unsafe { call!(lt, cublasLtMatmulPreferenceCreate(&mut raw)) }?;
        // SAFETY: the preference was just made, there is room for `most` results, and a handle of cuBLAS serves
        // as one of cuBLASLt.
        let outcome = self.handle.run(|_, handle| unsafe {
            preference.describe(lt, raw)?;
            call!(
                lt,
                cublasLtMatmulAlgoGetHeuristic(
                    handle.cast(),
                    product,
                    a,
                    b,
                    c,
                    c,
                    raw,
                    most.into(),
                    room,
                    &mut found
                )
            )
        });
        // SAFETY: the preference is not used again.
        quietly(|| unsafe { call!(lt, cublasLtMatmulPreferenceDestroy(raw)) });
        outcome?;
        let results = results.iter().take(found.max(0) as usize);
        let usable = results.filter(|it| it.state == cublasStatus_t::CUBLAS_STATUS_SUCCESS);
        Ok(usable.map(|it| Algorithm(it.algo)).collect())
    }

    /// The bytes of workspace that `algorithm` needs for this batch. Fails if it cannot run it.
    #[doc(alias = "cublasLtMatmulAlgoCheck")]
    pub fn workspace_for(&self, algorithm: &Algorithm) -> Result<usize> {
        let ([a, b, c], mut needs) = (self.layouts, cublasLtMatmulHeuristicResult_t::default());
        // SAFETY: the descriptors are alive, and the call writes only `needs`.
        self.handle.run(|_, handle| unsafe {
            call!(
                self.lt,
                cublasLtMatmulAlgoCheck(
                    handle.cast(),
                    self.product,
                    a,
                    b,
                    c,
                    c,
                    &algorithm.0,
                    &mut needs
                )
            )
        })?;
        Ok(needs.workspaceSize)
    }

    /// One of an algorithm's attributes. `T` must have its size, or cuBLASLt refuses it.
    #[doc(alias = "cublasLtMatmulAlgoConfigGetAttribute")]
    pub fn attribute<T: Pod>(&self, algorithm: &Algorithm, which: Setting) -> Result<T> {
        let (mut value, mut written) = (T::zeroed(), 0);
        let (room, len) = (ptr::from_mut(&mut value).cast(), size_of::<T>());
        // SAFETY: the call writes at most `len` bytes, and any bytes are a `T`.
        unsafe {
            call!(
                self.lt,
                cublasLtMatmulAlgoConfigGetAttribute(&algorithm.0, which, room, len, &mut written)
            )
        }?;
        Ok(value)
    }

    /// Changes one of an algorithm's attributes. `T` must have its size, or cuBLASLt refuses it.
    #[doc(alias = "cublasLtMatmulAlgoConfigSetAttribute")]
    pub fn set_attribute<T: Pod>(
        &self,
        algorithm: &mut Algorithm,
        which: Setting,
        value: T,
    ) -> Result<()> {
        let (start, len) = (ptr::from_ref(&value).cast(), size_of::<T>());
        // SAFETY: the call reads no more than the value's bytes.
        unsafe {
            call!(
                self.lt,
                cublasLtMatmulAlgoConfigSetAttribute(&mut algorithm.0, which, start, len)
            )
        }
    }

    /// Enqueues the batch on `stream`. `matrices` has the addresses of A, B, the C that is added, and the result,
    /// or those of their tables. The last two share a layout, and may be the same. `workspace` is an address and
    /// a length.
    ///
    /// # Safety
    ///
    /// - The terms of [`CublasHandle::gemm_strided_batched`] or [`CublasHandle::gemm_batched`] on memory. The bias
    ///   and the scales count as inputs, and need an alignment of 16 bytes. The workspace counts as a result.
    /// - `algorithm` must be [one for this batch](Self::workspace_for), and the matrices and the workspace must
    ///   be as the [`Preference`] that found it says.
    #[doc(alias = "cublasLtMatmul")]
    pub unsafe fn enqueue(
        &self,
        stream: &CuStream,
        algorithm: &Algorithm,
        matrices: [u64; 4],
        workspace: (u64, usize),
    ) -> Result<()> {
        (self.handle.context().device()).check_same_driver(stream.context().device())?;
        let ([alpha, beta], [a, b, c, d], [of_a, of_b, of_c]) =
            (self.arguments.scalars(), pointers(matrices), self.layouts);
        let ([scratch], len, stream) = (pointers([workspace.0]), workspace.1, stream.as_raw());
        // SAFETY: the caller's terms. Scalars on the host are read before the call returns.
        self.handle.run(|_, handle| unsafe {
            call!(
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
                    d,
                    of_c,
                    &algorithm.0,
                    scratch,
                    len,
                    stream
                )
            )
        })
    }
}

impl Preference {
    /// # Safety
    ///
    /// `raw` must be a live preference of `lt`.
    unsafe fn describe(&self, lt: &CublasLt, raw: cublasLtMatmulPreference_t) -> Result<()> {
        let [of_a, of_b, of_c, of_result] = self.alignments;
        // The other schemes round partial sums to the result's type.
        let exact = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE.0;
        let words = [
            (
                OfPreference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                exact,
            ),
            (
                OfPreference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                of_a,
            ),
            (
                OfPreference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                of_b,
            ),
            (
                OfPreference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                of_c,
            ),
            (
                OfPreference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                of_result,
            ),
        ];
        // SAFETY: the caller's terms, and each value has the type that the header gives for its attribute.
        let set = |which, bytes: &[u8]| unsafe {
            call!(
                lt,
                cublasLtMatmulPreferenceSetAttribute(
                    raw,
                    which,
                    bytes.as_ptr().cast(),
                    bytes.len()
                )
            )
        };
        (words.iter()).try_for_each(|(which, word)| set(*which, bytes_of(word)))?;
        set(
            OfPreference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            bytes_of(&(self.workspace as u64)),
        )
    }
}

impl Drop for Matmul<'_> {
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

impl fmt::Debug for Matmul<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Matmul").field("mnk", &self.arguments.mnk)).finish_non_exhaustive()
    }
}
