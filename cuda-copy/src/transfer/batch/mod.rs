//! Many copies in one call.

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
