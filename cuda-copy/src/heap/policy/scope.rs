//! The memory that could help a request which has run short, and each thing to do with it.

use std::sync::Arc;
use std::time::Instant;

use super::block::{Kind, ListKey, adoptions};
use super::sweep::earliest;
use super::{Heap, Need, Refusal, Source, living};
use crate::fence::{Point, Points, merge_all};
use crate::support::{page_size, unless_out_of_memory};
use crate::{Result, Space};

/// The memory whose release could help.
pub(super) struct Scope<'a, S: Source> {
    heap: &'a Heap<S>,
    need: &'a Need<'a, S>,
    pub(super) at_cap: bool,
    /// The other devices' heaps, if it is the host that has no room.
    others: Vec<Arc<Heap<S>>>,
    /// Later adoptions than these are not waited for, or another thread could keep the wait from ending.
    adoptions: u64,
}

/// How things stood just before an attempt.
pub(super) struct View<P> {
    /// Each stream's next mark that a dropped block waits for.
    next: Points<P>,
    changes: u64,
    /// Whether memory may come back with none of those marks passing.
    in_motion: bool,
    /// Whether some of the marks are of frees, which pass without a change in the state.
    has_frees: bool,
}

impl<P> View<P> {
    /// Whether an attempt that failed after `earlier` could now succeed.
    pub(super) fn has_news_since(&self, earlier: &Self) -> bool {
        self.changes != earlier.changes || earlier.has_frees
    }
}

impl<'a, S: Source> Scope<'a, S> {
    pub(super) fn new(heap: &'a Heap<S>, need: &'a Need<'a, S>, refusal: &Refusal) -> Self {
        let at_cap = matches!(refusal, Refusal::Cap);
        let mut others = Vec::new();
        if !at_cap && need.space == Space::Pinned {
            others.extend(living(&heap.family).filter(|other| !std::ptr::eq(&**other, heap)));
        }
        Self {
            heap,
            need,
            at_cap,
            others,
            adoptions: adoptions(),
        }
    }

    fn heaps(&self) -> impl Iterator<Item = &Heap<S>> {
        std::iter::once(self.heap).chain(self.others.iter().map(|other| &**other))
    }

    fn covers(&self, space: Space, kind: Kind) -> bool {
        let wanted = self.need.space;
        if self.at_cap {
            return space == wanted && matches!(kind, Kind::Buffer | Kind::Staging);
        }
        let same_memory = (space == Space::Pinned) == (wanted == Space::Pinned);
        (same_memory || self.heap.source.is_integrated())
            && (kind != Kind::Foreign || self.need.drops_owners)
    }

    fn covers_list(&self) -> impl Fn(ListKey) -> bool {
        |key| self.covers(key.space, key.kind)
    }

    fn accounts(&self) -> impl Iterator<Item = (Space, Kind)> {
        let buffers = [Space::Device, Space::Pinned, Space::Managed].map(|it| (it, Kind::Buffer));
        let all = buffers
            .into_iter()
            .chain([(Space::Device, Kind::Workspace)]);
        all.filter(|&(space, kind)| self.covers(space, kind))
    }

    /// Whether the driver's pool matters. The cap counts a block only until its free is enqueued.
    fn covers_pool(&self) -> bool {
        !self.at_cap && self.heap.source.has_pool() && self.covers(Space::Device, Kind::Buffer)
    }

    pub(super) fn pending_frees(&self) -> Points<S::Point> {
        match self.covers_pool() {
            true => self.heap.source.pending_frees(),
            false => Points::new(),
        }
    }

    /// The stream that asks, if it is of `heap`'s device.
    fn stream_of(&self, heap: &Heap<S>) -> Option<&S::Stream> {
        self.need.stream.filter(|_| std::ptr::eq(heap, self.heap))
    }

    pub(super) fn release_workspaces(&self) {
        if self.covers(Space::Device, Kind::Buffer) {
            (self.heaps()).for_each(|heap| heap.release_caches(Space::Device));
        }
    }

    pub(super) fn empty_caches(&self) {
        self.release_workspaces();
        for heap in self.heaps() {
            if self.covers(Space::Pinned, Kind::Buffer) {
                heap.release_caches(Space::Pinned);
            }
            if self.covers(Space::Device, Kind::Buffer) {
                heap.flush_spares(self.stream_of(heap));
            }
        }
    }

    /// Releases what has passed, and notes what has not.
    pub(super) fn collect(&self) -> Result<View<S::Point>> {
        for heap in self.heaps() {
            heap.sweep(self.stream_of(heap), self.covers_list())?;
        }
        let (mut marks, mut changes, mut in_motion) = (Vec::new(), 0, false);
        for heap in self.heaps() {
            let state = heap.state();
            let blocks = || state.retired.blocks(self.covers_list());
            marks.extend(earliest(blocks().flat_map(|it| it.open_marks())));
            changes += state.changes;
            in_motion |=
                state.has_driver_call_before(u64::MAX) || blocks().any(|it| it.is_unused());
        }
        let mut frees = self.pending_frees();
        // Asking is what tells the driver that finished frees are done.
        Heap::<S>::poll_marks(&mut frees);
        frees.retain(|free| !free.has_passed());
        if self.covers_pool() {
            self.heap.source.trim_pool()?;
        }
        Ok(View {
            next: earliest(marks.iter().chain(&frees)),
            has_frees: !frees.is_empty(),
            changes,
            in_motion,
        })
    }

