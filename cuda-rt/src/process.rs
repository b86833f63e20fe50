//! The process around us: its forks, and its exit while other threads are inside cuBLAS.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

/// How long an exit waits for calls of cuBLAS, which may be behind a kernel that never ends.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long other threads stand aside for an exit. A later handler may be joining one of them.
const GRACE: Duration = Duration::from_secs(5);

static FORKS: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static EXIT_BEGAN: OnceLock<Instant> = OnceLock::new();
/// The threads that may be inside cuBLAS, and how often one has left it.
static INSIDE: AtomicUsize = AtomicUsize::new(0);
static VISITS: AtomicU64 = AtomicU64::new(0);

// With no destructors, these stay usable in an exit handler.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static RUNS_THE_EXIT: Cell<bool> = const { Cell::new(false) };
}

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

/// Puts our exit handler ahead of all that are registered so far, which tear the libraries down. If that
/// fails, there is only the old order.
fn precede_teardown() {
    atexit(on_exit);
}

extern "C" fn on_exit() {
    RUNS_THE_EXIT.set(true);
    let began = EXIT_BEGAN.get_or_init(Instant::now);
    IS_EXITING.store(true, SeqCst);
    while INSIDE.load(SeqCst) > DEPTH.get().min(1) && began.elapsed() < PATIENCE {
        thread::sleep(Duration::from_micros(100));
    }
}

/// Gives an exit the time to end the process, so that this thread need not report it.
#[cold]
fn stand_aside() {
    if let Some(began) = EXIT_BEGAN.get() {
        thread::sleep(GRACE.saturating_sub(began.elapsed()));
    }
}

/// Makes an exit wait for this thread until [`leave_cublas`], unless one has begun. Returns whether it will.
#[inline]
pub(crate) fn enter_cublas() -> bool {
    if DEPTH.get() == 0 {
        if VISITS.load(Relaxed) == 0 {
            precede_teardown();
        }
        // Either this sees the exit, or the exit sees this.
        INSIDE.fetch_add(1, SeqCst);
        if IS_EXITING.load(SeqCst) && !RUNS_THE_EXIT.get() {
            INSIDE.fetch_sub(1, SeqCst);
            stand_aside();
            return false;
        }
    }
    DEPTH.set(DEPTH.get() + 1);
    true
}

#[inline]
pub(crate) fn leave_cublas() {
    DEPTH.set(DEPTH.get() - 1);
    if DEPTH.get() == 0 {
        // cuBLAS registers more of its own handlers as its parts are first used.
        if (VISITS.fetch_add(1, Relaxed) + 1).is_power_of_two() {
            precede_teardown();
        }
        INSIDE.fetch_sub(1, SeqCst);
    }
}

/// A number that changes in the child of a fork, once forks are [watched](watch_forks).
#[inline]
pub(crate) fn generation() -> usize {
    FORKS.load(Relaxed)
}

pub(crate) fn watch_forks() {
    #[cfg(target_os = "linux")]
    {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
            INSIDE.store(DEPTH.get().min(1), SeqCst);
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler takes no lock and allocates nothing. Without it, the driver still refuses
        // the child.
        ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
}
