//! Eight threads share one queue and its buffers.

use std::sync::{Mutex, mpsc};

use anyhow::{Context, Result, ensure};
use cuda_copy::{Buffer, LaunchConfig, Queue, QueueOptions, Space};
use cuda_copy_tests::threads::in_parallel;
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

use crate::model::program::program;
use crate::model::world::{Machine, World};
use crate::queue::support::{WAYS, on};

const THREADS: usize = 8;
const ROUNDS: u32 = 25;
const LEN: usize = 1024;

/// `LEN` words take four chunks, the workers and the copy streams, and overrun the staging cap.
fn crowded_queue(env: &Env) -> Result<Queue> {
    let options = QueueOptions::new().workers(2).large_from(1024);
    Ok(options
        .chunk_size(1024)
        .staging_cap(3072)
        .open(&env.device())?)
}

/// The shared queue for even threads, and a new one for odd threads.
fn shared_or_own(shared: &Queue, id: u32) -> Result<Queue> {
    Ok(match id % 2 {
        0 => shared.clone(),
        _ => Queue::new(shared.device())?,
    })
}

fn words(tag: u32) -> Vec<u32> {
    (tag << 16..).take(LEN).collect()
}

fn threads_write_parts_of_one_buffer(env: &Env) -> Result<()> {
    let shared = crowded_queue(env)?;
    let mut buffer = shared.alloc::<u32>(THREADS * LEN)?;
    in_parallel(
        (0..).zip(buffer.as_slice_mut().chunks(LEN)?),
        |(id, mut part)| {
            let queue = shared_or_own(&shared, id)?;
            for round in 0..ROUNDS {
                let tag = id * ROUNDS + round;
                queue.write(&mut part, &words(tag))?;
                if round % 5 == 0 {
                    ensure!(shared.to_vec(&part)? == words(tag));
                }
            }
            Ok(())
        },
    )?;
    let last_tags = (1..=THREADS as u32).map(|id| id * ROUNDS - 1);
    let found = Queue::new(shared.device())?.to_vec(&buffer)?;
    ensure!(found.into_iter().eq(last_tags.flat_map(words)));
    Ok(())
}

fn a_write_waits_for_the_reads_of_every_thread(env: &Env) -> Result<()> {
    let shared = crowded_queue(env)?;
    let (mut buffer, downloads) = (shared.alloc::<u32>(LEN)?, Mutex::new(Vec::new()));
    for round in 0..ROUNDS {
        shared.write(&mut buffer, &words(round))?;
        in_parallel(0..THREADS as u32, |id| {
            let download = shared_or_own(&shared, id)?.download(&buffer)?;
            downloads.lock().unwrap().push((round, download));
            Ok(())
        })?;
    }
    drop(buffer);
    for (round, download) in downloads.into_inner()? {
        ensure!(*download.wait()? == words(round), "round {round}");
    }
    Ok(())
}

fn threads_take_turns_at_one_counter(env: &Env) -> Result<()> {
    let (shared, machine) = (crowded_queue(env)?, Machine::open(&env.platform())?);
    let counters = Mutex::new(shared.zeros::<u32>(LEN)?);
    in_parallel(0..THREADS as u32, |id| {
        let queue = shared_or_own(&shared, id)?;
        for _ in 0..ROUNDS {
            let (mut next, mut counters) = (queue.alloc::<u32>(LEN)?, counters.lock().unwrap());
            let arguments = (&mut next, &*counters, 1_u32, LEN as u64);
            // SAFETY: these are the kernel's parameters, and both buffers have `LEN` elements.
            unsafe { queue.launch(&machine.kernels[0].add, LaunchConfig::new(4, 64), arguments) }?;
            *counters = next;
        }
        Ok(())
    })?;
    ensure!(shared.to_vec(&counters.into_inner()?)? == [THREADS as u32 * ROUNDS; LEN]);
    Ok(())
}

