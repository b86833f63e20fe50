//! A device's primary context, and making it current on any thread.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use cuda_sys::Libraries;
use cuda_sys::driver::{CUcontext, CUresult, CUstreamCaptureMode, Driver};

use crate::error::{call, forked, quietly};
use crate::{CuDevice, Result, process};

const RELAXED: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// A handle of the driver or of cuBLAS.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Handle<P>(pub(crate) P);

// SAFETY: a handle is never dereferenced here, and the libraries accept one from any thread.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above; sharing one only lets its value be copied.
unsafe impl<T> Sync for Handle<*mut T> {}

/// What the thread's innermost [`Scope`] has set up, so that the calls inside it need not.
#[derive(Clone, Copy, PartialEq)]
enum Entered {
    Nothing,
    /// The capture mode, for the context with this id.
    Relaxed(u64),
    /// That, and the context is current.
    Current(u64),
}

/// That, and the number of the scope.
type Note = (Entered, u64);
const NO_SCOPE: Note = (Entered::Nothing, 0);

thread_local! {
    static ENTERED: Cell<Note> = const { Cell::new(NO_SCOPE) };
    static SCOPES: Cell<u64> = const { Cell::new(0) };
}

/// For a call that changes the thread's current context.
pub(crate) fn forget_what_is_current() {
    ENTERED.set(NO_SCOPE);
}

/// A reference to a device's primary context, which libcudart, PyTorch and cudarc use too. Clones share it.
///
/// It is released with the last clone, and every object made in it holds one. If no other library has the
/// context then, the driver destroys it, which blocks.
#[derive(Clone)]
#[doc(alias = "CUcontext")]
pub struct CuContext(Arc<Retained>);

struct Retained {
    raw: Handle<CUcontext>,
    device: CuDevice,
    /// Never reused, unlike the handle.
    id: u64,
    /// The process's [generation](process::generation).
    generation: usize,
    is_kept: AtomicBool,
}

impl CuContext {
    /// The context of this machine's GPU number `ordinal`. Blocks and fails as [`CuDevice::get`] and
    /// [`retain`](Self::retain) do.
    pub fn open(ordinal: usize) -> Result<Self> {
        Self::retain(&CuDevice::get(&Libraries::system(), ordinal)?)
    }

    /// The context of `device`. Blocks if the driver must first make it.
    #[doc(alias = "cuDevicePrimaryCtxRetain")]
    pub fn retain(device: &CuDevice) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe {
            call!(
                device.driver(),
                cuDevicePrimaryCtxRetain(&mut raw, device.as_raw())
            )
        }?;
        process::watch_forks();

