//! The kernel that holds its stream until a counter has reached a value.

/// The module that holds [`ENTRY`], with a NUL byte at its end.
pub const PTX: &str = concat!(include_str!("sentry.ptx"), "\0");

/// It takes `(const uint32_t *counter, uint32_t value)`, and one thread.
pub const ENTRY: &str = "cuda_copy_sentry";
