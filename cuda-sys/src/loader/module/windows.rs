//! The system's loader on Windows.

use std::{
    ffi::{OsString, c_void},
    os::windows::ffi::OsStringExt,
    path::{Path, PathBuf},
    ptr::{self, NonNull},
};

pub(super) use libloading::os::windows::Library;
use libloading::{
    Error,
    os::windows::{LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR},
};

#[link(name = "kernel32")]
unsafe extern "system" {
    fn GetModuleHandleExW(flags: u32, name: *const u16, module: *mut *mut c_void) -> i32;
    fn GetModuleFileNameW(module: *mut c_void, name: *mut u16, capacity: u32) -> u32;
}

pub(super) fn already_loaded(name: &str) -> Result<Library, Error> {
    Library::open_already_loaded(name)
}

pub(super) fn open(file: &Path) -> Result<Library, Error> {
    // These flags leave the working folder out of the search.
    let mut flags = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
    if file.is_absolute() {
        flags |= LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR;
    }
    // SAFETY: the file is trusted (see `Module`), and NVIDIA's libraries load on any thread.
    unsafe { Library::load_with_flags(file, flags) }
}

/// The file mapped at `address`, whose library the caller keeps loaded.
pub(super) fn file_containing(address: NonNull<c_void>) -> Option<PathBuf> {
    const UNCHANGED_REFCOUNT: u32 = 2;
    const FROM_ADDRESS: u32 = 4;
    const LONGEST_PATH: u32 = 32_768;

    let mut module = ptr::null_mut();
    let mut name = vec![0; LONGEST_PATH as usize];
    // SAFETY: with `FROM_ADDRESS` the name is an address that is not read, and the buffer has the
    // stated capacity.
    let length = unsafe {
        let flags = FROM_ADDRESS | UNCHANGED_REFCOUNT;
        if GetModuleHandleExW(flags, address.as_ptr().cast(), &mut module) == 0 {
            return None;
        }
        GetModuleFileNameW(module, name.as_mut_ptr(), LONGEST_PATH)
    };
    let path = PathBuf::from(OsString::from_wide(&name[..length as usize]));
    (length > 0).then(|| path.canonicalize().unwrap_or(path))
}
