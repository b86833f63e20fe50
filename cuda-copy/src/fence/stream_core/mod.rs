//! A driver stream and its timeline, without the device: what the heap holds on to.

mod adopted;
mod counter;
mod lock;
mod relay;
mod sentry;

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

use cuda_rt::error::check;
use cuda_sys::driver::*;

use self::lock::StreamLock;
pub(crate) use self::lock::enqueue;
pub(crate) use self::relay::Relays;
use crate::Result;
use crate::fence::{Context, Event, Handle, Mark, Point, Timeline, Track};
use crate::support::{call, capturing, lock};

/// Apart from the constructors, the methods need the context to be current.
pub(crate) struct StreamCore {
    raw: Handle<CUstream>,
    pub(crate) lock: StreamLock,
    pub(crate) track: Arc<Track>,
    /// A foreign stream may be destroyed once the last `Stream` has gone, so nothing that outlives
    /// a `Stream` may use it.
    pub(crate) owned: bool,
    /// The device's relays, if the stream is not owned.
    relays: Option<Arc<Relays>>,
    /// It is a capture's own, and never runs anything.
    pub(crate) records: bool,
    /// Recent `(stream, seq)` waits, so that a much-read buffer costs one wait and not one a read.
    awaited: Mutex<[(u64, u64); 4]>,
}

impl StreamCore {
    pub(crate) fn create(context: &Arc<Context>, priority: i32) -> Result<Self> {
        let scope = context.enter()?;
        let mut raw = null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING.0;
        // SAFETY: the pointer is to a live local; the driver clamps the priority.
        unsafe {
            call!(
                scope.driver,
                cuStreamCreateWithPriority(&mut raw, flags, priority)
            )
        }?;
        Ok(Self::wrap(context, raw, None))
    }

    fn wrap(context: &Arc<Context>, raw: CUstream, relays: Option<Arc<Relays>>) -> Self {
        let track = Arc::new(Track {
            timeline: Timeline::new(),
            context: context.clone(),
            driver_id: OnceLock::new(),
        });
        Self {
            raw: Handle(raw),
            lock: StreamLock::default(),
            track,
            owned: relays.is_none(),
            relays,
            records: false,
            awaited: Mutex::default(),
        }
    }

    #[inline]
    pub(crate) fn raw(&self) -> CUstream {
        self.raw.0
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.track.timeline.id
    }

    pub(crate) fn context(&self) -> &Context {
        &self.track.context
    }

    pub(crate) fn is_legacy(&self) -> bool {
        self.raw().is_null() || self.raw() == CU_STREAM_LEGACY
    }

    /// A captured operation runs later, or many times, or never, so no fence could stand for it.
    /// Only the legacy stream needs the context to be current for this.
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        if self.records {
            return Err(capturing!(
                "the stream only records calls into a graph, so there is no work to wait for or ask about: make this call on the original stream or queue, before the capture or after a replay"
            ));
        }
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is alive, and the pointer is to a live local.
        match unsafe {
            call!(
                self.context().driver(),
                cuStreamIsCapturing(self.raw(), &mut status)
            )
        } {
            Ok(()) if status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
            Err(error) if !error.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Err(error),
            _ => Err(capturing!(
                "the stream is being captured into a graph, where fences cannot follow the work: end the capture first, or use another stream"
            )),
        }
    }

    /// The stream's priority, after clamping.
    pub(crate) fn priority(&self) -> Result<i32> {
        let (driver, mut priority) = (self.context().driver(), 0);
        // SAFETY: the stream is alive, and the pointer is to a live integer.
        unsafe { call!(driver, cuStreamGetPriority(self.raw(), &mut priority)) }?;
        Ok(priority)
    }

    /// Whether everything enqueued from now on is behind `marks` anyway.
    pub(crate) fn follows(&self, marks: &[Mark]) -> bool {
        !marks.iter().any(|mark| self.must_wait_for(mark))
    }

    /// Orders everything enqueued from now on behind `marks`. On an adopted stream that cannot be made to
    /// wait, the host waits instead.
    pub(crate) fn wait_for(&self, marks: &[Mark]) -> Result<()> {
        if let Some(relays) = &self.relays {
            return self.wait_by_relay(relays, marks);
        }
        for mark in marks.iter().filter(|mark| self.must_wait_for(mark)) {
            let (driver, event) = (self.context().driver(), mark.event()?);
            // SAFETY: the stream is alive, and the mark owns its event.
            unsafe { enqueue!(alone: self, driver, cuStreamWaitEvent(self.raw(), event, 0)) }?;
            self.note_wait(mark);
        }
        Ok(())
    }

    #[inline]
    fn must_wait_for(&self, mark: &Mark) -> bool {
        if self.track.is_same_stream(mark.track()) || mark.has_passed() {
            return false;
        }
        let (stream, seq) = lock(&self.awaited)[(mark.stream() % 4) as usize];
        stream != mark.stream() || seq < mark.seq()
    }

    #[inline]
    fn note_wait(&self, mark: &Mark) {
        lock(&self.awaited)[(mark.stream() % 4) as usize] = (mark.stream(), mark.seq());
        self.track.timeline.skip();
    }

    /// Whether everything enqueued so far has finished. The stream must not be capturing.
    pub(crate) fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        match unsafe { self.context().driver().cuStreamQuery(self.raw()) } {
            Ok(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            status => check("cuStreamQuery", status).map(|()| true),
        }
    }

    /// Blocks until it has.
    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(self.context().driver(), cuStreamSynchronize(self.raw())) }
    }

    /// Marks the end of everything enqueued so far.
    pub(crate) fn record(&self, event: Event) -> Result<Mark> {
        let driver = self.context().driver();
        // SAFETY: the stream is alive, and the event is ours alone.
        let record = || unsafe { enqueue!(self, driver, cuEventRecord(event.raw(), self.raw())) };
        let seq = self.track.timeline.append(record)?;
        Ok(event.recorded_as(seq))
    }
}

impl Drop for StreamCore {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the stream is ours and has no other user. Its queued work still completes.
            self.context()
                .clean_up(|driver| unsafe { call!(driver, cuStreamDestroy_v2(self.raw())) });
        }
    }
}
