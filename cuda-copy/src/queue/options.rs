//! A queue's settings.

use super::Staging;
use crate::{Device, Queue, Result, Stream};

/// A chunk of the default size has no more shares than this.
const MOST_WORKERS: usize = 128;

/// Settings for a [`Queue`]. The defaults come from the benchmarks, and no setting changes a result
/// except [`tf32`](Self::tf32).
///
/// ```
/// # use cuda_copy::QueueOptions;
/// # let device = cuda_sim::Sim::new().device(0)?;
/// let queue = QueueOptions::new().workers(2).staging_cap(16 << 20).open(&device)?;
/// # Ok::<(), cuda_copy::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct QueueOptions {
    pub(crate) workers: Option<usize>,
    pub(crate) staging_cap: usize,
    chunk_size: usize,
    pub(crate) large_from: usize,
    pub(crate) kernel_from: usize,
    pub(crate) kernel_below: usize,
    pub(crate) priority: i32,
    pub(crate) tf32: bool,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self {
            workers: None,
            staging_cap: 64 << 20,
            chunk_size: 8 << 20,
            large_from: 1 << 20,
            kernel_from: 5,
            kernel_below: 128 << 10,
            priority: 0,
            tf32: false,
        }
    }
}

impl QueueOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many worker threads help the calling thread with a large transfer; zero starts none. The
    /// default is one fewer than the CPUs that the process may use, and at most 15. All queues share
    /// the threads, and no more than 128 are ever started.
    pub fn workers(self, count: usize) -> Self {
        Self {
            workers: Some(count.min(MOST_WORKERS)),
            ..self
        }
    }

    /// How many bytes of pinned staging may be in flight before a transfer waits for room. The
    /// default is 64 MiB. Beyond it, each thread inside a call holds the chunks that it is working on,
    /// and the queue keeps up to 1 MiB for small transfers.
    pub fn staging_cap(self, bytes: usize) -> Self {
        Self {
            staging_cap: bytes,
            ..self
        }
    }

    /// The most bytes staged at a time. The default is 8 MiB, and it is held to half the staging cap.
    pub fn chunk_size(self, bytes: usize) -> Self {
        Self {
            chunk_size: bytes,
            ..self
        }
    }

    /// The size from which a transfer counts as large: it gets the workers and the queue's copy
    /// streams. The default is 1 MiB.
    pub fn large_from(self, bytes: usize) -> Self {
        Self {
            large_from: bytes,
            ..self
        }
    }

    /// How many small copies a batch needs to go by the gather/scatter kernel. The default is 5, and
    /// within the device half as many will do. A window goes by the strided kernel once the driver would take as long as for
    /// half as many calls. `usize::MAX` leaves every copy to the driver, also a small one on a busy link.
    pub fn kernel_from(self, copies: usize) -> Self {
        Self {
            kernel_from: copies,
            ..self
        }
    }

    /// The size below which a copy to or from the host counts as small. The default is 128 KiB.
    /// Within the device, the limit is 64 times this. In a large batch over the link it is an eighth of it, where the driver
    /// has a batch call, so that bulk copies leave the multiprocessors alone.
    pub fn kernel_below(self, bytes: usize) -> Self {
        Self {
            kernel_below: bytes,
            ..self
        }
    }

    /// The priority of the queue's stream, as for [`Stream::with_priority`].
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Lets `f32` products round their inputs to TF32. It is off by default.
    pub fn tf32(self, allow: bool) -> Self {
        Self {
            tf32: allow,
            ..self
        }
    }

    /// Makes a queue with streams of its own. Does not block; fails if the driver does.
    pub fn open(self, device: &Device) -> Result<Queue> {
        let stream = Stream::with_priority(device, self.priority)?;
        let staging = Staging::of_one_queue(device, self.staging_cap);
        Ok(Queue::assemble(&stream, true, staging, self))
    }

    /// Makes a queue that puts all its work on `stream`, as [`Queue::from_stream`] does.
    pub fn over(self, stream: &Stream) -> Queue {
        Queue::assemble(stream, false, stream.device().local(), self)
    }

    pub(crate) fn largest_chunk(&self) -> usize {
        self.chunk_size.min(self.staging_cap / 2).max(1)
    }

    /// Whether so many bytes are from half the smallest chunk of a large transfer to twice the largest.
    pub(crate) fn is_about_a_chunk(&self, bytes: usize) -> bool {
        bytes > self.large_from.min(self.largest_chunk()) / 2 && bytes / 2 <= self.largest_chunk()
    }

    /// The chunk size for a transfer of `bytes`: several chunks, so that the CPU and the link work at
    /// once, but none so small that its fixed cost shows.
    pub(crate) fn chunk_for(&self, bytes: usize) -> usize {
        (bytes / 8)
            .next_power_of_two()
            .max(self.large_from)
            .min(self.largest_chunk())
            .max(1)
    }
}
