//! One transfer at a time, of ordinary or pinned memory.

use std::thread;

use anyhow::{Result, anyhow};
use cuda_copy::{Buffer, Space};
use cuda_copy_tests::raw::check;

use crate::MIB;
use crate::bench::{Bench, Ours, Peer};
use crate::peers::Cudarc;
use crate::race::{Race, Step};
use crate::rig::{Sink, Target};
use crate::row::Figure;

fn large(b: &Bench) -> usize {
    b.scale(256 * MIB, 2 * MIB)
}

/// Device memory that must come to hold the turn's source.
fn destination<'a>(b: &'a Bench, bytes: usize) -> Result<Target<'a, u8>> {
    Target::new(b, Space::Device, bytes, move |found: &[u8], turn| {
        found == b.host.source(bytes, turn)
    })
}

/// The fastest that `bytes` cross the link: one raw copy between device and pinned memory.
pub fn link(b: &Bench, name: &'static str, dst: Space, src: Space, bytes: usize) -> Peer {
    let data = b.host.source(bytes, 0);
    let ends = b.place(src, data).and_then(|src| {
        Ok((
            Target::new(b, dst, bytes, move |found: &[u8], _| found == data)?,
            src,
        ))
    });
    match ends {
        Err(error) => Peer::new(name, Err(error)),
        Ok((mut dst, (_src, from))) => b.raw(name, |raw| {
            b.time(&mut dst, |dst, _| {
                // SAFETY: both buffers are idle, hold `bytes`, and outlive the wait.
                unsafe { raw.copy(dst.address, from, bytes) }?;
                raw.synchronize()
            })
        }),
    }
}

/// The [link]'s time for `bytes`, from that for at most 256 MiB.
pub fn pinned_rate(b: &Bench, dst: Space, src: Space, bytes: usize) -> Peer {
    let measured = bytes.min(256 * MIB);
    let figure = link(b, "", dst, src, measured).figure();
    let scaled = |it: Figure| Figure::seconds(vec![it.value * bytes as f64 / measured as f64]);
    Peer::new("pinned rate", figure.map(scaled))
}

pub fn upload(b: &Bench) -> Result<()> {
    let bytes = large(b);
    let source = |turn| b.host.source(bytes, turn);
    let ours = b.ours(|queue| {
        let step = |turn| {
            let buffer = queue.upload(source(turn))?;
            queue.synchronize()?;
            Ok(buffer)
        };
        let figure = b.time_output(step, |buffer, turn| {
            b.inspect(&buffer, |found| found == source(turn))
        })?;
        Ok(figure.moving(bytes))
    })?;
    let cudarc = b.cudarc(|Cudarc { stream }| {
        let step = |turn| {
            let slice = stream.clone_htod(source(turn))?;
            stream.synchronize()?;
            Ok(slice)
        };
        b.time_output(step, |slice, turn| {
            let mut found = b.host.sink(bytes, turn);
            stream.memcpy_dtoh(&slice, &mut *found)?;
            stream.synchronize()?;
            Ok(*found == *source(turn))
        })
    });
    b.compare(&ours, cudarc);
    b.compare(
        &ours,
        link(b, "pinned rate", Space::Device, Space::Pinned, bytes),
    );

    let mut dst = destination(b, bytes)?;
    let plain = b.raw("cuMemcpyHtoD", |raw| {
        b.time(&mut dst, |dst, turn| {
            // SAFETY: both ends hold `bytes`. The call may return before the last of them has
            // arrived, so its stream, the legacy one, is waited for.
            unsafe {
                check(raw.driver.cuMemcpyHtoD_v2(
                    dst.address,
                    source(turn).as_ptr().cast(),
                    bytes,
                ))?;
                check(raw.driver.cuStreamSynchronize(std::ptr::null_mut()))
            }
        })
    });
    b.compare(&ours, plain);
    Ok(())
}

pub fn up(b: &Bench, bytes: usize) -> Result<()> {
    let bytes = b.scale(bytes, 2 * MIB);
    let mut dst = destination(b, bytes)?;
    let peer = b.cudarc_step(|cudarc| {
        // SAFETY: the buffer holds `bytes`, and each side waits for its work on it.
        let mut slice = unsafe { cudarc.borrow::<u8>(dst.address, bytes) };
        Ok(Box::new(move |_, turn| {
            (cudarc.stream).memcpy_htod(b.host.source(bytes, turn), &mut *slice)?;
            Ok(cudarc.stream.synchronize()?)
        }))
    })?;
    b.race(&mut dst, of_transfer(peer, bytes), |queue, dst, turn| {
        let source = b.host.source(bytes, turn);
        Ok(queue.write(&mut dst.buffer, source)?.wait()?)
    })
    .map(drop)
}

/// A race of one transfer against cudarc's.
fn of_transfer<'a, R>(peer: Option<Step<'a, R>>, bytes: usize) -> Race<'a, R> {
    Race {
        peer_name: "cudarc",
        peer,
        moved: Some(bytes),
    }
}

/// Device memory to read, and what it holds.
struct Origin<'a> {
    data: &'a [u8],
    buffer: Buffer<u8>,
    address: u64,
}

impl<'a> Origin<'a> {
    fn new(b: &'a Bench, bytes: usize) -> Result<Self> {
        let data = b.host.source(bytes, b.timer.next_turn());
        let (buffer, address) = b.place(Space::Device, data)?;
        Ok(Self {
            data,
            buffer,
            address,
        })
    }

