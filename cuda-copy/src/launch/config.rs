//! The shape of a launch.

use cuda_rt::CuLaunchConfig;

/// The size of a grid, a block or a cluster. It converts from a `u32`, or an array of two or three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dim3([u32; 3]);

impl From<u32> for Dim3 {
    fn from(x: u32) -> Self {
        Self([x, 1, 1])
    }
}

impl From<[u32; 2]> for Dim3 {
    fn from([x, y]: [u32; 2]) -> Self {
        Self([x, y, 1])
    }
}

impl From<[u32; 3]> for Dim3 {
    fn from(sizes: [u32; 3]) -> Self {
        Self(sizes)
    }
}

/// The shape of a launch: what CUDA C puts between `<<<` and `>>>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig(pub(super) CuLaunchConfig);

impl LaunchConfig {
    /// `grid` blocks of `block` threads, with no dynamic shared memory.
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        Self(CuLaunchConfig::new(grid.into().0, block.into().0))
    }

    /// Gives each block `bytes` of dynamic shared memory. Above 48 KiB, the launch opts the kernel in.
    #[must_use]
    pub fn shared_memory(mut self, bytes: u32) -> Self {
        self.0.shared_bytes = bytes;
        self
    }

    /// Runs all the blocks at once, so that the kernel may synchronize its whole grid. The launch fails
    /// if the device cannot hold that many.
    #[must_use]
    #[doc(alias = "cudaLaunchCooperativeKernel")]
    pub fn cooperative(mut self) -> Self {
        self.0.is_cooperative = true;
        self
    }

    /// Groups the blocks into clusters of `blocks`, which share their shared memory. The launch fails
    /// below compute capability 9.0, if the grid is not a whole number of clusters, or for more than 8
    /// blocks unless the kernel has been allowed a non-portable size.
    #[must_use]
    #[doc(alias = "cudaLaunchKernelEx")]
    pub fn cluster(mut self, blocks: impl Into<Dim3>) -> Self {
        self.0.cluster = blocks.into().0;
        self
    }
}
