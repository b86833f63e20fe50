//! Keeping a replay apart from the calls that conflict with it.
//!
//! A ledger orders calls that are made one after another, and `&mut` proves that they are. A replay
//! borrows nothing, so for memory that a graph holds this proves it at run time.
//!
//! | Rule | Because |
//! |---|---|
//! | A capture marks an allocation as held while it has the borrow, and only marked ones are guarded. | Every conflicting call starts later and sees the mark. Other calls pay one load. |
//! | A call keeps its guards from before its first operation reads the ledgers until its last has stamped. | A replay then finds all of the call there, or none of it. |
//! | Calls never exclude each other. One counts itself in at once, and waits only for the replays that are in already. | A user's closure may make calls of its own, and a run of replays starves no call. |
//! | A replay takes all its guards or none. | It would otherwise hold up the call that it waits for. |
//! | A replay *claims* each guard that has refused it. Newcomers give way to the claims that they find, before they take any guard. | Calls that overlap would keep it out for ever. |
//! | While it waits for a call, it has no claim that only replays caused. | All graphs of a queue share a guard, and the others have no cause to wait. |
//! | They give way only for a [while](Claim::patience), and not at all on a thread that has guards. | The call that the replay waits for may be waiting for the newcomer, through a user's closure or staging. |
//! | On a thread that has guards, a replay waits for no call. | That call may be its own, or may be waiting to replay in the same way. |
//! | A graph never holds pinned or managed memory. | A host view takes no guard. |

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::Mode;
use crate::support::checked::{AtomicU64, Condvar, Mutex, lock};

/// Longer than most calls take to enqueue. Under loom no time must seem to pass.
const FIRST_PATIENCE: Duration = Duration::from_millis(if cfg!(loom) { 1 << 30 } else { 8 });

/// One way to use an allocation: a counter among the bits of [`Guard::users`], and the counters that
/// must be zero meanwhile.
#[derive(Clone, Copy)]
struct Use {
    counter: u64,
    excludes: u64,
}

/// More than there can be threads.
const CALL_READS: u64 = (1 << 24) - 1;
const CALL_WRITES: u64 = CALL_READS << 24;
const CALLS: u64 = CALL_READS | CALL_WRITES;
const REPLAY_READS: u64 = ((1 << 13) - 1) << 48;
const REPLAY_WRITES: u64 = 1 << 61;
const IS_CLAIMED: u64 = 1 << 62;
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
            Mode::Write => (REPLAY_WRITES, REPLAY_WRITES | REPLAY_READS | CALLS),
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

/// A waiting replay's wish to use an allocation.
#[derive(Clone, Copy)]
struct Claim {
    number: u64,
    since: Instant,
    mode: Mode,
}

impl Claim {
    /// How much longer a newcomer gives way to a claim of this `age`. Periods of giving way alternate with
    /// periods of going ahead, and each is as long as all before it. So whoever the claim's replay is waiting
    /// for gets on, and sooner or later a period outlasts every call that began before it.
    fn patience(age: Duration) -> Option<Duration> {
        let (mut end, mut gives_way) = (FIRST_PATIENCE, true);
        while end <= age {
            (end, gives_way) = (2 * end, !gives_way);
        }
        gives_way.then(|| end - age)
    }
}

/// Who is between reading an allocation's ledger and stamping it.
#[derive(Default)]
pub(crate) struct Guard {
    graphs: AtomicU64,
    /// The open loans that read, and those that write.
    loans: [AtomicU64; 2],
    users: AtomicU64,
    /// Its lock is also the one that threads sleep under.
    claims: Mutex<Vec<Claim>>,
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
    fn enter_by_call(&self, usage: Use) {
        if self.users.fetch_add(usage.one(), Acquire) & usage.excludes != 0 {
            self.sleep_until(|users| users & usage.excludes == 0);
        }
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
        let _claims = lock(&self.claims);
        self.users.fetch_and(!HAS_SLEEPERS, Relaxed);
        self.woken.notify_all();
    }

    /// Returns users that were `good`, which only somebody's leaving may bring about.
    #[cold]
    fn sleep_until(&self, good: impl Fn(u64) -> bool) -> u64 {
        let mut claims = lock(&self.claims);
        loop {
            let users = self.users.fetch_or(HAS_SLEEPERS, Acquire);
            if good(users) {
                return users;
            }
            claims = (self.woken.wait(claims)).unwrap_or_else(PoisonError::into_inner);
        }
    }

    #[inline]
    pub(super) fn is_claimed(&self) -> bool {
        self.users.load(Relaxed) & IS_CLAIMED != 0
    }

    #[inline]
    fn give_way(&self, mode: Mode) {
        if self.is_claimed() {
            self.await_claims(mode);
        }
    }

