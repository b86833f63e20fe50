//! Many copies in one call.

mod blocks;
mod copy_many;
pub(crate) mod kernel;
mod overlap;
mod plan;
mod run;
mod write_many;
