//! Batched products.

mod cublas;
mod explore;
mod first;
mod layers;
mod long_sums;
mod operands;
mod sweeps;
mod tables;

pub use explore::explore;
pub use first::{first_product, start};
pub use layers::{experts, heads, listed_long_sums, mixed, repacked, shared_weights};
pub use long_sums::{mended, unharmed};
pub use sweeps::cubes;
pub use tables::{PLAIN, even, integers, scattered, separate};
