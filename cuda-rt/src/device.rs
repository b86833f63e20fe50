//! The handle to one GPU.

use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cuda_sys::driver::{CUcontext, CUresult};

use crate::blas::Handles;
use crate::context::Context;
use crate::error::{call, invalid};
use crate::heap::Heap;
use crate::sync::lock;
use crate::{Abilities, Buffer, Error, ErrorKind, Platform, Pool, Result, Space, Stream};

/// A cheap handle to one GPU: its primary context, memory pools and cuBLAS handles.
///
/// The primary context is the one that libcudart, PyTorch and cudarc use, so pointers and streams
/// can be shared with them. Every call works from any thread, and leaves that thread's current
/// context as it found it.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

// Fields drop in order: the heap waits for the device, and cuBLAS handles go after that.
struct Inner {
    heap: Heap,
    blas: Handles,
    locals: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    /// The devices whose kernels may address this one's memory.
    granted: Mutex<Vec<WeakDevice>>,
    batch_copy: AtomicBool,
    abilities: Abilities,
    context: Arc<Context>,
    platform: Platform,
}

impl Device {
    /// Opens a GPU of this machine, or returns another handle to it. The first call blocks while
    /// the driver initializes.
    ///
    /// Fails with [`ErrorKind::Unavailable`] if there is no usable driver or GPU, and with
    /// [`ErrorKind::InvalidInput`] if there is no such ordinal.
    #[doc(alias = "cudaSetDevice", alias = "cuDevicePrimaryCtxRetain")]
    pub fn open(ordinal: usize) -> Result<Self> {
        Platform::system().device(ordinal)
    }

    /// The number of GPUs in this machine. Blocks and fails as [`Platform::device_count`] does.
    #[doc(alias = "cudaGetDeviceCount")]
    pub fn count() -> Result<usize> {
        Platform::system().device_count()
    }

    pub(crate) fn create(platform: &Platform, ordinal: usize) -> Result<Self> {
        let context = Arc::new(Context::retain(platform, ordinal)?);
        let abilities = Abilities::query(&context)?;
        Ok(Self(Arc::new(Inner {
            heap: Heap::new(&context, abilities.memory_pools)?,
            blas: Handles::default(),
            locals: Mutex::default(),
            granted: Mutex::default(),
            batch_copy: AtomicBool::new(abilities.batch_copy),
            abilities,
            context,
            platform: platform.clone(),
        })))
    }

    /// The device's number on its platform.
    pub fn ordinal(&self) -> usize {
        self.0.context.ordinal
    }

    /// The libraries that reach this device.
    pub fn platform(&self) -> &Platform {
        &self.0.platform
    }

    /// What the device and its driver can do.
    pub fn abilities(&self) -> &Abilities {
        &self.0.abilities
    }

    /// The product name. Does not block; fails if the driver does.
    pub fn name(&self) -> Result<String> {
        let context = self.context();
        let mut name = [0_u8; 256];
        // SAFETY: the driver writes at most 255 bytes, and the array has 256.
        unsafe {
            call!(
                context.driver(),
                cuDeviceGetName(name.as_mut_ptr().cast(), 255, context.device)
            )
        }?;
        Ok(crate::kernel::text_before_nul(&name))
    }

    /// The device's memory in bytes. Does not block; fails if the driver does.
    pub fn total_memory(&self) -> Result<usize> {
        Ok(self.context().memory()?.1)
    }

    /// The bytes that no process has reserved. What our own [`pool`](Self::pool) caches is not
    /// among them. Does not block; fails if the driver does.
    #[doc(alias = "cudaMemGetInfo")]
    pub fn free_memory(&self) -> Result<usize> {
        Ok(self.context().memory()?.0)
    }

    /// The pool that this device's buffers in `space` come from.
    pub fn pool(&self, space: Space) -> Pool {
        Pool::new(self.clone(), space)
    }

    /// Pays now for the first events, the first device memory and the first pinned slab, so that
    /// later calls need not. See also [`Blas::warm_up`](crate::Blas::warm_up).
    ///
    /// Blocks, and holds other threads' driver calls while it pins. Fails if memory runs out.
    pub fn warm_up(&self) -> Result<()> {
        let stream = Stream::new(self)?;
        let mut pinned = Buffer::<u32>::new(&stream, Space::Pinned, 1)?;
        let mut device = Buffer::<u32>::zeros(&stream, Space::Device, 1)?;
        let there = stream.copy(&mut device, &pinned)?;
        let back = stream.copy(&mut pinned, &device)?;
        there.wait().and(back.wait())
    }

