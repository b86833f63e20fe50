//! The description of a GEMM, and cuBLAS's four calls for it.

use std::ffi::c_void;
use std::ptr::without_provenance_mut;

use cuda_sys::cublas::{
    cublasComputeType_t as Compute, cublasGemmAlgo_t, cublasOperation_t, cudaDataType as Type,
};

use super::CublasHandle;
use crate::error::{call, invalid};
use crate::{Error, ErrorKind, Result};

const ANY_ALGORITHM: cublasGemmAlgo_t = cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;

/// C = alpha × op(A) × op(B) + beta × C, without the addresses. Arrays are in the order A, B, C.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm {
    /// op(A) is m × k, op(B) is k × n, and C is m × n.
    pub mnk: [u32; 3],
    /// Whether A, and B, is stored as its transpose.
    pub transposed: [bool; 2],
    /// Whether that is its conjugate transpose. cuBLAS has no conjugate without a transpose.
    pub conjugated: [bool; 2],
    /// The elements from one stored column to the next.
    pub leading: [u32; 3],
    /// The element types.
    pub types: [Type; 3],
    /// How the sums are made, which also sets the type that alpha and beta are rounded to. The types that sum
    /// in 16 bits are refused.
    pub compute: Compute,
    /// The factor of the product, as its real and its imaginary part.
    pub alpha: [f64; 2],
    /// The same for the old C. With zero, of either sign, C is not read.
    pub beta: [f64; 2],
    /// Device addresses to read alpha and beta from when the GEMM runs, in place of those two fields. With a beta of 1
    /// from the host, cuBLAS may round the product to C's type before it adds C, and with one from here it does not.
    #[doc(alias = "CUBLAS_POINTER_MODE_DEVICE")]
    pub scalars_at: Option<[u64; 2]>,
}

/// A [`Gemm`] that has been checked, as the C functions take it.
pub(super) struct Arguments {
    pub(super) mnk: [i32; 3],
    pub(super) operations: [cublasOperation_t; 2],
    pub(super) leading: [i32; 3],
    pub(super) scalar: Type,
    scalars: [Scalar; 2],
    scalars_at: Option<[u64; 2]>,
}

/// An alpha or a beta in its first bytes, aligned as a `cuDoubleComplex` is.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Scalar([u64; 2]);

/// From a scalar's parts to its bytes.
type Encode = fn([f64; 2]) -> [u64; 2];

impl Gemm {
    /// C = A × B for dense matrices of one type: doubles, real or complex, are summed in `f64`, and the others in
    /// `f32`. Change the fields for anything else.
    pub fn new(element: Type, [m, n, k]: [u32; 3]) -> Self {
        Self {
            mnk: [m, n, k],
            transposed: [false; 2],
            conjugated: [false; 2],
            leading: [m, k, m].map(|rows| rows.max(1)),
            types: [element; 3],
            compute: match element {
                Type::CUDA_R_64F | Type::CUDA_C_64F => Compute::CUBLAS_COMPUTE_64F,
                _ => Compute::CUBLAS_COMPUTE_32F,
            },
            alpha: [1.0, 0.0],
            beta: [0.0; 2],
            scalars_at: None,
        }
    }

    /// The rows and columns of A, B and C as they are stored.
    #[inline]
    pub(super) fn stored(&self) -> [[u32; 2]; 3] {
        let ([m, n, k], [a, b]) = (self.mnk, self.transposed);
        [
            if a { [k, m] } else { [m, k] },
            if b { [n, k] } else { [k, n] },
            [m, n],
        ]
    }

