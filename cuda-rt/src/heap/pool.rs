//! The public face of a device's memory: usage, limits and trimming.

use crate::{Device, Result, Space};

/// The pool behind one device's buffers in one space.
///
/// A pool keeps what it has once taken from the driver, because releasing memory is slow and, for
/// pinned and managed memory, stalls the whole process. It gives memory back on
/// [`trim`](Self::trim), and when an allocation would otherwise fail.
#[derive(Clone, Debug)]
pub struct Pool {
    device: Device,
    space: Space,
}

/// A pool's byte counts. Sizes are rounded up to 256 bytes, or to a page for managed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// In buffers that have not been dropped.
    pub live: usize,
    /// The most that `live` has been.
    pub peak_live: usize,
    /// In dropped buffers that the GPU was still using when last asked.
    pub retired: usize,
    /// Taken from the driver: live, retired, and cached for reuse.
    pub reserved: usize,
    /// The most that `reserved` has been.
    pub peak_reserved: usize,
}

impl Pool {
    pub(crate) fn new(device: Device, space: Space) -> Self {
        Self { device, space }
    }

    /// The pool's byte counts. Does not block; fails if the driver does.
    pub fn usage(&self) -> Result<PoolUsage> {
        let heap = self.device.heap();
        let in_driver = heap
            .pool_for(self.space)
            .map(|pool| pool.reserved())
            .transpose()?;
        let mut state = heap.state();
        let account = state.account(self.space);
        let (reserved, peak_reserved) = in_driver.unwrap_or((account.held, account.peak_held));
        Ok(PoolUsage {
            live: account.live,
            peak_live: account.peak_live,
            retired: account.retired,
            reserved,
            peak_reserved,
        })
    }

    /// Limits the bytes that the pool holds; `None`, the default, lifts the limit. An allocation at
    /// the cap waits for dropped buffers, and fails only if the live ones leave no room. The
    /// driver's pool of device memory grows in steps, so it may reserve somewhat more; in the other
    /// pools, a live buffer takes up its share of a slab and may leave the rest in pieces.
    ///
    /// Does not block, and frees nothing by itself. Fails if the driver does.
    pub fn set_cap(&self, bytes: Option<usize>) -> Result<()> {
        let heap = self.device.heap();
        heap.pool_for(self.space)
            .map_or(Ok(()), |pool| pool.keep_up_to(bytes))?;
        heap.state().account(self.space).cap = bytes;
        Ok(())
    }

    /// Sets how many bytes of dropped buffers may wait for the GPU, for each allocating stream. The
    /// default is 128 MiB. What was dropped in the last two steps (from one allocation to the next)
    /// is always allowed, so that a pipeline of large buffers still overlaps.
    ///
    /// Past the budget, an allocation from the driver's pool makes its stream wait for the oldest
    /// buffer, and any other allocation blocks.
    pub fn set_retire_budget(&self, bytes: usize) {
        self.device.heap().state().account(self.space).retire_budget = bytes;
    }

    /// Gives unused memory back to the driver; dropped buffers that are still in use stay. Trimming
    /// device memory also unloads dropped modules.
    ///
    /// Blocks until the whole device is idle if there is pinned or managed memory to free or a
    /// module to unload, so keep it away from a graph capture. Fails if the driver does.
    #[doc(alias = "cudaMemPoolTrimTo", alias = "empty_cache")]
    pub fn trim(&self) -> Result<()> {
        let heap = self.device.heap();
        heap.sweep_all();
        heap.free_idle_slabs(self.space);
        if self.space == Space::Device {
            heap.context.unload_modules()?;
        }
        let Some(pool) = heap.pool_for(self.space) else {
            return Ok(());
        };
        heap.flush_spares();
        // Asking is what tells the driver that finished frees are done.
        pool.pending_frees()?.is_ready()?;
        pool.trim()
    }
}
