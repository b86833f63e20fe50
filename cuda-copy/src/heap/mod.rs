//! A device's memory: pools, slabs, dropped blocks, and running out.

mod driver_pool;
mod host;
mod pages;
pub(crate) mod plain;
mod policy;
mod supply;

pub(crate) use self::driver_pool::DriverPool;
pub(crate) use self::policy::{ALIGNMENT, Cache, Kind, Owner, Refusal, Request};
pub(crate) use self::supply::Supply;

pub(crate) type Heap = policy::Heap<Supply>;
pub(crate) type Block = policy::Block<Supply>;
pub(crate) type Need<'a> = policy::Need<'a, Supply>;
pub(crate) type Family = policy::Family<Supply>;
