//! Relays: streams of ours that make, in an adopted stream's place, the calls that are not safe on it.
//!
//! Driver 580 [loses waits for events](super::lock) on a stream that threads share, and no lock of
//! ours reaches another library. So a relay, which one thread has at a time, takes our waits for events
//! and the calls that would undo theirs. It then raises its counter, and a [sentry](super::sentry) on their
//! stream waits for that.
//!
//! | Rule | Because |
//! |---|---|
//! | The wait that counts is the sentry's, but their stream first waits for the value by `cuStreamWaitValue32`. | The sentry then nearly always ends at once. While it spins it holds a warp, which could starve earlier work that needs every multiprocessor whole. |
//! | A relay with unfinished work serves only the stream that it served last. | That stream waits for the work anyway, and any other would be held up. |
//! | If their stream cannot be made to wait for a relay, the host does, before the operation is stamped. | The stamp is on their stream, and must cover the relay's work. |
//! | An event is queried first, and one of the same driver stream is skipped. | A hand-over costs far more than a query, and a stream may be adopted anew for each call. |

use std::sync::{Arc, Mutex, OnceLock};

use super::StreamCore;
use super::counter::Counter;
use super::sentry::Sentry;
use crate::fence::{Context, Event, Track, outlast};
use crate::support::lock;
use crate::{Error, ErrorKind, Result};

/// A device's relays that no thread has. There are as many as adopted streams have waited at once. The
/// device keeps them, and so their counters, until it has closed.
#[derive(Default)]
pub(crate) struct Relays {
    free: Mutex<Vec<Relay>>,
    sentry: OnceLock<Sentry>,
    /// Held to load the sentry. After a failure the host waits in its place, and only a warm-up tries again.
    loading: Mutex<Option<Error>>,
}

struct Relay {
    stream: StreamCore,
    /// That of the streams it serves, since a graph's kernels take it from the stream that launches them.
    priority: i32,
    /// The stream that it last served.
    served: Arc<Track>,
    /// Made for the first hand-over.
    counter: Option<Counter>,
}

/// A relay that one thread has, for one adopted stream.
pub(crate) struct Lease<'a> {
    /// Missing only during the drop.
    relay: Option<Relay>,
    relays: &'a Relays,
    theirs: &'a StreamCore,
}

impl Relays {
    /// Loads the sentry, unless that has been tried or `theirs` is being captured. No hand-over then has to
    /// wait for the device.
    pub(crate) fn prepare(&self, theirs: &StreamCore) -> Result<()> {
        if self.sentry.get().is_none() {
            let _scope = theirs.context().enter()?;
            // The hand-over that needs it deals with a failure.
            _ = (theirs.refuse_capture()).and_then(|()| self.sentry(&theirs.track.context));
        }
        Ok(())
    }

    /// Loads the sentry, even if that has failed before, and says why it does not load.
    pub(crate) fn warm_up(&self, context: &Arc<Context>) -> Result<()> {
        lock(&self.loading).take();
        self.sentry(context).map(drop)
    }

    fn sentry(&self, context: &Arc<Context>) -> Result<&Sentry> {
        if let Some(sentry) = self.sentry.get() {
            return Ok(sentry);
        }
        let mut failure = lock(&self.loading);
        match (self.sentry.get(), &*failure) {
            (Some(sentry), _) => Ok(sentry),
            (None, Some(error)) => Err(error.clone()),
            (None, None) => match Sentry::load(context) {
                Ok(sentry) => Ok(self.sentry.get_or_init(|| sentry)),
                Err(error) if error.kind() == ErrorKind::OutOfMemory => Err(error),
                Err(error) => Err(failure.insert(error).clone()),
            },
        }
    }

    /// A relay with no work that `theirs` does not wait for anyway.
    pub(super) fn check_out<'a>(&'a self, theirs: &'a StreamCore) -> Result<Lease<'a>> {
        let mut relay = match self.take(|it| Ok(it.served.is_same_stream(&theirs.track)))? {
            Some(relay) => relay,
            None => self.idle_or_new(theirs)?,
        };
        relay.served = theirs.track.clone();
        Ok(Lease {
            relay: Some(relay),
            relays: self,
            theirs,
        })
    }

    fn idle_or_new(&self, theirs: &StreamCore) -> Result<Relay> {
        let priority = theirs.inner.priority()?;
        match self.take(|it| Ok(it.priority == priority && it.stream.inner.query()?))? {
            Some(relay) => Ok(relay),
            None => Ok(Relay {
                stream: StreamCore::create(&theirs.track.context, priority)?,
                priority,
                served: theirs.track.clone(),
                counter: None,
            }),
        }
    }

    fn take(&self, suits: impl Fn(&Relay) -> Result<bool>) -> Result<Option<Relay>> {
        let mut relays = lock(&self.free);
        for index in 0..relays.len() {
            if suits(&relays[index])? {
                return Ok(Some(relays.swap_remove(index)));
            }
        }
        Ok(None)
    }
}

impl Lease<'_> {
    pub(super) fn stream(&self) -> &StreamCore {
        &self.relay.as_ref().expect("a lease has its relay").stream
    }

    /// Makes the relay wait for all that their stream has been given, and returns it for work of its own.
    pub(crate) fn take_over(&self) -> Result<&StreamCore> {
        let here = self.theirs.record(Event::take(&self.theirs.track)?)?;
        // If their capture has just begun, the wait would draw the relay and its counter into it.
        self.theirs.refuse_capture()?;
        self.stream().wait_for(&[here])?;
        Ok(self.stream())
    }

    /// Lets `waits` make the relay wait for events, and hands over unless they have passed.
    #[cfg(feature = "cudarc")]
    pub(crate) fn pass_on(
        self,
        waits: impl FnOnce(crate::sys::driver::CUstream) -> Result<()>,
    ) -> Result<()> {
        waits(self.stream().raw())?;
        match self.stream().inner.query()? {
            false => self.hand_over(),
            // The tool does not count a query as ordering.
            true if crate::support::is_sanitized() => self.stream().inner.synchronize(),
            true => Ok(()),
        }
    }

    /// Orders all that their stream is given from now on behind all that the relay has been given.
    ///
    /// If their stream cannot be made to wait, as on a device that has no waits for values, the host
    /// waits in its place. The relay may have work that no fence covers yet, so that wait gets a second
    /// try, and fails only if the device has faulted.
    pub(crate) fn hand_over(mut self) -> Result<()> {
        let relay = self.relay.as_mut().expect("a lease has its relay");
        (relay.signal(self.relays, self.theirs))
            .or_else(|_| relay.drain())
            .or_else(|_| relay.drain())
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        lock(&self.relays.free).extend(self.relay.take());
    }
}

impl Relay {
    fn signal(&mut self, relays: &Relays, theirs: &StreamCore) -> Result<()> {
        let sentry = relays.sentry(&self.stream.track.context)?;
        let counter = match &mut self.counter {
            Some(counter) => counter,
            none => none.insert(Counter::new(&self.stream.track.context)?),
        };
        counter.order(&self.stream, theirs, sentry)
    }

    fn drain(&self) -> Result<()> {
        // The wait also reports whatever failure ends the queries.
        _ = outlast(|| self.stream.inner.query());
        self.stream.inner.synchronize()
    }
}
