//! Placing a capture's temporaries, so that one which is dropped makes room for later ones.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::BlankUse;
use super::storage::Storage;
use super::touches::{Touch, written};
use crate::Result;
use crate::support::lock;

/// In a slab that was made for a request of this size or more, a smaller one does not cut up a range of
/// more than [`MOST_TIMES`] its own. A later large one would lack that.
pub(super) const LARGE: usize = 1 << 20;
const MOST_TIMES: usize = 16;

/// Bytes of one slab. They are ordered by size first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub(super) size: usize,
    pub(super) slab: usize,
    pub(super) offset: usize,
}

impl Span {
    /// It comes before every other of this size.
    fn least(size: usize) -> Self {
        let (slab, offset) = (0, 0);
        Self { size, slab, offset }
    }
}

/// The free parts of a capture's slabs.
#[derive(Default)]
pub(super) struct Scratch {
    by_size: BTreeSet<Span>,
    by_place: BTreeMap<(usize, usize), Span>,
    /// For each slab, whether it was made for a large request.
    is_for_large: Vec<bool>,
    /// For each slab, whether this capture has placed anything in it.
    is_used: Vec<bool>,
}

impl Scratch {
    /// Adds a slab that is all free. Slabs are numbered in the order of these calls.
    pub(super) fn add(&mut self, size: usize, is_for_large: bool) -> Span {
        let (slab, offset) = (self.is_for_large.len(), 0);
        let whole = Span { size, slab, offset };
        self.is_for_large.push(is_for_large);
        self.is_used.push(false);
        self.give_back(whole);
        whole
    }

    /// The smallest free span that suits a request for `size` bytes.
    pub(super) fn find(&self, size: usize) -> Option<Span> {
        let suits = |span: &&Span| {
            size >= LARGE || span.size / MOST_TIMES <= size || !self.is_for_large[span.slab]
        };
        self.by_size.range(Span::least(size)..).find(suits).copied()
    }

    /// The size of a new slab for a request that found no room: as much as lies free in smaller spans, if
    /// that is more. Requests that keep growing then double the slabs, and do not each leave one behind.
    /// What only other graphs use counts for twice the request at most.
    pub(super) fn next_slab(&self, size: usize) -> usize {
        let outgrown = |is_used: bool| -> usize {
            let smaller = self.by_size.range(..Span::least(size));
            let spans = smaller.filter(|span| self.is_used[span.slab] == is_used);
            spans.map(|span| span.size).sum()
        };
        size.max(outgrown(true) + outgrown(false).min(size.saturating_mul(2)))
    }

    /// The first `size` bytes of a free span.
    pub(super) fn cut(&mut self, span: Span, size: usize) -> Span {
        self.remove(span);
        self.is_used[span.slab] = true;
        if span.size > size {
            self.give_back(Span {
                size: span.size - size,
                offset: span.offset + size,
                ..span
            });
        }
        Span { size, ..span }
    }

    fn give_back(&mut self, mut span: Span) {
        if let Some(&after) = self.by_place.get(&(span.slab, span.offset + span.size)) {
            self.remove(after);
            span.size += after.size;
        }
        let mut earlier = self
            .by_place
            .range((span.slab, 0)..(span.slab, span.offset));
        if let Some((_, &before)) = earlier.next_back()
            && before.offset + before.size == span.offset
        {
            self.remove(before);
            (span.offset, span.size) = (before.offset, before.size + span.size);
        }
        self.by_size.insert(span);
        self.by_place.insert((span.slab, span.offset), span);
    }

    fn remove(&mut self, span: Span) {
        self.by_size.remove(&span);
        self.by_place.remove(&(span.slab, span.offset));
    }
}

/// A span in use. Dropping it, on any thread, frees the span if the capture is still open.
pub(super) struct Lease {
    scratch: Weak<Mutex<Scratch>>,
    pub(super) span: Span,
    /// Where the span starts.
    pub(super) address: u64,
    /// Whether it gets other memory if it outlives the capture.
    pub(super) may_move: bool,
    /// Whether a call of its capture has written any of it.
    is_written: AtomicBool,
    /// What those calls do to it, in their order, if it may move.
    touches: Mutex<Vec<Touch>>,
    /// If it has outlived the capture, the storage that it then got, and its address there.
    pub(super) home: OnceLock<(Arc<Storage>, u64)>,
}

impl Lease {
    pub(super) fn new(
        scratch: &Arc<Mutex<Scratch>>,
        span: Span,
        address: u64,
        may_move: bool,
    ) -> Self {
        Self {
            scratch: Arc::downgrade(scratch),
            span,
            address,
            may_move,
            is_written: AtomicBool::new(false),
            touches: Mutex::default(),
            home: OnceLock::new(),
        }
    }

    pub(super) fn note(&self, call: &BlankUse<'_>) {
        let &BlankUse { reads, writes, .. } = call;
        self.is_written.fetch_or(writes, Relaxed);
        let touch = |bytes| Touch {
            bytes,
            reads,
            writes,
        };
        lock(&self.touches).extend(call.bytes.iter().cloned().map(touch));
    }

    pub(super) fn is_written(&self) -> bool {
        self.is_written.load(Relaxed)
    }

    /// The addresses that its capture has written so far, as ascending ranges. Fails if it has read others.
    pub(super) fn written(&self) -> Result<Vec<Range<u64>>> {
        written(&lock(&self.touches))
    }

    pub(super) fn is_from(&self, scratch: &Arc<Mutex<Scratch>>) -> bool {
        self.scratch.as_ptr() == Arc::as_ptr(scratch)
    }

    pub(super) fn is_of_open_capture(&self) -> bool {
        self.scratch.strong_count() > 0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(scratch) = self.scratch.upgrade() {
            lock(&scratch).give_back(self.span);
        }
    }
}
