//! Who holds staging just now, for a transfer that finds no pinned memory at all.
//!
//! A slot that our own code is filling or emptying comes back by itself, so such a transfer waits for
//! it. That cannot deadlock: a thread that holds one never waits in this way, and a slot that is lent
//! to a user's closure does not count.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::support::lock;
use crate::{Device, Error, ErrorKind, Result};

/// Between two looks at the others' slots, which may be waiting for the GPU.
const PAUSE: Duration = Duration::from_micros(50);

/// The counts of a device's queues.
#[derive(Default)]
struct Everyone(Mutex<Vec<Weak<Counts>>>);

thread_local! {
    static HELD_HERE: Cell<usize> = const { Cell::new(0) };
}

/// What has become of all requests for a slot so far.
#[derive(Default)]
struct Counts {
    asked: AtomicU64,
    granted: AtomicU64,
    refused: AtomicU64,
    returned: AtomicU64,
}

impl Counts {
    fn has_no_open_request(&self) -> bool {
        self.granted.load(SeqCst) + self.refused.load(SeqCst) == self.asked.load(SeqCst)
    }
}

/// The holders of one staging's slots.
#[derive(Default)]
pub(crate) struct Holders(Arc<Counts>);

/// One slot of this thread's, from the request on.
pub(crate) struct Holding<'a> {
    counts: &'a Counts,
    is_granted: bool,
    _this_thread: PhantomData<*const ()>,
}

impl Holders {
    /// Makes them known to the other queues of `device`.
    pub(crate) fn enlist(&self, device: &Device) {
        let everyone = device.local_ref::<Everyone>();
        let mut all = lock(&everyone.0);
        if all.len() == all.capacity() {
            all.retain(|counts| counts.strong_count() > 0);
        }
        all.push(Arc::downgrade(&self.0));
    }

    #[inline]
    pub(crate) fn ask(&self) -> Holding<'_> {
        self.0.asked.fetch_add(1, SeqCst);
        HELD_HERE.set(HELD_HERE.get() + 1);
        Holding {
            counts: &self.0,
            is_granted: false,
            _this_thread: PhantomData,
        }
    }
}

impl Holding<'_> {
    #[inline]
    pub(crate) fn granted(mut self) -> Self {
        self.counts.granted.fetch_add(1, SeqCst);
        self.is_granted = true;
        self
    }
}

impl Drop for Holding<'_> {
    #[inline]
    fn drop(&mut self) {
        HELD_HERE.set(HELD_HERE.get() - 1);
        let Counts {
            refused, returned, ..
        } = self.counts;
        (if self.is_granted { returned } else { refused }).fetch_add(1, SeqCst);
    }
}

/// Calls `attempt` until it finds room, or fails though nobody held a slot in the meantime: neither
/// the device's queues that have their own staging, nor those that have the `shared` one.
#[cold]
pub(crate) fn outwaiting<T>(
    device: &Device,
    shared: &Holders,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let enlisted = device.local_ref::<Everyone>();
    let everyone = || {
        let mut all = Vec::from_iter(lock(&enlisted.0).iter().filter_map(Weak::upgrade));
        all.push(shared.0.clone());
        all
    };
    loop {
        let earlier = everyone();
        let returned: u64 = earlier.iter().map(|it| it.returned.load(SeqCst)).sum();
        let outcome = attempt();
        let is_short = |error: &Error| error.kind() == ErrorKind::OutOfMemory;
        if !outcome.as_ref().is_err_and(is_short) || HELD_HERE.get() > 0 {
            return outcome;
        }
        // `earlier` keeps its counts among these. A request with no answer yet may have the memory.
        let all = everyone();
        loop {
            let is_quiet = all.iter().all(|counts| counts.has_no_open_request());
            let granted: u64 = all.iter().map(|it| it.granted.load(SeqCst)).sum();
            if granted == returned && is_quiet {
                return outcome;
            }
            std::thread::sleep(PAUSE);
            if granted != returned {
                break;
            }
        }
    }
}
