//! Copies within pinned memory by the CPU, in stream order.

use std::ffi::c_void;
use std::ptr;

use super::RawCopy;
use crate::fence::enqueue;
use crate::{Result, Submission};

/// # Safety
///
/// `copies` must be a box of `I` that nothing else has, with the terms of its maker.
unsafe extern "C" fn run<I: Iterator<Item = RawCopy>>(copies: *mut c_void) {
    // SAFETY: the caller's terms.
    unsafe { Box::from_raw(copies.cast::<I>()) }.for_each(|RawCopy { dst, src, len }| {
        let dst = ptr::with_exposed_provenance_mut::<u8>(dst as usize);
        let src = ptr::with_exposed_provenance(src as usize);
        // SAFETY: the ranges are disjoint pinned memory, which the operation's fence keeps alive and
        // otherwise untouched until this function has returned.
        unsafe { ptr::copy_nonoverlapping(src, dst, len) };
    });
}

impl Submission<'_> {
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), with both ends in pinned memory. The iterator runs on a thread of the
    /// driver's, so it must not call CUDA or panic.
    pub(super) unsafe fn copy_by_host_function<I>(&self, copies: I) -> Result<()>
    where
        I: Iterator<Item = RawCopy> + Send + 'static,
    {
        // If the device faults first, the function is skipped and the box leaks.
        let copies = Box::into_raw(Box::new(copies));
        let mut is_taken = false;
        let outcome = self.apart(|on| {
            // SAFETY: the caller's terms. No graph has pinned memory, so the function runs at most once.
            unsafe {
                enqueue!(
                    alone: on,
                    self.driver,
                    cuLaunchHostFunc(on.raw(), Some(run::<I>), copies.cast())
                )
            }
            .inspect(|()| is_taken = true)
        });
        if !is_taken {
            // SAFETY: the driver does not have the function, so the box is still ours.
            drop(unsafe { Box::from_raw(copies) });
        }
        outcome
    }
}
