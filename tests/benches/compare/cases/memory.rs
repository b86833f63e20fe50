//! The memory core: pinning, many threads, parts, long ledgers and very long batches.

use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cuda_copy::{Buffer, Downloaded, Error, LaunchConfig, Queue, Space, Stream};
use cuda_copy_tests::heap::peak_bytes;
use cuda_copy_tests::kernels::SPIN_THEN_ADD;
use cuda_copy_tests::raw::check;
use cuda_copy_tests::threads::in_parallel;

use crate::bench::{Bench, Peer};
use crate::row::Figure;
use crate::{GIB, MIB};

/// Runs `work` while another thread makes small copies. Gives its time, and the longest copy's.
fn beside_small_copies<T>(b: &Bench, work: impl FnOnce() -> Result<T>) -> Result<([f64; 2], T)> {
    let queue = Queue::new(b.setup.device())?;
    let (src, mut dst, done) = (
        queue.zeros::<u8>(64)?,
        queue.alloc::<u8>(64)?,
        AtomicBool::new(false),
    );
    queue.copy(&mut dst, &src)?.wait()?;
    std::thread::scope(|scope| {
        let bystander = scope.spawn(|| {
            let mut longest = Duration::ZERO;
            while !done.load(Ordering::Relaxed) {
                let start = Instant::now();
                queue.copy(&mut dst, &src)?.wait()?;
                longest = longest.max(start.elapsed());
            }
            anyhow::Ok(longest)
        });
        let (start, outcome) = (Instant::now(), work());
        let time = start.elapsed();
        done.store(true, Ordering::Relaxed);
        let stall = bystander.join().ok().context("the bystander panicked")??;
        Ok(([time, stall].map(|it| it.as_secs_f64()), outcome?))
    })
}

/// Pinning 2 GiB that the pool does not have. Criterion's ten samples would take too long.
pub fn pin(b: &Bench) -> Result<()> {
    let (bytes, stream) = (b.scale(2 * GIB, 2 * MIB), b.setup.stream());
    let sample = |once: &dyn Fn() -> Result<[f64; 2]>| -> Result<[Figure; 2]> {
        let samples: Vec<_> = (0..b.scale(3, 1)).map(|_| once()).collect::<Result<_>>()?;
        Ok([0, 1].map(|which| Figure::seconds(samples.iter().map(|it| it[which]).collect())))
    };
    let ours = sample(&|| {
        let allocate = || Ok(Buffer::<u8>::new(stream, Space::Pinned, bytes)?);
        let (times, mut buffer) = beside_small_copies(b, allocate)?;
        stream.fill(buffer.slice_mut(bytes - MIB..)?, 7)?;
        ensure!(buffer.view()?[bytes - MIB..] == [7; MIB], "wrong result");
        drop(buffer);
        stream.device().pool(Space::Pinned).trim()?;
        Ok(times)
    })?;
    let theirs = sample(&|| {
        let (mut pointer, raw) = (null_mut(), b.raw_calls());
        // SAFETY: the pointer is to a local.
        let allocate = || check(unsafe { raw.driver.cuMemHostAlloc(&mut pointer, bytes, 0) });
        let (times, ()) = beside_small_copies(b, || raw.with_context(allocate))?;
        // SAFETY: nothing has used the memory.
        raw.with_context(|| check(unsafe { raw.driver.cuMemFreeHost(pointer) }))?;
        Ok(times)
    })?;
    let rows = ["time", "stall"].into_iter();
    for (what, (ours, theirs)) in rows.zip(ours.into_iter().zip(theirs)) {
        let peer = Peer::new("cuMemHostAlloc", Ok(theirs));
        b.compare(&vec![(what, ours)], peer);
    }
    Ok(())
}

/// Sixteen threads, each with a queue or a stream, write `bytes` and read them back. The figures are
/// the time for each round trip of any thread.
pub fn round_trips(b: &Bench, bytes: usize) -> Result<()> {
    let (threads, device) = (b.scale(16, 2), b.setup.device());
    let trips = b.scale((64 * MIB / (bytes + MIB / 8)).min(400), 2);
    let sent: Vec<_> = (0..threads)
        .map(|turn| b.host.source(bytes, turn))
        .collect();
    let time = |trip: &(dyn Fn(usize, &mut [u8]) -> Result<()> + Sync)| {
        let step = |_| {
            in_parallel(sent.iter().enumerate(), |(thread, sent)| {
                let mut found = vec![0; bytes];
                (0..trips).try_for_each(|_| trip(thread, &mut found))?;
                ensure!(found == *sent, "wrong result");
                Ok(())
            })
        };
        let once = |turn| {
            let start = Instant::now();
            step(turn).map(|()| start.elapsed().as_secs_f64())
        };
        step(0)?;
        let samples = (0..b.scale(5, 1)).map(once).collect::<Result<_>>()?;
        anyhow::Ok(Figure::seconds(samples).per(threads * trips))
    };
    let each = |space| -> Result<Vec<_>> { sent.iter().map(|it| b.place(space, it)).collect() };

    let queues: Vec<_> = (0..threads)
        .map(|_| Queue::new(device))
        .collect::<Result<_, _>>()?;
    let buffers = queues
        .iter()
        .map(|queue| queue.zeros::<u8>(bytes).map(std::sync::Mutex::new));
    let buffers: Vec<_> = buffers.collect::<Result<_, _>>()?;
    let ours = time(&|thread, found| {
        let mut buffer = buffers[thread].lock().ok().context("a thread panicked")?;
        queues[thread].write(&mut *buffer, sent[thread])?;
        Ok(queues[thread].read(found, &*buffer)?)
    })?;

    let [on_device, up, down] = [
        each(Space::Device)?,
        each(Space::Pinned)?,
        each(Space::Pinned)?,
    ];
    let (driver, context) = (b.raw_calls().driver, device.as_raw().addr());
    thread_local!(static IS_BOUND: Cell<bool> = const { Cell::new(false) });
    let theirs = time(&|thread, found| {
        let (at, up, down) = (on_device[thread].1, up[thread].1, down[thread].1);
        let stream = queues[thread].stream().as_raw();
        // SAFETY: the thread has its stream and its three buffers of `bytes` to itself, and waits
        // before it looks. The device keeps its context alive.
        unsafe {
            if !IS_BOUND.replace(true) {
                check(driver.cuCtxSetCurrent(context as _))?;
            }
            (up as *mut u8).copy_from_nonoverlapping(sent[thread].as_ptr(), bytes);
            check(driver.cuMemcpyAsync(at, up, bytes, stream))?;
            check(driver.cuMemcpyAsync(down, at, bytes, stream))?;
            check(driver.cuStreamSynchronize(stream))?;
            (down as *const u8).copy_to_nonoverlapping(found.as_mut_ptr(), bytes);
        }
        Ok(())
    });
    b.compare(&vec![("", ours)], Peer::new("raw", theirs));
    Ok(())
}

