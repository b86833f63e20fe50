//! The suite's allocator: the system's, with a count of what each thread asks of it.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    /// It has no destructor and needs no allocation, so the allocator can always reach it.
    static ASKED: Cell<usize> = const { Cell::new(0) };
}

/// Runs `body`, and adds up the bytes that this thread allocates meanwhile, freed or not.
pub fn bytes_allocated<T>(body: impl FnOnce() -> T) -> (usize, T) {
    let before = ASKED.get();
    let result = body();
    (ASKED.get().wrapping_sub(before), result)
}

fn count(bytes: usize) {
    ASKED.set(ASKED.get().wrapping_add(bytes));
}

struct Counting;

// SAFETY: every call goes on to `System` unchanged, and counting neither allocates nor panics.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the caller's terms.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the caller's terms.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size);
        // SAFETY: the caller's terms.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's terms.
        unsafe { System.dealloc(block, layout) }
    }
}
