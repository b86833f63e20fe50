//! How eager the workers should be. They spin between jobs, which pays only if the next comes soon.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A transfer that starts within this time of the last work on a large one is part of a run. That
/// covers the wait for a large batch, and the planning of the next.
const RUN: Duration = Duration::from_micros(500);
/// Sleeping workers would come too late to help with a copy of less.
const WORTH_WAKING: usize = 2 << 20;
/// From this size, the link may keep the workers waiting between chunks.
const LONG: usize = 16 << 20;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);
/// Microseconds from the start.
static RUN_ENDS: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waking {
    /// A plain copy leaves the workers asleep, and other work is as `Brief`.
    Alone,
    /// They go back to sleep soon.
    Brief,
    /// They spin long enough to see the next chunk or transfer.
    Steady,
}

impl Waking {
    /// For a large transfer that starts now.
    pub(super) fn of(bytes: usize) -> Self {
        Self::choose(
            bytes,
            (START.elapsed().as_micros() as u64) < RUN_ENDS.load(Relaxed),
        )
    }

    fn choose(bytes: usize, is_in_a_run: bool) -> Self {
        match bytes {
            _ if is_in_a_run => Self::Steady,
            ..WORTH_WAKING => Self::Alone,
            WORTH_WAKING..LONG => Self::Brief,
            _ => Self::Steady,
        }
    }

    /// How long a worker spins for the next job: longer than a chunk takes on the link.
    pub(super) fn spin(self) -> Duration {
        Duration::from_micros(if self == Self::Steady { 400 } else { 60 })
    }

    pub(super) fn note_work() {
        RUN_ENDS.store((START.elapsed() + RUN).as_micros() as u64, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_runs_and_long_transfers_keep_the_workers_up() {
        let sizes = [1 << 20, 4 << 20, 64 << 20];
        assert_eq!(
            sizes.map(|it| Waking::choose(it, false)),
            [Waking::Alone, Waking::Brief, Waking::Steady]
        );
        assert_eq!(
            sizes.map(|it| Waking::choose(it, true)),
            [Waking::Steady; 3]
        );
    }
}
