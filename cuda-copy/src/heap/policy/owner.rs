//! The owners of foreign memory, and dropping a chain of them on a bounded stack.
//!
//! An owner may hold an adopted buffer, which has an owner of its own, and so on. Each round trip of a
//! tensor through DLPack adds such a link.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;

/// So many owners may be dropped one inside another. The innermost drops the rest of its chain in a loop.
const MOST_NESTED: usize = 8;

// With no destructors, these stay usable while the thread's other locals are dropped.
thread_local! {
    static NESTED: Cell<usize> = const { Cell::new(0) };
    static WAITING: ManuallyDrop<RefCell<Vec<Box<dyn Send>>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// Whatever keeps foreign memory alive.
pub(crate) struct Owner(pub(crate) Box<dyn Send>);

// SAFETY: nothing can be done with a shared reference to an owner.
unsafe impl Sync for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        let held = std::mem::replace(&mut self.0, Box::new(()));
        if NESTED.get() == MOST_NESTED {
            return WAITING.with(|waiting| waiting.borrow_mut().push(held));
        }
        let _level = Level::enter();
        drop(held);
    }
}

/// One owner's drop. Its end, also in a panic, drops the owners that were left waiting.
struct Level(usize);

impl Level {
    fn enter() -> Self {
        Self(NESTED.replace(NESTED.get() + 1))
    }
}

impl Drop for Level {
    fn drop(&mut self) {
        loop {
            let waiting = WAITING.with(|waiting| waiting.take());
            if waiting.is_empty() {
                return NESTED.set(self.0);
            }
            // If one of them panics, the vector drops the others, and this goes on with the loop.
            let rest = Self(self.0);
            drop(waiting);
            std::mem::forget(rest);
        }
    }
}
