//! The worker threads, which all queues share.
//!
//! They start on first need, spin briefly between the chunks of a transfer, and otherwise sleep. The
//! caller works too, and waits only for shares that a worker has already begun, so a call finishes
//! even when every worker is busy, or when it is made from a worker.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex, PoisonError, RwLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::cpus;
use crate::support::lock;

/// Seven fill a PCIe 5 link on a quiet host, but where memory is contended an upload needs them all.
const MOST_BY_DEFAULT: usize = 15;
/// Longer than one chunk takes on the link, so that nobody sleeps in the middle of a transfer.
const SPIN: Duration = Duration::from_micros(400);

const PATIENCE: u32 = 4;

static JOBS: RwLock<Vec<Arc<Job>>> = RwLock::new(Vec::new());
/// Counts the jobs ever posted.
static POSTED: AtomicU64 = AtomicU64::new(0);
static STARTED: AtomicUsize = AtomicUsize::new(0);
/// Sleeping workers, with their numbers.
static ASLEEP: Mutex<Vec<(usize, Thread)>> = Mutex::new(Vec::new());

pub(crate) fn default_count() -> usize {
    static COUNT: LazyLock<usize> =
        LazyLock::new(|| (cpus::of_the_process() - 1).min(MOST_BY_DEFAULT));
    *COUNT
}

type Work<'a> = dyn Fn(usize) + Sync + 'a;

struct Job {
    /// Valid until `finished` reaches `shares`.
    work: *const Work<'static>,
    shares: usize,
    /// Workers numbered below this may help, so several callers together use no more than one would.
    workers: usize,
    next: AtomicUsize,
    finished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    caller: Thread,
}

// SAFETY: the closure is `Sync`, and is only ever called through a shared reference.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    fn is_open(&self) -> bool {
        self.next.load(Relaxed) < self.shares
    }

    /// Works until no share is left to begin. Returns whether it finished the job.
    fn help(&self) -> bool {
        let mut last = false;
        loop {
            let index = self.next.fetch_add(1, Relaxed);
            if index >= self.shares {
                return last;
            }
            // SAFETY: this share is not finished, so the caller is still inside `for_each`.
            let work = unsafe { &*self.work };
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(index))) {
                // Dropping a payload runs user code, which might panic in turn.
                std::mem::forget(lock(&self.panic).replace(payload));
            }
            last = self.finished.fetch_add(1, Release) + 1 == self.shares;
        }
    }
}

/// Calls `work` once with each of `0..shares`, on this thread and up to `workers` others. Returns,
/// or resumes a panic of `work`, only when every call has ended.
pub(crate) fn for_each(workers: usize, shares: usize, work: &Work<'_>) {
    let job = Arc::new(Job {
        // SAFETY: only the lifetime changes. Nothing below unwinds or returns before the wait.
        work: unsafe { std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work) },
        shares,
        workers: workers.min(shares.saturating_sub(1)),
        next: AtomicUsize::new(0),
        finished: AtomicUsize::new(0),
        panic: Mutex::new(None),
        caller: thread::current(),
    });
    start(job.workers);
    JOBS.write()
        .unwrap_or_else(PoisonError::into_inner)
        .push(job.clone());
    POSTED.fetch_add(1, SeqCst);
    wake_two(job.workers);

    job.help();
    JOBS.write()
        .unwrap_or_else(PoisonError::into_inner)
        .retain(|other| !Arc::ptr_eq(other, &job));
    let done = || job.finished.load(Acquire) == shares;
    spin_until(done);
    while !done() {
        thread::park();
    }
    let panic = lock(&job.panic).take();
    if let Some(payload) = panic {
        resume_unwind(payload);
    }
}

/// Sees to it that `workers` threads exist, or as many as the system will give.
pub(crate) fn start(workers: usize) {
    while let Ok(number) = STARTED.fetch_update(Relaxed, Relaxed, |started| {
        (started < workers).then_some(started + 1)
    }) {
        if thread::Builder::new()
            .name(format!("cuda-copy-{number}"))
            .spawn(move || run(number))
            .is_err()
        {
            return;
        }
    }
}

/// Each woken worker wakes two more, so that the caller pays for two wake-ups and not for all.
fn wake_two(workers: usize) {
    let woken: smallvec::SmallVec<[_; 2]> = lock(&ASLEEP)
        .extract_if(.., |(number, _)| *number < workers)
        .take(2)
        .collect();
    woken.iter().for_each(|(_, thread)| thread.unpark());
}

fn spin_until(condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < SPIN {
        for _ in 0..64 {
            if condition() {
                return true;
            }
            std::hint::spin_loop();
        }
        thread::yield_now();
    }
    false
}

fn run(number: usize) {
    cpus::use_those_of_the_process();
    // How many more jobs this worker stays up for. One that came too late for a chunk stays for the
    // next, but one that keeps finding nothing goes to sleep.
    let mut patience = PATIENCE;
    let mut just_woken = false;
    loop {
        let seen = POSTED.load(SeqCst);
        let jobs = JOBS.read().unwrap_or_else(PoisonError::into_inner);
        let job = jobs
            .iter()
            .find(|job| number < job.workers && job.is_open())
            .cloned();
        drop(jobs);
        if let Some(job) = job {
            if std::mem::take(&mut just_woken) {
                wake_two(job.workers);
            }
            if job.help() {
                job.caller.unpark();
            }
            patience = PATIENCE;
        } else if patience > 0 && spin_until(|| POSTED.load(Relaxed) != seen) {
            patience -= 1;
        } else {
            sleep_unless_posted(number, seen);
            (patience, just_woken) = (PATIENCE, true);
        }
    }
}

fn sleep_unless_posted(number: usize, seen: u64) {
    let mut asleep = lock(&ASLEEP);
    if POSTED.load(SeqCst) == seen {
        asleep.push((number, thread::current()));
        while asleep.iter().any(|(other, _)| *other == number) {
            drop(asleep);
            thread::park();
            asleep = lock(&ASLEEP);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_share_runs_once_even_from_inside_a_share() {
        let runs: Vec<_> = (0..64).map(|_| AtomicUsize::new(0)).collect();
        for_each(3, 8, &|outer| {
            for_each(3, 8, &|inner| {
                _ = runs[outer * 8 + inner].fetch_add(1, Relaxed)
            })
        });
        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
    }

    #[test]
    fn a_panic_is_resumed_only_after_the_workers_have_left() {
        let (caller, entered, left) = (
            thread::current().id(),
            AtomicUsize::new(0),
            AtomicUsize::new(0),
        );
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for_each(1, 2, &|_| {
                entered.fetch_add(1, SeqCst);
                while entered.load(SeqCst) < 2 {
                    thread::yield_now();
                }
                assert_ne!(thread::current().id(), caller, "the caller's share panics");
                thread::sleep(Duration::from_millis(50));
                left.fetch_add(1, SeqCst);
            });
        }));
        assert!(outcome.is_err());
        assert_eq!(left.load(SeqCst), 1);
    }
}