    /// Gives way once to each conflicting claim that is there now.
    #[cold]
    fn await_claims(&self, mode: Mode) {
        let mut claims = lock(&self.claims);
        let conflicting = claims.iter().filter(|it| it.mode.max(mode) == Mode::Write);
        for found in SmallVec::<[Claim; 4]>::from_iter(conflicting.copied()) {
            while claims.iter().any(|it| it.number == found.number)
                && let Some(patience) = Claim::patience(found.since.elapsed())
            {
                let woken = self.woken.wait_timeout(claims, patience);
                claims = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }

    fn claim(&self, claim: Claim) {
        let mut claims = lock(&self.claims);
        claims.push(claim);
        self.users.fetch_or(IS_CLAIMED, Relaxed);
    }

    fn withdraw(&self, number: u64) {
        let mut claims = lock(&self.claims);
        claims.retain(|it| it.number != number);
        if claims.is_empty() {
            self.users.fetch_and(!IS_CLAIMED, Relaxed);
        }
        self.woken.notify_all();
    }
}

/// The guards of one call. Calls never exclude each other, and wait only for a replay.
pub(crate) struct CallGuards<'a>(SmallVec<[(&'a Guard, Mode); 8]>);

impl<'a> CallGuards<'a> {
    /// Takes those of `all` whose allocations a graph holds. `is_nested` says that this thread has guards, or
    /// works for one that has.
    #[inline]
    pub(crate) fn take(all: impl Iterator<Item = (&'a Guard, Mode)>, is_nested: bool) -> Self {
        let held = SmallVec::from_iter(all.filter(|(guard, _)| guard.is_held()));
        if !is_nested {
            (held.iter()).for_each(|(guard, mode): &(&Guard, _)| guard.give_way(*mode));
        }
        (held.iter()).for_each(|(guard, mode)| guard.enter_by_call(Use::by_call(*mode)));
        Self(held)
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
    ///
    /// If it `is_nested`, as for a [call](CallGuards::take), it gives up where it would wait for a call.
    pub(crate) fn take(all: &'a [(T, Mode)], is_nested: bool) -> Option<Self> {
        if !is_nested {
            (all.iter()).for_each(|(it, mode)| it.as_ref().give_way(*mode));
        }
        Self::try_take(all)
            .ok()
            .or_else(|| Self::wait(all, is_nested))
    }

    /// Fails with the first guard that is busy.
    fn try_take(all: &'a [(T, Mode)]) -> Result<Self, &'a (T, Mode)> {
        let is_refused = |(it, mode): &(T, Mode)| !it.as_ref().try_enter(Use::by_replay(*mode));
        let Some(refused) = all.iter().position(is_refused) else {
            return Ok(Self(all));
        };
        drop(Self(&all[..refused]));
        Err(&all[refused])
    }

    #[cold]
    fn wait(all: &'a [(T, Mode)], is_nested: bool) -> Option<Self> {
        static CLAIMS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let (number, since) = (CLAIMS.fetch_add(1, Relaxed), Instant::now());
        // Each with whether a call has kept the replay out of it.
        let mut claimed = Vec::<(&Guard, bool)>::new();
        let taken = loop {
            let (busy, mode) = match Self::try_take(all) {
                Ok(taken) => break Some(taken),
                Err((busy, mode)) => (busy.as_ref(), *mode),
            };
            let usage = Use::by_replay(mode);
            let has_calls = |users: u64| users & usage.excludes & CALLS != 0;
            let is_for_call = has_calls(busy.users.load(Relaxed));
            match claimed.iter_mut().find(|(it, _)| std::ptr::eq(*it, busy)) {
                Some((_, was_for_call)) => *was_for_call |= is_for_call,
                None => {
                    busy.claim(Claim {
                        number,
                        since,
                        mode,
                    });
                    claimed.push((busy, is_for_call));
                }
            }
            (claimed.extract_if(.., |(_, was_for_call)| is_for_call && !*was_for_call))
                .for_each(|(it, _)| it.withdraw(number));
            // It looks again if a call has come in behind a replay.
            let has_news = |users| has_calls(users) && (is_nested || !is_for_call);
            let users = busy.sleep_until(|users| usage.may_join(users) || has_news(users));
            if is_nested && has_calls(users) {
                break None;
            }
        };
        claimed.iter().for_each(|(it, _)| it.withdraw(number));
        taken
    }
}

impl<T: AsRef<Guard>> Drop for ReplayGuards<'_, T> {
    fn drop(&mut self) {
        for (it, mode) in self.0 {
            it.as_ref().leave(Use::by_replay(*mode));
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn periods_of_giving_way_grow_and_each_ends() {
        let left = |age| Claim::patience(Duration::from_millis(age)).map(|it| it.as_millis());
        let ages = [0, 7, 8, 15, 16, 31, 32, 63, 64, 1024];
        let expected = [8, 1, 0, 0, 16, 1, 0, 0, 64, 1024];
        assert_eq!(ages.map(|age| left(age).unwrap_or(0)), expected);
    }
}
