//! The driver's version, and the GPUs that it sees.

use cuda_sys::Libraries;
use cuda_sys::driver::{CUdevice, CUdevice_attribute, CUmemLocation, CUmemLocationType, Driver};

use crate::error::{call, invalid};
use crate::{Error, ErrorKind, Result};

const OLDEST_DRIVER: u32 = 12_000;

/// The newest CUDA version that the driver supports, as 1000 × major + 10 × minor.
///
/// Blocks to load the driver, and does not initialize it, so the process may still fork. Fails with
/// [`ErrorKind::Unavailable`] if there is no driver.
#[doc(alias = "cuDriverGetVersion")]
pub fn driver_version(libraries: &Libraries) -> Result<u32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { call!(libraries.driver()?, cuDriverGetVersion(&mut version)) }?;
    Ok(version.unsigned_abs())
}

/// One GPU, to ask about. It owns nothing, and only its constructors block.
#[derive(Clone, Debug)]
#[doc(alias = "CUdevice")]
pub struct CuDevice {
    libraries: Libraries,
    raw: CUdevice,
    ordinal: usize,
}

impl CuDevice {
    /// The number of GPUs. The first call blocks while the driver initializes.
    ///
    /// Fails with [`ErrorKind::Unavailable`] without a driver for CUDA 12 or later, or without a GPU.
    #[doc(alias = "cuInit", alias = "cuDeviceGetCount")]
    pub fn count(libraries: &Libraries) -> Result<usize> {
        let version = driver_version(libraries)?;
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            let message =
                format!("the driver supports CUDA {major}.{minor}, but 12.0 is needed: update it");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let (driver, mut count) = (libraries.driver()?, 0);
        // SAFETY: zero is the only valid flag, and the pointer is to a live integer.
        unsafe {
            call!(driver, cuInit(0))?;
            call!(driver, cuDeviceGetCount(&mut count))?;
        }
        Ok(usize::try_from(count).unwrap_or(0))
    }

    /// GPU number `ordinal`. Blocks and fails as [`count`](Self::count) does, and fails if there is none.
    #[doc(alias = "cuDeviceGet")]
    pub fn get(libraries: &Libraries, ordinal: usize) -> Result<Self> {
        let (count, mut raw) = (Self::count(libraries)?, 0);
        if ordinal >= count {
            return Err(invalid!(
                "there is no device {ordinal}: the driver sees {count}, numbered from 0"
            ));
        }
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(libraries.driver()?, cuDeviceGet(&mut raw, ordinal as i32)) }?;
        Ok(Self {
            libraries: libraries.clone(),
            raw,
            ordinal,
        })
    }

    /// The device's number.
    #[inline]
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The libraries that reach the device.
    #[inline]
    pub fn libraries(&self) -> &Libraries {
        &self.libraries
    }

    /// The driver's handle.
    pub fn as_raw(&self) -> CUdevice {
        self.raw
    }

    /// The product name.
    #[doc(alias = "cuDeviceGetName")]
    pub fn name(&self) -> Result<String> {
        let mut name = [0_u8; 256];
        // SAFETY: the driver writes at most 255 bytes, and the array has 256.
        unsafe {
            call!(
                self.driver(),
                cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.raw)
            )
        }?;
        Ok(text_before_nul(&name))
    }

    /// One of the device's numbers or flags.
    #[doc(alias = "cuDeviceGetAttribute")]
    pub fn attribute(&self, which: CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe {
            call!(
                self.driver(),
                cuDeviceGetAttribute(&mut value, which, self.raw)
            )
        }?;
        Ok(value)
    }

    /// Whether this device's kernels could address the memory of `peer`, which is another device.
    #[doc(alias = "cuDeviceCanAccessPeer")]
    pub fn can_access_peer(&self, peer: &Self) -> Result<bool> {
        self.check_same_driver(peer)?;
        let mut can = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe {
            call!(
                self.driver(),
                cuDeviceCanAccessPeer(&mut can, self.raw, peer.raw)
            )
        }?;
        Ok(can != 0)
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        (self.libraries.driver()).expect("a device exists only once its driver has loaded")
    }

    /// A handle means nothing to another driver, such as the simulator's to the real one.
    #[inline]
    pub(crate) fn check_same_driver(&self, other: &Self) -> Result<()> {
        match self.libraries == other.libraries {
            true => Ok(()),
            false => Err(invalid!(
                "the two handles were made with different `Libraries`"
            )),
        }
    }

    /// Fails unless the device of the `what` is this one.
    #[inline]
    pub(crate) fn check_same_device(&self, other: &Self, what: &str) -> Result<()> {
        self.check_same_driver(other)?;
        let (here, there) = (self.ordinal, other.ordinal);
        match here == there {
            true => Ok(()),
            false => Err(other_device(what, here, there)),
        }
    }

    pub(crate) fn location(&self) -> CUmemLocation {
        CUmemLocation {
            type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: self.raw,
        }
    }
}

/// The text that the driver left in a buffer.
pub(crate) fn text_before_nul(bytes: &[u8]) -> String {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim_end().to_owned()
}

#[cold]
fn other_device(what: &str, here: usize, there: usize) -> Error {
    invalid!("the {what} is of device {there}, but must be of device {here}")
}
