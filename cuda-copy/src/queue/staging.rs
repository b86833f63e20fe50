//! Pinned staging, and the cap on how much of it a queue has in flight.
//!
//! A slot is an ordinary pinned buffer, so its own fences keep it from being reused too early. The
//! cap only provides back-pressure. Whoever is over it waits for a slot that has been *sent*, never
//! for one that somebody holds, so threads and nested calls cannot deadlock on it.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use smallvec::SmallVec;

use super::holders::{Holders, Holding};
use crate::buffer::release_kept;
use crate::heap::Cache;
use crate::support::{lock, unless_out_of_memory};
use crate::{Buffer, Device, Fence, Result, Slice, SliceMut, Space, Stream};

/// The pool's own granule.
const SMALLEST_CHARGE: usize = 256;
/// The lists are pruned once they hold this many slots, even under the cap.
const PRUNE_FROM: usize = 32;

/// Small transfers are bound by the host's time for each call, so a queue keeps a few slots for
/// itself, which grow from the first of these sizes to the second. Together they are at most a
/// sixteenth of the cap, and come on top of it. The pool takes them back when it runs out.
const SMALLEST_KEPT: usize = 16 << 10;
const LARGEST_KEPT: usize = 256 << 10;
const KEPT_SLOTS: usize = 4;

/// The default keeps no slots: it is for a device to own, and a buffer would keep that device alive.
#[derive(Default)]
pub(crate) struct Staging {
    /// No fence is polled, and no buffer made or dropped, under this lock.
    state: Mutex<InFlight>,
    /// Held while the kept slots [go back](release_kept) to the pool.
    releasing: Mutex<()>,
    largest_kept: usize,
    pub(crate) holders: Holders,
}

/// A slot whose work has been enqueued.
#[derive(Clone)]
struct Sent {
    number: u64,
    fence: Fence,
    charge: usize,
}

#[derive(Default)]
struct InFlight {
    /// In `sent`. Only these make anybody wait: a holder may itself be behind a long kernel.
    bytes: usize,
    /// Checked out.
    held: usize,
    /// The slots sent on each stream, oldest first, so that a stalled stream hides no other's
    /// progress. The key is the raw handle, and only chooses which slots to poll.
    sent: Vec<(usize, VecDeque<Sent>)>,
    ever_sent: u64,
    /// Slots sent since the last pruning.
    unpruned: usize,
    /// Kept slots that nobody holds, least recently used first.
    kept: VecDeque<Buffer<u8>>,
    /// How many kept slots there are, held or not.
    kept_count: usize,
}

impl InFlight {
    /// Forgets a stream's oldest slot if that is the one that has `passed`, and returns the next.
    fn advance(&mut self, key: usize, passed: Option<&Sent>) -> Option<Sent> {
        let index = self.sent.iter().position(|(other, _)| *other == key)?;
        let slots = &mut self.sent[index].1;
        let has_passed = |oldest: &mut Sent| passed.is_some_and(|it| it.number == oldest.number);
        if let Some(oldest) = slots.pop_front_if(has_passed) {
            self.bytes -= oldest.charge;
        }
        let next = slots.front().cloned();
        if next.is_none() {
            self.sent.swap_remove(index);
        }
        next
    }
}

/// Staging for `len` elements, checked out for one call.
pub(crate) struct Slot<'a, T> {
    /// Missing only while it is being allocated, and inside `drop`.
    buffer: Option<Buffer<u8>>,
    len: usize,
    staging: &'a Staging,
    /// The stream's key and the bytes charged, unless this is a kept slot.
    charge: Option<(usize, usize)>,
    /// After the buffer, so that it is dropped once that is back.
    holding: Option<Holding<'a>>,
    _elements: PhantomData<T>,
}

impl Staging {
    /// Staging for one queue alone, which keeps slots for a sixteenth of `cap`.
    pub(crate) fn of_one_queue(device: &Device, cap: usize) -> Arc<Self> {
        let staging = Arc::new(Self {
            state: Mutex::default(),
            releasing: Mutex::default(),
            largest_kept: LARGEST_KEPT.min(cap / 16 / KEPT_SLOTS),
            holders: Holders::default(),
        });
        staging.holders.enlist(device);
        let cache = Arc::downgrade(&staging);
        device.heap().add_cache(Space::Pinned, cache);
        staging
    }

