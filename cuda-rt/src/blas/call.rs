//! One GEMM over raw addresses, and the cuBLAS calls that it becomes.

use std::ffi::c_void;
use std::ptr::{self, without_provenance_mut};

use cuda_sys::cublas::*;

use super::element::Sealed;
use super::settings::{Settings, operation};
use super::shape::Sizes;
use super::{Element, GemmShape, Output};
use crate::Result;
use crate::stream_lock::enqueue;

/// A grid has at most 65,535 layers, so longer batches are split.
pub(super) const LONGEST_BATCH: usize = 65_528;

/// Products of one shape at raw addresses, for [`Blas::gemm_batched`](super::Blas::gemm_batched).
/// Arrays are in the order A, B, C.
#[derive(Clone, Copy, Debug)]
pub struct GemmBatch<I, O> {
    pub(super) shape: GemmShape<I, O>,
    pub(super) addresses: [u64; 3],
    /// `None` where the addresses are of pointer tables.
    strides: Option<[usize; 3]>,
    pub(super) count: usize,
    may_group: bool,
}

impl<I: Element, O: Output<I>> GemmBatch<I, O> {
    /// `count` products whose first matrices are at `addresses`, with each next one `strides`
    /// elements further on.
    pub fn strided(
        shape: GemmShape<I, O>,
        addresses: [u64; 3],
        strides: [usize; 3],
        count: usize,
    ) -> Self {
        Self {
            shape,
            addresses,
            strides: Some(strides),
            count,
            may_group: false,
        }
    }

    /// `count` products whose matrices' addresses are listed at `tables`, as `u64`s.
    #[doc(alias = "cublasGemmBatchedEx", alias = "cublasSgemmBatched")]
    pub fn tables(shape: GemmShape<I, O>, tables: [u64; 3], count: usize) -> Self {
        Self {
            shape,
            addresses: tables,
            strides: None,
            count,
            may_group: false,
        }
    }

    /// As [`tables`](Self::tables), for one of many shapes with little work each. Neighbouring
    /// batches of this kind, whose three tables each go on where the last one's end, share a grouped
    /// call if cuBLAS has one for their types, and if C is row-major in all or in none.
    #[doc(hidden)]
    pub fn grouped(shape: GemmShape<I, O>, tables: [u64; 3], count: usize) -> Self {
        Self {
            may_group: (1..=LONGEST_BATCH).contains(&count) && !shape.mnk().contains(&0),
            ..Self::tables(shape, tables, count)
        }
    }

    /// Whether this and `earlier` can be neighbours in one grouped call.
    pub(super) fn follows(&self, earlier: &Self) -> bool {
        let bytes = (earlier.count as u64).wrapping_mul(size_of::<u64>() as u64);
        (self.may_group && earlier.may_group)
            && self.addresses == earlier.addresses.map(|table| table.wrapping_add(bytes))
            && self.shape.is_row_major() == earlier.shape.is_row_major()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.count == 0 || self.shape.is_empty()
    }

    /// # Safety
    ///
    /// As for [`Blas::gemm_batched`](super::Blas::gemm_batched).
    pub(super) unsafe fn enqueue(&self, settings: &Settings<'_, I>) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let sizes @ Sizes {
            swapped,
            transposed,
            mnk: [m, n, k],
            leading: [lda, ldb, ldc],
        } = self.shape.sizes()?;
        let &Settings {
            cublas,
            handle,
            compute,
            ..
        } = settings;
        let stream = settings.stream.core();
        let ([op_a, op_b], order) = (transposed.map(operation), sizes.order());
        let [alpha, beta] =
            [&settings.alpha, &settings.beta].map(|scalar| ptr::from_ref(scalar).cast::<c_void>());
        let (input, output, algo) = (
            I::TYPE,
            <O as Sealed>::TYPE,
            cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        );

        let sizes = [size_of::<I>(), size_of::<I>(), size_of::<O>()];
        let steps = self.strides.map_or([size_of::<u64>(); 3], |strides| {
            [0, 1, 2].map(|i| strides[i].saturating_mul(sizes[i]))
        });
        // Not every kernel keeps a stride in 64 bits, so products that far apart go one by one.
        let strides = self
            .strides
            .map(|strides| order.map(|i| i32::try_from(strides[i]).ok().map(i64::from)));
        let most = if strides.is_some_and(|strides| strides.contains(&None)) {
            1
        } else {
            LONGEST_BATCH
        };

        for done in (0..self.count).step_by(most) {
            let count = i32::try_from(most.min(self.count - done)).unwrap_or(0);
            let [a, b, c] = order.map(|i| {
                without_provenance_mut::<c_void>(self.addresses[i] as usize + done * steps[i])
            });
            // SAFETY: the caller's terms. cuBLAS reads the scalars before it returns.
            let multiply = || unsafe {
                match strides {
                    None => enqueue!(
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
                    Some([Some(step_a), Some(step_b), Some(step_c)]) if count > 1 => enqueue!(
                        stream,
                        cublas,
                        cublasGemmStridedBatchedEx(
                            handle, op_a, op_b, m, n, k, alpha, a, input, lda, step_a, b, input,
                            ldb, step_b, beta, c, output, ldc, step_c, count, compute, algo,
                        )
                    ),
                    Some(_) => enqueue!(
                        stream,
                        cublas,
                        cublasGemmEx(
                            handle, op_a, op_b, m, n, k, alpha, a, input, lda, b, input, ldb, beta,
                            c, output, ldc, compute, algo,
                        )
                    ),
                }
            };
            let (rows, cols) = if swapped { (n, m) } else { (m, n) };
            settings.multiply(multiply).map_err(|error| {
                error.context(format_args!(
                    "multiplying {count} of {rows}×{k} by {k}×{cols}"
                ))
            })?;
        }
        Ok(())
    }
}
