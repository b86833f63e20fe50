//! The memory that a graph holds: how much, and for how long.

use std::any::Any;

use anyhow::Result;
use cuda_copy::{Buffer, Error, Graph, Queue, Space};
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::{Failure, Profile, Sim};

use fastrand::Rng;

use super::support::*;

fn live(env: &Env) -> Result<usize> {
    Ok(env.device().pool(Space::Device).usage()?.live)
}

fn a_graph_its_buffers_and_its_queue_are_dropped_in_any_order_in_flight(env: &Env) -> Result<()> {
    let reader = warm_queue(env)?;
    load_kernels(&reader)?;
    let before = live(env)?;
    for seed in 0..12 {
        let queue = Queue::new(&env.device())?;
        let (input, mut result) = (queue.zeros::<u32>(LARGE)?, reader.zeros::<u32>(LARGE)?);
        let mut early = Some(queue.zeros::<u32>(LARGE)?);
        let (graph, output) = queue.capture(|q| {
            let (mut temporary, mut output) = (q.alloc(LARGE)?, q.alloc(LARGE)?);
            let mut early = early.take().unwrap();
            add(q, &mut early, &input, 1)?;
            add(q, &mut temporary, &early, 2)?;
            q.write(temporary.slice_mut(..1)?, &[3])?;
            add(q, &mut output, &temporary, 4)?;
            add(q, &mut result, &output, 8).map(|_| output)
        })?;
        let runner = Queue::new(&env.device())?;
        let hold = env.hold(runner.stream());
        let fence = runner.replay(&graph)?;
        let mut all: Vec<Box<dyn Any>> = vec![Box::new(graph), Box::new(input), Box::new(output)];
        all.extend([queue, runner].map(|it| Box::new(it) as _));
        Rng::with_seed(seed).shuffle(&mut all);
        drop(all);
        // These would get the same memory, if it had been let go too early.
        let others = [(); 6].map(|()| place(&reader, Space::Device, &vec![!0_u32; LARGE]));
        pending(env, &fence);
        drop(hold);
        same(&reader.to_vec(&result)?, &vec![15; LARGE]);
        for other in others {
            same(&reader.to_vec(&other?)?, &vec![!0; LARGE]);
        }
    }
    assert_eq!(live(env)?, before);
    Ok(())
}

/// The memory of a graph that makes buffers of these sizes, and keeps the last `window` of them.
fn held_for(env: &Env, sizes: impl Iterator<Item = usize>, window: usize) -> Result<usize> {
    let (queue, before) = (Queue::new(&env.device())?, live(env)?);
    let (graph, ()) = queue.capture(|q| {
        let mut kept = Vec::new();
        for size in sizes {
            if kept.len() == window {
                kept.remove(0);
            }
            kept.push(q.zeros::<u8>(size)?);
        }
        anyhow::Ok(())
    })?;
    queue.replay(&graph)?.wait()?;
    Ok(live(env)? - before)
}

fn a_capture_reuses_what_it_has_dropped(env: &Env) -> Result<()> {
    const KIB: usize = 1024;
    assert_eq!(held_for(env, [64 * KIB; 500].into_iter(), 2)?, 128 * KIB);
    // Smaller ones share a larger one's memory, which then is whole again.
    let sizes = [256, 64, 64, 64, 64, 256].map(|size| size * KIB);
    assert_eq!(held_for(env, sizes.into_iter(), 1)?, 256 * KIB);
    assert!(held_for(env, (1..=200).map(|it| it * KIB), 1)? <= 4 * 200 * KIB);
    assert_eq!(
        held_for(env, (1..=16).rev().map(|it| it * KIB), 1)?,
        16 * KIB
    );
    for seed in 0..8 {
        let mut rng = Rng::with_seed(seed);
        let sizes = Vec::from_iter((0..300).map(|_| 256 << rng.usize(..10)));
        let peak = sizes.windows(5).map(|it| it.iter().sum::<usize>()).max();
        assert!(held_for(env, sizes.iter().copied(), 5)? <= 2 * peak.unwrap());
    }
    Ok(())
}

