//! Many copies in one call.

mod blocks;
mod copy_many;
mod kernel;
mod plan;
mod run;
mod write_many;
