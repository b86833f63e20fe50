//! The list of cases, in the order of the table.

mod batches;
mod busy;
mod decode;
mod fused;
mod gemm;
mod graph_memory;
mod latency;
mod mapping;
mod memory;
mod overlap;
mod process;
mod random_transfers;
mod replay;
mod sharing;
mod swapping;
mod tensors;
mod thin;
mod transfers;

use anyhow::Result;
use cuda_copy::Space::{Device, Pinned};
use cuda_copy::{bf16, f16};
use cuda_copy_tests::draws::Family;
pub use decode::simulated as decode_kernels;
pub use gemm::first_product;
#[cfg(unix)]
pub use mapping::attach_here;
pub use process::first_upload;

use crate::args::size_name;
use crate::bench::Bench;
use crate::{KIB, MIB, targets};

/// Where a case runs. Neighbours in the list that agree on it share a process.
#[derive(Clone, Copy, PartialEq)]
pub enum Process {
    Shared,
    /// One that may use only so many CPUs.
    Cores(usize),
    /// One whose pools no other case has grown.
    Fresh,
    /// One in which no two streams share a connection to the GPU.
    ManyConnections,
    /// The explorer's own.
    Explorer,
}

/// A machine's speed drifts between one contender and the next, so most cases run several times. An odd
/// number of rounds has a median.
const ROUNDS: usize = 3;

type Run = Box<dyn Fn(&Bench) -> Result<()>>;

pub struct Case {
    pub name: String,
    pub process: Process,
    /// How often it runs, whatever its results are.
    pub rounds: usize,
    pub run: Run,
}

impl Case {
    /// What filters are matched against.
    pub fn path(&self) -> String {
        let group = if targets::exist_for(&self.name) {
            "target"
        } else {
            "extra"
        };
        format!("{group}/{}", self.name)
    }
}

struct List {
    cases: Vec<Case>,
    process: Process,
}

impl List {
    fn add(&mut self, name: impl Into<String>, run: impl Fn(&Bench) -> Result<()> + 'static) {
        self.push(name.into(), ROUNDS, Box::new(run));
    }

    /// Adds a case that takes seconds, or that must find the pools as no earlier round has left them.
    fn once(&mut self, name: impl Into<String>, run: impl Fn(&Bench) -> Result<()> + 'static) {
        self.push(name.into(), 1, Box::new(run));
    }

    fn push(&mut self, name: String, rounds: usize, run: Run) {
        let process = self.process;
        self.cases.push(Case {
            name,
            process,
            rounds,
            run,
        });
    }
}

pub fn all() -> Vec<Case> {
    let mut list = List {
        cases: Vec::new(),
        process: Process::Explorer,
    };
    list.once("explore-transfers", random_transfers::explore);
    for family in Family::ALL {
        list.once(format!("explore-{family}"), move |b| {
            gemm::explore(b, family)
        });
    }
    list.process = Process::Shared;
    copies(&mut list);
    products(&mut list);
    small_calls(&mut list);
    beside_other_work(&mut list);
    list.process = Process::Fresh;
    footprints(&mut list);
    mappings(&mut list);
    list.process = Process::ManyConnections;
    list.add("echo-behind-kernels", busy::behind_kernels);
    for cores in [2, 4] {
        list.process = Process::Cores(cores);
        list.once(format!("cores-{cores}-up"), |b| transfers::up(b, 256 * MIB));
        list.once(format!("cores-{cores}-down"), |b| {
            transfers::down(b, 256 * MIB)
        });
    }
    list.cases
}

fn copies(list: &mut List) {
    list.add("upload-256M", transfers::upload);
    list.add("read-256M", transfers::read);
    list.add("to_vec-256M", transfers::to_vec);
    type Transfer = fn(&Bench, usize) -> Result<()>;
    for (way, run) in [("up", transfers::up as Transfer), ("down", transfers::down)] {
        for bytes in (6..=30).step_by(2).map(|power| 1 << power) {
            let name = format!("size-{way}-{}", size_name(bytes));
            match bytes < 256 * MIB {
                true => list.add(name, move |b| run(b, bytes)),
                false => list.once(name, move |b| run(b, bytes)),
            }
        }
    }
    list.add("pinned-up-64M", |b| transfers::pinned(b, Device, Pinned));
    list.add("pinned-down-64M", |b| transfers::pinned(b, Pinned, Device));
    list.add("write_many-256B", batches::write_many);
    list.add("download_many-256B", batches::download_many);
    list.add("copy_blocks-device", batches::copy_blocks);
    list.once("checkpoint-90", |b| tensors::checkpoint(b, 90, &[42 * MIB]));
    list.once("checkpoint-18000", |b| {
        tensors::checkpoint(b, 18_000, &[256 * KIB, KIB])
    });
    list.once("load_into-18000", |b| {
        tensors::load_into(b, 18_000, &[256 * KIB, KIB])
    });
    list.add("f32-as-bf16-256M", tensors::narrowed);
    list.once("cuda-slice-256M", sharing::cuda_slice);
}

