//! Contenders that take short turns, so that a drift in the machine's speed slows them all alike.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cuda_copy::Queue;

use crate::MIB;
use crate::bench::{Bench, Ours};
use crate::rig::Rig;
use crate::row::{Figure, Row};
use crate::worker::Message;

/// A turn makes calls for this long.
const TURN: Duration = Duration::from_millis(1);
/// Each contender gets the most turns, unless they would move more than `BYTES`.
const MOST_TURNS: usize = 50;
const FEWEST_TURNS: usize = 5;
const BYTES: usize = 512 * MIB;

/// One call, which waits for its own work and leaves the result in the rig.
pub type Step<'a, R> = Box<dyn FnMut(&mut R, usize) -> Result<()> + 'a>;

/// Our calls against a peer's.
pub struct Race<'a, R> {
    pub peer_name: &'static str,
    /// `None` for cudarc on the simulator.
    pub peer: Option<Step<'a, R>>,
    /// The bytes that a call moves, if it is one transfer.
    pub moved: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Contender {
    Ours,
    Peer,
}

impl<'b> Bench<'b> {
    /// Runs the race for each setting, and reports its rows. Returns our times.
    pub fn race<R: Rig>(
        &self,
        rig: &mut R,
        mut race: Race<'_, R>,
        mut ours: impl FnMut(&Queue, &mut R, usize) -> Result<()>,
    ) -> Result<Ours<'b>> {
        let outcomes =
            self.ours(|queue| race.run(self, rig, &mut |rig, turn| ours(queue, rig, turn)))?;
        let report = |(setting, figures): (&'b str, Vec<(Contender, Figure)>)| {
            if let [(_, ours), (_, peer)] = &figures[..] {
                let mut row = Row {
                    peer_name: race.peer_name.into(),
                    peer: Some(peer.clone()),
                    ..self.row(setting, ours)
                };
                row.compare_turns(ours, peer);
                Message::Row(Box::new(row)).send();
            }
            (setting, figures[0].1.clone())
        };
        Ok(outcomes.into_iter().map(report).collect())
    }
}

impl<R: Rig> Race<'_, R> {
    /// The time of a call in each turn of each contender, with ours first.
    fn run(
        &mut self,
        b: &Bench,
        rig: &mut R,
        ours: &mut dyn FnMut(&mut R, usize) -> Result<()>,
    ) -> Result<Vec<(Contender, Figure)>> {
        let mut times = vec![(Contender::Ours, Vec::new())];
        times.extend(self.peer.is_some().then(|| (Contender::Peer, vec![])));

        type Body<R> =
            fn(&Bench, &mut R, &mut dyn FnMut(&mut R, usize) -> Result<()>) -> Result<f64>;
        let mut play = |who, body: Body<R>| match (who, &mut self.peer) {
            (Contender::Peer, Some(peer)) => (b.raw_calls())
                .with_context(|| body(b, rig, peer))
                .context(self.peer_name),
            _ => body(b, rig, ours),
        };
        for (who, _) in &times {
            play(*who, turn)?;
        }
        let turns = (BYTES / self.moved.unwrap_or(1)).clamp(FEWEST_TURNS, MOST_TURNS);
        let count = times.len();
        for round in 0..b.scale(turns, 1) {
            // Each goes first as often as the others.
            for place in round..round + count {
                let (who, samples) = &mut times[place % count];
                samples.push(play(*who, turn)?);
            }
        }
        for (who, _) in &times {
            play(*who, |b, rig, step| b.check(rig, step).map(|()| 0.0))?;
        }
        let figure = |samples| match self.moved {
            Some(bytes) => Figure::seconds(samples).moving(bytes),
            None => Figure::seconds(samples),
        };
        Ok(Vec::from_iter(
            (times.into_iter()).map(|(who, samples)| (who, figure(samples))),
        ))
    }
}

/// The mean time of a call, after one that brings the contender back into the caches.
fn turn<R>(
    b: &Bench,
    rig: &mut R,
    step: &mut dyn FnMut(&mut R, usize) -> Result<()>,
) -> Result<f64> {
    step(rig, b.timer.next_turn())?;
    let (start, mut calls) = (Instant::now(), 0_u32);
    loop {
        step(rig, b.timer.next_turn())?;
        calls += 1;
        let time = start.elapsed();
        if time >= TURN || b.smoke {
            return Ok(time.as_secs_f64() / f64::from(calls));
        }
    }
}
