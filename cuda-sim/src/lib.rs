//! A simulated CUDA driver, for testing GPU code without a GPU.
//!
//! A [`Sim`] stands behind the same function tables as the real driver, cuBLAS, cuBLASLt and libcudart, so
//! code written on `cuda-copy`, `cuda-rt` or `cuda-sys` runs on it unchanged. Memory is host
//! memory, matrix products are computed on the CPU, and kernels are closures.
//!
//! ```
//! use cuda_copy::Stream;
//! use cuda_sim::Sim;
//!
//! let sim = Sim::new();
//! let stream = Stream::new(&sim.device(0)?)?;
//!
//! let hold = sim.hold(&stream); // stands for a kernel that runs until `hold` is dropped
//! let fence = stream.fence()?;
//! assert!(!stream.is_ready()?);
//! drop(hold);
//! fence.wait()?;
//! # Ok::<(), cuda_copy::Error>(())
//! ```
//!
//! # It is an adversary
//!
//! Queued work runs as late as the API allows, unless you choose another [`Schedule`]. New
//! memory holds junk, addresses and handles come back at once, and a query says "not ready" a few
//! times before it says "ready". Calls that hold the host on a GPU do so here, and calls that return
//! early there do too. It can play other machines ([`Profile`]) and fail any call ([`Failure`]).
//!
//! # Mistakes fail the test
//!
//! A use after free, a race, an access out of bounds, a leak, a wrong context or a wait for a held
//! stream becomes a [`Report`], which names the operations, the bytes and the seed. Races are found
//! from the order that the program asks for, so they are reported even when the bytes come out
//! right. A report that nobody claims with [`Sim::take_reports`] becomes a panic when the `Sim` or
//! the last thing opened on it is dropped. `CUDA_SIM_SEED` repeats a run.
//!
//! # What it does not see
//!
//! It says nothing about speed, and runs no PTX. It cannot see the host read pinned or managed
//! memory too early: that shows as wrong bytes. It notices host writes by checksums, which sample
//! ranges longer than 4 KiB. A function that it lacks is a missing symbol. A graph is captured from
//! one stream, and has no allocations.

#[expect(
    non_snake_case,
    clippy::too_many_arguments,
    reason = "these are C functions"
)]
mod api;
mod builder;
mod failure;
mod hold;
mod kernel;
mod machine;
mod open;
mod profile;
mod report;
mod sim;
mod usage;

pub use builder::{Builder, Schedule};
pub use failure::Failure;
pub use hold::Hold;
pub use kernel::Launch;
pub use profile::Profile;
pub use report::{Report, ReportKind};
pub use sim::Sim;
pub use usage::Usage;

const _: () = {
    const fn is_send_and_sync<T: Send + Sync>() {}
    is_send_and_sync::<Sim>();
    is_send_and_sync::<Hold>();
    assert!(
        size_of::<usize>() == 8,
        "device addresses are host addresses, so both have 64 bits"
    );
};
