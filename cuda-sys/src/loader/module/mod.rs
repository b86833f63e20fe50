//! One handle from the system's loader.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;

use std::{
    error::Error,
    ffi::{CStr, c_void},
    path::{Path, PathBuf},
    ptr::NonNull,
};

/// A reference to a loaded library, given up on drop.
///
/// Opening one runs its initializers. A file that bears the name of one of NVIDIA's libraries in a
/// place for such libraries, or that the user's setting names, is trusted as a linked one would be.
pub(super) struct Module(os::Library);

impl Module {
    /// The library called `name`, if the process has it already.
    pub(super) fn already_loaded(name: &str) -> Option<Self> {
        os::already_loaded(name).ok().map(Self)
    }

    /// Lets the system's loader search for `name`.
    pub(super) fn by_name(name: &str) -> Result<Self, String> {
        os::open(Path::new(name)).map(Self).map_err(reason)
    }

    /// Opens exactly `file`.
    pub(super) fn by_path(file: &Path) -> Result<Self, String> {
        let file = std::path::absolute(file).map_err(|error| error.to_string())?;
        os::open(&file).map(Self).map_err(reason)
    }

    pub(super) fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the symbol is read as a plain address, which any symbol is.
        NonNull::new(*unsafe { self.0.get::<*mut c_void>(name) }.ok()?)
    }

    /// The file that provides `symbol`, with links followed.
    pub(super) fn path(&self, symbol: &CStr) -> Option<PathBuf> {
        os::file_containing(self.symbol(symbol)?)
    }
}

/// The system's own words, which libloading keeps as the source of its error.
fn reason(error: libloading::Error) -> String {
    error.source().unwrap_or(&error).to_string()
}
