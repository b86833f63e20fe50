//! Allocations: their addresses, their lifetimes and what they count against.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use cuda_rt::Space;

use super::backing::{Backing, GRAIN};
use super::clock::Actor;
use super::history::History;
use super::{Outcome, Pool, code, require};
use crate::Builder;

/// Freed blocks stay in the map, to be recognized and to have their addresses reused, up to these.
const MOST_FREED_BLOCKS: usize = 1024;
const MOST_FREED_BYTES: u64 = 128 << 20;

/// Where an allocation comes from.
#[derive(Clone, Copy)]
pub struct Origin {
    pub kind: Space,
    pub context: usize,
    pub device: usize,
    pub pool: Option<usize>,
    pub actor: Actor,
}

impl Origin {
    /// The context of physical memory, which outlives them all.
    pub const NO_CONTEXT: usize = usize::MAX;
}

/// A range of addresses, and the allocation that has it or last had it.
///
/// With stream-ordered allocation the host runs ahead of the GPU, so each has its own view.
pub struct Block {
    pub base: u64,
    pub backing: Backing,
    /// Changes with each allocation.
    pub id: u64,
    pub origin: Origin,
    /// The host's view: the size asked for, and whether the program has yet to free it.
    pub len: u64,
    pub owned: bool,
    /// The GPU's view: how many bytes exist at this point of the work.
    pub mapped: Option<u64>,
    pub freed_by: Option<Actor>,
    /// Its context has gone, and the memory with it.
    pub is_orphaned: bool,
    pub history: History,
    /// When queued work last wrote each page, if the host can write it too.
    pub page_written: Vec<u64>,
}

impl Block {
    pub const PAGE: u64 = 4096;

    pub fn is_host_visible(&self) -> bool {
        self.origin.kind != Space::Device
    }

    /// Brings `len` bytes of junk into existence.
    pub fn map(&mut self, len: u64) {
        self.mapped = Some(len);
        self.backing.scramble(self.is_host_visible());
    }

    pub fn unmap(&mut self) {
        self.mapped = None;
        self.history = History::default();
        self.backing.scramble(self.is_host_visible());
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Origin { kind, actor, .. } = self.origin;
        let kind = ["device", "pinned", "managed"][kind as usize];
        write!(
            f,
            "the {}-byte {kind} allocation at {:#x} from {actor}",
            self.len, self.base
        )
    }
}

#[derive(Default)]
pub struct Memory {
    blocks: BTreeMap<u64, Block>,
    /// The addresses of the managed allocations.
    pub managed: BTreeSet<u64>,
    pub pools: Vec<Pool>,
    /// Pool blocks whose free is queued: pool, lane, capacity, address.
    pub(super) being_freed: BTreeSet<(usize, usize, u64, u64)>,
    /// Freed blocks by kind, capacity and the order in which they were freed.
    freed: BTreeMap<(Space, u64, u64), u64>,
    freed_in_order: BTreeMap<u64, (Space, u64)>,
    freed_bytes: u64,
    serial: u64,
    seed: u64,
    device_memory: u64,
    pinned_limit: u64,
    /// What each GPU has given out other than through a pool.
    unpooled: Vec<u64>,
    /// By kind: bytes asked for and not freed; bytes taken; the most ever taken.
    pub live: [u64; 3],
    taken: [u64; 3],
    pub peak: [u64; 3],
}

impl Memory {
    pub fn new(settings: &Builder) -> Self {
        let devices = settings.profile.device_count();
        Self {
            pools: (0..devices).map(|device| Pool::new(device, 0)).collect(),
            seed: settings.seed,
            device_memory: settings.device_memory,
            pinned_limit: settings.pinned_limit,
            unpooled: vec![0; devices],
            ..Self::default()
        }
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.values()
    }

    /// The block that covers `address`, be it live or freed. The gap after it counts, so that an
    /// overrun is not taken for ordinary memory.
    pub fn block_at(&self, address: u64) -> Option<&Block> {
        let (_, block) = self.blocks.range(..=address).next_back()?;
        (address - block.base < block.backing.reach()).then_some(block)
    }

