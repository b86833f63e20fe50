//! Timing work by the GPU's own clock.

use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cuda_sys::driver::CUevent;

use crate::fence::{Context, Handle, enqueue, wait_for_event};
use crate::support::{call, invalid};
use crate::{Result, Stream};

/// The moment at which a stream reaches a point, by the GPU's clock.
pub struct Timestamp {
    event: Handle<CUevent>,
    context: Arc<Context>,
}

impl Stream {
    /// Notes when the stream gets here. Does not block.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let start = stream.timestamp()?;
    /// let buffer = Buffer::<u8>::zeros(&stream, Space::Device, 1 << 20)?;
    /// println!("{:?}", stream.timestamp()?.duration_since(&start)?);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn timestamp(&self) -> Result<Timestamp> {
        let scope = self.enter()?;
        let mut event = null_mut();
        // SAFETY: the pointer is to a live local.
        self.with_room(|| unsafe { call!(scope.driver, cuEventCreate(&mut event, 0)) })?;
        let timestamp = Timestamp {
            event: Handle(event),
            context: self.device().context().clone(),
        };
        // SAFETY: the event and the stream are alive.
        unsafe {
            enqueue!(
                self.core(),
                scope.driver,
                cuEventRecord(event, self.as_raw())
            )
        }?;
        Ok(timestamp)
    }
}

impl Timestamp {
    /// The time from `earlier` to `self`, or zero if `earlier` came later.
    ///
    /// Blocks until both have been reached. Fails if they are of different devices, or if the work
    /// before them failed.
    #[doc(alias = "cudaEventElapsedTime")]
    pub fn duration_since(&self, earlier: &Timestamp) -> Result<Duration> {
        if !self.context.same_device(&earlier.context) {
            let (start, end) = (earlier.context.ordinal, self.context.ordinal);
            return Err(invalid!(
                "timestamps of different devices ({start} and {end}) cannot be compared"
            ));
        }
        let scope = self.context.enter()?;
        let (start, end, mut millis) = (earlier.event.0, self.event.0, 0.0_f32);
        wait_for_event(&self.context, start, || false)?;
        wait_for_event(&self.context, end, || false)?;
        // SAFETY: both events are alive, and the pointer is to a live local.
        unsafe { call!(scope.driver, cuEventElapsedTime(&mut millis, start, end)) }?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for Timestamp {
    fn drop(&mut self) {
        self.context.destroy_event(self.event);
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timestamp")
            .field("device", &self.context.ordinal)
            .finish_non_exhaustive()
    }
}