    /// The size that every kept slot has at least.
    #[inline]
    fn smallest_kept(&self) -> usize {
        self.largest_kept.min(SMALLEST_KEPT)
    }

    /// The nearest to `bytes` of the sizes between the smallest kept slot's and the largest's.
    #[inline]
    pub(crate) fn kept_size(&self, bytes: usize) -> usize {
        bytes.clamp(self.smallest_kept(), self.largest_kept)
    }

    /// Forgets the slots that have passed, and returns the fence of each stream's next.
    fn prune(&self) -> SmallVec<[Fence; 3]> {
        let mut state = lock(&self.state);
        state.unpruned = 0;
        let keys: SmallVec<[usize; 3]> = state.sent.iter().map(|&(key, _)| key).collect();
        drop(state);
        let first_pending = |key| {
            let mut passed = None;
            loop {
                let oldest = lock(&self.state).advance(key, passed.as_ref())?;
                // Whoever waits for a fence that has failed will learn why.
                if !oldest.fence.is_ready().unwrap_or(false) {
                    return Some(oldest.fence);
                }
                passed = Some(oldest);
            }
        };
        keys.into_iter().filter_map(first_pending).collect()
    }

    /// Checks out `len` elements, first waiting for older slots if that would exceed `cap`.
    pub(crate) fn take<T: Pod>(
        &self,
        stream: &Stream,
        len: usize,
        cap: usize,
    ) -> Result<Slot<'_, T>> {
        let (bytes, holding) = (len.saturating_mul(size_of::<T>()), self.holders.ask());
        if let Some(kept) = self.take_kept(stream, len, bytes)? {
            return Ok(kept.held(holding));
        }
        let charge = bytes.max(SMALLEST_CHARGE);
        let fits = |state: &InFlight| state.bytes == 0 || state.bytes.saturating_add(charge) <= cap;
        let mut state = lock(&self.state);
        while state.unpruned >= PRUNE_FROM || !fits(&state) {
            drop(state);
            let pending = self.prune();
            if !fits(&lock(&self.state)) {
                crate::support::event!(DEBUG, bytes, cap, "back-pressure at the staging cap");
                crate::fence::wait_for_any(&pending)?;
            }
            drop(pending);
            state = lock(&self.state);
        }
        state.held += charge;
        drop(state);
        self.slot(len, Some((stream.as_raw().addr(), charge)))
            .allocate(stream, bytes, true)
            .map(|slot| slot.held(holding))
    }

    /// As [`take`](Self::take), if that needs no wait and stays within `cap` with the held slots too.
    pub(crate) fn take_if_room<T: Pod>(
        &self,
        stream: &Stream,
        len: usize,
        cap: usize,
    ) -> Result<Option<Slot<'_, T>>> {
        let bytes = len * size_of::<T>();
        let charge = bytes.max(SMALLEST_CHARGE);
        let claim = || {
            let mut state = lock(&self.state);
            let fits = (state.bytes + state.held).saturating_add(charge) <= cap;
            state.held += if fits { charge } else { 0 };
            fits
        };
        let is_due = lock(&self.state).unpruned >= PRUNE_FROM;
        if is_due || !claim() {
            self.prune();
            if !claim() {
                return Ok(None);
            }
        }
        let slot = self.slot(len, Some((stream.as_raw().addr(), charge)));
        let holding = self.holders.ask();
        unless_out_of_memory(
            slot.allocate(stream, bytes, false)
                .map(|it| it.held(holding)),
        )
    }

    #[inline]
    fn take_kept<T>(
        &self,
        stream: &Stream,
        len: usize,
        bytes: usize,
    ) -> Result<Option<Slot<'_, T>>> {
        if bytes > self.largest_kept {
            return Ok(None);
        }
        let mut state = lock(&self.state);
        let (oldest, is_last) = (state.kept.pop_front(), state.kept_count == KEPT_SLOTS);
        drop(state);
        // A query that succeeds takes the driver over a microsecond, so another slot comes first.
        let is_free = |kept: &Buffer<u8>| {
            kept.allocation.ledger.is_settled() || is_last && kept.is_ready().unwrap_or(false)
        };
        // Unless it is handed out, the kept slot has still been out of the pool's reach for a moment.
        let note_held = || drop(self.holders.ask().granted());
        match oldest {
            Some(kept) if is_free(&kept) => {
                if kept.len() >= bytes {
                    let mut slot = self.slot(len, None);
                    slot.buffer = Some(kept);
                    return Ok(Some(slot));
                }
                // A larger one takes its place.
                drop(kept);
                note_held();
            }
            busy => {
                let mut state = lock(&self.state);
                if let Some(busy) = busy {
                    state.kept.push_front(busy);
                    note_held();
                }
                if state.kept_count == KEPT_SLOTS {
                    return Ok(None);
                }
                state.kept_count += 1;
            }
        }
        let size = self.kept_size(bytes.next_power_of_two());
        // If there is no room for this, there may be for a slot of the exact size.
        unless_out_of_memory(self.slot(len, None).allocate(stream, size, false))
    }

    /// Dropping a slot undoes its claim, so one is made only once there is a claim.
    fn slot<T>(&self, len: usize, charge: Option<(usize, usize)>) -> Slot<'_, T> {
        Slot {
            buffer: None,
            len,
            staging: self,
            charge,
            holding: None,
            _elements: PhantomData,
        }
    }
}

