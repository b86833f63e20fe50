//! Finding a block: reuse, back-pressure, growth, and what happens when memory runs out.

use std::sync::Arc;

use super::arena::LARGEST_SHARED;
use super::block::{ALIGNMENT, Block, LaneKey, Origin, lane_of};
use super::driver_pool::DriverPool;
use super::{Account, Heap, plain};
use crate::error::Bytes;
use crate::fence::Marks;
use crate::stream::StreamCore;
use crate::sync::lock;
use crate::{Error, ErrorKind, Fence, Result, Space};

/// Slabs double from this size to [`LARGEST_SHARED`]. A larger block gets a slab of its own.
const SMALLEST_SLAB: usize = 2 << 20;
/// Managed memory migrates by the page, so buffers do not share one.
const PAGE: usize = 4096;
/// Ends the retries where the driver keeps refusing to free.
const MOST_RECLAIMS: usize = 1000;

fn is_exhaustion(error: &Error) -> bool {
    error.kind() == ErrorKind::OutOfMemory
}

impl Account {
    fn add_live(&mut self, size: usize) {
        self.live += size;
        self.peak_live = self.peak_live.max(self.live);
    }

    /// What would be held with `more` bytes, if the cap allows that.
    fn held_after(&self, more: usize) -> Option<usize> {
        let total = self.held.checked_add(more)?;
        self.cap.is_none_or(|cap| total <= cap).then_some(total)
    }

    fn take_from_slabs(&mut self, size: usize) -> Option<u64> {
        self.arena.take(size).inspect(|_| self.add_live(size))
    }
}

impl Heap {
    /// Returns a block of at least `bytes`, which is between 1 and `isize::MAX`, and the marks that
    /// must pass before anything touches it.
    pub(crate) fn allocate(
        &self,
        stream: &Arc<StreamCore>,
        space: Space,
        bytes: usize,
    ) -> Result<(Block, Marks)> {
        let size = bytes.next_multiple_of(if space == Space::Managed {
            PAGE
        } else {
            ALIGNMENT
        });
        let outcome = match self.pool_for(space) {
            Some(pool) => self.allocate_from_pool(pool, stream, size),
            None => self
                .allocate_from_slabs(stream, space, size)
                .map(|address| {
                    let origin = Origin::Slab {
                        lane: lane_of(stream),
                    };
                    (
                        Block {
                            address,
                            size,
                            space,
                            origin,
                        },
                        Marks::new(),
                    )
                }),
        };
        outcome.map_err(|error| self.explain(error, space, bytes))
    }

    fn allocate_from_pool(
        &self,
        pool: &DriverPool,
        stream: &Arc<StreamCore>,
        size: usize,
    ) -> Result<(Block, Marks)> {
        let key = LaneKey::Pool(lane_of(stream));
        let budget = self.sweep_for(stream, key, Space::Device, |_, _, budget| budget);
        loop {
            let mut state = self.state();
            let Some(oldest) = state.retired.pop_excess(key, budget) else {
                let Some(mut spare) = state.spares.take(size, stream.id()) else {
                    break;
                };
                state.account(Space::Device).add_live(size);
                drop(state);
                spare.block.origin = Origin::pool(stream);
                return Ok((spare.block, spare.marks));
            };
            state.account(Space::Device).retired -= oldest.block.size;
            drop(state);
            // Back-pressure: the stream waits for the oldest block, and the host does not.
            self.free_on(stream, oldest)?;
        }

        let attempt = || self.grow(Space::Device, size, size, || pool.allocate(stream, size));
        let mut round = 0;
        let (address, mark) = loop {
            match attempt() {
                Err(error) if self.is_worth_reclaiming(&error, size, round) => {
                    // Not a yield: the thread that is about to free a block may be off its CPU.
                    std::thread::sleep(std::time::Duration::from_micros(round as u64));
                    self.reclaim_device_memory()?;
                    round += 1;
                }
                other => break other?,
            }
        };
        Ok((
            Block {
                address,
                size,
                space: Space::Device,
                origin: Origin::pool(stream),
            },
            smallvec::smallvec![mark],
        ))
    }

