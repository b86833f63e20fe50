//! A device's memory: where blocks come from, and how they go back without a wait.
//!
//! The state lock is never held while memory is pinned or freed, a fence is waited for, or a
//! foreign owner is dropped.

mod allocate;
mod arena;
mod block;
mod driver_pool;
pub(crate) mod plain;
mod pool;
mod release;
mod retired;
mod spares;

use std::sync::{Arc, Mutex, MutexGuard};

pub(crate) use block::{ALIGNMENT, Block, Origin, Owner};
pub(crate) use driver_pool::location_of;
pub use pool::{Pool, PoolUsage};

use self::arena::Arena;
use self::driver_pool::DriverPool;
use self::retired::RetireList;
use self::spares::Spares;
use crate::context::Context;
use crate::{Result, Space};

const DEFAULT_RETIRE_BUDGET: usize = 128 << 20;

pub(crate) struct Heap {
    state: Mutex<State>,
    /// Held, before `state`, while a slab is on its way from or to the driver. It then counts against
    /// the cap but is not in its arena, so the books say nothing final about running out.
    slab_in_transit: Mutex<()>,
    /// Where the device has none, device memory comes from slabs like the other spaces.
    pool: Option<DriverPool>,
    context: Arc<Context>,
}

#[derive(Default)]
struct State {
    accounts: [Account; 3],
    retired: RetireList,
    spares: Spares,
}

/// One space's slabs, limits and byte counts.
struct Account {
    arena: Arena,
    cap: Option<usize>,
    retire_budget: usize,
    /// In buffers that have not been dropped.
    live: usize,
    peak_live: usize,
    /// On the retire list.
    retired: usize,
    /// What the cap applies to: all slabs, or all blocks not yet given back to the driver's pool.
    held: usize,
    peak_held: usize,
}

impl Default for Account {
    fn default() -> Self {
        let (arena, retire_budget) = (Arena::default(), DEFAULT_RETIRE_BUDGET);
        Self {
            arena,
            cap: None,
            retire_budget,
            live: 0,
            peak_live: 0,
            retired: 0,
            held: 0,
            peak_held: 0,
        }
    }
}

impl State {
    fn account(&mut self, space: Space) -> &mut Account {
        &mut self.accounts[space as usize]
    }
}

impl Heap {
    pub(crate) fn new(context: &Arc<Context>, driver_pools: bool) -> Result<Self> {
        let pool = driver_pools
            .then(|| DriverPool::create(context))
            .transpose()?;
        Ok(Self {
            state: Mutex::default(),
            slab_in_transit: Mutex::default(),
            pool,
            context: context.clone(),
        })
    }

    pub(crate) fn grant(&self, peer: &Context) -> Result<()> {
        self.pool.as_ref().map_or(Ok(()), |pool| pool.grant(peer))
    }

    /// To be called for each stream that is made or adopted.
    pub(crate) fn introduce_stream(&self) {
        self.pool.iter().for_each(DriverPool::introduce_stream);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::sync::lock(&self.state)
    }

    fn pool_for(&self, space: Space) -> Option<&DriverPool> {
        self.pool.as_ref().filter(|_| space == Space::Device)
    }
}
