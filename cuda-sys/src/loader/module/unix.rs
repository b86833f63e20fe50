//! The system's loader on Unix.

use std::{
    ffi::{CStr, OsStr, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    ptr::NonNull,
};

use libloading::Error;
pub(super) use libloading::os::unix::Library;

pub(super) fn already_loaded(name: &str) -> Result<Library, Error> {
    // SAFETY: nothing is loaded, so no initializer runs.
    unsafe { Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
}

pub(super) fn open(file: &Path) -> Result<Library, Error> {
    // Binding now makes a mismatched dependency an error here, not an abort in some later call.
    // SAFETY: the file is trusted (see `Module`), and NVIDIA's libraries load on any thread.
    unsafe { Library::open(Some(file), libc::RTLD_NOW | libc::RTLD_LOCAL) }
}

/// The file mapped at `address`, whose library the caller keeps loaded.
pub(super) fn file_containing(address: NonNull<c_void>) -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` accepts any address, and has filled `info` unless it returns zero. The name
    // is null or a C string that lives as long as the library.
    let name = unsafe {
        if libc::dladdr(address.as_ptr(), info.as_mut_ptr()) == 0 {
            return None;
        }
        CStr::from_ptr(NonNull::new(info.assume_init().dli_fname.cast_mut())?.as_ptr())
    };
    let path = Path::new(OsStr::from_bytes(name.to_bytes()));
    Some(path.canonicalize().unwrap_or_else(|_| path.to_owned()))
}