    pub fn block_at_mut(&mut self, address: u64) -> Option<&mut Block> {
        let (_, block) = self.blocks.range_mut(..=address).next_back()?;
        (address - block.base < block.backing.reach()).then_some(block)
    }

    /// The live allocation that `address` is in.
    pub fn allocation_at(&self, address: u64) -> Option<&Block> {
        self.block_at(address)
            .filter(|block| block.owned && address - block.base < block.len)
    }

    pub fn free_on(&self, device: usize) -> u64 {
        let pools = self.pools.iter().filter(|pool| pool.device == device);
        self.device_memory - self.unpooled[device] - pools.map(Pool::reserved).sum::<u64>()
    }

    /// Whether a block of this capacity fits, once pools have given back what they are not using.
    fn make_room(&mut self, origin: &Origin, capacity: u64) -> bool {
        let Origin {
            kind, device, pool, ..
        } = *origin;
        let pool = pool.map(|pool| &self.pools[pool]);
        match kind {
            Space::Managed => capacity <= 4 * self.device_memory,
            Space::Pinned => capacity <= self.pinned_limit - self.taken[kind as usize],
            Space::Device if pool.is_some_and(|pool| !pool.may_give(capacity)) => false,
            Space::Device => {
                if capacity.saturating_sub(pool.map_or(0, |pool| pool.idle)) <= self.free_on(device)
                {
                    return true;
                }
                let pools = self.pools.iter_mut().filter(|pool| pool.device == device);
                pools.for_each(|pool| pool.trim_to(0));
                capacity <= self.free_on(device)
            }
        }
    }

    pub(super) fn capacity_for(len: u64) -> Outcome<u64> {
        require(len > 0)?;
        len.checked_next_multiple_of(GRAIN)
            .ok_or(code::OUT_OF_MEMORY)
    }

    /// Allocates a block that is not mapped yet, at the address most recently freed if one fits.
    pub fn allocate(&mut self, origin: Origin, len: u64) -> Outcome<&mut Block> {
        let (kind, capacity) = (origin.kind, Self::capacity_for(len)?);
        if !self.make_room(&origin, capacity) {
            return Err(code::OUT_OF_MEMORY);
        }
        let recent = self
            .freed
            .range((kind, capacity, 0)..=(kind, capacity, u64::MAX))
            .next_back();
        let base = match recent {
            Some((&(.., order), _)) => self.take_freed(order),
            None => {
                let seed = self.seed.rotate_left(32) ^ self.serial;
                self.add_block(
                    origin,
                    Backing::new(capacity, seed).ok_or(code::OUT_OF_MEMORY)?,
                )
            }
        };
        match (kind, origin.pool) {
            (_, Some(pool)) => self.pools[pool].take(capacity),
            (Space::Device, None) => self.unpooled[origin.device] += capacity,
            (Space::Managed, None) => _ = self.managed.insert(base),
            (Space::Pinned, None) => {}
        }
        self.count_taken(kind, capacity);
        Ok(self.assign(base, origin, len))
    }

    /// As [`allocate`](Self::allocate), for `cuMemCreate`, which is not known to take what pools hold idle.
    pub fn allocate_physical(&mut self, origin: Origin, len: u64) -> Outcome<&mut Block> {
        if len > self.free_on(origin.device) {
            return Err(code::OUT_OF_MEMORY);
        }
        self.allocate(origin, len)
    }

    /// Makes a pinned block of the program's own memory.
    pub fn register(&mut self, origin: Origin, base: u64, len: u64) -> Outcome {
        let end = base.checked_add(len).ok_or(code::INVALID_VALUE)?;
        if self.block_at(base).is_some() || self.blocks.range(base..end).next().is_some() {
            return Err(code::HOST_MEMORY_ALREADY_REGISTERED);
        }
        if !self.make_room(&origin, len) {
            return Err(code::OUT_OF_MEMORY);
        }
        self.add_block(origin, Backing::borrowed(base, len));
        self.count_taken(origin.kind, len);
        self.assign(base, origin, len).mapped = Some(len);
        Ok(())
    }

