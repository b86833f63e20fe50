//! Products with a bias, an activation or 8-bit inputs, through cuBLASLt.

mod check;

use bytemuck::Pod;

use self::check::Request;
use super::caller::Caller;
use super::faults::{Fault, Faults};
use super::product::{Cut, Fused, Operand, Product, compute_type};
use super::scratch::Moves;
use super::shape::Even;
use crate::buffer::Spacing;
use crate::fence::Mode;
use crate::sys::cublas::cudaDataType as Type;
use crate::{ErrorKind, Fence, FusedOutput, Matrices, MatricesMut, Queue, Result, Slice};

/// A function of each element of a [fused product](Queue::gemm_fused).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// max(x, 0). Of a NaN, that is NaN in most of cuBLASLt's kernels, and 0 in some.
    Relu,
    /// GELU in its tanh form: x / 2 × (1 + tanh(√(2 / π) × (x + 0.044715 x³))).
    GeluTanh,
}

/// What a [fused product](Queue::gemm_fused) does besides multiplying. `T` is the bias's element. No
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

    /// Multiplies 8-bit floats of A by `a`, and those of B by `b`, which are read when the product runs. Each has one
    /// element for all, or one for each row of A or column of B. The matrices of a batch share those, or each have their
    /// own, end to end.
    pub fn scales(self, a: impl Into<Slice<'a, f32>>, b: impl Into<Slice<'a, f32>>) -> Self {
        Self {
            scales: Some([a.into(), b.into()]),
            ..self
        }
    }
}

impl Queue {
    /// Enqueues C = activation(alpha × A × B + beta × C + bias) for each matrix of C. A and B each give
    /// that many matrices, or one for all to share. [`FusedOutput`] lists the types.
    ///
    /// | With | Needs |
    /// |---|---|
    /// | a bias | a row-major C |
    /// | 8-bit inputs | a row-major A and a column-major B, as in `x` times `weights.transpose()` |
    /// | 8-bit floats | compute capability 8.9. Each row of A, column of B and line of C has an address and a length that are multiples of 16 bytes |
    /// | a scale for each row or column | cuBLAS 12.9 and compute capability 9.0. A batch then takes a call of cuBLASLt for each product |
    /// | `i8` | cuBLAS 13.0.2, since earlier ones can give wrong values, and an empty `fusion`. The addresses and lengths of rows and columns are multiples of 4 elements |
    ///
    /// A bias or a scale that does not start at a multiple of 16 bytes costs a copy, as does one scale for all beside one for each line.
    ///
    /// Blocks only for cuBLAS's [first-use costs](crate::Blas), and to load the kernel that copies scales for each line, unless
    /// [`warm_up`](Self::warm_up) has. It fails if that does not load. It also fails, with nothing enqueued, if the counts or shapes
    /// do not fit together, if a size or stride is past `i32::MAX`, if a matrix is on another device, if an operand
    /// has two levels, no stride of 1 or lines that overlap, if one of those needs is not met, and
    /// with [`Unsupported`](crate::ErrorKind::Unsupported) if cuBLASLt has no kernel for the product.
    ///
    /// ```
    /// # use cuda_copy::{Activation, Fusion};
    /// # let queue = cuda_copy::Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (x, weights) = (queue.upload(&[1.0_f32, 2.0])?, queue.upload(&[1.0_f32, 1.0, -1.0, -1.0])?);
    /// let (bias, mut y) = (queue.upload(&[0.5_f32, 0.5])?, queue.alloc::<f32>(2)?);
    /// let (x, weights) = (x.matrix(1, 2)?, weights.matrix(2, 2)?.transpose());
    /// let fusion = Fusion::new().bias(&bias).activation(Activation::Relu);
    /// queue.gemm_fused(1.0, x, weights, 0.0, y.matrix_mut(1, 2)?, fusion)?;
    /// assert_eq!(queue.to_vec(&y)?, [3.5, 0.0]);
    /// # Ok::<(), cuda_copy::Error>(())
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
        let capability = self.stream().device().abilities().compute_capability;
        let Request {
            sizes,
            epilogue,
            scale_steps,
        } = Request::check(&batch, &fusion, [alpha, beta], capability)?;
        if batch.first.2.0.layout.is_empty() {
            return Ok(Fence::default());
        }
        let mut operation = self.stream().operation();
        let spacings = batch.strides.map(|step| Spacing::flat(batch.count, step));
        let addresses = operation.products(batch.first, spacings)?;
        if widen(beta, O::TYPES[3]) != 0.0 {
            operation.read_destinations();
        }
        let mut vector = |name, slice: Option<Slice<'a, u8>>| match slice {
            Some(it) => {
                (operation.operand(name, it.region(), Mode::Read)).map(|at| (at, it.len() as u64))
            }
            None => Ok((0, 0)),
        };
        let bias = vector("the bias", fusion.bias.map(Slice::into_bytes))?;
        let scales = [
            vector("the scale of A", fusion.scales.map(|it| it[0].into_bytes()))?,
            vector("the scale of B", fusion.scales.map(|it| it[1].into_bytes()))?,
        ];
        let (order, bytes) = (
            sizes.order(),
            [size_of::<A>(), size_of::<B>(), size_of::<O>()],
        );
        let mut product = Product {
            sizes,
            operands: order.map(|it| Operand {
                element: O::TYPES[it],
                size: bytes[it] as u64,
                address: addresses[it],
                stride: batch.strides[it] as u64,
            }),
            count: batch.count,
            is_listed: false,
            may_group: false,
            compute: compute_type(O::TYPES[0], self.options().tf32),
            alpha: [widen(alpha, O::TYPES[3]), 0.0],
            beta: [widen(beta, O::TYPES[3]), 0.0],
            scalars_at: None,
            fusion: Some(Fused {
                epilogue,
                bias: O::TYPES[4],
                vectors: [bias, scales[order[0]], scales[order[1]]],
                scale_steps: scale_steps.map(|steps| [steps[order[0]], steps[order[1]]]),
                to_addend: 0,
            }),
        };

        self.device().platform().libraries().cublas_lt()?;
        let faults = Faults::of(self.stream().device())?;
        if product.has_scale_vectors() && !faults.lt_takes_scale_vectors() {
            return Err(faults.lack_of_scale_vectors());
        }
        if faults.threaten(&[Fault::Integers], &product) {
            return Err(faults.lack_of_integers());
        }
        let one = std::slice::from_mut(&mut product);
        let outcome = self.submit_protected(operation, faults, one, |caller, one, moves| {
            // SAFETY: the operation names the scratch, the vectors, any copy of the scalars and every matrix, and
            // those of C are disjoint and borrowed exclusively.
            unsafe { caller.fuse(&one[0], moves) }
        });
        // The card is not checked beforehand, since a later cuBLASLt may have them on others.
        let may_lack = product.has_scale_vectors() && capability.0 != 9;
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Unsupported if may_lack => faults.lack_of_scale_vectors(),
            _ => error,
        })
    }
}

