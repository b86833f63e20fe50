//! Inputs whose products are exact in any order, and the results that they must give.

use anyhow::Result;
use cuda_copy::{
    Buffer, Complex, Fence, MatMut, MatRef, Matrices, Output, Queue, Space, bf16, f16,
};
use cuda_copy_tests::pieces::carve;
use cuda_copy_tests::product::Product;
use cuda_copy_tests::real::Value;
use cuda_sys::cublas::{cublasComputeType_t, cudaDataType};

use super::cublas::Calls;
use crate::bench::{Bench, Peer};
use crate::rig::{POISON, Rig};

/// The products of a batch that are checked, and the elements of each.
const SAMPLES: usize = 24;
/// The inputs repeat after so many elements. It is prime, so that no two matrices nearby are equal.
const PERIOD: usize = 1_000_003;

type Routed<T> = for<'a> fn(
    &Queue,
    [f64; 2],
    MatRef<'a, T>,
    Matrices<'a, T>,
    &'a Buffer<u32>,
    MatMut<'a, T>,
) -> cuda_copy::Result<Fence>;

pub trait Number: Value<Scalar: Value> + Output<Self> {
    const DATA: cudaDataType;
    const COMPUTE: cublasComputeType_t;
    /// `gemm_routed`, for the types that it takes.
    const ROUTED: Option<Routed<Self>>;
}

macro_rules! numbers {
    ($($number:ty: $type:ident, $compute:ident, $routed:expr;)*) => {$(
        impl Number for $number {
            const DATA: cudaDataType = cudaDataType::$type;
            const COMPUTE: cublasComputeType_t = cublasComputeType_t::$compute;
            const ROUTED: Option<Routed<Self>> = $routed;
        }
    )*};
}
numbers! {
    f16: CUDA_R_16F, CUBLAS_COMPUTE_32F, Some(routed);
    bf16: CUDA_R_16BF, CUBLAS_COMPUTE_32F, Some(routed);
    f32: CUDA_R_32F, CUBLAS_COMPUTE_32F, Some(routed);
    f64: CUDA_R_64F, CUBLAS_COMPUTE_64F, Some(routed);
    Complex<f32>: CUDA_C_32F, CUBLAS_COMPUTE_32F, None;
    Complex<f64>: CUDA_C_64F, CUBLAS_COMPUTE_64F, None;
}

fn routed<'a, T: Number + cuda_copy::Element>(
    queue: &Queue,
    scalars: [f64; 2],
    x: MatRef<'a, T>,
    weights: Matrices<'a, T>,
    ids: &'a Buffer<u32>,
    y: MatMut<'a, T>,
) -> cuda_copy::Result<Fence> {
    let [alpha, beta] = scalars.map(Value::nearest);
    queue.gemm_routed(alpha, x, weights, ids, beta, y)
}

/// A draw's evenly spaced operand. It calls the same methods for `Matrices` and for `MatricesMut`.
macro_rules! even {
    ($draw:expr, $operand:expr, $buffer:expr, $slice:ident, $matrices:ident) => {{
        let (first, operand) = (&$draw.product, $operand);
        let (start, [lines, length]) = (first.starts[operand], first.lines(operand));
        let slice =
            $buffer.$slice(start..start + $draw.matrices(operand) * first.lens()[operand])?;
        let all = slice
            .$matrices(lines, first.pitch(operand))?
            .submatrices(.., ..length)?;
        if first.is_row_major(operand) {
            all
        } else {
            all.transpose()
        }
    }};
}
pub(super) use even;

pub fn conjugate_if<T: Number>(is_wanted: bool, matrices: Matrices<'_, T>) -> Matrices<'_, T> {
    if is_wanted {
        matrices.conjugate()
    } else {
        matrices
    }
}

/// A and B, and what they hold.
pub struct Inputs<T> {
    pub buffers: [Buffer<T>; 2],
    pattern: Vec<T>,
    pub addresses: [u64; 2],
}

impl<T: Number> Inputs<T> {
    /// Each part is an eighth between -2 and 2, but never zero.
    pub fn new(b: &Bench, lens: [usize; 2]) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(1);
        let mut part = || f64::from(random.i32(1..=16) * (2 * random.i32(0..2) - 1)) / 8.0;
        let len = PERIOD.min(lens[0].max(lens[1]) + 1000);
        let pattern = Vec::from_iter((0..len).map(|_| T::nearest(Complex::new(part(), part()))));
        let [left, right] = [0, 1].map(|input| {
            b.setup.upload_with(lens[input], |offset, chunk: &mut [T]| {
                let mut from = (offset + 777 * input) % len;
                let (head, rest) = chunk.split_at_mut(chunk.len().min(len - from));
                for part in std::iter::once(head).chain(rest.chunks_mut(len)) {
                    part.copy_from_slice(&pattern[std::mem::take(&mut from)..][..part.len()]);
                }
                anyhow::Ok(())
            })
        });
        let buffers = [left?, right?];
        let addresses = [b.address(&buffers[0])?, b.address(&buffers[1])?];
        Ok(Self {
            buffers,
            pattern,
            addresses,
        })
    }

    pub fn matrix(&self, input: usize, product: &Product) -> MatRef<'_, T> {
        let ([rows, cols], [down, across]) = (product.shape(input), product.strides(input));
        let slice = self.buffers[input].slice(product.starts[input]..);
        let matrix = slice.and_then(|slice| MatRef::with_strides(slice, rows, cols, down, across));
        let matrix = matrix.expect("within the buffer");
        if product.conjugated[input] {
            matrix.conjugate()
        } else {
            matrix
        }
    }

    /// The exact sum for one element of a product.
    pub fn sum(&self, product: &Product, element: [usize; 2]) -> Complex<f64> {
        self.sum_from([0, 1], product, element)
    }

    /// The same, with A and B in these of the two buffers.
    pub fn sum_from(
        &self,
        buffers: [usize; 2],
        product: &Product,
        [row, col]: [usize; 2],
    ) -> Complex<f64> {
        let value = |input: usize, element| {
            let value = self.pattern
                [(product.place(input, element) + 777 * buffers[input]) % self.pattern.len()]
            .exact();
            if product.conjugated[input] {
                value.conj()
            } else {
                value
            }
        };
        (0..product.mnk[2])
            .map(|i| value(0, [row, i]) * value(1, [i, col]))
            .sum()
    }
}

