//! A device's primary context: entering it from any thread, and the handles that outlive their users.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use cuda_rt::error::forked;
use cuda_rt::process;
use cuda_sys::Libraries;
use cuda_sys::driver::*;

use crate::Result;
use crate::support::{call, invalid, lock, quietly};

/// Idle events beyond this many are destroyed.
const IDLE_EVENTS: usize = 4096;

/// A handle of the driver or of cuBLAS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle<P>(pub(crate) P);

// SAFETY: a handle is never dereferenced here, and the libraries accept one from any thread.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above; sharing one only lets its value be copied.
unsafe impl<T> Sync for Handle<*mut T> {}

/// The text that the driver left in a buffer.
pub(crate) fn text_before_nul(bytes: &[u8]) -> String {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim_end().to_owned()
}

/// The bottom of the ownership graph: everything else holds it, and it holds nothing of theirs.
pub(crate) struct Context {
    libraries: Libraries,
    platform: u64,
    pub(crate) ordinal: usize,
    pub(crate) device: CUdevice,
    raw: Handle<CUcontext>,
    events: Mutex<Vec<Handle<CUevent>>>,
    /// Dropped modules. Unloading waits for the whole device, so it is put off.
    modules: Mutex<Vec<Handle<CUmodule>>>,
    kept_for_good: AtomicBool,
    /// The process's [generation](process::generation).
    generation: usize,
    /// Whether the driver's waits keep a core busy. A stand-in's do not, and it needs to see them.
    pub(crate) spins: bool,
}