    /// Allows or forbids `cuMemcpyBatchAsync` for every stream of this device. It is allowed by
    /// default where the driver has it; forbid it to get round a faulty driver.
    pub fn allow_batch_copy(&self, allow: bool) {
        self.0
            .batch_copy
            .store(allow && self.0.abilities.batch_copy, Ordering::Relaxed);
    }

    /// Whether this device's kernels could address `peer`'s memory. Does not block; fails if `peer`
    /// is on another platform.
    #[doc(alias = "cudaDeviceCanAccessPeer")]
    pub fn can_access_peer(&self, peer: &Device) -> Result<bool> {
        self.check_platform(peer)?;
        let (ours, theirs) = (self.context(), peer.context());
        let mut can = i32::from(self == peer);
        if self != peer {
            // SAFETY: the pointer is to a live integer.
            unsafe {
                call!(
                    ours.driver(),
                    cuDeviceCanAccessPeer(&mut can, ours.device, theirs.device)
                )
            }?;
        }
        Ok(can != 0)
    }

    /// Lets this device's kernels address `peer`'s buffers, from now on. Copies between devices work
    /// without it, but may then pass through the host.
    ///
    /// May block while the driver maps memory. Fails with [`ErrorKind::Unsupported`] if the two are
    /// not connected.
    #[doc(alias = "cudaDeviceEnablePeerAccess")]
    pub fn enable_peer_access(&self, peer: &Device) -> Result<()> {
        if !self.can_access_peer(peer)? {
            let (from, to) = (self.ordinal(), peer.ordinal());
            let message = format!(
                "device {from} cannot address the memory of device {to}: copy between them instead"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if self == peer || peer.grants(self) {
            return Ok(());
        }
        let scope = self.context().enter()?;
        // SAFETY: `peer` keeps its context alive, and zero is the only valid flag.
        match unsafe { call!(scope.driver, cuCtxEnablePeerAccess(peer.context().raw(), 0)) } {
            Err(error) if error.is(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {}
            other => other?,
        }
        peer.heap().grant(self.context())?;
        lock(&peer.0.granted).push(self.downgrade());
        Ok(())
    }

    /// The device's one value of type `T`, made on first use: a place where a library built on this
    /// one keeps its modules and the like. A `T` that holds a `Device`, a stream or a buffer keeps
    /// the device from ever being torn down.
    pub fn local<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let find = |all: &[Arc<dyn Any + Send + Sync>]| {
            all.iter().find_map(|one| one.clone().downcast().ok())
        };
        if let Some(found) = find(&lock(&self.0.locals)) {
            return found;
        }
        let made = Arc::new(T::default());
        let mut locals = lock(&self.0.locals);
        find(&locals).unwrap_or_else(|| {
            locals.push(made.clone());
            made.clone()
        })
    }

    /// The primary context, valid while this handle lives.
    pub fn as_raw(&self) -> CUcontext {
        self.context().raw()
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(crate) fn heap(&self) -> &Heap {
        &self.0.heap
    }

    pub(crate) fn blas_handles(&self) -> &Handles {
        &self.0.blas
    }

    pub(crate) fn uses_batch_copy(&self) -> bool {
        self.0.batch_copy.load(Ordering::Relaxed)
    }

    pub(crate) fn grants(&self, peer: &Device) -> bool {
        lock(&self.0.granted)
            .iter()
            .any(|granted| granted.0.as_ptr() == Arc::as_ptr(&peer.0))
    }

    pub(crate) fn check_platform(&self, other: &Device) -> Result<()> {
        if self.context().same_platform(other.context()) {
            return Ok(());
        }
        Err(invalid!(
            "device {} and device {} belong to different platforms",
            self.ordinal(),
            other.ordinal()
        ))
    }

    pub(crate) fn downgrade(&self) -> WeakDevice {
        WeakDevice(Arc::downgrade(&self.0))
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.ordinal()).finish()
    }
}

#[derive(Default)]
pub(crate) struct WeakDevice(Weak<Inner>);

impl WeakDevice {
    pub(crate) fn upgrade(&self) -> Option<Device> {
        self.0.upgrade().map(Device)
    }
}
