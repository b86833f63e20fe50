//! The machines that the simulator can play.

/// A machine for the simulator to play. Each differs from [`Profile::Cuda13`] in one way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// One GPU with memory pools and concurrent managed access, on a CUDA 13.0 driver.
    #[default]
    Cuda13,
    /// A CUDA 12.8 driver: it has the first form of `cuMemcpyBatchAsync`, and not the second.
    Cuda12_8,
    /// A CUDA 12.0 driver: it has no batched copy.
    Cuda12_0,
    /// A GPU with no stream-ordered allocator.
    NoMemoryPools,
    /// A GPU on which the host must not touch managed memory while any kernel is queued, as on
    /// Windows, WSL and some Jetsons.
    NoConcurrentManagedAccess,
    /// Two GPUs that can be given access to each other's memory.
    TwoGpus,
    /// Two GPUs that cannot reach each other's memory, except by a copy.
    TwoGpusNoPeerAccess,
}

impl Profile {
    /// Every profile, for tests that run on each.
    pub const ALL: &'static [Profile] = &[
        Self::Cuda13,
        Self::Cuda12_8,
        Self::Cuda12_0,
        Self::NoMemoryPools,
        Self::NoConcurrentManagedAccess,
        Self::TwoGpus,
        Self::TwoGpusNoPeerAccess,
    ];

    /// How many GPUs the machine has.
    pub fn device_count(self) -> usize {
        match self {
            Self::TwoGpus | Self::TwoGpusNoPeerAccess => 2,
            _ => 1,
        }
    }

    /// The CUDA version, as `cuDriverGetVersion` gives it.
    pub(crate) fn version(self) -> i32 {
        match self {
            Self::Cuda12_0 => 12_000,
            Self::Cuda12_8 => 12_080,
            _ => 13_000,
        }
    }

    pub(crate) fn has_pools(self) -> bool {
        self != Self::NoMemoryPools
    }

    pub(crate) fn has_concurrent_managed_access(self) -> bool {
        self != Self::NoConcurrentManagedAccess
    }

    pub(crate) fn has_peer_access(self) -> bool {
        self == Self::TwoGpus
    }

    /// Whether this machine's driver is new enough to export `symbol`.
    pub(crate) fn exports(self, symbol: &str) -> bool {
        let since = match symbol {
            "cuMemcpyBatchAsync_v2" => 13_000,
            "cuMemcpyBatchAsync" | "cuEventElapsedTime_v2" => 12_080,
            "cuMemPrefetchAsync_v2" => 12_020,
            _ => 0,
        };
        self.version() >= since
    }
}
