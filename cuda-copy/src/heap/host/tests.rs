//! Limits and refusals on made-up file systems.

use std::fmt::Display;
use std::fs;
use std::sync::Barrier;

use super::*;

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const V1_UNLIMITED: &str = "9223372036854771712";

/// A machine of 64 GiB.
struct Tree(tempfile::TempDir);

impl Tree {
    /// Each mount is its top group, its folder, and its type with its source and options.
    fn new(membership: &str, mounts: &[(&str, &str, &str)]) -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        tree.machine(0, 0).put("proc/self/cgroup", membership);
        let mut table = b"20 1 8:1 / /media/caf\xe9 rw - ext4 /dev/sda1 rw\n".to_vec();
        for (top, point, kind) in mounts {
            table.extend(format!("30 20 0:26 {top} {point} rw shared:4 - {kind}\n").bytes());
        }
        fs::write(tree.0.path().join("proc/self/mountinfo"), table).unwrap();
        tree
    }

    /// The process is in the group `job`, which may have 8 GiB.
    fn job() -> Self {
        let tree = Self::new("0::/job", &[("/", "/cg", V2)]);
        tree.put("cg/job/memory.max", 8 * GIB);
        tree
    }

    fn machine(&self, anonymous: usize, free_swap: usize) -> &Self {
        let [anonymous, free_swap] = [anonymous >> 10, free_swap >> 10];
        let table = format!(
            "MemTotal:   67108864 kB\nMemFree:  4 kB\nSwapFree:  {free_swap} kB\nAnonPages:  {anonymous} kB"
        );
        self.put("proc/meminfo", table)
    }

    fn put(&self, file: &str, text: impl Display) -> &Self {
        let file = self.0.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, format!("{text}\n")).unwrap();
        self
    }

    fn host(&self) -> Host {
        Host::new(Some(System::at(self.0.path())))
    }

    /// Asserts that new memory can be pinned up to about so many GiB, and that `file` stops more.
    #[track_caller]
    fn has_room_for(&self, gib: usize, file: &str) {
        let host = self.host();
        pin(&host, gib * GIB / 16 * 15).unwrap();
        let error = pin(&host, gib * GIB).err().expect("it is refused");
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.to_string().contains(&format!("/{file} ")), "{error}");
    }
}

const V1: &str = "cgroup cgroup rw,memory";
const V2: &str = "cgroup2 cgroup2 rw,nsdelegate";

fn pin(host: &Host, size: usize) -> Result<Claim<'_>> {
    Ok(host.pin(size, size, || Ok(()))?.1)
}

#[test]
fn without_a_cgroup_limit_the_machine_is_the_limit() {
    let tree = Tree::new("0::/a/b", &[("/", "/cg", V2)]);
    tree.put("cg/a/b/memory.max", "max")
        .put("cg/other/memory.max", GIB)
        .put("memory.max", GIB);
    tree.has_room_for(64, "proc/meminfo");
    tree.put("cg/a/memory.max", 100 * GIB).machine(60 * GIB, 0);
    tree.has_room_for(4, "proc/meminfo");
    tree.machine(60 * GIB, 6 * GIB);
    tree.has_room_for(10, "proc/meminfo");
}

#[test]
fn a_system_that_shows_no_files_sets_no_limit() {
    let host = Tree(tempfile::tempdir().unwrap()).host();
    assert_eq!(host.total(), ANY_HOST);
    pin(&host, 1000 * GIB).unwrap();
}

#[test]
fn under_systemd_the_least_limit_of_any_ancestor_holds() {
    let unit = r"user.slice/user-7.slice/a\x2db:c.scope";
    let tree = Tree::new(&format!("0::/{unit}"), &[("/", "/sys/fs/cgroup", V2)]);
    tree.put(&format!("sys/fs/cgroup/{unit}/memory.max"), 8 * GIB)
        .put("sys/fs/cgroup/user.slice/user-7.slice/memory.max", "max");
    tree.has_room_for(8, &format!("{unit}/memory.max"));
    tree.put("sys/fs/cgroup/user.slice/memory.max", 4 * GIB);
    tree.has_room_for(4, "user.slice/memory.max");
    assert_eq!(tree.host().total(), 4 * GIB);
}

#[test]
fn under_slurm_on_a_hybrid_system_the_jobs_limit_holds() {
    let mounts = [
        ("/", "/cg/unified", V2),
        ("/", "/cg/cpu", "cgroup cgroup rw,cpu,cpuacct"),
        ("/", "/cg/both", "cgroup cgroup rw,cpuset,memory"),
    ];
    let membership = "5:cpu,cpuacct:/x\n4:cpuset,memory:/slurm/job_1/step_0\n0::/slurmd.service";
    let tree = Tree::new(membership, &mounts);
    let limit = |group| format!("cg/{group}/memory.limit_in_bytes");
    tree.put(&limit("both/slurm/job_1/step_0"), V1_UNLIMITED)
        .put(&limit("both/slurm/job_1"), 6 * GIB)
        .put(&limit("both/x"), GIB)
        .put(&limit("cpu/slurm"), GIB)
        .put(&limit("both/slurm"), GIB)
        .put("cg/both/slurm/memory.use_hierarchy", 0);
    tree.has_room_for(6, "job_1/memory.limit_in_bytes");
}

#[test]
fn a_container_finds_its_limit_with_and_without_a_namespace() {
    for (kind, line, file) in [
        (V1, "3:memory:", "memory.limit_in_bytes"),
        (V2, "0::", "memory.max"),
    ] {
        for (group, top, folder) in [
            ("/", "/", ""),
            ("/init", "/", "init/"),
            ("/docker/1f", "/docker/1f", ""),
            ("/docker/1f/init", "/docker/1f", "init/"),
            ("/docker/1f", "/", "docker/1f/"),
            (r"/a\x2db c", r"/a\134x2db\040c", ""),
        ] {
            let tree = Tree::new(&format!("{line}{group}"), &[(top, r"/c\040g", kind)]);
            let file = format!("c g/{folder}{file}");
            tree.put(&file, 2 * GIB).has_room_for(2, &file);
        }
    }
}

