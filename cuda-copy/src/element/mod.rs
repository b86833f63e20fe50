//! Element types: those that a GEMM or a conversion takes, and their names in files and tensors.

mod dtype;
mod fp8;

use bytemuck::Pod;
use cuda_copy_kernels::convert::Format;
use cuda_copy_kernels::gemm::Input;
use half::{bf16, f16};

pub use self::dtype::Dtype;
pub use self::fp8::{F8E4M3, F8E5M2};
use crate::sys::cublas::cudaDataType;

mod sealed {
    pub trait Sealed {
        const TYPE: super::cudaDataType;
    }

    pub trait Multiplied: Sealed {
        const INPUT: super::Input;
        fn parts(self) -> [f64; 2];
    }

    pub trait Source {
        const FORMAT: super::Format;
    }

    pub trait Fused<A, B> {
        /// Those of A, B and C, the scalars and the bias.
        const TYPES: [super::cudaDataType; 5];
    }
}
pub(crate) use sealed::Sealed;

/// What converts to an [`Element`]: one of those, [`F8E4M3`], [`F8E5M2`], `u8`, `i8`, `u16` or `i16`.
pub trait Convertible: sealed::Source + Pod + Send + Sync {}

/// An element of A and B in a GEMM: an [`Element`] or, with the feature `num-complex`, `Complex<f32>` or `Complex<f64>`.
pub trait GemmElement: sealed::Multiplied + Pod + Send + Sync {
    /// The type of alpha and beta, and of the sums: `f32` for `f16` and `bf16`, and otherwise the type itself.
    type Scalar: GemmElement;
}

/// A real element of a GEMM, and the result of a conversion: `f16`, `bf16`, `f32` or `f64`.
pub trait Element: GemmElement<Scalar: Convertible> + Convertible {}

/// An element of C in a GEMM whose inputs are `I`: the same type, or `f32` for `f16` and `bf16`.
pub trait Output<I: GemmElement>: GemmElement {}

macro_rules! elements {
    ($($element:ty: $kind:ident, $input:ident, $scalar:ty, $parts:expr;)*) => {$(
        impl Sealed for $element {
            const TYPE: cudaDataType = cudaDataType::$kind;
        }

        impl sealed::Multiplied for $element {
            const INPUT: Input = Input::$input;

            #[inline]
            fn parts(self) -> [f64; 2] {
                $parts(self)
            }
        }

        impl GemmElement for $element {
            type Scalar = $scalar;
        }

        impl Output<$element> for $element {}
    )*};
}
elements! {
    f16: CUDA_R_16F, F16, f32, real;
    bf16: CUDA_R_16BF, Bf16, f32, real;
    f32: CUDA_R_32F, F32, f32, real;
    f64: CUDA_R_64F, F64, f64, real;
}
#[cfg(feature = "num-complex")]
elements! {
    crate::Complex<f32>: CUDA_C_32F, C64, Self, |it: Self| [it.re.into(), it.im.into()];
    crate::Complex<f64>: CUDA_C_64F, C128, Self, |it: Self| [it.re, it.im];
}

fn real(number: impl Into<f64>) -> [f64; 2] {
    [number.into(), 0.0]
}

/// The real and the imaginary part.
#[inline]
pub(crate) fn parts_of<T: GemmElement>(number: T) -> [f64; 2] {
    number.parts()
}

pub(crate) const fn input_of<T: GemmElement>() -> Input {
    T::INPUT
}

impl Element for f16 {}
impl Element for bf16 {}
impl Element for f32 {}
impl Element for f64 {}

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

macro_rules! convertible {
    ($($element:ty: $name:ident),*) => {
        $(impl sealed::Source for $element {
            const FORMAT: Format = Format::$name;
        }

        impl Convertible for $element {})*

        /// `None` for a type that is not [`Convertible`].
        #[cfg(feature = "safetensors")]
        pub(crate) fn format_named(dtype: Dtype) -> Option<Format> {
            match dtype {
                $(Dtype::$name => Some(Format::$name),)*
                _ => None,
            }
        }
    };
}
convertible!(f16: F16, bf16: Bf16, f32: F32, f64: F64, F8E4M3: F8E4M3, F8E5M2: F8E5M2, u8: U8, i8: I8, u16: U16, i16: I16);

pub(crate) fn format_of<T: Convertible>() -> Format {
    T::FORMAT
}
