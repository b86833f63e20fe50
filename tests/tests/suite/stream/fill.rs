//! Filling memory with values of any size and alignment.

use anyhow::Result;
use cuda_copy::{Buffer, Pod, Space, Stream, bytemuck};
use cuda_copy_tests::{Env, register};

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

register! {
    both: [any_value_fills_its_slice_and_no_more, a_wide_value_fills_more_than_65_535_elements],
}
