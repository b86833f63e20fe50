//! The one routine for running out of memory.
//!
//! It goes from cheap to dear, and tries again after each step:
//!
//! 1. Kept staging and workspaces, spares, retired blocks that have passed, and what the driver's pool has idle.
//! 2. A wait for whichever dropped block passes first, until all have that were dropped before the
//!    request, and all that their owners held. A request that can never fit has failed by now.
//! 3. The same for the frees that this has enqueued.
//! 4. Idle slabs and dropped modules, since giving either back waits for every stream.
//!
//! What is left then is live, or was dropped during the round. If the latter is as much as the request
//! lacks, others have overtaken it: it starts again, and they give way. The first time, any amount
//! counts, since a small block can keep a whole slab, or piece of the driver's pool. Otherwise it fails.
//!
//! Buffers, staging, streams, events, modules, cuBLAS handles, launches, and products that do not read C
//! all come here. For pinned memory, every step covers all devices. At our own cap, only that pool's blocks
//! are looked at.

use std::convert::Infallible;
use std::time::Instant;

use super::block::Kind;
use super::scope::{Scope, View};
use super::{Heap, Request, Source};
use crate::fence::{Point, Points};
use crate::{Error, ErrorKind, Result, Space};

/// Why an attempt failed.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// Our cap has no room.
    Cap,
    /// The driver has none.
    Driver(Error),
    /// It was not for want of memory.
    Failed(Error),
}

impl Refusal {
    pub(super) fn is_shortage(&self) -> bool {
        !matches!(self, Self::Failed(_))
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::OutOfMemory => Self::Driver(error),
            _ => Self::Failed(error),
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Cap => Self::new(ErrorKind::OutOfMemory, "drop buffers or raise the cap"),
            Refusal::Driver(error) | Refusal::Failed(error) => error,
        }
    }
}

/// What the memory is wanted for.
pub(crate) struct Need<'a, S: Source> {
    pub(super) space: Space,
    pub(super) kind: Kind,
    /// Zero where only the driver knows.
    pub(super) size: usize,
    pub(super) stream: Option<&'a S::Stream>,
    /// An owner's drop is user code, so the caller must hold no lock.
    pub(super) drops_owners: bool,
    /// Whether the caller would rather wait than do without.
    may_wait: bool,
}

impl<'a, S: Source> Need<'a, S> {
    /// Something of the driver's or cuBLAS's, in the middle of an operation.
    pub(crate) const WITHIN_WORK: Self = Self {
        drops_owners: false,
        ..Self::OBJECT
    };

    /// A stream or a module.
    pub(crate) const OBJECT: Self = Self::plain(Space::Device, 0);

    /// An allocation that is not the heap's.
    pub(crate) const fn plain(space: Space, size: usize) -> Self {
        Self {
            space,
            kind: Kind::Buffer,
            size,
            stream: None,
            drops_owners: true,
            may_wait: true,
        }
    }

    pub(super) fn block(request: Request, size: usize, stream: &'a S::Stream) -> Self {
        Self {
            kind: request.kind,
            stream: Some(stream),
            drops_owners: request.may_wait,
            may_wait: request.may_wait,
            ..Self::plain(request.space, size)
        }
    }
}

/// How a round ends.
enum End {
    Served,
    Refused,
    Overtaken,
    /// It is now short at the cap and not at the driver, or the other way round.
    Again,
    Failed(Error),
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// One pass through the steps, for one sort of shortage.
struct Round<'a, S: Source> {
    scope: Scope<'a, S>,
    attempt: &'a mut dyn FnMut() -> Result<(), Refusal>,
    refusal: &'a mut Refusal,
    /// From just before the last attempt.
    view: Option<View<S::Point>>,
}

