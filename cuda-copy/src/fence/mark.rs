//! One recorded event: the unit that fences and ledgers are made of.

use std::sync::{Arc, OnceLock};

use cuda_rt::CuEvent;

use super::wait_for_event;
use crate::Result;
use crate::fence::{Context, Point, Points, Timeline};
use crate::support::capturing;

pub(crate) type Marks = Points<Mark>;

/// What marks need to know of their stream. It may outlive the stream itself.
pub(crate) struct Track {
    pub(crate) timeline: Timeline,
    pub(crate) context: Arc<Context>,
    /// Which stream of its context an adopted one is, if that is known.
    pub(crate) driver_id: OnceLock<u64>,
}

impl Track {
    /// Whether the two are known to be of one driver stream, which may have been adopted twice.
    #[inline]
    pub(crate) fn is_same_stream(&self, other: &Self) -> bool {
        let is_other = |id| other.driver_id.get() == Some(id);
        self.timeline.id == other.timeline.id
            || self.driver_id.get().is_some_and(is_other)
                && self.context.same_device(&other.context)
    }
}

/// An event that has been taken from the pool, and goes back when dropped.
pub(crate) struct Event {
    track: Arc<Track>,
    /// Missing in the mark of captured work.
    inner: Option<CuEvent>,
    /// Whether it is for the end of work that is ours or cuBLAS's, on a stream that we made.
    pub(crate) ends_our_work: bool,
}

impl Event {
    pub(crate) fn take(track: &Arc<Track>) -> Result<Self> {
        Ok(Self {
            inner: Some(track.context.take_event()?),
            track: track.clone(),
            ends_our_work: false,
        })
    }

    #[inline]
    pub(crate) fn inner(&self) -> Result<&CuEvent> {
        self.inner.as_ref().ok_or_else(|| capturing!("the fence is of a call that was captured, and did not run: use the fence of a replay"))
    }

    /// Turns the event into the mark of point `seq`, where it has just been recorded.
    pub(crate) fn recorded_as(self, seq: u64) -> Mark {
        Mark(Arc::new((self, seq)))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(event) = self.inner.take() {
            self.track.context.return_event(event);
        }
    }
}

/// A point in one stream. It owns its event until its last clone goes.
#[derive(Clone)]
pub(crate) struct Mark(Arc<(Event, u64)>);

impl Point for Mark {
    #[inline]
    fn timeline(&self) -> &Timeline {
        &self.0.0.track.timeline
    }

    #[inline]
    fn seq(&self) -> u64 {
        self.0.1
    }
}

impl Mark {
    /// The end of work that went into a graph. It has no event, and never passes.
    pub(crate) fn in_graph(track: &Arc<Track>) -> Self {
        Event {
            track: track.clone(),
            inner: None,
            ends_our_work: false,
        }
        .recorded_as(1)
    }

    #[inline]
    pub(crate) fn event(&self) -> Result<&CuEvent> {
        self.0.0.inner()
    }

    #[inline]
    pub(crate) fn track(&self) -> &Track {
        &self.0.0.track
    }

    pub(crate) fn context(&self) -> &Context {
        &self.0.0.track.context
    }

    /// Whether a query that has succeeded can do without the driver's wait, which adds 4% to a small
    /// transfer, and more to a kernel. Only the wait is promised to print what kernels have written, so none
    /// of a user's may lie between the last point that passed and this one. compute-sanitizer counts only
    /// the wait as ordering.
    fn query_suffices(&self) -> bool {
        self.0.0.ends_our_work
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

    pub(crate) fn wait(&self) -> Result<()> {
        if !self.has_passed() {
            wait_for_event(self.context(), self.event()?, || self.query_suffices())?;
            self.timeline().advance(self.seq());
        }
        Ok(())
    }
}
