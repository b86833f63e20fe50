//! Opening `cuda-copy` or `cuda-rt` on a simulated machine.

use cuda_copy::{Device, Platform, Result, Stream};
use cuda_rt::{CuContext, CuDevice};

use crate::{Hold, Sim};

impl Sim {
    /// The machine as a `cuda-copy` platform. Every call gives the same one.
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

    /// As [`device`](Self::device), for a program that uses `cuda-rt` alone. Hold its streams with
    /// [`hold_raw`](Self::hold_raw).
    pub fn context(&self, ordinal: usize) -> Result<CuContext> {
        CuContext::retain(&CuDevice::get(&self.libraries(), ordinal)?)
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
