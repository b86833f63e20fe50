//! Locking that ignores poison.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No user code runs under any of our locks, so a panic never leaves their data half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