fn products(list: &mut List) {
    list.once("gemm-side-f32", gemm::cubes::<f32>);
    list.once("gemm-side-f64", gemm::cubes::<f64>);
    list.once("gemm-side-f16", gemm::cubes::<f16>);
    list.once("gemm-side-bf16", gemm::cubes::<bf16>);
    list.add("gemm-scattered-8", |b| gemm::scattered(b, 8));
    list.add("gemm-scattered-64", |b| gemm::scattered(b, 64));
    list.add("gemm-separate-64", |b| gemm::separate(b, 64));
    list.add("gemm-mixed-10000", |b| gemm::mixed(b, false));
    list.add("gemm-mixed-10000-replayed", |b| gemm::mixed(b, true));
    list.add("gemm-experts", gemm::experts);
    list.once("gemm-long-mended", gemm::mended);
    list.once("routed-128-experts", |b| {
        gemm::routed(b, &gemm::MANY_EXPERTS)
    });
    list.once("routed-8-experts", |b| {
        gemm::routed(b, &gemm::LARGE_EXPERTS)
    });
    list.add("routed-adapters", gemm::adapters);
    list.add("indexed-f64", gemm::block_sparse);
    list.once("gemm-first", gemm::start);
    list.add("fused-layer", fused::layer);
    list.add("fused-host", fused::host_time);
    list.add("fused-fp8", fused::eight_bits);
}

fn small_calls(list: &mut List) {
    list.add("chain-500", |b| latency::chain(b, false));
    list.add("chain-500-replayed", |b| latency::chain(b, true));
    for (way, is_replayed) in [("eager", false), ("replayed", true)] {
        for batch in [1, 16] {
            list.add(format!("decode-{way}-{batch}"), move |b| {
                decode::step(b, batch, is_replayed)
            });
        }
    }
    list.add("round-trip", latency::round_trip);
    list.add("replay-100-buffers", replay::host_time);
    list.add("gemm-borrowed", sharing::borrowed_gemm);
    list.add("hand-over", sharing::hand_over);
    list.add("cuda-rt-copy", thin::copy);
    list.add("await-4B", latency::awaited);
    list.once("first-upload", process::start);
}

fn beside_other_work(list: &mut List) {
    list.add("pipeline", overlap::pipeline);
    list.once("kv-swap-out", |b| swapping::swap(b, swapping::Swap::Out));
    list.once("kv-swap-in", |b| swapping::swap(b, swapping::Swap::In));
    list.add("replay-among-readers", replay::among_readers);
    list.add("echo-beside-read", |b| busy::beside_bulk(b, true));
    list.add("echo-beside-write", |b| busy::beside_bulk(b, false));
    list.once("wait-500ms", busy::long_wait);
    list.add("paced-1M", busy::paced_uploads);
    list.once("await-among-100000", busy::crowded_await);
    list.add("parts-2", memory::parts);
    for bytes in [64, 4 * KIB, 16 * KIB + 8, 64 * KIB, 256 * KIB] {
        let name = format!("threads-16-{}", size_name(bytes));
        list.add(name, move |b| memory::round_trips(b, bytes));
    }
    list.once("threads-4-up", transfers::threads);
}

fn footprints(list: &mut List) {
    list.once("idle", process::idle);
    list.once("steady", process::steady);
    list.once("graphs-32-memory", decode::memory);
    list.once("graphs-67-memory", graph_memory::batch_sizes);
    list.once("graph-doubling-memory", graph_memory::doubling);
    list.once("graph-output-memory", graph_memory::kept_output);
    list.once("pin-2G", memory::pin);
    list.once("lists-10M", memory::long_lists);
}

fn mappings(list: &mut List) {
    list.once("sleep-8G", mapping::sleep);
    list.once("wake-8G", mapping::wake);
    list.once("discard-8G", mapping::discard);
    #[cfg(unix)]
    list.once("attach-8G", mapping::attach);
    for side in [128, 8192] {
        list.once(format!("mapped-gemm-{side}"), move |b| {
            mapping::work(b, side, true)
        });
        list.once(format!("mapped-copy-{side}"), move |b| {
            mapping::work(b, side, false)
        });
    }
}