    /// Takes away what a context leaves behind. A pool's memory belongs to no context.
    pub fn unmap_all_of(&mut self, context: usize, actor: Actor) {
        for block in self.blocks.values_mut() {
            if block.owned && block.origin.context == context && block.origin.pool.is_none() {
                (block.mapped, block.is_orphaned, block.freed_by) = (None, true, Some(actor));
            }
        }
    }

    fn count_taken(&mut self, kind: Space, bytes: u64) {
        self.taken[kind as usize] += bytes;
        self.peak[kind as usize] = self.peak[kind as usize].max(self.taken[kind as usize]);
    }

    fn add_block(&mut self, origin: Origin, backing: Backing) -> u64 {
        let pages = if origin.kind == Space::Device {
            0
        } else {
            backing.capacity / Block::PAGE + 1
        };
        let base = backing.base;
        let block = Block {
            base,
            backing,
            id: 0,
            origin,
            len: 0,
            owned: false,
            mapped: None,
            freed_by: None,
            is_orphaned: false,
            history: History::default(),
            page_written: vec![0; pages as usize],
        };
        self.blocks.insert(base, block);
        base
    }

    /// Gives the block at `base` to a new allocation.
    pub(super) fn assign(&mut self, base: u64, origin: Origin, len: u64) -> &mut Block {
        self.serial += 1;
        self.live[origin.kind as usize] += len;
        let block = self
            .blocks
            .get_mut(&base)
            .expect("the caller found the block");
        (block.id, block.origin, block.len, block.owned) = (self.serial, origin, len, true);
        block.is_orphaned = false;
        if let Some(pool) = origin.pool {
            self.pools[pool].lend(len);
        }
        block
    }

    /// The first half of a free: the program gives up the live allocation at `base`.
    pub fn disown(&mut self, base: u64, actor: Actor) -> &Block {
        let block = self
            .blocks
            .get_mut(&base)
            .expect("the caller found the block");
        (block.owned, block.freed_by) = (false, Some(actor));
        self.live[block.origin.kind as usize] -= block.len;
        self.managed.remove(&base);
        if let Some(pool) = block.origin.pool {
            self.pools[pool].used -= block.len;
        }
        block
    }

    /// The second half: the memory of allocation `id` is given back, unless it has been reused.
    pub fn release(&mut self, base: u64, id: u64) {
        let Some(block) = self.blocks.get_mut(&base) else {
            return;
        };
        block.unmap();
        if block.id != id {
            return;
        }
        let (
            Origin {
                kind, device, pool, ..
            },
            capacity,
        ) = (block.origin, block.backing.capacity);
        match pool {
            Some(pool) => self.pools[pool].give_back(capacity),
            None if kind == Space::Device => self.unpooled[device] -= capacity,
            None => {}
        }
        self.taken[kind as usize] -= capacity;
        if block.backing.is_borrowed() {
            self.blocks.remove(&base);
            return;
        }
        self.serial += 1;
        self.freed.insert((kind, capacity, self.serial), base);
        self.freed_in_order.insert(self.serial, (kind, capacity));
        self.freed_bytes += capacity;
        while self.freed.len() > MOST_FREED_BLOCKS
            || (self.freed_bytes > MOST_FREED_BYTES && self.freed.len() > 1)
        {
            let oldest = *self
                .freed_in_order
                .keys()
                .next()
                .expect("both maps list the same blocks");
            let base = self.take_freed(oldest);
            self.blocks.remove(&base);
        }
    }

    fn take_freed(&mut self, order: u64) -> u64 {
        let (kind, capacity) = self
            .freed_in_order
            .remove(&order)
            .expect("the block is listed");
        self.freed_bytes -= capacity;
        self.freed
            .remove(&(kind, capacity, order))
            .expect("both maps list the same blocks")
    }

    /// Drops every block. Only a machine that has faulted may do so.
    pub fn discard(&mut self) {
        *self = Self {
            live: self.live,
            peak: self.peak,
            ..Self::default()
        };
    }
}
