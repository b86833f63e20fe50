//! The retire list: dropped blocks that the GPU may still be using.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::block::{Block, LaneKey};
use crate::fence::{Fence, Mark, Marks};
use crate::ledger::Point;

/// A lane is over budget with more blocks than this, however small they are.
const MOST_BLOCKS: usize = 4096;
/// The number of newest steps that a lane keeps whatever their size.
const STEPS_KEPT: u64 = 2;
/// A lane of the driver's pool that has seen none of this many allocations is swept by the others.
const IDLE_AFTER: u64 = 64;
/// How many other lanes one allocation looks at.
const NEIGHBOURS: usize = 4;

pub(super) struct Retired {
    pub(super) block: Block,
    pub(super) marks: Marks,
}

pub(super) type Released = SmallVec<[Block; 2]>;

/// The blocks of one allocating stream and one space, oldest first.
struct Lane {
    key: LaneKey,
    /// Each with its step: what was dropped between two allocations is one step of a pipeline.
    blocks: VecDeque<(Retired, u64)>,
    bytes: usize,
    step: u64,
    last_allocation: u64,
}

#[derive(Default)]
pub(super) struct RetireList {
    lanes: Vec<Lane>,
    allocations: u64,
    cursor: usize,
}

/// Polls marks, but never one that lies behind a mark found pending. A failed mark never passes.
#[derive(Default)]
struct Poller(SmallVec<[(u64, u64); 4]>);

impl Poller {
    fn passed(&mut self, mark: &Mark) -> bool {
        if mark.has_passed() {
            return true;
        }
        if self
            .0
            .iter()
            .any(|&(stream, seq)| stream == mark.stream() && seq <= mark.seq())
        {
            return false;
        }
        let passed = mark.poll().unwrap_or(false);
        if !passed {
            self.0.push((mark.stream(), mark.seq()));
        }
        passed
    }
}

impl Lane {
    fn remove(&mut self, index: usize) -> Option<Retired> {
        let (retired, _) = self.blocks.remove(index)?;
        self.bytes -= retired.block.size;
        Some(retired)
    }

    /// Releases the blocks whose marks have passed; unless `thorough`, only up to the first other.
    fn sweep(&mut self, thorough: bool, poller: &mut Poller, released: &mut Released) {
        let mut index = 0;
        while let Some((retired, _)) = self.blocks.get(index) {
            if retired.marks.iter().all(|mark| poller.passed(mark)) {
                released.extend(self.remove(index).map(|retired| retired.block));
            } else if thorough {
                index += 1;
            } else {
                break;
            }
        }
    }

    /// Whether only the lane's own blocks still hold its stream, which then never allocates again.
    fn is_deserted(&self) -> bool {
        let home = self.blocks.front().and_then(|(old, _)| old.block.home());
        home.is_some_and(|home| Arc::strong_count(home) <= self.blocks.len())
    }

    fn is_over(&self, budget: usize) -> bool {
        let old = self
            .blocks
            .front()
            .is_some_and(|(_, step)| step + STEPS_KEPT < self.step);
        old && (self.bytes > budget || self.blocks.len() > MOST_BLOCKS)
    }
}

impl RetireList {
    pub(super) fn push(&mut self, retired: Retired) {
        let key = retired.block.lane();
        let index = self
            .lanes
            .iter()
            .position(|lane| lane.key == key)
            .unwrap_or_else(|| {
                let last_allocation = self.allocations;
                self.lanes.push(Lane {
                    key,
                    blocks: VecDeque::new(),
                    bytes: 0,
                    step: 0,
                    last_allocation,
                });
                self.lanes.len() - 1
            });
        let lane = &mut self.lanes[index];
        lane.bytes += retired.block.size;
        lane.blocks.push_back((retired, lane.step));
    }

    /// The sweep at an allocation for lane `key`. It polls that lane and a few others, not all.
    pub(super) fn sweep_for(&mut self, key: LaneKey, budget: usize) -> Released {
        let (mut poller, mut released) = (Poller::default(), Released::new());
        self.allocations += 1;
        if let Some(lane) = self.lanes.iter_mut().find(|lane| lane.key == key) {
            lane.last_allocation = self.allocations;
            if lane
                .blocks
                .back()
                .is_some_and(|&(_, step)| step == lane.step)
            {
                lane.step += 1;
            }
            lane.sweep(false, &mut poller, &mut released);
            if lane.is_over(budget) {
                lane.sweep(true, &mut poller, &mut released);
            }
        }
        for _ in 0..NEIGHBOURS.min(self.lanes.len()) {
            self.cursor = (self.cursor + 1) % self.lanes.len();
            let lane = &mut self.lanes[self.cursor];
            let idle = self.allocations - lane.last_allocation > IDLE_AFTER || lane.is_deserted();
            // A busy stream frees its own pool blocks: the driver reuses those best. Slab blocks
            // are swept before any slab is added.
            if lane.key != key && (idle || lane.key == LaneKey::Foreign) {
                lane.sweep(
                    lane.key == LaneKey::Foreign && lane.blocks.len() < 64,
                    &mut poller,
                    &mut released,
                );
                if idle && lane.blocks.is_empty() {
                    self.lanes.swap_remove(self.cursor);
                    break;
                }
            }
        }
        released
    }

    /// Releases every block whose marks have passed, in the lanes that `wanted` picks.
    pub(super) fn sweep_all(&mut self, wanted: impl Fn(LaneKey) -> bool) -> Released {
        let (mut poller, mut released) = (Poller::default(), Released::new());
        for lane in self.lanes.iter_mut().filter(|lane| wanted(lane.key)) {
            lane.sweep(true, &mut poller, &mut released);
        }
        released
    }

    /// The marks of the oldest block of lane `key`, if the lane is over budget.
    pub(super) fn excess(&self, key: LaneKey, budget: usize) -> Option<Marks> {
        self.oldest(|lane| lane.key == key && lane.is_over(budget))
    }

    /// Removes the oldest block of lane `key`, if the lane is over budget.
    pub(super) fn pop_excess(&mut self, key: LaneKey, budget: usize) -> Option<Retired> {
        self.lanes
            .iter_mut()
            .find(|lane| lane.key == key && lane.is_over(budget))?
            .remove(0)
    }

    /// The marks of some lane's oldest block, among the lanes that `wanted` picks.
    pub(super) fn any(&self, wanted: impl Fn(LaneKey) -> bool) -> Option<Marks> {
        self.oldest(|lane| wanted(lane.key) && !lane.blocks.is_empty())
    }

    /// A fence for every block in the lanes that `wanted` picks.
    pub(super) fn all(&self, wanted: impl Fn(LaneKey) -> bool) -> Fence {
        let blocks = self
            .lanes
            .iter()
            .filter(|lane| wanted(lane.key))
            .flat_map(|lane| &lane.blocks);
        blocks
            .map(|(retired, _)| Fence(retired.marks.clone()))
            .collect()
    }

    fn oldest(&self, wanted: impl Fn(&Lane) -> bool) -> Option<Marks> {
        let (retired, _) = self
            .lanes
            .iter()
            .find(|lane| wanted(lane))?
            .blocks
            .front()?;
        Some(retired.marks.clone())
    }

    pub(super) fn drain(&mut self) -> Vec<Retired> {
        self.lanes
            .drain(..)
            .flat_map(|lane| lane.blocks)
            .map(|(retired, _)| retired)
            .collect()
    }
}