        Ok(Self(Arc::new(Retained {
            raw: Handle(raw),
            device: device.clone(),
            id: NEXT_ID.fetch_add(1, Relaxed),
            generation: process::generation(),
            is_kept: AtomicBool::new(false),
        })))
    }

    /// The context's GPU.
    #[inline]
    pub fn device(&self) -> &CuDevice {
        &self.0.device
    }

    /// The driver's handle, valid while this lives.
    #[inline]
    pub fn as_raw(&self) -> CUcontext {
        self.0.raw.0
    }

    /// Leaks this reference to the context, for when its memory may be in use and nothing says until when.
    /// Does not block.
    pub fn never_release(&self) {
        self.0.is_kept.store(true, Relaxed);
    }

    /// Fails in the child of a fork, which has neither the driver nor the context's pinned memory. Does
    /// not block.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        match self.0.generation == process::generation() {
            true => Ok(()),
            false => Err(forked()),
        }
    }

    /// Makes the context current, and [relaxes](Self::relax) the thread, until the scope is dropped.
    ///
    /// Raw calls need that. This crate's calls do it for themselves, at a cost of two to five driver calls,
    /// unless they are made inside the scope. If other code changes the current context there, calls on
    /// this context's handles may fail, but none acts on another context. Does not block. Fails in the child of a fork.
    #[doc(alias = "cuCtxPushCurrent")]
    pub fn enter(&self) -> Result<Scope<'_>> {
        let (mut scope, mut current) = (self.open_scope()?, null_mut());
        // SAFETY: the pointer is to a live local, and `self` keeps the context retained.
        unsafe {
            call!(scope.driver, cuCtxGetCurrent(&mut current))?;
            if current != self.as_raw() {
                call!(scope.driver, cuCtxPushCurrent_v2(self.as_raw()))?;
                scope.has_pushed = true;
            }
        }
        ENTERED.set((Entered::Current(self.0.id), scope.number));
        Ok(scope)
    }

    /// Puts the thread in relaxed capture mode until the scope is dropped. In the default mode, a query or
    /// an allocation would invalidate a graph that another thread is capturing.
    ///
    /// It is all that the calls on an event need. Does not block. Fails in the child of a fork.
    #[doc(alias = "cuThreadExchangeStreamCaptureMode")]
    pub fn relax(&self) -> Result<Scope<'_>> {
        self.open_scope()
    }

    #[inline(always)]
    fn open_scope(&self) -> Result<Scope<'_>> {
        self.check_process()?;
        let (driver, number) = (self.device().driver(), SCOPES.get() + 1);
        SCOPES.set(number);
        let mode = exchange_mode(driver, RELAXED)?;
        Ok(Scope {
            driver,
            has_pushed: false,
            mode: (mode != RELAXED).then_some(mode),
            number,
            outer: ENTERED.replace((Entered::Relaxed(self.0.id), number)),
            _this_thread: PhantomData,
        })
    }

    /// The device's free and total memory. Does not block.
    #[doc(alias = "cuMemGetInfo")]
    pub fn memory_info(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live integers.
        self.run_checked(|driver| unsafe {
            call!(driver, cuMemGetInfo_v2(&mut free, &mut total))
        })?;
        Ok((free, total))
    }

    /// Blocks until all work in the context has finished. That invalidates every capture that is open in it.
    #[doc(alias = "cuCtxSynchronize", alias = "cudaDeviceSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the call takes no arguments.
        self.run_checked(|driver| unsafe { call!(driver, cuCtxSynchronize()) })
    }

    /// Lets this context's kernels address `peer`'s memory, unless they already may. Memory from a pool
    /// needs [`CuMemPool::set_access`](crate::CuMemPool::set_access) instead. Blocks while the driver maps it.
    /// Fails unless the device [can access](CuDevice::can_access_peer) the other.
    #[doc(alias = "cuCtxEnablePeerAccess")]
    pub fn enable_peer_access(&self, peer: &Self) -> Result<()> {
        self.device().check_same_driver(peer.device())?;
        let outcome = self.run_checked(|driver| {
            // SAFETY: `peer` keeps its context alive, and zero is the only valid flag.
            unsafe { call!(driver, cuCtxEnablePeerAccess(peer.as_raw(), 0)) }
        });
        match outcome {
            Err(error) if error.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => Ok(()),
            outcome => outcome,
        }
    }

    /// Makes a call on a handle that knows its context, with that current. Inside a scope it costs nothing.
    #[inline]
    pub(crate) fn run<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let _scope;
        if ENTERED.get().0 != Entered::Current(self.0.id) {
            _scope = self.enter()?;
        }
        call(self.device().driver())
    }

    /// Makes a call that needs no current context.
    #[inline]
    pub(crate) fn run_relaxed<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let _scope;
        if !matches!(ENTERED.get().0, Entered::Relaxed(id) | Entered::Current(id) if id == self.0.id)
        {
            _scope = self.relax()?;
        }
        call(self.device().driver())
    }

    /// Makes a call that acts on whichever context is current. It asks the driver which that is, since code
    /// inside a scope may have changed it.
    pub(crate) fn run_checked<T>(&self, call: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        call(self.enter()?.driver)
    }

    /// Makes a call of a drop, [`quietly`].
    pub(crate) fn clean_up(&self, mut call: impl FnMut(&Driver) -> Result<()>) {
        quietly(|| self.run_checked(&mut call));
    }
}

/// Sets the thread's capture mode, and returns the one before.
#[inline]
fn exchange_mode(driver: &Driver, mut mode: CUstreamCaptureMode) -> Result<CUstreamCaptureMode> {
    // SAFETY: the pointer is to a live local.
    unsafe { call!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
    Ok(mode)
}

impl Drop for Retained {
    fn drop(&mut self) {
        let (driver, device) = (self.device.driver(), self.device.as_raw());
        if !*self.is_kept.get_mut() {
            // SAFETY: this balances the retain, and no object of ours is left in the context.
            quietly(|| unsafe { call!(driver, cuDevicePrimaryCtxRelease_v2(device)) });
        }
    }
}

impl fmt::Debug for CuContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("CuContext").field(&self.device().ordinal())).finish()
    }
}

/// Restores the thread's context and capture mode when dropped. Drop scopes in the reverse of their order.
#[must_use = "the thread is restored when this is dropped"]
pub struct Scope<'a> {
    driver: &'a Driver,
    has_pushed: bool,
    /// The mode to go back to, if it has changed.
    mode: Option<CUstreamCaptureMode>,
    number: u64,
    outer: Note,
    _this_thread: PhantomData<*const ()>,
}

impl<'a> Scope<'a> {
    /// The driver's functions, for raw calls.
    pub fn driver(&self) -> &'a Driver {
        self.driver
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        // After a drop out of order, nothing is known about the thread.
        let is_innermost = ENTERED.get().1 == self.number;
        ENTERED.set(if is_innermost { self.outer } else { NO_SCOPE });
        if let Some(mode) = self.mode {
            quietly(|| exchange_mode(self.driver, mode).map(drop));
        }
        if self.has_pushed {
            let mut popped = null_mut();
            // SAFETY: this balances the push in `enter`, on the same thread.
            quietly(|| unsafe { call!(self.driver, cuCtxPopCurrent_v2(&mut popped)) });
        }
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
