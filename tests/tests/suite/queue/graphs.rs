//! What a replay does, and how it is ordered.

use std::sync::mpsc::channel;
use std::sync::{Barrier, Mutex};
use std::thread;

use anyhow::Result;
use cuda_copy::{Buffer, Extent, Graph, Pitch, Queue, QueueOptions, Space, Stream};
use cuda_copy_tests::raw::check;
use cuda_copy_tests::{Env, kernels, register};
use cuda_sim::Profile;

use super::support::*;

fn a_capture_runs_nothing_and_each_replay_reads_its_input_anew(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (mut input, mut calls) = (queue.zeros::<u32>(100)?, queue.zeros::<u32>(1)?);
    let (graph, output) = queue.capture(|q| {
        let (mut middle, mut output) = (q.alloc(100)?, q.alloc(100)?);
        add(q, &mut middle, &input, 1)?;
        add(q, &mut output, &middle, 2)?;
        bump(q, &mut calls, 1)?;
        anyhow::Ok(output)
    })?;
    assert_eq!(queue.to_vec(&calls)?, [0]);
    for round in 1..4 {
        let values = noise(round, 100);
        queue.write(&mut input, &values)?;
        queue.replay(&graph)?;
        same(&queue.to_vec(&output)?, &plus(&values, 3));
        assert_eq!(queue.to_vec(&calls)?, [round as u32]);
    }
    let (nothing, ()) = queue.capture(|_| anyhow::Ok(()))?;
    Ok(queue.replay(&nothing)?.wait()?)
}

/// One of every call that moves bytes. It returns what it has made.
fn every_transfer(queue: &Queue, data: &mut Buffer<u32>) -> Result<Vec<Buffer<u32>>> {
    let mut made = queue.upload_many([&noise::<u32>(1, 70), &noise(2, 3)])?;
    made.push(queue.upload(&noise(3, 2 * LARGE))?);
    made.push(queue.zeros(5)?);
    made.push(queue.upload_with(LARGE, |offset, chunk: &mut [u32]| {
        (chunk.iter_mut().zip(offset..)).for_each(|(value, index)| *value = index as u32);
        cuda_copy::Result::<()>::Ok(())
    })?);
    queue.write(data.slice_mut(..50)?, &noise(4, 50))?;
    let pieces = noise::<u32>(5, 200);
    queue.write_many(&mut *data, (100..).step_by(3).zip(pieces.chunks(2)))?;
    queue.fill(data.slice_mut(500..512)?.cast()?, [1_u32, 2, 3])?;
    queue.copy(data.slice_mut(600..670)?, &made[0])?;
    queue.stream().copy_within(&mut *data, 610, 600..700)?;
    let targets = data.slice_mut(1000..1400)?.chunks(4)?.step_by(2);
    queue.copy_many(targets.zip(made[2].as_slice().chunks(4)?))?;
    let pairs = shuffled(6, 64).into_iter().enumerate();
    queue.copy_blocks(data.slice_mut(2000..)?, &made[2], 8, pairs.clone())?;
    queue.copy_blocks_within(data.slice_mut(2000..)?, 16, pairs)?;
    let (to, from, extent) = (Pitch::new(9), Pitch::new(20), Extent::new(5, 7));
    queue.copy_pitched(data.slice_mut(3500..)?, to, &made[4], from, extent)?;
    made.push(stack(queue, &[&made[0], data], 60)?);
    made.extend(
        queue
            .copy_to(Space::Device, &*data)?
            .into_parts(&[96, 4000])?,
    );
    Ok(made)
}

fn every_transfer_replays_as_it_runs(env: &Env) -> Result<()> {
    for options in [
        QueueOptions::new(),
        miniature().chunk_size(MIB).staging_cap(MIB),
    ] {
        let queue = options.open(&env.device())?;
        let (mut eager, mut data) = (queue.alloc(4096)?, queue.alloc(4096)?);
        let (graph, made) = queue.capture(|q| every_transfer(q, &mut data))?;
        for round in 0..2 {
            queue.write(&mut eager, &noise(round, 4096))?;
            queue.copy(&mut data, &eager)?;
            let expected = every_transfer(&queue, &mut eager)?;
            queue.replay(&graph)?;
            for (found, expected) in made
                .iter()
                .chain([&data])
                .zip(expected.iter().chain([&eager]))
            {
                same(&queue.to_vec(found)?, &queue.to_vec(expected)?);
            }
        }
    }
    Ok(())
}

