//! The machines that the simulator can play.

/// A machine for the simulator to play. Each is [`Profile::Cuda13`], except as it says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Profile {
    /// One GPU with memory pools and concurrent managed access, on a CUDA 13.0 driver.
    #[default]
    Cuda13,
    /// A CUDA 12.8 driver: it has the first form of `cuMemcpyBatchAsync`, and not the second.
    Cuda12_8,
    /// A CUDA 12.0 driver: it has no batched copy and does not report a kernel's parameters, and its
    /// cuBLAS has no grouped product.
    Cuda12_0,
    /// A GPU with no stream-ordered allocator, and no virtual memory management.
    NoMemoryPools,
    /// A GPU on which the host must not touch managed memory while any kernel is queued, as on
    /// Windows, WSL and some Jetsons. Its memory cannot be shared by a file descriptor either.
    NoConcurrentManagedAccess,
    /// Two GPUs that can be given access to each other's memory.
    TwoGpus,
    /// Two GPUs that cannot reach each other's memory, except by a copy.
    TwoGpusNoPeerAccess,
    /// A GPU whose memory is the host's, as on a Jetson. The two limits on memory stay apart.
    Integrated,
    /// A GPU that can be given the program's own pages, at the host's address, as most on Linux can.
    /// Pinned memory then costs real memory, touched or not.
    RegisteredMemory,
    /// As [`RegisteredMemory`](Self::RegisteredMemory), but the GPU uses the host's page tables, as on a
    /// GH200. Registering memory does not lock its pages there.
    HostPageTables,
    /// A GPU whose streams cannot write a value or wait for one.
    NoValueWaits,
    /// A P100, of compute capability 6.0, with cuBLAS 12.8. That refuses `bf16` and 8-bit products.
    Pascal,
    /// A V100, of compute capability 7.0. Its cuBLAS 13 has no code for it.
    Volta,
    /// A GPU of compute capability 10.0, whose driver crashes in `cuMemcpyBatchAsync`.
    Blackwell,
    /// As [`TwoGpus`](Self::TwoGpus), but once a pool has given a peer access, copies into it from that
    /// peer succeed and write nothing.
    TwoGpusLostWrites,
    /// A driver that forgets a stream's wait for an event or a value, if another thread is just then giving that stream
    /// a graph, a host function or a prefetch. Driver 580 sometimes does, though for the last two only on the
    /// legacy stream.
    LostWaits,
    /// A cuBLAS with the faults that NVIDIA has published for its version on such a GPU, and those that
    /// `doctor` lists as seen. Wherever a product may go wrong there, it does here.
    FaultyCublas {
        /// cuBLAS's own major, minor and patch number.
        version: [u8; 3],
        /// The GPU's, as major and minor.
        compute_capability: (u8, u8),
        /// Whether the process has a share of the GPU under the Multi-Process Service.
        mps: bool,
    },
}

impl Profile {
    /// The profiles whose libraries do all that they offer, for tests that run on each.
    pub const ALL: &'static [Profile] = &[
        Self::Cuda13,
        Self::Cuda12_8,
        Self::Cuda12_0,
        Self::NoMemoryPools,
        Self::NoConcurrentManagedAccess,
        Self::TwoGpus,
        Self::TwoGpusNoPeerAccess,
        Self::Integrated,
        Self::RegisteredMemory,
        Self::HostPageTables,
        Self::NoValueWaits,
    ];

    /// The others, on which some valid call is refused or goes wrong.
    pub const FLAWED: &'static [Profile] = &[
        Self::Pascal,
        Self::Volta,
        Self::Blackwell,
        Self::TwoGpusLostWrites,
        Self::LostWaits,
        Self::FaultyCublas {
            version: [13, 1, 0],
            compute_capability: (9, 0),
            mps: false,
        },
    ];

    /// How many GPUs the machine has.
    pub fn device_count(self) -> usize {
        match self {
            Self::TwoGpus | Self::TwoGpusNoPeerAccess | Self::TwoGpusLostWrites => 2,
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

    /// Major, minor and patch.
    pub(crate) fn cublas_version(self) -> [i32; 3] {
        match self {
            Self::FaultyCublas { version, .. } => version.map(i32::from),
            Self::Pascal | Self::Cuda12_8 => [12, 8, 0],
            Self::Cuda12_0 => [12, 0, 0],
            _ => [13, 0, 2],
        }
    }

    pub(crate) fn compute_capability(self) -> (i32, i32) {
        match self {
            Self::Pascal => (6, 0),
            Self::Volta => (7, 0),
            Self::Blackwell => (10, 0),
            Self::FaultyCublas {
                compute_capability: (major, minor),
                ..
            } => (major.into(), minor.into()),
            _ => (9, 0),
        }
    }

    pub(crate) fn has_pools(self) -> bool {
        self != Self::NoMemoryPools
    }

    pub(crate) fn maps_memory(self) -> bool {
        self != Self::NoMemoryPools
    }

    pub(crate) fn exports_memory(self) -> bool {
        cfg!(unix) && self.maps_memory() && self != Self::NoConcurrentManagedAccess
    }

    pub(crate) fn has_concurrent_managed_access(self) -> bool {
        self != Self::NoConcurrentManagedAccess
    }

    pub(crate) fn registers_memory(self) -> bool {
        matches!(self, Self::RegisteredMemory | Self::HostPageTables)
    }

    pub(crate) fn has_peer_access(self) -> bool {
        matches!(self, Self::TwoGpus | Self::TwoGpusLostWrites)
    }

    /// Whether this machine's libraries are new enough to export `symbol`.
    pub(crate) fn exports(self, symbol: &str) -> bool {
        let since = match symbol {
            "cuMemcpyBatchAsync_v2" => 13_000,
            "cuMemcpyBatchAsync" | "cuEventElapsedTime_v2" => 12_080,
            "cublasGemmGroupedBatchedEx" => return self.cublas_version() >= [12, 5, 0],
            "cuFuncGetParamInfo" => 12_040,
            "cuMemPrefetchAsync_v2" => 12_020,
            _ => 0,
        };
        self.version() >= since
    }
}