/// The C of each product, which may lie in `buffer` in any order.
pub fn listed_results<'a, T: Number>(
    buffer: &'a mut Buffer<T>,
    products: &[Product],
) -> Result<Vec<MatMut<'a, T>>> {
    let mut rising = Vec::from_iter(products.iter().enumerate());
    rising.sort_unstable_by_key(|(_, it)| it.starts[2]);
    let spans = rising
        .iter()
        .map(|(_, it)| it.starts[2]..it.nth(1).starts[2]);
    let mut views = Vec::from_iter(products.iter().map(|_| None));
    for (part, &(index, product)) in carve(buffer.as_slice_mut(), spans)?
        .into_iter()
        .zip(&rising)
    {
        let [m, n, _] = product.mnk;
        views[index] = Some(MatMut::with_strides(part, m, n, product.pitch(2), 1)?);
    }
    Ok(views.into_iter().flatten().collect())
}

/// C, for a batch of `count` products.
pub struct Results<'a, T> {
    pub buffer: Buffer<T>,
    inputs: &'a Inputs<T>,
    address: u64,
    count: usize,
    product: Box<dyn Fn(usize) -> Product + 'a>,
}

impl<'a, T: Number> Results<'a, T> {
    pub fn new(
        b: &Bench,
        inputs: &'a Inputs<T>,
        count: usize,
        product: impl Fn(usize) -> Product + 'a,
    ) -> Result<Self> {
        let buffer = b.setup.alloc(product(count - 1).nth(1).starts[2])?;
        let (address, product) = (b.address(&buffer)?, Box::new(product));
        Ok(Self {
            buffer,
            inputs,
            address,
            count,
            product,
        })
    }

    fn addresses(&self, index: usize) -> [u64; 3] {
        let ([a, b], starts) = (self.inputs.addresses, (self.product)(index).starts);
        [0, 1, 2].map(|it| [a, b, self.address][it] + (starts[it] * size_of::<T>()) as u64)
    }

    /// Times `cublasGemmStridedBatchedEx`, on products that lie end to end.
    pub fn strided(&mut self, b: &Bench) -> Peer {
        let (first, matrices, count) = ((self.product)(0), self.addresses(0), self.count);
        b.raw("raw strided", |raw| {
            let calls = Calls::<T>::new(raw, 0.0)?;
            b.time(self, |_, _| {
                // SAFETY: the buffers hold these matrices, and are idle.
                unsafe { calls.strided(&first, matrices, first.lens(), count) }?;
                raw.synchronize()
            })
        })
    }

    /// The tables of A, B and C on the device, and their address.
    fn tables(&self, b: &Bench) -> Result<(Buffer<u64>, u64)> {
        let table =
            |operand: usize| (0..self.count).map(move |index| self.addresses(index)[operand]);
        b.place(Space::Device, &Vec::from_iter((0..3).flat_map(table)))
    }

    /// Times `cublasGemmGroupedBatchedEx`, with its arrays made and its tables on the device.
    pub fn grouped(&mut self, b: &Bench) -> Peer {
        b.raw("raw grouped", |raw| {
            let (calls, (_tables, at)) = (Calls::<T>::new(raw, 0.0)?, self.tables(b)?);
            let groups = calls.groups(&Vec::from_iter((0..self.count).map(&self.product)));
            b.time(self, |_, _| {
                // SAFETY: the tables list these matrices, whose buffers are idle.
                unsafe { calls.grouped(&groups, at) }?;
                raw.synchronize()
            })
        })
    }
}

/// Alpha and beta.
pub fn scalars<T: Number>() -> [T::Scalar; 2] {
    [1.0, 0.0].map(Value::nearest)
}

impl<T: Number> Rig for Results<'_, T> {
    fn poison(&mut self, b: &Bench, _: usize) -> Result<()> {
        Ok(b.setup
            .fill(self.buffer.as_slice_mut().into_bytes(), POISON)?
            .wait()?)
    }

    /// In the first product, the last and some others, every element must be written and a sample
    /// must be exact. The poison is a NaN.
    fn is_right(&self, b: &Bench, turn: usize) -> Result<bool> {
        let mut random = fastrand::Rng::with_seed(turn as u64);
        let mut sample = |len: usize| {
            let others = Vec::from_iter((2..SAMPLES.min(len)).map(|_| random.usize(..len)));
            [0, len - 1].into_iter().chain(others)
        };
        for product in sample(self.count).map(&self.product) {
            let [m, n, _] = product.mnk;
            let mut found = vec![T::nearest(0.0); m * n];
            let slice = self.buffer.slice(product.starts[2]..)?.slice(..m * n)?;
            b.setup.stream().read_blocking(&mut found, slice)?;
            let is_exact =
                |at: usize| found[at] == T::nearest(self.inputs.sum(&product, [at / n, at % n]));
            if found.iter().any(|it| it.exact().is_nan()) || !sample(m * n).all(is_exact) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