fn transfers_replay_on_every_profile(_: &Env) -> Result<()> {
    (Profile::ALL.iter())
        .try_for_each(|&it| on(it, |env, _| every_transfer_replays_as_it_runs(env)))
}

fn a_graph_uses_a_peers_memory(_: &Env) -> Result<()> {
    on(Profile::TwoGpus, |env, sim| {
        let (near, far) = (Queue::new(&env.device())?, Queue::new(&sim.device(1)?)?);
        near.device().enable_peer_access(far.device())?;
        let mut theirs = far.zeros::<u32>(4)?;
        let (graph, ours) = near.capture(|q| q.copy_to(Space::Device, &theirs))?;
        far.fill(&mut theirs, 7)?;
        near.replay(&graph)?;
        far.fill(&mut theirs, 8)?;
        assert_eq!(near.to_vec(&ours)?, [7; 4]);
        invalid(far.replay(&graph), &["captured on device 0", "device 1"]);
        Ok(())
    })
}

fn a_users_own_operation_is_captured(env: &Env) -> Result<()> {
    let (queue, libraries) = (Queue::new(&env.device())?, env.libraries());
    let mut data = queue.zeros::<u32>(8)?;
    let (graph, _) = queue.capture(|q| {
        let mut operation = q.stream().operation();
        let address = operation.write(&mut data)?;
        // SAFETY: the operation writes these eight words.
        operation.submit(|it| unsafe {
            check(
                libraries
                    .driver()?
                    .cuMemsetD32Async(address, 9, 8, it.as_raw()),
            )
        })
    })?;
    assert_eq!(queue.to_vec(&data)?, [0; 8]);
    queue.replay(&graph)?;
    assert_eq!(queue.to_vec(&data)?, [9; 8]);
    Ok(())
}

fn a_queue_over_the_capturing_stream_records_too(env: &Env) -> Result<()> {
    let stream = Stream::new(&env.device())?;
    let (graph, output) = stream.capture(|it| Queue::from_stream(it).upload(&[1_u8, 2]))?;
    stream.replay(&graph)?;
    assert_eq!(Queue::from_stream(&stream).to_vec(&output)?, [1, 2]);
    Ok(())
}

/// The first hazard: each call's table and dims are gone from the host long before any replay.
fn pointer_tables_outlive_the_function_that_captured_them(env: &Env) -> Result<()> {
    const LEN: usize = 1024;
    let queue = warm_queue(env)?;
    load_kernels(&queue)?;
    let values = Vec::from_iter((0..32).map(|seed| noise::<u32>(seed, LEN)));
    let inputs = values.iter().map(|values| queue.upload(values));
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    let picks = |call: usize| shuffled(call, 32).into_iter().take(2 + call % 5);
    let call = |q: &Queue, call| {
        let parts = Vec::from_iter(picks(call).map(|i| &inputs[i]));
        stack(q, &parts, LEN - call)
    };

    let hold = env.hold(queue.stream());
    let (graph, outputs) =
        queue.capture(|q| (0..100).map(|it| call(q, it)).collect::<Result<Vec<_>>>())?;
    drop(inputs);
    pending(env, &queue.replay(&graph)?);
    drop(hold);
    // Staging and dropped memory are used again before the second replay.
    queue.synchronize()?;
    (0..200).try_for_each(|_| queue.upload(&[!0_u32; LEN]).map(drop))?;
    queue.replay(&graph)?;
    for (call, output) in outputs.iter().enumerate() {
        let expected = Vec::from_iter(picks(call).map(|i| &values[i][..LEN - call]));
        same(&queue.to_vec(output)?, &expected.concat());
    }
    Ok(())
}

