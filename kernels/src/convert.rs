//! The kernel that converts numbers to a floating-point format.
//!
//! It takes `(void *dst, const void *src, uint64_t count, Format to, Format from, uint32_t is_scaled, double scale,
//! double offset)`, for ranges that do not overlap. `to` is one of the first four formats, and differs from `from`
//! unless the values are scaled. Any one-dimensional grid of blocks of [`THREADS`] is right.

/// The module that holds [`ENTRY`].
pub const PTX: &str = include_str!("convert.ptx");

/// The name of the kernel.
pub const ENTRY: &str = "cuda_copy_convert";

/// The threads in a block.
pub const THREADS: u32 = 256;

/// The elements that a block converts at a time.
pub const BLOCK_ELEMENTS: u64 = 8 * THREADS as u64;

/// An element type, numbered as the kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Format {
    /// 5 bits of exponent and 10 of fraction.
    F16,
    /// 8 and 7.
    Bf16,
    /// 8 and 23.
    F32,
    /// 11 and 52.
    F64,
    /// 4 and 3, with no infinity.
    F8E4M3,
    /// 5 and 2.
    F8E5M2,
    /// `u8`.
    U8,
    /// `i8`.
    I8,
    /// `u16`.
    U16,
    /// `i16`.
    I16,
}

impl Format {
    /// The bytes in an element.
    pub const fn size(self) -> usize {
        match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::U8 | Self::I8 => 1,
            Self::F16 | Self::Bf16 | Self::U16 | Self::I16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }
}