fn temporaries_never_overlap(env: &Env) -> Result<()> {
    let (queue, mut rng) = (Queue::new(&env.device())?, Rng::with_seed(1));
    let (graph, kept) = queue.capture(|q| {
        let mut kept = Vec::<(Buffer<u32>, u32)>::new();
        for tag in 0..400 {
            let mut buffer = q.alloc(rng.usize(1..16) << rng.usize(..8))?;
            q.fill(&mut buffer, tag)?;
            kept.push((buffer, tag));
            while !kept.is_empty() && rng.u8(..100) < 45 {
                let dropped = kept.swap_remove(rng.usize(..kept.len()));
                if tag % 50 == 0 {
                    on_another_thread(|| drop(dropped));
                }
            }
        }
        anyhow::Ok(kept)
    })?;
    queue.replay(&graph)?;
    drop(graph);
    assert!(kept.len() > 20);
    for (buffer, tag) in kept {
        same(&queue.to_vec(&buffer)?, &vec![tag; buffer.len()]);
    }
    Ok(())
}

/// A graph that makes temporaries of `len` words, each from the one before, and sets `sum` to four times that.
fn staged(queue: &Queue, len: usize, sum: &mut Buffer<u32>) -> Result<Graph> {
    let record = |q: &Queue| {
        let mut stage = q.zeros::<u32>(len)?;
        for _ in 0..4 {
            let mut next = q.alloc(len)?;
            add(q, &mut next, &stage, len as u32)?;
            stage = next;
        }
        anyhow::Ok(q.copy(&mut *sum, stage.slice(len - 1..)?)?)
    };
    Ok(queue.capture(record)?.0)
}

fn a_queues_graphs_share_their_temporaries(env: &Env) -> Result<()> {
    const LARGEST: usize = 67 * 1024;
    let (queue, other) = (Queue::new(&env.device())?, Queue::new(&env.device())?);
    let sums = (0..67).map(|_| queue.zeros::<u32>(1));
    let mut sums = sums.collect::<Result<Vec<_>, _>>()?;
    let (before, alone) = (live(env)?, 2 * 4 * LARGEST);
    let rising = Vec::from_iter((1..=67).map(|it| it * 1024));
    let falling = Vec::from_iter(rising.iter().copied().rev());
    let mixed = Vec::from_iter(shuffled(1, 67).into_iter().map(|it| rising[it]));
    for (lens, most) in [(falling, alone), (rising, 3 * alone), (mixed, 3 * alone)] {
        let graphs = (lens.iter().zip(&mut sums)).map(|(&len, sum)| staged(&queue, len, sum));
        let graphs = graphs.collect::<Result<Vec<_>>>()?;
        let held = live(env)? - before;
        assert!(held <= most, "{held} bytes, for {alone}");
        // The simulator reports it if two use the memory at once.
        for (graph, queue) in graphs.iter().zip([&queue, &other].iter().cycle()) {
            queue.replay(graph)?;
        }
        drop(graphs);
        assert_eq!(live(env)?, before);
        for (len, sum) in lens.iter().zip(&sums) {
            assert_eq!(queue.to_vec(sum)?, [4 * *len as u32]);
        }
    }
    Ok(())
}

fn stages_that_double_hold_three_times_their_peak_at_most(env: &Env) -> Result<()> {
    const PEAK: usize = 4 * MIB;
    let (queue, before) = (Queue::new(&env.device())?, live(env)?);
    let (_graph, ()) =
        queue.capture(|q| (0..8).try_for_each(|it| stage(q, 128 >> it, PEAK / (128 >> it))))?;
    assert!(live(env)? - before <= 3 * PEAK);
    Ok(())
}

/// Has `count` buffers of `size` bytes at once.
fn stage(q: &Queue, count: usize, size: usize) -> Result<(), Error> {
    let all = (0..count).map(|_| q.zeros::<u8>(size));
    all.collect::<Result<Vec<_>, _>>().map(drop)
}

