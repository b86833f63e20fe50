//! Copies within pinned memory by the CPU, in stream order.

use std::ptr;

use cuda_rt::Memcpy;

use crate::{Result, Submission};

impl Submission<'_> {
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), with both ends in pinned memory.
    pub(super) unsafe fn copy_by_host_function(&self, copies: Vec<Memcpy>) -> Result<()> {
        let copy = |Memcpy { dst, src, len }| {
            let dst = ptr::with_exposed_provenance_mut::<u8>(dst as usize);
            let src = ptr::with_exposed_provenance(src as usize);
            // SAFETY: the ranges are disjoint pinned memory, which the operation's fence keeps alive and
            // otherwise untouched until the host function has returned.
            unsafe { ptr::copy_nonoverlapping(src, dst, len) };
        };
        // SAFETY: the caller's terms, and it only copies.
        unsafe { self.run_on_host(move || copies.into_iter().for_each(copy)) }
    }

    /// # Safety
    ///
    /// The operation must name pinned memory. `run` is called on a thread of the driver's, so it must not call CUDA,
    /// wait for the GPU or panic.
    pub(crate) unsafe fn run_on_host(&self, run: impl FnOnce() + Send + 'static) -> Result<()> {
        // SAFETY: the caller's terms, and the call is made alone. No graph has pinned memory, so this is no capture.
        self.apart(|on| on.enqueue_alone(|stream| unsafe { stream.launch_host_function(run) }))
    }
}
