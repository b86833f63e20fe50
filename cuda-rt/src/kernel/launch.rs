//! Launching a kernel.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::{Argument, Arguments, Kernel};
use crate::error::{call, invalid};
use crate::{Fence, Result, Stream};

/// The size of a grid or a block. It converts from a `u32`, or an array of two or three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dim3([u32; 3]);

impl From<u32> for Dim3 {
    fn from(x: u32) -> Self {
        Self([x, 1, 1])
    }
}

impl From<[u32; 2]> for Dim3 {
    fn from([x, y]: [u32; 2]) -> Self {
        Self([x, y, 1])
    }
}

impl From<[u32; 3]> for Dim3 {
    fn from(sizes: [u32; 3]) -> Self {
        Self(sizes)
    }
}

/// The shape of a launch: what CUDA C puts between `<<<` and `>>>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_memory: u32,
}

impl LaunchConfig {
    /// `grid` blocks of `block` threads, with no dynamic shared memory.
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        Self {
            grid: grid.into().0,
            block: block.into().0,
            shared_memory: 0,
        }
    }

    /// Gives each block `bytes` of dynamic shared memory. Above 48 KiB, the launch opts the kernel in.
    #[must_use]
    pub fn shared_memory(self, bytes: u32) -> Self {
        Self {
            shared_memory: bytes,
            ..self
        }
    }
}

impl Stream {
    /// Enqueues a kernel. `arguments` is usually a tuple: see [`Argument`]. An empty grid does nothing.
    ///
    /// Does not block, though the driver may at a kernel's first launch. Fails if the kernel is of
    /// another device, if this one cannot address an argument, or if the driver refuses the shape.
    ///
    /// # Safety
    ///
    /// The arguments must match the kernel's parameters in number and size. The kernel must touch
    /// only the memory that the arguments name, and write only what they borrow mutably.
    #[doc(alias = "cuLaunchKernel", alias = "cudaLaunchKernel")]
    pub unsafe fn launch<'a>(
        &'a self,
        kernel: &Kernel,
        config: LaunchConfig,
        arguments: impl Argument<'a>,
    ) -> Result<Fence> {
        let (theirs, ours) = (kernel.context(), self.core().context());
        if !theirs.same_device(ours) {
            let (name, there, here) = (kernel.name(), theirs.ordinal, ours.ordinal);
            return Err(invalid!(
                "the kernel {name} was loaded on device {there}, but the stream is on another (device {here})"
            ));
        }
        let mut collected = Arguments::new(self.operation());
        arguments.append(&mut collected)?;
        let LaunchConfig {
            grid: grid @ [gx, gy, gz],
            block: block @ [bx, by, bz],
            shared_memory,
        } = config;
        if grid.contains(&0) {
            return Ok(Fence::default());
        }
        let launch = |operation: crate::Operation<'_>, parameters: &mut [*mut c_void]| {
            kernel.allow_shared_memory(shared_memory)?;
            let (function, parameters) = (kernel.as_raw(), parameters.as_mut_ptr());
            // SAFETY: the caller's terms. The driver copies the parameters before it returns.
            operation.submit(|submission| unsafe {
                call!(
                    submission.driver,
                    cuLaunchKernel(
                        function,
                        gx,
                        gy,
                        gz,
                        bx,
                        by,
                        bz,
                        shared_memory,
                        submission.as_raw(),
                        parameters,
                        null_mut()
                    )
                )
            })
        };
        collected.finish(launch).map_err(|error| {
            let name = kernel.name();
            error.context(format_args!("launching {name} with grid {grid:?}, block {block:?} and {shared_memory} bytes of shared memory"))
        })
    }
}
