//! Which driver calls a batch becomes, and batches that are long.

use anyhow::Result;
use cuda_copy::{Buffer, Queue, QueueOptions, Space};
use cuda_copy_tests::heap::bytes_allocated;
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::Sim;

use super::support::*;

/// The launches, batch calls and plain copies that `body` makes.
fn calls_of<T>(env: &Env, body: impl FnOnce() -> cuda_copy::Result<T>) -> Result<[u64; 3]> {
    let sim = env.expect_sim();
    let count = || {
        [
            sim.calls_to("cuLaunchKernel"),
            batch_calls(sim),
            sim.calls_to("cuMemcpyAsync"),
        ]
    };
    let before = count();
    body()?;
    let after = count();
    Ok([0, 1, 2].map(|i| after[i] - before[i]))
}

fn many_small_copies_take_the_kernel_and_few_or_large_the_driver(env: &Env) -> Result<()> {
    let queue = Queue::from_stream(Queue::new(&env.device())?.stream());
    let mut dst = queue.alloc::<u8>(8 * MIB)?;
    let src = Buffer::zeros(queue.stream(), Space::Pinned, 8 * MIB)?;
    // A source that is still being written would take a plain copy first.
    queue.synchronize()?;
    let mut calls = |count: usize, len| {
        calls_of(env, || {
            queue.copy_blocks(&mut dst, &src, len, (0..count).rev().zip(0..))
        })
    };
    assert_eq!(calls(1000, 256)?, [1, 0, 0]);
    assert_eq!(calls(2, 256)?, [0, 1, 0]);
    assert_eq!(calls(8, MIB)?, [0, 1, 0]);
    env.device().allow_batch_copy(false);
    assert_eq!(calls(8, MIB)?, [0, 0, 8]);
    Ok(())
}

fn neighbours_become_one_copy_but_never_across_allocations(env: &Env) -> Result<()> {
    env.device().allow_batch_copy(false);
    let queue = QueueOptions::new()
        .kernel_from(usize::MAX)
        .open(&env.device())?;
    let values = noise::<u8>(1, 8192 * 64);
    let (mut dst, src) = (queue.zeros(values.len())?, queue.upload(&values)?);
    let blocks = || queue.copy_blocks(&mut dst, &src, 64, (0..8192).zip(0..));
    assert_eq!(calls_of(env, blocks)?, [0, 0, 1]);
    same(&queue.to_vec(&dst)?, &values);
    let pairs = dst
        .as_slice_mut()
        .chunks(64)?
        .zip(src.as_slice().chunks(64)?);
    assert_eq!(calls_of(env, || queue.copy_many(pairs))?, [0, 0, 1]);

    // Pinned buffers are cut from one slab, so these touch.
    let new = |_| Buffer::<u8>::new(queue.stream(), Space::Pinned, 256);
    let mut parts = (0..8).map(new).collect::<Result<Vec<_>, _>>()?;
    let address = |part| queue.stream().operation().read(part).unwrap();
    assert!(
        parts
            .windows(2)
            .any(|pair| address(&pair[0]) + 256 == address(&pair[1]))
    );
    let pairs = parts.iter_mut().zip(src.as_slice().chunks(256)?);
    assert_eq!(calls_of(env, || queue.copy_many(pairs))?, [0, 0, 8]);
    Ok(())
}

/// Reverses `count` words from pinned memory, a copy for each. Returns the bytes of host heap that
/// the call asked for. A simulator's own count too, unless it is `held` and so runs nothing meanwhile.
fn reverse(queue: &Queue, count: usize, held: Option<&Env>) -> Result<usize> {
    let mut values = noise::<u32>(1, count);
    let (mut dst, src) = (queue.zeros(count)?, place(queue, Space::Pinned, &values)?);
    let hold = held.map(|env| hold_buffer(env, &mut dst)).transpose()?;
    let pairs = dst
        .as_slice_mut()
        .chunks(1)?
        .rev()
        .zip(src.as_slice().chunks(1)?);
    let (heap, outcome) = bytes_allocated(|| queue.copy_many(pairs));
    drop(hold);
    outcome?;
    values.reverse();
    same(&queue.to_vec(&dst)?, &values);
    Ok(heap)
}

fn a_hundred_thousand_copies_are_right_by_kernel_batch_call_and_loop(env: &Env) -> Result<()> {
    reverse(&Queue::new(&env.device())?, 100_000, None)?;
    let queue = QueueOptions::new()
        .kernel_from(usize::MAX)
        .open(&env.device())?;
    reverse(&queue, 100_000, None)?;
    env.device().allow_batch_copy(false);
    let outcome = reverse(&queue, 100_000, None);
    env.device().allow_batch_copy(true);
    assert!(
        env.sim()
            .is_none_or(|sim| sim.calls_to("cuMemcpyAsync") >= 100_000)
    );
    outcome.map(drop)
}

fn ten_thousand_scattered_writes_come_back_by_download_many(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (values, slots) = (noise::<u32>(1, 10_000 * 64), shuffled(2, 20_000));
    let offsets = || slots[..10_000].iter().map(|slot| slot * 64);
    let mut buffer = queue.zeros(20_000 * 64)?;
    queue.write_many(&mut buffer, offsets().zip(values.chunks(64)))?;
    let rows = offsets().map(|at| buffer.slice(at..at + 64).unwrap());
    same(&queue.download_many(rows)?.wait()?, &values);
    Ok(())
}

fn calls_and_memory_grow_in_line_with_a_batch(_: &Env) -> Result<()> {
    let cost = |count| {
        let mut cost = [0; 4];
        simulate(Sim::new(), |env| {
            let queue = Queue::new(&env.device())?;
            // Loading the kernel would wait for the held stream.
            reverse(&queue, 1000, None)?;
            let heap = reverse(&queue, count, Some(env))?;
            let sim = env.expect_sim();
            let peak = |kind| sim.usage().peak_bytes(kind);
            cost = [
                sim.calls() as usize,
                peak(Space::Pinned),
                peak(Space::Device),
                heap,
            ];
            Ok(())
        })
        .map(|()| cost)
    };
    let (short, long) = (cost(100_000)?, cost(1_000_000)?);
    println!("calls, and pinned, device and heap bytes: {short:?}, then {long:?}");
    // Slabs, which a simulator takes from the heap, double: ten times the need may get twenty times the bytes.
    let most = [12, 20, 12, 20];
    assert!(
        (0..4).all(|i| long[i] <= most[i] * short[i]),
        "{short:?} grew to {long:?}"
    );
    assert!(long[0] < 10_000, "a million copies took {} calls", long[0]);
    Ok(())
}

register! {
    both: [ten_thousand_scattered_writes_come_back_by_download_many],
    alone: [a_hundred_thousand_copies_are_right_by_kernel_batch_call_and_loop],
    sim: [
        many_small_copies_take_the_kernel_and_few_or_large_the_driver,
        neighbours_become_one_copy_but_never_across_allocations,
        calls_and_memory_grow_in_line_with_a_batch,
    ],
}
