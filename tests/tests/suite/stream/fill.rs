//! Filling memory with values of any size and alignment.

use anyhow::Result;
use cuda_copy::{Buffer, Pod, Space, Stream, bytemuck};
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::{Failure, Sim};
use cuda_sys::driver::CUresult;
use fastrand::Rng;

use super::support::*;

/// Fills runs of `value` at each offset that suits it, and checks the bytes around them too.
fn fills_exactly<T: Pod>(stream: &Stream, space: Space, value: T) -> Result<()> {
    for offset in (0..5).map(|steps| steps * align_of::<T>()) {
        for count in [1, 2, 333] {
            let run = offset..offset + count * size_of::<T>();
            let mut expected = vec![0xee_u8; run.end + 16];
            let mut buffer = upload(stream, space, &expected)?;
            stream.fill(buffer.slice_mut(run.clone())?.cast::<T>()?, value)?;
            expected[run].copy_from_slice(&bytemuck::bytes_of(&value).repeat(count));
            holds(stream, &buffer, &expected)?;
        }
    }
    Ok(())
}

fn any_value_fills_its_slice_and_no_more(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for space in SPACES {
        fills_exactly(&stream, space, 7_u8)?;
        fills_exactly(&stream, space, 0x0102_u16)?;
        fills_exactly(&stream, space, -1.5_f32)?;
        fills_exactly(&stream, space, std::f64::consts::PI)?;
        fills_exactly(&stream, space, 0x0102_0304_0102_0304_u64)?;
        fills_exactly(&stream, space, u128::MAX / 1000)?;
        fills_exactly(&stream, space, [1_u8, 2])?;
        fills_exactly(&stream, space, [1_u8, 2, 3])?;
        fills_exactly(&stream, space, [9_u8; 3])?;
        fills_exactly(&stream, space, [1_u8, 2, 3, 4])?;
        fills_exactly(&stream, space, [1_u16, 2, 3])?;
        fills_exactly(&stream, space, [1_u32, 2, 3])?;
        fills_exactly(
            &stream,
            space,
            std::array::from_fn::<u8, 37, _>(|index| index as u8),
        )?;
    }
    Ok(())
}

/// Wide values are set as the columns of a matrix, and this one has more rows than a grid has.
fn a_wide_value_fills_more_than_65_535_elements(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let mut buffer = Buffer::new(&stream, Space::Device, 140_001)?;
    stream.fill(&mut buffer, 0x0102_0304_0506_0708_u64)?;
    holds_only(&stream, &buffer, 0x0102_0304_0506_0708)
}

/// Replays fills of `N` random bytes, at random places and of lengths up to `most` bytes.
fn replays_exactly<const N: usize>(stream: &Stream, most: usize) -> Result<()> {
    let mut rng = Rng::with_seed(N as u64);
    for round in 0..12 {
        let (value, start) = ([0; N].map(|_| rng.u8(..)), rng.usize(..40));
        let limit = if round == 0 {
            most
        } else {
            most >> rng.u32(..most.ilog2())
        } / N;
        let count = rng.usize(limit / 2..=limit);
        let run = start..start + count * N;
        let mut expected = vec![0xee_u8; run.end + 40];
        let mut buffer = upload(stream, Space::Device, &expected)?;
        let dst = buffer.slice_mut(run.clone())?.cast::<[u8; N]>()?;
        stream.replay(&stream.capture(|it| it.fill(dst, value))?.0)?;
        expected[run].copy_from_slice(&value.repeat(count));
        holds(stream, &buffer, &expected)?;
    }
    Ok(())
}

fn a_captured_fill_sets_its_slice_and_no_more(env: &Env) -> Result<()> {
    // The most is past the kernel's largest grid, on a GPU.
    let ([stream], most) = (
        streams(env),
        if env.sim().is_some() {
            MIB / 8
        } else {
            160 * MIB
        },
    );
    replays_exactly::<1>(&stream, most)?;
    replays_exactly::<2>(&stream, most / 16)?;
    replays_exactly::<3>(&stream, most)?;
    replays_exactly::<4>(&stream, most / 16)?;
    replays_exactly::<12>(&stream, most / 16)?;
    replays_exactly::<16>(&stream, most / 16)?;
    replays_exactly::<63>(&stream, most / 16)?;
    replays_exactly::<64>(&stream, most / 16)?;
    replays_exactly::<65>(&stream, most / 16)?;
    replays_exactly::<200>(&stream, most / 16)
}

fn a_capture_records_memsets_only_where_the_kernel_does_not_load(env: &Env) -> Result<()> {
    let memsets =
        |sim: &Sim| ["8", "16", "32"].map(|it| sim.calls_to(&format!("cuMemsetD{it}Async")));
    a_captured_fill_sets_its_slice_and_no_more(env)?;
    assert_eq!(memsets(env.expect_sim()), [0; 3]);
    simulate(Sim::new(), |env| {
        let missing = CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND.0;
        (env.expect_sim()).inject(Failure::every("cuModuleLoadDataEx").code(missing));
        a_captured_fill_sets_its_slice_and_no_more(env)
    })
}

register! {
    both: [
        any_value_fills_its_slice_and_no_more,
        a_wide_value_fills_more_than_65_535_elements,
        a_captured_fill_sets_its_slice_and_no_more,
    ],
    sim: [a_capture_records_memsets_only_where_the_kernel_does_not_load],
}
