//! Memory that nothing uses any more comes back, and is never the reason for a failure.

use std::sync::Arc;

use anyhow::Result;
use cuda_copy::{Buffer, Space, Stream};
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::{Profile, Sim};

use super::support::*;

/// Adopts `memory`, as if it were another library's.
///
/// # Safety
///
/// Nothing else may use `memory` until the work on the result has finished.
unsafe fn adopt(stream: &Stream, memory: &Buffer<u32>, owner: &Arc<()>) -> Result<Buffer<u32>> {
    let (at, len) = (address(stream, memory)?, memory.len());
    // SAFETY: the caller's terms.
    let adopted = unsafe { Buffer::from_raw(stream, Space::Device, at, len, owner.clone()) };
    Ok(adopted.map_err(cuda_copy::Error::from)?)
}

fn a_loop_that_only_adopts_lets_go_of_its_owners(env: &Env) -> Result<()> {
    let ([stream], owner) = (streams(env), Arc::new(()));
    let memory = filled(&stream, Space::Device, 0)?;
    for _ in 0..200 {
        let hold = env.hold(&stream);
        // SAFETY: each step is finished before the next.
        let done = stream.fill(
            unsafe { adopt(&stream, &memory, &owner) }?.slice_mut(..9)?,
            1,
        )?;
        drop(hold);
        done.wait()?;
    }
    let kept = Arc::strong_count(&owner) - 1;
    assert!(kept <= 4, "{kept} owners are kept, with no work left");
    Ok(())
}

fn threads_whose_live_buffers_fit_the_cap_never_run_out(env: &Env, space: Space) -> Result<()> {
    const THREADS: usize = 4;
    let device = env.device();
    device.pool(space).set_cap(Some(THREADS * 2 * MIB))?;
    let work = || {
        let (home, user) = (Stream::new(&device)?, Stream::new(&device)?);
        (0..1500).try_for_each(|_| {
            let mut buffer = Buffer::<u8>::new(&home, space, 2 * MIB)?;
            user.fill(buffer.slice_mut(..9)?, 1).map(drop)
        })
    };
    std::thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| scope.spawn(work));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })?;
    Ok(())
}

fn threads_share_a_device_cap(env: &Env) -> Result<()> {
    threads_whose_live_buffers_fit_the_cap_never_run_out(env, Space::Device)
}

fn threads_share_a_pinned_cap(env: &Env) -> Result<()> {
    threads_whose_live_buffers_fit_the_cap_never_run_out(env, Space::Pinned)
}

fn a_small_buffer_does_not_keep_a_huge_slab(_: &Env) -> Result<()> {
    let sim = Sim::builder().profile(Profile::NoMemoryPools);
    simulate(sim.device_memory(256 * MIB).build(), |env| {
        let [stream] = streams(env);
        drop(Buffer::<u8>::new(&stream, Space::Device, 130 * MIB)?);
        let _small = Buffer::<u8>::new(&stream, Space::Device, 1)?;
        Buffer::<u8>::new(&stream, Space::Device, 140 * MIB)?;
        Ok(())
    })
}

fn trimming_frees_a_huge_pinned_slab(env: &Env) -> Result<()> {
    let ([stream], pool) = (streams(env), env.device().pool(Space::Pinned));
    drop(Buffer::<u8>::new(&stream, Space::Pinned, 128 * MIB)?);
    let _small = Buffer::<u8>::new(&stream, Space::Pinned, 1)?;
    pool.trim()?;
    let usage = pool.usage()?;
    assert!(usage.reserved <= 32 * MIB, "{usage:?}");
    Ok(())
}

fn finished_blocks_of_dropped_streams_are_reused(env: &Env) -> Result<()> {
    let ([user], pool) = (streams(env), env.device().pool(Space::Device));
    pool.set_retire_budget(4 * MIB);
    for _ in 0..100 {
        let home = Stream::new(&env.device())?;
        let done = user.fill(
            Buffer::<u8>::new(&home, Space::Device, 2 * MIB)?.slice_mut(..9)?,
            1,
        )?;
        done.wait()?;
    }
    let usage = pool.usage()?;
    assert!(usage.retired <= 16 * MIB, "{usage:?}");
    Ok(())
}

fn a_stalled_foreign_stream_does_not_stall_another(env: &Env) -> Result<()> {
    let (first, second) = (ForeignStream::new(env)?, ForeignStream::new(env)?);
    // SAFETY: both outlive the adopted streams.
    let (stalled, free) = unsafe { (first.adopt(env)?, second.adopt(env)?) };
    env.device().pool(Space::Device).set_retire_budget(MIB);
    let _hold = env.hold(&stalled);
    for _ in 0..3 {
        Buffer::<u32>::new(&stalled, Space::Device, WORDS)?;
    }
    let buffer = Buffer::<u32>::new(&free, Space::Device, WORDS)?;
    assert!(
        (0..100).any(|_| buffer.is_ready().unwrap()),
        "it waits for the other stream"
    );
    Ok(())
}

fn racing_opens_never_synchronize_the_device(_: &Env) -> Result<()> {
    for _ in 0..300 {
        let sim = Sim::new();
        let (platform, start) = (
            cuda_copy::Platform::new(sim.libraries()),
            std::sync::Barrier::new(4),
        );
        let open = || (start.wait(), platform.device(0)).1;
        let _devices = std::thread::scope(|scope| {
            [(); 4]
                .map(|()| scope.spawn(open))
                .map(|thread| thread.join().unwrap())
        });
        assert_eq!(sim.calls_to("cuCtxSynchronize"), 0);
    }
    Ok(())
}

register! {
    sim: [
        a_loop_that_only_adopts_lets_go_of_its_owners,
        threads_share_a_device_cap,
        threads_share_a_pinned_cap,
        a_small_buffer_does_not_keep_a_huge_slab,
        trimming_frees_a_huge_pinned_slab,
        finished_blocks_of_dropped_streams_are_reused,
        a_stalled_foreign_stream_does_not_stall_another,
        racing_opens_never_synchronize_the_device,
    ],
}
