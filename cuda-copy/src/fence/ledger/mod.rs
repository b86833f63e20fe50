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
/// No timeline has one of these ids.
const NO_STREAM: u64 = 0;
const SETTLED: u64 = u64::MAX;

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

    /// Runs `call` while no point is being appended.
    pub(crate) fn between_points<T>(&self, call: impl FnOnce() -> T) -> T {
        let _recorded = lock(&self.recorded);
        call()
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
pub(crate) struct Ledger<P> {
    state: Mutex<State<P>>,
    /// Spares most calls the lock, under which it is changed. It is [`SETTLED`] once all entries are known to have
    /// passed, or else the stream that all are of. With several streams or a failure, it is [`NO_STREAM`].
    ///
    /// Whatever conflicts with a call was stamped before that began, so the call sees what the stamp has stored here.
    summary: AtomicU64,
}

struct State<P> {
    /// Oldest stamp first.
    entries: SmallVec<[(P, Mode); 2]>,
    /// Why every access fails.
    failure: Option<Error>,
    /// Whether that is because work was enqueued whose end nothing marks.
    is_lost: bool,
}

impl<P: Point> State<P> {
    #[inline]
    fn summary(&self) -> u64 {
        match (&self.entries[..], &self.failure) {
            ([], None) => SETTLED,
            ([(first, _), rest @ ..], None)
                if rest.iter().all(|it| it.0.stream() == first.stream()) =>
            {
                first.stream()
            }
            _ => NO_STREAM,
        }
    }

    /// Returns entries worth polling if the list has grown long.
    fn stamp(&mut self, point: &P, mode: Mode, waited: &[P]) -> Points<P> {
        let (entries, mut stale) = (&mut self.entries, Points::new());
        if (entries.iter()).any(|(other, earlier)| *earlier >= mode && other.covers(point)) {
            return stale;
        }
        entries.retain(|(other, earlier)| {
            let behind = point.covers(other) || mode == Mode::Write && any_covers(waited, other);
            !(behind && mode >= *earlier || other.has_passed())
        });
        if entries.len() >= SHORT {
            // Two for each one added, and in rotation, so one stalled stream hides no other.
            stale.extend(entries[..2].iter().map(|(point, _)| point.clone()));
            entries.rotate_left(2);
        }
        entries.push((point.clone(), mode));
        stale
    }

    /// Leaves only one entry.
    #[inline]
    fn restart(&mut self, point: &P, mode: Mode) {
        self.entries.truncate(1);
        match self.entries.first_mut() {
            Some(first) => *first = (point.clone(), mode),
            None => self.entries.push((point.clone(), mode)),
        }
    }

    /// As [`stamp`](Self::stamp), for a point of the only stream. Returns `false` if another thread has stamped a
    /// newer one.
    #[inline]
    fn stamp_newest(&mut self, point: &P, mode: Mode) -> bool {
        if (self.entries.iter()).any(|(other, _)| other.seq() >= point.seq()) {
            return false;
        }
        match (mode, self.entries.last_mut()) {
            (Mode::Write, _) => self.restart(point, mode),
            (Mode::Read, Some((last, Mode::Read))) => *last = point.clone(),
            (Mode::Read, _) => self.entries.push((point.clone(), mode)),
        }
        true
    }
}

impl<P: Point> Ledger<P> {
    #[inline]
    fn of(entries: SmallVec<[(P, Mode); 2]>) -> Self {
        let state = State {
            entries,
            failure: None,
            is_lost: false,
        };
        Self {
            summary: AtomicU64::new(state.summary()),
            state: Mutex::new(state),
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut State<P>) -> T) -> T {
        let mut state = lock(&self.state);
        let outcome = change(&mut state);
        self.summary.store(state.summary(), Ordering::Release);
        outcome
    }

    /// Whether somebody has seen all work on the memory pass, so that any access may go ahead.
    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        if self.summary.load(Ordering::Acquire) == SETTLED {
            return true;
        }
        let state = lock(&self.state);
        let is_settled =
            state.failure.is_none() && state.entries.iter().all(|it| it.0.has_passed());
        if is_settled {
            self.summary.store(SETTLED, Ordering::Release);
        }
        is_settled
    }

    /// Whether work on `stream`, which follows its own points anyway, is known to have nothing to wait for.
    #[inline]
    pub(crate) fn is_clear_for(&self, stream: u64) -> bool {
        let summary = self.summary.load(Ordering::Acquire);
        summary == stream || summary == SETTLED
    }

    /// A ledger that starts with a write at each of `points`.
    #[inline]
    pub(crate) fn after(points: impl IntoIterator<Item = P>) -> Self {
        let mut entries = SmallVec::new();
        for point in points {
            entries.push((point, Mode::Write));
        }
        Self::of(entries)
    }

    /// Makes every access fail with `error`, for memory that no work has used.
    pub(crate) fn withhold(&self, error: &Error) {
        self.change(|state| state.failure = Some(error.clone()));
    }

    /// Ends [`withhold`](Self::withhold), with a write at each of `points`.
    pub(crate) fn open_after(&self, points: impl IntoIterator<Item = P>) {
        self.change(|state| {
            state.failure = None;
            (state.entries).extend(points.into_iter().map(|point| (point, Mode::Write)));
        });
    }

    /// Fails if every access does.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match self.summary.load(Ordering::Acquire) {
            NO_STREAM => lock(&self.state).failure.clone().map_or(Ok(()), Err),
            _ => Ok(()),
        }
    }

    /// A ledger for part of the same memory, which starts with this one's open entries.
    pub(crate) fn fork(&self) -> Result<Self> {
        let state = lock(&self.state);
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let open = state.entries.iter().filter(|(end, _)| !end.has_passed());
        Ok(Self::of(open.cloned().collect()))
    }

    /// Adds to `points` the end of all work that has been stamped, even if the ledger is lost.
    pub(crate) fn all_known(&self, points: &mut Points<P>) {
        merge_all(points, lock(&self.state).entries.iter().map(|(end, _)| end));
    }

    /// Adds to `points` what must pass before an access in `mode`.
    #[inline]
    pub(crate) fn conflicts(&self, mode: Mode, points: &mut Points<P>) -> Result<()> {
        self.conflicts_for(NO_STREAM, mode, points)?;
        tidy(points);
        Ok(())
    }

    /// As [`conflicts`](Self::conflicts), for work on `stream`, which follows its own points anyway.
    /// Returns whether anything conflicts, on that stream too. The caller must [`tidy`] the points.
    pub(crate) fn conflicts_for(
        &self,
        stream: u64,
        mode: Mode,
        points: &mut Points<P>,
    ) -> Result<bool> {
        let state = lock(&self.state);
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
    /// everything it did. If the list has grown long, it has `poll` look at some entries, outside the lock.
    #[inline]
    pub(crate) fn stamp(&self, point: &P, mode: Mode, waited: &[P], poll: impl FnMut(&P)) {
        let mut state = lock(&self.state);
        match self.summary.load(Ordering::Relaxed) {
            SETTLED => {
                state.restart(point, mode);
                self.summary.store(point.stream(), Ordering::Release);
            }
            stream if stream == point.stream() && state.stamp_newest(point, mode) => {}
            _ => {
                drop(state);
                self.stamp_any(point, mode, waited, poll);
            }
        }
    }

    #[inline(never)]
    fn stamp_any(&self, point: &P, mode: Mode, waited: &[P], poll: impl FnMut(&P)) {
        let stale = self.change(|state| state.stamp(point, mode, waited));
        stale.iter().for_each(poll);
    }

    /// Empties the ledger, and returns what must pass before its memory is reused.
    #[inline]
    pub(crate) fn close(&mut self) -> Result<Points<P>> {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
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
        self.change(|state| {
            state.failure.get_or_insert_with(|| error.clone());
            state.is_lost = true;
        });
    }
}
