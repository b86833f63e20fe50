//! The 8-bit floats, against the definitions in OCP's specification and the saturation of `cuda_fp8.h`.

use std::num::FpCategory;

use anyhow::Result;
use cuda_copy::{Error, F8E4M3, F8E5M2, Fusion, Queue, bf16, f16};
use cuda_copy_tests::{Env, register, skip};

/// The value and the class of a byte, in the format with so many bits of mantissa.
fn defined(mantissa_bits: i32, byte: u8) -> (f64, FpCategory) {
    let bias = if mantissa_bits == 3 { 7 } else { 15 };
    let (magnitude, unit) = (i32::from(byte % 128), 1 << mantissa_bits);
    let (exponent, mantissa) = (magnitude / unit, magnitude % unit);
    let fraction = f64::from(mantissa) / f64::from(unit);
    let power = |exponent: i32| f64::from(1_u32 << exponent) / f64::from(1 << bias);
    let (value, class) = match (mantissa_bits, exponent, mantissa) {
        (3, 15, 7) | (2, 31, 1..) => (f64::NAN, FpCategory::Nan),
        (2, 31, 0) => (f64::INFINITY, FpCategory::Infinite),
        (_, 0, 0) => (0.0, FpCategory::Zero),
        (_, 0, _) => (power(1) * fraction, FpCategory::Subnormal),
        _ => (power(exponent) * (1.0 + fraction), FpCategory::Normal),
    };
    (if byte < 128 { value } else { -value }, class)
}

/// Tells the zeros apart, and no NaNs.
fn is_same(found: impl Into<f64>, expected: f64) -> bool {
    let found = found.into();
    found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan()
}

/// Runs `$body` with `$float` as each type, and `$defined` as its definition.
macro_rules! for_both {
    (|$float:ident, $defined:ident| $body:block) => {
        for_both!(F8E4M3, 3, $float, $defined, $body);
        for_both!(F8E5M2, 2, $float, $defined, $body);
    };
    ($type:ty, $mantissa_bits:literal, $float:ident, $defined:ident, $body:block) => {{
        type $float = $type;
        let $defined = |byte| defined($mantissa_bits, byte);
        $body
    }};
}

fn the_constants_are_those_of_the_specification(_: &Env) -> Result<()> {
    macro_rules! check {
        ($($name:ident: $e4m3:expr, $e5m2:expr;)*) => {$(
            assert!(is_same(F8E4M3::$name, $e4m3.into()), stringify!($name));
            assert!(is_same(F8E5M2::$name, $e5m2.into()), stringify!($name));
        )*};
    }
    check! {
        MAX: 448, 57_344;
        MIN: -448, -57_344;
        MIN_POSITIVE: 1.0 / 64.0, 1.0 / 16_384.0;
        MIN_POSITIVE_SUBNORMAL: 1.0 / 512.0, 1.0 / 65_536.0;
        EPSILON: 0.125, 0.25;
        NAN: f64::NAN, f64::NAN;
        ZERO: 0, 0;
        ONE: 1, 1;
    }
    assert!(is_same(F8E5M2::INFINITY, f64::INFINITY));
    assert!(is_same(F8E5M2::NEG_INFINITY, f64::NEG_INFINITY));
    assert!(is_same(F8E4M3::default(), 0.0) && is_same(F8E5M2::default(), 0.0));
    Ok(())
}

fn every_byte_has_its_value_class_sign_and_text(_: &Env) -> Result<()> {
    for_both!(|Float, defined| {
        for byte in 0..=u8::MAX {
            let (it, (value, _)) = (Float::from_bits(byte), defined(byte));
            let widened = [
                it.to_f64(),
                it.to_f32().into(),
                f64::from(it),
                f32::from(it).into(),
                f16::from(it).into(),
                bf16::from(it).into(),
            ];
            assert!(widened.iter().all(|&it| is_same(it, value)), "{byte:#x}");
            assert_eq!([it, -it].map(Float::to_bits), [byte, byte ^ 128]);
            assert_eq!(
                [it.is_nan(), it.is_infinite(), it.is_finite()],
                [value.is_nan(), value.is_infinite(), value.is_finite()]
            );
            let single = value as f32;
            assert_eq!(
                format!("{it} {it:?} {it:+9.2} {it:.1e} {it:E}"),
                format!("{single} {single:?} {single:+9.2} {single:.1e} {single:E}")
            );
        }
    });
    Ok(())
}

