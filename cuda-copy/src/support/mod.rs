//! Small things that every module needs.

mod error;
mod process;
mod sync;
mod trace;

use std::sync::Mutex;

pub use self::error::Rejected;
pub(crate) use self::error::{Bytes, capturing, invalid, quietly, unless_out_of_memory};
pub(crate) use self::process::{is_sanitized, page_size};
pub(crate) use self::sync::{checked, lock};
pub(crate) use self::trace::event;
use crate::Result;

/// Every new buffer starts on such a boundary: staging, and those that share an allocation, too.
pub(crate) const BUFFER_ALIGNMENT: usize = 256;

/// An iterator may promise more than it has, so room is made for at most so many entries of a batch.
pub(crate) const MOST_EXPECTED: usize = 1 << 20;

/// An error of one of the threads that share some work.
pub(crate) struct Failure<E>(Mutex<Option<E>>);

impl<E> Default for Failure<E> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<E> Failure<E> {
    pub(crate) fn unless_failed(&self, work: impl FnOnce() -> Result<(), E>) {
        let failed = lock(&self.0).is_some();
        if !failed && let Err(error) = work() {
            // Whichever error loses is dropped outside the lock.
            let earlier = lock(&self.0).replace(error);
            drop(earlier);
        }
    }

    pub(crate) fn into_result(self) -> Result<(), E> {
        lock(&self.0).take().map_or(Ok(()), Err)
    }
}

/// The bytes of some elements, which may be zero-sized.
pub(crate) fn bytes_of<T: bytemuck::Pod>(elements: &[T]) -> &[u8] {
    if size_of::<T>() == 0 {
        &[]
    } else {
        bytemuck::cast_slice(elements)
    }
}

/// Adds up lengths.
pub(crate) fn total(lengths: impl IntoIterator<Item = usize>) -> Result<usize> {
    lengths
        .into_iter()
        .try_fold(0, usize::checked_add)
        .ok_or_else(|| invalid!("the lengths in the batch add up to more than the address space"))
}

pub(crate) fn check_lengths(dst: usize, src: usize) -> Result<()> {
    if dst == src {
        return Ok(());
    }
    Err(invalid!(
        "the destination has {dst} elements but the source has {src}: slice one to match"
    ))
}
