//! Reading the limits on the process's memory, and how much of each is in use.

use std::path::{Path, PathBuf};

use super::cgroup::{Mount, Version, text};

/// More than any host has: a process can address no more. Version 1 writes a larger number for no limit.
pub(super) const ANY_HOST: usize = 1 << 47;

/// The size of the machine's memory, or a cgroup's limit. Beyond it the kernel kills a process.
pub(super) struct Limit {
    pub(super) bytes: usize,
    /// What all processes under the limit hold that the kernel can neither discard nor swap out.
    pub(super) used: usize,
    /// The file that states it.
    pub(super) file: PathBuf,
}

/// The kernel's files.
pub(super) struct System {
    root: PathBuf,
    mounts: Vec<Mount>,
}

impl System {
    pub(super) fn at(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            mounts: Mount::all(root),
        }
    }

    /// The limits as they are now. They can change, and the process can be moved to another group.
    pub(super) fn limits(&self) -> Vec<Limit> {
        let file = self.root.join("proc/meminfo");
        let machine = text(&file);
        let free_swap = sum(&machine, &["SwapFree:"]) << 10;
        let mut limits = Vec::from_iter(field(&machine, "MemTotal:").map(|kib| Limit {
            bytes: kib << 10,
            // `MemAvailable` would count some caches as used, such as that of ZFS.
            used: (sum(&machine, &["AnonPages:", "Shmem:"]) << 10).saturating_sub(free_swap),
            file,
        }));
        let membership = text(&self.root.join("proc/self/cgroup"));
        for mount in &self.mounts {
            let lineage = mount.lineage(&membership);
            match mount.version {
                Version::V1 => limits.extend(of_version_1(&lineage, free_swap)),
                Version::V2 => limits.extend(of_version_2(&lineage, free_swap)),
            }
        }
        limits
    }
}

fn of_version_1(lineage: &[PathBuf], free_swap: usize) -> impl Iterator<Item = Limit> {
    lineage.iter().enumerate().filter_map(move |(up, folder)| {
        let file = folder.join("memory.limit_in_bytes");
        let stated = number(&file);
        // An older kernel lets a group leave its descendants out of its limit.
        if up > 0 && (stated.is_none() || number(&folder.join("memory.use_hierarchy")) == Some(0)) {
            return None;
        }
        let stat_file = folder.join("memory.stat");
        let stat = text(&stat_file);
        // This covers the ancestors that a container does not show.
        let (bytes, file) = match field(&stat, "hierarchical_memory_limit") {
            Some(least) if stated.is_none_or(|stated| least < stated) => (least, stat_file),
            _ => (stated?, file),
        };
        let swap = field(&stat, "hierarchical_memsw_limit").map_or(free_swap, |with_swap| {
            free_swap.min(with_swap.saturating_sub(bytes + sum(&stat, &["total_swap"])))
        });
        let used = sum(&stat, &["total_rss", "total_shmem"]).saturating_sub(swap);
        Some(Limit { bytes, used, file })
    })
}

fn of_version_2(lineage: &[PathBuf], free_swap: usize) -> impl Iterator<Item = Limit> {
    let swap_left = |folder: &PathBuf| {
        let most = number(&folder.join("memory.swap.max"))?;
        Some(most.saturating_sub(number(&folder.join("memory.swap.current"))?))
    };
    lineage.iter().filter_map(move |folder| {
        let file = folder.join("memory.max");
        let bytes = number(&file)?;
        let stat = text(&folder.join("memory.stat"));
        let cached = sum(&stat, &["active_file", "inactive_file", "slab_reclaimable"]);
        let swap = (lineage.iter().filter_map(swap_left)).fold(free_swap, usize::min);
        let current = number(&folder.join("memory.current")).unwrap_or(0);
        let used = current.saturating_sub(cached + swap);
        Some(Limit { bytes, used, file })
    })
}

/// The number of bytes in a file, unless that is missing or says that there is no limit.
fn number(file: &Path) -> Option<usize> {
    parse(text(file).trim())
}

/// The same for the line of a table that starts with `name`.
fn field(table: &str, name: &str) -> Option<usize> {
    let mut lines = table.lines().map(str::split_whitespace);
    parse(lines.find_map(|mut words| (words.next()? == name).then(|| words.next())?)?)
}

fn sum(table: &str, names: &[&str]) -> usize {
    names.iter().filter_map(|name| field(table, name)).sum()
}

fn parse(word: &str) -> Option<usize> {
    word.parse().ok().filter(|&number| number < ANY_HOST)
}
