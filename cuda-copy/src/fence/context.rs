//! A device's context, with the events and modules that outlive their users.

use std::ops::Deref;
use std::sync::Mutex;

use cuda_rt::{CuContext, CuDevice, CuEvent, CuModule};

use crate::Result;
use crate::support::lock;
use crate::sys::driver::CUdevice_attribute;

/// Idle events beyond this many are destroyed.
const IDLE_EVENTS: usize = 4096;

/// The bottom of the ownership graph: everything else holds it, and it holds nothing of theirs.
pub(crate) struct Context {
    /// Dropped modules. Unloading waits for the whole device, so it is put off. Those that are left go with
    /// the context, when closing the device has waited for its work, or found that a fault ended it.
    modules: Mutex<Vec<CuModule>>,
    events: Mutex<Vec<CuEvent>>,
    platform: u64,
    pub(crate) ordinal: usize,
    inner: CuContext,
}

impl Deref for Context {
    type Target = CuContext;

    #[inline]
    fn deref(&self) -> &CuContext {
        &self.inner
    }
}

impl Context {
    pub(crate) fn retain(device: &CuDevice, platform: u64) -> Result<Self> {
        Ok(Self {
            modules: Mutex::default(),
            events: Mutex::default(),
            platform,
            ordinal: device.ordinal(),

            inner: CuContext::retain(device)?,
        })
    }

    /// One of the device's counts or flags.
    pub(crate) fn attribute(&self, which: CUdevice_attribute) -> Result<u32> {
        self.device().attribute(which).map(i32::unsigned_abs)
    }

    pub(crate) fn same_platform(&self, other: &Self) -> bool {
        self.platform == other.platform
    }

    pub(crate) fn same_device(&self, other: &Self) -> bool {
        self.same_platform(other) && self.ordinal == other.ordinal
    }

    /// An idle event without timing.
    pub(crate) fn take_event(&self) -> Result<CuEvent> {
        let idle = lock(&self.events).pop();
        idle.map_or_else(|| CuEvent::new(self), Ok)
    }

    /// Takes back an event from its last user. It may still be pending: a stream that waits for it
    /// waits for the record that was newest at the time, whatever is recorded later.
    pub(crate) fn return_event(&self, event: CuEvent) {
        let mut idle = lock(&self.events);
        if idle.len() < IDLE_EVENTS {
            idle.push(event);
        } else {
            drop((idle, event));
        }
    }

    /// Takes the last handle to a module.
    pub(crate) fn retire_module(&self, module: CuModule) {
        lock(&self.modules).push(module);
    }

    pub(crate) fn dropped_modules(&self) -> usize {
        lock(&self.modules).len()
    }

    /// Unloads the dropped modules, or keeps them if `wait` fails.
    ///
    /// # Safety
    ///
    /// When `wait` succeeds, all work that was enqueued before it must have finished.
    pub(crate) unsafe fn unload_modules(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let modules = std::mem::take(&mut *lock(&self.modules));
        if modules.is_empty() {
            return Ok(());
        }
        let waited = wait();
        if waited.is_err() {
            lock(&self.modules).extend(modules);
        }
        waited
    }
}
