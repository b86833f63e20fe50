//! The retire list: dropped blocks that the GPU may still be using.
//!
//! It only looks at what somebody has seen pass, and says which marks are worth polling.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Source;
use super::block::{Fenced, Kind, LaneKey};
use crate::fence::Points;

/// The number of newest steps that a lane keeps whatever their size.
const STEPS_KEPT: u64 = 2;
/// A lane that has seen none of this many allocations is swept by the others.
const IDLE_AFTER: u64 = 64;
/// How many other lanes one allocation looks at.
const NEIGHBOURS: usize = 4;
/// Up to this many foreign blocks are all looked at. They have no order, being of any stream.
const FEW_FOREIGN: usize = 64;

pub(super) type Released<S> = SmallVec<[Fenced<S>; 2]>;

/// The blocks of one allocating stream, space and kind, oldest first.
struct Lane<S: Source> {
    key: LaneKey,
    /// Each with its step: what was dropped between two allocations is one step of a pipeline.
    blocks: VecDeque<(Fenced<S>, u64)>,
    bytes: usize,
    step: u64,
    last_allocation: u64,
}

pub(super) struct RetireList<S: Source> {
    lanes: Vec<Lane<S>>,
    allocations: u64,
    cursor: usize,
}

impl<S: Source> Lane<S> {
    fn pop_front_if(&mut self, wanted: impl Fn(&Fenced<S>) -> bool) -> Option<Fenced<S>> {
        let (oldest, _) = self.blocks.pop_front_if(|(oldest, _)| wanted(oldest))?;
        self.bytes -= oldest.block.size;
        Some(oldest)
    }

    /// Releases blocks up to the first that is in use, and adds that one's marks to `probes`.
    fn sweep_front(&mut self, released: &mut Released<S>, probes: &mut Points<S::Point>) {
        if self.key.kind == Kind::Foreign && self.blocks.len() <= FEW_FOREIGN {
            self.sweep_all(released);
            let blocks = self.blocks.iter();
            return probes.extend(blocks.flat_map(|(open, _)| open.open_marks()).cloned());
        }
        released.extend(std::iter::from_fn(|| self.pop_front_if(Fenced::is_unused)));
        if let Some((oldest, _)) = self.blocks.front() {
            probes.extend(oldest.open_marks().cloned());
        }
    }

    fn sweep_all(&mut self, released: &mut Released<S>) {
        for _ in 0..self.blocks.len() {
            match self.blocks.pop_front() {
                Some((retired, _)) if retired.is_unused() => {
                    self.bytes -= retired.block.size;
                    released.push(retired);
                }
                in_use => self.blocks.extend(in_use),
            }
        }
    }

    /// Whether only the lane's own blocks still hold its stream, which then never allocates again.
    fn is_deserted(&self) -> bool {
        let home = (self.blocks.front()).and_then(|(old, _)| old.block.home.as_ref());
        home.is_some_and(|home| Arc::strong_count(home) <= self.blocks.len())
    }

    fn is_over(&self, budget: usize) -> bool {
        let is_old = |(_, step): &(_, u64)| step + STEPS_KEPT < self.step;
        self.key.kind == Kind::Buffer
            && self.bytes > budget
            && self.blocks.front().is_some_and(is_old)
    }
}

impl<S: Source> RetireList<S> {
    pub(super) fn new() -> Self {
        Self {
            lanes: Vec::new(),
            allocations: 0,
            cursor: 0,
        }
    }

    fn lane(&mut self, key: LaneKey) -> Option<&mut Lane<S>> {
        self.lanes.iter_mut().find(|lane| lane.key == key)
    }

    pub(super) fn push(&mut self, retired: Fenced<S>) {
        let key = retired.block.key();
        let index = self.lanes.iter().position(|lane| lane.key == key);
        let index = index.unwrap_or_else(|| {
            self.lanes.push(Lane {
                key,
                blocks: VecDeque::new(),
                bytes: 0,
                step: 0,
                last_allocation: self.allocations,
            });
            self.lanes.len() - 1
        });
        let lane = &mut self.lanes[index];
        lane.bytes += retired.block.size;
        lane.blocks.push_back((retired, lane.step));
    }

    /// Notes an allocation for lane `key`, and picks the few other lanes that it is to sweep.
    pub(super) fn note_allocation(&mut self, key: LaneKey) -> SmallVec<[LaneKey; NEIGHBOURS + 1]> {
        self.allocations += 1;
        let (now, mut picked) = (self.allocations, SmallVec::new());
        if let Some(lane) = self.lane(key) {
            lane.last_allocation = now;
            if let Some(&(_, step)) = lane.blocks.back() {
                lane.step = lane.step.max(step + 1);
                picked.push(key);
            }
        }
        for _ in 0..NEIGHBOURS.min(self.lanes.len()) {
            self.cursor = (self.cursor + 1) % self.lanes.len();
            let lane = &self.lanes[self.cursor];
            // A busy stream frees its own pool blocks: the driver reuses those best. Slab blocks
            // are swept before any slab is added.
            let idle = now - lane.last_allocation > IDLE_AFTER || lane.is_deserted();
            if lane.blocks.is_empty() {
                if idle {
                    self.lanes.swap_remove(self.cursor);
                }
            } else if lane.key != key && (idle || lane.key.kind == Kind::Foreign) {
                picked.push(lane.key);
            }
        }
        picked
    }

    /// Releases the oldest blocks of some lanes. Also returns the marks that hold up the next.
    pub(super) fn sweep_fronts(&mut self, keys: &[LaneKey]) -> (Released<S>, Points<S::Point>) {
        let (mut released, mut probes) = (Released::new(), Points::new());
        for &key in keys {
            if let Some(index) = self.lanes.iter().position(|lane| lane.key == key) {
                let lane = &mut self.lanes[index];
                let is_deserted = lane.is_deserted();
                lane.sweep_front(&mut released, &mut probes);
                if is_deserted && lane.blocks.is_empty() {
                    self.lanes.swap_remove(index);
                }
            }
        }
        (released, probes)
    }

    /// Releases every unused block of the lanes that `wanted` picks.
    pub(super) fn sweep_all(&mut self, wanted: impl Fn(LaneKey) -> bool) -> Released<S> {
        let mut released = Released::new();
        for lane in self.lanes.iter_mut().filter(|lane| wanted(lane.key)) {
            lane.sweep_all(&mut released);
        }
        released
    }

    pub(super) fn blocks(
        &self,
        wanted: impl Fn(LaneKey) -> bool,
    ) -> impl Iterator<Item = &Fenced<S>> {
        let lanes = self.lanes.iter().filter(move |lane| wanted(lane.key));
        lanes.flat_map(|lane| &lane.blocks).map(|(block, _)| block)
    }

    /// The oldest block of lane `key`, if the lane is over budget.
    pub(super) fn excess(&mut self, key: LaneKey, budget: usize) -> Option<&Fenced<S>> {
        let lane = self.lane(key).filter(|lane| lane.is_over(budget))?;
        lane.blocks.front().map(|(oldest, _)| oldest)
    }

    /// As [`excess`](Self::excess), and removes it.
    pub(super) fn pop_excess(&mut self, key: LaneKey, budget: usize) -> Option<Fenced<S>> {
        let lane = self.lane(key).filter(|lane| lane.is_over(budget))?;
        lane.pop_front_if(|_| true)
    }

    pub(super) fn drain(&mut self) -> Released<S> {
        let blocks = self.lanes.drain(..).flat_map(|lane| lane.blocks);
        blocks.map(|(retired, _)| retired).collect()
    }
}
