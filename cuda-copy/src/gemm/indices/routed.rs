//! Rows, each times the matrix that its id names.

use cuda_copy_kernels::gemm::{Kind, RoutedBatch};

use super::{Factors, MOST_RESULTS, limited};
use crate::fence::Mode;
use crate::gemm::gpu_of;
use crate::support::invalid;
use crate::{Element, Fence, MatMut, MatRef, Matrices, Output, Queue, Result, Slice};

/// The most matrices of weights. The sort keeps a count for each.
const MOST_WEIGHTS: usize = 1 << 20;

impl Queue {
    /// Enqueues, for each row `r` of `y`, y\[r\] = alpha × x\[r / fan_out\] × weights\[ids\[r\]\] + beta × y\[r\]. The
    /// fan-out is the rows of `y` for each row of `x`: a router's top k, or 1. This is a layer of experts, or of
    /// adapters that each request picks.
    ///
    /// The ids are read on the device when the work runs, in any order, so a [replay](Self::replay) follows those that
    /// it finds. One that is out of range names no matrix, and its row becomes beta times itself: pad with `u32::MAX`. The
    /// weights may be stored either way round. Any strides work, and the fastest have lines that start at multiples of 16 bytes.
    ///
    /// On one GPU, a row's bits depend only on that row, its matrix and the scalars, never on the rest of the batch. 16-bit
    /// floats are summed in `f32`, and `f32` never as TF32. With a beta of zero `y` is not read, and with an alpha of zero
    /// the inputs do not count. cuBLAS is not used.
    ///
    /// Does not block, apart from the first use of each of our kernels, which [`warm_up`](Self::warm_up) pays for. Fails,
    /// before anything is enqueued, with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the shapes do not fit together, if
    /// the fan-out is not whole, unless there is an id for each row of `y`, past 2²⁸ rows or 2²⁰ matrices, if a size or stride
    /// is past `i32::MAX`, if the weights have two levels, or if an operand is on another device. It also fails if a kernel cannot be loaded, or if there is no
    /// room to sort the ids, which takes about 12 bytes a row, and up to 530 for each matrix.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// // Two tokens of two values, three experts of 2 × 1, and two experts for each token.
    /// let x = queue.upload(&[1.0_f32, 2.0, 3.0, 4.0])?;
    /// let experts = queue.upload(&[1.0_f32, 0.0, 0.0, 1.0, 1.0, 1.0])?;
    /// let (ids, mut y) = (queue.upload(&[2, 0, 1, u32::MAX])?, queue.alloc::<f32>(4)?);
    /// queue.gemm_routed(1.0, x.matrix(2, 2)?, experts.matrices(2, 1)?, &ids, 0.0, y.matrix_mut(4, 1)?)?;
    /// assert_eq!(queue.to_vec(&y)?, [3.0, 1.0, 4.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "moe", alias = "grouped_mm", alias = "lora", alias = "bgmv")]
    pub fn gemm_routed<'a, I: Element, O: Output<I>>(
        &self,
        alpha: I::Scalar,
        x: MatRef<'a, I>,
        weights: impl Into<Matrices<'a, I>>,
        ids: impl Into<Slice<'a, u32>>,
        beta: I::Scalar,
        y: MatMut<'a, O>,
    ) -> Result<Fence> {
        let (ids, inputs, rows, is_empty) = (ids.into(), x.rows(), y.rows(), y.0.layout.is_empty());
        let factors = Factors {
            names: ["x", "each matrix of weights", "y"],
            a: x.into(),
            b: weights.into(),
            c: y.into(),
        };
        factors.check_columns()?;
        if !rows.is_multiple_of(inputs) {
            return Err(invalid!(
                "y has {rows} rows, but x has {inputs}: y needs the same number for each row of x"
            ));
        }
        if ids.len() != rows {
            return Err(invalid!(
                "there are {} ids, but y has {rows} rows: each row needs one",
                ids.len()
            ));
        }
        limited(rows, MOST_RESULTS, "rows")?;
        limited(factors.b.len(), MOST_WEIGHTS, "matrices of weights")?;
        if is_empty {
            return Ok(Fence::default());
        }

        let mut scratch;
        let mut operation = self.stream().operation();
        let batch = RoutedBatch {
            operands: factors.name_in(&mut operation, [alpha, beta])?,
            ids: operation.operand("the list of ids", ids.region(), Mode::Read)?,
            fan_out: (rows / inputs) as u32,
        };
        let sheet = batch.sheet(gpu_of(self.device().abilities()));
        scratch = self.alloc::<u64>(batch.sort(sheet, 0).1.div_ceil(8) as usize)?;
        let (sort, _) = batch.sort(sheet, operation.write(&mut scratch)?);
        let product = (
            Kind::Routed(batch.operands.input, sheet),
            batch.geometry(sheet, &sort),
        );
        // SAFETY: the operation names the operands, an id for each row, and the scratch that the sort asked for. The shapes
        // fit together, and `y` is an exclusive borrow.
        unsafe { operation.submit_with_indices(Some((Kind::Sort, sort.launches())), product) }
    }
}
