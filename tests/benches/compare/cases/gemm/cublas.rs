//! The plain cuBLAS calls, with an alpha of 1. cuBLAS is column-major, so each makes Cᵀ = Bᵀ × Aᵀ.

use std::ptr::{from_ref, without_provenance_mut};

use anyhow::Result;
use cuda_copy_tests::product::Product;
use cuda_copy_tests::real::Value;
use cuda_sys::cublas::{Cublas, cublasGemmAlgo_t, cublasHandle_t, cublasOperation_t};

use super::operands::Number;
use crate::peers::{Raw, check_blas};

const ANY_ALGORITHM: cublasGemmAlgo_t = cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT;

/// The flags of B and A, where a conjugate counts only with a transpose, and n, m, k and the leading sizes of B, A and C.
fn arguments(product: &Product) -> ([cublasOperation_t; 2], [i32; 6]) {
    let ([m, n, k], [lda, ldb, ldc]) = (product.mnk, [0, 1, 2].map(|it| product.pitch(it)));
    let ops = [1, 0].map(|input| {
        cublasOperation_t(
            u32::from(product.transposed[input]) << u32::from(product.conjugated[input]),
        )
    });
    (ops, [n, m, k, ldb, lda, ldc].map(|size| size as i32))
}

fn pointers<P>(addresses: [u64; 3]) -> [*mut P; 3] {
    addresses.map(|address| without_provenance_mut(address as usize))
}

/// The tables of A, B and C, which have `count` addresses each and follow one another from `first`.
fn three_tables(first: u64, count: usize) -> [*mut u8; 3] {
    pointers([0, 1, 2].map(|it| first + it * 8 * count as u64))
}

/// The peers' handle, for products of `T` with one beta. Its calls enqueue on the peers' stream.
#[repr(C, align(16))]
pub struct Calls<'a, T: Number> {
    /// First, since cuBLAS loads a complex double as aligned to its size.
    scalars: [T::Scalar; 2],
    cublas: &'a Cublas,
    handle: cublasHandle_t,
}

/// The host's arrays for a grouped call, with a group for each product.
pub struct Groups<T: Number> {
    ops: [Vec<cublasOperation_t>; 2],
    sizes: [Vec<i32>; 6],
    scalars: [Vec<T::Scalar>; 2],
    counts: Vec<i32>,
}

impl<'a, T: Number> Calls<'a, T> {
    pub fn new(raw: &Raw<'a>, beta: f64) -> Result<Self> {
        let (cublas, handle) = raw.blas(false)?;
        let scalars = [1.0, beta].map(Value::nearest);
        Ok(Self {
            cublas,
            handle,
            scalars,
        })
    }

    /// `cublasGemmEx`, on the A, B and C at `matrices`.
    ///
    /// # Safety
    ///
    /// The matrices must be valid, and otherwise unused, until the stream is synchronized.
    pub unsafe fn single(&self, product: &Product, matrices: [u64; 3]) -> Result<()> {
        let ([op_b, op_a], [n, m, k, ldb, lda, ldc]) = arguments(product);
        let ([a, b, c], [alpha, beta]) = (
            pointers(matrices),
            self.scalars.each_ref().map(|it| from_ref(it).cast()),
        );
        // SAFETY: the caller's terms.
        check_blas(unsafe {
            self.cublas.cublasGemmEx(
                self.handle,
                op_b,
                op_a,
                n,
                m,
                k,
                alpha,
                b,
                T::DATA,
                ldb,
                a,
                T::DATA,
                lda,
                beta,
                c,
                T::DATA,
                ldc,
                T::COMPUTE,
                ANY_ALGORITHM,
            )
        })
    }