impl Context {
    pub(crate) fn retain(libraries: Libraries, platform: u64, ordinal: usize) -> Result<Self> {
        let driver = libraries.driver()?;
        let index = i32::try_from(ordinal).map_err(|_| invalid!("there is no device {ordinal}"))?;
        let (mut device, mut raw) = (0, null_mut());
        // SAFETY: the pointers are to live locals.
        unsafe {
            call!(driver, cuDeviceGet(&mut device, index))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        process::watch_forks();
        let spins = driver.path().is_some();
        // Each handler stays registered, so this is not repeated for every stand-in.
        if spins {
            process::precede_teardown();
        }
        Ok(Self {
            generation: process::generation(),
            spins,
            libraries,
            platform,
            ordinal,
            device,
            raw: Handle(raw),
            events: Mutex::default(),
            modules: Mutex::default(),
            kept_for_good: AtomicBool::new(false),
        })
    }

    /// Keeps the context from being released, which would free memory that is lost but may be in use.
    pub(crate) fn keep_for_good(&self) {
        self.kept_for_good.store(true, Ordering::Relaxed);
    }

    pub(crate) fn location(&self) -> CUmemLocation {
        CUmemLocation {
            type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: self.device,
        }
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        self.libraries
            .driver()
            .expect("a context exists only once its driver has loaded")
    }

    pub(crate) fn libraries(&self) -> &Libraries {
        &self.libraries
    }

    pub(crate) fn raw(&self) -> CUcontext {
        self.raw.0
    }

    pub(crate) fn same_platform(&self, other: &Self) -> bool {
        self.platform == other.platform
    }

    pub(crate) fn same_device(&self, other: &Self) -> bool {
        self.same_platform(other) && self.ordinal == other.ordinal
    }

    /// Fails in the child of a fork, which has neither the driver nor our pinned pages.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        match self.generation == process::generation() {
            true => Ok(()),
            false => Err(forked()),
        }
    }

    /// Makes the context current until the scope ends, and [relaxes](Self::relax) the thread.
    pub(crate) fn enter(&self) -> Result<Scope<'_>> {
        let mut scope = self.relax()?;
        let mut current = null_mut();
        // SAFETY: the pointer is to a live local, and `self` keeps the context retained.
        unsafe {
            call!(scope.driver, cuCtxGetCurrent(&mut current))?;
            if current != self.raw() {
                call!(scope.driver, cuCtxPushCurrent_v2(self.raw()))?;
                scope.pushed = true;
            }
        }
        Ok(scope)
    }

    /// Puts the thread in relaxed capture mode until the scope ends: otherwise a query or an
    /// allocation here would invalidate a graph that another library is capturing. This is all that
    /// calls on an event need, since it knows its context.
    pub(crate) fn relax(&self) -> Result<Scope<'_>> {
        const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        self.check_process()?;
        let (driver, mut mode) = (self.driver(), RELAXED);
        // SAFETY: the pointer is to a live local.
        unsafe { call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Scope {
            driver,
            pushed: false,
            mode: (mode != RELAXED).then_some(mode),
            _this_thread: PhantomData,
        })
    }

    /// Runs a clean-up step [`quietly`] inside the context.
    pub(crate) fn clean_up(&self, mut step: impl FnMut(&Driver) -> Result<()>) -> bool {
        quietly(|| step(self.enter()?.driver))
    }

    pub(crate) fn attribute(&self, attribute: CUdevice_attribute) -> Result<u32> {
        self.attribute_of(self.device, attribute)
    }

    /// Whether every device of the platform has a non-zero `attribute`.
    pub(crate) fn all_devices_have(&self, attribute: CUdevice_attribute) -> Result<bool> {
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self.driver(), cuDeviceGetCount(&mut count)) }?;
        (0..count).try_fold(true, |all, ordinal| {
            let mut device = 0;
            // SAFETY: the pointer is to a live integer.
            unsafe { call!(self.driver(), cuDeviceGet(&mut device, ordinal)) }?;
            Ok(all && self.attribute_of(device, attribute)? != 0)
        })
    }

    fn attribute_of(&self, device: CUdevice, attribute: CUdevice_attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe {
            call!(
                self.driver(),
                cuDeviceGetAttribute(&mut value, attribute, device)
            )
        }?;
        Ok(value.unsigned_abs())
    }

    /// Free and total device memory, in bytes.
    pub(crate) fn memory(&self) -> Result<(usize, usize)> {
        let scope = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { call!(scope.driver, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        let scope = self.enter()?;
        // SAFETY: the call takes no arguments.
        unsafe { call!(scope.driver, cuCtxSynchronize()) }
    }

    /// An idle event without timing. The context must be current.
    pub(crate) fn take_event(&self) -> Result<Handle<CUevent>> {
        if let Some(event) = lock(&self.events).pop() {
            return Ok(event);
        }
        let mut event = null_mut();
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING.0;
        // SAFETY: the pointer is to a live local.
        unsafe { call!(self.driver(), cuEventCreate(&mut event, flags)) }?;
        Ok(Handle(event))
    }

    /// Takes back an event from its last user. It may still be pending: a stream that waits for it
    /// waits for the record that was newest at the time, whatever is recorded later.
    pub(crate) fn return_event(&self, event: Handle<CUevent>) {
        let mut idle = lock(&self.events);
        if idle.len() < IDLE_EVENTS {
            idle.push(event);
        } else {
            drop(idle);
            self.destroy_event(event);
        }
    }

    /// Destroys an event that the caller owns. This does not wait for it.
    pub(crate) fn destroy_event(&self, event: Handle<CUevent>) {
        // SAFETY: the caller gives up its event, so nothing uses it afterwards.
        self.clean_up(|driver| unsafe { call!(driver, cuEventDestroy_v2(event.0)) });
    }

    pub(crate) fn retire_module(&self, module: Handle<CUmodule>) {
        lock(&self.modules).push(module);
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
        if let Err(error) = wait() {
            lock(&self.modules).extend(modules);
            return Err(error);
        }
        for module in modules {
            // SAFETY: no handle to the module is left, and its launches have finished.
            self.clean_up(|driver| unsafe { call!(driver, cuModuleUnload(module.0)) });
        }
        Ok(())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: closing the device has waited for its work, or found that a fault ended it.
        _ = unsafe { self.unload_modules(|| Ok(())) };
        let events = std::mem::take(&mut *lock(&self.events));
        events
            .into_iter()
            .for_each(|event| self.destroy_event(event));
        if *self.kept_for_good.get_mut() {
            return;
        }
        // SAFETY: this balances the retain in `Context::retain`.
        quietly(|| unsafe { call!(self.driver(), cuDevicePrimaryCtxRelease_v2(self.device)) });
    }
}

/// Restores the thread's context and capture mode when dropped.
pub(crate) struct Scope<'a> {
    pub(crate) driver: &'a Driver,
    pushed: bool,
    mode: Option<CUstreamCaptureMode>,
    _this_thread: PhantomData<*const ()>,
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        if let Some(mut mode) = self.mode {
            // SAFETY: the pointer is to a live local.
            quietly(|| unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)) });
        }
        if self.pushed {
            let mut popped = null_mut();
            // SAFETY: this balances the push in `enter`, on the same thread.
            quietly(|| unsafe { call!(self.driver, cuCtxPopCurrent_v2(&mut popped)) });
        }
    }
}
