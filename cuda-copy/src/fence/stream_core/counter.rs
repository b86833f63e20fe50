//! A word of pinned memory that one stream raises, and that others wait for.

use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

use cuda_sys::driver::*;

use super::StreamCore;
use super::sentry::Sentry;
use crate::Result;
use crate::fence::{Context, Event, enqueue};
use crate::support::call;

/// Just short of wrapping round, so that the cyclic comparison is in daily use.
const FIRST_VALUE: u32 = u32::MAX - 2;

/// It only rises, so a stream that looks at it late still passes. For the same reason it may be dropped
/// only once the device is idle.
pub(super) struct Counter {
    address: u64,
    /// The newest value whose write has been enqueued.
    value: u32,
    context: Arc<Context>,
}

impl Counter {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let (scope, mut word) = (context.enter()?, null_mut());
        // With unified addressing, the device then reaches it at the host's address.
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the pointer is to a live local. The allocation has room for a word, and is aligned.
        unsafe {
            call!(
                scope.driver,
                cuMemHostAlloc(&mut word, size_of::<u32>(), flags)
            )?;
            word.cast::<u32>().write(FIRST_VALUE);
        }
        Ok(Self {
            address: word.expose_provenance() as u64,
            value: FIRST_VALUE,
            context: context.clone(),
        })
    }

    /// Orders all that `waiter` is given from now on behind all that `writer` has been given. The writer
    /// must be the same stream each time, and the context must be current.
    ///
    /// The write is enqueued first. So a failure leaves no wait that nothing ends, and a hardware queue
    /// that the two streams share never has the wait ahead of its write.
    pub(super) fn order(
        &mut self,
        writer: &StreamCore,
        waiter: &StreamCore,
        sentry: &Sentry,
    ) -> Result<()> {
        let (driver, event) = (self.context.driver(), Event::take(&writer.track)?);
        let (address, value) = (self.address, self.value.wrapping_add(1));
        // SAFETY: the stream is alive, and the word outlives the device's work.
        unsafe {
            enqueue!(
                writer,
                driver,
                cuStreamWriteValue32_v2(writer.raw(), address, value, 0)
            )
        }?;
        self.value = value;
        // CUDA cannot see the order that a value makes, and asks for an event beside it. Its scheduler,
        // its pools and compute-sanitizer go by that one.
        let written = writer.record(event)?;
        let (event, stream) = (written.event()?, waiter.raw());
        let at_least = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ.0;
        // Only the sentry is sure to be kept. The wait for the value lets it end at once nearly always, so
        // that it does not sit on a multiprocessor meanwhile.
        // SAFETY: as above, and the mark owns its event.
        unsafe {
            call!(driver, cuStreamWaitEvent(stream, event, 0))?;
            call!(
                driver,
                cuStreamWaitValue32_v2(stream, address, value, at_least)
            )?;
            sentry.post(waiter, address, value)
        }
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        let word = with_exposed_provenance_mut(self.address as usize);
        // SAFETY: the word is ours, and closing the device has waited for its work, or found that a fault
        // ended it.
        (self.context).clean_up(|driver| unsafe { call!(driver, cuMemFreeHost(word)) });
    }
}