    fn allocate_from_slabs(&self, stream: &StreamCore, space: Space, size: usize) -> Result<u64> {
        let key = LaneKey::Slab(lane_of(stream), space);
        let in_space = |key| matches!(key, LaneKey::Slab(_, other) if other == space);
        let take = || self.state().account(space).take_from_slabs(size);

        // A steady loop gets back the block that it dropped last time, without touching the arena.
        let (budget, recycled) = self.sweep_for(stream, key, space, |state, released, budget| {
            let fitting = released
                .iter()
                .position(|block| block.size == size && block.lane() == key);
            let recycled = fitting.map(|index| released.swap_remove(index).address);
            if recycled.is_some() {
                state.account(space).retired -= size;
                state.account(space).add_live(size);
            }
            (budget, recycled)
        });
        if let Some(address) = recycled {
            return Ok(address);
        }
        loop {
            // Back-pressure: the host waits for the oldest block.
            let Some(oldest) = self.state().retired.excess(key, budget) else {
                break;
            };
            Fence(oldest).wait()?;
            self.sweep(|other| other == key);
        }
        let reused = take().or_else(|| {
            self.sweep(in_space);
            take()
        });
        if let Some(address) = reused {
            return Ok(address);
        }

        let exact = size.next_multiple_of(PAGE);
        let held = self.state().account(space).held;
        let roomy = size
            .next_multiple_of(SMALLEST_SLAB)
            .max(held.min(LARGEST_SHARED));
        for slab in [roomy, exact] {
            match self.add_slab(space, slab, size) {
                Err(error)
                    if is_exhaustion(&error)
                        && (slab > exact || self.could_ever_fit(space, size)) => {}
                other => return other,
            }
        }
        // Other threads may take what this one has waited for, so one round is not enough.
        let mut round = 0;
        loop {
            let oldest = self.state().retired.any(in_space);
            if let Some(oldest) = &oldest {
                Fence(oldest.clone()).wait()?;
                self.sweep(in_space);
            }
            if let Some(address) = take() {
                return Ok(address);
            }
            if oldest.is_none() {
                match space {
                    Space::Pinned => self.free_idle_slabs(space),
                    Space::Device | Space::Managed => self.reclaim_device_memory()?,
                }
                let error = match self.add_slab(space, exact, size) {
                    Err(error) if is_exhaustion(&error) && round < MOST_RECLAIMS => error,
                    other => return other,
                };
                let _transit = lock(&self.slab_in_transit);
                let mut state = self.state();
                let account = state.account(space);
                if let Some(address) = account.take_from_slabs(size) {
                    return Ok(address);
                }
                let cap_has_room_now =
                    error.call().is_none() && account.held_after(exact).is_some();
                if account.retired == 0 && !cap_has_room_now {
                    return Err(error);
                }
                round += 1;
            }
        }
    }

    /// Adds a slab, and returns a block of `size` bytes at its start.
    fn add_slab(&self, space: Space, slab: usize, size: usize) -> Result<u64> {
        let _transit = lock(&self.slab_in_transit);
        let address = self.grow(space, slab, size, || {
            plain::allocate(&self.context, space, slab)
        })?;
        self.state()
            .account(space)
            .arena
            .add_slab(address, slab, size);
        Ok(address)
    }

    /// Gets `held` more bytes from the driver, within the cap, of which `live` go into a buffer.
    fn grow<T>(
        &self,
        space: Space,
        held: usize,
        live: usize,
        obtain: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        {
            let mut state = self.state();
            let account = state.account(space);
            let total = account.held_after(held);
            account.held = total.ok_or_else(|| {
                Error::new(ErrorKind::OutOfMemory, "drop buffers or raise the cap")
            })?;
        }
        let outcome = obtain();
        let mut state = self.state();
        let account = state.account(space);
        if outcome.is_ok() {
            account.add_live(live);
            account.peak_held = account.peak_held.max(account.held);
        } else {
            account.held -= held;
        }
        outcome
    }

    /// Waiting for dropped blocks is no use if the live ones leave no room under the cap.
    fn could_ever_fit(&self, space: Space, size: usize) -> bool {
        let mut state = self.state();
        let account = state.account(space);
        account
            .cap
            .is_none_or(|cap| account.live.saturating_add(size) <= cap)
    }

    /// One round is not enough: other threads drop blocks meanwhile, or are about to free some.
    fn is_worth_reclaiming(&self, error: &Error, size: usize, round: usize) -> bool {
        let Account { live, held, .. } = *self.state().account(Space::Device);
        let at_cap = error.call().is_none();
        is_exhaustion(error)
            && self.could_ever_fit(Space::Device, size)
            && (round == 0 || round < MOST_RECLAIMS && (at_cap || held > live))
    }

    /// Waits for everything dropped that takes up the device's memory, and gives it back.
    fn reclaim_device_memory(&self) -> Result<()> {
        self.flush_spares();
        let on_device = |key| !matches!(key, LaneKey::Slab(_, Space::Pinned));
        let open = self.state().retired.all(on_device);
        open.wait()?;
        self.sweep(on_device);
        self.free_idle_slabs(Space::Device);
        self.free_idle_slabs(Space::Managed);
        self.pool.as_ref().map_or(Ok(()), |pool| {
            pool.pending_frees()?.wait().and_then(|()| pool.trim())
        })
    }

    #[cold]
    fn explain(&self, error: Error, space: Space, bytes: usize) -> Error {
        let asked = Bytes(bytes);
        if !is_exhaustion(&error) {
            return error.context(format_args!("allocating {asked} of {space} memory"));
        }
        let mut state = self.state();
        let Account { live, cap, .. } = *state.account(space);
        drop(state);
        let mut message = format!(
            "out of {space} memory: asked for {asked} with {} in use",
            Bytes(live)
        );
        if space != Space::Pinned
            && let Ok((free, total)) = self.context.memory()
        {
            message += &format!(
                ", and device {} has {} free of {}",
                self.context.ordinal,
                Bytes(free),
                Bytes(total)
            );
        }
        if let Some(cap) = cap {
            message += &format!(", and the pool's cap is {}", Bytes(cap));
        }
        error.context(message)
    }
}
