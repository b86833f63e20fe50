//! Helpers for errors, whose type is `cuda-rt`'s.

use std::fmt;

use crate::{Error, ErrorKind, Result};

/// The error of a call that takes ownership of a value: it hands the value back.
#[derive(thiserror::Error)]
#[error("{error}")]
pub struct Rejected<T> {
    pub(crate) value: T,
    pub(crate) error: Error,
}

impl<T> Rejected<T> {
    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The value that was passed in, unchanged.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}

/// Formats an `InvalidInput` error.
macro_rules! invalid {
    ($($message:tt)*) => {
        $crate::Error::new($crate::ErrorKind::InvalidInput, format!($($message)*))
    };
}
pub(crate) use invalid;

/// Formats an `Capturing` error.
macro_rules! capturing {
    ($($message:tt)*) => {
        $crate::Error::new($crate::ErrorKind::Capturing, format!($($message)*))
    };
}
pub(crate) use capturing;

/// Runs a clean-up step that has nobody to report to. It gets a second try, since giving up on a
/// passing failure would leak or leave the thread changed. Returns whether it worked.
pub(crate) fn quietly(mut step: impl FnMut() -> Result<()>) -> bool {
    step().is_ok() || step().is_ok()
}

/// For memory that the caller can do without.
pub(crate) fn unless_out_of_memory<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Displays a number of bytes in binary units.
pub(crate) struct Bytes(pub(crate) usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        match self.0.max(1).ilog(1024) {
            0 => write!(f, "{} B", self.0),
            power => {
                let value = self.0 as f64 / 1024_usize.pow(power) as f64;
                write!(f, "{value:.1} {}", UNITS[power as usize])
            }
        }
    }
}
