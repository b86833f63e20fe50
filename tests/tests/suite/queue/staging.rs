//! Staging: the slots that a queue keeps, who waits at the cap, and running short of pinned memory.

use std::thread;

use anyhow::Result;
use cuda_copy::{Buffer, ErrorKind, Queue, QueueOptions, Space, Stream};
use cuda_copy_tests::{Env, register};
use cuda_sim::Failure;

use super::support::*;

const KEPT_SIZE: usize = 16 << 10;
const KEPT_SLOTS: usize = 4;

/// How many slots the device's queues keep, while no call is in progress.
fn kept(queue: &Queue) -> Result<usize> {
    Ok(queue.device().pool(Space::Pinned).usage()?.live / KEPT_SIZE)
}

fn a_kept_slot_is_reused_only_once_its_work_has_passed(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    for seed in 0..10 {
        queue.upload(&noise::<u8>(seed, 100))?.fence()?.wait()?;
    }
    assert_eq!(kept(&queue)?, 1);

    for round in 0..2 {
        let values: Vec<_> = (0..3 * KEPT_SLOTS)
            .map(|seed| noise::<u8>(100 * round + seed, KEPT_SIZE))
            .collect();
        let hold = env.hold(queue.stream());
        let buffers: Result<Vec<_>, _> = values.iter().map(|one| queue.upload(one)).collect();
        assert_eq!(kept(&queue)?, KEPT_SLOTS);
        drop(hold);
        for (buffer, values) in buffers?.iter().zip(&values) {
            same(&queue.to_vec(buffer)?, values);
        }
    }
    Ok(())
}

fn a_lost_kept_slot_is_replaced(env: &Env) -> Result<()> {
    let (queue, sim) = (warm_queue(env)?, env.expect_sim());
    for _ in 0..=KEPT_SLOTS {
        let mut doomed = queue.zeros::<u8>(8)?;
        sim.inject(Failure::every("cuEventRecord"));
        assert!(queue.write(&mut doomed, &[1; 8]).is_err());
        sim.clear_failures();
    }
    let (before, values) = (kept(&queue)?, noise::<u8>(1, 100));
    let hold = env.hold(queue.stream());
    let buffers: Result<Vec<_>, _> = (0..2 * KEPT_SLOTS).map(|_| queue.upload(&values)).collect();
    assert_eq!(kept(&queue)?, before + KEPT_SLOTS);
    drop(hold);
    for buffer in &buffers? {
        same(&queue.to_vec(buffer)?, &values);
    }
    Ok(())
}

fn small_transfers_work_with_no_room_for_a_kept_slot(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    queue.device().pool(Space::Pinned).set_cap(Some(8192))?;
    for len in [4, KEPT_SIZE, 100_000] {
        let values = noise::<u8>(1, len);
        same(&queue.to_vec(&queue.upload(&values)?)?, &values);
    }
    Ok(())
}

fn a_batch_with_no_room_for_its_table_goes_to_the_driver(env: &Env) -> Result<()> {
    let (queue, values) = (Queue::new(&env.device())?, noise::<u32>(1, 4000));
    let (src, mut dst) = (queue.upload(&values)?, queue.zeros::<u32>(4000)?);
    let pinned = queue.device().pool(Space::Pinned);
    queue.synchronize()?;
    pinned.trim()?;
    pinned.set_cap(Some(pinned.usage()?.reserved))?;
    let ballast: Vec<_> =
        std::iter::from_fn(|| Buffer::<u8>::new(queue.stream(), Space::Pinned, 4096).ok())
            .collect();
    queue.copy_blocks(&mut dst, &src, 1, (0..4000).rev().zip(0..))?;
    drop(ballast);
    let reversed: Vec<_> = values.into_iter().rev().collect();
    same(&queue.to_vec(&dst)?, &reversed);
    Ok(())
}

fn a_read_does_not_wait_for_stalled_uploads_under_the_cap(env: &Env) -> Result<()> {
    let options = QueueOptions::new().staging_cap(8 * MIB);
    let (queue, values) = (options.open(&env.device())?, noise::<u8>(1, 8 * MIB));
    queue.warm_up()?;
    let (src, mut stalled) = (queue.upload(&values)?, queue.zeros::<u8>(3 * MIB)?);
    queue.synchronize()?;
    let hold = hold_buffer(env, &mut stalled)?;
    queue.write(&mut stalled, &values[..3 * MIB])?;
    same(&queue.to_vec(&src)?, &values);
    drop(hold);
    Ok(queue.synchronize()?)
}

