//! The fence bookkeeping: which work each allocation must still wait for.
//!
//! There are no driver calls here, so that loom can check it.

#[cfg(all(test, loom))]
use loom::sync::{Mutex, MutexGuard, atomic::AtomicU64};
use std::sync::PoisonError;
use std::sync::atomic::Ordering;
#[cfg(not(all(test, loom)))]
use std::sync::{Mutex, MutexGuard, atomic::AtomicU64};

use smallvec::SmallVec;

use crate::{Error, Result};

#[cfg(test)]
mod tests;

/// A ledger longer than this has its oldest entries polled.
const SHORT: usize = 4;
/// No timeline has this id.
const NO_STREAM: u64 = 0;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One stream's progress. Its points are numbered from 1 in the order they were recorded.
pub(crate) struct Timeline {
    /// Never reused, unlike the driver's handles, and never [`NO_STREAM`].
    pub(crate) id: u64,
    recorded: Mutex<u64>,
    passed: AtomicU64,
}

impl Timeline {
    pub(crate) fn new() -> Self {
        static NEXT_ID: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self {
            id,
            recorded: Mutex::new(0),
            passed: AtomicU64::new(0),
        }
    }

    /// Runs `record` and numbers it under one lock, so that numbers follow stream order.
    pub(crate) fn append(&self, record: impl FnOnce() -> Result<()>) -> Result<u64> {
        let mut recorded = lock(&self.recorded);
        record()?;
        *recorded += 1;
        Ok(*recorded)
    }

    pub(crate) fn newest(&self) -> u64 {
        *lock(&self.recorded)
    }

    /// Notes that point `seq`, and so every earlier one, was seen to succeed.
    pub(crate) fn advance(&self, seq: u64) {
        // Not `fetch_max`: the thread sanitizer cannot see its ordering, and reports false races.
        let raise = |passed| (passed < seq).then_some(seq);
        _ = (self.passed).fetch_update(Ordering::Release, Ordering::Relaxed, raise);
    }
}

/// A point on a timeline.
pub(crate) trait Point: Clone {
    fn timeline(&self) -> &Timeline;
    fn seq(&self) -> u64;

    fn stream(&self) -> u64 {
        self.timeline().id
    }

    /// Whether somebody has already seen this point pass.
    fn has_passed(&self) -> bool {
        self.timeline().passed.load(Ordering::Acquire) >= self.seq()
    }

    /// Whether reaching `self` implies having reached `other`.
    fn covers(&self, other: &Self) -> bool {
        self.stream() == other.stream() && self.seq() >= other.seq()
    }
}

/// Points, at most one for each stream.
pub(crate) type Points<P> = SmallVec<[P; 2]>;

/// Adds `point` to `points`, keeping the newer where its stream is there already.
pub(crate) fn merge<P: Point>(points: &mut Points<P>, point: &P) {
    match points
        .iter_mut()
        .find(|other| other.stream() == point.stream())
    {
        Some(other) if other.covers(point) => {}
        Some(other) => *other = point.clone(),
        None => points.push(point.clone()),
    }
}

/// How an operation uses memory. A write may also read, so it is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    Read,
    Write,
}

/// An allocation's newest read and newest write on each stream.
pub(crate) struct Ledger<P>(Mutex<State<P>>);

struct State<P> {
    /// Oldest stamp first.
    entries: SmallVec<[(P, Mode); 2]>,
    /// Set once work was enqueued whose end nothing marks.
    failure: Option<Error>,
}

impl<P: Point> Ledger<P> {
    /// A ledger that starts with a write at each of `points`.
    pub(crate) fn after(points: impl IntoIterator<Item = P>) -> Self {
        let entries = points
            .into_iter()
            .map(|point| (point, Mode::Write))
            .collect();
        Self(Mutex::new(State {
            entries,
            failure: None,
        }))
    }

    /// Adds to `points` what must pass before an access in `mode`.
    pub(crate) fn conflicts(&self, mode: Mode, points: &mut Points<P>) -> Result<()> {
        self.conflicts_for(NO_STREAM, mode, points).map(drop)
    }

    /// As [`conflicts`](Self::conflicts), for work on `stream`, which follows its own points anyway.
    /// Returns whether anything conflicts, on that stream too.
    #[inline]
    pub(crate) fn conflicts_for(
        &self,
        stream: u64,
        mode: Mode,
        points: &mut Points<P>,
    ) -> Result<bool> {
        let state = lock(&self.0);
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let mut any = false;
        for (point, earlier) in &state.entries {
            if mode.max(*earlier) == Mode::Write && !point.has_passed() {
                any = true;
                if point.stream() != stream {
                    merge(points, point);
                }
            }
        }
        Ok(any)
    }

    /// Notes an access that ends at `point` and was ordered behind `waited`.
    ///
    /// Stamps arrive in any order, from threads that share the allocation, so this merges: an entry
    /// goes only if it has passed, or if the new one is ordered behind it and conflicts with
    /// everything it did. Returns entries worth polling if the list has grown long.
    #[inline]
    pub(crate) fn stamp(&self, point: &P, mode: Mode, waited: &[P]) -> Points<P> {
        let entries = &mut lock(&self.0).entries;
        let mut index = 0;
        while let Some((other, earlier)) = entries.get(index) {
            if *earlier >= mode && other.covers(point) {
                return Points::new();
            }
            let behind = point.covers(other)
                || mode == Mode::Write && waited.iter().any(|w| w.covers(other));
            if behind && mode >= *earlier || other.has_passed() {
                entries.remove(index);
            } else {
                index += 1;
            }
        }
        let mut stale = Points::new();
        if entries.len() >= SHORT {
            // Two for each one added, and in rotation, so one stalled stream hides no other.
            stale.extend(entries[..2].iter().map(|(point, _)| point.clone()));
            entries.rotate_left(2);
        }
        entries.push((point.clone(), mode));
        stale
    }

    /// Makes every later access fail with `error`.
    pub(crate) fn fail(&self, error: &Error) {
        lock(&self.0).failure.get_or_insert_with(|| error.clone());
    }
}
