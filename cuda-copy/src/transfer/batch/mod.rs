//! Many copies in one call.
//!
//! The plan merges neighbours within an allocation. Many small copies become one launch of the
//! gather/scatter kernel, which reads its table from pinned memory. The rest go to the driver, by its batch
//! call where that suits them.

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
