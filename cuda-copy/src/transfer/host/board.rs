//! How callers post jobs and workers find them. It starts no thread, so that loom can check it.
//!
//! Workers spin briefly between the chunks of a transfer, and otherwise sleep. The caller works too,
//! and waits only for shares that a worker has already begun, so a call finishes even when every
//! worker is busy, or when it is made from a worker.

use std::any::Any;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, LockResult, PoisonError};
use std::time::Duration;
#[cfg(not(all(test, loom)))]
use std::{sync, thread};

#[cfg(all(test, loom))]
use loom::{sync, thread};

use self::sync::atomic::{AtomicU64, AtomicUsize};
use self::sync::{Mutex, RwLock};
use self::thread::Thread;

/// How many more jobs a worker stays up for. One that came too late for a chunk stays for the next,
/// but one that keeps finding nothing goes to sleep.
const PATIENCE: u32 = 4;
/// Longer than a share of a copy takes.
const CALLER_SPIN: Duration = Duration::from_micros(400);

fn unpoisoned<T>(guard: LockResult<T>) -> T {
    guard.unwrap_or_else(PoisonError::into_inner)
}

pub(crate) type Work<'a> = dyn Fn(usize) + Sync + 'a;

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
                std::mem::forget(unpoisoned(self.panic.lock()).replace(payload));
            }
            last = self.finished.fetch_add(1, Release) + 1 == self.shares;
        }
    }
}

/// On cache lines of its own, so that the threads which poll it are not disturbed by a neighbour's writes.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

impl<T> Deref for Apart<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[derive(Default)]
pub(super) struct Board {
    jobs: Apart<RwLock<Vec<Arc<Job>>>>,
    /// Counts the jobs ever posted.
    posted: Apart<AtomicU64>,
    /// The microseconds for which a worker spins before it sleeps. Nothing is ordered by it.
    spin: Apart<std::sync::atomic::AtomicU64>,
    /// Sleeping workers, with their numbers.
    asleep: Mutex<Vec<(usize, Thread)>>,
}

impl Board {
    pub(super) fn spin_for(&self, time: Duration) {
        if self.spin() != time {
            self.spin.store(time.as_micros() as u64, Relaxed);
        }
    }

    fn spin(&self) -> Duration {
        Duration::from_micros(self.spin.load(Relaxed))
    }

    /// Calls `work` once with each of `0..shares`, on this thread and on the workers numbered below
    /// `workers`. Returns, or resumes a panic of `work`, only when every call has ended.
    pub(super) fn for_each(&self, workers: usize, shares: usize, work: &Work<'_>) {
        let job = Arc::new(Job {
            // SAFETY: only the lifetime changes. Nothing below unwinds or returns before the wait.
            work: unsafe { std::mem::transmute::<*const Work<'_>, *const Work<'static>>(work) },
            shares,
            workers,
            next: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
            panic: Mutex::new(None),
            caller: thread::current(),
        });
        unpoisoned(self.jobs.write()).push(job.clone());
        self.posted.fetch_add(1, SeqCst);
        self.wake_two(workers);

        job.help();
        unpoisoned(self.jobs.write()).retain(|other| !Arc::ptr_eq(other, &job));
        let done = || job.finished.load(Acquire) == shares;
        spin_until(CALLER_SPIN, done);
        while !done() {
            thread::park();
        }
        let panic = unpoisoned(job.panic.lock()).take();
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
    }

    /// The life of worker `number`, for as long as it `goes_on`.
    pub(super) fn serve(&self, number: usize, goes_on: impl Fn() -> bool) {
        let (mut patience, mut just_woken) = (PATIENCE, false);
        while goes_on() {
            let seen = self.posted.load(SeqCst);
            let jobs = unpoisoned(self.jobs.read());
            let job = (jobs.iter()).find(|job| number < job.workers && job.is_open());
            let job = job.cloned();
            drop(jobs);
            if let Some(job) = job {
                if std::mem::take(&mut just_woken) {
                    self.wake_two(job.workers);
                }
                if job.help() {
                    job.caller.unpark();
                }
                patience = PATIENCE;
            } else if patience > 0 && spin_until(self.spin(), || self.posted.load(Relaxed) != seen)
            {
                patience -= 1;
            } else {
                self.sleep_unless_posted(number, seen);
                (patience, just_woken) = (PATIENCE, true);
            }
        }
    }

