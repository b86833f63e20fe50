//! Contiguous copies on one device.

use anyhow::Result;
use cuda_copy::{Buffer, Extent, Pitch, Queue, Space};
use cuda_copy_tests::{Env, register};
use cuda_sim::Failure;

use super::support::*;

fn every_pair_of_spaces_copies_between_odd_offsets(env: &Env) -> Result<()> {
    let [writer, copier, reader] = streams(env);
    let values: Vec<u8> = (0..70_001).map(|index| (index % 251) as u8).collect();
    for (to, from) in pairs_of_spaces() {
        let src = upload(&writer, from, &values)?;
        let mut dst = Buffer::<u8>::zeros(&writer, to, values.len() + 1)?;
        copier.copy(
            dst.slice_mut(3..values.len())?,
            src.slice(1..values.len() - 2)?,
        )?;
        drop(src);
        holds(
            &reader,
            &dst,
            &[&[0; 3], &values[1..values.len() - 2], &[0]].concat(),
        )?;
    }
    Ok(())
}

fn a_blocking_copy_is_complete_when_it_returns(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for ((to, from), value) in pairs_of_spaces().zip(1..) {
        let mut src = Buffer::<u32>::new(&stream, from, WORDS)?;
        let mut dst = Buffer::new(&stream, to, WORDS)?;
        stream.fill(&mut src, value)?;
        stream.copy_blocking(&mut dst, &src)?;
        assert!(dst.is_ready()? && src.is_ready()?, "{from} to {to}");
        holds_only(&stream, &dst, value)?;
        stream.write_blocking(&mut dst, &vec![0; WORDS])?;
        assert!(dst.is_ready()?, "ordinary memory to {to}");
    }
    Ok(())
}

fn no_asynchronous_copy_waits_for_its_stream(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    reserve_slabs(&stream)?;
    for ((to, from), value) in pairs_of_spaces().zip(1..) {
        println!("{from} to {to}");
        let (mut dst, mut src) = (filled(&stream, to, 0)?, filled(&stream, from, 0)?);
        let hold = env.hold(&stream);
        stream.fill(&mut src, value)?;
        let copied = stream.copy(&mut dst, &src)?;
        pending(env, || copied.is_ready());
        drop(hold);
        holds_only(&stream, &dst, value)?;
    }
    Ok(())
}

fn copies_work_on_every_profile(_: &Env) -> Result<()> {
    on_every_profile(every_pair_of_spaces_copies_between_odd_offsets)?;
    on_every_profile(no_asynchronous_copy_waits_for_its_stream)
}

fn ordinary_memory_goes_both_ways_in_pieces(env: &Env) -> Result<()> {
    let ([stream], values) = (streams(env), words(5 * WORDS + 3, 4));
    for space in SPACES {
        holds(&stream, &upload(&stream, space, &values)?, &values)?;
    }
    assert!(
        env.sim()
            .is_none_or(|sim| sim.usage().pageable_async_copies() == 0)
    );
    Ok(())
}

fn unequal_lengths_are_named(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let mut dst = upload(&stream, Space::Device, &[1_u32; 5])?;
    let src = upload(&stream, Space::Pinned, &[2_u32; 7])?;
    let phrases = &["has 5", "has 7", "elements"];
    invalid(stream.copy(&mut dst, &src), phrases);
    invalid(stream.copy_blocking(&mut dst, &src), phrases);
    invalid(stream.write_blocking(&mut dst, &[2; 7]), phrases);
    invalid(stream.read_blocking(&mut [0; 5], &src), phrases);
    holds_only(&stream, &dst, 1)
}

fn a_blocking_read_waits_for_its_stream_whatever_the_source(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let mut other = filled(&stream, Space::Device, 0)?;
    for space in SPACES {
        let src = upload(&stream, space, &[1_u32])?;
        let earlier = stream.fill(&mut other, 1)?;
        stream.read_blocking(&mut [0], &src)?;
        assert!(earlier.is_ready()?, "{space}");
    }
    Ok(())
}

fn copy_within_matches_the_hosts(env: &Env) -> Result<()> {
    let ([stream], len) = (streams(env), WORDS);
    for space in SPACES {
        let mut expected = words(len, 5);
        let mut buffer = upload(&stream, space, &expected)?;
        for (dst, src) in [
            (len / 2, 0..len / 2),
            (1, 0..len - 1),
            (0, 7..len),
            (9, 9..99),
            (99, 0..100),
            (len, 0..0),
        ] {
            stream.copy_within(&mut buffer, dst, src.clone())?;
            expected.copy_within(src, dst);
            holds(&stream, &buffer, &expected)?;
        }
        invalid(
            stream.copy_within(&mut buffer, len - 1, ..2),
            &["2 elements", &len.to_string()],
        );
        invalid(
            stream.copy_within(&mut buffer, 0, ..=len),
            &[&len.to_string()],
        );
    }
    Ok(())
}

