//! Streams: queues of work on one device.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use cuda_rt::{CuStream, Scope};

use crate::device::Turn;
use crate::fence::{Event, StreamCore};
use crate::heap::Need;
use crate::support::invalid;
use crate::sys::driver::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, CUstream};
use crate::{Device, Fence, Result, Space};

/// `synchronize` asks so often whether the stream is idle, which takes about 0.1 ms. It then waits for an
/// event, since other threads could keep the stream busy for ever.
const IDLE_POLLS: usize = 256;

/// A queue of work on one device. Clones are the same stream, and any thread may use it.
///
/// Work on different streams runs in program order wherever it touches the same buffer, and
/// concurrently elsewhere. Dropping a stream does not wait, and its work still completes.
///
/// Besides the failures that each method lists, all that enqueue or wait fail with
/// [`ErrorKind::Capturing`](crate::ErrorKind::Capturing) while another library is capturing the
/// stream, and with the driver's error once the device has faulted. [`capture`](Self::capture) says what
/// its own stream refuses, and [`from_raw`](Self::from_raw) when an adopted one makes the host wait.
#[derive(Clone)]
#[doc(alias = "cudaStream_t", alias = "CUstream")]
pub struct Stream {
    core: Arc<StreamCore>,
    shared: Arc<Shared>,
    device: Device,
}

/// What a stream has in common with those of its captures. Buffers keep the core alive but not this, so a
/// reserved cuBLAS handle goes with the stream.
pub(crate) struct Shared {
    blas_turn: Turn,
    /// What keeps the workspace of the stream's products.
    pub(crate) workspace: OnceLock<Box<dyn Any + Send + Sync>>,
    /// The workspace that the stream's graphs share, while one of them lives.
    pub(crate) graph_workspace: Mutex<Weak<dyn Any + Send + Sync>>,
    /// The same for the memory of their temporaries.
    pub(crate) graph_slabs: Mutex<Weak<dyn Any + Send + Sync>>,
}

