//! Vector clocks: which operations are known to precede which.

use std::fmt;
use std::sync::Arc;

/// The end of the first `tick` operations of a lane.
#[derive(Clone, Copy)]
pub struct Point {
    pub lane: usize,
    pub tick: u64,
}

/// For each lane, how many of its operations come before. Clones share storage until one changes.
#[derive(Clone, Default)]
pub struct Clock(Arc<Vec<u64>>);

impl Clock {
    pub fn get(&self, lane: usize) -> u64 {
        self.0.get(lane).copied().unwrap_or(0)
    }

    fn raise(&mut self, Point { lane, tick }: Point) {
        if self.get(lane) < tick {
            let ticks = Arc::make_mut(&mut self.0);
            ticks.resize(ticks.len().max(lane + 1), 0);
            ticks[lane] = tick;
        }
    }

    pub fn join(&mut self, other: &Clock) {
        for (lane, &tick) in other.0.iter().enumerate() {
            self.raise(Point { lane, tick });
        }
    }

    /// Takes in a point and everything before it.
    pub fn follow(&mut self, stamp: &Stamp) {
        self.join(&stamp.before);
        self.raise(stamp.point);
    }
}

/// A point, with what precedes it on other lanes.
#[derive(Clone)]
pub struct Stamp {
    pub point: Point,
    pub before: Clock,
}

/// An operation, as reports name it.
#[derive(Clone, Copy)]
pub struct Actor {
    pub name: &'static str,
    pub call: u64,
    /// Streams are numbered in order of creation, from 1. A legacy stream is 0.
    pub stream: Option<u32>,
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (call {}", self.name, self.call)?;
        match self.stream {
            None => write!(f, ")"),
            Some(0) => write!(f, ", legacy stream)"),
            Some(number) => write!(f, ", stream {number})"),
        }
    }
}
