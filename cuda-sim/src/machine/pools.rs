//! Memory pools, and allocating and freeing in stream order.

use cuda_rt::Space;

use super::memory::Memory;
use super::{Block, Origin, Outcome, State, Step, code, require};
use crate::ReportKind;

#[derive(Default)]
pub struct Pool {
    pub device: usize,
    /// 0 for no limit.
    max_size: u64,
    pub release_threshold: u64,
    /// The three `CU_MEMPOOL_ATTR_REUSE_*` switches. They are remembered and change nothing.
    pub reuse: [i32; 3],
    /// The other devices that may touch its memory, one bit each.
    pub peers: u8,
    /// Bytes asked for and not yet given to a free.
    pub used: u64,
    pub used_high: u64,
    /// Bytes in blocks that are live, or whose free has yet to run.
    busy: u64,
    /// Bytes kept for later allocations.
    pub idle: u64,
    pub reserved_high: u64,
}

impl Pool {
    pub fn new(device: usize, max_size: u64) -> Self {
        Self {
            device,
            max_size,
            reuse: [1; 3],
            ..Self::default()
        }
    }

    pub fn reserved(&self) -> u64 {
        self.busy + self.idle
    }

    pub fn trim_to(&mut self, keep: u64) {
        self.idle = self.idle.min(keep.saturating_sub(self.busy));
    }

    pub(super) fn may_give(&self, bytes: u64) -> bool {
        self.max_size == 0 || bytes <= self.max_size - self.busy
    }

    pub(super) fn take(&mut self, bytes: u64) {
        self.idle = self.idle.saturating_sub(bytes);
        self.busy += bytes;
        self.reserved_high = self.reserved_high.max(self.reserved());
    }

    pub(super) fn lend(&mut self, bytes: u64) {
        self.used += bytes;
        self.used_high = self.used_high.max(self.used);
    }

    pub(super) fn give_back(&mut self, bytes: u64) {
        self.busy -= bytes;
        self.idle += bytes;
    }
}

impl State {
    pub fn require_pools(&self) -> Outcome {
        if self.settings.profile.has_pools() {
            Ok(())
        } else {
            Err(code::NOT_SUPPORTED)
        }
    }

    /// For a call that takes some of the GPU's memory for the driver's own use.
    pub fn require_headroom(&self, context: usize) -> Outcome {
        let (wanted, device) = (self.settings.headroom, self.contexts[context].device);
        if wanted == 0 || self.memory.free_on(device) >= wanted {
            Ok(())
        } else {
            Err(code::OUT_OF_MEMORY)
        }
    }

    /// What every synchronizing call does: pools give back what is over their thresholds.
    pub fn shrink_pools(&mut self) {
        self.memory
            .pools
            .iter_mut()
            .for_each(|pool| pool.trim_to(pool.release_threshold));
    }

    /// Whether kernels of `context` can touch the block.
    pub fn can_reach(&self, context: usize, origin: &Origin) -> bool {
        let context = &self.contexts[context];
        origin.kind != Space::Device
            || origin.device == context.device
            || match origin.pool {
                Some(pool) => self.memory.pools[pool].peers & (1 << context.device) != 0,
                None => context.peers & (1 << origin.device) != 0,
            }
    }

    /// The live allocation that starts at `address`, for a call that frees it.
    pub fn block_to_free(&mut self, address: u64) -> Outcome<&Block> {
        if let Some(block) = self.memory.block_at(address).filter(|block| !block.owned) {
            let (name, earlier) = (block.to_string(), block.freed_by.expect("it is not owned"));
            let bytes = Some(block.base..block.base + block.len);
            let what = format_args!("frees {name}, which {earlier} has already freed");
            self.report(ReportKind::UseAfterFree, bytes, what);
        }
        let block = self.memory.allocation_at(address);
        block
            .filter(|block| block.base == address)
            .ok_or(code::INVALID_VALUE)
    }

    /// The lane for an allocation or a free. Graphs with memory nodes are not simulated.
    fn memory_lane(&mut self, stream: usize) -> Outcome<usize> {
        self.require_pools()?;
        let lane = self.work_lane(stream)?;
        if !self.admit(lane)? {
            return Err(code::NOT_SUPPORTED);
        }
        self.refuse_during_capture()?;
        Ok(lane)
    }

    /// Allocates from `pool`, or from the default pool of the stream's device.
    pub fn allocate_async(&mut self, pool: Option<usize>, len: u64, stream: usize) -> Outcome<u64> {
        let lane = self.memory_lane(stream)?;
        if len == 0 {
            return Ok(0);
        }
        let (pool, capacity) = (
            pool.unwrap_or(self.device_of(lane)),
            Memory::capacity_for(len)?,
        );
        let origin = Origin {
            kind: Space::Device,
            context: self.lanes[lane].context,
            device: self.memory.pools[pool].device,
            pool: Some(pool),
            actor: self.actor(),
        };
        let fitting = (pool, lane, capacity, 0)..=(pool, lane, capacity, u64::MAX);
        let base = match self.memory.being_freed.range(fitting).next().copied() {
            Some(key @ (.., base)) => {
                self.memory.being_freed.remove(&key);
                self.memory.assign(base, origin, len).base
            }
            None => self.memory.allocate(origin, len)?.base,
        };
        self.push(
            lane,
            Step::Note(Box::new(move |run| run.allocate(base, len))),
        );
        Ok(base)
    }

    pub fn free_async(&mut self, base: u64, stream: usize) -> Outcome {
        let lane = self.memory_lane(stream)?;
        if base == 0 {
            return Ok(());
        }
        match self.block_to_free(base)?.origin.kind {
            Space::Managed => return Err(code::NOT_SUPPORTED),
            kind => require(kind == Space::Device)?,
        }
        let actor = self.actor();
        let block = self.memory.disown(base, actor);
        let (id, capacity) = (block.id, block.backing.capacity);
        let key = block.origin.pool.map(|pool| (pool, lane, capacity, base));
        self.memory.being_freed.extend(key);
        let work = move |run: &mut super::Run<'_>| {
            let is_newest = run.free(base, id);
            if let Some(key) = key.filter(|_| is_newest) {
                run.state.memory.being_freed.remove(&key);
            }
        };
        self.push(lane, Step::Note(Box::new(work)));
        Ok(())
    }
}
