//! The `cuda-sys` crate.
