//! Placing a capture's temporaries, so that one which is dropped makes room for later ones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, Weak};

use crate::support::lock;

/// A request below this size does not cut up a range of more than [`MOST_TIMES`] its own, which a
/// later large one would then lack.
const LARGE: usize = 1 << 20;
const MOST_TIMES: usize = 16;

/// Bytes of one slab. They are ordered by size first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub(super) size: usize,
    pub(super) slab: usize,
    pub(super) offset: usize,
}

/// The free parts of a capture's slabs.
#[derive(Default)]
pub(super) struct Scratch {
    by_size: BTreeSet<Span>,
    by_place: BTreeMap<(usize, usize), Span>,
    free: usize,
}

impl Scratch {
    /// The start of the smallest free span that holds `size` bytes.
    pub(super) fn take(&mut self, size: usize) -> Option<Span> {
        let (slab, offset) = (0, 0);
        let found = *self.by_size.range(Span { size, slab, offset }..).next()?;
        if size < LARGE && found.size / MOST_TIMES > size {
            return None;
        }
        self.remove(found);
        Some(self.cut(found, size))
    }

    /// The size of a new slab for a request that found no room. It is just enough, unless much is free
    /// and too small: requests that keep growing would otherwise each leave a slab behind.
    pub(super) fn next_slab(&self, size: usize) -> usize {
        let is_outgrown = self.by_size.last().is_some_and(|span| span.size < size);
        match is_outgrown && self.free / 2 > size {
            true => 2 * size,
            false => size,
        }
    }

    /// The first `size` bytes of a span that is not listed. The rest becomes free.
    pub(super) fn cut(&mut self, span: Span, size: usize) -> Span {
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
        self.free += span.size;
    }

    fn remove(&mut self, span: Span) {
        self.by_size.remove(&span);
        self.by_place.remove(&(span.slab, span.offset));
        self.free -= span.size;
    }
}

/// A span in use. Dropping it, on any thread, frees the span if the capture is still open.
pub(super) struct Lease {
    scratch: Weak<Mutex<Scratch>>,
    pub(super) span: Span,
}

impl Lease {
    pub(super) fn new(scratch: &Arc<Mutex<Scratch>>, span: Span) -> Self {
        let scratch = Arc::downgrade(scratch);
        Self { scratch, span }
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