impl<S: Source> Round<'_, S> {
    fn run(&mut self, need: &Need<'_, S>, has_precedence: bool) -> Result<Infallible, End> {
        crate::support::event!(DEBUG, space = %need.space, bytes = need.size, at_cap = self.scope.at_cap, "back-pressure: memory has run out");
        self.scope.empty_caches();
        let (_, at_start) = self.scope.dropped();
        let backlog = self.scope.backlog();
        self.try_again()?;
        if !need.may_wait || self.scope.is_hopeless() {
            return Err(End::Refused);
        }
        self.wait_out(backlog)?;
        while self.scope.awaits_an_owner() {
            self.wait_out(self.scope.backlog())?;
        }
        let (before_frees, _) = self.scope.dropped();
        self.scope.await_driver_calls();
        self.wait_out(self.scope.pending_frees())?;
        let (after_frees, ever) = self.scope.dropped();
        let freed = (self.scope.free_idle_slabs()).and(self.scope.unload_modules());
        self.scope.await_driver_calls();
        self.try_again()?;
        // What was not freed is kept for another try, so the failure matters only if there is still no room.
        freed?;

        self.scope.await_driver_calls();
        // One that a product has put back meanwhile then counts as dropped.
        self.scope.release_workspaces();
        let (_, at_end) = self.scope.dropped();
        let coming = before_frees.max(after_frees.saturating_add(at_end.wrapping_sub(ever)));
        let is_first_upset = at_end != at_start && !has_precedence;
        match need.size > 0 && (is_first_upset || coming >= self.scope.deficit()?) {
            true => Err(End::Overtaken),
            false => Err(End::Refused),
        }
    }

    /// Tries again whenever something comes back, until all of `backlog` has passed.
    fn wait_out(&mut self, mut backlog: Points<S::Point>) -> Result<(), End> {
        let start = Instant::now();
        loop {
            backlog.retain(|end| !end.has_passed());
            self.scope.empty_caches();
            self.try_again()?;
            match &self.view {
                Some(view) if !backlog.is_empty() => self.scope.wait(view, &backlog, start)?,
                _ => return Ok(()),
            }
        }
    }

    fn try_again(&mut self) -> Result<(), End> {
        let view = self.scope.collect()?;
        let has_news = (self.view.as_ref()).is_none_or(|earlier| view.has_news_since(earlier));
        self.view = Some(view);
        if !has_news {
            return Ok(());
        }
        match (self.attempt)() {
            Ok(()) => return Err(End::Served),
            Err(Refusal::Failed(error)) => return Err(End::Failed(error)),
            Err(refusal) => *self.refusal = refusal,
        }
        match self.scope.at_cap == matches!(self.refusal, Refusal::Cap) {
            true => Ok(()),
            false => Err(End::Again),
        }
    }
}

/// Has other requests in a space give way, for as long as it lives.
struct Precedence<'a, S: Source>(&'a Heap<S>, Space);

impl<'a, S: Source> Precedence<'a, S> {
    fn over_others(heap: &'a Heap<S>, need: &Need<'_, S>) -> Self {
        heap.state().account(need.space, Kind::Buffer).overtaken += 1;
        Self(heap, need.space)
    }
}

impl<S: Source> Drop for Precedence<'_, S> {
    fn drop(&mut self) {
        self.0.state().account(self.1, Kind::Buffer).overtaken -= 1;
    }
}

impl<S: Source> Heap<S> {
    /// Calls `attempt` until it succeeds, or until no memory is left to give back. Every driver call
    /// that can run out of memory goes through here.
    ///
    /// `attempt` must change nothing if it fails. It is told whether an earlier one ran short.
    #[inline]
    pub(crate) fn reclaiming<T>(
        &self,
        need: &Need<'_, S>,
        mut attempt: impl FnMut(bool) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let refusal = match attempt(false) {
            Err(refusal) if refusal.is_shortage() => refusal,
            outcome => return outcome,
        };
        let mut made = None;
        let mut again = || attempt(true).map(|value| made = Some(value));
        self.reclaim(need, refusal, &mut again)?;
        Ok(made.expect("an attempt has succeeded"))
    }

    /// As [`reclaiming`](Self::reclaiming), for a driver call.
    #[inline]
    pub(crate) fn retrying<T>(
        &self,
        need: &Need<'_, S>,
        mut call: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        Ok(self.reclaiming(need, |_| Ok(call()?))?)
    }

    #[cold]
    fn reclaim(
        &self,
        need: &Need<'_, S>,
        mut refusal: Refusal,
        attempt: &mut dyn FnMut() -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let mut precedence = None;
        loop {
            let Err(end) = Round {
                scope: Scope::new(self, need, &refusal),
                attempt,
                refusal: &mut refusal,
                view: None,
            }
            .run(need, precedence.is_some());
            match end {
                End::Served => return Ok(()),
                End::Refused => return Err(refusal),
                End::Failed(error) => return Err(Refusal::Failed(error)),
                End::Overtaken => {
                    _ = precedence.get_or_insert_with(|| Precedence::over_others(self, need))
                }
                End::Again => {}
            }
        }
    }
}
