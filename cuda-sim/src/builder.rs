//! The settings of a simulated machine.

use std::time::Duration;

use crate::{Profile, Sim};

/// When queued work runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Schedule {
    /// As late as the API allows: only when the host waits for it, or for something that needs it.
    /// Once 128 streams exist or have work left, making another runs the work of the destroyed ones,
    /// and what that needs. A race with that work may then go unreported.
    #[default]
    Late,
    /// In a legal order, and at moments, that the seed chooses.
    Random,
    /// As on a GPU that keeps up with the host: whatever can run has run before the next call.
    /// It finds code that counts on work being unfinished.
    Early,
}

/// Sets up a [`Sim`]. Made by [`Sim::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) profile: Profile,
    pub(crate) schedule: Schedule,
    pub(crate) seed: u64,
    pub(crate) device_memory: u64,
    pub(crate) pinned_limit: u64,
    pub(crate) headroom: u64,
    pub(crate) wait_timeout: Duration,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            profile: Profile::default(),
            schedule: Schedule::default(),
            seed: 0,
            device_memory: 16 << 30,
            pinned_limit: 64 << 30,
            headroom: 0,
            wait_timeout: Duration::from_secs(60),
        }
    }

    /// The machine to play. The default is [`Profile::Cuda13`].
    pub fn profile(self, profile: Profile) -> Self {
        Self { profile, ..self }
    }

    /// When queued work runs. The default is [`Schedule::Late`].
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Seeds the schedule, the answers to queries and the junk in new memory. The default is 0.
    /// The environment variable `CUDA_SIM_SEED` overrides it.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The memory of each GPU. The default is 16 GiB. Only the bytes that are touched cost any.
    pub fn device_memory(mut self, bytes: usize) -> Self {
        self.device_memory = bytes as u64;
        self
    }

    /// How much host memory can be pinned at once. The default is 64 GiB.
    pub fn pinned_limit(mut self, bytes: usize) -> Self {
        self.pinned_limit = bytes as u64;
        self
    }

    /// How much of a GPU's memory must be free, outside any pool, for the driver to make a stream, an
    /// event, a module or a cuBLAS handle, and to launch a kernel or a product. The default is 0.
    pub fn headroom(mut self, bytes: usize) -> Self {
        self.headroom = bytes as u64;
        self
    }

    /// How long a thread waits for work that another thread holds, before the wait is reported
    /// and the work let through. So is a thread that polls work which it holds itself, ten thousand
    /// times in a row and for this long. The default is a minute.
    pub fn wait_timeout(mut self, timeout: Duration) -> Self {
        self.wait_timeout = timeout;
        self
    }

    /// Makes the machine.
    ///
    /// # Panics
    ///
    /// If `CUDA_SIM_SEED` is set to something other than a number.
    pub fn build(mut self) -> Sim {
        if let Some(text) = std::env::var_os("CUDA_SIM_SEED").filter(|text| !text.is_empty()) {
            self.seed = text
                .to_str()
                .and_then(|text| text.parse().ok())
                .unwrap_or_else(|| {
                    panic!("CUDA_SIM_SEED is {text:?}: set it to the number that a report gave")
                });
        }
        Sim::start(self)
    }
}
