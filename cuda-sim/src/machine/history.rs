//! Who has touched which bytes of an allocation, for finding accesses that nothing orders.
//!
//! Work runs in a legal order, so an access can only race with one that has already run. It is
//! enough to remember each byte's newest read and write on each lane: whatever follows those
//! follows the older ones too.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use super::clock::{Actor, Stamp};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Read {
            "reads"
        } else {
            "writes"
        })
    }
}

/// An earlier access that nothing orders before the present one.
pub struct Conflict {
    pub actor: Actor,
    pub access: Access,
    pub bytes: Range<u64>,
}

#[derive(Clone, Copy)]
struct Span {
    start: u64,
    end: u64,
    tick: u64,
    actor: Actor,
}

/// The reads, or the writes, of one lane.
struct Track {
    lane: usize,
    access: Access,
    newest: u64,
    /// Spans in the order they ran. Most are pruned before anyone has to search them.
    log: Vec<Span>,
    /// Disjoint spans by their start, all older than the log.
    index: BTreeMap<u64, Span>,
    prune_at: usize,
}

const FIRST_PRUNING: usize = 256;

impl Track {
    fn index_the_log(&mut self) {
        for span in self.log.drain(..) {
            while let Some((_, &old)) = self.index.range(..span.end).next_back()
                && old.end > span.start
            {
                self.index.remove(&old.start);
                if old.end > span.end {
                    self.index.insert(
                        span.end,
                        Span {
                            start: span.end,
                            ..old
                        },
                    );
                }
                if old.start < span.start {
                    self.index.insert(
                        old.start,
                        Span {
                            end: span.start,
                            ..old
                        },
                    );
                }
            }
            self.index.insert(span.start, span);
        }
    }

    fn prune(&mut self, settled: u64) {
        self.log.retain(|span| span.tick > settled);
        self.index.retain(|_, span| span.tick > settled);
        self.index_the_log();
        self.prune_at = 2 * self.index.len() + FIRST_PRUNING;
    }
}

#[derive(Default)]
pub struct History(Vec<Track>);

impl History {
    pub fn conflict(&mut self, now: &Stamp, bytes: &Range<u64>, how: Access) -> Option<Conflict> {
        self.0.iter_mut().find_map(|track| {
            let known = now.before.get(track.lane);
            let both_read = how == Access::Read && track.access == Access::Read;
            if both_read || track.lane == now.point.lane || track.newest <= known {
                return None;
            }
            track.index_the_log();
            let spans = track.index.range(..bytes.end).rev().map(|(_, span)| span);
            let span = spans
                .take_while(|it| it.end > bytes.start)
                .find(|it| it.tick > known)?;
            let bytes = span.start.max(bytes.start)..span.end.min(bytes.end);
            Some(Conflict {
                actor: span.actor,
                access: track.access,
                bytes,
            })
        })
    }

    /// `settled` gives the tick of a lane that all work yet to run is known to follow.
    pub fn record(
        &mut self,
        (now, actor): (&Stamp, Actor),
        Range { start, end }: Range<u64>,
        access: Access,
        settled: impl Fn(usize) -> u64,
    ) {
        let (lane, tick) = (now.point.lane, now.point.tick);
        let found = self
            .0
            .iter()
            .position(|track| track.lane == lane && track.access == access);
        let at = found.unwrap_or_else(|| {
            // A block that lives long meets every lane, and most never come back to prune their own.
            if self.0.len() == self.0.capacity() {
                self.0.retain(|track| track.newest > settled(track.lane));
            }
            let (log, index) = Default::default();
            self.0.push(Track {
                lane,
                access,
                newest: 0,
                log,
                index,
                prune_at: FIRST_PRUNING,
            });
            self.0.len() - 1
        });
        let track = &mut self.0[at];
        if track.newest != tick && track.log.len() + track.index.len() >= track.prune_at {
            track.prune(settled(lane));
        }
        track.newest = tick;
        match track.log.last_mut() {
            Some(last) if last.tick == tick && (last.start..=last.end).contains(&start) => {
                last.end = last.end.max(end);
            }
            _ => track.log.push(Span {
                start,
                end,
                tick,
                actor,
            }),
        }
    }
}

/// Finds bytes that one of the `writes` shares with another, or with one of the `reads`.
pub fn overlap(writes: &mut [Range<u64>], reads: &[Range<u64>]) -> Option<Range<u64>> {
    let shared = |a: &Range<u64>, b: &Range<u64>| {
        Some(a.start.max(b.start)..a.end.min(b.end)).filter(|bytes| !bytes.is_empty())
    };
    writes.sort_unstable_by_key(|write| write.start);
    writes
        .windows(2)
        .find_map(|pair| shared(&pair[0], &pair[1]))
        .or_else(|| {
            reads.iter().find_map(|read| {
                shared(
                    writes.get(writes.partition_point(|write| write.end <= read.start))?,
                    read,
                )
            })
        })
}

#[cfg(test)]
mod tests {
    use super::super::clock::{Clock, Point};
    use super::*;

    #[test]
    fn lanes_are_forgotten_once_all_work_follows_them() {
        let at = |lane| Stamp {
            point: Point { lane, tick: 1 },
            before: Clock::default(),
        };
        let actor = Actor {
            name: "a read",
            call: 0,
            stream: None,
        };
        let (mut history, settled) = (History::default(), |lane| u64::from(lane > 0));
        for lane in 0..100 {
            history.record((&at(lane), actor), 0..4, Access::Read, settled);
        }
        assert!(history.0.len() <= 4);
        assert_eq!(history.0[0].lane, 0);
        assert!(history.conflict(&at(100), &(0..4), Access::Write).is_some());
    }
}
