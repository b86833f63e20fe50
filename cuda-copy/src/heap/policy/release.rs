//! Giving blocks back: at once where that needs no wait, and through the retire list otherwise.

use std::sync::PoisonError;

use super::block::{Block, Fenced, Kind};
use super::books::{Account, Books, Transit};
use super::retired::Released;
use super::{Heap, Source};
use crate::fence::Points;
use crate::support::checked::MutexGuard;
use crate::support::quietly;
use crate::{Result, Space};

type Locked<'a, S> = MutexGuard<'a, Books<S>>;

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
                self.books().retire(dropped);
            }
            return;
        }
        let mut books = self.books();
        let account = books.account(space, kind);
        account.counts.live -= size;
        account.note_dropped(size);
        books.changes += 1;
        let pooled = self.is_pooled(space);
        if kind == Kind::Workspace || pooled && dropped.is_at_home() {
            match books.spares.offer(dropped) {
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
            let (transit, home) = (books.begin_transit(), dropped.block.home.clone());
            drop(books);
            let unused = dropped.is_unused();
            // After a failure the block is on the retire list, for another try.
            _ = self.free(home.as_deref(), dropped, unused);
            self.arrive(self.books(), transit);
        } else if !pooled && dropped.is_unused() {
            books.account(space, kind).arena.give_back(address, size);
            drop(books);
        } else {
            books.retire(dropped);
        }
    }

    /// Stops accounting for a block that is no longer ours.
    pub(crate) fn give_away(&self, block: Block<S>) {
        if block.kind == Kind::Foreign {
            return std::mem::forget(block.owner);
        }
        let mut books = self.books();
        let account = books.account(block.space, block.kind);
        account.counts.live -= block.size;
        if self.is_pooled(block.space) || account.arena.remove_guest(block.address) {
            account.counts.held -= block.size;
        }
        books.changes += 1;
    }

    /// Leaks a block on which there is work whose end nothing marks.
    pub(crate) fn lose(&self, block: Block<S>) {
        self.source.keep_for_good();
        self.give_away(block);
    }

    /// Frees a pool block, within a transit. If that fails, the block is retired for another try.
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
        let mut books = self.books();
        if outcome.is_ok() {
            books.account(Space::Device, kind).counts.held -= size;
            books.changes += 1;
        } else {
            books.retire(dropped);
        }
        outcome
    }

    /// Disposes of unused blocks that have left the retire list, and unlocks the books. Pool blocks
    /// go on `stream` if they are of its lane: another busy stream could hold this thread up. One
    /// whose free fails is retired again, so the error matters only to a caller that needs the room.
    pub(super) fn settle(
        &self,
        mut books: Locked<'_, S>,
        stream: Option<&S::Stream>,
        mut released: Released<S>,
    ) -> Result<()> {
        let is_pooled =
            |block: &Block<S>| block.kind != Kind::Foreign && self.is_pooled(block.space);
        books.changes += u64::from(!released.is_empty());
        for Fenced { block, .. } in released.iter().filter(|it| it.block.kind != Kind::Foreign) {
            let account = books.account(block.space, block.kind);
            account.counts.retired -= block.size;
            if !is_pooled(block) {
                account.arena.give_back(block.address, block.size);
            }
        }
        let any_pooled = released.iter().any(|unused| is_pooled(&unused.block));
        let transit = any_pooled.then(|| books.begin_transit());
        drop(books);
        let Some(transit) = transit else {
            return Ok(());
        };
        let mut outcome = Ok(());
        // Owners go last, with `released`: they may allocate, or panic.
        for index in (0..released.len()).rev() {
            if is_pooled(&released[index].block) {
                let unused = released.swap_remove(index);
                let own = stream.filter(|stream| unused.block.lane == S::lane(stream));
                outcome = outcome.and(self.free(own, unused, false));
            }
        }
        self.arrive(self.books(), transit);
        outcome
    }

    pub(super) fn arrive(&self, mut books: Locked<'_, S>, transit: Transit) {
        books.end_transit(transit);
        if books.waiters > 0 {
            self.arrived.notify_all();
        }
    }

    /// Waits for the transits that have begun so far.
    pub(super) fn await_transits(&self) {
        let mut books = self.books();
        let horizon = books.next_transit;
        books.waiters += 1;
        while books.has_transit_before(horizon) {
            books = (self.arrived.wait(books)).unwrap_or_else(PoisonError::into_inner);
        }
        books.waiters -= 1;
    }

    /// Moves the spare blocks to the retire list. Those of `stream` are freed in its order instead,
    /// so that it can have their memory at once.
    pub(super) fn flush_spares(&self, stream: Option<&S::Stream>) {
        let mut books = self.books();
        let mut own = Vec::new();
        for spare in books.spares.drain() {
            if self.source.has_pool() && Some(spare.block.lane) == stream.map(S::lane) {
                own.push(spare);
            } else {
                books.retire(spare);
            }
        }
        if own.is_empty() {
            return;
        }
        let transit = books.begin_transit();
        drop(books);
        for spare in own {
            _ = self.free(stream, spare, false);
        }
        self.arrive(self.books(), transit);
    }

    pub(super) fn free_idle_slabs(&self, space: Space, kind: Kind) {
        self.free_slabs(space, kind, |account| account.arena.remove_idle_slabs());
    }

    /// Frees the slabs that `remove` takes out of the account's arena.
    pub(super) fn free_slabs(
        &self,
        space: Space,
        kind: Kind,
        remove: impl FnOnce(&mut Account) -> Vec<(u64, usize)>,
    ) {
        let mut books = self.books();
        let idle = remove(books.account(space, kind));
        if idle.is_empty() {
            return;
        }
        let transit = books.begin_transit();
        drop(books);
        for &(address, _) in &idle {
            // SAFETY: the slab came from the source, and the arena holds no block in it.
            unsafe { self.source.free_slab(space, address) };
        }
        let mut books = self.books();
        let (account, bytes) = (
            books.account(space, kind),
            idle.iter().map(|slab| slab.1).sum(),
        );
        account.counts.held -= bytes;
        account.note_dropped(bytes);
        books.changes += 1;
        self.arrive(books, transit);
    }

    /// Gives all that is unused in `space` back to the source.
    pub(crate) fn trim(&self, space: Space) -> Result<()> {
        if space == Space::Device {
            self.flush_spares(None);
            self.books().no_workspace = None;
        }
        let outcome = self.sweep(None, |_| true);
        self.free_idle_slabs(space, Kind::Buffer);
        if space == Space::Device {
            self.free_idle_slabs(space, Kind::Workspace);
        }
        outcome
    }

    /// Waits for every dropped block, and releases it. No buffer may be left.
    pub(crate) fn close(&self) {
        self.flush_spares(None);
        let retired = self.books().retired.drain();
        let mut released = Released::new();
        for retired in retired {
            if quietly(|| retired.marks.iter().try_for_each(S::wait)) {
                released.push(retired);
            } else {
                self.source.keep_for_good();
                std::mem::forget(retired.block.owner);
            }
        }
        _ = self.settle(self.books(), None, released);
        // Blocks whose first free failed are back on the list.
        self.sweep_all();
    }
}

impl<S: Source> Drop for Heap<S> {
    fn drop(&mut self) {
        for space in [Space::Device, Space::Pinned, Space::Managed] {
            self.free_idle_slabs(space, Kind::Buffer);
        }
        self.free_idle_slabs(Space::Device, Kind::Workspace);
    }
}
