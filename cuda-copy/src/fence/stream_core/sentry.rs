//! The sentry: a kernel of one thread that waits for a counter, on a stream that may lose other waits.
//!
//! Beside another thread's graph launches, driver 580 loses one in twenty waits for an event. Where streams
//! share a hardware queue, it also loses one in three hundred waits for a value. It keeps a kernel in order.

use std::ptr::{from_mut, null_mut};
use std::sync::Arc;

use cuda_copy_kernels::sentry::{ENTRY, PTX};
use cuda_sys::driver::{CUfunction, CUmodule};

use super::StreamCore;
use crate::Result;
use crate::fence::{Context, Handle, enqueue};
use crate::support::call;

/// It may be dropped only once the device is idle.
pub(super) struct Sentry {
    module: Handle<CUmodule>,
    function: Handle<CUfunction>,
    context: Arc<Context>,
}

impl Sentry {
    /// Waits for the device, as loading any module does.
    pub(super) fn load(context: &Arc<Context>) -> Result<Self> {
        let (scope, mut module) = (context.enter()?, null_mut());
        // SAFETY: the image is terminated PTX, and the pointer is to a live local.
        unsafe {
            call!(
                scope.driver,
                cuModuleLoadDataEx(&mut module, PTX.as_ptr().cast(), 0, null_mut(), null_mut())
            )
        }?;
        let mut this = Self {
            module: Handle(module),
            function: Handle(null_mut()),
            context: context.clone(),
        };
        // SAFETY: the module is loaded, and the pointer is to a live field.
        unsafe {
            call!(
                scope.driver,
                cuModuleGetFunction(&mut this.function.0, module, ENTRY.as_ptr())
            )
        }?;
        Ok(this)
    }

    /// # Safety
    ///
    /// `address` must be of a word that outlives the device's work. The context must be current.
    pub(super) unsafe fn post(
        &self,
        on: &StreamCore,
        mut address: u64,
        mut value: u32,
    ) -> Result<()> {
        let (driver, function) = (self.context.driver(), self.function.0);
        let mut parameters = [from_mut(&mut address).cast(), from_mut(&mut value).cast()];
        let (stream, parameters) = (on.raw(), parameters.as_mut_ptr());
        // SAFETY: the caller's terms. These are the kernel's parameters, which the driver copies before it
        // returns.
        unsafe {
            enqueue!(
                on,
                driver,
                cuLaunchKernel(
                    function,
                    1,
                    1,
                    1,
                    1,
                    1,
                    1,
                    0,
                    stream,
                    parameters,
                    null_mut()
                )
            )
        }
    }
}

impl Drop for Sentry {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and is not used again.
        (self.context).clean_up(|driver| unsafe { call!(driver, cuModuleUnload(self.module.0)) });
    }
}
