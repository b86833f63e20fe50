//! Threads, queues, graphs, futures and random sizes together, for as long as is asked.
//!
//! `CUDA_TEST_SOAK_SECONDS` makes it go on, and then the memory of the whole process is judged too.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cuda_copy::Queue;
use cuda_copy_tests::raw::{Primary, check};
use cuda_copy_tests::threads::block_on;
use cuda_copy_tests::{Env, register};
use fastrand::Rng;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

use crate::model::program::program;
use crate::model::setting;
use crate::model::world::{Machine, World};
use crate::queue::support::*;

const PROGRAMS: usize = 3;

/// Sends a random size up, and awaits its copy.
fn serve(queue: &Queue, seed: u64) -> Result<()> {
    let mut rng = Rng::with_seed(seed);
    for _ in 0..8 {
        let most = 1 << rng.usize(..23);
        let values = noise::<u8>(rng.usize(..), rng.usize(..most));
        let download = queue.download(&queue.upload(&values)?)?;
        same(&block_on(download)?, &values);
    }
    Ok(())
}

fn resident_bytes() -> Result<usize> {
    let text = std::fs::read_to_string("/proc/self/statm")?;
    Ok(text
        .split(' ')
        .nth(1)
        .context("no second field")?
        .parse::<usize>()?
        * cuda_copy_tests::heap::page_size())
}

fn a_soak_ends_with_right_bytes_and_flat_memory(env: &Env) -> Result<()> {
    let (seconds, start) = (
        u64::from(setting("CUDA_TEST_SOAK_SECONDS", 0)?),
        Instant::now(),
    );
    let (machine, mut runner) = (Machine::open(&env.platform())?, TestRunner::deterministic());
    let (server, pools) = (warm_queue(env)?, SPACES.map(|it| env.device().pool(it)));
    let mut history = Vec::new();
    while history.len() < 4 || start.elapsed().as_secs() < seconds {
        let programs = proptest::collection::vec(program(), PROGRAMS)
            .new_tree(&mut runner)
            .expect("programs")
            .current();
        let (setup, round) = (programs[0].setup.clone(), history.len() as u64);
        let lanes = World::new(machine.clone(), &setup)?.around.lanes;
        in_parallel(
            (0..).zip(programs.into_iter().map(Some).chain([None, None])),
            |(id, program)| {
                let Some(mut program) = program else {
                    return serve(&server, 2 * round + id);
                };
                // One leaks on purpose, one hides growth, and one expects an idle queue after its wait.
                program
                    .steps
                    .retain(|step| !["forget", "trim", "synchronize"].contains(&step.op.name));
                let mut world = World::new(machine.clone(), &setup)?;
                world.around.lanes = lanes.clone();
                crate::model::run(&mut world, &program)
            },
        )
        .with_context(|| format!("round {round}"))?;
        drop(lanes);
        server.synchronize()?;
        let mut reserved = 0;
        for pool in &pools {
            let usage = pool.usage()?;
            // The server keeps a few staging slots.
            ensure!(usage.live <= MIB, "round {round}: {usage:?}");
            reserved += usage.reserved;
        }
        history.push([reserved, if seconds > 0 { resident_bytes()? } else { 0 }]);
    }
    drop((server, machine));
    // The dropped queues may have work left, and a trim spares its memory.
    // SAFETY: the call takes no arguments.
    Primary::retain(env.libraries())?.with(|driver| check(unsafe { driver.cuCtxSynchronize() }))?;
    // A pool keeps what it has needed at the worst moment so far. None of that may be stuck in it.
    for pool in &pools {
        pool.trim()?;
        let usage = pool.usage()?;
        ensure!(usage.reserved == 0, "after a trim: {usage:?}");
    }
    let (early, late) = history.split_at(history.len() / 2);
    for (index, name) in ["the pools", "the process"]
        .into_iter()
        .enumerate()
        .filter(|_| seconds > 0)
    {
        let [early, late] =
            [early, late].map(|half| half.iter().map(|it| it[index]).max().unwrap_or(0));
        println!(
            "{} rounds; {name}: at most {} MiB, and then {}",
            history.len(),
            early / MIB,
            late / MIB
        );
        ensure!(
            late <= early + early / 10 + 32 * MIB,
            "the memory of {name} grows"
        );
    }
    Ok(())
}

fn a_soak_through_cublas_does_too(env: &Env) -> Result<()> {
    a_soak_ends_with_right_bytes_and_flat_memory(env.through_cublas())
}

register! {
    alone: [a_soak_ends_with_right_bytes_and_flat_memory, a_soak_through_cublas_does_too],
}
