//! One recorded event: the unit that fences and ledgers are made of.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use cuda_rt::CuEvent;

use super::{outlast, wait_for_event};
use crate::Result;
use crate::fence::{Context, Point, Points, Timeline};
use crate::support::{capturing, lock};

pub(crate) type Marks = Points<Mark>;

/// A stream keeps so many events for itself. In a steady run of calls, each frees about as many as it takes.
const IDLE_EVENTS: usize = 16;

/// What marks need to know of their stream. It may outlive the stream itself.
pub(crate) struct Track {
    pub(crate) timeline: Timeline,
    pub(crate) context: Arc<Context>,
    /// Which stream of its context an adopted one is, if that is known.
    pub(crate) driver_id: OnceLock<u64>,
    /// Records that no mark has, so that the next need no allocation. They hold the track, so the list is
    /// [closed](Self::close) with the stream.
    idle: Mutex<Option<Vec<Arc<Record>>>>,
}

impl Track {
    pub(super) fn new(context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            timeline: Timeline::new(),
            context: context.clone(),
            driver_id: OnceLock::new(),
            idle: Mutex::new(Some(Vec::new())),
        })
    }

    pub(super) fn close(&self) {
        let idle = lock(&self.idle).take();
        drop(idle);
    }

    /// Whether the two are known to be of one driver stream, which may have been adopted twice.
    #[inline]
    pub(crate) fn is_same_stream(&self, other: &Self) -> bool {
        let is_other = |id| other.driver_id.get() == Some(id);
        self.timeline.id == other.timeline.id
            || self.driver_id.get().is_some_and(is_other)
                && self.context.same_device(&other.context)
    }
}

/// An event, and where it was last recorded. Its event goes back to the context when it is dropped.
struct Record {
    track: Arc<Track>,
    /// Missing in the mark of captured work.
    event: Option<CuEvent>,
    /// Set before any other thread has the record.
    seq: AtomicU64,
    /// Whether it is for the end of work that is ours or cuBLAS's, on a stream that we made.
    ends_our_work: bool,
}

impl Drop for Record {
    fn drop(&mut self) {
        if let Some(event) = self.event.take() {
            self.track.context.return_event(event);
        }
    }
}

/// An event that is yet to be recorded.
pub(crate) struct Event(Mark);

impl Event {
    /// One for the end of any work.
    pub(crate) fn take(track: &Arc<Track>) -> Result<Self> {
        Self::take_for(track, false)
    }

    #[inline]
    pub(crate) fn take_for(track: &Arc<Track>, is_our_work: bool) -> Result<Self> {
        let idle = lock(&track.idle).as_mut().and_then(Vec::pop);
        // The mark that left it there may not have let go yet.
        if let Some(mut idle) = idle
            && let Some(record) = Arc::get_mut(&mut idle)
        {
            record.ends_our_work = is_our_work;
            return Ok(Self(Mark(idle)));
        }
        let event = track.context.take_event()?;
        Ok(Self(Mark::new(track, Some(event), is_our_work)))
    }

    #[inline]
    pub(crate) fn inner(&self) -> Result<&CuEvent> {
        self.0.event()
    }

    /// Turns the event into the mark of point `seq`, where it has just been recorded.
    #[inline]
    pub(crate) fn recorded_as(self, seq: u64) -> Mark {
        self.0.0.seq.store(seq, Relaxed);
        self.0
    }
}

/// A point in one stream. It owns its event until its last clone goes.
#[derive(Clone)]
pub(crate) struct Mark(Arc<Record>);

impl Drop for Mark {
    #[inline]
    fn drop(&mut self) {
        // If the last two go at once, the record is merely not kept.
        if Arc::strong_count(&self.0) == 1 {
            self.keep_record();
        }
    }
}

impl Point for Mark {
    #[inline]
    fn timeline(&self) -> &Timeline {
        &self.0.track.timeline
    }

    #[inline]
    fn seq(&self) -> u64 {
        self.0.seq.load(Relaxed)
    }
}

impl Mark {
    fn new(track: &Arc<Track>, event: Option<CuEvent>, ends_our_work: bool) -> Self {
        Self(Arc::new(Record {
            track: track.clone(),
            event,
            seq: AtomicU64::new(1),
            ends_our_work,
        }))
    }

    /// The end of work that went into a graph. It has no event, and never passes.
    pub(crate) fn in_graph(track: &Arc<Track>) -> Self {
        Self::new(track, None, false)
    }

    fn keep_record(&self) {
        if let Some(idle) = &mut *lock(&self.0.track.idle)
            && idle.len() < IDLE_EVENTS
            && self.0.event.is_some()
        {
            idle.push(self.0.clone());
        }
    }

    #[inline]
    pub(crate) fn event(&self) -> Result<&CuEvent> {
        self.0.event.as_ref().ok_or_else(|| capturing!("the fence is of a call that was captured, and did not run: use the fence of a replay"))
    }

    #[inline]
    pub(crate) fn track(&self) -> &Track {
        &self.0.track
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.track.context
    }

    /// Whether a query that has succeeded can do without the driver's wait, which adds 4% to a small
    /// transfer, and more to a kernel. Only the wait is promised to print what kernels have written, so none
    /// of a user's may lie between the last point that passed and this one. compute-sanitizer counts only
    /// the wait as ordering.
    fn query_suffices(&self) -> bool {
        self.0.ends_our_work
            && self.timeline().has_reached(self.seq() - 1)
            && !crate::support::is_sanitized()
    }

    /// Whether the point has passed. Only success passes.
    pub(crate) fn poll(&self) -> Result<bool> {
        if self.has_passed() {
            return Ok(true);
        }
        let (_scope, event) = (self.context().relax()?, self.event()?);
        if !event.query()? {
            return Ok(false);
        }
        if !self.query_suffices() {
            event.synchronize()?;
        }
        self.timeline().advance(self.seq());
        Ok(true)
    }

    /// Notes it if the point has passed. A failure will be met again by whoever needs the mark.
    pub(crate) fn look(&self) {
        _ = self.poll();
    }

    pub(crate) fn wait(&self) -> Result<()> {
        if !self.has_passed() {
            wait_for_event(self.context(), self.event()?, || self.query_suffices())?;
            self.timeline().advance(self.seq());
        }
        Ok(())
    }

    /// As [`wait`](Self::wait), for the end of brief work of ours, which may come straight after one of `earlier`.
    ///
    /// The driver takes over a microsecond to say that work is complete, by a query or by its wait. So this polls
    /// the earlier mark, whose answer comes while the brief work runs, and leaves only that work to the driver's wait.
    /// That wait spins, also if the work is held up, as a copy is behind another stream's in its engine.
    pub(crate) fn wait_behind(&self, earlier: &[Self]) -> Result<()> {
        let is_just_ahead = |it: &&Self| self.covers(it) && it.seq() + 1 == self.seq();
        let ahead = earlier.iter().find(is_just_ahead);
        let Some(ahead) = ahead.filter(|_| self.0.ends_our_work) else {
            return self.wait();
        };
        let (_scope, ahead) = (self.context().relax()?, ahead.event()?);
        // The wait also reports whatever failure ends the queries.
        _ = outlast(|| ahead.query());
        self.event()?.synchronize()?;
        self.timeline().advance(self.seq());
        Ok(())
    }
}
