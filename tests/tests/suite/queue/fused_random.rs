//! Random fused products of every type, layout, offset and epilogue, against a reference in `f64`.

use anyhow::{Context, Result, ensure};
use cuda_copy::{
    Activation, Buffer, F8E4M3, F8E5M2, FusedOutput, Fusion, Matrices, Pod, Queue, Space, bf16, f16,
};
use cuda_copy_tests::data::pick;
use cuda_copy_tests::real::Number;
use cuda_copy_tests::{Env, register};
use fastrand::Rng;

use super::support::*;
use crate::model::setting;

/// Matrices with gaps between their lines and between each other, after some elements of no use.
#[derive(Debug)]
struct Operand {
    count: usize,
    shape: [usize; 2],
    row_major: bool,
    offset: usize,
    /// Of the block that each matrix lies in.
    lines: usize,
    leading: usize,
}

impl Operand {
    fn draw(rng: &mut Rng, count: usize, shape: [usize; 2], row_major: bool, unit: usize) -> Self {
        let [lines, length] = if row_major {
            shape
        } else {
            [shape[1], shape[0]]
        };
        let mut gap = || unit * pick(rng, [0, 0, 0, 1, 2, 3, 8]);
        let (offset, leading) = (gap(), (length + gap()).max(unit));
        let lines = (lines + rng.usize(..2)).max(1);
        Self {
            count,
            shape,
            row_major,
            offset,
            lines,
            leading,
        }
    }

    fn len(&self) -> usize {
        self.offset + self.count * self.lines * self.leading
    }

    fn at(&self, matrix: usize, row: usize, col: usize) -> usize {
        let (line, within) = if self.row_major {
            (row, col)
        } else {
            (col, row)
        };
        self.offset + (matrix % self.count * self.lines + line) * self.leading + within
    }

    fn view<'a, T: Pod>(&self, buffer: &'a Buffer<T>) -> Result<Matrices<'a, T>> {
        let blocks = buffer
            .slice(self.offset..)?
            .matrices(self.lines, self.leading)?;
        let blocks = if self.row_major {
            blocks
        } else {
            blocks.transpose()
        };
        Ok(blocks.submatrices(..self.shape[0], ..self.shape[1])?)
    }
}

#[derive(Debug)]
struct Case {
    operands: [Operand; 3],
    scalars: [f64; 2],
    /// The elements in front of the bias, and in front of each scale.
    bias: Option<usize>,
    scales: Option<[usize; 2]>,
    activation: Option<Activation>,
    is_replayed: bool,
}

const SCALES: [f32; 5] = [0.5, 2.0, 0.25, 1.0, 4.0];

impl Case {
    /// `output` is the bytes in an element of C.
    fn draw(rng: &mut Rng, is_narrow: bool, is_integer: bool, output: usize) -> Self {
        let units = match (is_narrow, is_integer) {
            (false, _) => [1, 1],
            (true, true) => [4, 4],
            (true, false) => [16, 16 / output],
        };
        let bias = (!is_integer && rng.u8(..4) > 0).then(|| pick(rng, [0, 0, 1, 2, 3, 8]));
        let rows = [
            is_narrow || rng.bool(),
            !is_narrow && rng.bool(),
            bias.is_some() || rng.bool(),
        ];
        let [mut m, mut n, k] = [(); 3].map(|()| pick(rng, [1, 2, 3, 8, 16, 17, 40, 64]));
        let length = if rows[2] { &mut n } else { &mut m };
        *length = usize::next_multiple_of(*length, units[1]);
        let k = if rng.u8(..12) == 0 {
            0
        } else {
            k.next_multiple_of(units[0])
        };
        let count = pick(rng, [1, 1, 2, 5]);
        let counts = [(); 2].map(|()| pick(rng, [count, count, 1]));
        let activations = [None, Some(Activation::Relu), Some(Activation::GeluTanh)];
        Self {
            operands: [
                Operand::draw(rng, counts[0], [m, k], rows[0], units[0]),
                Operand::draw(rng, counts[1], [k, n], rows[1], units[0]),
                Operand::draw(rng, count, [m, n], rows[2], units[1]),
            ],
            scalars: match is_integer {
                true => [1.0, pick(rng, [0.0, 1.0])],
                false => [
                    pick(rng, [1.0, 1.0, -0.5, 0.0]),
                    pick(rng, [0.0, 0.0, -0.0, 1.0, 0.5]),
                ],
            },
            bias,
            scales: (is_narrow && !is_integer && rng.bool())
                .then(|| [rng.usize(..5), rng.usize(..5)]),
            activation: pick(rng, activations).filter(|_| !is_integer),
            is_replayed: rng.u8(..4) == 0,
        }
    }

