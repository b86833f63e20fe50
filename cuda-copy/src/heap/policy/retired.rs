//! The retire list: dropped blocks that the GPU may still be using.
//!
//! It only looks at what somebody has seen pass, and says which marks are worth polling.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Source;
use super::block::{Fenced, Kind, ListKey};
use crate::fence::Points;

/// The number of newest steps that a list keeps whatever their size.
const STEPS_KEPT: u64 = 2;
/// A list that has seen none of this many allocations is swept by the others.
const IDLE_AFTER: u64 = 64;
/// How many other lists one allocation looks at.
const NEIGHBOURS: usize = 4;
/// Up to this many foreign blocks are all looked at. They have no order, being of any stream.
const FEW_FOREIGN: usize = 64;

pub(super) type Released<S> = SmallVec<[Fenced<S>; 2]>;

/// The blocks of one allocating stream, space and kind, oldest first.
struct List<S: Source> {
    key: ListKey,
    /// Each with its step: what was dropped between two allocations is one step of a pipeline.
    blocks: VecDeque<(Fenced<S>, u64)>,
    bytes: usize,
    step: u64,
    last_allocation: u64,
}

pub(super) struct RetireList<S: Source> {
    lists: Vec<List<S>>,
    allocations: u64,
    cursor: usize,
}

impl<S: Source> List<S> {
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

    /// Whether only the list's own blocks still hold its stream, which then never allocates again.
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
            lists: Vec::new(),
            allocations: 0,
            cursor: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lists.iter().all(|list| list.blocks.is_empty())
    }

    fn list(&mut self, key: ListKey) -> Option<&mut List<S>> {
        self.lists.iter_mut().find(|list| list.key == key)
    }

    pub(super) fn push(&mut self, retired: Fenced<S>) {
        let key = retired.block.key();
        let index = self.lists.iter().position(|list| list.key == key);
        let index = index.unwrap_or_else(|| {
            self.lists.push(List {
                key,
                blocks: VecDeque::new(),
                bytes: 0,
                step: 0,
                last_allocation: self.allocations,
            });
            self.lists.len() - 1
        });
        let list = &mut self.lists[index];
        list.bytes += retired.block.size;
        list.blocks.push_back((retired, list.step));
    }

    /// Notes an allocation for list `key`, and picks the few other lists that it is to sweep.
    pub(super) fn note_allocation(&mut self, key: ListKey) -> SmallVec<[ListKey; NEIGHBOURS + 1]> {
        self.allocations += 1;
        let (now, mut picked) = (self.allocations, SmallVec::new());
        if let Some(list) = self.list(key) {
            list.last_allocation = now;
            if let Some(&(_, step)) = list.blocks.back() {
                list.step = list.step.max(step + 1);
                picked.push(key);
            }
        }
        for _ in 0..NEIGHBOURS.min(self.lists.len()) {
            self.cursor = (self.cursor + 1) % self.lists.len();
            let list = &self.lists[self.cursor];
            // A busy stream frees its own pool blocks: the driver reuses those best. Slab blocks
            // are swept before any slab is added.
            let idle = now - list.last_allocation > IDLE_AFTER || list.is_deserted();
            if list.blocks.is_empty() {
                if idle {
                    self.lists.swap_remove(self.cursor);
                }
            } else if list.key != key && (idle || list.key.kind == Kind::Foreign) {
                picked.push(list.key);
            }
        }
        picked
    }

    /// Releases the oldest blocks of some lists. Also returns the marks that hold up the next.
    pub(super) fn sweep_fronts(&mut self, keys: &[ListKey]) -> (Released<S>, Points<S::Point>) {
        let (mut released, mut probes) = (Released::new(), Points::new());
        for &key in keys {
            if let Some(index) = self.lists.iter().position(|list| list.key == key) {
                let list = &mut self.lists[index];
                let is_deserted = list.is_deserted();
                list.sweep_front(&mut released, &mut probes);
                if is_deserted && list.blocks.is_empty() {
                    self.lists.swap_remove(index);
                }
            }
        }
        (released, probes)
    }

    /// Releases every unused block of the lists that `wanted` picks.
    pub(super) fn sweep_all(&mut self, wanted: impl Fn(ListKey) -> bool) -> Released<S> {
        let mut released = Released::new();
        for list in self.lists.iter_mut().filter(|list| wanted(list.key)) {
            list.sweep_all(&mut released);
        }
        released
    }

    pub(super) fn blocks(
        &self,
        wanted: impl Fn(ListKey) -> bool,
    ) -> impl Iterator<Item = &Fenced<S>> {
        let lists = self.lists.iter().filter(move |list| wanted(list.key));
        lists.flat_map(|list| &list.blocks).map(|(block, _)| block)
    }

    /// The oldest block of list `key`, if the list is over budget.
    pub(super) fn excess(&mut self, key: ListKey, budget: usize) -> Option<&Fenced<S>> {
        let list = self.list(key).filter(|list| list.is_over(budget))?;
        list.blocks.front().map(|(oldest, _)| oldest)
    }

    /// As [`excess`](Self::excess), and removes it.
    pub(super) fn pop_excess(&mut self, key: ListKey, budget: usize) -> Option<Fenced<S>> {
        let list = self.list(key).filter(|list| list.is_over(budget))?;
        list.pop_front_if(|_| true)
    }

    pub(super) fn drain(&mut self) -> Released<S> {
        let blocks = self.lists.drain(..).flat_map(|list| list.blocks);
        blocks.map(|(retired, _)| retired).collect()
    }
}