fn a_buffer_that_outgrows_another_graphs_adds_twice_its_size_at_most(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let _many = queue.capture(|q| stage(q, 100, 10 * 1024))?;
    let before = live(env)?;
    let _one = queue.capture(|q| stage(q, 1, 11 * 1024))?;
    assert_eq!(live(env)? - before, 22 * 1024);
    Ok(())
}

fn an_output_that_outlives_its_graph_holds_only_itself(env: &Env) -> Result<()> {
    let (queue, before) = (Queue::new(&env.device())?, live(env)?);
    let (graph, output) = queue.capture(|q| {
        drop(q.zeros::<u8>(8 * MIB)?);
        q.upload(&[7_u8; MIB])
    })?;
    queue.replay(&graph)?;
    drop(graph);
    assert_eq!(live(env)? - before, MIB);
    same(&queue.to_vec(&output)?, &vec![7; MIB]);
    Ok(())
}

fn replays_take_turns_only_if_one_queue_captured_them(env: &Env) -> Result<()> {
    let [home, away, runner] = [warm_queue(env)?, warm_queue(env)?, warm_queue(env)?];
    let mut sums = [0; 3].map(|_| home.zeros::<u32>(1).unwrap());
    let [first, second, third] = &mut sums;
    let graphs = [
        staged(&home, 100, first)?,
        staged(&home, 50, second)?,
        staged(&away, 70, third)?,
    ];
    home.synchronize()?;
    let hold = env.hold(home.stream());
    home.replay(&graphs[0])?;
    away.replay(&graphs[2])?.wait()?;
    pending(env, &runner.replay(&graphs[1])?);
    drop(hold);
    assert_eq!(*runner.download_many(&sums)?.wait()?, [400, 200, 280]);
    Ok(())
}

fn a_new_capture_replaces_temporaries_that_are_lost(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let [mut first, mut second] = [queue.zeros::<u32>(1)?, queue.zeros::<u32>(1)?];
    let lost = staged(&queue, 100, &mut first)?;
    env.expect_sim().inject(Failure::next("cuEventRecord"));
    assert!(queue.replay(&lost).is_err());
    let graph = staged(&queue, 100, &mut second)?;
    queue.replay(&graph)?;
    assert_eq!(queue.to_vec(&second)?, [400]);
    Ok(())
}

fn square_of_ones(q: &Queue) -> cuda_copy::Result<Buffer<f32>> {
    let (a, mut c) = (q.upload(&[1.0_f32; 256])?, q.alloc::<f32>(256)?);
    let a = a.matrix(16, 16)?;
    q.gemm(1.0, a, a, 0.0, c.matrix_mut(16, 16)?).map(|_| c)
}

fn a_new_capture_replaces_a_workspace_that_is_lost(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let queue = Queue::new(&env.device())?;
    let (lost, _) = queue.capture(square_of_ones)?;
    env.expect_sim().inject(Failure::next("cuEventRecord"));
    assert!(queue.replay(&lost).is_err());
    assert!(
        queue
            .replay(&lost)
            .unwrap_err()
            .to_string()
            .contains("lost")
    );
    let (graph, output) = queue.capture(square_of_ones)?;
    queue.replay(&graph)?;
    assert_eq!(queue.to_vec(&output)?, [16.0; 256]);
    Ok(())
}

fn a_graphs_workspace_takes_the_room_of_dropped_foreign_memory(_: &Env) -> Result<()> {
    simulate(Sim::builder().device_memory(48 * MIB).build(), |env| {
        let env = env.through_cublas();
        let (queue, other) = (Queue::new(&env.device())?, Queue::new(&env.device())?);
        let (a, mut c) = (queue.zeros::<f32>(1)?, queue.alloc::<f32>(1)?);
        let owner = other.alloc::<u8>(40 * MIB)?;
        let address = other.stream().operation().read(owner.as_slice())?;
        // SAFETY: the owner keeps the memory, and nothing else uses it.
        let adopted =
            unsafe { Buffer::<u8>::from_raw(other.stream(), Space::Device, address, 1, owner) };
        let hold = env.hold(other.stream());
        let filled = other.fill(&mut adopted?, 1)?;
        drop(hold);
        filled.wait()?;
        let a = a.matrix(1, 1)?;
        let (graph, _) = queue.capture(|q| q.gemm(1.0, a, a, 0.0, c.matrix_mut(1, 1)?))?;
        Ok(queue.replay(&graph)?.wait()?)
    })
}

