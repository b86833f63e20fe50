//! The error type, and the one place where a status code is checked.

use std::fmt;
use std::sync::Arc;

use cuda_sys::cublas::cublasStatus_t;
use cuda_sys::driver::CUresult;
use cuda_sys::runtime::cudaError_t;
use cuda_sys::{LoadError, MissingSymbol};

/// A result whose error is, by default, this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms a program may act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no usable library, driver or GPU on this machine.
    Unavailable,
    /// The device or driver lacks something that the call needs.
    Unsupported,
    /// A size, range, shape, name, device or file was wrong. Nothing was enqueued.
    InvalidInput,
    /// Device, pinned or managed memory ran out, or a pool reached its cap.
    OutOfMemory,
    /// The call cannot be part of a graph, or another library is capturing the stream.
    /// Nothing was enqueued, and the capture is intact.
    Capturing,
    /// Any other failure of the driver, the runtime or cuBLAS: see [`Error::code`].
    Driver,
    /// The system could not read or write a file.
    Io,
}

/// A failure: what was asked, what was found and, where it helps, what to do.
///
/// Cloning is cheap, so that one failure can reach every waiter.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    call: Option<&'static str>,
    code: Option<u32>,
}

impl Error {
    /// Makes an error, for libraries built on this one.
    ///
    /// ```
    /// use cuda_rt::{Error, ErrorKind};
    ///
    /// let error = Error::new(ErrorKind::Driver, "no kernel").with_kind(ErrorKind::Unsupported);
    /// let error = error.context("resizing an image").note("try a width of 4");
    /// assert_eq!(error.to_string(), "resizing an image: no kernel\ntry a width of 4");
    /// ```
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.into(),
            call: None,
            code: None,
        }))
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The C function that failed, if one of the library's own calls did.
    pub fn call(&self) -> Option<&'static str> {
        self.0.call
    }

    /// The status that the C function returned.
    pub fn code(&self) -> Option<u32> {
        self.0.code
    }

    /// Puts what was being attempted in front of the message.
    #[cold]
    #[must_use]
    pub fn context(mut self, attempt: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{attempt}: {}", details.message);
        self
    }

    /// Changes the class, for a status whose meaning depends on the call.
    #[cold]
    #[must_use]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// Adds a further line to the message.
    #[cold]
    #[must_use]
    pub fn note(mut self, note: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{}\n{note}", details.message);
        self
    }

    /// Whether the C function returned the number of `status`.
    #[inline]
    pub(crate) fn is(&self, status: CUresult) -> bool {
        self.code() == Some(status.0)
    }
}

impl fmt::Debug for Error {
    // `fn main() -> Result<()>` shows this form, so it keeps the message's line breaks.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        Self::new(ErrorKind::Unavailable, error.to_string())
    }
}

impl From<MissingSymbol> for Error {
    fn from(error: MissingSymbol) -> Self {
        Self::new(ErrorKind::Unsupported, error.to_string())
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        use std::io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::InvalidInput => Io::InvalidInput,
            ErrorKind::OutOfMemory => Io::OutOfMemory,
            ErrorKind::Unsupported => Io::Unsupported,
            _ => Io::Other,
        };
        Self::new(kind, error)
    }
}

/// A status code of the driver, the runtime or cuBLAS.
pub trait Status: Code {}

impl<S: Code> Status for S {}

mod sealed {
    pub trait Code: Copy {
        /// The number, which is zero for success in every library.
        fn number(self) -> u32;
        /// The constant's name, the class of failure, and advice.
        fn explain(self) -> (Option<&'static str>, super::ErrorKind, &'static str);
    }
}
use sealed::Code;

