//! Products with a bias, an activation or 8-bit inputs, through cuBLASLt.

mod algorithms;
mod descriptors;
mod problem;

use bytemuck::{Pod, cast};
use cuda_sys::cublas_lt::cudaDataType;
use smallvec::SmallVec;

use self::algorithms::Algorithms;
use self::descriptors::{Addresses, Descriptors};
use self::problem::{Problem, Request};
use super::call::LONGEST_BATCH;
use super::loan::Loan;
use super::settings::{is_positive_zero, multiply, without_negative_zero};
use super::shape::Even;
use super::{Blas, FusedOutput};
use crate::ledger::Mode;
use crate::{Buffer, Fence, MatMut, MatRef, Matrices, MatricesMut, Result, Slice, Space};

/// cuBLASLt may load a bias or a scale so many bytes at a time, whatever it is told.
const VECTOR_ALIGNMENT: u64 = 16;

/// A function of each element of a [fused product](Blas::gemm_fused).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// max(x, 0).
    Relu,
    /// GELU in its tanh form: x / 2 × (1 + tanh(√(2 / π) × (x + 0.044715 x³))).
    GeluTanh,
}

/// What a [fused product](Blas::gemm_fused) does besides multiplying. `T` is the bias's element. No
/// method blocks or fails: the product checks it all.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "epilogue")]
pub struct Fusion<'a, T> {
    bias: Option<Slice<'a, T>>,
    activation: Option<Activation>,
    scales: Option<[Slice<'a, f32>; 2]>,
}

impl<T> Default for Fusion<'_, T> {
    fn default() -> Self {
        Self {
            bias: None,
            activation: None,
            scales: None,
        }
    }
}

impl<'a, T: Pod> Fusion<'a, T> {
    /// Nothing but the product.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `bias`, which has an element for each column, to each row of the result.
    pub fn bias(self, bias: impl Into<Slice<'a, T>>) -> Self {
        Self {
            bias: Some(bias.into()),
            ..self
        }
    }

    /// Applies `activation` last.
    pub fn activation(self, activation: Activation) -> Self {
        Self {
            activation: Some(activation),
            ..self
        }
    }

    /// Multiplies 8-bit floats of A by the one element of `a`, and those of B by that of `b`. Both are
    /// read when the product runs.
    pub fn scales(self, a: impl Into<Slice<'a, f32>>, b: impl Into<Slice<'a, f32>>) -> Self {
        Self {
            scales: Some([a.into(), b.into()]),
            ..self
        }
    }
}