impl Cache for Staging {
    fn release(&self) {
        release_kept(&self.releasing, || {
            let mut state = lock(&self.state);
            state.kept_count -= state.kept.len();
            std::mem::take(&mut state.kept)
        });
    }
}

impl<'a, T> Slot<'a, T> {
    #[inline]
    fn held(mut self, holding: Holding<'a>) -> Self {
        self.holding = Some(holding.granted());
        self
    }

    /// Keeps other threads from waiting for a slot that may not come back until they go on.
    pub(crate) fn lend_to_user_code(&mut self) {
        self.holding = None;
    }

    fn allocate(mut self, stream: &Stream, bytes: usize, may_wait: bool) -> Result<Self> {
        self.buffer = Some(crate::buffer::staging(stream, bytes, may_wait)?);
        Ok(self)
    }
}

impl<T: Pod> Slot<'_, T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn slice(&self) -> Result<Slice<'_, T>> {
        self.buffer
            .as_ref()
            .expect(HELD)
            .slice(..self.len * size_of::<T>())?
            .cast()
    }

    #[inline]
    pub(crate) fn slice_mut(&mut self) -> Result<SliceMut<'_, T>> {
        self.buffer
            .as_mut()
            .expect(HELD)
            .slice_mut(..self.len * size_of::<T>())?
            .cast()
    }
}

const HELD: &str = "a slot that was handed out has its buffer";

impl<T> Drop for Slot<'_, T> {
    fn drop(&mut self) {
        // A buffer that is lost never comes back.
        let Some((key, charge)) = self.charge else {
            let kept = (self.buffer).take_if(|it| it.allocation.ledger.check().is_ok());
            let mut state = lock(&self.staging.state);
            match kept {
                Some(kept) => state.kept.push_back(kept),
                None => state.kept_count -= 1,
            }
            return;
        };
        let fence = self.buffer.as_ref().and_then(|buffer| buffer.fence().ok());
        let mut state = lock(&self.staging.state);
        state.held -= charge;
        if let Some(fence) = fence {
            state.bytes += charge;
            state.unpruned += 1;
            state.ever_sent += 1;
            let number = state.ever_sent;
            let sent = Sent {
                number,
                fence,
                charge,
            };
            match state.sent.iter_mut().find(|(other, _)| *other == key) {
                Some((_, slots)) => slots.push_back(sent),
                None => state.sent.push((key, VecDeque::from([sent]))),
            }
        }
    }
}
