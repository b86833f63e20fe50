//! Copies within pinned memory by the CPU, in stream order.

use std::ptr;

use cuda_rt::Memcpy;

use crate::{Result, Submission};

impl Submission<'_> {
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), with both ends in pinned memory. The iterator runs on a thread of the
    /// driver's, so it must not call CUDA or panic.
    pub(super) unsafe fn copy_by_host_function<I>(&self, copies: I) -> Result<()>
    where
        I: Iterator<Item = Memcpy> + Send + 'static,
    {
        let copy = |Memcpy { dst, src, len }| {
            let dst = ptr::with_exposed_provenance_mut::<u8>(dst as usize);
            let src = ptr::with_exposed_provenance(src as usize);
            // SAFETY: the ranges are disjoint pinned memory, which the operation's fence keeps alive and
            // otherwise untouched until the host function has returned.
            unsafe { ptr::copy_nonoverlapping(src, dst, len) };
        };
        let run = move || copies.for_each(copy);
        // SAFETY: the caller's terms, and the call is made alone. No graph has pinned memory, so this is no capture.
        self.apart(|on| on.enqueue_alone(|stream| unsafe { stream.launch_host_function(run) }))
    }
}
