//! A set of CUDA libraries and the devices they reach.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use cuda_rt::CuDevice;

use super::{Device, WeakDevice};
use crate::Result;
use crate::heap::Family;
use crate::support::lock;
use crate::sys::Libraries;

/// The CUDA libraries of one machine, and the devices they reach.
///
/// Most programs need only [`Device::open`]. Memory of one platform cannot be used on another.
#[derive(Clone)]
pub struct Platform(Arc<Inner>);

struct Inner {
    id: u64,
    libraries: Libraries,
    /// Whether devices stay open until the process exits.
    permanent: bool,
    devices: Mutex<Vec<WeakDevice>>,
    heaps: Family,
    allows_pools: AtomicBool,
}

impl Platform {
    /// The machine's own libraries. Nothing is loaded until it is needed.
    ///
    /// Its devices are never torn down, which keeps their pools warm and process exit quiet.
    pub fn system() -> Self {
        static SYSTEM: LazyLock<Platform> =
            LazyLock::new(|| Platform::with(Libraries::system(), true));
        SYSTEM.clone()
    }

    /// A platform over other libraries. Nothing is loaded until it is needed.
    ///
    /// Each of its devices is torn down when its last handle, stream and buffer has gone. That one
    /// drop waits for the device's work and destroys its cuBLAS handles, which spoils any graph capture
    /// that is open in its context. Where another library may be capturing, keep a [`Device`] alive.
    pub fn new(libraries: Libraries) -> Self {
        Self::with(libraries, false)
    }

    fn with(libraries: Libraries, permanent: bool) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Inner {
            id,
            libraries,
            permanent,
            devices: Mutex::default(),
            heaps: Family::default(),
            allows_pools: AtomicBool::new(true),
        }))
    }

    /// The raw function tables.
    pub fn libraries(&self) -> &Libraries {
        &self.0.libraries
    }

    /// The newest CUDA version that the driver supports, as 1000 × major + 10 × minor.
    ///
    /// Blocks to load the driver, and does not initialize it, so the process may still fork. Fails with
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if there is no driver.
    pub fn driver_version(&self) -> Result<u32> {
        cuda_rt::driver_version(self.libraries())
    }

    /// The number of GPUs. The first call blocks while the driver initializes.
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) without a driver for CUDA 12 or later, or without a GPU.
    pub fn device_count(&self) -> Result<usize> {
        CuDevice::count(self.libraries())
    }

    /// Opens a device, or returns another handle to it. The first call blocks while the driver
    /// makes the device's primary context.
    ///
    /// Fails as [`device_count`](Self::device_count) does, or if there is no such ordinal.
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        if let Some(device) = lock(&self.0.devices)
            .get(ordinal)
            .and_then(WeakDevice::upgrade)
        {
            return Ok(device);
        }
        let device = CuDevice::get(self.libraries(), ordinal)?;
        // Made under the lock, since dropping a spare one would wait for the whole device.
        let mut devices = lock(&self.0.devices);
        if devices.len() <= ordinal {
            devices.resize_with(ordinal + 1, WeakDevice::default);
        }
        if let Some(winner) = devices[ordinal].upgrade() {
            return Ok(winner);
        }
        let opened = Device::create(self, &device)?;
        devices[ordinal] = opened.downgrade();
        if self.0.permanent {
            std::mem::forget(opened.clone());
        }
        Ok(opened)
    }

    /// Allows or forbids the driver's memory pools for the devices that are opened from now on. They
    /// are allowed by default; forbid them to get round a faulty driver, or to save address space.
    /// Device memory then comes from slabs, as pinned memory does. Does not block.
    pub fn allow_memory_pools(&self, allow: bool) {
        self.0.allows_pools.store(allow, Ordering::Relaxed);
    }

    pub(super) fn allows_pools(&self) -> bool {
        self.0.allows_pools.load(Ordering::Relaxed)
    }

    pub(super) fn heaps(&self) -> &Family {
        &self.0.heaps
    }

    pub(super) fn id(&self) -> u64 {
        self.0.id
    }
}

impl fmt::Debug for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Platform")
            .field("libraries", &self.0.libraries)
            .finish_non_exhaustive()
    }
}
