//! The CPU's side of a transfer.

mod board;
pub(crate) mod convert;
mod cpus;
pub(crate) mod pages;
mod rows;
mod waking;
pub(crate) mod wide;
pub(crate) mod workers;

use std::ops::Range;
use std::sync::Mutex;

use self::board::Work;
use self::waking::Waking;
use crate::Queue;
use crate::operation::{Holding, is_tied_to_this_thread};
use crate::support::lock;

/// A thread's share of a copy is at least this, so that claiming it costs little beside copying it.
const SMALLEST_SHARE: usize = 64 << 10;

/// A lone copy wakes a worker for each so many bytes. More would come too late to make it faster.
const WORTH_A_WORKER: usize = 512 << 10;

/// A smaller transfer is likely to be in the cache, or wanted there.
pub(crate) const WIDE_FROM: usize = 64 << 10;
/// With this many workers the link is the limit, so the method is chosen to suit the link.
const AMPLE_WORKERS: usize = 7;
/// `memcpy` is slower for each thread, so it takes this many to stay ahead of the link.
const WORKERS_FOR_PLAIN: usize = 11;
/// More than all the workers' own caches hold.
const BEYOND_CORE_CACHES: usize = 48 << 20;

/// How bytes are copied on the host. Besides its own speed, each leaves staging in another place in
/// the caches, and the link runs at half its rate on lines that are in a core's own cache.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Method {
    /// `memcpy`.
    Plain,
    /// The fastest for one thread, on data that is not in the cache.
    Wide,
    /// As `Wide` at half the speed, and pushes the source out of the core's cache.
    WideEvicting,
}

/// How the host's part of one transfer is done: by how many workers, and with which instructions.
#[derive(Clone, Copy)]
pub(crate) struct HostPlan {
    pub(crate) workers: usize,
    /// How many of them a plain copy takes.
    copiers: usize,
    method: Method,
    waking: Waking,
    /// The fewest bytes in a share.
    share: usize,
}

impl HostPlan {
    pub(crate) fn new(options: &crate::QueueOptions, bytes: usize) -> Self {
        let share = SMALLEST_SHARE.min(options.large_from / 4).max(1);
        let workers = workers::count_for(options, bytes);
        let waking = if workers > 0 {
            Waking::of(bytes)
        } else {
            Waking::Brief
        };
        Self {
            workers,
            copiers: match waking {
                Waking::Alone => 0,
                Waking::Brief => workers.min(bytes / WORTH_A_WORKER),
                Waking::Steady => workers,
            },
            waking,
            method: if bytes >= options.large_from.min(WIDE_FROM) {
                Method::Wide
            } else {
                Method::Plain
            },
            share,
        }
    }

    /// Suits the method to copying `bytes` into staging. In a long upload the workers get so far ahead
    /// that their lines reach the shared cache first, and the link reads those fastest of all.
    pub(crate) fn filling(self, bytes: usize) -> Self {
        let far_ahead = self.workers >= WORKERS_FOR_PLAIN && bytes >= 2 * BEYOND_CORE_CACHES;
        if far_ahead {
            Self {
                method: Method::Plain,
                ..self
            }
        } else {
            self
        }
    }

    /// Suits the method to copying out of staging that is written again every `ring` bytes.
    pub(crate) fn draining(self, ring: usize) -> Self {
        let lingers = self.copiers >= AMPLE_WORKERS && ring < BEYOND_CORE_CACHES;
        if lingers {
            Self {
                method: Method::WideEvicting,
                ..self
            }
        } else {
            self
        }
    }

    /// For shares that each cost a system call.
    pub(crate) fn with_longer_shares(self) -> Self {
        Self {
            share: 2 * self.share,
            ..self
        }
    }

    /// For a user's closure, which stays on this thread inside a capture or a `submit` closure.
    pub(crate) fn for_user_code(self) -> Self {
        match is_tied_to_this_thread() {
            true => Self {
                workers: 0,
                copiers: 0,
                ..self
            },
            false => self,
        }
    }

