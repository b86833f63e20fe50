//! Finding the control groups (cgroups) that limit the memory of this process.

use std::fs;
use std::path::{Component, Path, PathBuf};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Version {
    V1,
    V2,
}

/// A place where a hierarchy of groups shows as folders.
pub(super) struct Mount {
    pub(super) version: Version,
    /// The group that is the top folder, named as `/proc/self/cgroup` would name it.
    top: PathBuf,
    point: PathBuf,
}

/// The text of one of the kernel's files. A system that lacks or hides it sets no limit by it, so that
/// gives no text. A path in it may be any bytes.
pub(super) fn text(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

fn has_memory(controllers: &str) -> bool {
    controllers.split(',').any(|name| name == "memory")
}

impl Mount {
    /// The mounts that may have the memory controller, in the file system whose root is `root`.
    pub(super) fn all(root: &Path) -> Vec<Self> {
        let parse = |line: &str| {
            let (place, kind) = line.split_once(" - ")?;
            let version = match Vec::from_iter(kind.split(' '))[..] {
                ["cgroup2", ..] => Version::V2,
                ["cgroup", _, options] if has_memory(options) => Version::V1,
                _ => return None,
            };
            let mut paths = place.split(' ').skip(3).map(unescape);
            Some(Self {
                version,
                top: paths.next()?,
                point: root.join(paths.next()?.strip_prefix("/").ok()?),
            })
        };
        let table = text(&root.join("proc/self/mountinfo"));
        table.lines().filter_map(parse).collect()
    }

    /// The folder of the process's group and those of its ancestors, innermost first, as far as this mount
    /// shows them. `membership` is the text of `/proc/self/cgroup`.
    pub(super) fn lineage(&self, membership: &str) -> Vec<PathBuf> {
        let group = membership.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            let is_of_this = match self.version {
                Version::V1 => has_memory(controllers),
                Version::V2 => controllers.is_empty(),
            };
            is_of_this.then_some(Path::new(group))
        });
        let own = group.and_then(|group| self.folder_of(group));
        let folders = own.iter().flat_map(|own| own.ancestors());
        let shown = folders.take_while(|folder| folder.starts_with(&self.point));
        shown.map(Path::to_owned).collect()
    }

    fn folder_of(&self, group: &Path) -> Option<PathBuf> {
        let climbs = |path: &Path| {
            let ups = path.components().filter(|it| *it == Component::ParentDir);
            ups.count()
        };
        if let Ok(below) = group.strip_prefix(&self.top) {
            return (climbs(below) == 0).then(|| self.point.join(below));
        }
        // A mount from outside the process's cgroup namespace has a top such as `/../..`, which says how
        // deep the namespace lies but not under which names.
        let unnamed = climbs(&self.top).saturating_sub(climbs(group));
        if unnamed == 0 {
            return None;
        }
        let mut folders = vec![self.point.clone()];
        for _ in 0..unnamed {
            let entries = folders.iter().flat_map(fs::read_dir).flatten().flatten();
            folders = entries.map(|entry| entry.path()).collect();
        }
        let names = (group.components()).filter(|it| matches!(it, Component::Normal(_)));
        let (below, id) = (PathBuf::from_iter(names), std::process::id().to_string());
        (folders.iter().map(|folder| folder.join(&below))).find(|folder| {
            text(&folder.join("cgroup.procs"))
                .lines()
                .any(|it| it == id)
        })
    }
}

/// `mountinfo` writes four characters in octal. The backslash is last, so that it starts no further escape.
fn unescape(path: &str) -> PathBuf {
    let escapes = [
        (r"\040", " "),
        (r"\011", "\t"),
        (r"\012", "\n"),
        (r"\134", r"\"),
    ];
    let plain = |path: String, (code, letter)| path.replace(code, letter);
    escapes.into_iter().fold(path.to_owned(), plain).into()
}
