//! The two things that every raw driver call needs: a current context and a checked status.

use std::panic::Location;
use std::ptr;

use anyhow::{Result, ensure};
use cuda_sys::driver::{CUcontext, CUdevice, CUresult, Driver};
use cuda_sys::{Libraries, MissingSymbol};

/// Turns what a driver call returned into an error that names the status and the calling line.
#[track_caller]
pub fn check(returned: Result<CUresult, MissingSymbol>) -> Result<()> {
    let (status, line) = (returned?, Location::caller());
    ensure!(
        status == CUresult::CUDA_SUCCESS,
        "the driver call at {line} returned {} ({})",
        status.name().unwrap_or("an unknown status"),
        status.0
    );
    Ok(())
}

/// A reference to the primary context of device 0, released on drop.
#[derive(Debug)]
pub struct Primary {
    libraries: Libraries,
    device: CUdevice,
    context: CUcontext,
}

// SAFETY: the driver lets any thread use a context, and several at once.
unsafe impl Send for Primary {}

// SAFETY: as for `Send`.
unsafe impl Sync for Primary {}

impl Primary {
    /// Loads and starts the driver and retains the context. Fails if there is no device.
    pub fn retain(libraries: Libraries) -> Result<Self> {
        let driver = libraries.driver()?;
        let (mut device, mut context) = (0, ptr::null_mut());
        // SAFETY: the pointers are to locals.
        unsafe {
            check(driver.cuInit(0))?;
            check(driver.cuDeviceGet(&mut device, 0))?;
            check(driver.cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        Ok(Self {
            libraries,
            device,
            context,
        })
    }

    /// The driver's functions.
    pub fn driver(&self) -> &Driver {
        self.libraries.driver().expect("loaded by `retain`")
    }

    /// The driver's handle of the device.
    pub fn device(&self) -> CUdevice {
        self.device
    }

    /// Calls `body` with the context current on this thread.
    pub fn with<T>(&self, body: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let driver = self.driver();
        // SAFETY: `self` keeps the context alive.
        check(unsafe { driver.cuCtxPushCurrent_v2(self.context) })?;
        let result = body(driver);
        // The status is ignored, because `body` may have killed the context on purpose.
        // SAFETY: the pointer is to a temporary that outlives the call.
        let _ = unsafe { driver.cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        result
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: this gives back the reference that `retain` took.
        let _ = unsafe { self.driver().cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}
