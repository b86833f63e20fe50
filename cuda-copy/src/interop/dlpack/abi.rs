//! The protocol's structs and numbers.

use std::ffi::c_void;

use crate::{Dtype, Space};

/// The version that we write. It is the first with the 8-bit floats.
pub(super) const VERSION: [u32; 2] = [1, 1];
pub(super) const READ_ONLY: u64 = 1;

pub(super) const SPACES: [(Space, i32); 3] =
    [(Space::Device, 2), (Space::Pinned, 3), (Space::Managed, 13)];

/// Each type's code. Libraries do not agree on how those below a byte are packed, so they have none.
pub(super) const CODES: [(Dtype, u8); 20] = {
    use Dtype::*;
    [
        (I8, 0),
        (I16, 0),
        (I32, 0),
        (I64, 0),
        (U8, 1),
        (U16, 1),
        (U32, 1),
        (U64, 1),
        (F16, 2),
        (F32, 2),
        (F64, 2),
        (Bf16, 4),
        (C64, 5),
        (C128, 5),
        (Bool, 6),
        (F8E4M3, 10),
        (F8E4M3Fnuz, 11),
        (F8E5M2, 12),
        (F8E5M2Fnuz, 13),
        (F8E8M0, 14),
    ]
};

/// `DLTensor`, with its two inner structs written out.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Description {
    pub(super) data: *mut c_void,
    pub(super) device_type: i32,
    pub(super) device_id: i32,
    pub(super) ndim: i32,
    pub(super) code: u8,
    pub(super) bits: u8,
    pub(super) lanes: u16,
    pub(super) shape: *const i64,
    pub(super) strides: *const i64,
    pub(super) byte_offset: u64,
}

/// It gets the struct that it is a field of.
pub(super) type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

/// `DLManagedTensor`.
#[repr(C)]
pub(super) struct Legacy {
    pub(super) tensor: Description,
    pub(super) context: *mut c_void,
    pub(super) deleter: Deleter,
}

/// `DLManagedTensorVersioned`. Only the fields up to the deleter are the same in every major version.
#[repr(C)]
pub(super) struct Versioned {
    pub(super) version: [u32; 2],
    pub(super) context: *mut c_void,
    pub(super) deleter: Deleter,
    pub(super) flags: u64,
    pub(super) tensor: Description,
}
