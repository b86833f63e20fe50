//! Sums of the products that two lists of indices name.

use cuda_copy_kernels::gemm::{Ends, IndexedBatch, Kind};

use super::{Factors, MOST, MOST_RESULTS, limited};
use crate::fence::Mode;
use crate::gemm::gpu_of;
use crate::support::invalid;
use crate::{Fence, GemmElement, Matrices, MatricesMut, Output, Queue, Result, Slice};

impl Queue {
    /// Enqueues, for each matrix `j` of C, C\[j\] = alpha × Σ A\[left\[t\]\] × B\[right\[t\]\] + beta × C\[j\]. The sum is over the
    /// terms `t` in `ends[j - 1]..ends[j]`, and the first starts at 0. With no `ends`, sum `j` has term `j` alone. This is a
    /// block-sparse product, or a batch whose pointer arrays a kernel has made. It is tuned for sides up to 32.
    ///
    /// The indices are read on the device when the work runs, so a [replay](Self::replay) follows those that it finds.
    /// A term with an index out of range is left out: pad with `u32::MAX`. Each end is clamped to the lists' length and
    /// raised to the largest before it, so no term is used twice. A matrix with no terms becomes beta times itself.
    ///
    /// Terms are added in the order listed, one after another, so the longest sum bounds the time: cut one of many thousands
    /// of terms into several. The same call gives the same bits every time. 16-bit floats are summed in `f32`, and `f32`
    /// never as TF32. With a beta of zero C is not read, and with an alpha of zero A and B do not count. cuBLAS is not used.
    ///
    /// Does not block, apart from the first use of each of our kernels, which [`warm_up`](Self::warm_up) pays for. Fails,
    /// before anything is enqueued, with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the shapes or the lengths do not
    /// fit together, past 2²⁸ sums, if a count, size or stride is past `i32::MAX`, if one matrix spans more than 2³² elements,
    /// if an operand has two levels or is on another device, or if a complex one does not start at a multiple of its
    /// element's size. It also fails if a kernel cannot be loaded, or if there is no room for a copy of `ends`.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// // Blocks of 1 × 1. The sums are a[0] × b[1] + a[1] × b[0], nothing, and a[1] × b[1].
    /// let (a, b) = (queue.upload(&[2.0_f64, 3.0])?, queue.upload(&[10.0_f64, 100.0])?);
    /// let (left, right) = (queue.upload(&[0, 1, 1])?, queue.upload(&[1, 0, 1])?);
    /// let (ends, mut c) = (queue.upload(&[2, 2, 3])?, queue.alloc::<f64>(3)?);
    /// let (a, b, ends) = (a.matrices(1, 1)?, b.matrices(1, 1)?, Some(ends.as_slice()));
    /// queue.gemm_indexed(1.0, a, &left, b, &right, ends, 0.0, c.matrices_mut(1, 1)?)?;
    /// assert_eq!(queue.to_vec(&c)?, [230.0, 0.0, 300.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "bsr", alias = "block_sparse", alias = "gather_mm")]
    #[expect(
        clippy::too_many_arguments,
        reason = "the order of a GEMM, with each list behind its operand"
    )]
    pub fn gemm_indexed<'a, I: GemmElement, O: Output<I>>(
        &self,
        alpha: I::Scalar,
        a: impl Into<Matrices<'a, I>>,
        left: impl Into<Slice<'a, u32>>,
        b: impl Into<Matrices<'a, I>>,
        right: impl Into<Slice<'a, u32>>,
        ends: Option<Slice<'a, u32>>,
        beta: I::Scalar,
        c: impl Into<MatricesMut<'a, O>>,
    ) -> Result<Fence> {
        let (left, right) = (left.into(), right.into());
        let factors = Factors {
            names: ["each matrix of A", "each matrix of B", "each matrix of C"],
            a: a.into(),
            b: b.into(),
            c: c.into(),
        };
        factors.check_sums([left.len(), right.len()], ends.map(|it| it.len()))?;
        let terms = limited(left.len(), MOST, "terms")?;
        if factors.c.len() == 0 || factors.c.0.layout.is_empty() {
            return Ok(Fence::default());
        }

        let mut scratch;
        let mut operation = self.stream().operation();
        let batch = IndexedBatch {
            operands: factors.name_in(&mut operation, [alpha, beta])?,
            lists: [
                operation.operand("the list of indices into A", left.region(), Mode::Read)?,
                operation.operand("the list of indices into B", right.region(), Mode::Read)?,
            ],
            terms,
        };
        let mut raising = None;
        if let Some(ends) = ends {
            let given = operation.operand("the list of ends", ends.region(), Mode::Read)?;
            let at = |scratch| Ends::new(given, batch.operands.counts[2], terms, scratch);
            scratch = self.alloc::<u32>((at(0).1 / 4) as usize)?;
            raising = Some(at(operation.write(&mut scratch)?).0);
        }
        let tile = batch.tile(gpu_of(self.device().abilities()));
        let geometry = batch.geometry(tile, raising.map_or(0, |it| it.raised));
        let preparation = raising.map(|it| (Kind::Ends, it.launches()));
        // SAFETY: the operation names the operands, the lists and the scratch that the ends asked for. The shapes, the spans
        // and the lengths have been checked, and C is an exclusive borrow of matrices that share no element.
        unsafe {
            operation.submit_with_indices(
                preparation,
                (Kind::Indexed(batch.operands.input, tile), geometry),
            )
        }
    }
}

impl<I: GemmElement, O: Output<I>> Factors<'_, I, O> {
    /// Checks the shapes, and the lengths of the two lists and of the ends.
    fn check_sums(&self, [left, right]: [usize; 2], ends: Option<usize>) -> Result<()> {
        self.check_columns()?;
        let (layouts @ [a, _, c], sums) = (self.layouts(), self.c.len());
        if a.rows != c.rows {
            let (m, k, rows, n) = (a.rows, a.cols, c.rows, c.cols);
            return Err(invalid!(
                "each matrix of C is {rows}×{n}, but each matrix of A is {m}×{k}: it needs {m} rows"
            ));
        }
        if left != right {
            return Err(invalid!(
                "there are {left} indices into A, but {right} into B: each term needs one of each"
            ));
        }
        // A lone empty C stands for any number.
        if ends.unwrap_or(left) != sums && !(sums == 1 && c.is_empty()) {
            return Err(match ends {
                Some(ends) => {
                    invalid!("there are {ends} ends, but C has {sums} matrices: each needs one")
                }
                None => invalid!(
                    "there are {left} terms, but C has {sums} matrices: with no ends, each needs one"
                ),
            });
        }
        limited(sums, MOST_RESULTS, "matrices of C")?;
        let counts = [self.a.len(), self.b.len(), sums];
        for ((name, layout), count) in self.names.into_iter().zip(layouts).zip(counts) {
            // Only a matrix that exists is known to fit in memory.
            if count > 0 && layout.span() as u64 > 1 << 32 {
                return Err(invalid!(
                    "{name} spans {} elements, but can span at most 2³²",
                    layout.span()
                ));
            }
        }
        Ok(())
    }
}