    /// Calls `visit` with the place of each element of C.
    fn each(&self, mut visit: impl FnMut([usize; 3], usize)) {
        let c = &self.operands[2];
        for matrix in 0..c.count {
            for at in 0..c.shape[0] * c.shape[1] {
                let (row, col) = (at / c.shape[1], at % c.shape[1]);
                visit([matrix, row, col], c.at(matrix, row, col));
            }
        }
    }

    fn check(&self, [a, b, c, bias]: &[Vec<f64>; 4], found: &[f64], epsilon: f64) -> Result<()> {
        let ([left, right, _], [alpha, beta]) = (&self.operands, self.scalars);
        let scale = self.scales.map_or(1.0, |[a, b]| SCALES[a] * SCALES[b]);
        let mut expected = Vec::from_iter(c.iter().map(|&old| (old, 0.0)));
        self.each(|[matrix, row, col], at| {
            let terms = (0..left.shape[1])
                .map(|i| a[left.at(matrix, row, i)] * b[right.at(matrix, i, col)]);
            let parts = [
                alpha * f64::from(scale) * terms.sum::<f64>(),
                if beta == 0.0 { 0.0 } else { beta * c[at] },
                self.bias.map_or(0.0, |offset| bias[offset + col]),
            ];
            let (x, slack) = (
                parts.iter().sum::<f64>(),
                epsilon * parts.map(f64::abs).iter().sum::<f64>(),
            );
            expected[at] = match self.activation {
                None => (x, slack),
                Some(Activation::Relu) => (x.max(0.0), slack),
                // The GPU's tanh has 11 bits.
                _ => (
                    x / (1.0 + (-1.595_769_121_605_731 * (x + 0.044_715 * x.powi(3))).exp()),
                    slack + x.abs() / 1024.0,
                ),
            };
        });
        for (at, (found, (value, slack))) in found.iter().zip(expected).enumerate() {
            ensure!(
                (found - value).abs() <= slack,
                "element {at} is {found}, not {value} ± {slack}"
            );
        }
        Ok(())
    }
}

fn upload<T: Number>(queue: &Queue, values: &[f64]) -> Result<Buffer<T>> {
    place(
        queue,
        Space::Device,
        &Vec::from_iter(values.iter().map(|&it| T::of(it))),
    )
}

fn multiply<A: Number, B: Number, O>(
    queue: &Queue,
    case: &Case,
    values: &[Vec<f64>; 4],
) -> Result<Vec<f64>>
where
    O: Number + FusedOutput<A, B, Scalar: Number, Bias: Number>,
{
    let (a, b) = (
        upload::<A>(queue, &values[0])?,
        upload::<B>(queue, &values[1])?,
    );
    let (mut c, bias) = (
        upload::<O>(queue, &values[2])?,
        upload::<O::Bias>(queue, &values[3])?,
    );
    let (scales, [left, right, out]) = (queue.upload(&SCALES)?, &case.operands);
    let mut fusion = Fusion::new();
    if let Some(offset) = case.bias {
        fusion = fusion.bias(bias.slice(offset..)?);
    }
    if let Some([a, b]) = case.scales {
        fusion = fusion.scales(scales.slice(a..=a)?, scales.slice(b..=b)?);
    }
    let fusion = case.activation.map_or(fusion, |it| fusion.activation(it));
    let [alpha, beta] = case.scalars.map(Number::of);
    let mut call = |q: &Queue| {
        let c = c
            .slice_mut(out.offset..)?
            .matrices_mut(out.lines, out.leading)?;
        let c = if out.row_major { c } else { c.transpose() };
        let c = c.submatrices(..out.shape[0], ..out.shape[1])?;
        anyhow::Ok(q.gemm_fused(alpha, left.view(&a)?, right.view(&b)?, beta, c, fusion)?)
    };
    match case.is_replayed {
        true => queue.replay(&queue.capture(call)?.0)?,
        false => call(queue)?,
    };
    Ok(queue.to_vec(&c)?.into_iter().map(O::wide).collect())
}

