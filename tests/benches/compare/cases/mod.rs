//! The list of cases, in the order of the table.

mod batches;
mod gemm;
mod latency;
mod overlap;
mod process;
mod transfers;

use anyhow::Result;

pub use process::first_upload;

use crate::args::size_name;
use crate::bench::Bench;
use crate::row::Goal::{self, Record, Speed};
use crate::{KIB, MIB};
use cuda_copy::Space::{Device, Pinned};

/// Where a case runs. Neighbours in the list that agree on it share a process.
#[derive(Clone, Copy, PartialEq)]
pub enum Process {
    Shared,
    /// One that may use only so many CPUs.
    Cores(usize),
    /// One whose pools no other case has grown.
    Fresh,
}

type Run = Box<dyn Fn(&Bench) -> Result<()>>;

pub struct Case {
    group: &'static str,
    pub name: String,
    pub process: Process,
    pub run: Run,
}

impl Case {
    /// What filters are matched against.
    pub fn path(&self) -> String {
        format!("{}/{}", self.group, self.name)
    }
}

struct List {
    cases: Vec<Case>,
    group: &'static str,
    process: Process,
}

impl List {
    fn add(&mut self, name: impl Into<String>, run: impl Fn(&Bench) -> Result<()> + 'static) {
        let Self { group, process, .. } = *self;
        self.cases.push(Case {
            group,
            name: name.into(),
            process,
            run: Box::new(run),
        });
    }
}

pub fn all() -> Vec<Case> {
    let mut list = List {
        cases: Vec::new(),
        group: "target",
        process: Process::Shared,
    };
    targets(&mut list);
    list.group = "extra";
    extras(&mut list);
    list.cases
}

fn targets(list: &mut List) {
    list.add("upload-256M", transfers::upload);
    list.add("read-256M", transfers::read);
    list.add("to_vec-256M", transfers::to_vec);
    type Transfer = fn(&Bench, usize, Goal) -> Result<()>;
    for (way, run) in [("up", transfers::up as Transfer), ("down", transfers::down)] {
        for bytes in (6..=30).step_by(2).map(|power| 1 << power) {
            let goal = Speed(if bytes >= 16 * MIB { 2.5 } else { 0.9 });
            list.add(format!("size-{way}-{}", size_name(bytes)), move |b| {
                run(b, bytes, goal)
            });
        }
    }
    list.add("pinned-up-64M", |b| transfers::pinned(b, Device, Pinned));
    list.add("pinned-down-64M", |b| transfers::pinned(b, Pinned, Device));
    list.add("write_many-256B", |b| {
        batches::write_many(b, 256, Speed(40.0), Speed(12.0))
    });
    list.add("write_many-4K", |b| {
        batches::write_many(b, 4 * KIB, Speed(15.0), Record)
    });
    list.add("download_many-256B", batches::download_many);
    list.add("copy_blocks-device", |b| {
        batches::copy_blocks(b, Device, Device)
    });
    list.add("copy_blocks-up", |b| {
        batches::copy_blocks(b, Device, Pinned)
    });
    list.add("copy_blocks-down", |b| {
        batches::copy_blocks(b, Pinned, Device)
    });
    for batch in [8, 64] {
        let goals = [Speed(2.2), Goal::Cost(1.3)];
        list.add(format!("gemm-scattered-{batch}"), move |b| {
            gemm::scattered(b, batch, goals)
        });
        list.add(format!("gemm-even-{batch}"), move |b| {
            gemm::even(b, batch, Goal::Cost(1.2))
        });
    }
    list.add("chain-500", latency::chain);
    list.add("round-trip", latency::round_trip);
    list.add("pipeline", overlap::pipeline);
    list.add("kv-swap", overlap::kv_swap);
}

fn extras(list: &mut List) {
    list.add("threads-4-up", transfers::threads);
    // On either side of the planner's thresholds for the count and the size of copies.
    let over_the_link = [(4, 256), (8, 256), (256, 64 * KIB), (256, 256 * KIB)];
    let on_the_device = [(2, 256), (4, 256), (16, 4 * MIB), (16, 16 * MIB)];
    for (way, spaces, shapes) in [
        ("up", [Device, Pinned], over_the_link),
        ("down", [Pinned, Device], over_the_link),
        ("device", [Device, Device], on_the_device),
    ] {
        for (count, size) in shapes {
            let name = format!("route-{way}-{count}x{}", size_name(size));
            list.add(name, move |b| batches::routes(b, spaces, count, size));
        }
    }
    list.add("scale-1M-writes", batches::scale_writes);
    list.add("scale-1M-blocks", batches::scale_blocks);
    list.add("gemm-scattered-1024", |b| {
        gemm::scattered(b, 1024, [Record; 2])
    });
    list.add("gemm-even-1024", |b| gemm::even(b, 1024, Record));
    list.add("gemm-separate-64", |b| gemm::separate(b, 64));
    list.add("await-4B", latency::awaited);
    list.add("first-upload", process::start);
    for cores in [2, 4] {
        list.process = Process::Cores(cores);
        list.add(format!("cores-{cores}-up"), |b| {
            transfers::up(b, 256 * MIB, Speed(1.0))
        });
        list.add(format!("cores-{cores}-down"), |b| {
            transfers::down(b, 256 * MIB, Speed(1.0))
        });
    }
    list.process = Process::Fresh;
    list.add("idle", process::idle);
    list.add("steady", process::steady);
}
