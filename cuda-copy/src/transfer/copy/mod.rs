//! Copies and fills on one stream, by the driver's own calls.

mod fill;
mod linear;
mod on_host;
mod pitched;
mod route;

pub(crate) use linear::copy_and_wait;
pub(crate) use pitched::Rows;
pub(crate) use route::Route;
