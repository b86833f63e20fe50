//! Each combination of element types, and the calls that take it.

use anyhow::Result;
use cuda_copy::{Buffer, Complex, F8E4M3, F8E5M2, FusedOutput, Fusion, Output, Queue, bf16, f16};
use cuda_copy_tests::real::{Number, Value};
use fastrand::Rng;

use super::job::{Call, Job};

/// An element type, as bytes.
#[derive(Clone, Copy)]
pub struct Format {
    pub size: usize,
    /// The distance from 1 to the next number, or 0 for an integer.
    pub epsilon: f64,
    pub encode: fn(f64, &mut [u8]),
    pub decode: fn(&[u8]) -> f64,
}

const fn format<T: Number>() -> Format {
    Format {
        size: size_of::<T>(),
        epsilon: T::EPSILON,
        encode: |value, bytes| bytes.copy_from_slice(bytemuck::bytes_of(&T::of(value))),
        decode: |bytes| bytemuck::pod_read_unaligned::<T>(bytes).wide(),
    }
}

/// Complex elements are real numbers times these, so that the real ones' sums give those of C.
const PHASES: [Complex<f64>; 3] = [
    Complex::new(1.0, 1.0),
    Complex::new(2.0, -1.0),
    Complex::new(3.0, 1.0),
];

const fn phased<T: Value, const OPERAND: usize>() -> Format {
    Format {
        size: size_of::<T>(),
        epsilon: f32::EPSILON as f64,
        encode: |value, bytes| {
            bytes.copy_from_slice(bytemuck::bytes_of(&T::nearest(value * PHASES[OPERAND])))
        },
        decode: |bytes| match bytemuck::pod_read_unaligned::<T>(bytes).exact() / PHASES[OPERAND] {
            Complex { re, im: 0.0 } => re,
            _ => f64::NAN,
        },
    }
}

/// A job's memory on the device.
pub struct Memory {
    /// A, B and C of each run.
    pub operands: Vec<[Buffer<u8>; 3]>,
    pub bias: Buffer<u8>,
    pub scales: Buffer<f32>,
}

type Multiply = fn(&Queue, &Job, &mut Memory) -> Result<()>;

#[derive(Clone, Copy)]
pub struct Types {
    name: &'static str,
    /// Of A, B, C and the bias.
    pub formats: [Format; 4],
    pub plain: Option<Multiply>,
    pub fused: Multiply,
}

impl std::fmt::Debug for Types {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

impl Types {
    pub fn is_narrow(&self) -> bool {
        self.formats[0].size == 1
    }

    pub fn is_complex(&self) -> bool {
        self.name.starts_with("Complex")
    }

    pub fn is_integer(&self) -> bool {
        self.formats[0].epsilon == 0.0
    }
}

fn plain<I: Value<Scalar: Value>, O: Output<I>>(
    queue: &Queue,
    job: &Job,
    memory: &mut Memory,
) -> Result<()> {
    let [alpha, beta] = [job.alpha, job.beta].map(Value::nearest);
    let mut products = Vec::new();
    for ([a, b, c], [x, y, z]) in job.runs.iter().zip(&mut memory.operands) {
        let (a, b, c) = (a.view::<I>(x)?, b.view::<I>(y)?, c.view_mut::<O>(z)?);
        let [a, b] = [(0, a), (1, b)].map(|(it, all)| {
            if job.conjugated[it] {
                all.conjugate()
            } else {
                all
            }
        });
        match job.call {
            Call::Strided | Call::Even => drop(queue.gemm_batched(alpha, a, b, beta, c)?),
            _ => products.extend(a.cycle().zip(b.cycle()).zip(c)),
        }
    }
    if job.call == Call::Listed {
        Rng::with_seed(job.seed).shuffle(&mut products);
        let ((a, b), c): ((Vec<_>, Vec<_>), Vec<_>) = products.into_iter().unzip();
        return Ok(queue.gemm_batched(alpha, a, b, beta, c).map(drop)?);
    }
    for ((a, b), c) in products {
        queue.gemm(alpha, a, b, beta, c)?;
    }
    Ok(())
}

fn fused<A: Number, B: Number, O>(queue: &Queue, job: &Job, memory: &mut Memory) -> Result<()>
where
    O: FusedOutput<A, B, Scalar: Number>,
{
    let [alpha, beta] = [job.alpha, job.beta].map(Number::of);
    let ([a, b, c], [x, y, z]) = (&job.runs[0], &mut memory.operands[0]);
    let mut fusion = job
        .activation
        .map_or(Fusion::new(), |it| Fusion::new().activation(it));
    if let Some(offset) = job.bias {
        fusion = fusion.bias(memory.bias.as_slice().cast()?.slice(offset..)?);
    }
    if job.is_scaled {
        let (of_a, of_b) = memory.scales.as_slice().split_at(job.scales[0])?;
        fusion = fusion.scales(of_a, of_b);
    }
    let (a, b, c) = (a.view::<A>(x)?, b.view::<B>(y)?, c.view_mut::<O>(z)?);
    Ok(queue.gemm_fused(alpha, a, b, beta, c, fusion).map(drop)?)
}

macro_rules! types {
    ($($name:ident: $a:ty, $b:ty => $c:ty, $plain:expr;)*) => {
        $(pub const $name: Types = Types {
            name: stringify!($a, $b => $c),
            formats: [
                format::<$a>(),
                format::<$b>(),
                format::<$c>(),
                format::<<$c as FusedOutput<$a, $b>>::Bias>(),
            ],
            plain: $plain,
            fused: fused::<$a, $b, $c>,
        };)*

        /// Those that every call takes come first.
        pub const ALL: &[Types] = &[$($name),*];
    };
}
types! {
    F16: f16, f16 => f16, Some(plain::<f16, f16>);
    F16_F32: f16, f16 => f32, Some(plain::<f16, f32>);
    BF16: bf16, bf16 => bf16, Some(plain::<bf16, bf16>);
    BF16_F32: bf16, bf16 => f32, Some(plain::<bf16, f32>);
    F32: f32, f32 => f32, Some(plain::<f32, f32>);
    F64: f64, f64 => f64, Some(plain::<f64, f64>);
    I8: i8, i8 => i32, None;
    E4_F16: F8E4M3, F8E4M3 => f16, None;
    E4_BF16: F8E4M3, F8E4M3 => bf16, None;
    E4_F32: F8E4M3, F8E4M3 => f32, None;
    E5_E4_F16: F8E5M2, F8E4M3 => f16, None;
    E5_E4_BF16: F8E5M2, F8E4M3 => bf16, None;
    E5_E4_F32: F8E5M2, F8E4M3 => f32, None;
    E4_E5_F16: F8E4M3, F8E5M2 => f16, None;
    E4_E5_BF16: F8E4M3, F8E5M2 => bf16, None;
    E4_E5_F32: F8E4M3, F8E5M2 => f32, None;
}

const fn complex<T: Value<Scalar: Value> + Output<T>>(name: &'static str) -> Types {
    Types {
        name,
        formats: [
            phased::<T, 0>(),
            phased::<T, 1>(),
            phased::<T, 2>(),
            phased::<T, 2>(),
        ],
        plain: Some(plain::<T, T>),
        fused: |_, _, _| anyhow::bail!("no fused product takes these"),
    }
}

pub const C64: Types = complex::<Complex<f32>>("Complex<f32>");
pub const C128: Types = complex::<Complex<f64>>("Complex<f64>");