/// The driver and the runtime number these failures alike.
fn classify(code: u32) -> (ErrorKind, &'static str) {
    use ErrorKind::*;
    match code {
        2 => (OutOfMemory, ""),
        3 => (
            Unavailable,
            "; the driver is not running in this process, as in the child of a fork made after CUDA started: fork before the first call, or spawn a new process",
        ),
        4 => (Unavailable, "; the process is exiting"),
        34 => (
            Unavailable,
            "; this is the toolkit's stub library: install the NVIDIA driver",
        ),
        35 => (
            Unavailable,
            "; the driver is missing or older than this runtime: update it",
        ),
        36 => (Unsupported, "; the call needs a newer driver: update it"),
        46 => (
            Unavailable,
            "; the GPU is busy or closed to this process: check its compute mode and its other users in nvidia-smi",
        ),
        102 => (
            Unavailable,
            "; this virtual GPU has no licence: check `nvidia-smi -q`",
        ),
        802 => (
            Unavailable,
            "; the system is not ready for CUDA: check that its daemons run, such as nvidia-fabricmanager",
        ),
        805 => (
            Unavailable,
            "; the MPS daemon cannot be reached: start it, or check CUDA_MPS_PIPE_DIRECTORY",
        ),
        100 => (
            Unavailable,
            "; no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES, and in a container pass the GPU in",
        ),
        803 => (
            Unavailable,
            "; the driver's library and kernel module differ in version: reboot after a driver update, or remove the stray libcuda from the library path",
        ),
        804 => (
            Unavailable,
            "; this GPU does not support the forward-compatibility package: take its `compat` folder off the library path, or update the driver",
        ),
        801 => (Unsupported, ""),
        901 => (
            Driver,
            "; an earlier call has spoilt the capture, as one on any thread does that synchronizes the whole device",
        ),
        226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911 => (
            Driver,
            "; work on this device has faulted, and it stays unusable until the process exits",
        ),
        _ => (Driver, ""),
    }
}

macro_rules! cuda_status {
    ($($status:ty),*) => {$(
        impl Code for $status {
            fn number(self) -> u32 {
                self.0
            }

            fn explain(self) -> (Option<&'static str>, ErrorKind, &'static str) {
                let (kind, advice) = classify(self.0);
                (self.name(), kind, advice)
            }
        }
    )*};
}
cuda_status!(CUresult, cudaError_t);

impl Code for cublasStatus_t {
    fn number(self) -> u32 {
        self.0
    }

    fn explain(self) -> (Option<&'static str>, ErrorKind, &'static str) {
        let kind = match self {
            Self::CUBLAS_STATUS_ALLOC_FAILED => ErrorKind::OutOfMemory,
            Self::CUBLAS_STATUS_NOT_SUPPORTED | Self::CUBLAS_STATUS_ARCH_MISMATCH => {
                ErrorKind::Unsupported
            }
            _ => ErrorKind::Driver,
        };
        (self.name(), kind, "")
    }
}

#[inline]
pub(crate) fn check_call(
    call: &'static str,
    outcome: Result<impl Status, MissingSymbol>,
) -> Result<()> {
    match outcome? {
        status if status.number() == 0 => Ok(()),
        status => Err(failure(&call, Some(call), status)),
    }
}

/// Checks the answer to a query. An unfinished stream or event is no failure.
#[inline]
pub(crate) fn is_complete(
    call: &'static str,
    outcome: Result<CUresult, MissingSymbol>,
) -> Result<bool> {
    match outcome {
        Ok(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
        outcome => check_call(call, outcome).map(|()| true),
    }
}

/// Turns what a function of [`sys`](crate::sys) returned into a result, with the kind and the advice that
/// the library's own errors have. The message names the caller's line. Does not block.
#[track_caller]
pub fn check(outcome: Result<impl Status, MissingSymbol>) -> Result<()> {
    let line = std::panic::Location::caller();
    match outcome? {
        status if status.number() == 0 => Ok(()),
        status => Err(failure(&format_args!("the call at {line}"), None, status)),
    }
}

/// What the driver would say in the child of a fork.
#[cold]
pub(crate) fn forked() -> Error {
    failure(
        &"a call on the parent's device",
        None,
        CUresult::CUDA_ERROR_NOT_INITIALIZED,
    )
}

#[cold]
fn failure(what: &dyn fmt::Display, call: Option<&'static str>, status: impl Status) -> Error {
    let code = status.number();
    let (name, kind, advice) = status.explain();
    let name = name.unwrap_or("an unknown status");
    let message = format!("{what} failed with {name} ({code}){advice}");
    Error(Arc::new(Details {
        kind,
        message,
        call,
        code: Some(code),
    }))
}

/// Calls a function of a table and checks its status.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::error::check_call(stringify!($function), $table.$function($($argument),*))
    };
}
pub(crate) use call;

/// Formats an [`ErrorKind::InvalidInput`] error.
macro_rules! invalid {
    ($($message:tt)*) => {
        $crate::Error::new($crate::ErrorKind::InvalidInput, format!($($message)*))
    };
}
pub(crate) use invalid;

/// Runs a step of a drop, which has nobody to report to. It gets a second try, since giving up on a
/// passing failure would leak or leave the thread changed.
#[inline]
pub(crate) fn quietly(mut step: impl FnMut() -> Result<()>) {
    _ = step().or_else(|_| step());
}