impl Blas {
    /// Enqueues C = activation(alpha × A × B + beta × C + bias) for each matrix of C. A and B each give
    /// that many matrices, or one for all to share. [`FusedOutput`] lists the types.
    ///
    /// | With | Needs |
    /// |---|---|
    /// | a bias | a row-major C |
    /// | 8-bit inputs | a row-major A and a column-major B, as in `x` times `weights.transpose()` |
    /// | 8-bit floats | compute capability 8.9. Each row of A, column of B and line of C has an address and a length that are multiples of 16 bytes |
    /// | `i8` | the same in multiples of 4 elements, and an empty `fusion` |
    ///
    /// A bias or a scale that does not start at a multiple of 16 bytes costs a copy.
    ///
    /// Blocks only for the [first-use costs](Blas). Fails, with nothing enqueued, as
    /// [`gemm_strided_batched`](Self::gemm_strided_batched) does, if one of those needs is not met, and
    /// with [`Unsupported`](crate::ErrorKind::Unsupported) if cuBLASLt has no kernel for the product.
    ///
    /// ```
    /// # use cuda_rt::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut ones = Buffer::new(&stream, Space::Device, 16 * 16)?;
    /// stream.fill(&mut ones, F8E4M3::from_f32(1.0))?;
    /// let mut scale = Buffer::new(&stream, Space::Device, 1)?;
    /// stream.fill(&mut scale, 0.5)?;
    /// let (x, mut y) = (ones.matrix(16, 16)?, Buffer::<f32>::new(&stream, Space::Pinned, 16 * 16)?);
    /// let fusion = Fusion::new().scales(&scale, &scale);
    /// Blas::new(&stream).gemm_fused(1.0, x, x.transpose(), 0.0, y.matrix_mut(16, 16)?, fusion)?;
    /// assert_eq!(y.view()?, [4.0; 256]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "cublasLtMatmul", alias = "linear", alias = "scaled_mm")]
    pub fn gemm_fused<'a, A: Pod, B: Pod, O: FusedOutput<A, B>>(
        &self,
        alpha: O::Scalar,
        a: impl Into<Matrices<'a, A>>,
        b: impl Into<Matrices<'a, B>>,
        beta: O::Scalar,
        c: impl Into<MatricesMut<'a, O>>,
        fusion: Fusion<'a, O::Bias>,
    ) -> Result<Fence> {
        let Some(batch) = Even::of(a.into(), b.into(), c.into())? else {
            return Ok(Fence::default());
        };
        let capability = self.stream.device().abilities().compute_capability;
        let request = Request::check(&batch, &fusion, [alpha, beta], capability)?;
        let (a, b, c) = &batch.first;
        if c.0.layout.is_empty() {
            return Ok(Fence::default());
        }
        if a.cols() > 0 && !is_positive_zero(without_negative_zero(alpha)) {
            return self.fuse(request, batch, [alpha, beta], fusion);
        }
        let mut unused = self.stream.operation();
        unused.operand("a matrix of A", a.span().region(), Mode::Read)?;
        unused.operand("a matrix of B", b.span().region(), Mode::Read)?;
        // With nothing to add to C, cuBLASLt may skip the epilogue too. So it gets sums of zeros.
        const K: usize = 16;
        let (
            m,
            n,
            Even {
                first: (.., c),
                strides,
                count,
            },
        ) = (c.rows(), c.cols(), batch);
        let zeros = Buffer::<A>::zeros(&self.stream, Space::Device, m.max(n).saturating_mul(K))?;
        let a = zeros.slice(..m * K)?.matrix(m, K)?;
        let b = zeros.slice(..n * K)?.cast()?.matrix(n, K)?.transpose();
        let batch = Even {
            first: (a, b, c),
            strides: [0, 0, strides[2]],
            count,
        };
        let one = match O::TYPES[3] {
            cudaDataType::CUDA_R_64F => cast(1.0_f64),
            cudaDataType::CUDA_R_32F => cast(1.0_f32),
            _ => cast(1_i32),
        };
        let scalars = [one, beta];
        let request = Request::check(&batch, &fusion, scalars, capability)?;
        self.fuse(request, batch, scalars, fusion)
    }

    fn fuse<'a, A: Pod, B: Pod, O: FusedOutput<A, B>>(
        &self,
        request: Request,
        batch: Even<'a, A, B, O>,
        [alpha, beta]: [O::Scalar; 2],
        fusion: Fusion<'a, O::Bias>,
    ) -> Result<Fence> {
        let (stream, beta) = (&self.stream, without_negative_zero(beta));
        let scale = |index: usize| fusion.scales.map(|it| it[index].into_bytes());
        let vectors = [
            ("the bias", fusion.bias.map(Slice::into_bytes)),
            ("the scale of A", scale(0)),
            ("the scale of B", scale(1)),
        ];
        let mut aligned = [None, None, None];
        let (mut operation, mut copies) = (stream.operation(), SmallVec::<[_; 3]>::new());
        let (a, b, MatMut(c)): (MatRef<'_, A>, MatRef<'_, B>, _) = batch.first;
        let mut addresses = Addresses {
            matrices: [
                operation.operand("a matrix of A", a.span().region(), Mode::Read)?,
                operation.operand("a matrix of B", b.span().region(), Mode::Read)?,
                operation.operand("a matrix of C", c.span().region(), Mode::Write)?,
            ],
            vectors: [0; 3],
        };
        for (((name, vector), address), aligned) in vectors
            .into_iter()
            .zip(&mut addresses.vectors)
            .zip(&mut aligned)
        {
            let Some(vector) = vector else { continue };
            *address = operation.operand(name, vector.region(), Mode::Read)?;
            if !address.is_multiple_of(VECTOR_ALIGNMENT) {
                let aligned = aligned.insert(Buffer::new(stream, Space::Device, vector.len())?);
                let (route, copy) = operation.transfer(aligned, vector)?;
                *address = copy.dst;
                copies.push((route, copy));
            }
        }

        let lt = stream.core().context().libraries().cublas_lt()?;
        let algorithms = stream.device().local::<Algorithms>();
        // Not every kernel keeps a stride in 64 bits, so products that far apart go one by one.
        let is_far = batch.strides.iter().any(|&it| it > i32::MAX as usize);
        let (count, most) = (batch.count, if is_far { 1 } else { LONGEST_BATCH });
        Loan::multiply(stream, operation, |submission, handle, workspace| {
            let prepare = |count| {
                let problem = Problem::new(&request, count, &addresses, workspace, self.tf32);
                let descriptors = Descriptors::new(lt, &problem, &addresses)?;
                // SAFETY: the handle is ours for this call, and its context is current.
                let choose = || unsafe { descriptors.choose(handle, &problem) };
                Result::<_>::Ok((
                    algorithms.get_or_choose(&problem, || stream.with_room(choose))?,
                    descriptors,
                ))
            };
            // Both are chosen before anything is enqueued, since either may be refused.
            let first = prepare(count.min(most))?;
            let last = (count > most && count % most > 0)
                .then(|| prepare(count % most))
                .transpose()?;
            for (route, copy) in &copies {
                // SAFETY: `transfer` gave the copy, and nothing else names its destination.
                unsafe { submission.copy(*route, std::slice::from_ref(copy)) }?;
            }
            (0..count).step_by(most).try_for_each(|done| {
                let (algorithm, descriptors) = last
                    .as_ref()
                    .filter(|_| count - done < most)
                    .unwrap_or(&first);
                let matrices = std::array::from_fn(|it| {
                    addresses.matrices[it] + done as u64 * request.steps[it]
                });
                // SAFETY: the operation names the workspace, the vectors and every matrix, and those of
                // C are disjoint and borrowed exclusively. The algorithm was chosen for the least
                // alignment in the batch.
                multiply(stream, beta, || unsafe {
                    descriptors.enqueue(
                        submission,
                        handle,
                        algorithm,
                        [&alpha, &beta],
                        matrices,
                        workspace,
                    )
                })
            })
        })
    }
}
