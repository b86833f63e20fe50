//! Noticing that the host wrote to memory that it should have left alone.
//!
//! The host's own accesses are invisible, so the memory is summed when work is enqueued and again
//! when it runs. A change that no queued work explains is the host's.

use std::ops::Range;

use super::{Run, State};
use crate::ReportKind;

pub struct Watch {
    bytes: Range<u64>,
    /// The allocation's id, or `None` for ordinary memory.
    allocation: Option<u64>,
    since: u64,
    sum: u64,
    kind: ReportKind,
}

/// Sums a short range whole, and a long one at evenly spaced places that include both ends.
///
/// # Safety
///
/// The bytes must be readable.
unsafe fn checksum(bytes: &Range<u64>) -> u64 {
    const PLACES: usize = 64;
    const WIDTH: usize = 64;
    let len = (bytes.end - bytes.start) as usize;
    // SAFETY: the caller's promise.
    let all = unsafe { std::slice::from_raw_parts(bytes.start as *const u8, len) };
    let add = |sum: u64, part: &[u8]| {
        let mix = |sum: u64, word: u64| {
            (sum ^ word)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(29)
        };
        let (words, rest) = part.as_chunks();
        let sum = words
            .iter()
            .fold(sum, |sum, word| mix(sum, u64::from_ne_bytes(*word)));
        rest.iter().fold(sum, |sum, &byte| mix(sum, byte.into()))
    };
    if len <= PLACES * WIDTH {
        return add(0, all);
    }
    (0..PLACES).fold(0, |sum, at| {
        add(sum, &all[at * (len - WIDTH) / (PLACES - 1)..][..WIDTH])
    })
}

impl State {
    fn watch(&self, address: u64, len: u64, kind: ReportKind) -> Option<Watch> {
        let block = self
            .memory
            .allocation_at(address)
            .filter(|block| block.is_host_visible())?;
        let bytes = address..address.saturating_add(len).min(block.base + block.len);
        // SAFETY: the range is within a live allocation.
        let sum = unsafe { checksum(&bytes) };
        Some(Watch {
            bytes,
            allocation: Some(block.id),
            since: self.time,
            sum,
            kind,
        })
    }

    /// Watches what queued work is to read, if it is pinned or managed memory.
    pub fn watch_source(&self, address: u64, len: u64) -> Option<Watch> {
        self.watch(address, len, ReportKind::SourceChanged)
    }

    /// Watches ordinary memory that a queued copy is to read.
    ///
    /// # Safety
    ///
    /// The bytes must be readable until the copy has run.
    pub(super) unsafe fn watch_pageable(&self, bytes: Range<u64>) -> Watch {
        // SAFETY: the caller's promise.
        let sum = unsafe { checksum(&bytes) };
        Watch {
            bytes,
            allocation: None,
            since: self.time,
            sum,
            kind: ReportKind::SourceChanged,
        }
    }

    /// Watches all managed memory, if the host may not touch any while a kernel is queued.
    pub(super) fn watch_managed_memory(&self, watches: &mut Vec<Watch>) {
        if !self.settings.profile.has_concurrent_managed_access() {
            let watch = |&base| self.watch(base, u64::MAX, ReportKind::ManagedAccess);
            watches.extend(self.memory.managed.iter().filter_map(watch));
        }
    }
}

impl Watch {
    pub(super) fn check(&self, run: &mut Run<'_>) {
        let state = &*run.state;
        let block = self
            .allocation
            .and(state.memory.allocation_at(self.bytes.start));
        if state.last_host_turn > self.since || block.map(|block| block.id) != self.allocation {
            return;
        }
        // SAFETY: the allocation is live, or this is ordinary memory whose copy has yet to run.
        if unsafe { checksum(&self.bytes) } == self.sum {
            return;
        }
        let written = block.map_or(&[][..], |block| {
            &block.page_written[block.pages(&self.bytes)]
        });
        if written.iter().all(|&time| time <= self.since) {
            let name = block.map_or("ordinary memory".to_owned(), ToString::to_string);
            let what = format_args!("was still queued when the host wrote to {name}");
            run.report(self.kind, Some(self.bytes.clone()), what);
        }
    }
}
