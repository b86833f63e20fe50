//! The element types of a matrix product, as an `f64` reference sees them.

use std::fmt::Debug;

use cuda_rt::{Element, bf16, f16};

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