    /// The end of all work on dropped blocks.
    pub(super) fn backlog(&self) -> Points<S::Point> {
        let mut ends = self.pending_frees();
        for heap in self.heaps() {
            let state = heap.state();
            let blocks = state.retired.blocks(self.covers_list());
            merge_all(&mut ends, blocks.flat_map(|it| it.open_marks()));
        }
        ends
    }

    /// Whether an owner is still to be dropped, which may hold a buffer of ours in the space that is short.
    pub(super) fn awaits_an_owner(&self) -> bool {
        let wanted = |key: ListKey| {
            (key.space, key.kind) == (self.need.space, Kind::Foreign)
                && self.covers(key.space, key.kind)
        };
        self.heaps().any(|heap| {
            (heap.state().retired.blocks(wanted)).any(|it| it.block.adoption < self.adoptions)
        })
    }

    /// Waits until a mark has passed or the state has changed. `backlog` has not all passed.
    pub(super) fn wait(
        &self,
        view: &View<S::Point>,
        backlog: &[S::Point],
        start: Instant,
    ) -> Result<()> {
        let next = earliest(view.next.iter().chain(backlog));
        let is_unchanged = || {
            let changes = self.heaps().map(|heap| heap.state().changes);
            changes.sum::<u64>() == view.changes
        };
        if let [only] = &next[..]
            && !view.in_motion
            && is_unchanged()
        {
            return S::wait(only);
        }
        // The driver has no wait for the first of several events.
        loop {
            S::pause(start);
            for mark in &next {
                if S::poll(mark)? {
                    return Ok(());
                }
            }
            if view.in_motion || !is_unchanged() {
                return Ok(());
            }
        }
    }

    pub(super) fn await_driver_calls(&self) {
        self.heaps().for_each(Heap::await_driver_calls);
    }

    /// Frees all that it can, and returns the first failure.
    pub(super) fn free_idle_slabs(&self) -> Result<()> {
        let mut outcome = Ok(());
        for heap in self.heaps() {
            for (space, kind) in self.accounts() {
                outcome = outcome.and(heap.free_idle_slabs(space, kind));
            }
        }
        outcome
    }

    /// Modules take device memory, and count against no cap.
    pub(super) fn unload_modules(&self) -> Result<()> {
        if self.at_cap || !self.covers(Space::Device, Kind::Buffer) {
            return Ok(());
        }
        // The wait for the device takes a byte. If even that is lacking, the request's own refusal says more.
        (self.heaps()).try_for_each(|heap| unless_out_of_memory(heap.unload_modules(1)).map(drop))
    }

    /// The bytes that are dropped and not yet back, and a wrapping count of all that ever were.
    pub(super) fn dropped(&self) -> (usize, usize) {
        let (mut now, mut ever) = (0_usize, 0_usize);
        for heap in self.heaps() {
            let mut state = heap.state();
            for (space, kind) in self.accounts() {
                let account = state.account(space, kind);
                ever = ever.wrapping_add(account.ever_dropped);
                now += match heap.is_pooled(space) {
                    true => account.counts.held - account.incoming - account.counts.live,
                    false => account.counts.retired,
                };
            }
        }
        (now, ever)
    }

    /// Whether the request would fail even with every dropped block back.
    pub(super) fn is_hopeless(&self) -> bool {
        let Need {
            space, kind, size, ..
        } = *self.need;
        let (counts, cap) = {
            let mut state = self.heap.state();
            (state.counts(space), state.account(space, kind).cap)
        };
        let limit = match cap {
            _ if size == 0 => return false,
            Some(cap) if self.at_cap => cap,
            _ if space == Space::Device => self.heap.source.total(space),
            // The host's total is only an estimate, and what we hold has been shown to fit.
            _ => self.heap.source.total(space).saturating_add(counts.held),
        };
        size > limit || counts.live.saturating_add(size) > limit && !self.awaits_an_owner()
    }

    /// How many bytes the request lacks, at least.
    pub(super) fn deficit(&self) -> Result<usize> {
        let Need {
            space, kind, size, ..
        } = *self.need;
        if self.at_cap {
            let unit = if self.heap.is_pooled(space) {
                1
            } else {
                page_size()
            };
            let allowance = self.heap.state().account(space, kind).allowance();
            return Ok(size.next_multiple_of(unit).saturating_sub(allowance));
        }
        let free = self.heap.source.free_bytes(space)?;
        // Enough that is free, but in pieces, is no help.
        Ok(if free < size { size - free } else { size })
    }
}