    /// cuBLAS checks the sizes too, but prints its complaint.
    #[inline]
    pub(super) fn check(&self) -> Result<Arguments> {
        let (stored, all) = (self.stored(), self.mnk.iter().chain(&self.leading));
        let is_short = |it: usize| self.leading[it] < stored[it][0].max(1);
        if all.fold(0, |bits, size| bits | size) > i32::MAX as u32 || (0..3).any(is_short) {
            return Err(self.bad_sizes());
        }
        let is_complex = COMPLEX_TYPES.contains(&self.types[0]) && self.types == [self.types[0]; 3];
        let is_real = self.types.iter().all(|it| REAL_TYPES.contains(it));
        let is_lone = |it: usize| self.conjugated[it] && !self.transposed[it];
        let is_imaginary = self.alpha[1] != 0.0 || self.beta[1] != 0.0;
        if !is_complex && (!is_real || is_imaginary) || is_lone(0) || is_lone(1) {
            return Err(self.bad_types());
        }
        // Adding zero clears the sign of a zero. Many of cuBLAS's kernels take -0.0 for a number, and read C.
        let (scalar, words): (_, Encode) = match self.compute {
            Compute::CUBLAS_COMPUTE_64F | Compute::CUBLAS_COMPUTE_64F_PEDANTIC => {
                ([Type::CUDA_R_64F, Type::CUDA_C_64F], |parts| {
                    parts.map(|it| (it + 0.0).to_bits())
                })
            }
            Compute::CUBLAS_COMPUTE_32I | Compute::CUBLAS_COMPUTE_32I_PEDANTIC => {
                ([Type::CUDA_R_32I, Type::CUDA_C_32I], |[it, _]| {
                    [(it as i32).cast_unsigned().into(), 0]
                })
            }
            Compute::CUBLAS_COMPUTE_16F | Compute::CUBLAS_COMPUTE_16F_PEDANTIC => {
                return Err(invalid!(
                    "sums in 16 bits lose most of their terms: use CUBLAS_COMPUTE_32F"
                ));
            }
            _ => ([Type::CUDA_R_32F, Type::CUDA_C_32F], |parts| {
                [bytemuck::cast(parts.map(|it| it as f32 + 0.0)), 0]
            }),
        };
        let operation = |it: usize| match (self.transposed[it], self.conjugated[it]) {
            (false, _) => cublasOperation_t::CUBLAS_OP_N,
            (true, false) => cublasOperation_t::CUBLAS_OP_T,
            (true, true) => cublasOperation_t::CUBLAS_OP_C,
        };
        Ok(Arguments {
            mnk: self.mnk.map(u32::cast_signed),
            operations: [operation(0), operation(1)],
            leading: self.leading.map(u32::cast_signed),
            scalar: scalar[usize::from(is_complex)],
            scalars: [Scalar(words(self.alpha)), Scalar(words(self.beta))],
            scalars_at: self.scalars_at,
        })
    }

    #[cold]
    fn bad_types(&self) -> Error {
        invalid!(
            "cuBLAS multiplies real types with real scalars, or one complex type of 32 or 64 bits a part, and conjugates only what it transposes, but this is {self:?}"
        )
    }

    #[cold]
    fn bad_sizes(&self) -> Error {
        let (Self { mnk, leading, .. }, rows) = (self, self.stored().map(|it| it[0].max(1)));
        invalid!(
            "m, n and k are {mnk:?} with leading dimensions {leading:?}, but those must be at least {rows:?}, and no number may be past {}",
            i32::MAX
        )
    }
}

const COMPLEX_TYPES: [Type; 2] = [Type::CUDA_C_32F, Type::CUDA_C_64F];
const REAL_TYPES: [Type; 8] = [
    Type::CUDA_R_32F,
    Type::CUDA_R_16BF,
    Type::CUDA_R_16F,
    Type::CUDA_R_64F,
    Type::CUDA_R_8F_E4M3,
    Type::CUDA_R_8F_E5M2,
    Type::CUDA_R_8I,
    Type::CUDA_R_32I,
];

impl Arguments {
    /// Pointers to alpha and beta, for as long as this does not move.
    #[inline]
    pub(super) fn scalars(&self) -> [*const c_void; 2] {
        match self.scalars_at {
            Some(addresses) => pointers(addresses).map(<*mut c_void>::cast_const),
            None => (self.scalars.each_ref()).map(|word| std::ptr::from_ref(word).cast()),
        }
    }
}

/// The alignment that the matrices in a pointer table need: a power of two, and at most 16. `sum` is the bytes
/// of k elements of an input, and `pitch` those of the matrices' leading dimension.
///
/// cuBLAS cannot see such addresses, and picks vector loads by the sizes alone, so one that is less aligned can
/// fault the device. Its manual's rule goes by `sum`, and its kernels by `pitch`: this satisfies both.
#[inline]
pub fn table_alignment(sum: u64, pitch: u64) -> u64 {
    let by_sum = match sum {
        _ if sum.is_multiple_of(16) => 16,
        _ if sum.is_multiple_of(4) => 4,
        _ => 1,
    };
    u64::max(by_sum, 1 << (pitch | 16).trailing_zeros())
}

#[inline]
pub(super) fn pointers<const N: usize>(addresses: [u64; N]) -> [*mut c_void; N] {
    addresses.map(|address| without_provenance_mut(address as usize))
}

#[inline]
pub(super) fn batch_count(count: usize) -> Result<i32> {
    i32::try_from(count).map_err(|_| {
        invalid!(
            "a batch may have at most {} GEMMs, not {count}: split it",
            i32::MAX
        )
    })
}