fn threads_on_one_queue_keep_their_own_pointer_tables(env: &Env) -> Result<()> {
    let queue = crowded_queue(env)?;
    let identity = queue.upload(&[1.0_f32, 0.0, 0.0, 1.0])?;
    in_parallel(0..THREADS as u32, |id| {
        let mut results = Vec::new();
        for round in 0..ROUNDS {
            let first = 12 * (id * ROUNDS + round);
            let values: Vec<_> = (first..first + 12).map(|value| value as f32).collect();
            let (a, mut c) = (queue.upload(&values)?, queue.alloc::<f32>(12)?);
            // In reverse, so that no stride describes the matrices.
            let (a, outputs) = (a.matrices(2, 2)?.rev(), c.matrices_mut(2, 2)?.rev());
            queue.gemm_batched(1.0, a, identity.matrices(2, 2)?, 0.0, outputs)?;
            results.push((c, values));
        }
        for (c, values) in results {
            ensure!(queue.to_vec(&c)? == values);
        }
        Ok(())
    })
}

fn buffers_travel_round_a_ring_of_threads(env: &Env) -> Result<()> {
    let shared = crowded_queue(env)?;
    let channels = (0..THREADS).map(|_| mpsc::channel::<(u32, Buffer<u32>)>());
    let (mut senders, receivers): (Vec<_>, Vec<_>) = channels.unzip();
    senders.rotate_left(1);
    in_parallel(
        (0..).zip(senders.into_iter().zip(receivers)),
        |(id, (next, inbox))| {
            let queue = shared_or_own(&shared, id)?;
            let mut parcel = (id, shared.upload(&words(id))?);
            for round in 0..ROUNDS {
                next.send(parcel)?;
                parcel = inbox.recv()?;
                let space = [Space::Pinned, Space::Device, Space::Managed][round as usize % 3];
                queue.move_to(space, &mut parcel.1)?;
            }
            ensure!(shared.to_vec(&parcel.1)? == words(parcel.0));
            Ok(())
        },
    )
}

fn threads_run_random_programs_on_shared_queues(env: &Env) -> Result<()> {
    let mut runner = TestRunner::deterministic();
    WAYS.iter()
        .try_for_each(|way| share_queues(way(env), &mut runner))
}

fn share_queues(env: &Env, runner: &mut TestRunner) -> Result<()> {
    let machine = Machine::open(&env.platform())?;
    let programs = proptest::collection::vec(program(), THREADS);
    let share = if env.sim().is_some() { 32 } else { 4 };
    for round in 0..crate::model::programs()?.div_ceil(share * THREADS as u32) {
        let programs = programs.new_tree(runner).expect("programs").current();
        let setup = programs[0].setup.clone();
        let lanes = World::new(machine.clone(), &setup)?.around.lanes;
        in_parallel((0..).zip(programs), |(id, mut program)| {
            // That step expects an idle queue after its wait.
            program.steps.retain(|step| step.op.name != "synchronize");
            let mut world = World::new(machine.clone(), &setup)?;
            world.around.lanes = lanes.clone();
            crate::model::run(&mut world, &program).with_context(|| format!("thread {id}"))
        })
        .with_context(|| format!("round {round}"))?;
    }
    Ok(())
}

fn random_programs_on_shared_queues_lose_no_wait(_: &Env) -> Result<()> {
    on(Profile::LostWaits, |env, _| {
        threads_run_random_programs_on_shared_queues(env)
    })
}

register! {
    both: [
        threads_write_parts_of_one_buffer,
        a_write_waits_for_the_reads_of_every_thread,
        threads_take_turns_at_one_counter,
        threads_on_one_queue_keep_their_own_pointer_tables,
        buffers_travel_round_a_ring_of_threads,
    ],
    sim: [random_programs_on_shared_queues_lose_no_wait],
    alone: [threads_run_random_programs_on_shared_queues],
}
