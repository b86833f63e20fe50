//! Reading and writing by position, so that threads can share a file.

use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::headroom::Exhausted;
use crate::{Error, ErrorKind, Result};

/// What is wrong with the file at `path`.
pub(super) fn unusable(path: &Path, cause: impl Display) -> Error {
    super::invalid(format!("cannot load {}: {cause}", path.display()))
}

/// The file at `path` lists more than the host has memory for.
pub(super) fn no_memory(path: &Path) -> Error {
    let path = path.display();
    let message = format!("cannot load {path}: out of host memory for what it lists: {Exhausted}");
    Error::new(ErrorKind::OutOfMemory, message)
}

/// The system's failure to `verb` the file at `path`.
pub(super) fn failed(verb: &str, path: &Path, error: io::Error) -> Error {
    let kind = match error.kind() {
        io::ErrorKind::NotFound => ErrorKind::InvalidInput,
        io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
        _ => ErrorKind::Io,
    };
    Error::new(kind, format!("cannot {verb} {}: {error}", path.display()))
}

/// Opens an ordinary file.
pub(super) fn open(path: &Path) -> Result<File> {
    // Opening a pipe could wait for ever.
    let about = fs::metadata(path).map_err(|error| failed("load", path, error))?;
    if !about.is_file() {
        return Err(unusable(path, "it is not an ordinary file"));
    }
    File::open(path).map_err(|error| failed("load", path, error))
}

/// Repeats `step`, which gets the bytes done so far, until there are `len`. `stuck` is the error of a
/// step that does none.
fn repeat(
    len: usize,
    stuck: &str,
    mut step: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match step(done) {
            Ok(0) => return Err(io::Error::other(stuck)),
            Ok(count) => done += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub(super) fn read_at(file: &File, dst: &mut [u8], position: u64) -> io::Result<()> {
    repeat(dst.len(), "it was truncated after it was opened", |done| {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::read_at(file, &mut dst[done..], position + done as u64);
        #[cfg(windows)]
        return std::os::windows::fs::FileExt::seek_read(
            file,
            &mut dst[done..],
            position + done as u64,
        );
    })
}

pub(super) fn write_at(file: &File, src: &[u8], position: u64) -> io::Result<()> {
    repeat(src.len(), "it takes no more bytes", |done| {
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::write_at(file, &src[done..], position + done as u64);
        #[cfg(windows)]
        return std::os::windows::fs::FileExt::seek_write(
            file,
            &src[done..],
            position + done as u64,
        );
    })
}