    /// The elements in a share of `len`: whole rows of `row` elements. `None` if it is not worth sharing.
    fn share_of<T>(self, len: usize, row: usize) -> Option<usize> {
        // Several shares for each thread, so that a slow thread holds the others up only briefly.
        let even = len * size_of::<T>() / self.workers.saturating_add(1).saturating_mul(8);
        let share = even.next_multiple_of(self.share).max(self.share) / size_of::<T>().max(1);
        let share = (share - share % row).max(row);
        (self.workers > 0 && len > share).then_some(share)
    }

    /// Cuts `dst` into shares and calls `fill` with each one's offset, on the workers and this thread.
    #[inline]
    pub(crate) fn share_out<T: Send>(self, dst: &mut [T], fill: impl Fn(usize, &mut [T]) + Sync) {
        self.share_out_rows(dst, 1, fill);
    }

    /// As [`share_out`](Self::share_out), in whole rows of `row` elements.
    #[inline]
    pub(crate) fn share_out_rows<T: Send>(
        self,
        dst: &mut [T],
        row: usize,
        fill: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let Some(share) = self.share_of::<T>(dst.len(), row) else {
            return fill(0, dst);
        };
        let shares: Vec<_> = dst
            .chunks_mut(share)
            .map(|part| Mutex::new(Some(part)))
            .collect();
        self.for_each(shares.len(), &|index| {
            let part = lock(&shares[index]).take();
            part.into_iter().for_each(|part| fill(index * share, part));
        });
    }

    /// The same for elements that are only read.
    pub(crate) fn show_rows<T: Sync>(
        self,
        src: &[T],
        row: usize,
        look: impl Fn(usize, &[T]) + Sync,
    ) {
        self.share_ranges::<T>(src.len(), row, |range| look(range.start, &src[range]));
    }

    /// The same for elements that are only counted.
    fn share_ranges<T>(self, len: usize, row: usize, work: impl Fn(Range<usize>) + Sync) {
        let Some(share) = self.share_of::<T>(len, row) else {
            return work(0..len);
        };
        self.for_each(len.div_ceil(share), &|index| {
            work(index * share..len.min((index + 1) * share));
        });
    }

    /// Calls `work` once with each of `0..shares`, on the workers and this thread.
    pub(crate) fn for_each(self, shares: usize, work: &Work<'_>) {
        let is_holding = Holding::is_this_thread();
        workers::for_each(self.workers, shares, self.waking.spin(), &|share| {
            let _holding = is_holding.then(Holding::enter);
            work(share);
        });
        Waking::note_work();
    }

    /// Copies on this thread alone.
    #[inline]
    pub(crate) fn copy_here(self, dst: &mut [u8], src: &[u8]) {
        match self.method {
            Method::Plain => dst.copy_from_slice(src),
            Method::Wide => wide::copy::<false>(dst, src),
            Method::WideEvicting => wide::copy::<true>(dst, src),
        }
    }

    pub(crate) fn copy(self, dst: &mut [u8], src: &[u8]) {
        let workers = self.copiers;
        Self { workers, ..self }.share_out(dst, |offset, part| {
            self.copy_here(part, &src[offset..][..part.len()])
        });
        if self.waking == Waking::Alone {
            Waking::note_work();
        }
    }
}

impl Queue {
    pub(crate) fn host_plan(&self, bytes: usize) -> HostPlan {
        HostPlan::new(self.options(), bytes)
    }

    /// For bytes that each cost the host `effort` times what a plain copy does.
    pub(crate) fn host_plan_with_effort(&self, bytes: usize, effort: usize) -> HostPlan {
        let plan = self.host_plan(bytes.saturating_mul(effort));
        HostPlan {
            share: (plan.share >> effort.clamp(1, 16).ilog2()).max(1),
            ..plan
        }
    }
}
