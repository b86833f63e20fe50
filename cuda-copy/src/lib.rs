//! The `cuda-copy` crate.
