//! The `cuda-sim` crate.
