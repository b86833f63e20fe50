//! Pinning by registering pages of our own.
//!
//! The driver holds other threads' calls for as long as it pins. Clearing the pages beforehand, on
//! several threads, and making them huge, leaves it a small part of that work.

use std::ffi::c_void;
use std::{ptr, thread};

use crate::fence::Context;
use crate::support::page_size;
use crate::sys::driver::CUresult;
use crate::{ErrorKind, Result};

/// A multiple of every size of ordinary page.
const HUGE_PAGE: usize = 2 << 20;
/// A thread is worth starting for so many bytes.
const SHARE: usize = 8 << 20;
const MOST_THREADS: usize = 16;

/// An anonymous mapping, which must not be dropped while it is registered.
pub(super) struct Pages {
    mapping: usize,
    mapped: usize,
    /// The first huge page's boundary in the mapping.
    start: usize,
}

impl Pages {
    /// Maps and registers `size` bytes. Returns none if this way of pinning does not work just now.
    pub(super) fn register(context: &Context, size: usize) -> Result<Option<Self>> {
        let mapped = size + HUGE_PAGE;
        let Some(mapping) = os::map(mapped) else {
            return Ok(None);
        };
        let start = mapping.next_multiple_of(HUGE_PAGE);
        let pages = Self {
            mapping,
            mapped,
            start,
        };
        // SAFETY: the bytes lie within the new mapping, which nothing else refers to.
        touch(unsafe { std::slice::from_raw_parts_mut(pages.pointer().cast(), size) });
        // SAFETY: the range is mapped, and the heap keeps it so until it is unregistered.
        Ok(unsafe { register(context, pages.address(), size) }?.then_some(pages))
    }

    pub(super) fn address(&self) -> u64 {
        self.start as u64
    }

    fn pointer(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.start)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the driver has refused it or let go of it.
        unsafe { os::unmap(self.mapping, self.mapped) };
    }
}

/// Pins ordinary memory. Returns whether this way of pinning works just now.
///
/// # Safety
///
/// The range must be writable memory, and stay so until it is unregistered.
pub(super) unsafe fn register(context: &Context, address: u64, size: usize) -> Result<bool> {
    // SAFETY: the caller's terms.
    match unsafe { context.host_register(address, size) } {
        // Some sandboxes refuse to register what they will still allocate.
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::OutOfMemory | ErrorKind::Unsupported
            ) =>
        {
            Ok(false)
        }
        // A neighbour in the same page may have been registered.
        Err(error)
            if error.code() == Some(CUresult::CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED.0) =>
        {
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    }
}

/// Faults new memory in. What a thread that does not start leaves out, the driver faults in itself.
fn touch(bytes: &mut [u8]) {
    fn each_page(share: &mut [u8]) {
        for page in share.chunks_mut(page_size()) {
            // SAFETY: the pointer comes from a reference. It is volatile so as not to be elided.
            unsafe { ptr::write_volatile(&raw mut page[0], 0) };
        }
    }

    if bytes.len() <= SHARE {
        return each_page(bytes);
    }
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    let share = bytes.len().div_ceil(cpus.min(MOST_THREADS)).max(SHARE);
    let mut shares = bytes.chunks_mut(share.next_multiple_of(HUGE_PAGE));
    let own = shares.next();
    thread::scope(|scope| {
        for share in shares {
            _ = thread::Builder::new().spawn_scoped(scope, || each_page(share));
        }
        own.map(each_page);
    });
}

/// About how many of the `size` bytes from `address` take no memory yet, as in a new vector of zeros.
pub(super) fn absent(address: u64, size: usize) -> usize {
    let (start, page) = (address as usize, page_size());
    let first = start - start % page;
    let mut states = [0; 4096];
    let step = states.len() * page;
    let parts = (first..start + size).step_by(step).map(|at| {
        let states = &mut states[..(start + size - at).min(step).div_ceil(page)];
        match os::look_up(at, states) {
            true => states.iter().filter(|&&state| state & 1 == 0).count(),
            false => states.len(),
        }
    });
    size.min(parts.sum::<usize>() * page)
}

#[cfg(target_os = "linux")]
mod os {
    use std::ptr;

    /// Sets the lowest bit of each of `states` if that page from `start` on is in memory. Returns whether
    /// the kernel would tell.
    pub(super) fn look_up(start: usize, states: &mut [u8]) -> bool {
        let len = states.len() * super::page_size();
        // SAFETY: the kernel writes a byte for each page of the range, and touches none of those pages.
        unsafe { libc::mincore(ptr::without_provenance_mut(start), len, states.as_mut_ptr()) == 0 }
    }

    pub(super) fn map(len: usize) -> Option<usize> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new mapping, at an address of the kernel's choice. Advice changes no contents.
        unsafe {
            let start = libc::mmap(ptr::null_mut(), len, access, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return None;
            }
            // After a fork, a write would give this process a copy that the GPU does not see.
            if libc::madvise(start, len, libc::MADV_DONTFORK) != 0 {
                libc::munmap(start, len);
                return None;
            }
            // A refusal only costs speed.
            libc::madvise(start, len, libc::MADV_HUGEPAGE);
            Some(start.expose_provenance())
        }
    }

    /// # Safety
    ///
    /// The range must come from [`map`], and nothing may use it any more.
    pub(super) unsafe fn unmap(start: usize, len: usize) {
        // SAFETY: the caller's terms.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(start), len) };
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    pub(super) fn look_up(_: usize, _: &mut [u8]) -> bool {
        false
    }

    pub(super) fn map(_: usize) -> Option<usize> {
        None
    }

    pub(super) unsafe fn unmap(_: usize, _: usize) {}
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_untouched_pages_are_absent() {
        let (size, touched) = (40 * HUGE_PAGE, 11 * HUGE_PAGE);
        let mapped = size + HUGE_PAGE;
        let mapping = os::map(mapped).unwrap();
        let pages = Pages {
            mapping,
            mapped,
            start: mapping.next_multiple_of(HUGE_PAGE),
        };
        assert_eq!(absent(pages.address() + 1, size - 2), size - 2);
        // SAFETY: the bytes lie within the new mapping, which nothing else refers to.
        touch(unsafe { std::slice::from_raw_parts_mut(pages.pointer().cast(), touched) });
        assert_eq!(absent(pages.address() + 1, touched - 1), 0);
        assert_eq!(absent(pages.address(), size), size - touched);
    }
}
