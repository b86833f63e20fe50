//! A snapshot of what a program is using.

use cuda_rt::Space;

/// What a program is using at one moment, over all GPUs. Made by [`Sim::usage`](crate::Sim::usage).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub(crate) live: [u64; 3],
    pub(crate) peak: [u64; 3],
    pub(crate) streams: usize,
    pub(crate) events: usize,
    pub(crate) blas_handles: usize,
    pub(crate) graphs: usize,
    pub(crate) blocked_threads: usize,
    pub(crate) pageable_async_copies: u64,
    pub(crate) pinned_bytes_by_kernels: u64,
}

impl Usage {
    /// The bytes that were asked for and have not been given to a call that frees them. Once a
    /// program has dropped everything, this is what it leaked.
    pub fn live_bytes(&self, space: Space) -> usize {
        self.live[space as usize] as usize
    }

    /// The most memory that was ever taken at once. Each allocation is rounded up to 256 bytes,
    /// and counts until its free has run or its stream has reused it.
    pub fn peak_bytes(&self, space: Space) -> usize {
        self.peak[space as usize] as usize
    }

    /// The streams that were created and not destroyed.
    pub fn streams(&self) -> usize {
        self.streams
    }

    /// The events that were created and not destroyed.
    pub fn events(&self) -> usize {
        self.events
    }

    /// The cuBLAS handles that were created and not destroyed.
    pub fn blas_handles(&self) -> usize {
        self.blas_handles
    }

    /// The graphs, executable or not, that were made and not destroyed.
    pub fn graphs(&self) -> usize {
        self.graphs
    }

    /// The threads that are waiting for held work: inside a call, or in `cuda-copy`'s loop of polls.
    pub fn blocked_threads(&self) -> usize {
        self.blocked_threads
    }

    /// How many asynchronous copies have been given ordinary host memory so far.
    pub fn pageable_async_copies(&self) -> u64 {
        self.pageable_async_copies
    }

    /// The bytes of pinned memory that kernels and products have read and written so far. On a GPU, they cross the link.
    pub fn pinned_bytes_by_kernels(&self) -> u64 {
        self.pinned_bytes_by_kernels
    }
}