impl CublasHandle {
    /// Enqueues one GEMM on the handle's stream. `matrices` has the addresses of A, B and C.
    ///
    /// Fails, with nothing enqueued, if a number is past `i32::MAX` or a leading dimension is too short. It is
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for types that cuBLAS does not have on this device.
    ///
    /// # Safety
    ///
    /// - The stream that was last [set](Self::set_stream) must still exist, and the modes must be as
    ///   [`reset_modes`](Self::reset_modes) leaves them.
    /// - Each address must be of a matrix with this layout, aligned for its type, that the device can address.
    /// - The matrices must meet the terms of [`memcpy_async`](crate::CuStream::memcpy_async) on that stream, A and
    ///   B as sources and C as the destination. [Scalars on the device](Gemm::scalars_at) are sources too, and must
    ///   have the type that [`compute`](Gemm::compute) sets.
    #[doc(alias = "cublasGemmEx", alias = "cublasSgemm")]
    pub unsafe fn gemm(&self, gemm: &Gemm, matrices: [u64; 3]) -> Result<()> {
        let it = gemm.check()?;
        let ([m, n, k], [op_a, op_b], [lda, ldb, ldc]) = (it.mnk, it.operations, it.leading);
        let ([alpha, beta], [a, b, c], [of_a, of_b, of_c]) =
            (it.scalars(), pointers(matrices), gemm.types);
        // SAFETY: the caller's terms. cuBLAS reads scalars on the host before it returns.
        self.run_gemm(gemm, |cublas, raw| unsafe {
            call!(
                cublas,
                cublasGemmEx(
                    raw,
                    op_a,
                    op_b,
                    m,
                    n,
                    k,
                    alpha,
                    a,
                    of_a,
                    lda,
                    b,
                    of_b,
                    ldb,
                    beta,
                    c,
                    of_c,
                    ldc,
                    gemm.compute,
                    ANY_ALGORITHM
                )
            )
        })
    }

    /// Enqueues `count` GEMMs whose first matrices are at `matrices`, with each next one `strides` elements
    /// further on. Fails as [`gemm`](Self::gemm) does.
    ///
    /// # Safety
    ///
    /// As for `gemm`, for each, and no two matrices of C may share an element.
    #[doc(
        alias = "cublasGemmStridedBatchedEx",
        alias = "cublasSgemmStridedBatched"
    )]
    pub unsafe fn gemm_strided_batched(
        &self,
        gemm: &Gemm,
        matrices: [u64; 3],
        strides: [i64; 3],
        count: usize,
    ) -> Result<()> {
        let (it, count, [to_a, to_b, to_c]) = (gemm.check()?, batch_count(count)?, strides);
        let ([m, n, k], [op_a, op_b], [lda, ldb, ldc]) = (it.mnk, it.operations, it.leading);
        let ([alpha, beta], [a, b, c], [of_a, of_b, of_c]) =
            (it.scalars(), pointers(matrices), gemm.types);
        // SAFETY: as in `gemm`.
        self.run_gemm(gemm, |cublas, raw| unsafe {
            call!(
                cublas,
                cublasGemmStridedBatchedEx(
                    raw,
                    op_a,
                    op_b,
                    m,
                    n,
                    k,
                    alpha,
                    a,
                    of_a,
                    lda,
                    to_a,
                    b,
                    of_b,
                    ldb,
                    to_b,
                    beta,
                    c,
                    of_c,
                    ldc,
                    to_c,
                    count,
                    gemm.compute,
                    ANY_ALGORITHM
                )
            )
        })
    }

    /// Enqueues `count` GEMMs whose matrices may be anywhere. `tables` has the addresses of three arrays on the
    /// device, each with the `u64` addresses of `count` matrices. Fails as [`gemm`](Self::gemm) does.
    ///
    /// # Safety
    ///
    /// - As for `gemm`, for each, and no two matrices of C may share an element.
    /// - The tables are read when the GEMMs run, so they must meet the same terms as A and B.
    /// - Each matrix must have the [alignment that a table needs](table_alignment). 16 bytes always do.
    #[doc(alias = "cublasGemmBatchedEx", alias = "cublasSgemmBatched")]
    pub unsafe fn gemm_batched(&self, gemm: &Gemm, tables: [u64; 3], count: usize) -> Result<()> {
        let (it, count, [a, b, c]) = (gemm.check()?, batch_count(count)?, pointers(tables));
        let ([m, n, k], [op_a, op_b], [lda, ldb, ldc]) = (it.mnk, it.operations, it.leading);
        let ([alpha, beta], [of_a, of_b, of_c]) = (it.scalars(), gemm.types);
        let (a, b, c) = (a.cast(), b.cast(), c.cast());
        // SAFETY: as in `gemm`.
        self.run_gemm(gemm, |cublas, raw| unsafe {
            call!(
                cublas,
                cublasGemmBatchedEx(
                    raw,
                    op_a,
                    op_b,
                    m,
                    n,
                    k,
                    alpha,
                    a,
                    of_a,
                    lda,
                    b,
                    of_b,
                    ldb,
                    beta,
                    c,
                    of_c,
                    ldc,
                    count,
                    gemm.compute,
                    ANY_ALGORITHM
                )
            )
        })
    }

    /// As [`gemm_batched`](Self::gemm_batched), for several groups, each with its own shape and count. Each table
    /// lists the matrices of one group after another.
    ///
    /// It also fails unless all groups have the same types, and is [`Unsupported`](crate::ErrorKind::Unsupported)
    /// for complex types, for scalars on the device, and where cuBLAS [lacks the call](super::has_gemm_grouped_batched).
    /// cuBLAS holds the host once a few MB of sizes wait for the device.
    ///
    /// # Safety
    ///
    /// As for `gemm_batched`.
    #[doc(alias = "cublasGemmGroupedBatchedEx")]
    pub unsafe fn gemm_grouped_batched(
        &self,
        groups: impl ExactSizeIterator<Item = (Gemm, usize)>,
        tables: [u64; 3],
    ) -> Result<()> {
        let Some(it) = Columns::of(groups)? else {
            return Ok(());
        };
        let [m, n, k, lda, ldb, ldc, counts] = it.numbers.each_ref().map(|column| column.as_ptr());
        let [op_a, op_b] = it.operations.each_ref().map(|column| column.as_ptr());
        let [alpha, beta] = it.scalars.each_ref().map(|column| column.as_ptr().cast());
        let ([a, b, c], [of_a, of_b, of_c]) = (pointers(tables), it.first.types);
        let (a, b, c, len) = (
            a.cast(),
            b.cast(),
            c.cast(),
            batch_count(it.numbers[0].len())?,
        );
        // SAFETY: the caller's terms. Each array on the host has an entry for each group, and cuBLAS reads them
        // before it returns.
        self.run(|cublas, raw| unsafe {
            call!(
                cublas,
                cublasGemmGroupedBatchedEx(
                    raw,
                    op_a,
                    op_b,
                    m,
                    n,
                    k,
                    alpha,
                    a,
                    of_a,
                    lda,
                    b,
                    of_b,
                    ldb,
                    beta,
                    c,
                    of_c,
                    ldc,
                    len,
                    counts,
                    it.first.compute
                )
            )
        })
    }
}

