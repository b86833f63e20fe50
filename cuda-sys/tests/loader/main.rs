//! The loader, against tiny C libraries that play NVIDIA's.

#![cfg(target_os = "linux")]

mod driver;
mod places;
mod sandbox;
mod settings;
mod versions;

use cuda_sys::{Libraries, Library, LoadError};

/// Loads `library`, and gives the file that it came from.
fn load(library: Library) -> Result<std::path::PathBuf, LoadError> {
    let libraries = Libraries::system();
    let path = match library {
        Library::Driver => libraries.driver()?.path(),
        Library::Runtime => libraries.runtime()?.path(),
        _ => libraries.cublas()?.path(),
    };
    Ok(path.unwrap().to_owned())
}

#[track_caller]
fn assert_loads(library: Library, file: &str) {
    match load(library) {
        Ok(path) => assert_eq!(path, sandbox::path(file)),
        Err(error) => panic!("{error}"),
    }
}

#[track_caller]
fn assert_fails(library: Library, phrases: &[&str]) {
    let error = load(library).unwrap_err();
    assert_eq!(error.library(), library);
    let message = error.to_string();
    for phrase in phrases {
        assert!(message.contains(phrase), "no `{phrase}` in:\n{message}");
    }
}

/// Loads a file for good, as another library in the process would.
fn preload(file: &str) {
    // SAFETY: the fakes have no initializers.
    std::mem::forget(unsafe { libloading::Library::new(sandbox::path(file)) }.unwrap());
}

fn is_mapped(file: &str) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.contains(sandbox::path(file).to_str().unwrap())
}
