//! A driver stream and its timeline, without the device: what the heap holds on to.

mod adopted;
mod counter;
mod lock;
mod relay;
mod sentry;

use std::sync::{Arc, Mutex, RwLock};

use cuda_rt::CuStream;

pub(crate) use self::relay::Relays;
use crate::fence::{Context, Event, Mark, Point, Track};
use crate::support::{capturing, lock};
use crate::sys::driver::CUstream;
use crate::{Error, Result};

/// Callers enter the context once, around several of these methods.
pub(crate) struct StreamCore {
    inner: CuStream,
    lock: RwLock<()>,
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

impl Drop for StreamCore {
    fn drop(&mut self) {
        self.track.close();
    }
}

impl StreamCore {
    pub(crate) fn create(context: &Arc<Context>, priority: i32) -> Result<Self> {
        Ok(Self::wrap(
            context,
            CuStream::with_priority(context, priority)?,
            None,
        ))
    }

    fn wrap(context: &Arc<Context>, inner: CuStream, relays: Option<Arc<Relays>>) -> Self {
        Self {
            inner,
            lock: RwLock::default(),
            track: Track::new(context),
            owned: relays.is_none(),
            relays,
            records: false,
            awaited: Mutex::default(),
        }
    }

    #[inline]
    pub(crate) fn raw(&self) -> CUstream {
        self.inner.as_raw()
    }

    /// For questions and host waits. Work goes through [`enqueue`](Self::enqueue).
    #[inline]
    pub(crate) fn inner(&self) -> &CuStream {
        &self.inner
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.track.timeline.id
    }

    #[inline]
    pub(crate) fn context(&self) -> &Context {
        &self.track.context
    }

    #[inline]
    pub(crate) fn is_legacy(&self) -> bool {
        self.inner.is_legacy()
    }

    /// A captured operation runs later, or many times, or never, so no fence could stand for it.
    #[inline]
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        match self.records || self.inner.is_capturing()? {
            false => Ok(()),
            true => Err(self.is_captured()),
        }
    }

    #[cold]
    fn is_captured(&self) -> Error {
        match self.records {
            true => capturing!(
                "the stream only records calls into a graph, so there is no work to wait for or ask about: make this call on the original stream or queue, before the capture or after a replay"
            ),
            false => capturing!(
                "the stream is being captured into a graph, where fences cannot follow the work: end the capture first, or use another stream"
            ),
        }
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
            let event = mark.event()?;
            self.enqueue_alone(|stream| stream.wait_event(event))?;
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

    /// Marks the end of everything enqueued so far. The timeline's lock keeps that apart from the waits.
    #[inline]
    pub(crate) fn record(&self, event: Event) -> Result<Mark> {
        let record = || self.inner.record(event.inner()?);
        let seq = self.track.timeline.append(record)?;
        Ok(event.recorded_as(seq))
    }
}
