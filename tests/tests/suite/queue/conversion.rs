//! Conversion among the floating-point types, on the host and on the device.

use anyhow::Result;
use bytemuck::{bytes_of, cast_slice, pod_read_unaligned};
use cuda_copy::Space;
use cuda_copy::{Buffer, ErrorKind, Queue, bf16, convert, f16};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::real::Real;
use cuda_copy_tests::{Env, register};
use cuda_sim::Failure;
use cuda_sys::driver::CUresult;
use fastrand::Rng;

use super::support::*;

fn from_bits<T: Real>(bits: u64) -> T {
    pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
}

fn bits_of<T: Real>(value: T) -> u64 {
    (bytes_of(&value).iter().rev()).fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// The nearest `T`, found by searching the numbers of that type in order.
pub fn nearest<T: Real>(value: f64) -> T {
    let sign = u64::from(value.is_sign_negative()) << (8 * size_of::<T>() - 1);
    let (at, infinity) = (
        |bits| from_bits::<T>(bits).wide(),
        bits_of(T::of(f64::INFINITY)),
    );
    let (mut below, mut above) = (0, infinity);
    while above - below > 1 {
        let middle = below + (above - below) / 2;
        *if at(middle) <= value.abs() {
            &mut below
        } else {
            &mut above
        } = middle;
    }
    // Infinity counts as one more step.
    let step = if above == infinity {
        at(below) - at(below - 1)
    } else {
        at(above) - at(below)
    };
    let twice = 2.0 * (value.abs() - at(below));
    from_bits(
        sign | if twice > step || twice == step && above % 2 == 0 {
            above
        } else {
            below
        },
    )
}

/// Every half, and for wider types the ties between halves and between `f32`s, their neighbours, and noise.
fn hard_values<S: Real>() -> Vec<S> {
    if size_of::<S>() == 2 {
        return (0..1 << 16).map(from_bits).collect();
    }
    let (mut rng, mut values) = (Rng::with_seed(1), Vec::new());
    let mut around = |tie: f64| {
        let bits = bits_of(S::of(tie));
        values.extend([bits.wrapping_sub(1), bits, bits.wrapping_add(1)].map(from_bits::<S>));
    };
    let ends = [0, 1, 0x3ff, 0x7f, 0x7bfe, 0x7bff, 0x7f7e, 0x7f7f];
    for bits in (0..u16::MAX).step_by(37).chain(ends) {
        around(
            f16::from_bits(bits)
                .wide()
                .midpoint(f16::from_bits(bits + 1).wide()),
        );
        around(
            bf16::from_bits(bits)
                .wide()
                .midpoint(bf16::from_bits(bits + 1).wide()),
        );
        let single = f32::from_bits(u32::from(bits) * 0x1_0001);
        around(single.wide().midpoint(single.next_up().wide()));
    }
    let past = |largest: f64, epsilon: f64| largest * (1.0 + epsilon / (4.0 - 2.0 * epsilon));
    [
        65_520.0,
        past(bf16::MAX.wide(), <bf16 as Real>::EPSILON),
        past(f32::MAX.into(), <f32 as Real>::EPSILON),
    ]
    .into_iter()
    .chain([0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN])
    .for_each(around);
    values.extend((0..5000).map(|_| from_bits::<S>(rng.u64(..))));
    values
}

fn check_pair<D: Real, S: Real>(queues: &[Queue; 2]) -> Result<()> {
    println!("{}", std::any::type_name::<(D, S)>());
    let values = hard_values::<S>();
    let mut expected = vec![D::zeroed(); values.len()];
    convert(&mut expected, &values)?;
    for (&found, value) in expected.iter().zip(&values) {
        match value.wide() {
            nan if nan.is_nan() => assert!(found.wide().is_nan()),
            wide => assert_eq!(bits_of(found), bits_of(nearest::<D>(wide)), "{value:?}"),
        }
    }

    // Every route gives those same bits, from any alignment.
    same(
        &queues[0].to_vec(&queues[0].upload_as::<D>(&values)?)?,
        &expected,
    );
    for (index, space) in SPACES.into_iter().enumerate() {
        let (queue, part) = (&queues[index % 2], index..values.len() - index);
        let (src, mut dst) = (
            place(queue, space, &values)?,
            Buffer::<D>::zeros(queue.stream(), space, values.len())?,
        );
        same(
            &queue.to_vec_as(src.slice(part.clone())?)?,
            &expected[part.clone()],
        );
        let mut padded = vec![D::zeroed(); values.len()];
        padded[part.clone()].copy_from_slice(&expected[part.clone()]);
        queue.write_as(dst.slice_mut(part.clone())?, &values[part.clone()])?;
        same(&queue.to_vec(&dst)?, &padded);
        queue.fill(&mut dst, D::zeroed())?;
        queue.copy_as(dst.slice_mut(part.clone())?, src.slice(part)?)?;
        same(&queue.to_vec(&dst)?, &padded);
    }
    let (src, mut dst) = (
        queues[1].upload(&values)?,
        queues[1].alloc::<D>(values.len())?,
    );
    queues[1].write_as(dst.slice_mut(1..)?, &values[1..])?;
    same(&queues[1].to_vec(dst.slice(1..)?)?, &expected[1..]);
    same(&queues[1].to_vec_as(src.slice(1..)?)?, &expected[1..]);
    Ok(())
}

fn every_pair_rounds_once_to_nearest_even_by_every_route(env: &Env) -> Result<()> {
    let queues = [
        Queue::new(&env.device())?,
        miniature()
            .chunk_size(5000)
            .staging_cap(20_000)
            .open(&env.device())?,
    ];
    macro_rules! into {
        ($($to:ty),*) => {$(
            check_pair::<$to, f16>(&queues)?;
            check_pair::<$to, bf16>(&queues)?;
            check_pair::<$to, f32>(&queues)?;
            check_pair::<$to, f64>(&queues)?;
        )*};
    }
    into!(f16, bf16, f32, f64);
    Ok(())
}

fn from_f32_the_bits_are_those_of_half_nans_too(_: &Env) -> Result<()> {
    let mut values = hard_values::<f32>();
    values.extend(
        (0..23).flat_map(|bit| [0x7f80_0000, 0xff80_0000].map(|it| f32::from_bits(it | 1 << bit))),
    );
    let (mut halves, mut brains) = (
        vec![f16::ZERO; values.len()],
        vec![bf16::ZERO; values.len()],
    );
    convert(&mut halves, &values)?;
    convert(&mut brains, &values)?;
    same(
        &halves,
        &Vec::from_iter(values.iter().map(|&it| f16::from_f32_const(it))),
    );
    same(
        &brains,
        &Vec::from_iter(values.iter().map(|&it| bf16::from_f32(it))),
    );
    Ok(())
}

fn the_narrower_type_crosses_the_link(env: &Env) -> Result<()> {
    const LEN: usize = 1 << 18;
    let (sim, queue) = (
        env.expect_sim(),
        miniature()
            .chunk_size(1 << 16)
            .staging_cap(MIB)
            .open(&env.device())?,
    );
    let (mut halves, mut doubles) = (vec![f16::ONE; LEN], vec![1.0_f64; LEN]);
    let (mut narrow, mut wide) = (queue.alloc::<f16>(LEN)?, queue.alloc::<f64>(LEN)?);
    let chunks = || batch_calls(sim) + sim.calls_to("cuMemcpyAsync");
    queue.write_as(&mut narrow, &doubles)?;
    queue.write_as(&mut wide, &halves)?;
    queue.read_as(&mut doubles, &narrow)?;
    queue.read_as(&mut halves, &wide)?;
    assert_eq!(chunks(), 4 * ((2 * LEN as u64) >> 16));
    assert!(sim.usage().peak_bytes(Space::Device) <= 10 * LEN + MIB);
    assert!(halves == [f16::ONE; LEN] && doubles.iter().all(|&it| it == 1.0));
    Ok(())
}

fn without_the_kernel_the_host_converts(env: &Env) -> Result<()> {
    let missing = CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND.0;
    env.expect_sim()
        .inject(Failure::every("cuModuleLoadDataEx").code(missing));
    let queue = Queue::new(&env.device())?;
    let wide = queue.upload_as::<f64>(&[1.5_f32])?;
    assert_eq!(queue.to_vec_as::<f16, _>(&wide)?, [f16::from_f32(1.5)]);
    refused(
        queue.copy_as(&mut queue.alloc::<f32>(1)?, &wide),
        ErrorKind::Driver,
        &["JIT_COMPILER"],
    );
    Ok(())
}

fn a_converting_write_waits_for_nothing_and_keeps_its_order(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    let mut values = Vec::from_iter((0..4 * LARGE).map(|it| (it % 251) as f32));
    let (mut narrow, mut wide) = (
        queue.alloc::<bf16>(values.len())?,
        queue.alloc::<f64>(values.len())?,
    );
    let (expected, holds) = (
        values.clone(),
        [hold_buffer(env, &mut narrow)?, hold_buffer(env, &mut wide)?],
    );
    pending(env, &queue.write_as(&mut narrow, &values)?);
    pending(env, &queue.write_as(&mut wide, &values)?);
    values.fill(0.0);
    drop(holds);
    same(&queue.to_vec_as(&narrow)?, &expected);
    same(&queue.to_vec_as(&wide)?, &expected);
    Ok(())
}

fn lengths_must_match(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (mut buffer, phrases) = (
        queue.upload(&[1.0_f32; 2])?,
        ["destination has", "slice one"],
    );
    invalid(queue.write_as(&mut buffer, &[f16::ZERO; 4]), &phrases);
    invalid(queue.read_as(&mut [0.0_f64], &buffer), &phrases);
    invalid(
        queue.copy_as(&mut buffer, &queue.zeros::<f64>(1)?),
        &phrases,
    );
    invalid(convert(&mut [0.0_f64], &[0.0_f32; 2]), &phrases);
    assert!(
        queue
            .to_vec_as::<f16, _>(&queue.upload_as::<f64>(&[0.0_f32; 0])?)?
            .is_empty()
    );
    assert_eq!(
        cast_slice::<f32, u32>(&queue.to_vec(&buffer)?),
        [0x3f80_0000; 2]
    );
    Ok(())
}

register! {
    both: [every_pair_rounds_once_to_nearest_even_by_every_route, lengths_must_match],
    held: [a_converting_write_waits_for_nothing_and_keeps_its_order],
    sim: [
        from_f32_the_bits_are_those_of_half_nans_too,
        the_narrower_type_crosses_the_link,
        without_the_kernel_the_host_converts,
    ],
}
