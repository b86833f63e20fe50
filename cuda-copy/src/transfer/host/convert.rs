//! Converting numbers to a floating-point format on the CPU.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use cuda_copy_kernels::convert::Format;
use half::slice::HalfFloatSliceExt;

use super::{HostPlan, Method, wide};
use crate::element::{format_of, parts_of};
use crate::support::{bytes_of, check_lengths};
use crate::{Convertible, Element, Result, f16};

/// Elements are converted this many at a time, while later ones are being fetched.
const STEP: usize = 256;
/// A transfer stores this many bytes at a time, which until then stay in the first cache.
const BLOCK: usize = 16 << 10;

/// Converts ordinary memory to `f64`, `f32`, `f16` or `bf16`, on this thread, as the queue's
/// conversions do: for the closure of a [`write_with`](crate::Queue::write_with), say.
///
/// Each element is rounded once, to the nearest, and in a tie to the even. A NaN stays one. It does not
/// wait for the GPU, and fails if the lengths differ.
///
/// ```
/// use cuda_copy::bf16;
///
/// let mut narrow = [bf16::ZERO; 2];
/// cuda_copy::convert(&mut narrow, &[1.0_f64, 1.004])?;
/// assert_eq!(narrow.map(f64::from), [1.0, 1.0078125]);
/// # Ok::<(), cuda_copy::Error>(())
/// ```
pub fn convert<D: Element, S: Convertible>(dst: &mut [D], src: &[S]) -> Result<()> {
    check_lengths(dst.len(), src.len())?;
    Conversion::of::<D, S>().apply(cast_slice_mut(dst), bytes_of(src));
    Ok(())
}

/// What becomes of each element.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Conversion {
    /// That of an [`Element`].
    pub(crate) to: Format,
    pub(crate) from: Format,
    /// The scale and the offset, which are `f32` values unless the result is `f64`.
    pub(crate) scaling: Option<[f64; 2]>,
}

impl Conversion {
    pub(crate) fn of<D: Element, S: Convertible>() -> Self {
        Self {
            to: format_of::<D>(),
            from: format_of::<S>(),
            scaling: None,
        }
    }

    pub(crate) fn scaled<D: Element, S: Convertible>(by: [D::Scalar; 2]) -> Self {
        Self {
            scaling: Some(by.map(|it| parts_of(it)[0])),
            ..Self::of::<D, S>()
        }
    }

    pub(crate) fn is_a_copy(self) -> bool {
        self.to == self.from && self.scaling.is_none()
    }

    /// The bytes of the result that come from these bytes of the source.
    pub(crate) fn results(self, bytes: Range<usize>) -> Range<usize> {
        let (to, from) = (self.to.size(), self.from.size());
        bytes.start / from * to..bytes.end / from * to
    }

    /// The reverse.
    pub(crate) fn sources(self, bytes: Range<usize>) -> Range<usize> {
        let (to, from) = (self.to.size(), self.from.size());
        bytes.start / to * from..bytes.end / to * from
    }

    /// The two have as many elements. `dst` is aligned for its own, and `src` need not be.
    pub(crate) fn apply(self, dst: &mut [u8], src: &[u8]) {
        let (to, from) = (self.to.size(), self.from.size());
        for (dst, src) in dst.chunks_mut(STEP * to).zip(src.chunks(STEP * from)) {
            wide::fetch_ahead(src);
            if src.as_ptr().addr().is_multiple_of(from) {
                self.step(dst, src);
            } else {
                let mut aligned = [0_u64; STEP];
                let aligned = &mut cast_slice_mut(&mut aligned)[..src.len()];
                aligned.copy_from_slice(src);
                self.step(dst, aligned);
            }
        }
    }

    /// For at most [`STEP`] elements, which are aligned at both ends.
    fn step(self, dst: &mut [u8], src: &[u8]) {
        let Self { to, from, scaling } = self;
        match (to, from, scaling) {
            _ if self.is_a_copy() => dst.copy_from_slice(src),
            (Format::F32, _, None) => to_f32(cast_slice_mut(dst), from, src, false),
            (_, Format::F32, None) => from_f32(to, dst, cast_slice(src)),
            (Format::F64, Format::F64, Some([scale, offset])) => {
                let scaled = |value: f64| value.mul_add(scale, offset);
                each(cast_slice_mut(dst), cast_slice(src), scaled);
            }
            _ => self.step_through_f32(dst, src),
        }
    }

    fn step_through_f32(self, dst: &mut [u8], src: &[u8]) {
        let (Self { to, from, scaling }, mut between) = (self, [0.0; STEP]);
        let between = &mut between[..src.len() / from.size()];
        to_f32(between, from, src, scaling.is_none());
        match scaling {
            None => from_f32(to, dst, between),
            Some([scale, offset]) if to == Format::F64 => {
                let scaled = |value| f64::from(value).mul_add(scale, offset);
                each(cast_slice_mut(dst), between, scaled);
            }
            Some(scaling) => {
                let ([scale, offset], mut scaled) = (scaling.map(|it| it as f32), [0.0; STEP]);
                each(&mut scaled, between, |value| value.mul_add(scale, offset));
                from_f32(to, dst, &scaled[..between.len()]);
            }
        }
    }
}