#[test]
fn a_mount_from_outside_the_namespace_is_searched_for_the_process() {
    let tree = Tree::new("0::/init", &[("/../..", "/cg", V2)]);
    for (container, id, limit) in [("a", 0, GIB), ("b", std::process::id(), 3 * GIB)] {
        tree.put(&format!("cg/docker/{container}/init/cgroup.procs"), id)
            .put(&format!("cg/docker/{container}/memory.max"), limit);
    }
    tree.has_room_for(3, "docker/b/memory.max");
}

#[test]
fn a_mount_of_another_group_sets_no_limit() {
    for (group, top) in [("/docker/1f2", "/docker/1f"), ("/../outside", "/")] {
        let tree = Tree::new(&format!("0::{group}"), &[(top, "/cg", V2)]);
        tree.put("cg/memory.max", GIB);
        tree.has_room_for(64, "proc/meminfo");
    }
}

#[test]
fn version_1_tells_of_ancestors_that_a_container_hides() {
    let tree = Tree::new("3:memory:/pod/1f", &[("/pod/1f", "/cg", V1)]);
    let stat = format!("hierarchical_memory_limit {}", 5 * GIB);
    tree.put("cg/memory.limit_in_bytes", V1_UNLIMITED)
        .put("cg/memory.stat", stat);
    tree.has_room_for(5, "cg/memory.stat");
}

#[test]
fn memory_in_use_counts_unless_it_is_cache_or_can_go_to_swap() {
    let (tree, file) = (Tree::job(), "job/memory.max");
    let stat = format!("active_file {GIB}\ninactive_file {GIB}\nslab_reclaimable {GIB}");
    tree.put("cg/job/memory.current", 8 * GIB)
        .put("cg/job/memory.stat", stat);
    tree.has_room_for(3, file);
    tree.machine(0, 4 * GIB).has_room_for(7, file);
    tree.put("cg/memory.swap.max", 2 * GIB)
        .put("cg/memory.swap.current", GIB);
    tree.has_room_for(4, file);

    let tree = Tree::new("3:memory:/", &[("/", "/cg", V1)]);
    let file = "cg/memory.limit_in_bytes";
    let stat = format!("total_rss {}\ntotal_shmem {GIB}\ntotal_swap {GIB}", 4 * GIB);
    tree.put(file, 8 * GIB).put("cg/memory.stat", &stat);
    tree.has_room_for(3, file);
    tree.machine(0, 4 * GIB).has_room_for(7, file);
    let stat = format!("{stat}\nhierarchical_memsw_limit {}", 10 * GIB);
    tree.put("cg/memory.stat", stat).has_room_for(4, file);
}

#[test]
fn what_is_pinned_counts_until_it_is_unpinned() {
    let tree = Tree::job();
    let host = tree.host();
    let failure = || Err::<(), _>(Error::new(ErrorKind::Driver, "it failed"));
    assert!(host.pin(7 * GIB, 7 * GIB, failure).is_err());
    let first = pin(&host, 5 * GIB).unwrap();
    let message = pin(&host, 3 * GIB).err().unwrap().to_string();
    for phrase in ["pinning 3.0 GiB", "to 8.0 GiB", "5.0 GiB is pinned"] {
        assert!(message.contains(phrase), "{message}");
    }
    // The kernel's figure for the same pages is not added to ours.
    tree.put("cg/job/memory.current", 5 * GIB);
    pin(&host, 2 * GIB).unwrap();
    drop(first);
    tree.put("cg/job/memory.current", 0);
    pin(&host, 7 * GIB).unwrap();
}

#[test]
fn pages_that_exist_need_no_more_room() {
    let tree = Tree::job();
    let host = tree.put("cg/job/memory.current", 7 * GIB).host();
    assert!(host.pin(6 * GIB, 2 * GIB, || Ok(())).is_err());
    assert!(host.pin(6 * GIB, MIB, || Ok(())).is_ok());
}

#[test]
fn a_changed_limit_or_group_is_followed() {
    let tree = Tree::job();
    let host = tree.host();
    tree.put("cg/job/memory.max", 16 * GIB);
    pin(&host, 12 * GIB).unwrap();
    tree.put("cg/small/memory.max", GIB)
        .put("proc/self/cgroup", "0::/small");
    assert!(pin(&host, GIB).is_err() && host.total() == GIB);
}

#[test]
fn pages_that_another_thread_is_pinning_count_exactly_once() {
    // The job has 3 GiB in use, and the first thread's 2 GiB show in that early or late.
    for (meanwhile, asked, fits) in [(3, 4, false), (5, 2, true)] {
        let (tree, inside) = (Tree::job(), Barrier::new(2));
        let host = tree.put("cg/job/memory.current", 3 * GIB).host();
        std::thread::scope(|scope| {
            let second = scope.spawn(|| {
                inside.wait();
                pin(&host, asked * GIB).is_ok()
            });
            let first = host.pin(2 * GIB, 2 * GIB, || {
                tree.put("cg/job/memory.current", meanwhile * GIB);
                host.total.store(0, Relaxed);
                inside.wait();
                // The second thread stores the total when it has read the files.
                while host.total() == 0 {
                    std::thread::yield_now();
                }
                tree.put("cg/job/memory.current", 5 * GIB);
                Ok(())
            });
            assert_eq!((first.is_ok(), second.join().unwrap()), (true, fits));
        });
    }
}
