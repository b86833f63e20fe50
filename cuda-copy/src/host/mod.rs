//! The CPU's side of a transfer.

pub(crate) mod pages;
pub(crate) mod wide;
pub(crate) mod workers;

use std::sync::Mutex;

use crate::support::lock;

/// A thread's share of a copy is at least this, so that claiming it costs little beside copying it.
const SMALLEST_SHARE: usize = 64 << 10;

/// How the host's part of one transfer is done.
#[derive(Clone, Copy)]
pub(crate) struct Crew {
    pub(crate) workers: usize,
    /// Whether the transfer is too large to be worth keeping in the CPU's cache.
    pub(crate) streaming: bool,
    /// The fewest bytes in a share.
    pub(crate) share: usize,
}

impl Crew {
    pub(crate) fn new(options: &crate::QueueOptions, bytes: usize) -> Self {
        let share = SMALLEST_SHARE.min(options.large_from / 4).max(1);
        Self {
            workers: options.workers_for(bytes),
            streaming: bytes >= options.large_from,
            share,
        }
    }

    /// Cuts `dst` into shares and calls `fill` with each one's offset, on the workers and this thread.
    pub(crate) fn share_out<T: Send>(self, dst: &mut [T], fill: impl Fn(usize, &mut [T]) + Sync) {
        // Several shares for each thread, so that a slow thread holds the others up only briefly.
        let even = size_of_val(dst) / self.workers.saturating_add(1).saturating_mul(4);
        let share =
            (even.next_multiple_of(self.share).max(self.share) / size_of::<T>().max(1)).max(1);
        if self.workers == 0 || dst.len() <= share {
            return fill(0, dst);
        }
        let shares: Vec<_> = dst
            .chunks_mut(share)
            .map(|part| Mutex::new(Some(part)))
            .collect();
        workers::for_each(self.workers, shares.len(), &|index| {
            let part = lock(&shares[index]).take();
            part.into_iter().for_each(|part| fill(index * share, part));
        });
    }

    /// Copies on this thread alone.
    #[inline]
    pub(crate) fn copy_here(self, dst: &mut [u8], src: &[u8]) {
        if self.streaming {
            wide::copy(dst, src)
        } else {
            dst.copy_from_slice(src)
        }
    }

    pub(crate) fn copy(self, dst: &mut [u8], src: &[u8]) {
        self.share_out(dst, |offset, part| {
            self.copy_here(part, &src[offset..][..part.len()])
        });
    }
}
