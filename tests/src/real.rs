//! The element types of a matrix product, as an `f64` reference sees them.

use std::fmt::Debug;

use cuda_copy::{Complex, Element, F8E4M3, F8E5M2, GemmElement, Pod, bf16, f16};

/// An element that converts to and from `f64`.
pub trait Real: Element + PartialEq + Debug {
    /// The distance from 1 to the next number.
    const EPSILON: f64;
    /// The element nearest to `value`.
    fn of(value: f64) -> Self;
    /// The exact value.
    fn wide(self) -> f64;
}

macro_rules! reals {
    ($($real:ty: $of:expr),*) => {$(
        impl Real for $real {
            const EPSILON: f64 = 1.0 / (1_u64 << (<$real>::MANTISSA_DIGITS - 1)) as f64;
            fn of(value: f64) -> Self {
                $of(value)
            }
            fn wide(self) -> f64 {
                self.into()
            }
        }
    )*};
}
reals!(f16: f16::from_f64, bf16: bf16::from_f64, f32: |value| value as f32, f64: std::convert::identity);

/// As [`Real`], with the complex types.
pub trait Value: GemmElement + PartialEq + Debug {
    /// Whether it has an imaginary part.
    const IS_COMPLEX: bool;
    /// The element nearest to `value`.
    fn nearest(value: impl Into<Complex<f64>>) -> Self;
    /// The exact value.
    fn exact(self) -> Complex<f64>;
}

macro_rules! values {
    ($($real:ty),*; $($part:ty),*) => {
        $(impl Value for $real {
            const IS_COMPLEX: bool = false;
            fn nearest(value: impl Into<Complex<f64>>) -> Self {
                Real::of(value.into().re)
            }
            fn exact(self) -> Complex<f64> {
                Real::wide(self).into()
            }
        })*
        $(impl Value for Complex<$part> {
            const IS_COMPLEX: bool = true;
            fn nearest(value: impl Into<Complex<f64>>) -> Self {
                let Complex { re, im } = value.into();
                Self::new(Real::of(re), Real::of(im))
            }
            fn exact(self) -> Complex<f64> {
                Complex::new(Real::wide(self.re), Real::wide(self.im))
            }
        })*
    };
}
values!(f16, bf16, f32, f64; f32, f64);

/// As [`Real`], with the types that only a fused product takes.
pub trait Number: Pod {
    /// The distance from 1 to the next number, for a result.
    const EPSILON: f64;
    /// The number nearest to `value`.
    fn of(value: f64) -> Self;
    /// The exact value.
    fn wide(self) -> f64;
}

macro_rules! numbers {
    ($($number:ty: $epsilon:expr, $of:expr, $wide:expr;)*) => {$(
        impl Number for $number {
            const EPSILON: f64 = $epsilon;
            fn of(value: f64) -> Self {
                $of(value)
            }
            fn wide(self) -> f64 {
                $wide(self)
            }
        }
    )*};
}
numbers! {
    f16: 1.0 / 1024.0, f16::from_f64, f64::from;
    bf16: 1.0 / 128.0, bf16::from_f64, f64::from;
    f32: f32::EPSILON as f64, |it| it as f32, f64::from;
    f64: f64::EPSILON, f64::from, f64::from;
    F8E4M3: 0.125, F8E4M3::from_f64, |it: Self| it.to_f64();
    F8E5M2: 0.25, F8E5M2::from_f64, |it: Self| it.to_f64();
    i8: 0.0, |it| it as i8, f64::from;
    i32: 0.0, |it| it as i32, f64::from;
}
