//! Finds and loads NVIDIA's libraries.

use std::{
    ffi::{CStr, c_void},
    mem::ManuallyDrop,
    ptr::NonNull,
    sync::Arc,
};

use crate::{Library, Resolver, table::Source};

struct Loaded(ManuallyDrop<libloading::Library>);

impl Resolver for Loaded {
    fn resolve(&self, _: Library, symbol: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the symbol is read as a plain address.
        NonNull::new(*unsafe { self.0.get::<*mut c_void>(symbol) }.ok()?)
    }
}

pub(crate) fn load(library: Library) -> Result<Source, String> {
    let names: &[&str] = match library {
        Library::Driver => &["libcuda.so.1"],
        Library::Runtime => &["libcudart.so.13", "libcudart.so.12"],
        Library::Cublas => &["libcublas.so.13", "libcublas.so.12"],
    };
    // SAFETY: NVIDIA's libraries may be loaded at any time, from any thread.
    let open = |name: &&str| unsafe { libloading::Library::new(*name) }.ok();
    let loaded = names.iter().find_map(open);
    let loaded = loaded.ok_or_else(|| format!("tried {}", names.join(", ")))?;
    Ok(Source {
        resolver: Arc::new(Loaded(ManuallyDrop::new(loaded))),
        path: None,
    })
}
