//! Batched products.

mod chosen;
mod cublas;
mod explore;
mod first;
mod indices;
mod layers;
mod long_sums;
mod operands;
mod pytorch;
mod samples;
mod sweeps;
mod tables;

pub use explore::{copy_rate, explore};
pub use first::{first_product, start};
pub use indices::{LARGE_EXPERTS, MANY_EXPERTS, adapters, block_sparse, routed};
pub use layers::{experts, mixed};
pub use long_sums::mended;
pub use sweeps::cubes;
pub use tables::{PLAIN, integers, scattered, separate};
