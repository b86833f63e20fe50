//! The machine's own libraries, with some of their functions replaced.

use std::collections::HashMap;
use std::ffi::{CStr, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use cuda_sys::driver::{CUjit_option, CUmodule, CUresult};
use cuda_sys::{Libraries, Library, Resolver};

use crate::routes::rivals_of_cublas;

/// Starts as [`Libraries::system`], and loads each library when that is first asked for.
#[derive(Debug, Default)]
pub struct StandIn {
    /// The address of each function that is replaced.
    replaced: HashMap<&'static CStr, usize>,
    missing: Option<Library>,
    files: Mutex<HashMap<Library, libloading::Library>>,
}

impl StandIn {
    /// Puts `function` in place of the one exported as `symbol`.
    ///
    /// # Safety
    ///
    /// It must be fit for [`Libraries::from_resolver`].
    #[must_use]
    pub unsafe fn replacing(mut self, symbol: &'static CStr, function: *const ()) -> Self {
        self.replaced.insert(symbol, function as usize);
        self
    }

    /// Has the driver refuse the images of the [rivals of cuBLAS](rivals_of_cublas).
    #[must_use]
    pub fn refusing_kernels(self) -> Self {
        // SAFETY: the function has that signature, and either fails or calls the driver's.
        unsafe { self.replacing(c"cuModuleLoadDataEx", load_unless_rival as *const ()) }
    }

    /// Makes `library` fail to load.
    #[must_use]
    pub fn without(mut self, library: Library) -> Self {
        self.missing = Some(library);
        self
    }

    /// The function tables.
    pub fn libraries(self) -> Libraries {
        // SAFETY: each function is the real one, or was vouched for when it was put in its place.
        unsafe { Libraries::from_resolver(Arc::new(self)) }
    }

    fn load(&self, library: Library) -> Result<()> {
        ensure!(self.missing != Some(library), "the test does without it");
        let system = Libraries::system();
        let path = match library {
            Library::Driver => system.driver()?.path(),
            Library::Cublas => system.cublas()?.path(),
            Library::CublasLt => system.cublas_lt()?.path(),
            _ => system.runtime()?.path(),
        };
        // SAFETY: the file is loaded already, so nothing runs.
        let file = unsafe { libloading::Library::new(path.context("it has no path")?) }?;
        self.files.lock().unwrap().insert(library, file);
        Ok(())
    }
}

impl Resolver for StandIn {
    fn open(&self, library: Library) -> Result<(), String> {
        self.load(library).map_err(|error| format!("{error:#}"))
    }

    fn resolve(&self, library: Library, symbol: &CStr) -> Option<NonNull<c_void>> {
        if let Some(&address) = self.replaced.get(symbol) {
            return NonNull::new(address as *mut c_void);
        }
        let files = self.files.lock().unwrap();
        // SAFETY: the symbol is taken only as an address.
        let found = unsafe { files[&library].get::<*mut c_void>(symbol.to_bytes_with_nul()) };
        NonNull::new(*found.ok()?)
    }
}

/// # Safety
///
/// As for `cuModuleLoadDataEx`.
unsafe extern "C" fn load_unless_rival(
    module: *mut CUmodule,
    image: *const c_void,
    count: c_uint,
    options: *mut CUjit_option,
    values: *mut *mut c_void,
) -> CUresult {
    // SAFETY: PTX ends in a zero, and a cubin or a fatbin has one in its header.
    let text = unsafe { CStr::from_ptr(image.cast()) }.to_string_lossy();
    if rivals_of_cublas().any(|it| text.contains(it.entry)) {
        return CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU;
    }
    let system = Libraries::system();
    let driver = system.driver().expect("it was loaded for this call");
    // SAFETY: these are the caller's arguments to the same function.
    unsafe { driver.cuModuleLoadDataEx(module, image, count, options, values) }
        .unwrap_or(CUresult::CUDA_ERROR_NOT_FOUND)
}
