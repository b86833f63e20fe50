//! What is under the heap's lock: the byte counts, and every block that no buffer holds.

use super::Source;
use super::arena::Arena;
use super::block::{Fenced, Kind, ListKey};
use super::retired::RetireList;
use super::spares::Spares;
use crate::Space;

const DEFAULT_RETIRE_BUDGET: usize = 128 << 20;
/// The index of the workspaces' account, after those of the spaces.
const WORKSPACES: usize = 3;

#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    /// In buffers that have not been dropped.
    pub(crate) live: usize,
    pub(crate) peak_live: usize,
    /// On the retire list.
    pub(crate) retired: usize,
    /// What the cap applies to: all slabs, or all blocks not yet given back to the driver's pool.
    pub(crate) held: usize,
    pub(crate) peak_held: usize,
}

/// One space's slabs, limits and byte counts.
pub(super) struct Account {
    pub(super) arena: Arena,
    pub(super) cap: Option<usize>,
    pub(super) retire_budget: usize,
    pub(super) counts: Counts,
    /// The part of what is held that is still on its way from the source.
    pub(super) incoming: usize,
    /// All the bytes that have ever been dropped, or freed as slabs. It wraps.
    pub(super) ever_dropped: usize,
    pub(super) refusals_at_cap: u64,
    /// The requests that others have overtaken, and that are still waiting.
    pub(super) overtaken: usize,
}

impl Account {
    pub(super) fn hand_out(&mut self, size: usize) {
        self.counts.live += size;
        self.counts.peak_live = self.counts.peak_live.max(self.counts.live);
    }

    pub(super) fn note_dropped(&mut self, size: usize) {
        self.ever_dropped = self.ever_dropped.wrapping_add(size);
    }

    /// How many more bytes the cap lets it hold.
    pub(super) fn allowance(&self) -> usize {
        (self.cap.unwrap_or(usize::MAX)).saturating_sub(self.counts.held)
    }
}

/// An allocation or a free that a thread is making in the driver, outside the lock. Its memory is in no list,
/// so nothing final can be said about
/// running out until the call has returned.
#[must_use]
pub(super) struct DriverCall(u64);

pub(super) struct State<S: Source> {
    accounts: [Account; 4],
    pub(super) retired: RetireList<S>,
    pub(super) spares: Spares<S>,
    /// The numbers of the open driver calls, in order, and of the next.
    driver_calls: Vec<u64>,
    pub(super) next_driver_call: u64,
    /// The threads that wait for a driver call.
    pub(super) waiters: usize,
    /// Counts what may have made room.
    pub(super) changes: u64,
    /// The device's counts when there last was no room for a workspace.
    pub(super) no_workspace: Option<Counts>,
}

impl<S: Source> State<S> {
    pub(super) fn new() -> Self {
        Self {
            accounts: std::array::from_fn(|_| Account {
                arena: Arena::default(),
                cap: None,
                retire_budget: DEFAULT_RETIRE_BUDGET,
                counts: Counts::default(),
                incoming: 0,
                ever_dropped: 0,
                refusals_at_cap: 0,
                overtaken: 0,
            }),
            retired: RetireList::new(),
            spares: Spares::new(),
            driver_calls: Vec::new(),
            next_driver_call: 0,
            waiters: 0,
            changes: 0,
            no_workspace: None,
        }
    }

    /// Foreign blocks have none.
    pub(super) fn account(&mut self, space: Space, kind: Kind) -> &mut Account {
        match kind {
            Kind::Workspace => &mut self.accounts[WORKSPACES],
            _ => &mut self.accounts[space as usize],
        }
    }

    pub(super) fn counts(&self, space: Space) -> Counts {
        let arrived = |account: &Account| account.counts.held - account.incoming;
        let account = &self.accounts[space as usize];
        let mut counts = account.counts;
        counts.held = arrived(account);
        if space == Space::Device {
            counts.held += arrived(&self.accounts[WORKSPACES]);
        }
        counts
    }

    /// Returns what is held, if that is more than ever.
    pub(super) fn note_peak(&mut self, space: Space) -> Option<usize> {
        let held = self.counts(space).held;
        let peak = &mut self.accounts[space as usize].counts.peak_held;
        (held > *peak).then(|| *peak = held).map(|()| held)
    }

    #[inline]
    pub(super) fn take_spare(&mut self, size: usize, key: ListKey) -> Option<Fenced<S>> {
        let spare = self.spares.take(size, key)?;
        self.account(key.space, key.kind).hand_out(size);
        Some(spare)
    }

    pub(super) fn retire(&mut self, retired: Fenced<S>) {
        let block = &retired.block;
        if block.kind != Kind::Foreign {
            self.account(block.space, block.kind).counts.retired += block.size;
        }
        self.retired.push(retired);
    }

    pub(super) fn begin_driver_call(&mut self) -> DriverCall {
        self.driver_calls.push(self.next_driver_call);
        self.next_driver_call += 1;
        DriverCall(self.next_driver_call - 1)
    }

    pub(super) fn end_driver_call(&mut self, DriverCall(number): DriverCall) {
        self.driver_calls.retain(|&open| open != number);
    }

    /// Whether a driver call numbered below `number` is open.
    pub(super) fn has_driver_call_before(&self, number: u64) -> bool {
        self.driver_calls.first().is_some_and(|&open| open < number)
    }
}
