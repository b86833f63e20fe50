//! Streams: queues of work on one device.

mod core;
mod operation;
mod timing;

use std::fmt;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cuda_sys::driver::{CU_STREAM_PER_THREAD, CUresult, CUstream};

pub(crate) use self::core::StreamCore;
pub use operation::{Operation, Submission};
pub use timing::Timestamp;

use crate::context::Scope;
use crate::error::{call, check, invalid};
use crate::{Device, Fence, Result};

/// A queue of work on one device. Clones are the same stream, and any thread may use it.
///
/// Work on different streams runs in program order wherever it touches the same buffer, and
/// concurrently elsewhere. Dropping a stream does not wait, and its work still completes.
///
/// Besides the failures that each method lists, all that enqueue or wait fail with
/// [`ErrorKind::Capturing`](crate::ErrorKind::Capturing) while the stream is being captured into a
/// graph, and with the driver's error once the device has faulted.
#[derive(Clone)]
#[doc(alias = "cudaStream_t", alias = "CUstream")]
pub struct Stream {
    core: Arc<StreamCore>,
    /// Held during a GEMM. Buffers keep the core alive but not this, so it also tells the stream's
    /// cuBLAS handle when it is free for another.
    blas_turn: Arc<Mutex<()>>,
    device: Device,
}

impl Stream {
    /// Makes a stream that is not ordered with the default stream. Does not block; fails if the
    /// driver does.
    #[doc(alias = "cudaStreamCreate")]
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_priority(device, 0)
    }

    /// As [`new`](Self::new), with a priority for its kernels. Lower numbers go first, 0 is the
    /// default, and the number is clamped to the device's range.
    pub fn with_priority(device: &Device, priority: i32) -> Result<Self> {
        Ok(Self::over(
            device,
            StreamCore::create(device.context(), priority)?,
        ))
    }

    fn over(device: &Device, core: StreamCore) -> Self {
        device.heap().introduce_stream();
        Self {
            core: Arc::new(core),
            blas_turn: Arc::default(),
            device: device.clone(),
        }
    }

    /// Adopts another library's stream, or with a null handle the legacy default stream. It is not
    /// destroyed on drop, and buffers allocated on it may outlive it.
    ///
    /// Does not block. Fails for the per-thread default stream, which is a different stream on each
    /// thread, and for a stream outside `device`'s primary context.
    ///
    /// # Safety
    ///
    /// `raw` must be a stream, and must not be destroyed before the last use of the result, its
    /// clones and whatever is built on them.
    pub unsafe fn from_raw(device: &Device, raw: CUstream) -> Result<Self> {
        if raw == CU_STREAM_PER_THREAD {
            return Err(invalid!(
                "the per-thread default stream cannot be adopted, since it differs from thread to thread: use a created stream"
            ));
        }
        let core = StreamCore::wrap(device.context(), raw, false);
        if !core.is_legacy() {
            let scope = device.context().enter()?;
            let mut context = null_mut();
            // SAFETY: the caller vouches for the stream, and the pointer is to a live local.
            unsafe { call!(scope.driver, cuStreamGetCtx(raw, &mut context)) }?;
            if context != device.as_raw() {
                return Err(invalid!(
                    "the stream does not belong to the primary context of device {}",
                    device.ordinal()
                ));
            }
        }
        Ok(Self::over(device, core))
    }

    /// The driver's handle, valid while this stream lives. To enqueue work that touches buffers, go
    /// through [`operation`](Self::operation).
    #[inline]
    pub fn as_raw(&self) -> CUstream {
        self.core.raw()
    }

    /// The device that runs the stream's work.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The stream's priority, after clamping. Does not block; fails if the driver does.
    pub fn priority(&self) -> Result<i32> {
        let scope = self.core.context().enter()?;
        let mut priority = 0;
        // SAFETY: the stream is alive, and the pointer is to a live integer.
        unsafe {
            call!(
                scope.driver,
                cuStreamGetPriority(self.as_raw(), &mut priority)
            )
        }?;
        Ok(priority)
    }

    /// Starts describing work of your own, or of another library, on this stream's buffers.
    pub fn operation(&self) -> Operation<'_> {
        Operation::new(self)
    }

    /// A fence for everything enqueued so far. Does not block.
    #[doc(alias = "cudaEventRecord")]
    pub fn fence(&self) -> Result<Fence> {
        self.operation().submit(|_| Ok(()))
    }

    /// Makes later work on this stream wait for `fence`, which may be of another device. The host
    /// does not block. Fails for a fence of another platform.
    #[doc(alias = "cudaStreamWaitEvent")]
    pub fn wait_for(&self, fence: &Fence) -> Result<()> {
        if !fence
            .0
            .iter()
            .all(|mark| mark.context().same_platform(self.core.context()))
        {
            return Err(invalid!(
                "the fence and the stream belong to different platforms"
            ));
        }
        let _scope = self.enter()?;
        self.core.wait_for(&fence.0)
    }

    /// Whether everything enqueued so far has finished. Does not block.
    #[doc(alias = "cudaStreamQuery")]
    pub fn is_ready(&self) -> Result<bool> {
        let scope = self.enter()?;
        // SAFETY: the stream is alive.
        match unsafe { scope.driver.cuStreamQuery(self.as_raw()) } {
            Ok(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            status => check("cuStreamQuery", status).map(|()| true),
        }
    }

    /// Blocks until everything enqueued so far has finished, then releases the dropped buffers that
    /// are no longer in use.
    #[doc(alias = "cudaStreamSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        let scope = self.enter()?;
        let timeline = &self.core.track.timeline;
        let newest = timeline.newest();
        // SAFETY: the stream is alive.
        unsafe { call!(scope.driver, cuStreamSynchronize(self.as_raw())) }?;
        timeline.advance(newest);
        drop(scope);
        self.device.heap().sweep_all();
        Ok(())
    }

    /// Enters the context, for a call that a capture would not survive or should not record.
    pub(crate) fn enter(&self) -> Result<Scope<'_>> {
        let scope = self.core.context().enter()?;
        self.core.refuse_capture()?;
        Ok(scope)
    }

    pub(crate) fn blas_turn(&self) -> &Arc<Mutex<()>> {
        &self.blas_turn
    }

    #[inline]
    pub(crate) fn core(&self) -> &Arc<StreamCore> {
        &self.core
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("device", &self.device)
            .field("raw", &self.as_raw())
            .finish()
    }
}
