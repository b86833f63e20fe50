//! Launching a kernel.

use std::ffi::c_void;

use bytemuck::Pod;
use cuda_rt::CuLaunchConfig;
use smallvec::SmallVec;

use super::{Argument, Arguments, Kernel, LaunchConfig};
use crate::buffer::Recorder;
use crate::operation::Author;
use crate::sys::driver::CUresult;
use crate::{Error, ErrorKind, Fence, Result, Stream, Submission};

/// A launch whose memory is named elsewhere, for [`Submission::launch`].
#[derive(Clone, Debug)]
pub(crate) struct RawLaunch<'a> {
    kernel: &'a Kernel,
    config: LaunchConfig,
    parameters: SmallVec<[&'a [u8]; 4]>,
}

impl<'a> RawLaunch<'a> {
    /// A launch with no parameters yet.
    #[inline]
    pub(crate) fn new(kernel: &'a Kernel, config: LaunchConfig) -> Self {
        Self {
            kernel,
            config,
            parameters: SmallVec::new(),
        }
    }

    /// Appends one parameter. A pointer is the `u64` that an [`Operation`](crate::Operation) gave.
    #[inline]
    #[must_use]
    pub(crate) fn parameter<V: Pod>(mut self, value: &'a V) -> Self {
        self.parameters.push(bytemuck::bytes_of(value));
        self
    }
}

impl Stream {
    /// Enqueues a kernel. `arguments` is usually a tuple: see [`Argument`]. An empty grid does nothing.
    ///
    /// Does not block, though the driver may at a kernel's first launch. Fails if the kernel is of
    /// another device, if this one cannot address an argument, or if the grid, the block or the shared
    /// memory is past a limit. From CUDA 12.4, it also fails unless the arguments match the kernel's
    /// parameters in number and size.
    ///
    /// # Safety
    ///
    /// The arguments must match the kernel's parameters. The kernel must touch only the memory that
    /// the arguments name, and write only what they borrow mutably.
    ///
    /// That must hold for whatever the buffers contain when it runs. A [replay](Self::replay) can change
    /// a buffer behind `&`, so indices checked earlier may no longer be there. On a stream that
    /// [is recording](Self::is_recording), the launch runs on the contents at each replay, and what
    /// was written or uploaded there has not arrived before the first.
    #[doc(alias = "cuLaunchKernel", alias = "cudaLaunchKernel")]
    pub unsafe fn launch<'a>(
        &'a self,
        kernel: &Kernel,
        config: LaunchConfig,
        arguments: impl Argument<'a>,
    ) -> Result<Fence> {
        kernel.check_device(self)?;
        let mut collected = Arguments::new(self.operation());
        arguments.append(&mut collected)?;
        // SAFETY: the caller's terms, and the device is checked.
        unsafe { self.launch_collected(kernel, &config.0, &mut collected) }
    }

    /// All kernels share this code, so it stays in the CPU's cache.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch), with a kernel of this device and arguments of this stream.
    unsafe fn launch_collected(
        &self,
        kernel: &Kernel,
        config: &CuLaunchConfig,
        collected: &mut Arguments<'_>,
    ) -> Result<Fence> {
        if config.grid.contains(&0) {
            return Ok(Fence::default());
        }
        (kernel.prepare(self, config, collected.sizes()))
            .map_err(|error| failed(error, kernel, config))?;
        collected.finish(|operation, parameters| {
            // SAFETY: the caller's terms.
            operation.submit_by(Author::UsForUser, |it| unsafe {
                it.start(kernel, config, parameters)
            })
        })
    }
}

impl Submission<'_> {
    /// Enqueues a kernel as one part of the operation. Blocks and fails as [`Stream::launch`] does.
    ///
    /// # Safety
    ///
    /// The parameters must match the kernel's. The kernel must touch only the memory that the
    /// operation names, and write only what it names as written, also where replays come into it, as
    /// for [`Stream::launch`].
    pub(crate) unsafe fn launch(&self, launch: &RawLaunch<'_>) -> Result<()> {
        let (kernel, config) = (launch.kernel, &launch.config.0);
        kernel.check_device(self.stream)?;
        if config.grid.contains(&0) {
            return Ok(());
        }
        let sizes = launch.parameters.iter().map(|bytes| bytes.len());
        (kernel.prepare(self.stream, config, sizes))
            .map_err(|error| failed(error, kernel, config))?;
        let pointers = launch.parameters.iter().map(|bytes| bytes.as_ptr());
        let mut pointers: SmallVec<[_; 4]> = pointers.map(|it| it.cast_mut().cast()).collect();
        // SAFETY: the caller's terms, and the driver only reads the parameters.
        unsafe { self.start(kernel, config, &mut pointers) }
    }

    /// # Safety
    ///
    /// As for [`launch`](Self::launch), with a kernel of this device.
    unsafe fn start(
        &self,
        kernel: &Kernel,
        config: &CuLaunchConfig,
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        if let Some(recorder) = Recorder::of(self.stream)? {
            kernel.keep_loaded_for(&recorder);
        }
        // SAFETY: the caller's terms. A dropped module is unloaded only after a wait for the device.
        let launch = || self.enqueue(|it| unsafe { it.launch(kernel.inner(), config, parameters) });
        (self.stream.with_room(launch)).map_err(|error| failed(error, kernel, config))
    }
}

#[cold]
fn failed(error: Error, kernel: &Kernel, config: &CuLaunchConfig) -> Error {
    // With clusters, only the driver knows exactly what fits.
    let is_too_large = error.code() == Some(CUresult::CUDA_ERROR_INVALID_CLUSTER_SIZE.0)
        || error.code() == Some(CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE.0);
    let error = match is_too_large {
        true => error.with_kind(ErrorKind::InvalidInput),
        false => error,
    };
    let (name, grid, block, bytes) = (
        kernel.name(),
        config.grid,
        config.block,
        config.shared_bytes,
    );
    error.context(format_args!(
        "launching {name} with grid {grid:?}, block {block:?} and {bytes} bytes of shared memory"
    ))
}
