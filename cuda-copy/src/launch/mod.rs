//! Loading modules and launching their kernels.

mod arguments;
mod check;
mod config;
mod enqueue;
pub(crate) mod kernels;
mod module;

pub use arguments::{Argument, Arguments, ByValue};
pub use config::{Dim3, LaunchConfig};
pub(crate) use enqueue::RawLaunch;
pub use module::{Kernel, Module};
