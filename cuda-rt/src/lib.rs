//! The `cuda-rt` crate.
