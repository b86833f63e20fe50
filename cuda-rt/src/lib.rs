//! Errors of the CUDA libraries, and the process around them.
#![allow(missing_docs, missing_debug_implementations)]

pub mod error;
pub mod process;

pub use cuda_sys as sys;
pub use error::{Error, ErrorKind, Result, Status, check_status as check};
pub use process::ExitGuard;
