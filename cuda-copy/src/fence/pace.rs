//! Waiting by polling: for what the driver has no wait for, and in place of its own.
//!
//! `cuEventSynchronize` keeps a core busy, and with a blocking event it wakes late. So a blocking call polls,
//! and sleeps between polls once it has waited long.

use std::thread;
use std::time::{Duration, Instant};

use cuda_rt::CuEvent;

use super::Fence;
use crate::Result;
use crate::fence::Context;

/// A wait polls without sleeping for this long.
const SPIN: Duration = Duration::from_micros(200);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// How long to sleep between polls, having waited since `start`: a sixteenth of that time, if any.
pub(super) fn nap(start: Instant) -> Option<Duration> {
    let waited = start.elapsed();
    (waited >= SPIN).then(|| (waited / 16).min(LONGEST_NAP))
}

pub(crate) fn pause(start: Instant) {
    nap(start).map_or_else(thread::yield_now, thread::sleep);
}

/// A blocking call sleeps only once the system's slack in waking it is a small part of its wait.
const BLOCKING_SPIN: Duration = Duration::from_millis(8);

/// The same for a blocking call, which is then less than 2% late.
fn blocking_nap(waited: Duration) -> Option<Duration> {
    (waited >= BLOCKING_SPIN).then(|| (waited / 128).min(LONGEST_NAP))
}

/// Repeats `query` until it says "complete", or fails.
pub(crate) fn outlast(query: impl Fn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !query()? {
        let waited = start.elapsed();
        match blocking_nap(waited) {
            Some(nap) => thread::sleep(nap),
            None if waited >= SPIN => thread::yield_now(),
            None => std::hint::spin_loop(),
        }
    }
    Ok(())
}

/// Blocks until an event of `context`, which the caller keeps, has passed. That ends with the driver's
/// own wait, unless a query has succeeded and that `suffices`.
pub(crate) fn wait_for_event(
    context: &Context,
    event: &CuEvent,
    suffices: impl FnOnce() -> bool,
) -> Result<()> {
    let _scope = context.relax()?;
    // The wait also reports whatever failure ends the queries.
    if outlast(|| event.query()).is_ok() && suffices() {
        return Ok(());
    }
    event.synchronize()
}

/// Blocks until one of `fences` has passed, if there are any. Fails if one has failed.
pub(crate) fn wait_for_any(fences: &[Fence]) -> Result<()> {
    if fences.len() <= 1 {
        return fences.iter().try_for_each(Fence::wait);
    }
    let start = Instant::now();
    loop {
        for fence in fences {
            if fence.is_ready()? {
                return Ok(());
            }
        }
        pause(start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_wait_mostly_sleeps_and_is_never_two_percent_late() {
        // What Linux adds to a sleep, and the CPU time that waking and polling take.
        let (slack, cost) = (Duration::from_micros(60), Duration::from_micros(20));
        let (mut waited, mut busy) = (Duration::ZERO, Duration::ZERO);
        while waited < Duration::from_millis(500) {
            let nap = blocking_nap(waited).map_or(Duration::ZERO, |nap| nap + slack);
            assert!(nap <= waited / 50, "{nap:?} after {waited:?}");
            (waited, busy) = (waited + nap + cost, busy + cost);
        }
        assert!(busy < waited / 10, "{busy:?}");
    }
}
