//! Converting integers and 8-bit floats, and scaling on the way.

use anyhow::Result;
use cuda_copy::{Buffer, Convertible, F8E4M3, F8E5M2, Queue, bf16, convert, f16};
use cuda_copy_tests::real::Real;
use cuda_copy_tests::{Env, register};
use fastrand::Rng;

use super::conversion::nearest;
use super::support::*;

fn queues(env: &Env) -> Result<[Queue; 2]> {
    let small = miniature().chunk_size(5001).staging_cap(20_000);
    Ok([Queue::new(&env.device())?, small.open(&env.device())?])
}

/// Every value of a type of 8 or 16 bits, in more than one of the kernel's blocks.
fn every_value<S: Convertible>() -> Vec<S> {
    let count = if size_of::<S>() == 1 { 5000 } else { 1 << 16 };
    Vec::from_iter(
        (0..count)
            .map(|bits: u32| bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<S>()])),
    )
}

/// The bits are the same, except that any NaN stands for any other.
#[track_caller]
fn agree<D: Real>(found: &[D], expected: &[D]) {
    let plain = |all: &[D]| {
        Vec::from_iter(all.iter().map(|&it| {
            if it.wide().is_nan() {
                D::of(f64::NAN)
            } else {
                it
            }
        }))
    };
    same(&plain(found), &plain(expected));
}

fn rounded<D: Real>(value: f64) -> D {
    if value.is_nan() {
        D::of(value)
    } else {
        nearest(value)
    }
}

fn widen<D: Real, S: Convertible + Into<f64>>(queues: &[Queue; 2]) -> Result<()> {
    let values = every_value::<S>();
    let mut expected = vec![D::zeroed(); values.len()];
    convert(&mut expected, &values)?;
    agree(
        &expected,
        &Vec::from_iter(values.iter().map(|&it| rounded(it.into()))),
    );

    for (start, space) in SPACES.into_iter().enumerate() {
        let (queue, part) = (&queues[start % 2], &expected[start..]);
        let (src, mut dst) = (
            place(queue, space, &values)?,
            Buffer::<D>::zeros(queue.stream(), space, part.len())?,
        );
        same(&queue.to_vec(&queue.upload_as(&values[start..])?)?, part);
        same(&queue.to_vec_as(src.slice(start..)?)?, part);
        queue.write_as(&mut dst, &values[start..])?;
        same(&queue.to_vec(&dst)?, part);
        queue.fill(&mut dst, D::zeroed())?;
        queue.copy_as(&mut dst, src.slice(start..)?)?;
        same(&queue.to_vec(&dst)?, part);
    }
    Ok(())
}

/// Scales by every route, and compares with one fused multiply-add in the scalars' type.
fn scale<D: Real, S: Convertible + Into<f64>>(queues: &[Queue; 2]) -> Result<()>
where
    D::Scalar: Real,
{
    let mut rng = Rng::with_seed(size_of::<(D, S)>() as u64);
    let values = noise::<S>(1, 4500);
    let [by, plus] =
        [(); 2].map(|()| D::Scalar::of((rng.f64() - 0.5) * f64::from(1 << rng.u32(..8)) / 7.0));
    let result = |&value: &S| {
        rounded::<D>(match size_of::<D>() {
            8 => value.into().mul_add(by.wide(), plus.wide()),
            _ => (value.into() as f32)
                .mul_add(by.wide() as f32, plus.wide() as f32)
                .into(),
        })
    };
    let expected = Vec::from_iter(values.iter().map(result));
    for (index, (to, from)) in pairs_of_spaces().enumerate() {
        let (queue, start) = (&queues[index % 2], index % 3);
        let (src, part) = (place(queue, from, &values)?, &expected[start..]);
        agree(
            &queue.to_vec(&queue.upload_scaled(&values[start..], by, plus)?)?,
            part,
        );
        let mut dst = Buffer::<D>::zeros(queue.stream(), to, values.len())?;
        queue.write_scaled(dst.slice_mut(start..)?, &values[start..], by, plus)?;
        agree(&queue.to_vec(dst.slice(start..)?)?, part);
        queue.fill(&mut dst, D::zeroed())?;
        queue.copy_scaled(dst.slice_mut(start..)?, src.slice(start..)?, by, plus)?;
        agree(
            &queue.to_vec(&dst)?,
            &[&vec![D::zeroed(); start], part].concat(),
        );
    }
    Ok(())
}

macro_rules! into_every_float {
    ($check:ident($queues:expr): $($from:ty),*) => {$(
        println!("from {}", stringify!($from));
        $check::<f16, $from>($queues)?;
        $check::<bf16, $from>($queues)?;
        $check::<f32, $from>($queues)?;
        $check::<f64, $from>($queues)?;
    )*};
}

fn every_narrow_value_is_rounded_once_by_every_route(env: &Env) -> Result<()> {
    let queues = queues(env)?;
    into_every_float!(widen(&queues): F8E4M3, F8E5M2, u8, i8, u16, i16);
    Ok(())
}

fn scaling_is_one_fused_multiply_add_by_every_route(env: &Env) -> Result<()> {
    let queues = queues(env)?;
    into_every_float!(scale(&queues): u8, i8, u16, i16, F8E4M3, F8E5M2, f16, bf16, f32, f64);
    Ok(())
}

fn lengths_must_match_and_may_be_zero(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (mut buffer, phrases) = (queue.upload(&[1.0_f32; 2])?, ["destination has 2", "has 8"]);
    invalid(
        queue.write_scaled(&mut buffer, &[0_u8; 8], 1.0, 0.0),
        &phrases,
    );
    invalid(
        queue.copy_scaled(&mut buffer, &queue.zeros::<u8>(8)?, 1.0, 0.0),
        &phrases,
    );
    let mut nothing = queue.upload_scaled::<f64>(&[0_i16; 0], 1.0, 0.0)?;
    queue.copy_scaled(&mut nothing, &queue.alloc::<f64>(0)?, 2.0, 1.0)?;
    assert_eq!(queue.to_vec(&buffer)?, [1.0; 2]);
    Ok(())
}

register! {
    both: [scaling_is_one_fused_multiply_add_by_every_route, lengths_must_match_and_may_be_zero],
    long: [every_narrow_value_is_rounded_once_by_every_route],
}
