//! The element types that a GEMM takes.

use bytemuck::Pod;
use cuda_sys::cublas::cudaDataType;
use half::{bf16, f16};

mod sealed {
    pub trait Sealed {
        const TYPE: super::cudaDataType;
    }
}
pub(super) use sealed::Sealed;

/// An element of A and B in a GEMM: `f16`, `bf16`, `f32` or `f64`.
pub trait Element: Sealed + Pod + Send + Sync {
    /// The type of alpha and beta, and of the sums: `f64` for `f64`, and `f32` for the others.
    type Scalar: Element;
}

/// An element of C in a GEMM whose inputs are `I`: the same type, or `f32` for halves.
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
