//! The owner of a block, apart from the ledgers that order the work on it.

use std::sync::{Mutex, PoisonError};

use crate::fence::{Marks, Point, merge_all};
use crate::heap::Block;
use crate::support::lock;
use crate::{Device, Fence, Result};

/// A block, which its last holder releases.
pub(crate) struct Storage {
    pub(crate) block: Block,
    pub(crate) device: Device,
    /// The work that dropped allocations have left on it, or why its end is not known.
    left_open: Mutex<Result<Marks>>,
}

impl Storage {
    pub(super) fn new(device: &Device, block: Block) -> Self {
        Self {
            block,
            device: device.clone(),
            left_open: Mutex::new(Ok(Marks::new())),
        }
    }

    /// Takes over the work of an allocation that is dropped. A lost one loses the whole block.
    pub(crate) fn inherit(&self, work: Result<Fence>) {
        let mut left_open = lock(&self.left_open);
        match (&mut *left_open, work) {
            (Ok(marks), Ok(Fence(more))) if marks.is_empty() => *marks = more,
            (Ok(marks), Ok(Fence(more))) => {
                marks.retain(|mark| !mark.has_passed());
                merge_all(marks, more);
            }
            (Ok(_), Err(error)) => *left_open = Err(error),
            (Err(_), _) => {}
        }
    }

    /// Waits for the work that is left on the block, calls `detach`, and then stops owning it.
    pub(super) fn give_away<R>(&mut self, detach: impl FnOnce() -> Result<R>) -> Result<R> {
        Fence(self.left_open().clone()?).wait()?;
        let detached = detach()?;
        let block = self.take_block();
        self.device.heap().give_away(block);
        Ok(detached)
    }

    fn left_open(&mut self) -> &mut Result<Marks> {
        (self.left_open.get_mut()).unwrap_or_else(PoisonError::into_inner)
    }

    fn take_block(&mut self) -> Block {
        let empty = Block::empty(self.block.space);
        std::mem::replace(&mut self.block, empty)
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let block = self.take_block();
        match std::mem::replace(self.left_open(), Ok(Marks::new())) {
            Ok(marks) => self.device.heap().release(block, marks),
            Err(_) => self.device.heap().lose(block),
        }
    }
}
