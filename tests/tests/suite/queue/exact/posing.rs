//! The machine's own libraries, made to report another version of cuBLAS and another card.

use std::sync::Mutex;

use anyhow::Result;
use cuda_copy::{Device, Platform};
use cuda_copy_tests::stand_in::StandIn;
use cuda_sys::Libraries;
use cuda_sys::driver::{CUdevice, CUdevice_attribute as Attribute, CUresult};

use super::published::Release;

/// Tests that use it run one at a time.
static POSE: Mutex<Option<Release>> = Mutex::new(None);

extern "C" fn property(which: u32, value: &mut i32) -> u32 {
    *value = POSE.lock().unwrap().unwrap().0[which as usize].into();
    0
}

extern "C" fn attribute(value: &mut i32, which: Attribute, device: CUdevice) -> CUresult {
    let Release(_, (major, minor), mps) = POSE.lock().unwrap().unwrap();
    *value = match which {
        Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => major.into(),
        Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR => minor.into(),
        Attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED => mps.into(),
        _ => {
            let system = Libraries::system();
            // SAFETY: these are the caller's arguments to the same function.
            return unsafe {
                system
                    .driver()
                    .unwrap()
                    .cuDeviceGetAttribute(value, which, device)
            }
            .unwrap();
        }
    };
    CUresult::CUDA_SUCCESS
}

/// Device 0, which takes the detours of `release`. Its products go to cuBLAS, as in
/// [`Env::through_cublas`](cuda_copy_tests::Env::through_cublas).
pub fn device_with(release: Release) -> Result<Device> {
    *POSE.lock().unwrap() = Some(release);
    // SAFETY: each function has its symbol's signature, and changes only what is reported.
    let stand_in = unsafe {
        StandIn::default()
            .replacing(c"cublasGetProperty", property as *const ())
            .replacing(c"cuDeviceGetAttribute", attribute as *const ())
    };
    Ok(Platform::new(stand_in.refusing_kernels().libraries()).device(0)?)
}