impl Stream {
    /// Makes a stream that is not ordered with the default stream. Does not block, unless the device
    /// is full: it then waits for dropped buffers. Fails if the driver does.
    #[doc(alias = "cudaStreamCreate")]
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_priority(device, 0)
    }

    /// As [`new`](Self::new), with a priority for its kernels. Lower numbers go first, 0 is the
    /// default, and the number is clamped to the device's range.
    pub fn with_priority(device: &Device, priority: i32) -> Result<Self> {
        let create = || StreamCore::create(device.context(), priority);
        let core = device.heap().retrying(&Need::OBJECT, create)?;
        Ok(Self::over(device, core))
    }

    /// A new stream that shares this one's cuBLAS handle, and that a capture `records` on or not.
    pub(crate) fn twin(&self, records: bool) -> Result<Self> {
        let mut core = Self::new(&self.device)?.core;
        Arc::get_mut(&mut core).expect("it is new").records = records;
        Ok(Self {
            core,
            ..self.clone()
        })
    }

    /// The same driver stream, for recording into the capture that another library has open on it.
    pub(crate) fn recording_alias(&self) -> Self {
        let device = &self.device;
        let mut core =
            StreamCore::adopt(device.context(), self.core.inner().clone(), device.relays());
        core.records = true;
        Self {
            core: Arc::new(core),
            ..self.clone()
        }
    }

    fn over(device: &Device, core: StreamCore) -> Self {
        if let Some(pool) = device.heap().pool_for(Space::Device) {
            pool.introduce_stream();
        }
        Self {
            core: Arc::new(core),
            shared: Arc::new(Shared {
                blas_turn: Turn::new(device.blas_handles()),
                workspace: OnceLock::new(),
                graph_workspace: Mutex::new(Weak::<()>::new()),
                graph_slabs: Mutex::new(Weak::<()>::new()),
            }),
            device: device.clone(),
        }
    }

    /// Adopts another library's stream, or with a null handle the legacy default stream. It is not
    /// destroyed on drop, and buffers allocated on it may outlive it.
    ///
    /// The per-thread default stream is a different one on each thread. For it, the result is the legacy
    /// stream, which takes turns with all of those.
    ///
    /// Its owner may use it from other threads while we do. Waits on it, and our replays, prefetches and
    /// copies by host function, go through a stream of ours, which costs each some microseconds. Where
    /// the stream cannot be made to wait, as on a device that has no waits for values in memory, those calls
    /// block until what it would wait for has finished.
    ///
    /// The first adoption on a device loads a kernel, which waits for the device. Later ones do not block.
    /// Fails for a stream outside `device`'s primary context, for -1, and if the driver does.
    ///
    /// # Safety
    ///
    /// `raw` must be a stream, and must not be destroyed before the last use of the result, its
    /// clones and whatever is built on them.
    pub unsafe fn from_raw(device: &Device, raw: CUstream) -> Result<Self> {
        if raw.addr() == usize::MAX {
            return Err(invalid!(
                "-1 is DLPack's word for no stream: pass the one that the memory is used on"
            ));
        }
        let raw = if raw == CU_STREAM_PER_THREAD {
            CU_STREAM_LEGACY
        } else {
            raw
        };
        device.context().check_process()?;
        // SAFETY: the caller's terms. A stream of another context is refused below, and nothing that outlives
        // a `Stream` uses an adopted one.
        let inner = unsafe { CuStream::from_raw(device.context(), raw) };
        let core = StreamCore::adopt(device.context(), inner, device.relays());
        if core.is_legacy() {
            core.identify()?;
        } else {
            let _scope = device.context().enter()?;
            if !core.inner().is_in_its_context()? {
                return Err(invalid!(
                    "the stream does not belong to the primary context of device {}",
                    device.ordinal()
                ));
            }
            core.identify()?;
        }
        device.relays().prepare(&core)?;
        Ok(Self::over(device, core))
    }

    /// The driver's handle, valid while this stream lives. To enqueue work that touches buffers, go
    /// through [`operation`](Self::operation).
    ///
    /// On a stream that this library made, a raw wait for an event, graph launch, host function or prefetch
    /// must not overlap another thread's use of this `Stream`: driver 580 can then lose a wait. To share
    /// it with code that cannot see to that, [adopt](Self::from_raw) the handle, and use only the result.
    #[inline]
    pub fn as_raw(&self) -> CUstream {
        self.core.raw()
    }

    /// The device that runs the stream's work.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether this is the stream of a [`capture`](Self::capture) or a [joined](crate::Queue::join_capture) one, whose calls run only in a replay. Code
    /// that could not allow for that should fail on such a stream. Does not block.
    #[inline]
    #[doc(alias = "cudaStreamIsCapturing")]
    pub fn is_recording(&self) -> bool {
        self.core.records
    }

    /// The stream's priority, after clamping. Does not block; fails if the driver does.
    pub fn priority(&self) -> Result<i32> {
        let _scope = self.core.context().enter()?;
        self.core.inner().priority()
    }

    /// A fence for everything enqueued so far. Does not block.
    #[doc(alias = "cudaEventRecord")]
    pub fn fence(&self) -> Result<Fence> {
        let _scope = self.enter()?;
        Ok(Fence::at(self.core.record(self.take_event(false)?)?))
    }

    /// Makes later work on this stream wait for `fence`, which may be of another device. The host
    /// does not block, except where [an adopted stream cannot wait](Self::from_raw). Fails for a fence of
    /// another platform.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let later = Stream::new(&device)?;
    /// let fence = stream.fence()?;
    /// later.wait_for(&fence)?; // needed only where the two share no buffer
    /// later.synchronize()?;
    /// # Ok::<(), Error>(())
    /// ```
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
        let _scope = self.enter()?;
        self.core.inner().query()
    }

    /// Blocks until everything enqueued so far has finished, then releases the dropped buffers that
    /// are no longer in use.
    #[doc(alias = "cudaStreamSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        let scope = self.enter()?;
        let timeline = &self.core.track.timeline;
        let newest = timeline.newest();
        // The driver's wait also reports whatever failure ends the queries.
        if (0..IDLE_POLLS).any(|_| self.core.inner().query().unwrap_or(true)) {
            self.core.inner().synchronize()?;
        } else {
            self.fence()?.wait()?;
        }
        timeline.advance(newest);
        drop(scope);
        self.device.resume_put_off();
        self.device.heap().sweep_all();
        Ok(())
    }

    /// Enters the context, for a call that a capture would not survive or should not record.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Scope<'_>> {
        let scope = self.core.context().enter()?;
        self.core.refuse_capture()?;
        Ok(scope)
    }

    /// Fails on a capture's own stream, for a call that would record work and then wait for it.
    #[inline]
    pub(crate) fn refuse_recording(&self) -> Result<()> {
        match self.core.records {
            true => self.core.refuse_capture(),
            false => Ok(()),
        }
    }

    /// Fails as [`enter`](Self::enter) does, for a call that may not need the driver.
    #[inline]
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        match self.core.is_legacy() {
            true => self.enter().map(drop),
            false => self.core.refuse_capture(),
        }
    }

    /// An event for the end of work, which may be only ours and cuBLAS's.
    #[inline]
    pub(crate) fn take_event(&self, is_ours: bool) -> Result<Event> {
        self.with_room(|| Event::take_for(&self.core.track, is_ours && self.core.owned))
    }

    /// Makes a call for which the driver or cuBLAS may need device memory of their own.
    #[inline]
    pub(crate) fn with_room<T>(&self, call: impl FnMut() -> Result<T>) -> Result<T> {
        self.device.heap().retrying(&Need::WITHIN_WORK, call)
    }

    pub(crate) fn blas_turn(&self) -> &Turn {
        &self.shared.blas_turn
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.shared
    }

    #[inline]
    pub(crate) fn core(&self) -> &Arc<StreamCore> {
        &self.core
    }
}

/// Makes `stream` wait for events that only another library can name. `waits` has that library make the
/// stream that it is given wait for them. It must be brief, put nothing else there, and not call this library.
///
/// Blocks as [`Stream::wait_for`] does. Fails with the error of `waits`, as that call does, or if the device
/// has no room for a stream.
#[cfg(feature = "cudarc")]
pub(crate) fn wait_through(
    stream: &Stream,
    waits: impl FnOnce(CUstream) -> Result<()>,
) -> Result<()> {
    let _scope = stream.enter()?;
    match stream.with_room(|| stream.core.relay())? {
        Some(relay) => relay.pass_on(waits),
        None => stream.core.enqueue_alone(|it| waits(it.as_raw())),
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("device", &self.device)
            .field("id", &self.core.id())
            .field("raw", &self.as_raw())
            .finish()
    }
}
