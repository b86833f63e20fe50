//! Memory stays within its caps and budgets, and is reused.

use std::thread;

use anyhow::Result;
use cuda_copy::{Buffer, LaunchConfig, Queue, QueueOptions, Space, Stream};
use cuda_copy_tests::{Env, kernels, register};

use super::products::{Case, Placement};
use super::support::*;

const BUDGET: usize = MIB;
const DEFAULT_RETIRE_BUDGET: usize = 128 * MIB;

/// Repeats `step` behind a stream that is kept slow, and checks the pools as it goes: a million
/// times on a GPU, and fewer on the simulator, whose streams are as slow as can be anyway.
fn flood(
    env: &Env,
    retire_budget: usize,
    step: impl Fn(&Queue, &Buffer<u8>, &[u8]) -> Result<()>,
) -> Result<()> {
    let (device, values) = (env.device(), noise::<u8>(1, 4096));
    let queue = QueueOptions::new().staging_cap(BUDGET).open(&device)?;
    let resident = queue.upload(&values)?;
    let spin = kernels::load(&device)?.kernel(kernels::SPIN)?;
    let pools = [Space::Device, Space::Pinned].map(|space| device.pool(space));
    for pool in &pools {
        pool.set_retire_budget(retire_budget);
        pool.trim()?;
    }
    let before = [pools[0].usage()?, pools[1].usage()?];
    let outcome = (0..if env.sim().is_some() { 30 } else { 1000 }).try_for_each(|round| {
        if round % 20 == 0 {
            // SAFETY: the kernel takes a time in nanoseconds.
            unsafe { queue.launch(&spin, LaunchConfig::new(1, 1), 20_000_000_u64) }?;
        }
        (0..1000).try_for_each(|_| step(&queue, &resident, &values))?;
        // The driver's pool grows in steps of 32 MiB, and so may ours if it is large already.
        let room = if env.sim().is_some() {
            4 * BUDGET
        } else {
            64 * MIB
        };
        for (pool, before) in pools.iter().zip(&before) {
            let now = pool.usage()?;
            // A queue keeps a few small staging slots.
            assert!(now.live <= before.live + (64 << 10), "{now:?}");
            assert!(
                now.retired <= before.retired + BUDGET + 4 * values.len(),
                "{now:?}"
            );
            assert!(
                now.reserved <= before.reserved + room,
                "{before:?} became {now:?}"
            );
        }
        anyhow::Ok(())
    });
    pools
        .iter()
        .for_each(|pool| pool.set_retire_budget(DEFAULT_RETIRE_BUDGET));
    same(&queue.to_vec(&resident)?, &values);
    outcome
}

fn a_flood_of_uploads_stays_within_the_budgets(env: &Env) -> Result<()> {
    // The staging cap has to do it alone.
    flood(env, DEFAULT_RETIRE_BUDGET, |queue, _, values| {
        Ok(queue.upload(values).map(drop)?)
    })
}

fn a_flood_of_dropped_downloads_stays_within_the_budgets(env: &Env) -> Result<()> {
    flood(env, BUDGET, |queue, resident, _| {
        Ok(queue.download(resident).map(drop)?)
    })
}

fn uploads_far_ahead_of_their_kernels_stay_within_the_budget(env: &Env) -> Result<()> {
    let (queue, pool) = (Queue::new(&env.device())?, env.device().pool(Space::Device));
    pool.set_retire_budget(4 * MIB);
    let (values, mut output) = (noise::<u32>(1, LARGE), queue.alloc(16)?);
    for step in 0..100 {
        add(&queue, &mut output, &queue.upload(&values)?, step)?;
        assert!(pool.usage()?.retired <= 5 * MIB);
    }
    same(&queue.to_vec(&output)?, &plus(&values[..16], 99));
    let peak = env
        .sim()
        .unwrap()
        .usage()
        .peak_bytes(cuda_copy::Space::Device);
    assert!(peak <= 8 * MIB, "{peak} bytes were taken");
    Ok(())
}