fn a_replay_is_ordered_against_other_queues(env: &Env) -> Result<()> {
    let [before, queue, after] = [warm_queue(env)?, warm_queue(env)?, warm_queue(env)?];
    load_kernels(&queue)?;
    let (mut input, mut old) = (queue.zeros::<u32>(LARGE)?, queue.alloc::<u32>(LARGE)?);
    let (graph, mut output) = after.capture(|q| {
        let mut output = q.alloc(LARGE)?;
        add(q, &mut output, &input, 1).map(|_| output)
    })?;
    queue.fill(&mut output, 50)?;
    let hold = env.hold(before.stream());
    before.fill(&mut input, 10)?;
    before.copy(&mut old, &output)?;
    pending(env, &queue.replay(&graph)?);
    after.fill(&mut input, 20)?;
    let first = after.copy_to(Space::Device, &output)?;
    before.replay(&graph)?;
    drop(hold);
    for (buffer, value) in [(&old, 50), (&first, 11), (&output, 21)] {
        same(&after.to_vec(buffer)?, &vec![value; LARGE]);
    }
    Ok(())
}

fn threads_replay_beside_eager_calls(env: &Env) -> Result<()> {
    const ROUNDS: u32 = 150;
    let queue = Queue::new(&env.device())?;
    let (mut first, mut second) = (queue.zeros::<u32>(256)?, queue.zeros::<u32>(256)?);
    let mut capture = |addend| -> Result<Graph> {
        let both = |q: &Queue| bump(q, &mut first, addend).and(bump(q, &mut second, addend));
        Ok(queue.capture(both)?.0)
    };
    let (graphs, start) = ([capture(1)?, capture(1000)?], Barrier::new(6));
    let first = Mutex::new(first);
    in_parallel(0..6, |id| {
        let queue = Queue::new(queue.device())?;
        start.wait();
        for _ in 0..ROUNDS {
            match id {
                0..4 => _ = queue.replay(&graphs[id % 2])?,
                4 => _ = bump(&queue, &mut first.lock().unwrap(), 1_000_000)?,
                _ => {
                    let seen = queue.to_vec(&second)?;
                    same(&seen, &[seen[0]; 256]);
                }
            }
        }
        Ok(())
    })?;
    same(&queue.to_vec(&second)?, &[2002 * ROUNDS; 256]);
    same(
        &queue.to_vec(&first.into_inner()?)?,
        &[1_002_002 * ROUNDS; 256],
    );
    Ok(())
}

fn a_replay_waits_for_an_operation_that_is_being_enqueued(env: &Env) -> Result<()> {
    let (queue, other) = (Queue::new(&env.device())?, Queue::new(&env.device())?);
    let (mut data, mut seen) = (queue.zeros::<u32>(LARGE)?, queue.alloc::<u32>(LARGE)?);
    let (graph, _) = queue.capture(|q| q.fill(&mut data, 1))?;
    let (libraries, (start, started)) = (env.libraries(), channel());
    thread::scope(|scope| {
        let (other, graph) = (&other, &graph);
        let replayer = scope.spawn(move || anyhow::Ok((started.recv()?, other.replay(graph)?)));
        let mut operation = queue.stream().operation();
        let (to, from) = (operation.write(&mut seen)?, operation.read(&data)?);
        operation.submit(|it| {
            start.send(())?;
            // Calls share the guard. They also give the replay every chance to get ahead.
            for _ in 0..200 {
                assert_eq!(queue.to_vec(data.slice(..1)?)?, [0]);
                thread::yield_now();
            }
            // SAFETY: the operation names both buffers, which are this long.
            check(unsafe {
                libraries
                    .driver()?
                    .cuMemcpyAsync(to, from, MIB, it.as_raw())
            })
        })?;
        replayer.join().unwrap().map(drop)
    })?;
    same(&queue.to_vec(&seen)?, &vec![0; LARGE]);
    same(&queue.to_vec(&data)?, &vec![1; LARGE]);
    Ok(())
}

