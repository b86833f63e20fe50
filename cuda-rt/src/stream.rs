//! Streams: making and adopting them, ordering them with each other, and waiting for them.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::*;

use crate::context::Handle;
use crate::error::{call, is_complete};
use crate::{CuContext, CuEvent, Error, ErrorKind, Result};

/// A queue of work on one device. Clones are the same stream, which is destroyed with the last of them.
/// That does not wait, and its work still completes.
///
/// Threads may share it. But driver 580 loses some of the waits that a stream is given while another thread
/// puts a graph, a host function or a prefetch on it, so those three calls have a term about that.
#[derive(Clone, Debug)]
#[doc(alias = "CUstream", alias = "cudaStream_t")]
pub struct CuStream {
    raw: Handle<CUstream>,
    /// Missing for a stream that is not ours to destroy.
    _owner: Option<Arc<Owner>>,
    context: CuContext,
}

#[derive(Debug)]
struct Owner(Handle<CUstream>, CuContext);

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and no handle to it is left.
        (self.1).clean_up(|driver| unsafe { call!(driver, cuStreamDestroy_v2(self.0.0)) });
    }
}

impl CuStream {
    /// A stream that is not ordered with the default stream. Does not block.
    pub fn new(context: &CuContext) -> Result<Self> {
        Self::with_priority(context, 0)
    }

