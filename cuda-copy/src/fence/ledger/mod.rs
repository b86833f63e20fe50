//! The fence bookkeeping: which work each allocation must still wait for.
//!
//! There are no driver calls here, so that loom can check it.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use crate::support::checked::{AtomicU64, Mutex, lock};
use crate::{Error, Result};

mod guard;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use self::guard::{CallGuards, Guard, ReplayGuards};

/// A ledger longer than this has its oldest entries polled.
const SHORT: usize = 4;
/// A list of up to this many points is searched from end to end, and a longer one is sorted.
const FEW: usize = 8;
/// No timeline has this id.
const NO_STREAM: u64 = 0;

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

    /// Numbers work that has no point of its own, so that the next point is not taken to follow the last directly.
    pub(crate) fn skip(&self) {
        *lock(&self.recorded) += 1;
    }

    pub(crate) fn newest(&self) -> u64 {
        *lock(&self.recorded)
    }

    /// Whether somebody has already seen point `seq` pass.
    #[inline]
    pub(crate) fn has_reached(&self, seq: u64) -> bool {
        self.passed.load(Ordering::Acquire) >= seq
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
        self.timeline().has_reached(self.seq())
    }

    /// Whether reaching `self` implies having reached `other`.
    fn covers(&self, other: &Self) -> bool {
        self.stream() == other.stream() && self.seq() >= other.seq()
    }
}

/// Points, at most one for each stream once they have been [tidied](tidy).
pub(crate) type Points<P> = SmallVec<[P; 2]>;

/// Adds `point` to `points`, keeping the newer where its stream is among the last few.
#[inline]
fn merge<P: Point>(points: &mut Points<P>, point: &P) {
    let mut recent = points.iter_mut().rev().take(FEW);
    match recent.find(|other| other.stream() == point.stream()) {
        Some(other) if other.covers(point) => {}
        Some(other) => *other = point.clone(),
        None => points.push(point.clone()),
    }
}

/// Ends a series of merges: keeps each stream's newest point.
#[inline]
pub(crate) fn tidy<P: Point>(points: &mut Points<P>) {
    if points.len() > FEW {
        keep_newest(points);
    }
}

fn keep_newest<P: Point>(points: &mut Points<P>) {
    points.sort_by_cached_key(|point| (point.stream(), Reverse(point.seq())));
    points.dedup_by_key(|point| point.stream());
}

/// Adds `more` to `points`, keeping each stream's newest.
pub(crate) fn merge_all<P: Point>(
    points: &mut Points<P>,
    more: impl IntoIterator<Item: Borrow<P>>,
) {
    more.into_iter()
        .for_each(|point| merge(points, point.borrow()));
    tidy(points);
}

/// Whether one of the tidied `points` covers `point`.
#[inline]
fn any_covers<P: Point>(points: &[P], point: &P) -> bool {
    if points.len() <= FEW {
        return points.iter().any(|other| other.covers(point));
    }
    let found = points.binary_search_by_key(&point.stream(), P::stream);
    found.is_ok_and(|index| points[index].covers(point))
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
    /// Why every access fails.
    failure: Option<Error>,
    /// Whether that is because work was enqueued whose end nothing marks.
    is_lost: bool,
}

impl<P: Point> Ledger<P> {
    /// A ledger that starts with a write at each of `points`.
    #[inline]
    pub(crate) fn after(points: impl IntoIterator<Item = P>) -> Self {
        let mut entries = SmallVec::new();
        for point in points {
            entries.push((point, Mode::Write));
        }
        Self(Mutex::new(State {
            entries,
            failure: None,
            is_lost: false,
        }))
    }

    /// Makes every access fail with `error`, for memory that no work has used.
    pub(crate) fn withhold(&self, error: &Error) {
        lock(&self.0).failure = Some(error.clone());
    }

    /// Ends [`withhold`](Self::withhold), with a write at each of `points`.
    pub(crate) fn open_after(&self, points: impl IntoIterator<Item = P>) {
        let mut state = lock(&self.0);
        state.failure = None;
        (state.entries).extend(points.into_iter().map(|point| (point, Mode::Write)));
    }

    /// Fails if every access does.
    pub(crate) fn check(&self) -> Result<()> {
        lock(&self.0).failure.clone().map_or(Ok(()), Err)
    }

    /// A ledger for part of the same memory, which starts with this one's open entries.
    pub(crate) fn fork(&self) -> Result<Self> {
        let state = lock(&self.0);
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let open = state.entries.iter().filter(|(end, _)| !end.has_passed());
        Ok(Self(Mutex::new(State {
            entries: open.cloned().collect(),
            failure: None,
            is_lost: false,
        })))
    }

    /// Adds to `points` the end of all work that has been stamped, even if the ledger is lost.
    pub(crate) fn all_known(&self, points: &mut Points<P>) {
        merge_all(points, lock(&self.0).entries.iter().map(|(end, _)| end));
    }

    /// Adds to `points` what must pass before an access in `mode`.
    pub(crate) fn conflicts(&self, mode: Mode, points: &mut Points<P>) -> Result<()> {
        self.conflicts_for(NO_STREAM, mode, points)?;
        tidy(points);
        Ok(())
    }

    /// As [`conflicts`](Self::conflicts), for work on `stream`, which follows its own points anyway.
    /// Returns whether anything conflicts, on that stream too. The caller must [`tidy`] the points.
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
        if (entries.iter()).any(|(other, earlier)| *earlier >= mode && other.covers(point)) {
            return Points::new();
        }
        let is_spent = |(other, earlier): &(P, Mode)| {
            let behind = point.covers(other) || mode == Mode::Write && any_covers(waited, other);
            behind && mode >= *earlier || other.has_passed()
        };
        if let [only] = &mut entries[..]
            && is_spent(only)
        {
            *only = (point.clone(), mode);
            return Points::new();
        }
        entries.retain(|entry| !is_spent(entry));
        let mut stale = Points::new();
        if entries.len() >= SHORT {
            // Two for each one added, and in rotation, so one stalled stream hides no other.
            stale.extend(entries[..2].iter().map(|(point, _)| point.clone()));
            entries.rotate_left(2);
        }
        entries.push((point.clone(), mode));
        stale
    }

    /// Empties the ledger, and returns what must pass before its memory is reused.
    pub(crate) fn close(&mut self) -> Result<Points<P>> {
        let state = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Some(failure) = state.failure.take().filter(|_| state.is_lost) {
            return Err(failure);
        }
        let mut open = Points::<P>::new();
        while let Some((end, _)) = state.entries.pop() {
            if !end.has_passed() && !open.last().is_some_and(|newer| newer.covers(&end)) {
                open.push(end);
            }
        }
        if open.len() > 1 {
            keep_newest(&mut open);
        }
        Ok(open)
    }

    /// Makes every later access fail with `error`, and keeps the memory from being reused.
    pub(crate) fn fail(&self, error: &Error) {
        let mut state = lock(&self.0);
        state.failure.get_or_insert_with(|| error.clone());
        state.is_lost = true;
    }
}
