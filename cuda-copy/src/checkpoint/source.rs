//! A file that tensors are read from: keeping it within reach, and noticing that it has changed.

use std::fs::{self, File, Metadata};
use std::hash::BuildHasher;
use std::io;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustc_hash::FxBuildHasher;

use super::file::{self, failed};
use crate::Result;

/// The bytes at each end of a file that are compared. They show most writes that its times do not, as when
/// the clock has not ticked since the write before.
const END: usize = 1 << 10;

/// How many [`Permit`]s there are.
static PERMITS: AtomicUsize = AtomicUsize::new(0);

/// The right to keep one file open. All checkpoints together get a quarter of the process's limit.
struct Permit;

impl Permit {
    fn take() -> Option<Self> {
        let (earlier, permit) = (PERMITS.fetch_add(1, Ordering::Relaxed), Self);
        (earlier < most_open_files() / 4).then_some(permit)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        PERMITS.fetch_sub(1, Ordering::Relaxed);
    }
}

fn most_open_files() -> usize {
    #[cfg(target_os = "linux")]
    // SAFETY: the call has no terms.
    if let Ok(most) = usize::try_from(unsafe { libc::sysconf(libc::_SC_OPEN_MAX) }) {
        return most;
    }
    1024
}

pub(super) struct Source {
    /// As it was given, for messages.
    pub(super) path: PathBuf,
    /// The process may change its working folder.
    absolute: PathBuf,
    /// `None` if the file is opened again for each read.
    file: Option<Arc<File>>,
    permit: Option<Permit>,
    as_opened: Metadata,
    ends: u64,
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (file, fail) = (file::open(path)?, |error| failed("load", path, error));
        let as_opened = file.metadata().map_err(fail)?;
        Ok(Self {
            path: path.to_owned(),
            absolute: path::absolute(path).map_err(fail)?,
            ends: hash_ends(&file, as_opened.len()).map_err(fail)?,
            file: Some(Arc::new(file)),
            permit: None,
            as_opened,
        })
    }

    /// The file's size when it was opened.
    pub(super) fn size(&self) -> u64 {
        self.as_opened.len()
    }

    /// Closes the file, unless the process has room to keep it open.
    pub(super) fn close_if_crowded(&mut self) {
        self.permit = Permit::take();
        self.file.take_if(|_| self.permit.is_none());
    }

    /// Fails if the file was closed, and its path leads to it no longer.
    pub(super) fn file(&self) -> io::Result<Arc<File>> {
        if let Some(file) = &self.file {
            return Ok(file.clone());
        }
        let verify = |found: Metadata| match is_same_file(&found, &self.as_opened) {
            true => Ok(()),
            false => Err(changed()),
        };
        // Opening a pipe could wait for ever.
        verify(fs::metadata(&self.absolute)?)?;
        let file = File::open(&self.absolute)?;
        verify(file.metadata()?).map(|()| Arc::new(file))
    }

    /// Fails if the file's bytes may differ from those that it had when it was opened.
    pub(super) fn check(&self) -> io::Result<()> {
        let file = self.file()?;
        let now = file.metadata()?;
        if now.len() < self.size() {
            return Err(io::Error::other(
                "it was truncated or changed after the checkpoint was opened: open it again",
            ));
        }
        let has_changed = now.len() != self.size()
            || now.modified()? != self.as_opened.modified()?
            || hash_ends(&file, now.len())? != self.ends;
        #[cfg(unix)]
        let has_changed = has_changed || self.was_backdated(&file, &now)?;
        if has_changed { Err(changed()) } else { Ok(()) }
    }

    /// Whether something has written to the file and set its time back, as `cp -p` may. That moves the time
    /// of its last change of status. So do a new name, link, mode or owner, which leave the bytes alone.
    #[cfg(unix)]
    fn was_backdated(&self, file: &File, now: &Metadata) -> io::Result<bool> {
        use std::os::unix::fs::MetadataExt;

        let time = |it: &Metadata| (it.ctime(), it.ctime_nsec());
        let status = |it: &Metadata| (it.nlink(), it.mode(), it.uid(), it.gid());
        Ok(time(now) != time(&self.as_opened)
            && fs::metadata(&self.absolute).is_ok_and(|it| is_same_file(&it, now))
            // `now` may be from the middle of a rename.
            && status(&file.metadata()?) == status(&self.as_opened))
    }
}

fn changed() -> io::Error {
    io::Error::other("it was changed after the checkpoint was opened: open it again")
}

#[cfg(unix)]
fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;

    (a.dev(), a.ino(), a.file_type()) == (b.dev(), b.ino(), b.file_type())
}

#[cfg(windows)]
fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
    use std::os::windows::fs::MetadataExt;

    (a.creation_time(), a.last_write_time()) == (b.creation_time(), b.last_write_time())
}

fn hash_ends(file: &File, size: u64) -> io::Result<u64> {
    let (mut ends, len) = ([[0; END]; 2], size.min(END as u64));
    for (end, position) in ends.iter_mut().zip([0, size - len]) {
        file::read_at(file, &mut end[..len as usize], position)?;
    }
    Ok(FxBuildHasher.hash_one(ends.as_flattened()))
}
