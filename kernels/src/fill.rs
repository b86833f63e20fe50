//! The kernel that repeats a pattern over a range of bytes.
//!
//! It takes `(void *dst, uint64_t len, uint32_t period, uint8_t pattern[LONGEST])`, with a period from 1 to
//! [`LONGEST_PERIOD`]. A pattern of more than [`LONGEST`] bytes is not read from the parameter, but from just
//! before `dst`. The range may have any alignment. Any one-dimensional grid of fewer than 2²⁴ blocks of [`THREADS`]
//! is right, if it has a thread for each byte of the period.

/// The module that holds [`ENTRY`].
pub const PTX: &str = include_str!("fill.ptx");

/// The name of the kernel.
pub const ENTRY: &str = "cuda_copy_fill";

/// The threads in a block.
pub const THREADS: u32 = 256;

/// The bytes in the pattern's parameter.
pub const LONGEST: usize = 64;

/// The bytes in the longest pattern.
pub const LONGEST_PERIOD: usize = 1 << 20;