/// An alpha or a beta, whose type is `of`.
fn widen<S: Pod>(scalar: S, of: Type) -> f64 {
    match of {
        Type::CUDA_R_64F => bytemuck::cast(scalar),
        Type::CUDA_R_32F => bytemuck::cast::<S, f32>(scalar).into(),
        _ => bytemuck::cast::<S, i32>(scalar).into(),
    }
}

/// What cuBLASLt takes even with the faults that make it refuse more. It leaves no lone column over,
/// which would meet the faults of vectors.
fn small_cut(product: &Product) -> Cut {
    let (n, mut columns) = (product.mnk()[1] as usize, 65_536);
    while n > columns && n % columns == 1 {
        // Each piece then keeps the best alignment.
        columns -= 256;
    }
    Cut {
        products: 1,
        columns,
    }
}

impl Caller<'_> {
    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply) and [`Moves::around`], and the operation must name the vectors.
    unsafe fn fuse(&self, product: &Product, moves: &Moves) -> Result<()> {
        // Each algorithm is chosen before anything is enqueued, since any may be refused.
        let choose_all = |cut| {
            let mut pieces = product.pieces(cut).map(|piece| self.algorithm(&piece));
            let first = pieces.next().transpose()?;
            pieces
                .try_for_each(|it| it.map(drop))
                .map(|()| (cut, first))
        };
        let (cut, mut first) = match choose_all(self.cut(product)) {
            Err(error)
                if error.kind() == ErrorKind::Unsupported
                    && self.faults.threaten(&[Fault::Refusal], product) =>
            {
                choose_all(small_cut(product))
            }
            outcome => outcome,
        }?;
        // SAFETY: the caller's terms, and each algorithm is for its piece.
        unsafe {
            moves.around(self.submission, || {
                product.pieces(cut).try_for_each(|piece| {
                    let algorithm = first.take().map_or_else(|| self.algorithm(&piece), Ok)?;
                    self.matmul(&piece, &algorithm)
                })
            })
        }
    }
}
