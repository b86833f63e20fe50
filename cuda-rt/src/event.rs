//! Events: points in a stream, to query, wait for and time.

use std::ptr::null_mut;
use std::time::Duration;

use cuda_sys::driver::{CUevent, CUevent_flags};

use crate::context::Handle;
use crate::error::{call, is_complete};
use crate::{CuContext, Result};

/// An event, which stands for the place where it was last [recorded](crate::CuStream::record). One that
/// never was counts as complete. Dropping it does not wait.
#[derive(Debug)]
#[doc(alias = "CUevent", alias = "cudaEvent_t")]
pub struct CuEvent {
    raw: Handle<CUevent>,
    context: CuContext,
}

impl CuEvent {
    /// An event without timing, which is the cheapest to record. Does not block.
    #[doc(alias = "cuEventCreate")]
    pub fn new(context: &CuContext) -> Result<Self> {
        Self::create(context, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// An event for [`duration_since`](Self::duration_since). Does not block.
    pub fn with_timing(context: &CuContext) -> Result<Self> {
        Self::create(context, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn create(context: &CuContext, flags: CUevent_flags) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live local.
        context.run_checked(|driver| unsafe { call!(driver, cuEventCreate(&mut raw, flags.0)) })?;
        Ok(Self {
            raw: Handle(raw),
            context: context.clone(),
        })
    }

    /// The context that the event was made in.
    #[inline]
    pub fn context(&self) -> &CuContext {
        &self.context
    }

    /// The driver's handle, valid while this lives.
    #[inline]
    pub fn as_raw(&self) -> CUevent {
        self.raw.0
    }

    /// Whether the work before the event is complete. Does not block. Fails if that work has failed.
    #[doc(alias = "cuEventQuery")]
    #[inline]
    pub fn query(&self) -> Result<bool> {
        self.context.run_relaxed(|driver| {
            // SAFETY: the event is alive.
            is_complete("cuEventQuery", unsafe {
                driver.cuEventQuery(self.as_raw())
            })
        })
    }

    /// Blocks, spinning, until the work before the event is complete. Fails if that work has failed.
    #[doc(alias = "cuEventSynchronize")]
    #[inline]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        (self.context)
            .run_relaxed(|driver| unsafe { call!(driver, cuEventSynchronize(self.as_raw())) })
    }

    /// The time from `earlier` to this event by the GPU's clock, or zero if `earlier` came later.
    ///
    /// Does not block. Fails unless both are of one context, have timing, were recorded and are complete.
    #[doc(alias = "cuEventElapsedTime")]
    pub fn duration_since(&self, earlier: &Self) -> Result<Duration> {
        (self.context.device()).check_same_driver(earlier.context.device())?;
        let (start, end, mut millis) = (earlier.as_raw(), self.as_raw(), 0.0_f32);
        self.context.run(|driver| {
            // SAFETY: both events are alive, and the pointer is to a live local.
            unsafe { call!(driver, cuEventElapsedTime(&mut millis, start, end)) }
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for CuEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver keeps it for the waits that are still queued.
        (self.context).clean_up(|driver| unsafe { call!(driver, cuEventDestroy_v2(self.raw.0)) });
    }
}