impl HostPlan {
    /// Converts `src` into `dst`, which has as many elements, and stores as a copy of this transfer would.
    pub(crate) fn convert(self, conversion: Conversion, dst: &mut [u8], src: &[u8]) {
        // The block is not worth evicting.
        let plan = Self {
            method: self.method.min(Method::Wide),
            ..self
        };
        self.share_out_rows(dst, conversion.to.size(), |offset, share| {
            let mut block = [0_u64; BLOCK / 8];
            for (dst, start) in share.chunks_mut(BLOCK).zip((offset..).step_by(BLOCK)) {
                let block = &mut cast_slice_mut(&mut block)[..dst.len()];
                conversion.apply(block, &src[conversion.sources(start..start + dst.len())]);
                plan.copy_here(dst, block);
            }
        });
    }
}

/// Runs a plain loop, which the compiler turns into the widest vector instructions that the CPU has.
#[inline(always)]
fn each<D, S: Copy>(dst: &mut [D], src: &[S], convert: impl Fn(S) -> D) {
    #[inline(always)]
    fn plain<D, S: Copy>(dst: &mut [D], src: &[S], convert: impl Fn(S) -> D) {
        (dst.iter_mut().zip(src)).for_each(|(dst, &src)| *dst = convert(src));
    }

    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<D, S: Copy>(dst: &mut [D], src: &[S], convert: impl Fn(S) -> D) {
            plain(dst, src, convert);
        }

        if std::is_x86_feature_detected!("avx2") && std::is_x86_feature_detected!("fma") {
            // SAFETY: the CPU has both.
            return unsafe { with_avx2(dst, src, convert) };
        }
    }
    plain(dst, src, convert);
}

fn is_nan(bits: u32) -> bool {
    bits & 0x7fff_ffff > 0x7f80_0000
}

/// Rounds towards zero, and sets the last bit if that lost anything. A second rounding, to 16 bits, then
/// comes out as one from `value` would.
#[inline(always)]
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let (size, wanted) = (f64::from(nearest).abs(), value.abs());
    let (is_above, is_below) = (u32::from(size > wanted), u32::from(size < wanted));
    f32::from_bits((nearest.to_bits() - is_above) | is_above | is_below)
}

/// The value of an 8-bit float with so many bits of fraction, whose magnitudes are finite up to `MAX`. It has
/// no branch, and makes no denormal.
#[inline(always)]
fn widen_f8<const FRACTION: u32, const MAX: u32>(bits: u8) -> f32 {
    let (magnitude, bias) = (u32::from(bits & 0x7f), (1 << (6 - FRACTION)) - 1);
    let step = f32::from_bits((128 - bias - FRACTION) << 23);
    let wide = match magnitude {
        _ if magnitude >> FRACTION == 0 => (magnitude as i32 as f32 * step).to_bits(),
        _ if magnitude <= MAX => (magnitude << (23 - FRACTION)) + ((127 - bias) << 23),
        _ if magnitude % (1 << FRACTION) == 0 => f32::INFINITY.to_bits(),
        _ => 0x7fc0_0000,
    };
    f32::from_bits(u32::from(bits & 0x80) << 24 | wide)
}

/// If the result `is_passing`, it is on the way to another format.
fn to_f32(dst: &mut [f32], from: Format, src: &[u8], is_passing: bool) {
    match from {
        Format::F16 => cast_slice::<u8, f16>(src).convert_to_f32_slice(dst),
        Format::Bf16 => each(dst, cast_slice(src), |bits: u16| {
            let bits = u32::from(bits) << 16;
            f32::from_bits(bits | u32::from(is_nan(bits)) << 22)
        }),
        Format::F32 => dst.copy_from_slice(cast_slice(src)),
        Format::F64 if is_passing => each(dst, cast_slice(src), round_to_odd),
        Format::F64 => each(dst, cast_slice(src), |value: f64| value as f32),
        Format::F8E4M3 => each(dst, src, widen_f8::<3, 0x7e>),
        Format::F8E5M2 => each(dst, src, widen_f8::<2, 0x7b>),
        Format::U8 => each(dst, src, f32::from),
        Format::I8 => each(dst, cast_slice::<u8, i8>(src), f32::from),
        Format::U16 => each(dst, cast_slice::<u8, u16>(src), f32::from),
        Format::I16 => each(dst, cast_slice::<u8, i16>(src), f32::from),
    }
}

fn from_f32(to: Format, dst: &mut [u8], src: &[f32]) {
    match to {
        Format::F16 => cast_slice_mut::<u8, f16>(dst).convert_from_f32_slice(src),
        Format::Bf16 => each(cast_slice_mut(dst), cast_slice(src), |bits: u32| {
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            (if is_nan(bits) {
                bits | 1 << 22
            } else {
                rounded
            } >> 16) as u16
        }),
        Format::F32 => dst.copy_from_slice(cast_slice(src)),
        _ => each(cast_slice_mut(dst), src, f64::from),
    }
}
