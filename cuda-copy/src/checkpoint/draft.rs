//! The hidden file that a save writes, and that then takes the place of the real one.
//!
//! A save holds a lock on its draft, and the system releases it however the process ends. So a draft that
//! nobody has locked was left by a save that was killed.

use std::fs::{self, DirEntry, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use tempfile::NamedTempFile;

use super::file::failed;
use crate::Result;

const PREFIX: &str = ".cuda-copy-";
const SUFFIX: &str = ".draft";

/// Where a lock may not show, a draft is abandoned once nothing has been written to it for this long.
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

/// How the drafts' names start that were made under the running kernel, in any container. A shared file
/// system may not show us the locks of other machines.
static LOCAL_PREFIX: LazyLock<String> = LazyLock::new(|| {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    format!("{PREFIX}{}-", boot.as_deref().map_or("local", str::trim))
});

/// Dropping it deletes the file.
pub(super) struct Draft<'a> {
    file: NamedTempFile,
    path: &'a Path,
    folder: &'a Path,
}

impl<'a> Draft<'a> {
    /// Starts the file that will be at `path`, with the owner and permissions of the `earlier` one.
    pub(super) fn new(path: &'a Path, earlier: Option<&Metadata>) -> Result<Self> {
        let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
        let (folder, fail) = (folder.unwrap_or(".".as_ref()), |it| {
            failed("save", path, it)
        });
        remove_abandoned(folder);
        let file = (tempfile::Builder::new()
            .prefix(&*LOCAL_PREFIX)
            .suffix(SUFFIX))
        .make_in(folder, create_locked)
        .map_err(fail)?;
        if let Some(earlier) = earlier {
            copy_access(file.as_file(), earlier).map_err(fail)?;
        }
        Ok(Self { file, path, folder })
    }

    pub(super) fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Puts the bytes on the disk, and then the name.
    pub(super) fn publish(self) -> Result<()> {
        let fail = |error| failed("save", self.path, error);
        self.file().sync_all().map_err(fail)?;
        self.file.persist(self.path).map_err(|it| fail(it.error))?;
        // Windows cannot open a folder as a file.
        if cfg!(unix) {
            let synced = File::open(self.folder).and_then(|it| it.sync_all());
            where_possible(synced).map_err(|it| failed("sync the folder of", self.path, it))?;
        }
        Ok(())
    }
}

/// `AlreadyExists` has the caller try another name.
fn create_locked(path: &Path) -> io::Result<File> {
    // It is made as any new file is, and not for its owner alone.
    let file = File::create_new(path)?;
    // Until it is locked, another save may take it for abandoned, and then deletes it under a lock of its
    // own. On a file system without locks, it is kept by being new.
    match matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || !path.try_exists()? {
        true => Err(ErrorKind::AlreadyExists.into()),
        false => Ok(file),
    }
}

/// What this process may not list, open or delete is left for a save that may, and is no failure of this one.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder)
        .into_iter()
        .flatten()
        .map_while(Result::ok)
    {
        _ = remove_if_abandoned(&entry);
    }
}

fn remove_if_abandoned(entry: &DirEntry) -> io::Result<()> {
    let name = entry.file_name();
    let name = name.to_string_lossy();
    if !(name.starts_with(PREFIX) && name.ends_with(SUFFIX) && entry.file_type()?.is_file()) {
        return Ok(());
    }
    let pause = entry.metadata()?.modified()?.elapsed();
    let is_old = pause.is_ok_and(|it| it > LONGEST_PAUSE);
    if !is_old && !name.starts_with(&*LOCAL_PREFIX) {
        return Ok(());
    }
    let file = File::open(entry.path())?;
    match file.try_lock_shared() {
        Ok(()) => fs::remove_file(entry.path()),
        Err(TryLockError::Error(_)) if is_old => fs::remove_file(entry.path()),
        Err(_) => Ok(()),
    }
}

/// Any member of a group may give it a file, but only root may give one to another user. That comes last,
/// since only its owner may be sure to set a file's permissions.
fn copy_access(file: &File, earlier: &Metadata) -> io::Result<()> {
    #[cfg(unix)]
    use std::os::unix::fs::{MetadataExt, fchown};

    #[cfg(unix)]
    where_possible(fchown(file, None, Some(earlier.gid())))?;
    file.set_permissions(earlier.permissions())?;
    #[cfg(unix)]
    where_possible(fchown(file, Some(earlier.uid()), None))?;
    Ok(())
}

/// A save goes on without a step that this user has no right to, or that the file system does not have.
fn where_possible(outcome: io::Result<()>) -> io::Result<()> {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};

    outcome.or_else(|error| match error.kind() {
        PermissionDenied | InvalidInput | Unsupported => Ok(()),
        _ => Err(error),
    })
}
