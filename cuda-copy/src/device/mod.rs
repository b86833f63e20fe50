//! The handles to one GPU, to its streams and pools, and to the platform that it is on.

mod abilities;
mod handles;
mod locals;
mod platform;
mod pool;
mod put_off;
mod stream;
mod timing;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cuda_rt::CuDevice;

pub use self::abilities::Abilities;
pub(crate) use self::abilities::Speeds;
use self::handles::Handles;
pub(crate) use self::handles::{BlasHandle, Claim, Turn, Workspace};
use self::locals::Locals;
pub use self::platform::Platform;
pub use self::pool::{Pool, PoolUsage};
use self::put_off::PutOff;
pub use self::stream::Stream;
#[cfg(feature = "cudarc")]
pub(crate) use self::stream::wait_through;
pub use self::timing::Timestamp;
use crate::fence::{Context, Relays};
use crate::heap::{Heap, Supply};
use crate::support::{invalid, lock, quietly};
use crate::sys::driver::{CUcontext, Driver};
use crate::{Error, Result, Space};

/// A cheap handle to one GPU: its primary context, memory pools and cuBLAS handles.
///
/// The primary context is the one that libcudart, PyTorch and cudarc use, so pointers and streams
/// can be shared with them. Every call works from any thread, and leaves that thread's current
/// context as it found it.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    heap: Arc<Heap>,
    blas: Arc<Handles>,
    relays: Arc<Relays>,
    locals: Locals,
    /// The devices whose kernels may address this one's memory.
    granted: Mutex<Vec<WeakDevice>>,
    batch_copy: AtomicBool,
    put_off: PutOff,
    abilities: Abilities,
    context: Arc<Context>,
    platform: Platform,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.heap.close();
        quietly(|| self.context.synchronize());
    }
}

impl Device {
    /// Opens a GPU of this machine, or returns another handle to it. The first call blocks while
    /// the driver initializes.
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) if there is no usable driver or GPU, and with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such ordinal or a setting is wrong.
    #[doc(alias = "cudaSetDevice", alias = "cuDevicePrimaryCtxRetain")]
    pub fn open(ordinal: usize) -> Result<Self> {
        Platform::system().device(ordinal)
    }

    /// The number of GPUs in this machine. Blocks and fails as [`Platform::device_count`] does.
    #[doc(alias = "cudaGetDeviceCount")]
    pub fn count() -> Result<usize> {
        Platform::system().device_count()
    }

    fn create(platform: &Platform, device: &CuDevice) -> Result<Self> {
        let context = Arc::new(Context::retain(device, platform.id())?);
        let mut abilities = Abilities::query(&context)?;
        let batch_copy = starts_with_batch_copy(&abilities)?;
        let supply = Supply::new(&context, abilities.memory_pools && platform.allows_pools())?;
        abilities.memory_pools = supply.pool.is_some();
        Ok(Self(Arc::new(Inner {
            heap: Heap::new(supply, platform.heaps()),
            blas: Arc::default(),
            relays: Arc::default(),
            locals: Locals::default(),
            granted: Mutex::default(),
            batch_copy: AtomicBool::new(batch_copy),
            put_off: PutOff::default(),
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
        self.context().device().name()
    }

    /// The device's memory in bytes. Does not block; fails if the driver does.
    pub fn total_memory(&self) -> Result<usize> {
        Ok(self.context().memory_info()?.1)
    }

    /// The bytes that no process has reserved. What our own [`pool`](Self::pool) caches is not
    /// among them. Does not block; fails if the driver does.
    #[doc(alias = "cudaMemGetInfo")]
    pub fn free_memory(&self) -> Result<usize> {
        Ok(self.context().memory_info()?.0)
    }

    /// The pool that this device's buffers in `space` come from.
    pub fn pool(&self, space: Space) -> Pool {
        Pool::new(self.clone(), space)
    }

    /// Allows or forbids `cuMemcpyBatchAsync` for every stream of this device. Does not block.
    ///
    /// Where the driver has it, it starts allowed below compute capability 10.0, or as the variable
    /// `CUDA_COPY_BATCH_COPY` says, with 0 or 1. A driver that answers "not supported" forbids it.
    pub fn allow_batch_copy(&self, allow: bool) {
        self.0
            .batch_copy
            .store(allow && self.0.abilities.batch_copy, Ordering::Relaxed);
    }

    /// The device's one value of type `T`, made on first use: a place where a library built on this
    /// one keeps its modules and the like. A `T` that holds a `Device`, a stream or a buffer keeps
    /// the device from ever being torn down.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// #[derive(Default)]
    /// struct Kernels(std::sync::OnceLock<Kernel>);
    /// assert!(std::sync::Arc::ptr_eq(&device.local::<Kernels>(), &device.local()));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn local<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.0.locals.get::<T>().clone()
    }

    /// As [`local`](Self::local), for as long as this handle is borrowed.
    #[inline]
    pub(crate) fn local_ref<T: Default + Send + Sync + 'static>(&self) -> &T {
        self.0.locals.get()
    }

    /// The primary context, valid while this handle lives.
    pub fn as_raw(&self) -> CUcontext {
        self.context().as_raw()
    }

    /// Calls `work` with the device's context current, for raw calls, and then restores the thread's. A
    /// query or an allocation in there spoils no capture of another thread. For work on buffers, use an
    /// [`Operation`](crate::Operation). `work` must leave the current context as it was.
    ///
    /// Does not block unless `work` does. Fails with `work`'s error, or before calling it if the driver does.
    ///
    /// ```
    /// # use cuda_copy::raw::check;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// let mut current = std::ptr::null_mut();
    /// // SAFETY: the call only writes the handle.
    /// device.with_context(|driver| check(unsafe { driver.cuCtxGetCurrent(&mut current) }))?;
    /// assert_eq!(current, device.as_raw());
    /// # Ok::<(), cuda_copy::Error>(())
    /// ```
    #[doc(alias = "cuCtxPushCurrent")]
    pub fn with_context<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Driver) -> Result<R, E>,
    ) -> Result<R, E> {
        let scope = self.context().enter()?;
        work(scope.driver())
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.0.heap
    }

    pub(crate) fn blas_handles(&self) -> &Arc<Handles> {
        &self.0.blas
    }

    pub(crate) fn relays(&self) -> &Arc<Relays> {
        &self.0.relays
    }

    /// Whether copies may go by `cuMemcpyBatchAsync` just now. Does not block.
    pub(crate) fn uses_batch_copy(&self) -> bool {
        self.0.batch_copy.load(Ordering::Relaxed)
    }

    pub(crate) fn note_grant(&self, peer: &Device) {
        lock(&self.0.granted).push(peer.downgrade());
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

    fn downgrade(&self) -> WeakDevice {
        WeakDevice(Arc::downgrade(&self.0))
    }
}

/// The call is reported to crash or hang from compute capability 10.0.
fn starts_with_batch_copy(abilities: &Abilities) -> Result<bool> {
    const SETTING: &str = "CUDA_COPY_BATCH_COPY";
    let is_wanted = match std::env::var_os(SETTING).filter(|it| !it.is_empty()) {
        None => abilities.compute_capability.0 < 10,
        Some(text) if text == "0" || text == "1" => text == "1",
        Some(text) => return Err(invalid!("{SETTING} is {text:?}: set it to 0 or 1")),
    };
    Ok(is_wanted && abilities.batch_copy)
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
struct WeakDevice(Weak<Inner>);

impl WeakDevice {
    fn upgrade(&self) -> Option<Device> {
        self.0.upgrade().map(Device)
    }
}
