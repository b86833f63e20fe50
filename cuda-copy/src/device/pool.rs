//! The public face of a device's memory: usage, limits and trimming.

use crate::{Device, Result, Space};

/// The pool behind one device's buffers in one space.
///
/// A pool keeps what it has once taken from the driver, because releasing memory is slow and, for
/// pinned and managed memory, stalls the whole process. It gives memory back on
/// [`trim`](Self::trim), and when an allocation would otherwise fail.
///
/// Pinned memory runs out before it could get the process killed: the pools of all devices together stay
/// within what is left of the host's memory, and of the limits of the process's cgroups.
#[derive(Clone, Debug)]
pub struct Pool {
    device: Device,
    space: Space,
}

/// A pool's byte counts. Sizes are rounded up to 256 bytes, or to a page for managed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// In buffers that have not been dropped. A pinned vector counts with its whole capacity.
    pub live: usize,
    /// The most that `live` has been.
    pub peak_live: usize,
    /// In dropped buffers that the GPU was still using when last asked.
    pub retired: usize,
    /// Taken from the driver: live, retired, cached for reuse, and cuBLAS's workspaces.
    pub reserved: usize,
    /// The most that `reserved` has been.
    pub peak_reserved: usize,
}

impl Pool {
    pub(super) fn new(device: Device, space: Space) -> Self {
        Self { device, space }
    }

    /// The pool's byte counts. Does not block; fails if the driver does.
    pub fn usage(&self) -> Result<PoolUsage> {
        let heap = self.device.heap();
        let (reserved, peak_reserved) = heap.reserved(self.space)?;
        let counts = heap.counts(self.space);
        Ok(PoolUsage {
            live: counts.live,
            peak_live: counts.peak_live,
            retired: counts.retired,
            reserved,
            peak_reserved,
        })
    }

    /// Limits the bytes that the pool holds; `None`, the default, lifts the limit. An allocation at
    /// the cap waits for dropped buffers, and fails only if the live ones leave no room. The
    /// driver's pool of device memory grows in steps, so it may reserve somewhat more; in the other
    /// pools, a live buffer takes up its share of a slab and may leave the rest in pieces. cuBLAS's
    /// workspaces do not count.
    ///
    /// Does not block, and frees nothing by itself. Fails if the driver does.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// device.pool(Space::Device).set_cap(Some(1 << 20))?;
    /// let refused = Buffer::<u8>::new(&stream, Space::Device, 2 << 20).unwrap_err();
    /// assert_eq!(refused.kind(), ErrorKind::OutOfMemory);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn set_cap(&self, bytes: Option<usize>) -> Result<()> {
        let heap = self.device.heap();
        heap.pool_for(self.space)
            .map_or(Ok(()), |pool| pool.keep_up_to(bytes))?;
        heap.set_cap(self.space, bytes);
        Ok(())
    }

    /// Sets how many bytes of dropped buffers may wait for the GPU, for each allocating stream. The
    /// default is 128 MiB. What was dropped in the last two steps (from one allocation to the next)
    /// is always allowed, so that a pipeline of large buffers still overlaps.
    ///
    /// Past the budget, an allocation from the driver's pool makes its stream wait for the oldest
    /// buffer, and any other allocation blocks. A queue's staging has a cap of its own instead.
    pub fn set_retire_budget(&self, bytes: usize) {
        self.device.heap().set_retire_budget(self.space, bytes);
    }

    /// Gives unused memory back to the driver; dropped buffers that are still in use stay. Trimming
    /// device memory also unloads dropped modules.
    ///
    /// Blocks until the whole device is idle if there is pinned or managed memory to free or a
    /// module to unload. It spoils no graph capture. Fails if the driver does. Memory that the driver fails
    /// to free still counts as [`reserved`](PoolUsage::reserved), and the next trim tries it again.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// drop(Buffer::<u8>::new(&stream, Space::Pinned, 1 << 20)?);
    /// device.pool(Space::Pinned).trim()?;
    /// assert_eq!(device.pool(Space::Pinned).usage()?.reserved, 0);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "cudaMemPoolTrimTo", alias = "empty_cache")]
    pub fn trim(&self) -> Result<()> {
        let heap = self.device.heap();
        self.device.resume_put_off();
        heap.trim(self.space)?;
        if self.space == Space::Device {
            heap.unload_modules(1)?;
        }
        (heap.pool_for(self.space)).map_or(Ok(()), |pool| pool.settle().and_then(|()| pool.trim()))
    }
}
