//! Pinned staging, and the cap on how much of it a queue has in flight.
//!
//! A slot is an ordinary pinned buffer, so its own fences keep it from being reused too early. The
//! cap only provides back-pressure. Whoever is over it waits for a slot that has been *sent*, never
//! for one that somebody holds, so threads and nested calls cannot deadlock on it.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Mutex;

use bytemuck::Pod;
use cuda_rt::{Buffer, ErrorKind, Fence, Result, Slice, SliceMut, Space, Stream};

use crate::support::lock;

/// The pool's own granule.
const SMALLEST_CHARGE: usize = 256;
/// The lists are pruned once they hold this many slots, even under the cap.
const PRUNE_FROM: usize = 32;

/// Small transfers are bound by the host's time for each call, so a queue keeps a few slots of up to
/// this size for itself. Together they are at most a sixteenth of the cap, and come on top of it.
const KEPT_SIZE: usize = 16 << 10;
const KEPT_SLOTS: usize = 4;

/// The default keeps no slots: it is for a device to own, and a buffer would keep that device alive.
#[derive(Default)]
pub(crate) struct Staging {
    state: Mutex<InFlight>,
    kept_size: usize,
}

#[derive(Default)]
struct InFlight {
    /// In `sent`. Only these make anybody wait: a holder may itself be behind a long kernel.
    bytes: usize,
    /// Checked out.
    held: usize,
    /// The slots sent on each stream, oldest first, so that a stalled stream hides no other's
    /// progress. The key is the raw handle, and only chooses which slot to wait for.
    sent: Vec<(usize, VecDeque<(Fence, usize)>)>,
    /// Slots sent since the last pruning.
    unpruned: usize,
    /// Kept slots that nobody holds, least recently used first.
    kept: VecDeque<Buffer<u8>>,
    /// How many kept slots there are, held or not.
    kept_count: usize,
}

impl InFlight {
    fn prune(&mut self) {
        self.sent.retain_mut(|(_, slots)| {
            while let Some((_, charge)) =
                slots.pop_front_if(|(fence, _)| fence.is_ready().unwrap_or(false))
            {
                self.bytes -= charge;
            }
            !slots.is_empty()
        });
        self.unpruned = 0;
    }

    /// A stream waits for its own slots first: another's may be behind a long kernel.
    fn next_to_wait_for(&self, key: usize) -> Option<Fence> {
        let (_, slots) = self
            .sent
            .iter()
            .find(|(other, _)| *other == key)
            .or(self.sent.first())?;
        slots.front().map(|(fence, _)| fence.clone())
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
    _elements: PhantomData<T>,
}

impl Staging {
    /// Staging for one queue alone.
    pub(crate) fn keeping_slots(cap: usize) -> Self {
        Self {
            state: Mutex::default(),
            kept_size: KEPT_SIZE.min(cap / 16 / KEPT_SLOTS),
        }
    }

    #[inline]
    pub(crate) fn kept_size(&self) -> usize {
        self.kept_size
    }

    /// Whether `bytes` more would stay within `cap`, counting held slots too.
    pub(crate) fn has_room(&self, bytes: usize, cap: usize) -> bool {
        let fits = |state: &InFlight| {
            (state.bytes + state.held).saturating_add(bytes.max(SMALLEST_CHARGE)) <= cap
        };
        let mut state = lock(&self.state);
        if !fits(&state) {
            state.prune();
        }
        fits(&state)
    }

    /// Checks out `len` elements, first waiting for older slots if that would exceed `cap`.
    pub(crate) fn take<'a, T: Pod>(
        &'a self,
        stream: &Stream,
        len: usize,
        cap: usize,
    ) -> Result<Slot<'a, T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        // Dropping a slot undoes its claim, so one is made only once there is a claim.
        let slot = |buffer, charge| Slot {
            buffer,
            len,
            staging: self,
            charge,
            _elements: PhantomData,
        };
        let allocate = |mut slot: Slot<'a, T>, bytes| -> Result<_> {
            slot.buffer = Some(Buffer::new(stream, Space::Pinned, bytes)?);
            Ok(slot)
        };
        let mut state = lock(&self.state);
        if bytes <= self.kept_size {
            if let Some(kept) = state
                .kept
                .pop_front_if(|kept| kept.is_ready().unwrap_or(false))
            {
                return Ok(slot(Some(kept), None));
            }
            if state.kept_count < KEPT_SLOTS {
                state.kept_count += 1;
                drop(state);
                match allocate(slot(None, None), self.kept_size) {
                    // A slot of the exact size may still fit.
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                    outcome => return outcome,
                }
                state = lock(&self.state);
            }
        }

        let (key, charge) = (stream.as_raw().addr(), bytes.max(SMALLEST_CHARGE));
        let fits = |state: &InFlight| state.bytes.saturating_add(charge) <= cap;
        while state.unpruned >= PRUNE_FROM || !fits(&state) {
            state.prune();
            let Some(oldest) = state.next_to_wait_for(key).filter(|_| !fits(&state)) else {
                break;
            };
            drop(state);
            oldest.wait()?;
            state = lock(&self.state);
        }
        state.held += charge;
        drop(state);
        allocate(slot(None, Some((key, charge))), bytes)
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
        // A buffer that has no fence to give is lost, and never comes back.
        let fence = self.buffer.as_ref().and_then(|buffer| buffer.fence().ok());
        let mut state = lock(&self.staging.state);
        match (self.charge, fence) {
            (None, Some(_)) => state.kept.extend(self.buffer.take()),
            (None, None) => state.kept_count -= 1,
            (Some((_, charge)), None) => state.held -= charge,
            (Some((key, charge)), Some(fence)) => {
                state.held -= charge;
                state.bytes += charge;
                state.unpruned += 1;
                match state.sent.iter_mut().find(|(other, _)| *other == key) {
                    Some((_, slots)) => slots.push_back((fence, charge)),
                    None => state.sent.push((key, VecDeque::from([(fence, charge)]))),
                }
            }
        }
    }
}
