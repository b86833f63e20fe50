//! Holding a stream, so that the work queued on it cannot run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Keeps the work queued on a stream after it from running, until it is dropped.
///
/// It stands for a kernel that takes as long as the test likes. If the thread that placed it waits
/// for held work, that is reported and the hold ends. Any other thread blocks until the drop.
#[derive(Debug)]
#[must_use = "the stream is released when this is dropped"]
pub struct Hold(pub(crate) Arc<Gate>);

impl Hold {
    /// Lets the thread that placed the hold block on it like any other, for a test that hands the
    /// hold to another thread to drop.
    pub fn allow_waits(self) -> Self {
        self.0.waits_allowed.store(true, Ordering::Release);
        self
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.open();
    }
}

/// The stream's side of a [`Hold`]. It needs no lock, so a hold can be dropped anywhere.
#[derive(Debug)]
pub(crate) struct Gate {
    holder: u64,
    open: AtomicBool,
    waits_allowed: AtomicBool,
}

impl Gate {
    pub fn new(holder: u64) -> Self {
        Self {
            holder,
            open: AtomicBool::new(false),
            waits_allowed: AtomicBool::new(false),
        }
    }

    pub fn open(&self) {
        self.open.store(true, Ordering::Release);
    }

    pub fn is_open(&self) -> bool {
        self.open.load(Ordering::Acquire)
    }

    /// Whether `thread` would be waiting for itself.
    pub fn deadlocks(&self, thread: u64) -> bool {
        self.holder == thread && !self.waits_allowed.load(Ordering::Acquire)
    }
}