    /// Each woken worker wakes two more, so that the caller pays for two wake-ups and not for all.
    fn wake_two(&self, workers: usize) {
        let woken: smallvec::SmallVec<[_; 2]> = unpoisoned(self.asleep.lock())
            .extract_if(.., |(number, _)| *number < workers)
            .take(2)
            .collect();
        woken.iter().for_each(|(_, thread)| thread.unpark());
    }

    fn sleep_unless_posted(&self, number: usize, seen: u64) {
        let mut asleep = unpoisoned(self.asleep.lock());
        if self.posted.load(SeqCst) == seen {
            asleep.push((number, thread::current()));
            while asleep.iter().any(|(other, _)| *other == number) {
                drop(asleep);
                thread::park();
                asleep = unpoisoned(self.asleep.lock());
            }
        }
    }
}

#[cfg(not(all(test, loom)))]
fn spin_until(limit: Duration, condition: impl Fn() -> bool) -> bool {
    let start = std::time::Instant::now();
    while start.elapsed() < limit {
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

/// Loom puts the one look at every possible moment.
#[cfg(all(test, loom))]
fn spin_until(_: Duration, condition: impl Fn() -> bool) -> bool {
    condition()
}

#[cfg(all(test, loom))]
mod loom_models {
    use loom::cell::UnsafeCell;
    use loom::sync::Notify;

    use super::*;

    /// What a share writes. Loom fails the model if that is not ordered before the caller's read.
    #[derive(Default)]
    struct Cells([UnsafeCell<u32>; 2]);

    // SAFETY: loom checks every access.
    unsafe impl Sync for Cells {}

    impl Cells {
        fn bump(&self, index: usize) {
            // SAFETY: as above.
            self.0[index].with_mut(|cell| unsafe { *cell += 1 });
        }

        fn counts(&self) -> [u32; 2] {
            // SAFETY: as above.
            self.0.each_ref().map(|it| it.with(|cell| unsafe { *cell }))
        }
    }

    /// Runs `body` beside a worker, in every interleaving with up to so many preemptions.
    fn with_a_worker(preemptions: usize, body: fn(&Arc<Board>)) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(preemptions);
        model.check(move || {
            let (board, open) = (Arc::new(Board::default()), Arc::new(Mutex::new(true)));
            let (its_board, its_open) = (board.clone(), open.clone());
            let worker = thread::spawn(move || its_board.serve(0, || *its_open.lock().unwrap()));
            body(&board);
            *open.lock().unwrap() = false;
            // A worker that has seen this post, and not the end, sleeps until the next.
            while Arc::strong_count(&open) > 1 {
                board.for_each(1, 0, &|_| {});
                thread::yield_now();
            }
            drop(worker);
        });
    }

    fn run_a_job(board: &Arc<Board>) {
        let cells = Cells::default();
        board.for_each(1, 2, &|index| cells.bump(index));
        assert_eq!(cells.counts(), [1, 1]);
    }

    #[test]
    fn each_share_runs_once_and_before_the_call_returns() {
        with_a_worker(4, run_a_job);
    }

    #[test]
    fn a_share_may_post_a_job_of_its_own() {
        with_a_worker(2, |board| board.for_each(1, 2, &|_| run_a_job(board)));
    }

    #[test]
    fn a_worker_that_is_falling_asleep_is_not_missed() {
        with_a_worker(4, |board| {
            let (second_began, began) = (Notify::new(), Mutex::new(false));
            board.for_each(1, 2, &|index| {
                if index == 1 {
                    *began.lock().unwrap() = true;
                    return second_began.notify();
                }
                while !*began.lock().unwrap() {
                    second_began.wait();
                }
            });
        });
    }
}
