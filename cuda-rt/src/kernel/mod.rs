//! Loading modules and launching their kernels.

mod arguments;
mod launch;
mod module;

pub use arguments::{Argument, Arguments, ByValue};
pub use launch::{Dim3, LaunchConfig};
pub use module::{Kernel, Module};

/// The text that the driver left in a buffer.
pub(crate) fn text_before_nul(bytes: &[u8]) -> String {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim_end().to_owned()
}
