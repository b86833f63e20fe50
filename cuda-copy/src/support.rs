//! Small things that every module needs.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cuda_rt::Result;

/// Every new buffer starts on such a boundary: staging, and those that share an allocation, too.
pub(crate) const BUFFER_ALIGNMENT: usize = 256;

/// Formats an `InvalidInput` error.
macro_rules! invalid {
    ($($message:tt)*) => {
        cuda_rt::Error::new(cuda_rt::ErrorKind::InvalidInput, format!($($message)*))
    };
}
pub(crate) use invalid;

/// No user code runs under any of our locks, so poison means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
