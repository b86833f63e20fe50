//! A simulated CUDA driver, for testing GPU code without a GPU.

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
pub use usage::{MemoryKind, Usage};

const _: () = {
    const fn is_send_and_sync<T: Send + Sync>() {}
    is_send_and_sync::<Sim>();
    is_send_and_sync::<Hold>();
    assert!(
        size_of::<usize>() == 8,
        "device addresses are host addresses, so both have 64 bits"
    );
};
