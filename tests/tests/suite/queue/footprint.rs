//! What the pools and cuBLAS hold beyond the buffers that are live.

use anyhow::Result;
use cuda_copy::{Buffer, ErrorKind, Queue, Space};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::{Env, register};
use cuda_sim::{Failure, Profile, Sim};

use super::support::*;

fn growing_downloads_pin_at_most_four_times_the_largest(env: &Env) -> Result<()> {
    let (queue, pool) = (Queue::new(&env.device())?, env.device().pool(Space::Pinned));
    let src = queue.zeros::<u8>(128 * MIB)?;
    for len in (34..=128).step_by(2).map(|mib| mib * MIB) {
        assert_eq!(queue.download(src.slice(..len)?)?.wait()?[len - 1], 0);
        let usage = pool.usage()?;
        assert!(
            usage.reserved <= 4 * usage.peak_live + 64 * MIB,
            "{usage:?}"
        );
    }
    Ok(())
}

/// Multiplies, and checks the result. That takes cuBLAS if the queue is of [`Env::through_cublas`].
pub fn multiply(queue: &Queue) -> Result<()> {
    let (ones, mut c) = (queue.upload(&[1.0_f32; 64])?, queue.alloc::<f32>(64)?);
    let ones = ones.matrix(8, 8)?;
    queue.gemm(1.0, ones, ones, 0.0, c.matrix_mut(8, 8)?)?;
    same(&queue.to_vec(&c)?, &[8.0; 64]);
    Ok(())
}

fn many_queues_of_one_thread_share_a_cublas_handle(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (device, pool) = (env.device(), env.device().pool(Space::Device));
    multiply(&Queue::new(&device)?)?;
    let usage = pool.usage()?;
    assert!(usage.live == 0 && usage.reserved >= 4 * MIB, "{usage:?}");
    pool.trim()?;
    let free = device.free_memory()?;

    let queues: Vec<_> = (0..32)
        .map(|_| Queue::new(&device))
        .collect::<Result<_, _>>()?;
    queues.iter().try_for_each(multiply)?;
    drop(queues);
    pool.trim()?;
    assert_eq!(pool.usage()?.reserved, 0);
    match env.sim() {
        Some(sim) => assert_eq!(sim.usage().blas_handles(), 1),
        None => assert!(device.free_memory()? + 64 * MIB > free),
    }
    Ok(())
}

/// No other test may run meanwhile.
fn many_queues_leave_the_devices_free_memory_as_it_was(env: &Env) -> Result<()> {
    many_queues_of_one_thread_share_a_cublas_handle(env)
}

fn warming_up_reserves_a_handle_for_as_long_as_the_queue_lives(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (sim, device) = (env.expect_sim(), env.device());
    let (warm, other) = (Queue::new(&device)?, Queue::new(&device)?);
    warm.blas().warm_up()?;
    multiply(&other)?;
    let stalled = Queue::new(&device)?;
    let hold = env.hold(stalled.stream());
    // With the other handle in use, making a third would wait for the held stream.
    (other.blas()).submit(other.stream().operation(), |_, _| multiply(&warm))?;
    drop((hold, warm));
    (other.blas()).submit(other.stream().operation(), |_, _| multiply(&stalled))?;
    assert_eq!(sim.usage().blas_handles(), 2);
    Ok(())
}

fn products_in_flight_on_two_queues_have_separate_workspaces(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (slow, quick) = (Queue::new(&env.device())?, Queue::new(&env.device())?);
    multiply(&slow)?;
    let (ones, mut c) = (slow.upload(&[1.0_f32; 64])?, slow.alloc::<f32>(64)?);
    let (ones, hold) = (ones.matrix(8, 8)?, env.hold(slow.stream()));
    let held = slow.gemm(1.0, ones, ones, 0.0, c.matrix_mut(8, 8)?)?;
    multiply(&quick)?;
    pending(env, &held);
    drop(hold);
    same(&quick.to_vec(&c)?, &[8.0; 64]);
    Ok(())
}

fn a_finished_products_workspace_serves_the_next_queue(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let queues: Vec<_> = (0..32)
        .map(|_| Queue::new(&env.device()))
        .collect::<Result<_, _>>()?;
    for queue in &queues {
        let (ones, mut c) = (queue.zeros::<f32>(64)?, queue.alloc::<f32>(64)?);
        queue.gemm(
            1.0,
            ones.matrix(8, 8)?,
            ones.matrix(8, 8)?,
            0.0,
            c.matrix_mut(8, 8)?,
        )?;
        // The work finishes, and the library is not told.
        env.expect_sim().run_queued();
    }
    let usage = env.device().pool(Space::Device).usage()?;
    assert!((4 * MIB..64 * MIB).contains(&usage.reserved), "{usage:?}");
    Ok(())
}

fn a_streams_workspace_goes_back_at_a_trim(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (queue, pool) = (Queue::new(&env.device())?, env.device().pool(Space::Device));
    for _ in 0..2 {
        multiply(&queue)?;
        assert!(pool.usage()?.reserved >= 4 * MIB);
        pool.trim()?;
        assert_eq!(pool.usage()?.reserved, 0);
    }
    Ok(())
}

fn a_streams_workspace_goes_back_when_memory_runs_out(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (idle, busy) = (Queue::new(&env.device())?, Queue::new(&env.device())?);
    multiply(&idle)?;
    env.device().pool(Space::Device).trim()?;
    let room = env.device().free_memory()?;
    multiply(&idle)?;
    let all = busy.alloc::<u8>(room - 2 * MIB)?;
    assert_eq!(all.len(), room - 2 * MIB);
    drop(all);
    multiply(&idle)
}

