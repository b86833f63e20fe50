//! A process that has other things to do: latency beside other work, and the CPU that waiting takes.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Fence, LaunchConfig, Queue};
use cuda_copy_tests::kernels::SPIN;

use crate::bench::{Bench, Peer};
use crate::row::Figure;
use crate::{MIB, machine};

fn seconds(time: f64) -> Figure {
    Figure::seconds(vec![time])
}

fn warm_queue(b: &Bench) -> Result<Queue> {
    let queue = Queue::new(b.setup.device())?;
    queue.warm_up()?;
    spin(b, &queue, 0)?.wait()?;
    Ok(queue)
}

/// Occupies one thread of the GPU.
fn spin(b: &Bench, queue: &Queue, milliseconds: u64) -> Result<Fence> {
    // SAFETY: the kernel takes a time in nanoseconds, and touches no memory.
    Ok(unsafe {
        queue.launch(
            &b.kernel(SPIN)?,
            LaunchConfig::new(1, 1),
            milliseconds * 1_000_000,
        )
    }?)
}

/// The seconds for a write of 64 bytes and their read-back.
fn echo(queue: &Queue, buffer: &mut Buffer<u32>, value: u32) -> Result<f64> {
    let (mut found, start) = ([0; 16], Instant::now());
    queue.write(&mut *buffer, &[value; 16])?;
    queue.read(&mut found, &*buffer)?;
    ensure!(found == [value; 16], "wrong result");
    Ok(start.elapsed().as_secs_f64())
}

/// The 99th percentile of an echo, while another thread reads or writes 320 MiB over and over.
pub fn beside_bulk(b: &Bench, is_reading: bool) -> Result<()> {
    let (queue, bulk, bytes) = (
        warm_queue(b)?,
        Queue::new(b.setup.device())?,
        b.scale(320 * MIB, 2 * MIB),
    );
    let (mut small, mut large, mut host) =
        (queue.zeros(16)?, bulk.zeros::<u8>(bytes)?, vec![1; bytes]);
    let (rounds, is_done) = (b.scale(30, 1), AtomicBool::new(false));
    let mut times = thread::scope(|scope| {
        let other = scope.spawn(|| {
            let outcome = (0..rounds).try_for_each(|_| match is_reading {
                true => bulk.read(&mut host, &large),
                false => bulk.write(&mut large, &host)?.wait(),
            });
            is_done.store(true, Relaxed);
            outcome
        });
        let mut times = Vec::new();
        while times.is_empty() || !is_done.load(Relaxed) {
            times.push(echo(&queue, &mut small, times.len() as u32)?);
            // Evenly in time, or the quick ones between two transfers would outnumber the slow.
            thread::sleep(Duration::from_micros(200));
        }
        other.join().expect("it does not panic")?;
        anyhow::Ok(times)
    })?;
    times.sort_by(f64::total_cmp);
    b.record("-p99", "", &seconds(times[times.len() * 99 / 100]));
    Ok(())
}

/// An echo while four other queues each have a download behind a kernel of 100 ms.
pub fn behind_kernels(b: &Bench) -> Result<()> {
    let others = (0..4).map(|_| warm_queue(b)).collect::<Result<Vec<_>>>()?;
    let queue = warm_queue(b)?;
    let (mut small, mut times) = (queue.zeros(16)?, Vec::new());
    for turn in 0..b.scale(5, 1) as u32 {
        let start = |other: &Queue| {
            spin(b, other, 100)?;
            anyhow::Ok(other.download(&other.zeros::<u8>(MIB)?)?)
        };
        let downloads = others.iter().map(start).collect::<Result<Vec<_>>>()?;
        times.push(echo(&queue, &mut small, turn)?);
        for download in downloads {
            ensure!(
                download.wait()?.iter().all(|&byte| byte == 0),
                "wrong result"
            );
        }
    }
    b.record("", "", &Figure::seconds(times));
    Ok(())
}

/// The time and the CPU time that `body` takes.
fn cost(body: impl FnOnce() -> Result<()>) -> Result<[f64; 2]> {
    let (cpu, start) = (machine::cpu_time()?, Instant::now());
    body()?;
    Ok([start.elapsed(), machine::cpu_time()? - cpu].map(|it| it.as_secs_f64()))
}

/// `to_vec` behind half a second of work, against the driver's own wait.
pub fn long_wait(b: &Bench) -> Result<()> {
    let queue = warm_queue(b)?;
    let buffer = queue.upload(&[7_u32])?;
    let [time, cpu] = cost(|| {
        spin(b, &queue, 500)?;
        ensure!(queue.to_vec(&buffer)? == [7], "wrong result");
        Ok(())
    })?;
    let peer = b.raw("raw", |raw| {
        Ok(seconds(
            cost(|| spin(b, &b.setup, 500).and_then(|_| raw.synchronize()))?[0],
        ))
    });
    b.compare(&vec![("", seconds(time))], peer);
    b.record("-cpu", "", &seconds(cpu));
    Ok(())
}

/// The CPU time in a second of uploads of 1 MiB, one each millisecond.
pub fn paced_uploads(b: &Bench) -> Result<()> {
    let (queue, count) = (warm_queue(b)?, b.scale(500, 2));
    let (mut buffer, last) = (queue.alloc::<u8>(MIB)?, b.host.source(MIB, count - 1));
    let [time, cpu] = cost(|| {
        let start = Instant::now();
        for turn in 0..count {
            queue.write(&mut buffer, b.host.source(MIB, turn))?.wait()?;
            thread::sleep(Duration::from_millis(turn as u64 + 1).saturating_sub(start.elapsed()));
        }
        Ok(())
    })?;
    ensure!(b.inspect(&buffer, |found| found == last)?, "wrong result");
    b.record("-cpu-in-1s", "", &seconds(cpu / time));
    Ok(())
}

/// An awaited download while 100,000 futures of another stream are pending, against none.
pub fn crowded_await(b: &Bench) -> Result<()> {
    let (queue, stalled) = (warm_queue(b)?, Queue::new(b.setup.device())?);
    let (runtime, buffer) = (
        tokio::runtime::Builder::new_current_thread().build()?,
        queue.upload(&[7_u32])?,
    );
    let time = || {
        b.time_output(
            |_| Ok(runtime.block_on(queue.download(&buffer)?.into_future())?),
            |it, _| Ok(*it == [7]),
        )
    };
    let (alone, fence) = (time(), spin(b, &stalled, 800)?);
    let mut crowd = Vec::from_iter((0..b.scale(100_000, 10)).map(|_| fence.clone().into_future()));
    for future in &mut crowd {
        _ = Pin::new(future).poll(&mut Context::from_waker(Waker::noop()));
    }
    let among = time()?;
    ensure!(b.smoke || !fence.is_ready()?, "the crowd left too early");
    b.compare(&vec![("", among)], Peer::new("no others", alone));
    Ok(fence.wait()?)
}
