//! Keeping a replay apart from the calls that conflict with it.
//!
//! A ledger orders calls that are made one after another, and `&mut` proves that they are. A replay
//! borrows nothing, so for memory that a graph holds this proves it at run time.
//!
//! | Rule | Because |
//! |---|---|
//! | A capture marks an allocation as held while it has the borrow, and only marked ones are guarded. | Every conflicting call starts later and sees the mark. Other calls pay one load. |
//! | An operation keeps its guards from before it reads the ledgers until it has stamped. | The next operation then finds it there. |
//! | Calls never exclude each other. They wait only for a replay, which runs no user code. | A `submit` closure may make calls of its own. |
//! | A replay takes all its guards or none, and fails inside a `submit` closure. | It would otherwise wait for its own thread, or hold up the call that it waits for. |
//! | A graph never holds pinned or managed memory. | A host view takes no guard. |

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::Mode;
use crate::support::checked::{AtomicU64, Condvar, Mutex, lock};

/// One way to use an allocation: a counter among the bits of [`Guard::users`], and the counters that
/// must be zero meanwhile.
#[derive(Clone, Copy)]
struct Use {
    counter: u64,
    excludes: u64,
}

const COUNTER: u64 = (1 << 20) - 1;
const CALL_READS: u64 = COUNTER;
const CALL_WRITES: u64 = COUNTER << 20;
const REPLAY_READS: u64 = COUNTER << 40;
const REPLAY_WRITES: u64 = 1 << 60;
const HAS_SLEEPERS: u64 = 1 << 63;

impl Use {
    fn by_call(mode: Mode) -> Self {
        let (counter, excludes) = match mode {
            Mode::Read => (CALL_READS, REPLAY_WRITES),
            Mode::Write => (CALL_WRITES, REPLAY_WRITES | REPLAY_READS),
        };
        Self { counter, excludes }
    }

    fn by_replay(mode: Mode) -> Self {
        let (counter, excludes) = match mode {
            Mode::Read => (REPLAY_READS, REPLAY_WRITES | CALL_WRITES),
            Mode::Write => (REPLAY_WRITES, !HAS_SLEEPERS),
        };
        Self { counter, excludes }
    }

    fn one(self) -> u64 {
        1 << self.counter.trailing_zeros()
    }

    fn may_join(self, users: u64) -> bool {
        users & self.excludes == 0 && users & self.counter != self.counter
    }
}

/// Who is between reading an allocation's ledger and stamping it.
#[derive(Default)]
pub(crate) struct Guard {
    graphs: AtomicU64,
    /// The open loans that read, and those that write.
    loans: [AtomicU64; 2],
    users: AtomicU64,
    sleepers: Mutex<()>,
    woken: Condvar,
}

impl Guard {
    /// Counts one more graph that holds the allocation. The caller must have a borrow of the memory, in
    /// the graph's mode: every call that conflicts with the graph then starts later, and sees this.
    pub(crate) fn hold(&self) {
        self.graphs.fetch_add(1, Relaxed);
    }

    pub(crate) fn let_go(&self) {
        self.graphs.fetch_sub(1, Release);
    }

    #[inline]
    pub(crate) fn is_held(&self) -> bool {
        self.graphs.load(Acquire) > 0
    }

    /// Counts a loan. The operation that starts it must follow, and the one that ends it must come before
    /// [`take_back`](Self::take_back): the guards of those order this with a replay's look.
    pub(crate) fn lend(&self, mode: Mode) {
        self.loans[mode as usize].fetch_add(1, Relaxed);
    }

    pub(crate) fn take_back(&self, mode: Mode) {
        self.loans[mode as usize].fetch_sub(1, Release);
    }

    /// Whether a loan conflicts with a replay that has entered in `mode`.
    #[inline]
    pub(crate) fn is_lent_against(&self, mode: Mode) -> bool {
        let is_lent = |mode: Mode| self.loans[mode as usize].load(Acquire) > 0;
        is_lent(Mode::Write) || mode == Mode::Write && is_lent(Mode::Read)
    }

    #[inline]
    fn try_enter(&self, usage: Use) -> bool {
        let join = |users| usage.may_join(users).then(|| users + usage.one());
        self.users.fetch_update(Acquire, Relaxed, join).is_ok()
    }

    #[inline]
    fn leave(&self, usage: Use) {
        if self.users.fetch_sub(usage.one(), Release) & HAS_SLEEPERS != 0 {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        let _sleepers = lock(&self.sleepers);
        self.users.fetch_and(!HAS_SLEEPERS, Relaxed);
        self.woken.notify_all();
    }

    /// Returns once there has been a moment at which `usage` could have entered.
    #[cold]
    fn await_turn(&self, usage: Use) {
        let mut sleepers = lock(&self.sleepers);
        while !usage.may_join(self.users.fetch_or(HAS_SLEEPERS, Relaxed)) {
            sleepers = (self.woken.wait(sleepers)).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

/// The guards of one call. Calls never exclude each other, and wait only for a replay.
#[derive(Default)]
pub(crate) struct CallGuards<'a>(SmallVec<[(&'a Guard, Mode); 8]>);

impl<'a> CallGuards<'a> {
    /// Takes `guard` if a graph holds its allocation.
    #[inline]
    pub(crate) fn take(&mut self, guard: &'a Guard, mode: Mode) {
        if guard.is_held() {
            let usage = Use::by_call(mode);
            while !guard.try_enter(usage) {
                guard.await_turn(usage);
            }
            self.0.push((guard, mode));
        }
    }
}

impl Drop for CallGuards<'_> {
    #[inline]
    fn drop(&mut self) {
        for (guard, mode) in &self.0 {
            guard.leave(Use::by_call(*mode));
        }
    }
}

/// The guards of one replay.
pub(crate) struct ReplayGuards<'a, T: AsRef<Guard>>(&'a [(T, Mode)]);

impl<'a, T: AsRef<Guard>> ReplayGuards<'a, T> {
    /// Takes all the guards, and holds none while it waits. They must be distinct, and in the order of
    /// their addresses, so that two replays do not keep turning each other back.
    pub(crate) fn take(all: &'a [(T, Mode)]) -> Self {
        let is_refused = |(it, mode): &(T, Mode)| !it.as_ref().try_enter(Use::by_replay(*mode));
        while let Some(refused) = all.iter().position(is_refused) {
            drop(Self(&all[..refused]));
            let (busy, mode) = &all[refused];
            busy.as_ref().await_turn(Use::by_replay(*mode));
        }
        Self(all)
    }
}

impl<T: AsRef<Guard>> Drop for ReplayGuards<'_, T> {
    fn drop(&mut self) {
        for (it, mode) in self.0 {
            it.as_ref().leave(Use::by_replay(*mode));
        }
    }
}
