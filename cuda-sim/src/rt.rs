//! Opening `cuda-rt` on a simulated machine.

use cuda_copy::{Device, Platform, Result, Stream};

use crate::{Hold, Sim};

impl Sim {
    /// The machine as a `cuda-rt` platform. Every call gives the same one.
    pub fn platform(&self) -> Platform {
        self.0
            .platform
            .get_or_init(|| Platform::new(self.libraries()))
            .clone()
    }

    /// Opens one of the machine's GPUs, which keeps the machine alive without this `Sim`.
    ///
    /// Fails if the profile has no such GPU, or on an injected failure.
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        self.platform().device(ordinal)
    }

    /// Holds a stream: what is queued on it from now on does not run until the [`Hold`] is dropped.
    ///
    /// # Panics
    ///
    /// If the stream belongs to another machine.
    pub fn hold(&self, stream: &Stream) -> Hold {
        self.hold_on(Some(stream.device().ordinal()), stream.as_raw())
    }
}
