//! Raw calls give the same codes and bytes on the simulator and on a GPU.
//!
//! Where the two disagree, the simulator is wrong. The tests are small, so that one run on a GPU
//! shows every disagreement.

pub mod rig;

mod blas;
mod capture;
mod contexts;
mod copies;
mod memory;
mod modules;
mod streams;
