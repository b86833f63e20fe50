//! Many copies in one call.
//!
//! The plan merges neighbours within an allocation. Many small copies become one launch of the
//! gather/scatter kernel, which reads its table from pinned memory. The rest go to the driver, by its batch
//! call where that suits them. Where the bytes on the link are one run, they cross [by a copy engine](super::landing),
//! and the kernel works within the device.

mod blocks;
mod copy_many;
mod download_many;
mod indices;
mod kernel;
mod overlap;
mod plan;
mod run;
mod write_many;

pub(crate) use kernel::Gather;