/// The driver's plain call would run these at once, or hold the host until the stream is idle.
fn host_to_host_copies_keep_stream_order(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    reserve_slabs(&stream)?;
    for (batch_call, value) in [(false, 1), (true, 2)] {
        env.device().allow_batch_copy(batch_call);
        let device = filled(&stream, Space::Device, value)?;
        let [mut landed, mut linear, mut pitched] =
            [(); 3].map(|()| filled(&stream, Space::Pinned, 0).unwrap());
        let hold = env.hold(&stream);
        stream.copy(&mut landed, &device)?;
        stream.copy(&mut linear, &landed)?;
        let (pitch, extent) = (Pitch::new(WORDS / 4), Extent::new(WORDS / 8, 4));
        Queue::from_stream(&stream).copy_pitched(&mut pitched, pitch, &linear, pitch, extent)?;
        stream.fill(&mut landed, 9)?;
        drop(hold);
        assert!(linear.view()? == vec![value; WORDS]);
        assert!(
            pitched.view()?
                == [vec![value; WORDS / 8], vec![0; WORDS / 8]]
                    .concat()
                    .repeat(4)
        );
    }
    Ok(())
}

fn host_to_host_order_holds_on_every_profile(_: &Env) -> Result<()> {
    on_every_profile(host_to_host_copies_keep_stream_order)
}

fn forbidding_the_batch_call_avoids_it(env: &Env) -> Result<()> {
    env.expect_sim()
        .inject(Failure::every("cuMemcpyBatchAsync_v2"));
    env.device().allow_batch_copy(false);
    every_pair_of_spaces_copies_between_odd_offsets(env)?;
    assert_eq!(env.expect_sim().failures_injected(), 0);
    Ok(())
}

fn fills_and_copies_reach_past_4_gib(env: &Env) -> Result<()> {
    const LEN: usize = (4 << 30) + MIB + 1;
    let [stream] = streams(env);
    let windows =
        [0, (2 << 30) - 2048, (4 << 30) - 2048, LEN - 4097].map(|start| start..start + 4096);
    let mut src = Buffer::<u8>::new(&stream, Space::Device, LEN)?;
    let mut dst = Buffer::<u8>::zeros(&stream, Space::Device, LEN)?;
    stream.fill(&mut src, 7)?;
    stream.fill(src.slice_mut(LEN - 1..)?, 8)?;
    stream.copy(&mut dst, &src)?;
    stream.fill(src.slice_mut(..LEN - 1)?.cast()?, 0x0102_0304_0506_0708_u64)?;
    for window in windows {
        holds_only(&stream, dst.slice(window.clone())?, 7)?;
        holds_only(
            &stream,
            src.slice(window)?.cast()?,
            0x0102_0304_0506_0708_u64,
        )?;
    }
    holds(&stream, dst.slice(LEN - 2..)?, &[7, 8])
}

/// Only a source with no write pending may be read out of stream order.
fn a_small_upload_waits_for_the_write_to_its_source_and_for_earlier_reads(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for len in [256, 6000] {
        let (old, new) = (words(len, 1), words(len, 2));
        let (mut device, mut pinned) = (
            upload(&stream, Space::Device, &old)?,
            upload(&stream, Space::Pinned, &new)?,
        );
        let (settled, mut back) = (
            upload(&stream, Space::Pinned, &new)?,
            upload(&stream, Space::Device, &new)?,
        );
        stream.synchronize()?;
        let hold = env.hold(&stream);
        stream.copy(&mut pinned, &device)?;
        stream.copy(&mut back, &pinned)?;
        stream.copy(&mut device, &settled)?;
        drop(hold);
        holds(&stream, &back, &old)?;
        holds(&stream, &device, &new)?;
    }
    Ok(())
}

/// On a real GPU, the batch call reads the end of such a fill too early.
fn an_upload_straight_after_a_fill_sees_all_of_it(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for ((to, from), len) in pairs_of_spaces().flat_map(|pair| [(pair, 64), (pair, 256)]) {
        let (mut src, mut dst) = (
            upload(&stream, from, &words(len, 1))?,
            upload(&stream, to, &words(len, 2))?,
        );
        let batch_calls = || {
            env.sim()
                .map_or(0, |sim| sim.calls_to("cuMemcpyBatchAsync_v2"))
        };
        let (hold, before) = (env.hold(&stream), batch_calls());
        stream.fill(&mut src, 0)?;
        stream.copy(&mut dst, &src)?;
        drop(hold);
        assert!((to, from) != (Space::Device, Space::Pinned) || batch_calls() == before);
        holds(&stream, &dst, &vec![0; len])?;
    }
    Ok(())
}

register! {
    both: [
        every_pair_of_spaces_copies_between_odd_offsets,
        a_blocking_copy_is_complete_when_it_returns,
        ordinary_memory_goes_both_ways_in_pieces,
        unequal_lengths_are_named,
        a_blocking_read_waits_for_its_stream_whatever_the_source,
        copy_within_matches_the_hosts,
    ],
    held: [
        no_asynchronous_copy_waits_for_its_stream,
        host_to_host_copies_keep_stream_order,
        an_upload_straight_after_a_fill_sees_all_of_it,
        a_small_upload_waits_for_the_write_to_its_source_and_for_earlier_reads,
    ],
    sim: [
        copies_work_on_every_profile,
        host_to_host_order_holds_on_every_profile,
        forbidding_the_batch_call_avoids_it,
    ],
    huge: [fills_and_copies_reach_past_4_gib],
}
