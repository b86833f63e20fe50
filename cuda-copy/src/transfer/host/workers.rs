//! The worker threads, which all queues share. They start on first need.

use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use super::board::{Board, Work};
use super::cpus;
use crate::QueueOptions;

/// Seven fill a PCIe 5 link on a quiet host, but where memory is contended an upload needs them all.
const MOST_BY_DEFAULT: usize = 15;

static BOARD: LazyLock<Board> = LazyLock::new(Board::default);
static STARTED: AtomicUsize = AtomicUsize::new(0);

/// The workers for a transfer of `bytes`.
pub(crate) fn count_for(options: &QueueOptions, bytes: usize) -> usize {
    if bytes < options.large_from {
        0
    } else {
        options.workers.unwrap_or_else(default_count)
    }
}

fn default_count() -> usize {
    static COUNT: LazyLock<usize> =
        LazyLock::new(|| (cpus::of_the_process() - 1).min(MOST_BY_DEFAULT));
    *COUNT
}

/// Calls `work` once with each of `0..shares`, on this thread and up to `workers` others. Returns,
/// or resumes a panic of `work`, only when every call has ended. They then `spin` for the next job.
pub(super) fn for_each(workers: usize, shares: usize, spin: Duration, work: &Work<'_>) {
    let workers = workers.min(shares.saturating_sub(1));
    start(workers);
    BOARD.spin_for(spin);
    BOARD.for_each(workers, shares, work);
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

fn run(number: usize) {
    cpus::use_those_of_the_process();
    BOARD.serve(number, || true);
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn every_share_runs_once_even_from_inside_a_share() {
        let runs: Vec<_> = (0..64).map(|_| AtomicUsize::new(0)).collect();
        for_each(3, 8, Duration::ZERO, &|outer| {
            for_each(3, 8, Duration::ZERO, &|inner| {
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
            for_each(1, 2, Duration::ZERO, &|_| {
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
