//! Copies and fills.

mod fill;
mod host;
mod linear;
mod pitched;
mod route;

pub use pitched::{Extent, Pitch};
pub use route::{RawCopy, Route};
