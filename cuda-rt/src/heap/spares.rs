//! A few small device blocks, kept to be handed out again without a driver call.

use std::collections::VecDeque;

use super::retired::Retired;
use crate::ledger::Point;

/// Above this size the driver's own cost no longer matters beside the work on the block.
const LARGEST: usize = 256 << 10;
const MOST: usize = 64;

#[derive(Default)]
pub(super) struct Spares(VecDeque<Retired>);

impl Spares {
    /// Keeps a block if it is small. Returns whichever block is left over.
    pub(super) fn offer(&mut self, spare: Retired) -> Option<Retired> {
        if spare.block.size > LARGEST {
            return Some(spare);
        }
        self.0.push_back(spare);
        if self.0.len() > MOST {
            self.0.pop_front()
        } else {
            None
        }
    }

    /// A block of exactly `size` bytes that `stream` could use at once. Its marks go with it, for
    /// the other streams that will have to wait.
    pub(super) fn take(&mut self, size: usize, stream: u64) -> Option<Retired> {
        let index = self.0.iter().rposition(|spare| {
            spare.block.size == size
                && spare
                    .marks
                    .iter()
                    .all(|mark| mark.stream() == stream || mark.has_passed())
        })?;
        self.0.remove(index)
    }

    pub(super) fn drain(&mut self) -> VecDeque<Retired> {
        std::mem::take(&mut self.0)
    }
}
