//! Giving blocks back: at once where that needs no wait, and through the retire list otherwise.

use std::sync::PoisonError;

use super::block::{Block, Fenced, Kind};
use super::retired::Released;
use super::state::{Account, DriverCall, State};
use super::{Heap, Source};
use crate::fence::Points;
use crate::support::checked::MutexGuard;
use crate::support::quietly;
use crate::{Result, Space};

type Locked<'a, S> = MutexGuard<'a, State<S>>;

impl<S: Source> Heap<S> {
    /// Takes back a dropped block whose open work `marks` cover. Never waits.
    pub(crate) fn release(&self, block: Block<S>, marks: Points<S::Point>) {
        let mut dropped = Fenced { block, marks };
        let Block {
            size, space, kind, ..
        } = dropped.block;
        if size == 0 {
            return;
        }
        if kind == Kind::Foreign {
            if !(dropped.marks.iter()).all(|mark| S::poll(mark).unwrap_or(false)) {
                self.state().retire(dropped);
            }
            return;
        }
        let mut state = self.state();
        let account = state.account(space, kind);
        account.counts.live -= size;
        account.note_dropped(size);
        state.changes += 1;
        let pooled = self.is_pooled(space);
        if kind == Kind::Workspace || pooled && dropped.is_at_home() {
            match state.spares.offer(dropped) {
                Some(left_over) => dropped = left_over,
                None => return,
            }
        }
        let Block {
            address,
            size,
            kind,
            ..
        } = dropped.block;
        if pooled && dropped.is_at_home() {
            let (driver_call, home) = (state.begin_driver_call(), dropped.block.home.clone());
            drop(state);
            let unused = dropped.is_unused();
            // After a failure the block is on the retire list, for another try.
            _ = self.free(home.as_deref(), dropped, unused);
            self.end_driver_call(self.state(), driver_call);
        } else if !pooled && dropped.is_unused() {
            state.account(space, kind).arena.give_back(address, size);
            drop(state);
        } else {
            state.retire(dropped);
        }
    }

    /// Stops accounting for a block that is no longer ours.
    pub(crate) fn give_away(&self, block: Block<S>) {
        if block.kind == Kind::Foreign {
            return std::mem::forget(block.owner);
        }
        let mut state = self.state();
        let account = state.account(block.space, block.kind);
        account.counts.live -= block.size;
        if self.is_pooled(block.space) || account.arena.remove_guest(block.address) {
            account.counts.held -= block.size;
        }
        state.changes += 1;
    }

    /// Leaks a block on which there is work whose end nothing marks.
    pub(crate) fn lose(&self, block: Block<S>) {
        self.source.keep_for_good();
        self.give_away(block);
    }

    /// Frees a pool block, as part of a [`DriverCall`]. If that fails, the block is retired for another try.
    pub(super) fn free(
        &self,
        stream: Option<&S::Stream>,
        dropped: Fenced<S>,
        unused: bool,
    ) -> Result<()> {
        let Block {
            address,
            size,
            kind,
            ..
        } = dropped.block;
        // SAFETY: the block is the pool's, and nothing but its marks refers to it any more. The
        // stream is one of ours that is kept alive, or the one that the caller allocates on.
        let outcome = unsafe { self.source.free(stream, address, &dropped.marks, unused) };
        let mut state = self.state();
        if outcome.is_ok() {
            state.account(Space::Device, kind).counts.held -= size;
            state.changes += 1;
        } else {
            state.retire(dropped);
        }
        outcome
    }

    /// Disposes of unused blocks that have left the retire list, and unlocks the state. Pool blocks
    /// go on `stream` if they were allocated on it: another busy stream could hold this thread up. One
    /// whose free fails is retired again, so the error matters only to a caller that needs the room.
    pub(super) fn settle(
        &self,
        mut state: Locked<'_, S>,
        stream: Option<&S::Stream>,
        mut released: Released<S>,
    ) -> Result<()> {
        let is_pooled =
            |block: &Block<S>| block.kind != Kind::Foreign && self.is_pooled(block.space);
        state.changes += u64::from(!released.is_empty());
        for Fenced { block, .. } in released.iter().filter(|it| it.block.kind != Kind::Foreign) {
            let account = state.account(block.space, block.kind);
            account.counts.retired -= block.size;
            if !is_pooled(block) {
                account.arena.give_back(block.address, block.size);
            }
        }
        let any_pooled = released.iter().any(|unused| is_pooled(&unused.block));
        let driver_call = any_pooled.then(|| state.begin_driver_call());
        drop(state);
        let Some(driver_call) = driver_call else {
            return Ok(());
        };
        let mut outcome = Ok(());
        // Owners go last, with `released`: they may allocate, or panic.
        for index in (0..released.len()).rev() {
            if is_pooled(&released[index].block) {
                let unused = released.swap_remove(index);
                let own = stream.filter(|stream| unused.block.stream_key == S::key_of(stream));
                outcome = outcome.and(self.free(own, unused, false));
            }
        }
        self.end_driver_call(self.state(), driver_call);
        outcome
    }

