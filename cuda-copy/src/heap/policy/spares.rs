//! A few device blocks, kept to be handed out again without a driver call.

use std::collections::VecDeque;

use super::Source;
use super::block::{Fenced, Kind, ListKey};

/// Above this size the driver's own cost no longer matters beside the work on a buffer.
const LARGEST: usize = 256 << 10;
const MOST: usize = 64;

pub(super) struct Spares<S: Source>(VecDeque<Fenced<S>>);

impl<S: Source> Spares<S> {
    pub(super) fn new() -> Self {
        Self(VecDeque::new())
    }

    /// Keeps a block if it is small or a workspace. Returns whichever block is left over.
    pub(super) fn offer(&mut self, spare: Fenced<S>) -> Option<Fenced<S>> {
        if spare.block.size > LARGEST && spare.block.kind != Kind::Workspace {
            return Some(spare);
        }
        self.0.push_back(spare);
        if self.0.len() > MOST {
            self.0.pop_front()
        } else {
            None
        }
    }

    /// A block of exactly `size` bytes that the stream of `key` could use at once. Its marks go with it, for
    /// the other streams that will have to wait.
    pub(super) fn take(&mut self, size: usize, key: ListKey) -> Option<Fenced<S>> {
        let index = self.0.iter().rposition(|spare| {
            (spare.block.size, spare.block.kind) == (size, key.kind)
                && (spare.block.stream_key == key.stream_key || spare.is_unused())
        })?;
        self.0.remove(index)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Fenced<S>> {
        self.0.iter()
    }

    pub(super) fn drain(&mut self) -> VecDeque<Fenced<S>> {
        std::mem::take(&mut self.0)
    }
}