fn a_queues_graphs_share_one_workspace(_: &Env) -> Result<()> {
    const SQUARE: usize = 16 * 16 * 4;
    on(Profile::Cuda13, |env, sim| {
        let env = env.through_cublas();
        let queues = [Queue::new(&env.device())?, Queue::new(&env.device())?];
        let graphs = (0..32).map(|_| queues[0].capture(square_of_ones));
        let graphs: Vec<(Graph, Buffer<f32>)> = graphs.collect::<Result<_, _>>()?;
        let held = || sim.usage().live_bytes(Space::Device);
        assert_eq!(held(), 32 * 2 * SQUARE + 2 * SQUARE + 32 * MIB);
        assert_eq!(sim.usage().blas_handles(), 1);
        // The simulator reports it if two use the workspace at once.
        for ((graph, _), queue) in graphs.iter().zip(queues.iter().cycle()) {
            queue.replay(graph)?;
        }
        for (_, output) in graphs {
            assert_eq!(queues[1].to_vec(&output)?, [16.0; 256]);
        }
        env.device().pool(Space::Device).trim()?;
        assert_eq!((held(), sim.usage().graphs()), (0, 0));
        Ok(())
    })
}

fn a_held_buffer_is_not_cut_moved_or_given_away(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let mut data = queue.zeros::<u32>(4)?;
    let (graph, _) = queue.capture(|q| q.fill(&mut data, 1))?;
    let rejected = data.into_parts(&[2, 2]).unwrap_err();
    invalid(Err::<(), _>(rejected.error().clone()), &["a graph holds"]);
    let mut data = rejected.into_inner();
    for space in [Space::Pinned, Space::Managed] {
        invalid(
            queue.move_to(space, &mut data),
            &["a graph holds", "drop the graph"],
        );
    }
    queue.move_to(Space::Device, &mut data)?;
    queue.replay(&graph)?;
    drop(graph);
    let mut parts = data.into_parts(&[2, 2])?;
    assert_eq!(queue.to_vec(&parts[1])?, [1, 1]);

    let (graph, _) = queue.capture(|q| q.fill(&mut parts[0], 2))?;
    parts.truncate(1);
    let address = parts.remove(0).into_raw()?;
    queue.replay(&graph)?.wait()?;
    // SAFETY: the address is ours now, and holds two words.
    let given = unsafe { Buffer::<u32>::from_raw(queue.stream(), Space::Device, address, 2, ()) }?;
    assert_eq!(queue.to_vec(&given)?, [1, 1]);
    drop(given);
    let primary = cuda_copy_tests::raw::Primary::retain(env.libraries())?;
    // SAFETY: nothing uses the memory any more.
    primary.with(|driver| cuda_copy_tests::raw::check(unsafe { driver.cuMemFree_v2(address) }))
}

register! {
    both: [temporaries_never_overlap],
    alone: [
        a_capture_reuses_what_it_has_dropped,
        a_held_buffer_is_not_cut_moved_or_given_away,
        a_queues_graphs_share_their_temporaries,
        stages_that_double_hold_three_times_their_peak_at_most,
        a_buffer_that_outgrows_another_graphs_adds_twice_its_size_at_most,
        an_output_that_outlives_its_graph_holds_only_itself,
    ],
    held: [
        a_graph_its_buffers_and_its_queue_are_dropped_in_any_order_in_flight,
        replays_take_turns_only_if_one_queue_captured_them,
    ],
    sim: [
        a_queues_graphs_share_one_workspace,
        a_new_capture_replaces_a_workspace_that_is_lost,
        a_new_capture_replaces_temporaries_that_are_lost,
        a_graphs_workspace_takes_the_room_of_dropped_foreign_memory,
    ],
}