fn a_stalled_read_does_not_make_small_writes_wait(env: &Env) -> Result<()> {
    let (device, sim) = (env.device(), env.expect_sim());
    let options = QueueOptions::new().staging_cap(4 * MIB).workers(0);
    let over = || Stream::new(&device).map(|stream| options.clone().over(&stream));
    let (reader, writer) = (over()?, over()?);
    reader.warm_up()?;
    let (src, mut dst) = (reader.zeros::<u8>(8 * MIB)?, writer.zeros::<u8>(4)?);
    let before = batch_calls(sim);
    thread::scope(|scope| {
        let holds = [env.hold(reader.stream()), env.hold(writer.stream())];
        let read = scope.spawn(|| reader.to_vec(&src));
        until(|| batch_calls(sim) >= before + 4);
        writer.write(&mut dst, &[1; 4])?;
        writer.write(&mut dst, &[2; 4])?;
        drop(holds);
        same(&read.join().unwrap()?, &vec![0; 8 * MIB]);
        anyhow::Ok(())
    })?;
    same(&writer.to_vec(&dst)?, &[2; 4]);
    Ok(())
}

fn upload_with_fills_a_new_buffer(env: &Env) -> Result<()> {
    for queue in [Queue::new(&env.device())?, miniature().open(&env.device())?] {
        for len in [0, 1, 1000, LARGE + 3] {
            let values = noise::<u32>(1, len);
            let buffer = queue.upload_with(len, |offset, chunk: &mut [u32]| {
                chunk.copy_from_slice(&values[offset..][..chunk.len()]);
                anyhow::Ok(())
            })?;
            assert_eq!(buffer.space(), Space::Device);
            same(&queue.to_vec(&buffer)?, &values);
        }
    }
    Ok(())
}

fn a_failed_upload_with_leaves_no_buffer_behind(env: &Env) -> Result<()> {
    let queue = miniature().open(&env.device())?;
    let failed = queue.upload_with(5000, |offset, _: &mut [u8]| {
        anyhow::ensure!(offset < 3000, "the file ends early");
        Ok(())
    });
    assert_eq!(failed.unwrap_err().to_string(), "the file ends early");
    let never = |_, _: &mut [u32]| -> cuda_copy::Result<()> { unreachable!() };
    invalid(queue.upload_with(usize::MAX, never), &["overflow"]);
    assert_eq!(queue.device().pool(Space::Device).usage()?.live, 0);
    Ok(())
}

fn a_large_upload_with_does_not_wait_for_the_compute_stream(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    let hold = env.hold(queue.stream());
    let buffer = queue.upload_with(LARGE, |_, chunk: &mut [u32]| {
        chunk.fill(7);
        anyhow::Ok(())
    })?;
    same(&queue.to_vec(&buffer)?, &vec![7; LARGE]);
    drop(hold);
    Ok(())
}

fn write_with_refuses_elements_more_aligned_than_staging(env: &Env) -> Result<()> {
    #[derive(Clone, Copy)]
    #[repr(C, align(512))]
    struct Sector([u8; 512]);
    // SAFETY: it is bytes, with no padding.
    unsafe impl bytemuck::Zeroable for Sector {}
    // SAFETY: as above.
    unsafe impl bytemuck::Pod for Sector {}

    let queue = Queue::new(&env.device())?;
    let mut bytes = queue.zeros::<u8>(1024)?;
    let skip = queue.stream().operation().read(&bytes)? % 512;
    let sector = bytes.slice_mut(skip as usize..)?.slice(..512)?;
    let fill = |_, _: &mut [Sector]| cuda_copy::Result::<()>::Ok(());
    invalid(queue.write_with(sector.cast()?, fill), &["but staging has"]);
    Ok(())
}

fn endless_block_pairs_are_an_error(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (src, mut dst) = (queue.zeros::<u8>(4)?, queue.zeros::<u8>(4)?);
    invalid(
        queue.copy_blocks(&mut dst, &src, 1, (0..).zip(0..)),
        &["pair 4"],
    );
    let repeated = queue.copy_blocks_within(&mut dst, 1, std::iter::repeat((0, 1)));
    assert_eq!(repeated.unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(())
}

fn a_kept_slot_does_not_keep_a_large_buffers_slab(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let pinned = queue.device().pool(Space::Pinned);
    drop(Buffer::<u8>::new(queue.stream(), Space::Pinned, 48 * MIB)?);
    queue.upload(&[1_u8])?;
    pinned.trim()?;
    assert!(pinned.usage()?.reserved < 48 * MIB);
    Ok(())
}

register! {
    both: [
        upload_with_fills_a_new_buffer,
        write_with_refuses_elements_more_aligned_than_staging,
        endless_block_pairs_are_an_error,
    ],
    sim: [
        a_kept_slot_is_reused_only_once_its_work_has_passed,
        a_lost_kept_slot_is_replaced,
        a_kept_slot_does_not_keep_a_large_buffers_slab,
        small_transfers_work_with_no_room_for_a_kept_slot,
        a_batch_with_no_room_for_its_table_goes_to_the_driver,
        a_read_does_not_wait_for_stalled_uploads_under_the_cap,
        a_stalled_read_does_not_make_small_writes_wait,
        a_failed_upload_with_leaves_no_buffer_behind,
        a_large_upload_with_does_not_wait_for_the_compute_stream,
    ],
}
