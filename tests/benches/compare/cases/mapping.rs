//! A mapping that sleeps, wakes and is shared, and work on its memory.

use std::time::Instant;

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Mapping, Queue, Space, bf16};

use super::transfers::pinned_rate;
use crate::bench::Bench;
use crate::race::Race;
use crate::rig::{POISON, Rig};
use crate::row::Figure;
use crate::{GIB, MIB};

fn size(b: &Bench) -> usize {
    b.scale(8 * GIB, 4 * MIB)
}

/// A mapping in which each word holds its own index.
fn numbered(queue: &Queue, bytes: usize) -> Result<(Mapping, Buffer<u64>)> {
    let (mapping, bytes) = Mapping::new(queue, bytes)?;
    let mut words = bytes.cast()?;
    let fence = queue.write_with(&mut words, |offset, chunk| {
        (chunk.iter_mut().zip(offset as u64..)).for_each(|(word, index)| *word = index);
        anyhow::Ok(())
    })?;
    fence.wait()?;
    Ok((mapping, words))
}

/// Fails unless each word is its index times `step`.
fn check(queue: &Queue, words: &Buffer<u64>, step: u64) -> Result<()> {
    queue.read_with(words, |offset, chunk| {
        let mut pairs = chunk.iter().zip(offset as u64..);
        ensure!(
            pairs.all(|(word, index)| *word == index * step),
            "wrong result"
        );
        Ok(())
    })
}

fn seconds(call: impl FnOnce() -> cuda_copy::Result<()>) -> Result<f64> {
    let start = Instant::now();
    call()?;
    Ok(start.elapsed().as_secs_f64())
}

/// The first sleep of each of three mappings, and how much of their memory the device does not have back then.
pub fn sleep(b: &Bench) -> Result<()> {
    let mut missing = 0;
    let ours = b.ours(|queue| {
        let mut once = || {
            let free = queue.device().free_memory()?;
            let (mapping, words) = numbered(queue, size(b))?;
            let time = seconds(|| mapping.sleep(queue))?;
            missing = missing.max(free.saturating_sub(queue.device().free_memory()?));
            mapping.wake(queue)?;
            check(queue, &words, 1).map(|()| time)
        };
        let times = (0..b.scale(3, 1)).map(|_| once()).collect::<Result<_>>()?;
        Ok(Figure::seconds(times).moving(size(b)))
    })?;
    b.compare(&ours, pinned_rate(b, Space::Pinned, Space::Device, size(b)));
    b.record("-kept", "", &Figure::memory(missing));
    Ok(())
}

pub fn wake(b: &Bench) -> Result<()> {
    let ours = b.ours(|queue| {
        let (mapping, words) = numbered(queue, size(b))?;
        let once = |_| {
            mapping.sleep(queue)?;
            seconds(|| mapping.wake(queue))
        };
        let times = (0..b.scale(3, 1)).map(once).collect::<Result<_>>()?;
        check(queue, &words, 1)?;
        Ok(Figure::seconds(times).moving(size(b)))
    })?;
    b.compare(&ours, pinned_rate(b, Space::Device, Space::Pinned, size(b)));
    Ok(())
}

/// A discard and the wake after it.
pub fn discard(b: &Bench) -> Result<()> {
    let ours = b.ours(|queue| {
        let (mapping, words) = numbered(queue, size(b))?;
        let time = b
            .timer
            .sample(|_| Ok(mapping.discard(queue).and_then(|()| mapping.wake(queue))?))?;
        check(queue, &words, 0).map(|()| time)
    })?;
    for (setting, time) in ours {
        b.record("", setting, &time);
    }
    Ok(())
}

#[cfg(unix)]
fn time_attach(queue: &Queue, descriptor: impl std::os::fd::AsFd, bytes: usize) -> Result<f64> {
    let start = Instant::now();
    let attached = Mapping::attach(queue, descriptor, bytes)?;
    let time = start.elapsed().as_secs_f64();
    check(queue, &attached.cast()?, 1).map(|()| time)
}

/// The whole of a new process, whose standard input is the descriptor. Its first call on a queue is timed.
#[cfg(unix)]
pub fn attach_here(bytes: usize) -> Result<()> {
    let queue = Queue::new(&cuda_copy::Device::open(0)?)?;
    println!("{}", time_attach(&queue, std::io::stdin(), bytes)?);
    Ok(())
}

#[cfg(unix)]
pub fn attach(b: &Bench) -> Result<()> {
    let (mapping, _words) = numbered(&b.setup, size(b))?;
    let once = |_| {
        if b.smoke {
            return time_attach(&b.setup, mapping.share()?, size(b));
        }
        let output = std::process::Command::new(std::env::current_exe()?)
            .args(["--attach", &size(b).to_string()])
            .stdin(mapping.share()?)
            .output()?;
        ensure!(output.status.success(), "{output:?}");
        Ok(str::from_utf8(&output.stdout)?.trim().parse()?)
    };
    let time = Figure::seconds((0..b.scale(3, 1)).map(once).collect::<Result<_>>()?);
    b.record("", "", &time);
    Ok(())
}

/// A square of ones and a square to write, in a mapping and in the pool.
struct Squares {
    pairs: [[Buffer<bf16>; 2]; 2],
    expected: bf16,
    /// The pair that was written last.
    last: usize,
}

impl Rig for Squares {
    fn poison(&mut self, b: &Bench, _: usize) -> Result<()> {
        for [_, dst] in &mut self.pairs {
            b.setup
                .fill(dst.as_slice_mut().into_bytes(), POISON)?
                .wait()?;
        }
        Ok(())
    }

    fn is_right(&self, b: &Bench, _: usize) -> Result<bool> {
        b.inspect(&self.pairs[self.last][1], |found| {
            found.iter().all(|&it| it == self.expected)
        })
    }
}

/// A product or a copy of squares of `side`, on a mapping's memory against the same on the pool's.
pub fn work(b: &Bench, side: usize, is_product: bool) -> Result<()> {
    let side = b.scale(side, 16);
    let len = side * side;
    let (_mapping, bytes) = Mapping::new(&b.setup, 4 * len)?;
    let mapped = bytes
        .cast()?
        .into_parts(&[len; 2])?
        .try_into()
        .expect("there are two");
    let mut squares = Squares {
        pairs: [mapped, [b.setup.alloc(len)?, b.setup.alloc(len)?]],
        expected: bf16::from_f32(if is_product { side as f32 } else { 1.0 }),
        last: 0,
    };
    for [ones, _] in &mut squares.pairs {
        b.setup.fill(ones, bf16::ONE)?.wait()?;
    }
    let step = |queue: &Queue, squares: &mut Squares, pair: usize| {
        squares.last = pair;
        let [src, dst] = &mut squares.pairs[pair];
        let a = src.matrix(side, side)?;
        let fence = match is_product {
            true => queue.gemm(1.0, a, a, 0.0, dst.matrix_mut(side, side)?)?,
            false => queue.copy(dst, &*src)?,
        };
        Ok(fence.wait()?)
    };
    let other = Queue::new(b.setup.device())?;
    let race = Race {
        peer_name: "pool memory",
        peer: Some(Box::new(|squares, _| step(&other, squares, 1))),
        moved: None,
    };
    b.race(&mut squares, race, |queue, squares, _| {
        step(queue, squares, 0)
    })
    .map(drop)
}
