//! The sentry: a kernel of one thread that waits for a counter, on a stream that may lose other waits.
//!
//! Beside another thread's graph launches, driver 580 loses one in twenty waits for an event. Where streams
//! share a hardware queue, it also loses one in three hundred waits for a value. It keeps a kernel in order.

use std::ptr::from_mut;

use cuda_copy_kernels::sentry::{ENTRY, PTX};
use cuda_rt::{CuFunction, CuLaunchConfig, CuModule};

use super::StreamCore;
use crate::Result;
use crate::fence::Context;

/// It may be dropped only once the device is idle.
pub(super) struct Sentry(CuFunction);

impl Sentry {
    /// Waits for the device, as loading any module does.
    pub(super) fn load(context: &Context) -> Result<Self> {
        // SAFETY: the image is PTX text.
        let module = unsafe { CuModule::load(context, PTX.as_bytes()) }?;
        module.function(ENTRY).map(Self)
    }

    /// # Safety
    ///
    /// `address` must be of a word that outlives the device's work.
    pub(super) unsafe fn post(
        &self,
        on: &StreamCore,
        mut address: u64,
        mut value: u32,
    ) -> Result<()> {
        let mut parameters = [from_mut(&mut address).cast(), from_mut(&mut value).cast()];
        let one_thread = CuLaunchConfig::new([1; 3], [1; 3]);
        // SAFETY: the caller's terms. These are the kernel's parameters, and the device keeps its module.
        on.enqueue(|stream| unsafe { stream.launch(&self.0, &one_thread, &mut parameters) })
    }
}