/// A 5 ms kernel on each half of a buffer, on two queues.
pub fn parts(b: &Bench) -> Result<()> {
    let streams = [
        Stream::new(b.setup.device())?,
        Stream::new(b.setup.device())?,
    ];
    let kernel = b.kernel(SPIN_THEN_ADD)?;
    let time = |halves: &mut [Buffer<u32>]| {
        let mut calls = 0;
        let figure = b.timer.sample(|_| {
            calls += 1;
            for (stream, half) in streams.iter().zip(&mut *halves) {
                let arguments = (half, 64_u64, 1_u32, 5_000_000_u64);
                // SAFETY: the arguments are the kernel's, and each half has 64 words.
                unsafe { stream.launch(&kernel, LaunchConfig::new(1, 32), arguments) }?;
            }
            Ok(streams.iter().try_for_each(Stream::synchronize)?)
        })?;
        for half in halves {
            ensure!(b.inspect(half, |it| it == [calls; 64])?, "wrong result");
        }
        Ok(figure)
    };
    let parts = b.setup.zeros::<u32>(128)?.into_parts(&[64, 64]);
    let ours = time(&mut parts.map_err(Error::from)?)?;
    let mut whole = b.setup.zeros::<u32>(128)?;
    let shared = time(&mut [whole.split_off(64)?, whole]);
    b.compare(&vec![("", ours)], Peer::new("split_off", shared));
    Ok(())
}

/// Ten million scattered words, by each call that takes a list, against `copy_blocks`.
pub fn long_lists(b: &Bench) -> Result<()> {
    let count = b.scale(10_000_000, 1000);
    // The factor shares none with the count, so this visits every place once.
    let place = move |index: usize| index * 7_919 % count;
    let values: Vec<u32> = (0..2 * count as u32).collect();
    let is_gathered = |found: &[u32]| {
        (found[..count].iter().enumerate())
            .all(|(index, &word)| word as usize == count + place(index))
    };
    let pairs = || (0..count).map(|index| (index, count + place(index)));
    let (queue, src) = (
        Queue::new(b.setup.device())?,
        b.place(Space::Device, &values)?.0,
    );
    type Call<'a> = &'a dyn Fn(&mut Buffer<u32>) -> Result<Option<Downloaded<u32>>>;
    let measure = |call: Call<'_>| -> Result<[Figure; 2]> {
        let (mut times, mut peak) = (Vec::new(), 0);
        for _ in 0..b.scale(3, 1) {
            let mut dst = b.place(Space::Device, &values)?.0;
            let (start, outcome);
            (start, (peak, outcome)) = (Instant::now(), peak_bytes(|| call(&mut dst)));
            queue.synchronize()?;
            times.push(start.elapsed().as_secs_f64());
            let is_right = match outcome? {
                Some(downloaded) => is_gathered(&downloaded),
                None => b.inspect(&dst, is_gathered)?,
            };
            ensure!(is_right, "wrong result");
        }
        Ok([Figure::seconds(times), Figure::memory(peak)])
    };
    let plain = measure(&|dst| Ok(queue.copy_blocks(dst, &src, 1, pairs()).map(|_| None)?))?;
    let within = measure(&|dst| Ok(queue.copy_blocks_within(dst, 1, pairs()).map(|_| None)?))?;
    let download = measure(&|_| {
        let word = |(_, from)| src.slice(from..=from).expect("it is in range");
        Ok(Some(queue.download_many(pairs().map(word))?.wait()?))
    })?;
    for (names, ours) in [
        (["within", "within, memory"], within),
        (["download_many", "download_many, memory"], download),
    ] {
        for ((name, ours), theirs) in names.into_iter().zip(ours).zip(plain.clone()) {
            let peer = Peer::new("copy_blocks", Ok(theirs));
            b.compare(&vec![(name, ours)], peer);
        }
    }
    Ok(())
}