/// The arguments of a grouped call: an array for each, with an entry for each group.
struct Columns {
    first: Gemm,
    /// m, n, k, the three leading dimensions and the count.
    numbers: [Vec<i32>; 7],
    operations: [Vec<cublasOperation_t>; 2],
    /// Packed, so a word may hold two.
    scalars: [Vec<u64>; 2],
}

impl Columns {
    /// `None` if there are no groups.
    fn of(groups: impl ExactSizeIterator<Item = (Gemm, usize)>) -> Result<Option<Self>> {
        let (len, mut groups) = (groups.len().min(1 << 16), groups.peekable());
        let Some(&(first, _)) = groups.peek() else {
            return Ok(None);
        };
        let mut columns = Self {
            first,
            numbers: std::array::from_fn(|_| Vec::with_capacity(len)),
            operations: std::array::from_fn(|_| Vec::with_capacity(len)),
            scalars: std::array::from_fn(|_| Vec::with_capacity(len)),
        };
        for (index, (gemm, count)) in groups.enumerate() {
            if (gemm.types, gemm.compute) != (first.types, first.compute) {
                return Err(invalid!(
                    "group {index} has other types than group 0: give it a call of its own"
                ));
            }
            let it = gemm.check()?;
            if COMPLEX_TYPES.contains(&gemm.types[0]) || gemm.scalars_at.is_some() {
                let message = "the grouped call takes no complex type, and no scalars on the device: make a call for each shape";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            let ([m, n, k], [lda, ldb, ldc]) = (it.mnk, it.leading);
            let numbers = [m, n, k, lda, ldb, ldc, batch_count(count)?];
            (columns.numbers.iter_mut().zip(numbers)).for_each(|(column, it)| column.push(it));
            (columns.operations.iter_mut().zip(it.operations))
                .for_each(|(column, it)| column.push(it));
            for (column, Scalar([word, _])) in columns.scalars.iter_mut().zip(it.scalars) {
                match column.last_mut() {
                    Some(half_full) if it.scalar != Type::CUDA_R_64F && index % 2 == 1 => {
                        *half_full |= word << 32
                    }
                    _ => column.push(word),
                }
            }
        }
        Ok(Some(columns))
    }
}
