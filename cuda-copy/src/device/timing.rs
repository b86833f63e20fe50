//! Timing work by the GPU's own clock.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cuda_rt::CuEvent;

use crate::fence::{Context, wait_for_event};
use crate::support::invalid;
use crate::{Result, Stream};

/// The moment at which a stream reaches a point, by the GPU's clock.
pub struct Timestamp {
    event: CuEvent,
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
        let (_scope, context) = (self.enter()?, self.device().context().clone());
        let event = self.with_room(|| CuEvent::with_timing(&context))?;
        self.core().enqueue(|stream| stream.record(&event))?;
        Ok(Timestamp { event, context })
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
        let _scope = self.context.enter()?;
        wait_for_event(&self.context, &earlier.event, || false)?;
        wait_for_event(&self.context, &self.event, || false)?;
        self.event.duration_since(&earlier.event)
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timestamp")
            .field("device", &self.context.ordinal)
            .finish_non_exhaustive()
    }
}
