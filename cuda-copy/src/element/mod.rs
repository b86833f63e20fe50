//! Element types: those that a GEMM or a conversion takes, and their names in files and tensors.

mod dtype;
mod fp8;

use std::any::TypeId;

use bytemuck::Pod;
use cuda_copy_kernels::convert::Format;
use half::{bf16, f16};

pub use self::dtype::Dtype;
pub use self::fp8::{F8E4M3, F8E5M2};
use crate::sys::cublas::cudaDataType;

mod sealed {
    pub trait Sealed {
        const TYPE: super::cudaDataType;
    }

    pub trait Fused<A, B> {
        /// Those of A, B and C, the scalars and the bias.
        const TYPES: [super::cudaDataType; 5];
    }
}
pub(crate) use sealed::Sealed;

/// An element of A and B in a GEMM: `f16`, `bf16`, `f32` or `f64`.
pub trait Element: Sealed + Pod + Send + Sync {
    /// The type of alpha and beta, and of the sums: `f64` for `f64`, and `f32` for the others.
    type Scalar: Element;
}

/// An element of C in a GEMM whose inputs are `I`: the same type, or `f32` for `f16` and `bf16`.
pub trait Output<I: Element>: Element {}

macro_rules! elements {
    ($($element:ty: $kind:ident, $scalar:ty;)*) => {$(
        impl Sealed for $element {
            const TYPE: cudaDataType = cudaDataType::$kind;
        }

        impl Element for $element {
            type Scalar = $scalar;
        }

        impl Output<$element> for $element {}
    )*};
}
elements! {
    f16: CUDA_R_16F, f32;
    bf16: CUDA_R_16BF, f32;
    f32: CUDA_R_32F, f32;
    f64: CUDA_R_64F, f64;
}

impl Output<f16> for f32 {}
impl Output<bf16> for f32 {}

/// An element of C in a [fused product](crate::Queue::gemm_fused) of `A` and `B`.
///
/// | A and B | C | Scalars | Bias |
/// |---|---|---|---|
/// | one [`Element`] | its [`Output`] | `f32`, or `f64` for `f64` | as C |
/// | both [`F8E4M3`], or one that and one [`F8E5M2`] | `f16` or `bf16` | `f32` | as C |
/// | the same | `f32` | `f32` | `bf16` |
/// | `i8` | `i32` | `i32`, and only 0 or 1 | none |
#[diagnostic::on_unimplemented(
    message = "there is no fused product of `{A}` and `{B}` into `{Self}`"
)]
pub trait FusedOutput<A, B>: sealed::Fused<A, B> + Pod {
    /// The type of alpha and beta.
    type Scalar: Pod;
    /// An element of the bias.
    type Bias: Pod;
}

macro_rules! fused {
    ($($a:ty, $b:ty => $($c:ty: $scalar:ty, $bias:ty)|+;)*) => {$($(
        impl sealed::Fused<$a, $b> for $c {
            const TYPES: [cudaDataType; 5] = [<$a>::TYPE, <$b>::TYPE, <$c>::TYPE, <$scalar>::TYPE, <$bias>::TYPE];
        }

        impl FusedOutput<$a, $b> for $c {
            type Scalar = $scalar;
            type Bias = $bias;
        }
    )+)*};
}
fused! {
    f16, f16 => f16: f32, f16 | f32: f32, f32;
    bf16, bf16 => bf16: f32, bf16 | f32: f32, f32;
    f32, f32 => f32: f32, f32;
    f64, f64 => f64: f64, f64;
    F8E4M3, F8E4M3 => f16: f32, f16 | bf16: f32, bf16 | f32: f32, bf16;
    F8E4M3, F8E5M2 => f16: f32, f16 | bf16: f32, bf16 | f32: f32, bf16;
    F8E5M2, F8E4M3 => f16: f32, f16 | bf16: f32, bf16 | f32: f32, bf16;
    i8, i8 => i32: i32, i32;
}

macro_rules! only_fused {
    ($($element:ty: $kind:ident),*) => {$(
        impl Sealed for $element {
            const TYPE: cudaDataType = cudaDataType::$kind;
        }
    )*};
}
only_fused!(F8E4M3: CUDA_R_8F_E4M3, F8E5M2: CUDA_R_8F_E5M2, i8: CUDA_R_8I, i32: CUDA_R_32I);

pub(crate) fn format_of<T: Element>() -> Format {
    match size_of::<T>() {
        2 if TypeId::of::<T>() == TypeId::of::<bf16>() => Format::Bf16,
        2 => Format::F16,
        4 => Format::F32,
        _ => Format::F64,
    }
}