type Multiply = fn(&Queue, &Case, &[Vec<f64>; 4]) -> Result<Vec<f64>>;

fn try_cases(
    env: &Env,
    multiply: Multiply,
    [input, output]: [usize; 2],
    epsilon: f64,
) -> Result<()> {
    let (queue, is_integer) = (Queue::new(&env.device())?, epsilon == 0.0);
    if input == 1 && env.device().abilities().compute_capability < (8, 9) {
        return cuda_copy_tests::skip("needs compute capability 8.9");
    }
    if is_integer && cuda_rt::cublas::version(env.platform().libraries())? < [13, 0, 2] {
        return cuda_copy_tests::skip("needs cuBLAS 13.0.2");
    }
    let cases = setting(
        "CUDA_TEST_PRODUCTS",
        if env.sim().is_some() { 40 } else { 100 },
    )?;
    for seed in 0..cases {
        let rng = &mut Rng::with_seed(seed.into());
        let case = Case::draw(rng, input == 1, is_integer, output);
        let [a, b, c] = case.operands.each_ref().map(Operand::len);
        // Every type holds these floats exactly, and 13 bits hold their sums.
        let mut draw = || {
            if is_integer {
                rng.i8(..).into()
            } else {
                f64::from(rng.i8(-8..=8)) / 4.0
            }
        };
        let bias = case.bias.unwrap_or(0) + case.operands[2].shape[1];
        let mut values = [a, b, c, bias].map(|len| Vec::from_iter((0..len).map(|_| draw())));
        if case.scalars[1] == 0.0 && !is_integer {
            case.each(|_, at| values[2][at] = f64::NAN);
        }
        multiply(&queue, &case, &values)
            .and_then(|found| case.check(&values, &found, epsilon))
            .with_context(|| format!("seed {seed}: {case:?}"))?;
    }
    Ok(())
}

macro_rules! tests {
    ($($name:ident: $([$a:ty, $b:ty => $c:ty])+;)*) => {
        $(fn $name(env: &Env) -> Result<()> {
            $(try_cases(env, multiply::<$a, $b, $c>, [size_of::<$a>(), size_of::<$c>()], <$c as Number>::EPSILON)
                .context(stringify!($a, $b => $c))?;)+
            Ok(())
        })*
        register! { both: [$($name),*] }
    };
}

tests! {
    fused_halves_match_the_reference: [f16, f16 => f16] [f16, f16 => f32] [bf16, bf16 => bf16] [bf16, bf16 => f32];
    fused_f32_matches_the_reference: [f32, f32 => f32];
    fused_f64_matches_the_reference: [f64, f64 => f64];
    fused_e4m3_matches_the_reference: [F8E4M3, F8E4M3 => f16] [F8E4M3, F8E4M3 => bf16] [F8E4M3, F8E4M3 => f32];
    fused_e5m2_in_a_matches_the_reference: [F8E5M2, F8E4M3 => f16] [F8E5M2, F8E4M3 => bf16] [F8E5M2, F8E4M3 => f32];
    fused_e5m2_in_b_matches_the_reference: [F8E4M3, F8E5M2 => f16] [F8E4M3, F8E5M2 => bf16] [F8E4M3, F8E5M2 => f32];
    fused_i8_matches_the_reference: [i8, i8 => i32];
}
