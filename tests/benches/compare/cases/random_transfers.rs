//! The explorer's transfers: random calls of every kind, checked and timed against the link or a device copy.

use std::time::Instant;

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Queue, QueueOptions, Space};
use cuda_copy_tests::transfers::{Call, Job, Memory, Output, Transfer};

use super::gemm::copy_rate;
use super::transfers::link;
use crate::bench::Bench;
use crate::explorer::{self, Failures, LATENCY, Trial, alternate};
use crate::rig::POISON;
use crate::{KIB, MIB};

/// What each piece of a list may take, in seconds.
const PIECE: f64 = 10e-9;
/// The bytes on each side of a destination that are checked too.
const MARGIN: usize = 256;

/// The bytes in a second.
struct Rates {
    up: f64,
    down: f64,
    /// What a device copy reads and writes.
    device: f64,
}

impl Rates {
    fn measure(b: &Bench) -> Result<Self> {
        let bytes = b.scale(128 * MIB, 4 * KIB);
        let rate =
            |dst, src| anyhow::Ok(bytes as f64 / link(b, "", dst, src, bytes).figure()?.value);
        Ok(Self {
            up: rate(Space::Device, Space::Pinned)?,
            down: rate(Space::Pinned, Space::Device)?,
            device: copy_rate(b)?,
        })
    }

    /// Of a conversion, only the narrower type has to cross the link.
    fn limit(&self, draw: &Transfer) -> f64 {
        let [written, read] = draw.bytes().map(|it| it as f64);
        let moving = match draw.call.spaces().map(|it| it == Some(Space::Device)) {
            [true, true] => (written + read) / self.device,
            [true, false] => written.min(read) / self.up,
            [false, _] => written.min(read) / self.down,
        };
        LATENCY + moving + PIECE * draw.pieces() as f64
    }
}

/// Memory of each kind, through which the ends of the draws walk, so that no cache holds them.
struct Arena<'a> {
    b: &'a Bench<'a>,
    queue: Queue,
    source: &'a [u8],
    /// On the device and in pinned memory. The sources have the bytes of `source`.
    sources: [Buffer<u8>; 2],
    sinks: [Buffer<u8>; 2],
    /// Where the last call's two ends were.
    places: [std::ops::Range<usize>; 2],
}

impl<'a> Arena<'a> {
    fn new(b: &'a Bench<'a>) -> Result<Self> {
        let source = b.host.source(b.scale(512 * MIB, 4 * MIB), 0);
        let both = || {
            anyhow::Ok([
                b.place(Space::Device, source)?.0,
                b.place(Space::Pinned, source)?.0,
            ])
        };
        let queue = b.queue(QueueOptions::default())?;
        queue.warm_up()?;
        Ok(Self {
            b,
            queue,
            source,
            sources: both()?,
            sinks: both()?,
            places: [0..0, 0..0],
        })
    }

    fn move_on(&mut self, lens: [usize; 2]) {
        for (place, len) in self.places.iter_mut().zip(lens) {
            let next = place.end.next_multiple_of(4 * KIB) + MARGIN;
            let start = if next + len + MARGIN <= self.source.len() {
                next
            } else {
                MARGIN
            };
            *place = start..start + len;
        }
    }

    /// Makes the call, and gives its time to completion.
    fn run(&mut self, call: Call, job: &Job) -> Result<(f64, Output)> {
        let (mut sink, [to, from]) = (self.b.host.sink(self.source.len(), 0), self.places.clone());
        let [dst, src] = call
            .spaces()
            .map(|it| it.map(|space| usize::from(space == Space::Pinned)));
        let dst = match dst {
            Some(index) => Memory::Buffer(self.sinks[index].slice_mut(to)?),
            None => Memory::Pageable(&mut sink[to]),
        };
        let src = match src {
            Some(index) => Memory::Buffer(self.sources[index].slice(from)?),
            None => Memory::Pageable(&self.source[from]),
        };
        let start = Instant::now();
        let output = job.run(&self.queue, dst, src)?;
        output.wait()?;
        Ok((start.elapsed().as_secs_f64(), output))
    }

    /// Makes the call on poisoned memory, and compares every byte in and beside its destination.
    fn check(&mut self, call: Call, job: &Job) -> Result<()> {
        let ([to, from], b, len) = (self.places.clone(), self.b, self.source.len());
        let (around, mut expected) = (
            to.start - MARGIN..to.end + MARGIN,
            vec![POISON; to.len() + 2 * MARGIN],
        );
        let inside = MARGIN..MARGIN + to.len();
        job.imitate(&mut expected[inside.clone()], &self.source[from])?;
        let sink = call.spaces()[0].map(|space| usize::from(space == Space::Pinned));
        match sink {
            Some(index) => (b
                .setup
                .fill(self.sinks[index].slice_mut(around.clone())?, POISON)?)
            .wait()?,
            None => b.host.sink(len, 0)[around.clone()].fill(POISON),
        }
        let is_right = match (self.run(call, job)?.1.contents(&b.setup)?, sink) {
            (Some(found), _) => found == expected[inside],
            (None, Some(index)) => b.setup.to_vec(self.sinks[index].slice(around)?)? == expected,
            (None, None) => b.host.sink(len, 0)[around] == expected,
        };
        ensure!(is_right, "wrong result");
        Ok(())
    }

    fn time(&mut self, draw: Transfer) -> Result<f64> {
        let (job, lens) = (Job::new(draw), draw.lens());
        ensure!(
            lens.iter().all(|it| it + 2 * MARGIN <= self.source.len()),
            "it is too large"
        );
        self.move_on(lens);
        self.check(draw.call, &job)?;
        let time = |_| {
            self.move_on(lens);
            Ok(self.run(draw.call, &job)?.0)
        };
        Ok(alternate(false, time)?.0)
    }
}

/// The calls that the command line gives, or else those that its seed draws. Those of a kind are neighbours.
fn draws(b: &Bench) -> Vec<Transfer> {
    let asked = b.exploration;
    if !asked.transfers.is_empty() {
        return asked.transfers.clone();
    }
    let count = asked.draws.unwrap_or(if b.smoke { 4 } else { 40 });
    let sizes = b.scale(64 * KIB, 64)..=b.scale(128 * MIB, 64 * KIB);
    let indices = Call::ALL
        .iter()
        .flat_map(|call| (0..count).map(move |index| (call, index)));
    Vec::from_iter(indices.map(|(call, index)| call.draw(asked.seeds[1], index, sizes.clone())))
}

pub fn explore(b: &Bench) -> Result<()> {
    let (rates, mut arena) = (Rates::measure(b)?, Arena::new(b)?);
    let (mut trials, mut failures) = (Vec::new(), Failures::default());
    for draw in draws(b) {
        // The supervisor sees that the worker lives, and quotes this if it dies.
        println!("{draw}");
        match arena.time(draw) {
            Ok(ours) => trials.push(Trial {
                case: format!("explore-{}", draw.call),
                line: draw.to_string(),
                ours,
                limit: rates.limit(&draw),
                peer: None,
                no_peer: None,
            }),
            Err(error) => failures.add(&b.case, &arena.queue, draw, error)?,
        }
    }

    let mut rows = Vec::new();
    if b.exploration.transfers.is_empty() {
        rows = explorer::quantiles(&b.case, &trials);
        for kind in trials.chunk_by(|a, b| a.case == b.case) {
            rows.extend(explorer::quantiles(&kind[0].case, kind));
        }
    } else {
        rows.extend(trials.iter().map(Trial::own_row));
    }
    explorer::report(rows, trials);
    Ok(())
}
