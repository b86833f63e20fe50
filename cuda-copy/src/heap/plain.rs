//! The driver's plain allocations, whose release stalls the whole process.

use std::ptr::{null_mut, with_exposed_provenance_mut};

use cuda_sys::driver::*;

use crate::fence::Context;
use crate::support::{call, quietly};
use crate::{Error, ErrorKind, Result, Space};

/// Where the system limits pinning, the driver reports that by these statuses too.
pub(super) fn pinning_failure(error: Error) -> Error {
    const AT_THE_LIMIT: [CUresult; 3] = [
        CUresult::CUDA_ERROR_INVALID_VALUE,
        CUresult::CUDA_ERROR_ALREADY_MAPPED,
        CUresult::CUDA_ERROR_OPERATING_SYSTEM,
    ];
    match AT_THE_LIMIT.into_iter().any(|status| error.is(status)) {
        true => error.with_kind(ErrorKind::OutOfMemory),
        false => error,
    }
}

pub(crate) fn allocate(context: &Context, space: Space, size: usize) -> Result<u64> {
    let scope = context.enter()?;
    let mut address = 0;
    // SAFETY: the pointers are to live locals.
    unsafe {
        match space {
            Space::Device => call!(scope.driver, cuMemAlloc_v2(&mut address, size))?,
            Space::Managed => {
                let flags = CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0;
                call!(scope.driver, cuMemAllocManaged(&mut address, size, flags))?;
            }
            Space::Pinned => {
                // With unified addressing, every device then reaches it at the host's address.
                let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
                let mut pointer = null_mut();
                call!(scope.driver, cuMemHostAlloc(&mut pointer, size, flags))
                    .map_err(pinning_failure)?;
                address = pointer.expose_provenance() as u64;
            }
        }
    }
    Ok(address)
}

/// # Safety
///
/// `address` must come from [`allocate`] for this space, and nothing may use it afterwards.
pub(crate) unsafe fn free(context: &Context, space: Space, address: u64) {
    // SAFETY: the caller's terms.
    quietly(|| unsafe { try_free(context, space, address) });
}

/// # Safety
///
/// As for [`free`].
unsafe fn try_free(context: &Context, space: Space, address: u64) -> Result<()> {
    let scope = context.enter()?;
    // SAFETY: the caller's terms.
    unsafe {
        match space {
            Space::Pinned => call!(
                scope.driver,
                cuMemFreeHost(with_exposed_provenance_mut(address as usize))
            ),
            Space::Device | Space::Managed => call!(scope.driver, cuMemFree_v2(address)),
        }
    }
}

/// Waits for all work on the device by freeing a byte. Unlike synchronizing, that spoils no capture.
pub(crate) fn wait_for_device(context: &Context) -> Result<()> {
    let (space, address) = match allocate(context, Space::Device, 1) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {
            (Space::Pinned, allocate(context, Space::Pinned, 1)?)
        }
        address => (Space::Device, address?),
    };
    // SAFETY: the byte was just allocated, and nothing else knows of it.
    unsafe { try_free(context, space, address) }.inspect_err(|_| {
        // SAFETY: as above, and it is not freed yet.
        unsafe { free(context, space, address) }
    })
}