    /// As [`new`](Self::new), with a priority for its kernels. Lower numbers go first, 0 is the default, and
    /// the number is clamped to the device's range.
    #[doc(alias = "cuStreamCreateWithPriority")]
    pub fn with_priority(context: &CuContext, priority: i32) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING.0);
        // SAFETY: the pointer is to a live local.
        context.run_checked(|driver| unsafe {
            call!(
                driver,
                cuStreamCreateWithPriority(&mut raw, flags, priority)
            )
        })?;
        Ok(Self {
            raw: Handle(raw),
            _owner: Some(Arc::new(Owner(Handle(raw), context.clone()))),
            context: context.clone(),
        })
    }

    /// The context's legacy default stream. It makes no call.
    pub fn legacy(context: &CuContext) -> Self {
        // SAFETY: that stream lasts as long as the context.
        unsafe { Self::from_raw(context, null_mut()) }
    }

    /// Wraps another library's stream, and does not destroy it. It makes no call.
    ///
    /// # Safety
    ///
    /// `raw` must be a stream of `context`'s driver, and outlive the last use of the result, of its clones
    /// and of memory allocated on it. It must not be the per-thread default stream, which differs from one
    /// thread to the next. Unless it [is in the context](Self::is_in_its_context), that must be the only use.
    /// A capture that its owner begins must meet the terms of [`begin_capture`](Self::begin_capture), as far as
    /// memory on this stream is allocated, copied or dropped.
    #[inline]
    pub unsafe fn from_raw(context: &CuContext, raw: CUstream) -> Self {
        Self {
            raw: Handle(raw),
            _owner: None,
            context: context.clone(),
        }
    }

    /// The stream's context.
    #[inline]
    pub fn context(&self) -> &CuContext {
        &self.context
    }

    /// The driver's handle, valid while this lives.
    #[inline]
    pub fn as_raw(&self) -> CUstream {
        self.raw.0
    }

    /// Whether this is the legacy default stream.
    #[inline]
    pub fn is_legacy(&self) -> bool {
        self.as_raw().is_null() || self.as_raw() == CU_STREAM_LEGACY
    }

    /// Whether a [wrapped](Self::from_raw) stream belongs to the context that it was given. Does not block.
    #[doc(alias = "cuStreamGetCtx")]
    pub fn is_in_its_context(&self) -> Result<bool> {
        let mut context = null_mut();
        // SAFETY: the stream is alive, and the pointer is to a live local.
        self.run(|driver, raw| unsafe { call!(driver, cuStreamGetCtx(raw, &mut context)) })?;
        Ok(context == self.context.as_raw())
    }

    /// A number that no other stream of the context ever has, unlike its handle. Does not block. Asking
    /// invalidates a capture of the stream.
    #[doc(alias = "cuStreamGetId")]
    pub fn id(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the stream is alive, and the pointer is to a live integer.
        self.run(|driver, raw| unsafe { call!(driver, cuStreamGetId(raw, &mut id)) })?;
        Ok(id)
    }

    /// The stream's priority, after clamping. Does not block.
    #[doc(alias = "cuStreamGetPriority")]
    pub fn priority(&self) -> Result<i32> {
        let mut priority = 0;
        // SAFETY: the stream is alive, and the pointer is to a live integer.
        self.run(|driver, raw| unsafe { call!(driver, cuStreamGetPriority(raw, &mut priority)) })?;
        Ok(priority)
    }

    /// Whether work put on the stream would go into a capture, or invalidate one, as work on the legacy
    /// stream does while a blocking stream is captured. Does not block.
    #[doc(alias = "cuStreamIsCapturing")]
    #[inline]
    pub fn is_capturing(&self) -> Result<bool> {
        const NONE: CUstreamCaptureStatus = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = NONE;
        // SAFETY: the stream is alive, and the pointer is to a live local.
        let mut ask =
            |driver: &Driver, raw| unsafe { call!(driver, cuStreamIsCapturing(raw, &mut status)) };
        // Any other stream knows its context.
        let outcome = match self.is_legacy() {
            true => self.run(ask),
            false => ask(self.context.device().driver(), self.as_raw()),
        };
        match outcome {
            Err(error) if error.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
            outcome => outcome.map(|()| status != NONE),
        }
    }

    /// Fails with [`ErrorKind::Capturing`] if the stream [is capturing](Self::is_capturing).
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        let message = "the stream is being captured into a graph: end the capture first, or use another stream";
        match self.is_capturing()? {
            true => Err(Error::new(ErrorKind::Capturing, message)),
            false => Ok(()),
        }
    }

    /// Whether all that was enqueued is complete. Does not block. Fails if that work has failed. On a stream that is
    /// being captured it fails too, and invalidates the capture.
    #[doc(alias = "cuStreamQuery")]
    #[inline]
    pub fn query(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        self.run(|driver, raw| is_complete("cuStreamQuery", unsafe { driver.cuStreamQuery(raw) }))
    }

    /// Blocks, spinning, until all that was enqueued is complete. Fails as [`query`](Self::query) does.
    #[doc(alias = "cuStreamSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.run(|driver, raw| unsafe { call!(driver, cuStreamSynchronize(raw)) })
    }

    /// Makes `event` stand for all that was enqueued so far. Does not block. Fails for an event of another
    /// context.
    #[doc(alias = "cuEventRecord")]
    #[inline]
    pub fn record(&self, event: &CuEvent) -> Result<()> {
        (self.context.device()).check_same_device(event.context().device(), "event")?;
        // Not `self.run`: the driver refuses the event if the handle stands for another context's stream.
        self.context.run(|driver| {
            // SAFETY: the stream and the event are alive.
            unsafe { call!(driver, cuEventRecord(event.as_raw(), self.as_raw())) }
        })
    }

    /// Makes later work wait for what `event`, which may be of another device, stands for now. Does not block.
    #[doc(alias = "cuStreamWaitEvent")]
    #[inline]
    pub fn wait_event(&self, event: &CuEvent) -> Result<()> {
        (self.context.device()).check_same_driver(event.context().device())?;
        // SAFETY: the stream and the event are alive.
        self.run(|driver, raw| unsafe { call!(driver, cuStreamWaitEvent(raw, event.as_raw(), 0)) })
    }

    /// Enqueues storing `value` at `address`. Does not block.
    ///
    /// # Safety
    ///
    /// `address` must be of an aligned word that the device can address, and that meets the terms of a
    /// destination of [`memcpy_async`](Self::memcpy_async). Waits for its value may overlap the store.
    #[doc(alias = "cuStreamWriteValue32")]
    pub unsafe fn write_value(&self, address: u64, value: u32) -> Result<()> {
        // SAFETY: the caller's terms.
        self.run(|driver, raw| unsafe {
            call!(driver, cuStreamWriteValue32_v2(raw, address, value, 0))
        })
    }

    /// Makes later work wait until the word at `address` is at least `value`, counting cyclically. Does not
    /// block. It is [`Unsupported`](crate::ErrorKind::Unsupported) on some devices.
    ///
    /// # Safety
    ///
    /// `address` must be of an aligned word that the device can address, until the wait has ended.
    #[doc(alias = "cuStreamWaitValue32")]
    pub unsafe fn wait_value(&self, address: u64, value: u32) -> Result<()> {
        let at_least = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ.0;
        // SAFETY: the caller's terms.
        self.run(|driver, raw| unsafe {
            call!(
                driver,
                cuStreamWaitValue32_v2(raw, address, value, at_least)
            )
        })
    }

    /// Enqueues a call of `function` on a thread of the driver's. Does not block. If the device faults first,
    /// the function is skipped and leaks. A panic in it aborts the process.
    ///
    /// # Safety
    ///
    /// - `function` must make no CUDA call, not in a drop either.
    /// - The stream must not be capturing, since each replay would call the function again.
    /// - No other thread may meanwhile give this stream a wait that memory safety depends on.
    #[doc(alias = "cuLaunchHostFunc")]
    pub unsafe fn launch_host_function<F: FnOnce() + Send + 'static>(
        &self,
        function: F,
    ) -> Result<()> {
        unsafe extern "C" fn call_boxed<F: FnOnce()>(function: *mut c_void) {
            // SAFETY: this is the box from below, and the driver calls this at most once.
            (unsafe { Box::from_raw(function.cast::<F>()) })();
        }
        let function = Box::into_raw(Box::new(function));
        // SAFETY: the caller's terms.
        let outcome = self.run(|driver, raw| unsafe {
            call!(
                driver,
                cuLaunchHostFunc(raw, Some(call_boxed::<F>), function.cast())
            )
        });
        // SAFETY: the driver has not taken the function, so the box is still ours.
        outcome.inspect_err(|_| drop(unsafe { Box::from_raw(function) }))
    }

    /// Makes a call on the stream, with its context current.
    #[inline]
    pub(crate) fn run<T>(&self, call: impl FnOnce(&Driver, CUstream) -> Result<T>) -> Result<T> {
        let call = |driver: &Driver| call(driver, self.as_raw());
        // That handle stands for a stream of whichever context is current.
        match self.is_legacy() {
            true => self.context.run_checked(call),
            false => self.context.run(call),
        }
    }
}
