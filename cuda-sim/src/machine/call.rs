//! The machine's lock, as one call holds it.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;

use super::state::Caller;
use super::{Machine, State};

thread_local! {
    /// The machine that this thread has locked.
    static LOCKED: Cell<*const Machine> = const { Cell::new(std::ptr::null()) };
    static THREAD: Cell<u64> = const { Cell::new(0) };
}

/// A number for this thread. It has no destructor, so calls work while a thread is exiting.
fn this_thread() -> u64 {
    static THREADS: AtomicU64 = AtomicU64::new(1);
    if THREAD.get() == 0 {
        THREAD.set(THREADS.fetch_add(1, Ordering::Relaxed));
    }
    THREAD.get()
}

/// The locked [`State`]. Only its own methods can wait, and so let other threads in.
pub struct Call<'a> {
    machine: &'a Machine,
    /// `None` only within [`Call::pause`].
    guard: Option<MutexGuard<'a, State>>,
    outer: *const Machine,
}

impl Machine {
    /// Locks the machine, or gives `None` to a kernel or host function that it is running.
    pub fn lock(&self) -> Option<Call<'_>> {
        let outer = LOCKED.replace(self);
        if std::ptr::eq(outer, self) {
            return None;
        }
        let mut call = Call {
            machine: self,
            guard: Some(self.guard()),
            outer,
        };
        call.caller = Caller {
            name: "",
            index: call.calls,
            thread: this_thread(),
        };
        Some(call)
    }

    fn guard(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Call<'_> {
    /// Lets other threads in for a moment. Waiters poll, because a stream can be released by a
    /// plain store to pinned memory, which notifies nobody.
    pub(super) fn pause(&mut self) {
        let caller = self.caller;
        self.blocked_threads += 1;
        self.guard = None;
        std::thread::sleep(Duration::from_micros(200));
        self.guard = Some(self.machine.guard());
        self.blocked_threads -= 1;
        self.caller = caller;
    }
}

impl Deref for Call<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.guard
            .as_ref()
            .expect("the lock is held outside `pause`")
    }
}

impl DerefMut for Call<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.guard
            .as_mut()
            .expect("the lock is held outside `pause`")
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        LOCKED.set(self.outer);
    }
}
