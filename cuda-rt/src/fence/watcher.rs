//! The thread that wakes futures.
//!
//! It polls, because a host function would stall the stream and is skipped after a fault, and
//! because one blocking wait would keep every other future behind it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::sync::lock;
use crate::{Error, ErrorKind, Fence, Result};

/// How long after a new waiter, or a wake-up, the thread polls without sleeping.
const SPIN: Duration = Duration::from_micros(200);
/// After that it sleeps for a sixteenth of the time waited so far, up to this.
const LONGEST_NAP: Duration = Duration::from_millis(1);

struct Inbox {
    thread: Option<Thread>,
    waiters: Vec<Arc<Waiter>>,
}

static INBOX: Mutex<Inbox> = Mutex::new(Inbox {
    thread: None,
    waiters: Vec::new(),
});

pub(super) struct Waiter(Mutex<State>);

enum State {
    Waiting(Fence, Waker),
    Done(Result<()>),
}

impl Waiter {
    pub(super) fn watch(fence: Fence, waker: &Waker) -> Result<Arc<Self>> {
        let waiter = Arc::new(Self(Mutex::new(State::Waiting(fence, waker.clone()))));
        let mut inbox = lock(&INBOX);
        if inbox.thread.is_none() {
            let spawned = thread::Builder::new()
                .name("cuda-rt-waker".into())
                .spawn(run)
                .map_err(|error| {
                    Error::new(
                        ErrorKind::Unavailable,
                        format!("cannot start the thread that wakes futures: {error}"),
                    )
                })?;
            inbox.thread = Some(spawned.thread().clone());
        }
        inbox.waiters.push(waiter.clone());
        inbox.thread.iter().for_each(Thread::unpark);
        Ok(waiter)
    }

    pub(super) fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        // Cloning and dropping a waker run user code, so both happen outside the lock.
        let mut waker = waker.clone();
        let mut state = lock(&self.0);
        match &mut *state {
            State::Waiting(_, old) => {
                std::mem::swap(old, &mut waker);
                Poll::Pending
            }
            State::Done(outcome) => Poll::Ready(outcome.clone()),
        }
    }

    /// Lets go of the fence and the waker on this thread, now.
    pub(super) fn cancel(&self) {
        let old = std::mem::replace(&mut *lock(&self.0), State::Done(Ok(())));
        drop(old);
    }

    /// Wakes the future if its fence has passed or failed. Returns whether it still waits.
    fn check(&self) -> bool {
        let mut state = lock(&self.0);
        let State::Waiting(fence, _) = &*state else {
            return false;
        };
        let outcome = match fence.is_ready() {
            Ok(false) => return true,
            other => other.map(drop),
        };
        if let State::Waiting(fence, waker) = std::mem::replace(&mut *state, State::Done(outcome)) {
            drop(fence);
            drop(state);
            waker.wake();
        }
        false
    }
}

fn run() {
    let mut waiters = Vec::new();
    let mut last_news = Instant::now();
    loop {
        let before = waiters.len();
        waiters.append(&mut lock(&INBOX).waiters);
        let most = waiters.len();
        // A waker that panics must not leave every other future hanging.
        waiters.retain(|waiter| catch_unwind(AssertUnwindSafe(|| waiter.check())).unwrap_or(false));
        if before != most || most != waiters.len() {
            last_news = Instant::now();
        }
        match last_news.elapsed() {
            quiet if quiet < SPIN => thread::yield_now(),
            _ if waiters.is_empty() => thread::park(),
            quiet => thread::park_timeout((quiet / 16).min(LONGEST_NAP)),
        }
    }
}
