//! Routed rows and indexed sums: products whose factors are chosen on the device.

pub mod bits;
pub mod case;
pub mod draw;
mod limits;
mod ordering;
mod random;
mod refusals;
