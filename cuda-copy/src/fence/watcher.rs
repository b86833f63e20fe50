//! The thread that wakes futures.
//!
//! It polls, because a host function would stall the stream and is skipped after a fault, and
//! because one blocking wait would keep every other future behind it. A stream's points pass in order,
//! so it polls only the earliest that is awaited on each.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use super::Mark;
use super::pace::nap;
use crate::fence::Point;
use crate::support::lock;
use crate::{Error, ErrorKind, Fence, Result};

/// A stream's turn ends after so many wake-ups, so that a crowd on one delays no other.
const TURN: usize = 64;

/// The stream and the point that a waiter is at, and its address.
type Place = (u64, u64, usize);

struct Watched {
    thread: Option<Thread>,
    waiters: BTreeMap<Place, Arc<Waiter>>,
    has_news: bool,
}

static WATCHED: Mutex<Watched> = Mutex::new(Watched {
    thread: None,
    waiters: BTreeMap::new(),
    has_news: false,
});

pub(super) struct Waiter(Mutex<State>);

enum State {
    /// The waiter is listed at that place.
    Waiting(Fence, Waker, Place),
    Done(Result<()>),
}

impl Waiter {
    pub(super) fn watch(fence: Fence, waker: &Waker) -> Result<Arc<Self>> {
        let (waiter, waker) = (
            Arc::new(Self(Mutex::new(State::Done(Ok(()))))),
            waker.clone(),
        );
        let place = waiter.place_at(fence.0.first());
        *lock(&waiter.0) = State::Waiting(fence, waker, place);
        let mut watched = lock(&WATCHED);
        if watched.thread.is_none() {
            let spawned = thread::Builder::new()
                .name("cuda-copy-waker".into())
                .spawn(run)
                .map_err(|error| {
                    Error::new(
                        ErrorKind::Unavailable,
                        format!("cannot start the thread that wakes futures: {error}"),
                    )
                })?;
            watched.thread = Some(spawned.thread().clone());
        }
        watched.waiters.insert(place, waiter.clone());
        watched.has_news = true;
        watched.thread.iter().for_each(Thread::unpark);
        Ok(waiter)
    }

    fn place_at(&self, mark: Option<&Mark>) -> Place {
        let (stream, seq) = mark.map_or((0, 0), |it| (it.stream(), it.seq()));
        (stream, seq, std::ptr::from_ref(self).addr())
    }

    pub(super) fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        // Cloning and dropping a waker run user code, so both happen outside the lock.
        let mut waker = waker.clone();
        let mut state = lock(&self.0);
        match &mut *state {
            State::Waiting(_, old, _) => {
                std::mem::swap(old, &mut waker);
                Poll::Pending
            }
            State::Done(outcome) => Poll::Ready(outcome.clone()),
        }
    }

    /// Lets go of the fence and the waker on this thread, now.
    pub(super) fn cancel(&self) {
        let old = std::mem::replace(&mut *lock(&self.0), State::Done(Ok(())));
        if let State::Waiting(.., place) = &old {
            lock(&WATCHED).waiters.remove(place);
        }
    }

    /// Moves the waiter on to the first point of its fence that has not passed, or wakes the future if
    /// there is none or one has failed. Returns whether it has left its place.
    fn advance(self: &Arc<Self>) -> bool {
        let mut state = lock(&self.0);
        let State::Waiting(fence, _, place) = &mut *state else {
            return true;
        };
        let pending = |mark| {
            Mark::poll(mark)
                .map(|passed| (!passed).then_some(mark))
                .transpose()
        };
        let next = fence.0.iter().find_map(pending).transpose();
        let next = next.map(|mark| mark.is_some().then(|| self.place_at(mark)));
        if next.as_ref().is_ok_and(|next| *next == Some(*place)) {
            return false;
        }
        let mut watched = lock(&WATCHED);
        watched.waiters.remove(place);
        watched.has_news = true;
        if let Ok(Some(next)) = next {
            *place = next;
            watched.waiters.insert(next, self.clone());
            return true;
        }
        drop(watched);
        if let State::Waiting(fence, waker, _) =
            std::mem::replace(&mut *state, State::Done(next.map(drop)))
        {
            drop(fence);
            drop(state);
            waker.wake();
        }
        true
    }
}

/// The first waiter on the first stream from `stream` on, with that stream.
fn first_from(stream: u64) -> Option<(u64, Arc<Waiter>)> {
    let watched = lock(&WATCHED);
    let (place, waiter) = watched.waiters.range((stream, 0, 0)..).next()?;
    Some((place.0, waiter.clone()))
}

fn run() {
    let mut last_news = Instant::now();
    loop {
        let (mut from, mut moved) = (0, 0);
        while let Some((stream, waiter)) = first_from(from) {
            // A waker that panics must not leave every other future hanging, nor must its payload's drop.
            let has_moved =
                catch_unwind(AssertUnwindSafe(|| waiter.advance())).unwrap_or_else(|payload| {
                    _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
                    true
                });
            (from, moved) = if has_moved && moved < TURN {
                (stream, moved + 1)
            } else {
                (stream + 1, 0)
            };
        }
        let mut watched = lock(&WATCHED);
        if std::mem::take(&mut watched.has_news) {
            last_news = Instant::now();
        }
        let is_idle = watched.waiters.is_empty();
        drop(watched);
        match nap(last_news) {
            None => thread::yield_now(),
            Some(_) if is_idle => thread::park(),
            Some(nap) => thread::park_timeout(nap),
        }
    }
}
