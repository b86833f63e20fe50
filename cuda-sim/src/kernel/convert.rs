//! The twin of the conversion kernel. It rounds by integer arithmetic, straight from one format to the
//! other.

use cuda_copy::{F8E4M3, F8E5M2};

use super::Launch;
use crate::machine::Access;

/// The bits of a format's exponent and of its fraction, in the kernel's numbering.
const FORMATS: [[u32; 2]; 4] = [[5, 10], [8, 7], [8, 23], [11, 52]];
const F32: [u32; 2] = FORMATS[2];
const F64: [u32; 2] = FORMATS[3];
/// The bytes in those, and in the sources that follow them.
const SIZES: [usize; 10] = [2, 2, 4, 8, 1, 1, 1, 1, 2, 2];

fn converted(bits: u64, [exponent_bits, fraction_bits]: [u32; 2], to: [u32; 2]) -> u64 {
    let [to_exponent_bits, to_fraction_bits] = to;
    let sign = bits >> (exponent_bits + fraction_bits) << (to_exponent_bits + to_fraction_bits);
    let (top, fraction) = ((1 << exponent_bits) - 1, bits & ((1 << fraction_bits) - 1));
    let (exponent, infinity) = (
        bits >> fraction_bits & top,
        ((1 << to_exponent_bits) - 1) << to_fraction_bits,
    );
    if exponent == top {
        let payload = fraction << (52 - fraction_bits) >> (52 - to_fraction_bits);
        return sign | infinity | payload | u64::from(fraction != 0) << (to_fraction_bits - 1);
    }
    let digits = u128::from(fraction | u64::from(exponent > 0) << fraction_bits);
    if digits == 0 {
        return sign;
    }
    // The value is `digits` times two to the power of `unit`, and the result's last place is `place`.
    let bias = |bits: u32| (1_i32 << (bits - 1)) - 1;
    let unit = exponent.max(1) as i32 - bias(exponent_bits) - fraction_bits as i32;
    let least = 1 - bias(to_exponent_bits) - to_fraction_bits as i32;
    let place = (unit + digits.ilog2() as i32 - to_fraction_bits as i32).max(least);
    let rounded = match place - unit {
        shift @ ..=0 => digits << -shift,
        shift @ 1..=64 => (digits + (1 << (shift - 1)) - 1 + (digits >> shift & 1)) >> shift,
        _ => 0,
    };
    // The leading digit adds one to the exponent, and so does a carry out of the fraction.
    let magnitude = (((place - least) as u128) << to_fraction_bits) + rounded;
    sign | magnitude.min(infinity.into()) as u64
}

/// The bits of a source, and their format. One that is no destination becomes an `f64`, exactly.
fn as_float(bits: u64, from: usize) -> (u64, [u32; 2]) {
    let value: f64 = match from {
        ..4 => return (bits, FORMATS[from]),
        4 => F8E4M3::from_bits(bits as u8).into(),
        5 => F8E5M2::from_bits(bits as u8).into(),
        7 => (bits as i8).into(),
        9 => (bits as i16).into(),
        _ => bits as f64,
    };
    (value.to_bits(), F64)
}

fn scaled(bits: u64, from: [u32; 2], to: [u32; 2], [scale, offset]: [f64; 2]) -> u64 {
    if to == F64 {
        return (f64::from_bits(converted(bits, from, F64)).mul_add(scale, offset)).to_bits();
    }
    let value = f32::from_bits(converted(bits, from, F32) as u32);
    converted(
        value.mul_add(scale as f32, offset as f32).to_bits().into(),
        F32,
        to,
    )
}

pub fn convert(launch: &mut Launch<'_, '_>) {
    let [to, from] = [3, 4].map(|index| launch.arg::<u32>(index) as usize);
    let (to_size, from_size, to) = (SIZES[to], SIZES[from], FORMATS[to]);
    let scaling = (launch.arg::<u32>(5) != 0).then(|| [6, 7].map(|index| launch.arg(index)));
    let count: u64 = launch.arg(2);
    launch.run.parts_are_unordered();
    let (unit, address) = (from_size as u64, launch.arg(1));
    let src = launch.touch(address, count * unit, unit, Access::Read);
    // SAFETY: `touch` vouches for the bytes.
    let src = unsafe { &*src }.to_vec();
    let (unit, address) = (to_size as u64, launch.arg(0));
    let dst = launch.touch(address, count * unit, unit, Access::Write);
    // SAFETY: as above.
    for (dst, src) in unsafe { &mut *dst }
        .chunks_mut(to_size)
        .zip(src.chunks(from_size))
    {
        let mut bits = [0; 8];
        bits[..from_size].copy_from_slice(src);
        let (bits, from) = as_float(u64::from_le_bytes(bits), from);
        let bits = scaling.map_or_else(
            || converted(bits, from, to),
            |by| scaled(bits, from, to, by),
        );
        dst.copy_from_slice(&bits.to_le_bytes()[..to_size]);
    }
}
