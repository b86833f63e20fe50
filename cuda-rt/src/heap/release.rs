//! Giving blocks back: at once where that needs no wait, and through the retire list otherwise.

use super::block::{Block, LaneKey, Origin, lane_of};
use super::retired::{Released, Retired};
use super::{Heap, State, plain};
use crate::error::quietly;
use crate::fence::Marks;
use crate::ledger::Point;
use crate::stream::StreamCore;
use crate::{Fence, Result, Space};

impl State {
    fn retire(&mut self, retired: Retired) {
        if !matches!(retired.block.origin, Origin::Foreign(_)) {
            self.account(retired.block.space).retired += retired.block.size;
        }
        self.retired.push(retired);
    }

    /// Accounts for blocks that have left the retire list, and returns slab blocks to their slabs.
    /// What is left must be disposed of outside the lock.
    fn settle(&mut self, mut released: Released) -> Released {
        released.retain(|block| {
            let account = self.account(block.space);
            match block.origin {
                Origin::Pool { .. } => account.retired -= block.size,
                Origin::Slab { .. } => {
                    account.retired -= block.size;
                    account.arena.give_back(block.address, block.size);
                    return false;
                }
                Origin::Nothing | Origin::Foreign(_) => {}
            }
            true
        });
        released
    }
}

impl Heap {
    /// Takes back a dropped block whose open work `marks` cover. Never waits.
    pub(crate) fn release(&self, block: Block, marks: Marks) {
        let dropped = Retired { block, marks };
        let Block {
            address,
            size,
            space,
            ..
        } = dropped.block;
        match dropped.block.origin {
            Origin::Nothing => {}
            Origin::Foreign(_) => {
                if !dropped
                    .marks
                    .iter()
                    .all(|mark| mark.poll().unwrap_or(false))
                {
                    self.state().retire(dropped);
                }
            }
            Origin::Slab { .. } => {
                let mut state = self.state();
                state.account(space).live -= size;
                if dropped.marks.is_empty() {
                    state.account(space).arena.give_back(address, size);
                } else {
                    state.retire(dropped);
                }
            }
            Origin::Pool { .. } => {
                let home = dropped.block.home().map(|home| home.id());
                let mut state = self.state();
                state.account(space).live -= size;
                if !dropped.marks.iter().all(|mark| Some(mark.stream()) == home) {
                    return state.retire(dropped);
                }
                let Some(left_over) = state.spares.offer(dropped) else {
                    return;
                };
                drop(state);
                self.free_at_home(left_over);
            }
        }
    }

    /// Stops accounting for a block that will never come back.
    pub(crate) fn abandon(&self, block: Block) {
        let mut state = self.state();
        let account = state.account(block.space);
        match block.origin {
            Origin::Nothing => {}
            Origin::Foreign(owner) => std::mem::forget(owner),
            Origin::Slab { .. } => account.live -= block.size,
            Origin::Pool { .. } => {
                account.live -= block.size;
                account.held -= block.size;
            }
        }
    }

    /// Frees a pool block in order on the stream that allocated it, or on ours if that is foreign.
    fn free_at_home(&self, retired: Retired) {
        let home = retired.block.home().cloned();
        if let Some(stream) = home
            .as_deref()
            .or(self.pool.as_ref().map(|pool| &pool.service))
        {
            let _ = self.free_on(stream, retired);
        }
    }

    /// Frees a pool block on a live stream. If that fails, the block is retired for another try.
    pub(super) fn free_on(&self, stream: &StreamCore, retired: Retired) -> Result<()> {
        let Some(pool) = &self.pool else {
            return Ok(());
        };
        // SAFETY: the block is the pool's, and nothing but its marks refers to it any more.
        let outcome = unsafe { pool.free(stream, retired.block.address, &retired.marks) };
        match outcome {
            Ok(()) => self.state().account(Space::Device).held -= retired.block.size,
            Err(_) => self.state().retire(retired),
        }
        outcome
    }

    /// Frees pool blocks and drops foreign owners, all of whose work has finished. Pool blocks go on
    /// `stream` if they are of its lane: another busy stream could hold this thread up.
    fn dispose(&self, stream: Option<&StreamCore>, mut released: Released) {
        // Owners go last, so that one that panics takes no pool block with it.
        if let Some(pool) = &self.pool {
            while let Some(index) = released
                .iter()
                .rposition(|block| matches!(block.origin, Origin::Pool { .. }))
            {
                let block = released.swap_remove(index);
                let own = stream.filter(|stream| block.lane() == LaneKey::Pool(lane_of(stream)));
                let _ = self.free_on(
                    own.unwrap_or(&pool.service),
                    Retired {
                        block,
                        marks: Marks::new(),
                    },
                );
            }
        }
    }

    /// The sweep that starts an allocation. `then` runs under the same lock, and gets the blocks that
    /// were released, to take one of them, and the space's retire budget.
    pub(super) fn sweep_for<R>(
        &self,
        stream: &StreamCore,
        key: LaneKey,
        space: Space,
        then: impl FnOnce(&mut State, &mut Released, usize) -> R,
    ) -> R {
        let mut state = self.state();
        let budget = state.account(space).retire_budget;
        let mut released = state.retired.sweep_for(key, budget);
        let result = then(&mut state, &mut released, budget);
        let released = state.settle(released);
        drop(state);
        self.dispose(Some(stream), released);
        result
    }

    pub(super) fn sweep(&self, wanted: impl Fn(LaneKey) -> bool) {
        let mut state = self.state();
        let released = state.retired.sweep_all(wanted);
        let released = state.settle(released);
        drop(state);
        self.dispose(None, released);
    }

    /// Releases every retired block whose work has finished. It enqueues nothing on a user's
    /// stream, so one that was just synchronized stays idle.
    pub(crate) fn sweep_all(&self) {
        self.sweep(|_| true);
    }

    /// Drops the foreign owners whose work has finished.
    pub(crate) fn sweep_foreign(&self) {
        self.sweep(|key| key == LaneKey::Foreign);
    }

    /// Moves the spare blocks to the retire list, and releases those that are no longer in use.
    pub(super) fn flush_spares(&self) {
        let mut state = self.state();
        state
            .spares
            .drain()
            .into_iter()
            .for_each(|spare| state.retire(spare));
        drop(state);
        self.sweep(|key| matches!(key, LaneKey::Pool(_)));
    }

    pub(super) fn free_idle_slabs(&self, space: Space) {
        let _transit = crate::sync::lock(&self.slab_in_transit);
        let idle = self.state().account(space).arena.remove_idle_slabs();
        for (address, size) in idle {
            // SAFETY: the slab came from `plain::allocate`, and the arena holds no block in it.
            unsafe { plain::free(&self.context, space, address) };
            self.state().account(space).held -= size;
        }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.flush_spares();
        let retired = self.state().retired.drain();
        let mut released = Released::new();
        for Retired { block, marks } in retired {
            let fence = Fence(marks);
            if quietly(|| fence.wait()) {
                released.push(block);
            } else if let Origin::Foreign(owner) = block.origin {
                std::mem::forget(owner);
            }
        }
        let released = self.state().settle(released);
        self.dispose(None, released);
        // Blocks whose first free failed are back on the list.
        self.sweep_all();
        quietly(|| self.context.synchronize());
        [Space::Device, Space::Pinned, Space::Managed]
            .into_iter()
            .for_each(|space| self.free_idle_slabs(space));
    }
}