fn a_streams_workspace_does_not_keep_the_device_open(_: &Env) -> Result<()> {
    let sim = Sim::new();
    Queue::new(&sim.device(0)?)?.blas().warm_up()?;
    assert_eq!(sim.calls_to("cublasSetWorkspace_v2"), 1);
    assert_eq!(sim.usage().blas_handles() + sim.usage().streams(), 0);
    Ok(())
}

fn a_workspace_that_is_lost_is_replaced(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (queue, sim) = (Queue::new(&env.device())?, env.expect_sim());
    sim.allow_leaks();
    multiply(&queue)?;
    let (zeros, mut c) = (queue.zeros::<f32>(64)?, queue.alloc::<f32>(64)?);
    let zeros = zeros.matrix(8, 8)?;
    sim.inject(Failure::next("cuEventRecord"));
    assert!((queue.gemm(1.0, zeros, zeros, 0.0, c.matrix_mut(8, 8)?)).is_err());
    multiply(&queue)
}

fn workspaces_take_nothing_from_the_cap(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let queue = Queue::new(&env.device())?;
    env.device().pool(Space::Device).set_cap(Some(4 * MIB))?;
    let _most = queue.alloc::<u8>(2 * MIB)?;
    multiply(&queue)?;
    assert_eq!(queue.alloc::<u8>(2 * MIB)?.len(), 2 * MIB);
    Ok(())
}

fn one_trim_gives_back_what_was_idle_when_dropped(env: &Env) -> Result<()> {
    let (queue, pool) = (Queue::new(&env.device())?, env.device().pool(Space::Device));
    for (count, len, busy) in [
        (1, 120 * MIB, false),
        (3, MIB, false),
        (100, 256, false),
        (1, 120 * MIB, true),
    ] {
        let buffers: Vec<_> = (0..count).map(|_| queue.zeros::<u8>(len)).collect();
        queue.synchronize()?;
        let hold =
            (busy && env.device().abilities().memory_pools).then(|| env.hold(queue.stream()));
        drop(buffers);
        pool.trim()?;
        assert_eq!(pool.usage()?.reserved, 0, "{count} of {len}");
        drop(hold);
    }
    Ok(())
}

fn without_driver_pools_the_footprint_is_the_same(_: &Env) -> Result<()> {
    [
        many_queues_of_one_thread_share_a_cublas_handle,
        products_in_flight_on_two_queues_have_separate_workspaces,
        workspaces_take_nothing_from_the_cap,
        one_trim_gives_back_what_was_idle_when_dropped,
        a_streams_workspace_goes_back_at_a_trim,
        a_streams_workspace_goes_back_when_memory_runs_out,
    ]
    .into_iter()
    .try_for_each(|test| on(Profile::NoMemoryPools, |env, _| test(env)))
}

fn small_buffers_that_stay_do_not_hold_the_memory_of_large_ones(env: &Env) -> Result<()> {
    let (queue, pool) = (Queue::new(&env.device())?, env.device().pool(Space::Device));
    let pair = || {
        Some((
            queue.alloc::<u8>(64 << 10).ok()?,
            queue.alloc::<u8>(8 * MIB).ok()?,
        ))
    };
    let (_small, large): (Vec<_>, Vec<_>) = std::iter::from_fn(pair).unzip();
    queue.synchronize()?;
    drop(large);
    pool.trim()?;
    let usage = pool.usage()?;
    assert!(usage.peak_reserved > env.device().total_memory()? / 2);
    assert!(usage.reserved <= 2 * usage.live + 256 * MIB, "{usage:?}");
    Ok(())
}

fn slabs_keep_sizes_apart_too(_: &Env) -> Result<()> {
    on(Profile::NoMemoryPools, |env, _| {
        small_buffers_that_stay_do_not_hold_the_memory_of_large_ones(env)
    })
}

fn running_out_says_what_the_pool_holds_beyond_the_live_bytes(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    env.device().pool(Space::Pinned).set_cap(Some(3 * MIB))?;
    let _pin = Buffer::<u8>::new(queue.stream(), Space::Pinned, MIB / 2)?;
    let outcome = Buffer::<u8>::new(queue.stream(), Space::Pinned, 2 * MIB);
    let phrases = ["512.0 KiB in use", "holds 1.5 MiB beyond that"];
    refused(outcome, ErrorKind::OutOfMemory, &phrases);
    Ok(())
}

register! {
    held: [
        products_in_flight_on_two_queues_have_separate_workspaces,
        one_trim_gives_back_what_was_idle_when_dropped,
    ],
    alone: [
        a_streams_workspace_goes_back_at_a_trim,
        growing_downloads_pin_at_most_four_times_the_largest,
        workspaces_take_nothing_from_the_cap,
        running_out_says_what_the_pool_holds_beyond_the_live_bytes,
    ],
    sim: [
        a_streams_workspace_goes_back_when_memory_runs_out,
        a_streams_workspace_does_not_keep_the_device_open,
        a_workspace_that_is_lost_is_replaced,
        a_finished_products_workspace_serves_the_next_queue,
        many_queues_of_one_thread_share_a_cublas_handle,
        warming_up_reserves_a_handle_for_as_long_as_the_queue_lives,
        without_driver_pools_the_footprint_is_the_same,
        slabs_keep_sizes_apart_too,
    ],
    huge: [
        many_queues_leave_the_devices_free_memory_as_it_was,
        small_buffers_that_stay_do_not_hold_the_memory_of_large_ones,
    ],
}
