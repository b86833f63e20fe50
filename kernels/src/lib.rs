//! The gather/scatter kernel of `cuda-copy`, as PTX, and the layout of its arguments. The crate also
//! holds the kernels for products, conversion, strided copies, fills and waits, which have no stable interface.
//!
//! One launch performs any number of copies, which is far cheaper than a driver call for each when
//! they are small. The PTX is checked in, so building needs no CUDA toolkit; the driver compiles it
//! when it is loaded. It suits CUDA 12.0 and later, and compute capability 5.0 and later.
//!
//! # Launching
//!
//! The kernel [`ENTRY`] takes `(const Segment *table, uint64_t count)`. Launch it with
//! one-dimensional blocks of [`THREADS`] threads and no dynamic shared memory. One warp copies one
//! [`Segment`] at a time and the warps stride over the table, so a one-dimensional grid of any size
//! is right. Cut long copies into segments of a few KiB to spread them over the GPU.
//!
//! The table and both sides of each copy may be in any memory that the device can address, mapped
//! pinned memory included. The segments of one launch have no order among themselves: no
//! destination may overlap another destination, a source or the table.
//!
//! ```
//! use cuda_copy_kernels::{ENTRY, PTX, Segment, THREADS};
//!
//! // The table and the grid for one copy of 1 MiB, in segments of 4 KiB.
//! let (dst, src, len) = (0x7000_0000, 0x7100_0000, 4096);
//! let table = Vec::from_iter((0..256).map(|at| Segment { dst: dst + at * len, src: src + at * len, len }));
//! let blocks = table.len().div_ceil(THREADS as usize / 32);
//! assert_eq!(blocks, 32);
//! assert!(PTX.to_string_lossy().contains(ENTRY));
//! ```

#![no_std]

#[doc(hidden)]
pub mod convert;
#[doc(hidden)]
pub mod fill;
#[doc(hidden)]
pub mod gemm;
#[doc(hidden)]
pub mod sentry;
#[doc(hidden)]
pub mod strided;

use core::ffi::CStr;

use bytemuck::{Pod, Zeroable};

/// The module that holds [`ENTRY`], ready for `cuModuleLoadData`.
pub const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("segments.ptx"), "\0").as_bytes()) {
        Ok(ptx) => ptx,
        Err(_) => panic!("segments.ptx holds a NUL byte"),
    };

/// The name of the kernel in [`PTX`].
pub const ENTRY: &str = "cuda_copy_segments";

/// The number of threads in a block. Each 32 of them work on one segment.
pub const THREADS: u32 = 256;

/// One copy: an entry of the kernel's table.
///
/// The addresses may have any alignment, and no byte outside the two ranges is read or written.
/// The copy is fastest when `dst` and `src` are equal modulo 16.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The device address of the first byte written.
    pub dst: u64,
    /// The device address of the first byte read.
    pub src: u64,
    /// The number of bytes. With zero, neither address is used.
    pub len: u64,
}

// SAFETY: every field is an integer, for which zero is valid.
unsafe impl Zeroable for Segment {}

// SAFETY: `repr(C)` with three `u64` fields has no padding, and every bit pattern is valid.
unsafe impl Pod for Segment {}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::format;

    use super::*;

    #[test]
    fn constants_describe_the_ptx() {
        let ptx = PTX.to_str().unwrap();
        assert!(ptx.contains(&format!(".entry {ENTRY}(")));
        assert!(ptx.contains(&format!(".maxntid {THREADS}, 1, 1")));
    }

    #[test]
    fn ptx_is_in_the_isa_of_cuda_12_0() {
        let ptx = PTX.to_str().unwrap();
        assert!(ptx.lines().any(|line| line == ".version 8.0"));
    }
}
