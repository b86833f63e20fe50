//! A word of pinned memory that one stream raises, and that others wait for.

use std::ptr::with_exposed_provenance_mut;

use cuda_rt::{CuMemory, Space};

use super::StreamCore;
use super::sentry::Sentry;
use crate::Result;
use crate::fence::{Context, Event};

/// Just short of wrapping round, so that the cyclic comparison is in daily use.
const FIRST_VALUE: u32 = u32::MAX - 2;

/// It only rises, so a stream that looks at it late still passes. For the same reason it may be dropped
/// only once the device is idle.
pub(super) struct Counter {
    word: CuMemory,
    /// The newest value whose write has been enqueued.
    value: u32,
}

impl Counter {
    pub(super) fn new(context: &Context) -> Result<Self> {
        let word = context.malloc(Space::Pinned, size_of::<u32>())?;
        // SAFETY: the allocation is on the host, has room for a word, and is aligned.
        unsafe { with_exposed_provenance_mut::<u32>(word.address() as usize).write(FIRST_VALUE) };
        Ok(Self {
            word,
            value: FIRST_VALUE,
        })
    }

    /// Orders all that `waiter` is given from now on behind all that `writer` has been given. The writer
    /// must be the same stream each time.
    ///
    /// The write is enqueued first. So a failure leaves no wait that nothing ends, and a hardware queue
    /// that the two streams share never has the wait ahead of its write.
    pub(super) fn order(
        &mut self,
        writer: &StreamCore,
        waiter: &StreamCore,
        sentry: &Sentry,
    ) -> Result<()> {
        let event = Event::take(&writer.track)?;
        let (address, value) = (self.word.address(), self.value.wrapping_add(1));
        // SAFETY: the word outlives the device's work.
        writer.enqueue(|stream| unsafe { stream.write_value(address, value) })?;
        self.value = value;
        // CUDA cannot see the order that a value makes, and asks for an event beside it. Its scheduler,
        // its pools and compute-sanitizer go by that one.
        let written = writer.record(event)?;
        waiter.inner.wait_event(written.event()?)?;
        // Only the sentry is sure to be kept. The wait for the value lets it end at once nearly always, so
        // that it does not sit on a multiprocessor meanwhile.
        // SAFETY: as above.
        unsafe {
            waiter.inner.wait_value(address, value)?;
            sentry.post(waiter, address, value)
        }
    }
}
