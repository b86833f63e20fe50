//! Converting between floating-point formats on the CPU.

use bytemuck::{cast_slice, cast_slice_mut};
use cuda_copy_kernels::convert::Format;
use half::slice::HalfFloatSliceExt;

use super::{HostPlan, wide};
use crate::element::format_of;
use crate::support::{bytes_of, check_lengths};
use crate::{Element, Result, f16};

/// Elements are converted this many at a time, while later ones are being fetched.
const STEP: usize = 256;
/// A transfer stores this many at a time, which until then stay in the first cache.
const BLOCK: usize = 8192;

/// Converts ordinary memory among `f64`, `f32`, `f16` and `bf16`, on this thread, as the queue's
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
pub fn convert<D: Element, S: Element>(dst: &mut [D], src: &[S]) -> Result<()> {
    check_lengths(dst.len(), src.len())?;
    convert_all(dst, src);
    Ok(())
}

/// The two are as long.
fn convert_all<D: Element, S: Element>(dst: &mut [D], src: &[S]) {
    let (to, from) = (format_of::<D>(), format_of::<S>());
    match (to, from) {
        _ if to == from => dst.copy_from_slice(cast_slice(src)),
        (Format::F32, _) => to_f32(cast_slice_mut(dst), from, bytes_of(src), false),
        (_, Format::F32) => from_f32(to, cast_slice_mut(dst), cast_slice(src)),
        _ => {
            let mut between = [0.0; STEP];
            for (dst, src) in dst.chunks_mut(STEP).zip(src.chunks(STEP)) {
                let between = &mut between[..src.len()];
                to_f32(between, from, bytes_of(src), true);
                from_f32(to, cast_slice_mut(dst), between);
            }
        }
    }
}

impl HostPlan {
    /// Converts `src` into `dst`, which is as long, and stores as a copy of this transfer would.
    pub(crate) fn convert<D: Element, S: Element>(self, dst: &mut [D], src: &[S]) {
        self.share_out(dst, |offset, share| {
            let mut block = [D::zeroed(); BLOCK];
            for (dst, src) in share.chunks_mut(BLOCK).zip(src[offset..].chunks(BLOCK)) {
                let block = &mut block[..dst.len()];
                for (step, src) in block.chunks_mut(STEP).zip(src[..dst.len()].chunks(STEP)) {
                    wide::fetch_ahead(bytes_of(src));
                    convert_all(step, src);
                }
                self.copy_here(cast_slice_mut(dst), bytes_of(block));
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
        #[target_feature(enable = "avx2")]
        fn with_avx2<D, S: Copy>(dst: &mut [D], src: &[S], convert: impl Fn(S) -> D) {
            plain(dst, src, convert);
        }

        if std::is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2.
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
        Format::F64 => each(cast_slice_mut(dst), src, f64::from),
    }
}