fn every_pair_compares_as_its_values_do(_: &Env) -> Result<()> {
    for_both!(|Float, defined| {
        for bytes in (0..=u16::MAX).map(u16::to_le_bytes) {
            let ([a, b], [x, y]) = (bytes.map(Float::from_bits), bytes.map(|it| defined(it).0));
            assert_eq!((a == b, a.partial_cmp(&b)), (x == y, x.partial_cmp(&y)));
        }
    });
    Ok(())
}

fn conversions_round_once_to_the_nearest_even_and_saturate(_: &Env) -> Result<()> {
    for_both!(|Float, defined| {
        let check = |double: f64, single: f32, byte: u8| {
            let doubles = [double, -double].map(Float::from_f64);
            for found in [doubles, [single, -single].map(Float::from_f32)] {
                assert_eq!(found.map(Float::to_bits), [byte, byte + 128], "{double:e}");
            }
        };
        let max = (0..128).rfind(|&it| defined(it).0.is_finite()).unwrap();
        for byte in 0..max {
            let (low, high) = (defined(byte).0, defined(byte + 1).0);
            let tie = (low + high) / 2.0;
            check(low, low as f32, byte);
            check(low.next_up(), (low as f32).next_up(), byte);
            // These two doubles would become the tie on a way through `f32`.
            check(tie.next_down(), (tie as f32).next_down(), byte);
            check(tie.next_up(), (tie as f32).next_up(), byte + 1);
            check(tie, tie as f32, byte.next_multiple_of(2));
            check(high.next_down(), (high as f32).next_down(), byte + 1);
        }
        for beyond in (64..256).map(|times| defined(max).0 * f64::from(times) / 64.0) {
            check(beyond, beyond as f32, max);
        }
        check(f64::MAX, f32::MAX, max);
        check(f64::INFINITY, f32::INFINITY, max);
        for nan in [f64::NAN, -f64::NAN, f64::from_bits(0x7ff0_0000_0000_0001)] {
            for found in [Float::from_f64(nan), Float::from_f32(nan as f32)] {
                assert_eq!(defined(found.to_bits()).1, FpCategory::Nan);
            }
        }
    });
    Ok(())
}

fn products_of_the_float8_crates_buffers_have_the_value_of_every_byte(env: &Env) -> Result<()> {
    if env.device().abilities().compute_capability < (8, 9) {
        return skip("needs compute capability 8.9");
    }
    let queue = Queue::new(&env.device())?;
    let ones = queue.upload(&[float8::F8E4M3::ONE; 16 * 16])?;
    let ones = ones.cast::<F8E4M3>().map_err(Error::from)?;
    let (b, mut c) = (
        ones.matrix(16, 16)?.transpose(),
        queue.alloc::<f32>(256 * 16)?,
    );
    // Each row of A has one of the bytes, and then zeros.
    let rows = (0..=u8::MAX).flat_map(|byte| u128::from(byte).to_le_bytes());
    macro_rules! check {
        ($float:ident, $mantissa_bits:literal) => {
            let theirs = Vec::from_iter(rows.clone().map(float8::$float::from_bits));
            let theirs = queue.upload(&theirs)?;
            let a = theirs.as_slice().cast::<$float>()?.matrix(256, 16)?;
            queue.gemm_fused(1.0, a, b, 0.0, c.matrix_mut(256, 16)?, Fusion::new())?;
            for (byte, row) in (0..=u8::MAX).zip(queue.to_vec(&c)?.chunks(16)) {
                // The sum loses the sign of a zero.
                let (found, expected) = (row[0] + 0.0, defined($mantissa_bits, byte).0 + 0.0);
                assert!(is_same(found, expected), "{byte:#x} gave {found}");
            }
        };
    }
    check!(F8E4M3, 3);
    check!(F8E5M2, 2);
    Ok(())
}

register! {
    both: [products_of_the_float8_crates_buffers_have_the_value_of_every_byte],
    sim: [
        the_constants_are_those_of_the_specification,
        every_byte_has_its_value_class_sign_and_text,
        every_pair_compares_as_its_values_do,
        conversions_round_once_to_the_nearest_even_and_saturate,
    ],
}