fn a_steady_loop_makes_no_pinning_or_freeing_call(env: &Env) -> Result<()> {
    let (sim, queue, values) = (env.expect_sim(), warm_queue(env)?, noise::<u32>(1, LARGE));
    let case = |count| Case::new(count, [2; 3], Placement::Scattered).upload::<f32, f32>(&queue);
    let mut batches = [case(8)?, case(300)?];
    let mut step = || {
        let mut buffer = queue.upload(&values)?;
        queue.write_many(&mut buffer, (0..100).map(|i| (100 * i, &values[..10])))?;
        for batch in &mut batches {
            batch.multiply(&queue)?;
        }
        let stacked = stack(&queue, &[&buffer, &buffer], 100)?;
        drop(queue.download(&stacked)?);
        queue.to_vec(&buffer).map(drop).map_err(anyhow::Error::from)
    };
    let state = || {
        let made = [
            "cuStreamCreateWithPriority",
            "cublasCreate_v2",
            "cuModuleLoadDataEx",
        ];
        (costly_calls(sim), made.map(|name| sim.calls_to(name)))
    };
    (0..3).try_for_each(|_| step())?;
    let warm = state();
    (0..100).try_for_each(|_| step())?;
    assert_eq!(state(), warm);
    assert!(sim.usage().events() < 500, "{:?}", sim.usage());
    Ok(())
}

fn pointer_tables_reuse_their_storage(env: &Env) -> Result<()> {
    let (sim, queue) = (env.expect_sim(), Queue::new(&env.device())?);
    let mut batch = Case::new(200, [1; 3], Placement::Scattered).upload::<f32, f32>(&queue)?;
    batch.multiply(&queue)?.wait()?;
    let warm = costly_calls(sim);
    // Together, these tables are larger than the pinned pool.
    let rounds = env.device().pool(Space::Pinned).usage()?.reserved / (200 * 24) + 10;
    (0..rounds).try_for_each(|_| anyhow::Ok(batch.multiply(&queue)?.wait()?))?;
    assert_eq!(costly_calls(sim), warm);
    Ok(())
}

/// Fills the cap of `first`, which is held, and has another thread write once more through `second`.
/// That thread must wait, and `meanwhile` runs while it does.
fn stalled(
    env: &Env,
    first: &Queue,
    second: &Queue,
    meanwhile: impl Fn() -> Result<()>,
) -> Result<()> {
    let (sim, values) = (env.expect_sim(), noise::<u8>(1, 4 * MIB));
    let (mut full, mut extra) = (first.alloc(4 * MIB)?, second.alloc(MIB)?);
    let hold = hold_buffer(env, &mut full)?;
    first.write(&mut full, &values)?;
    thread::scope(|scope| {
        let writer = scope.spawn(|| second.write(&mut extra, &values[..MIB]));
        until(|| writer.is_finished() || sim.usage().blocked_threads() == 1);
        meanwhile()?;
        assert!(
            !writer.is_finished(),
            "the cap did not hold the writer back"
        );
        drop(hold);
        anyhow::Ok(writer.join().unwrap()?)
    })?;
    same(&first.to_vec(&full)?, &values);
    same(&first.to_vec(&extra)?, &values[..MIB]);
    Ok(())
}

fn a_stalled_queue_starves_no_other(env: &Env) -> Result<()> {
    let open = || {
        QueueOptions::new()
            .staging_cap(4 * MIB)
            .workers(2)
            .open(&env.device())
    };
    let (stuck, free, values) = (open()?, open()?, noise::<u8>(2, 12 * MIB));
    stalled(env, &stuck, &stuck, || {
        same(&free.to_vec(&free.upload(&values)?)?, &values);
        Ok(())
    })
}

fn queues_over_foreign_streams_share_one_cap(env: &Env) -> Result<()> {
    let over = || {
        Stream::new(&env.device())
            .map(|stream| QueueOptions::new().staging_cap(4 * MIB).over(&stream))
    };
    stalled(env, &over()?, &over()?, || Ok(()))
}

register! {
    long: [
        a_flood_of_uploads_stays_within_the_budgets,
        a_flood_of_dropped_downloads_stays_within_the_budgets,
    ],
    sim: [
        uploads_far_ahead_of_their_kernels_stay_within_the_budget,
        a_steady_loop_makes_no_pinning_or_freeing_call,
        pointer_tables_reuse_their_storage,
        a_stalled_queue_starves_no_other,
        queues_over_foreign_streams_share_one_cap,
    ],
}
