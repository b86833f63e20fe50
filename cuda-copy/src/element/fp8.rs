//! The two 8-bit floats of the Open Compute Project (OCP), which cuBLAS multiplies.

use std::cmp::Ordering;
use std::fmt;
use std::num::FpCategory;
use std::ops::Neg;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

const SIGN: u8 = 0x80;
/// A NaN in both formats.
const NAN: u8 = 0x7f;

/// What sets the two formats apart.
#[derive(Clone, Copy)]
struct Format {
    fraction_bits: u32,
    /// The power of two of the smallest normal number. The subnormal ones have the same spacing.
    least_exponent: i32,
    /// The bits of the largest finite number. The magnitudes above it are infinity, if there is one, and NaN.
    max: u8,
    infinity: Option<u8>,
}

impl Format {
    #[inline]
    const fn classify(self, bits: u8) -> FpCategory {
        match (bits & !SIGN, self.infinity) {
            (0, _) => FpCategory::Zero,
            (magnitude, Some(infinity)) if magnitude == infinity => FpCategory::Infinite,
            (magnitude, _) if magnitude > self.max => FpCategory::Nan,
            (magnitude, _) if magnitude >> self.fraction_bits == 0 => FpCategory::Subnormal,
            _ => FpCategory::Normal,
        }
    }

    #[inline]
    const fn decode(self, bits: u8) -> f64 {
        let magnitude = match self.classify(bits) {
            FpCategory::Nan => f64::NAN,
            FpCategory::Infinite => f64::INFINITY,
            _ => {
                let doublings = ((bits & !SIGN) >> self.fraction_bits).saturating_sub(1);
                let steps = (bits & !SIGN) - (doublings << self.fraction_bits);
                steps as f64 * power_of_two(self.step_at(self.least_exponent + doublings as i32))
            }
        };
        magnitude.copysign(if bits & SIGN == 0 { 1.0 } else { -1.0 })
    }

    #[inline]
    const fn encode(self, value: f64) -> u8 {
        let sign = if value.is_sign_negative() { SIGN } else { 0 };
        if value.is_nan() {
            return sign | NAN;
        }
        let magnitude = value.abs().min(self.decode(self.max));
        let normal = magnitude.max(power_of_two(self.least_exponent));
        let exponent = (normal.to_bits() >> F64_FRACTION_BITS) as i32 - F64_BIAS;
        // The last bit of this sum is worth one step, so the addition is the only rounding.
        let steps =
            (magnitude + power_of_two(self.step_at(exponent) + F64_FRACTION_BITS)).to_bits();
        let doublings = (exponent - self.least_exponent) as u8;
        sign | ((doublings << self.fraction_bits) + steps as u8)
    }

    /// The power of two that separates neighbouring numbers with that `exponent`.
    const fn step_at(self, exponent: i32) -> i32 {
        exponent - self.fraction_bits as i32
    }
}

const F64_FRACTION_BITS: i32 = 52;
const F64_BIAS: i32 = 1023;

#[inline]
const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + F64_BIAS) as u64) << F64_FRACTION_BITS)
}