    /// `cublasGemmStridedBatchedEx`, on matrices that are `steps` elements apart from `matrices` on.
    ///
    /// # Safety
    ///
    /// As for [`single`](Self::single), for each product, and no two matrices of C may overlap.
    pub unsafe fn strided(
        &self,
        product: &Product,
        matrices: [u64; 3],
        steps: [usize; 3],
        count: usize,
    ) -> Result<()> {
        let ([op_b, op_a], [n, m, k, ldb, lda, ldc]) = arguments(product);
        let ([a, b, c], [alpha, beta]) = (
            pointers(matrices),
            self.scalars.each_ref().map(|it| from_ref(it).cast()),
        );
        let [step_a, step_b, step_c] = steps.map(|step| step as i64);
        // SAFETY: the caller's terms.
        check_blas(unsafe {
            self.cublas.cublasGemmStridedBatchedEx(
                self.handle,
                op_b,
                op_a,
                n,
                m,
                k,
                alpha,
                b,
                T::DATA,
                ldb,
                step_b,
                a,
                T::DATA,
                lda,
                step_a,
                beta,
                c,
                T::DATA,
                ldc,
                step_c,
                count as i32,
                T::COMPUTE,
                ANY_ALGORITHM,
            )
        })
    }

    /// `cublasGemmBatchedEx`. At `tables` the device has `count` addresses of A, then of B, then of C.
    ///
    /// # Safety
    ///
    /// As for [`strided`](Self::strided), and for the tables too. Each matrix must have the
    /// [alignment that a table needs](cuda_rt::cublas::table_alignment).
    pub unsafe fn listed(&self, product: &Product, tables: u64, count: usize) -> Result<()> {
        let ([op_b, op_a], [n, m, k, ldb, lda, ldc]) = arguments(product);
        let [alpha, beta] = self.scalars.each_ref().map(|it| from_ref(it).cast());
        let [a, b, c] = three_tables(tables, count);
        // SAFETY: the caller's terms.
        check_blas(unsafe {
            self.cublas.cublasGemmBatchedEx(
                self.handle,
                op_b,
                op_a,
                n,
                m,
                k,
                alpha,
                b.cast(),
                T::DATA,
                ldb,
                a.cast(),
                T::DATA,
                lda,
                beta,
                c.cast(),
                T::DATA,
                ldc,
                count as i32,
                T::COMPUTE,
                ANY_ALGORITHM,
            )
        })
    }

    pub fn groups(&self, products: &[Product]) -> Groups<T> {
        let all = Vec::from_iter(products.iter().map(arguments));
        Groups {
            ops: std::array::from_fn(|at| all.iter().map(|it| it.0[at]).collect()),
            sizes: std::array::from_fn(|at| all.iter().map(|it| it.1[at]).collect()),
            scalars: self.scalars.map(|it| vec![it; all.len()]),
            counts: vec![1; all.len()],
        }
    }

    /// `cublasGemmGroupedBatchedEx`.
    ///
    /// # Safety
    ///
    /// As for [`listed`](Self::listed), with a product for each group.
    pub unsafe fn grouped(&self, groups: &Groups<T>, tables: u64) -> Result<()> {
        let [op_b, op_a] = groups.ops.each_ref().map(|it| it.as_ptr());
        let [n, m, k, ldb, lda, ldc] = groups.sizes.each_ref().map(|it| it.as_ptr());
        let [alpha, beta] = groups.scalars.each_ref().map(|it| it.as_ptr().cast());
        let (count, counts) = (groups.counts.len(), groups.counts.as_ptr());
        let [a, b, c] = three_tables(tables, count);
        // SAFETY: the caller's terms, and each array has an entry for each group.
        check_blas(unsafe {
            self.cublas.cublasGemmGroupedBatchedEx(
                self.handle,
                op_b,
                op_a,
                n,
                m,
                k,
                alpha,
                b.cast(),
                T::DATA,
                ldb,
                a.cast(),
                T::DATA,
                lda,
                beta,
                c.cast(),
                T::DATA,
                ldc,
                count as i32,
                counts,
                T::COMPUTE,
            )
        })
    }
}
