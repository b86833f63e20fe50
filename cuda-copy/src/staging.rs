//! Pinned staging, and the cap on how much of it a queue has in flight.
//!
//! A slot is an ordinary pinned buffer, so its own fences keep it from being reused too early. The
//! cap only provides back-pressure. Whoever is over it waits for a slot that has been *sent*, never
//! for one that somebody holds, so threads and nested calls cannot deadlock on it.

use std::collections::VecDeque;
use std::sync::Mutex;

use bytemuck::Pod;
use cuda_rt::{Buffer, Fence, Result, Space, Stream};

use crate::support::lock;

/// The pool's own granule.
const SMALLEST_CHARGE: usize = 256;
/// The lists are pruned once they hold this many slots, even under the cap.
const PRUNE_FROM: usize = 32;

#[derive(Default)]
pub(crate) struct Staging(Mutex<InFlight>);

#[derive(Default)]
struct InFlight {
    /// Held or sent.
    bytes: usize,
    /// The slots sent on each stream, oldest first, so that a stalled stream hides no other's
    /// progress. The key is the raw handle, and only chooses which slot to wait for.
    sent: Vec<(usize, VecDeque<(Fence, usize)>)>,
    /// Slots sent since the last pruning.
    unpruned: usize,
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

/// Staging that is checked out for one call.
pub(crate) struct Slot<'a, T: Pod> {
    pub(crate) buffer: Buffer<T>,
    staging: &'a Staging,
    key: usize,
    charge: usize,
}

impl Staging {
    /// Checks out `len` elements, first waiting for older slots if that would exceed `cap`.
    pub(crate) fn take<T: Pod>(
        &self,
        stream: &Stream,
        len: usize,
        cap: usize,
    ) -> Result<Slot<'_, T>> {
        let (key, charge) = (
            stream.as_raw().addr(),
            len.saturating_mul(size_of::<T>()).max(SMALLEST_CHARGE),
        );
        let fits = |state: &InFlight| state.bytes.saturating_add(charge) <= cap;
        let mut state = lock(&self.0);
        while state.unpruned >= PRUNE_FROM || !fits(&state) {
            state.prune();
            let Some(oldest) = state.next_to_wait_for(key).filter(|_| !fits(&state)) else {
                break;
            };
            drop(state);
            oldest.wait()?;
            state = lock(&self.0);
        }
        state.bytes += charge;
        drop(state);
        match Buffer::new(stream, Space::Pinned, len) {
            Ok(buffer) => Ok(Slot {
                buffer,
                staging: self,
                key,
                charge,
            }),
            Err(error) => {
                lock(&self.0).bytes -= charge;
                Err(error)
            }
        }
    }
}

impl<T: Pod> Drop for Slot<'_, T> {
    fn drop(&mut self) {
        // A buffer that has no fence to give is lost, and never comes back to be waited for.
        let sent = (self.buffer.fence().unwrap_or_default(), self.charge);
        let mut state = lock(&self.staging.0);
        state.unpruned += 1;
        match state.sent.iter_mut().find(|(key, _)| *key == self.key) {
            Some((_, slots)) => slots.push_back(sent),
            None => state.sent.push((self.key, VecDeque::from([sent]))),
        }
    }
}