fn a_graph_keeps_its_kernels_loaded(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let mut data = queue.upload(&[1_u32, 2, 3])?;
    let (graph, _) = queue.capture(|q| {
        let kernel = kernels::load(q.device())?.kernel(kernels::REVERSE_SHARED)?;
        let config = cuda_copy::LaunchConfig::new(1, 32).shared_memory(64 << 10);
        // SAFETY: the kernel takes an array and its length.
        unsafe { q.launch(&kernel, config, (&mut data, 3_u32)) }
    })?;
    queue.device().pool(Space::Device).trim()?;
    queue.replay(&graph)?;
    assert_eq!(queue.to_vec(&data)?, [3, 2, 1]);
    Ok(())
}

fn a_trim_spares_the_kernels_of_a_dropped_graph_in_flight(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let mut data = queue.zeros::<u32>(1)?;
    let (graph, ()) = queue.capture(|q| {
        let kernel = kernels::load(q.device())?.kernel(kernels::SPIN_THEN_ADD)?;
        for _ in 0..3 {
            let arguments = (&mut data, 1_u64, 1_u32, 20_000_000_u64);
            // SAFETY: the arguments are the kernel's, and the array has one word.
            unsafe { q.launch(&kernel, cuda_copy::LaunchConfig::new(1, 1), arguments) }?;
        }
        anyhow::Ok(())
    })?;
    queue.replay(&graph)?;
    drop(graph);
    queue.device().pool(Space::Device).trim()?;
    assert_eq!(queue.to_vec(&data)?, [3]);
    Ok(())
}

fn a_large_constant_waits_for_no_kernel(env: &Env) -> Result<()> {
    let queue = QueueOptions::new()
        .staging_cap(2 * MIB)
        .open(&env.device())?;
    warm_queue(env)?;
    let values = noise::<u32>(1, 8 * LARGE);
    let hold = env.hold(queue.stream());
    let (graph, buffer) = queue.capture(|q| q.upload(&values))?;
    drop(hold);
    queue.replay(&graph)?;
    same(&queue.to_vec(&buffer)?, &values);
    Ok(())
}

/// With a memset node for each fill, the driver would make the third replay wait.
fn long_replays_do_not_wait_behind_a_busy_stream(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    let mut count = queue.zeros::<u32>(1)?;
    let (graph, _) = queue.capture(|q| {
        (0..500).try_for_each(|_| q.zeros::<u32>(64).map(drop))?;
        bump(q, &mut count, 1)
    })?;
    queue.replay(&graph)?.wait()?;
    let hold = env.hold(queue.stream());
    (0..20).try_for_each(|_| queue.replay(&graph).map(drop))?;
    pending(env, &queue.fence()?);
    drop(hold);
    assert_eq!(queue.to_vec(&count)?, [21]);
    Ok(())
}

fn a_fill_stays_on_the_thread_that_captures_or_submits(env: &Env) -> Result<()> {
    let options = QueueOptions::new().workers(3).large_from(0);
    let (queue, here) = (options.open(&env.device())?, thread::current().id());
    let fill = |q: &Queue| {
        q.upload_with(16 * MIB, |_, chunk: &mut [u8]| {
            chunk.fill(1);
            assert_eq!(thread::current().id(), here);
            q.zeros::<u8>(1).map(drop)
        })
    };
    queue.capture(|q| {
        assert!(q.stream().is_recording() && !queue.stream().is_recording());
        fill(q)
    })?;
    queue
        .stream()
        .operation()
        .submit(|_| fill(&queue).map(drop))?;
    Ok(())
}

register! {
    both: [
        a_fill_stays_on_the_thread_that_captures_or_submits,
        a_capture_runs_nothing_and_each_replay_reads_its_input_anew,
        every_transfer_replays_as_it_runs,
        a_users_own_operation_is_captured,
        a_queue_over_the_capturing_stream_records_too,
        threads_replay_beside_eager_calls,
        a_replay_waits_for_an_operation_that_is_being_enqueued,
    ],
    alone: [
        a_graph_keeps_its_kernels_loaded,
        a_trim_spares_the_kernels_of_a_dropped_graph_in_flight,
    ],
    held: [
        long_replays_do_not_wait_behind_a_busy_stream,
        a_large_constant_waits_for_no_kernel,
        pointer_tables_outlive_the_function_that_captured_them,
        a_replay_is_ordered_against_other_queues,
    ],
    sim: [transfers_replay_on_every_profile, a_graph_uses_a_peers_memory],
}
