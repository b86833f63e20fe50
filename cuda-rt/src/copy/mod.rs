//! Copies and fills.

mod fill;
mod host;
mod linear;
mod on_host;
mod pitched;
mod route;

pub use linear::copy_and_wait;
pub use pitched::{Extent, Pitch, measure_box};
pub use route::{RawCopy, Route};
