//! The driver's plain allocations, whose release stalls the whole process.

use cuda_rt::CuMemory;

use crate::fence::Context;
use crate::support::quietly;
use crate::{ErrorKind, Result, Space};

pub(crate) fn allocate(context: &Context, space: Space, size: usize) -> Result<u64> {
    context.malloc(space, size).map(CuMemory::into_raw)
}

/// # Safety
///
/// `address` must come from [`allocate`] for this space, and nothing may use it afterwards.
pub(crate) unsafe fn free(context: &Context, space: Space, address: u64) -> Result<()> {
    // SAFETY: the caller's terms.
    unsafe { context.free(space, address) }
}

/// Waits for all work on the device by freeing a byte. Unlike synchronizing, that spoils no capture. The
/// manual says only that a free may wait, so a conformance test checks that it does.
pub(crate) fn wait_for_device(context: &Context) -> Result<()> {
    let (space, address) = match allocate(context, Space::Device, 1) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {
            (Space::Pinned, allocate(context, Space::Pinned, 1)?)
        }
        address => (Space::Device, address?),
    };
    // SAFETY: the byte was just allocated, nothing else knows of it, and a free that fails leaves it allocated.
    let free_byte = || unsafe { free(context, space, address) };
    free_byte().inspect_err(|_| {
        quietly(free_byte);
    })
}