    pub(super) fn end_driver_call(&self, mut state: Locked<'_, S>, driver_call: DriverCall) {
        state.end_driver_call(driver_call);
        if state.waiters > 0 {
            self.driver_call_ended.notify_all();
        }
    }

    /// Waits for the driver calls that have begun so far.
    pub(super) fn await_driver_calls(&self) {
        let mut state = self.state();
        let horizon = state.next_driver_call;
        state.waiters += 1;
        while state.has_driver_call_before(horizon) {
            state = (self.driver_call_ended.wait(state)).unwrap_or_else(PoisonError::into_inner);
        }
        state.waiters -= 1;
    }

    /// Moves the spare blocks to the retire list. Those of `stream` are freed in its order instead,
    /// so that it can have their memory at once.
    pub(super) fn flush_spares(&self, stream: Option<&S::Stream>) {
        let mut state = self.state();
        let mut own = Vec::new();
        for spare in state.spares.drain() {
            if self.source.has_pool() && Some(spare.block.stream_key) == stream.map(S::key_of) {
                own.push(spare);
            } else {
                state.retire(spare);
            }
        }
        if own.is_empty() {
            return;
        }
        let driver_call = state.begin_driver_call();
        drop(state);
        for spare in own {
            _ = self.free(stream, spare, false);
        }
        self.end_driver_call(self.state(), driver_call);
    }

    pub(super) fn free_idle_slabs(&self, space: Space, kind: Kind) -> Result<()> {
        self.free_slabs(space, kind, |account| account.arena.remove_idle_slabs())
    }

    /// Frees the slabs that `remove` takes out of the account's arena, and returns the first failure. A slab
    /// whose free fails still counts as held, and is kept for another try.
    pub(super) fn free_slabs(
        &self,
        space: Space,
        kind: Kind,
        remove: impl FnOnce(&mut Account) -> Vec<(u64, usize)>,
    ) -> Result<()> {
        let mut state = self.state();
        let idle = remove(state.account(space, kind));
        if idle.is_empty() {
            return Ok(());
        }
        let driver_call = state.begin_driver_call();
        drop(state);
        // SAFETY: each slab came from the source, and the arena holds no block in it.
        let free = |&(address, _): &(u64, usize)| unsafe { self.source.free_slab(space, address) };
        let outcomes = Vec::from_iter(idle.iter().map(free));
        let mut state = self.state();
        let account = state.account(space, kind);
        for (&(address, size), outcome) in idle.iter().zip(&outcomes) {
            if outcome.is_ok() {
                account.counts.held -= size;
                account.note_dropped(size);
            } else {
                account.arena.add_spent(address, size);
            }
        }
        state.changes += 1;
        self.end_driver_call(state, driver_call);
        outcomes.into_iter().collect()
    }

    /// Unloads the dropped modules if there are `at_least` so many, which waits for every stream. Their code and
    /// variables take device memory, so a request that is short of it waits for this as for a free.
    pub(crate) fn unload_modules(&self, at_least: usize) -> Result<()> {
        if self.source.dropped_modules() < at_least {
            return Ok(());
        }
        let driver_call = self.state().begin_driver_call();
        let outcome = self.source.unload_modules();
        let mut state = self.state();
        state.changes += 1;
        self.end_driver_call(state, driver_call);
        outcome
    }

    /// Gives all that is unused in `space` back to the source.
    pub(crate) fn trim(&self, space: Space) -> Result<()> {
        if space == Space::Device {
            self.release_caches(space);
            self.flush_spares(None);
            self.state().no_workspace = None;
        }
        let mut outcome = self.sweep(None, |_| true);
        outcome = outcome.and(self.free_idle_slabs(space, Kind::Buffer));
        if space == Space::Device {
            outcome = outcome.and(self.free_idle_slabs(space, Kind::Workspace));
        }
        outcome
    }

    /// Waits for every dropped block, and releases it. No buffer may be left.
    pub(crate) fn close(&self) {
        self.flush_spares(None);
        let retired = self.state().retired.drain();
        let mut released = Released::new();
        for retired in retired {
            if quietly(|| retired.marks.iter().try_for_each(S::wait)) {
                released.push(retired);
            } else {
                self.source.keep_for_good();
                std::mem::forget(retired.block.owner);
            }
        }
        _ = self.settle(self.state(), None, released);
        // Blocks whose first free failed are back on the list.
        self.sweep_all();
    }
}

impl<S: Source> Drop for Heap<S> {
    fn drop(&mut self) {
        for space in [Space::Device, Space::Pinned, Space::Managed] {
            quietly(|| self.free_idle_slabs(space, Kind::Buffer));
        }
        quietly(|| self.free_idle_slabs(Space::Device, Kind::Workspace));
    }
}