    /// Compares reading into an existing slice with cudarc's, which returns once the bytes are there.
    fn read<'b>(&self, b: &Bench<'b>) -> Result<Ours<'b>> {
        let (bytes, sink) = (self.data.len(), &mut Sink(self.data));
        let peer = b.cudarc_step(|cudarc| {
            // SAFETY: the buffer holds `bytes`, and nothing writes it.
            let slice = unsafe { cudarc.borrow::<u8>(self.address, bytes) };
            Ok(Box::new(move |_, turn| {
                Ok((cudarc.stream).memcpy_dtoh(&*slice, &mut *b.host.sink(bytes, turn))?)
            }))
        })?;
        b.race(sink, of_transfer(peer, bytes), |queue, _, turn| {
            Ok(queue.read(&mut b.host.sink(bytes, turn), &self.buffer)?)
        })
    }
}

pub fn down(b: &Bench, bytes: usize) -> Result<()> {
    Origin::new(b, b.scale(bytes, 2 * MIB))?.read(b).map(drop)
}

pub fn read(b: &Bench) -> Result<()> {
    let bytes = large(b);
    let src = Origin::new(b, bytes)?;
    let ours = src.read(b)?;
    b.compare(
        &ours,
        link(b, "pinned rate", Space::Pinned, Space::Device, bytes),
    );
    let plain = b.raw("cuMemcpyDtoH", |raw| {
        b.time(&mut Sink(src.data), |_, turn| {
            let mut dst = b.host.sink(bytes, turn);
            // SAFETY: both ends hold `bytes`, and the call returns when they have arrived.
            check(unsafe {
                raw.driver
                    .cuMemcpyDtoH_v2(dst.as_mut_ptr().cast(), src.address, bytes)
            })
        })
    });
    b.compare(&ours, plain);
    Ok(())
}

pub fn to_vec(b: &Bench) -> Result<()> {
    let bytes = large(b);
    let src = Origin::new(b, bytes)?;
    let is_right = |found: Vec<u8>, _| Ok(found == src.data);
    let ours = b.ours(|queue| {
        Ok(b.time_output(|_| Ok(queue.to_vec(&src.buffer)?), is_right)?
            .moving(bytes))
    })?;
    let cudarc = b.cudarc(|cudarc| {
        // SAFETY: the buffer holds `bytes`, and nothing writes it.
        let slice = unsafe { cudarc.borrow::<u8>(src.address, bytes) };
        b.time_output(|_| Ok(cudarc.stream.clone_dtoh(&*slice)?), is_right)
    });
    b.compare(&ours, cudarc);
    Ok(())
}

pub fn pinned(b: &Bench, dst: Space, src: Space) -> Result<()> {
    let bytes = b.scale(64 * MIB, 2 * MIB);
    let ours = b.ours(|queue| {
        let data = b.host.source(bytes, 0);
        let (src, _) = b.place(src, data)?;
        let mut dst = Target::new(b, dst, bytes, |found: &[u8], _| found == data)?;
        Ok(b.time(&mut dst, |dst, _| {
            Ok(queue.copy(&mut dst.buffer, &src)?.wait()?)
        })?
        .moving(bytes))
    })?;
    b.compare(&ours, link(b, "raw", dst, src, bytes));
    Ok(())
}

/// Four threads upload at once: ours through one shared queue, cudarc's on a stream each.
pub fn threads(b: &Bench) -> Result<()> {
    const THREADS: usize = 4;
    let share = b.scale(64 * MIB, MIB);
    let bytes = THREADS * share;
    let shares = |turn| b.host.source(bytes, turn).chunks(share);
    let target = |index| {
        Target::new(b, Space::Device, share, move |found, turn| {
            shares(turn).nth(index) == Some(found)
        })
    };
    let mut dsts = (0..THREADS).map(target).collect::<Result<Vec<_>>>()?;
    let ours = b.ours(|queue| {
        let figure = b.time(&mut dsts, |dsts, turn| {
            let jobs = dsts.iter_mut().map(|dst| &mut dst.buffer).zip(shares(turn));
            in_parallel(jobs, |(dst, src)| Ok(queue.write(dst, src)?.wait()?))
        })?;
        Ok(figure.moving(bytes))
    })?;
    let cudarc = b.cudarc(|_| {
        let mut lanes = Vec::new();
        for dst in &dsts {
            let cudarc = Cudarc::open()?;
            // SAFETY: the buffer holds `share` bytes, and each side waits for its work on it.
            lanes.push((
                unsafe { cudarc.borrow::<u8>(dst.address, share) },
                cudarc.stream,
            ));
        }
        b.time(&mut dsts, |_, turn| {
            in_parallel(
                lanes.iter_mut().zip(shares(turn)),
                |((dst, stream), src)| {
                    stream.memcpy_htod(src, &mut **dst)?;
                    Ok(stream.synchronize()?)
                },
            )
        })
    });
    b.compare(&ours, cudarc);
    Ok(())
}

fn in_parallel<J: Send>(
    jobs: impl Iterator<Item = J>,
    run: impl Fn(J) -> Result<()> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = jobs.map(|job| scope.spawn(|| run(job))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
    })
}