macro_rules! float {
    ($(#[$docs:meta])* $name:ident = $format:expr) => {
        $(#[$docs])*
        ///
        /// It is for storage: compute in `f32`. It compares and prints as its `f32` value does. Another
        /// crate's type for this format has the same bits, so [`cast`](crate::Buffer::cast) converts a
        /// buffer or a slice of those. No method blocks or fails.
        #[derive(Clone, Copy, Default)]
        #[repr(transparent)]
        pub struct $name(u8);

        // SAFETY: it is a transparent `u8`, and all 256 bytes are values.
        unsafe impl Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl Pod for $name {}

        impl $name {
            const FORMAT: Format = $format;

            /// The largest finite value.
            pub const MAX: Self = Self(Self::FORMAT.max);
            /// The lowest finite value, which is `-MAX`.
            pub const MIN: Self = Self(SIGN | Self::FORMAT.max);
            /// The smallest positive normal value.
            pub const MIN_POSITIVE: Self = Self(1 << Self::FORMAT.fraction_bits);
            /// The smallest positive value.
            pub const MIN_POSITIVE_SUBNORMAL: Self = Self(1);
            /// The distance from 1 to the next larger value.
            pub const EPSILON: Self = Self::from_f64(power_of_two(Self::FORMAT.step_at(0)));
            /// Not a number.
            pub const NAN: Self = Self(NAN);
            /// 0.
            pub const ZERO: Self = Self(0);
            /// 1.
            pub const ONE: Self = Self::from_f64(1.0);


            /// The value that has these bits.
            #[inline]
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The value's bits.
            #[inline]
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest value, and of two the one whose last bit is 0. Anything beyond
            /// [`MAX`](Self::MAX) or [`MIN`](Self::MIN), even an infinity, becomes that limit, as with CUDA's
            /// `__NV_SATFINITE`. NaN stays NaN.
            #[inline]
            pub const fn from_f32(value: f32) -> Self {
                Self::from_f64(value as f64)
            }

            /// As [`from_f32`](Self::from_f32). It rounds only once.
            #[inline]
            pub const fn from_f64(value: f64) -> Self {
                Self(Self::FORMAT.encode(value))
            }

            /// The same value, exactly.
            #[inline]
            pub const fn to_f32(self) -> f32 {
                self.to_f64() as f32
            }

            /// The same value, exactly.
            #[inline]
            pub const fn to_f64(self) -> f64 {
                Self::FORMAT.decode(self.0)
            }

            /// Whether it is not a number.
            #[inline]
            pub const fn is_nan(self) -> bool {
                matches!(Self::FORMAT.classify(self.0), FpCategory::Nan)
            }

            /// Whether it is an infinity, which only [`F8E5M2`] has.
            #[inline]
            pub const fn is_infinite(self) -> bool {
                matches!(Self::FORMAT.classify(self.0), FpCategory::Infinite)
            }

            /// Whether it is neither an infinity nor NaN.
            #[inline]
            pub const fn is_finite(self) -> bool {
                !self.is_nan() && !self.is_infinite()
            }

        }

        impl Neg for $name {
            type Output = Self;

            #[inline]
            fn neg(self) -> Self {
                Self(self.0 ^ SIGN)
            }
        }

        impl PartialEq for $name {
            #[inline]
            fn eq(&self, other: &Self) -> bool {
                self.to_f64() == other.to_f64()
            }
        }

        impl PartialOrd for $name {
            #[inline]
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f64().partial_cmp(&other.to_f64())
            }
        }

        float!(@widen $name: f16 = f16::from_f32, bf16 = bf16::from_f32, f32 = f32::from, f64 = f64::from);
        float!(@print $name: Debug, Display, LowerExp, UpperExp);
    };
    (@widen $name:ident: $($wider:ty = $from_f32:path),*) => {$(
        /// The same value, exactly.
        impl From<$name> for $wider {
            #[inline]
            fn from(value: $name) -> Self {
                $from_f32(value.to_f32())
            }
        }
    )*};
    (@print $name:ident: $($style:ident),*) => {$(
        impl fmt::$style for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::$style::fmt(&self.to_f32(), f)
            }
        }
    )*};
}

float! {
    /// An 8-bit float with 4 bits of exponent and 3 of fraction. It reaches ±448, and has no infinity.
    ///
    /// ```
    /// # use cuda_copy::F8E4M3;
    /// let scale = 896.0 / F8E4M3::MAX.to_f32();
    /// let stored = [-896.0, 2.1].map(|weight| F8E4M3::from_f32(weight / scale));
    /// assert_eq!(stored.map(|it| it.to_f32() * scale), [-896.0, 2.0]);
    /// ```
    #[doc(alias = "__nv_fp8_e4m3", alias = "float8_e4m3fn")]
    F8E4M3 = Format { fraction_bits: 3, least_exponent: -6, max: 0x7e, infinity: None }
}

float! {
    /// An 8-bit float with 5 bits of exponent and 2 of fraction. It reaches ±57,344, and has infinities.
    ///
    /// Both types have these constants and methods, apart from the infinities:
    ///
    /// ```
    /// # use cuda_copy::F8E5M2;
    /// let limits = [F8E5M2::MIN, F8E5M2::MIN_POSITIVE, F8E5M2::MIN_POSITIVE_SUBNORMAL, F8E5M2::EPSILON];
    /// assert_eq!(limits.map(|it| it.to_f64()), [-57_344.0, 1.0 / 16_384.0, 1.0 / 65_536.0, 0.25]);
    /// assert_eq!([F8E5M2::ZERO, F8E5M2::ONE].map(|it| it.to_bits()), [0, 0x3c]);
    /// assert_eq!([F8E5M2::INFINITY, F8E5M2::NEG_INFINITY], [0x7c, 0xfc].map(F8E5M2::from_bits));
    /// assert!(F8E5M2::from_f64(1e9).is_finite() && F8E5M2::INFINITY.is_infinite() && F8E5M2::NAN.is_nan());
    /// ```
    #[doc(alias = "__nv_fp8_e5m2", alias = "float8_e5m2")]
    F8E5M2 = Format { fraction_bits: 2, least_exponent: -14, max: 0x7b, infinity: Some(Self::INFINITY.0) }
}

impl F8E5M2 {
    /// Infinity. No conversion gives it, since they saturate.
    pub const INFINITY: Self = Self(0x7c);
    /// Minus infinity.
    pub const NEG_INFINITY: Self = Self(SIGN | Self::INFINITY.0);
}
