//! The heap's policy: which block a request gets, where a dropped one goes, and what happens when
//! memory runs out.
//!
//! Whatever needs the driver goes through a [`Source`], so that loom can check the rest. The state
//! is never locked during a call to the source, or while a foreign owner is dropped.

mod allocate;
mod arena;
mod block;
mod owner;
mod reclaim;
mod release;
mod retired;
mod scope;
mod source;
mod spares;
mod state;
mod sweep;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Weak};

pub(crate) use self::allocate::Request;
pub(crate) use self::block::{ALIGNMENT, Block, CLASSES, FOREIGN_STREAM, Kind, class_of};
pub(crate) use self::owner::Owner;
pub(crate) use self::reclaim::{Need, Refusal};
pub(crate) use self::source::Source;
pub(crate) use self::state::Counts;
use self::state::State;
use crate::Space;
use crate::support::checked::{Condvar, Mutex, MutexGuard, lock};

/// Buffers that are kept for reuse. The pool asks for them back when it runs out.
pub(crate) trait Cache: Send + Sync {
    /// Drops the buffers that no call is using. It must not wait, or allocate a buffer.
    fn release(&self);
}

/// The heaps of one platform, which pin the same host's memory.
pub(crate) type Family<S> = Arc<Mutex<Vec<Weak<Heap<S>>>>>;

/// One device's memory.
pub(crate) struct Heap<S: Source> {
    state: Mutex<State<S>>,
    /// Signalled when a driver call ends, if a thread is waiting for that.
    driver_call_ended: Condvar,
    /// Those of each space.
    caches: [Mutex<Vec<Weak<dyn Cache>>>; 3],
    family: Family<S>,
    pub(crate) source: S,
}

impl<S: Source> Heap<S> {
    pub(crate) fn new(source: S, family: &Family<S>) -> Arc<Self> {
        let heap = Arc::new(Self {
            state: Mutex::new(State::new()),
            driver_call_ended: Condvar::new(),
            caches: Default::default(),
            family: family.clone(),
            source,
        });
        enlist(family, Arc::downgrade(&heap));
        heap
    }

    pub(crate) fn add_cache(&self, space: Space, cache: Weak<dyn Cache>) {
        enlist(&self.caches[space as usize], cache);
    }

    pub(crate) fn set_cap(&self, space: Space, bytes: Option<usize>) {
        let mut state = self.state();
        state.account(space, Kind::Buffer).cap = bytes;
        state.changes += 1;
    }

    pub(crate) fn cap(&self, space: Space) -> Option<usize> {
        self.state().account(space, Kind::Buffer).cap
    }

    pub(crate) fn set_retire_budget(&self, space: Space, bytes: usize) {
        self.state().account(space, Kind::Buffer).retire_budget = bytes;
    }

    /// Workspaces count as held device memory, and as nothing else.
    pub(crate) fn counts(&self, space: Space) -> Counts {
        self.state().counts(space)
    }

    /// Whether blocks in `space` come from the driver's pool, and not from slabs.
    pub(crate) fn is_pooled(&self, space: Space) -> bool {
        space == Space::Device && self.source.has_pool()
    }

    fn state(&self) -> MutexGuard<'_, State<S>> {
        lock(&self.state)
    }

    fn release_caches(&self, space: Space) {
        living(&self.caches[space as usize]).for_each(|cache| cache.release());
    }
}

fn enlist<T: ?Sized>(list: &Mutex<Vec<Weak<T>>>, member: Weak<T>) {
    let mut list = lock(list);
    if list.len() == list.capacity() {
        list.retain(|member| member.strong_count() > 0);
    }
    list.push(member);
}

fn living<T: ?Sized>(list: &Mutex<Vec<Weak<T>>>) -> impl Iterator<Item = Arc<T>> + use<T> {
    let members = lock(list).clone();
    members.into_iter().filter_map(|member| member.upgrade())
}
