//! Finding the retired blocks whose work has finished. Marks are polled outside the lock.

use std::collections::BTreeMap;
use std::time::Instant;

use super::block::{Kind, ListKey};
use super::{Heap, Source};
use crate::fence::{Point, Points};
use crate::{Result, Space};

/// Of each stream's `points`, the one that passes first.
pub(super) fn earliest<'a, P: Point + 'a>(points: impl Iterator<Item = &'a P>) -> Points<P> {
    let mut first = BTreeMap::<u64, &P>::new();
    for point in points {
        let known = first.entry(point.stream()).or_insert(point);
        if known.covers(point) {
            *known = point;
        }
    }
    first.into_values().cloned().collect()
}

impl<S: Source> Heap<S> {
    /// Finds how far each stream has come among `marks`, with few polls. Returns whether any has
    /// passed. A failed mark never does, and whoever waits for it will learn why.
    pub(super) fn poll_marks(marks: &mut [S::Point]) -> bool {
        let passed = |mark: &S::Point| S::poll(mark).unwrap_or(false);
        marks.sort_unstable_by_key(|mark| (mark.stream(), mark.seq()));
        let mut any = false;
        for of_one_stream in marks.chunk_by(|a, b| a.stream() == b.stream()) {
            if let [first, rest @ ..] = of_one_stream
                && passed(first)
            {
                any = true;
                if let [between @ .., last] = rest
                    && !passed(last)
                {
                    _ = between.partition_point(passed);
                }
            }
        }
        any
    }

    /// Releases every block whose work has finished, in the lists that `wanted` picks.
    pub(super) fn sweep(
        &self,
        stream: Option<&S::Stream>,
        wanted: impl Fn(ListKey) -> bool,
    ) -> Result<()> {
        let mut state = self.state();
        let mut firsts = earliest((state.retired.blocks(&wanted)).flat_map(|it| it.open_marks()));
        if !firsts.is_empty() {
            drop(state);
            // Behind a stalled stream there may be very many marks, so they are listed only now.
            if Self::poll_marks(&mut firsts) {
                let state = self.state();
                let open = (state.retired.blocks(&wanted)).flat_map(|it| it.open_marks());
                let is_stalled = |mark: &S::Point| {
                    let found = firsts.binary_search_by_key(&mark.stream(), Point::stream);
                    found.is_ok_and(|index| !firsts[index].has_passed())
                };
                let mut later = Vec::from_iter(open.filter(|mark| !is_stalled(mark)).cloned());
                drop(state);
                Self::poll_marks(&mut later);
            }
            state = self.state();
        }
        let released = state.retired.sweep_all(&wanted);
        self.settle(state, stream, released)
    }

    /// Releases every retired block whose work has finished. It enqueues nothing on a user's
    /// stream, so one that was just synchronized stays idle.
    pub(crate) fn sweep_all(&self) {
        _ = self.sweep(None, |_| true);
    }

    /// Drops the foreign owners whose work has finished.
    pub(crate) fn sweep_foreign(&self) {
        _ = self.sweep(None, |key| key.kind == Kind::Foreign);
    }

    /// What starts an allocation: a look at the oldest blocks of its stream's retire list and of a few others, and
    /// then back-pressure.
    pub(super) fn tend(&self, stream: &S::Stream, key: ListKey, may_wait: bool) -> Result<()> {
        let mut state = self.state();
        let lists = state.retired.note_allocation(key);
        if lists.is_empty() {
            return Ok(());
        }
        let account = state.account(key.space, key.kind);
        let (budget, must_yield) = (account.retire_budget, account.overtaken > 0 && may_wait);
        loop {
            let (released, mut probes) = state.retired.sweep_fronts(&lists);
            let is_over = state.retired.excess(key, budget).is_some();
            _ = self.settle(state, Some(stream), released);
            if Self::poll_marks(&mut probes) {
                drop(probes);
                state = self.state();
            } else if must_yield {
                return self.give_way(stream, key);
            } else if is_over {
                return self.push_back(stream, key, budget);
            } else {
                return Ok(());
            }
        }
    }

    /// While another request is being overtaken, a stream waits for its own dropped blocks before it
    /// takes more. A pipeline would otherwise keep that request waiting for as long as it runs.
    #[cold]
    fn give_way(&self, stream: &S::Stream, key: ListKey) -> Result<()> {
        let start = Instant::now();
        loop {
            self.sweep(Some(stream), |other| other == key)?;
            let mut state = self.state();
            let is_needed = state.account(key.space, key.kind).overtaken > 0;
            let own = state.retired.blocks(|other| other == key);
            let next = own.flat_map(|it| it.open_marks()).next().cloned();
            drop(state);
            let Some(mark) = next.filter(|_| is_needed) else {
                return Ok(());
            };
            S::pause(start);
            S::poll(&mark)?;
        }
    }

    #[cold]
    fn push_back(&self, stream: &S::Stream, key: ListKey, budget: usize) -> Result<()> {
        crate::support::event!(DEBUG, space = %key.space, budget, "back-pressure at the retire budget");
        self.sweep(Some(stream), |other| other == key)?;
        loop {
            let mut state = self.state();
            if self.is_pooled(key.space) {
                let Some(oldest) = state.retired.pop_excess(key, budget) else {
                    return Ok(());
                };
                state.account(Space::Device, key.kind).counts.retired -= oldest.block.size;
                let driver_call = state.begin_driver_call();
                drop(state);
                // The stream waits for the oldest block, and the host does not.
                let outcome = self.free(Some(stream), oldest, false);
                self.end_driver_call(self.state(), driver_call);
                outcome?;
            } else {
                let Some(oldest) = state.retired.excess(key, budget) else {
                    return Ok(());
                };
                let marks = oldest.marks.clone();
                drop(state);
                marks.iter().try_for_each(S::wait)?;
                let mut state = self.state();
                let (released, _probes) = state.retired.sweep_fronts(&[key]);
                self.settle(state, None, released)?;
            }
        }
    }
}
