//! The driver API (`cuda.h`): its types and constants, and the [`Driver`] table.
//!
//! Functions go by their exported symbols, not by the header's macros: `cuMemAlloc` in C is
//! [`Driver::cuMemAlloc_v2`]. Where CUDA 13 points a name at a symbol that older drivers lack,
//! both are here: ask [`Driver::has`], or fall back on a [`MissingSymbol`](crate::MissingSymbol).

use std::{ffi::c_void, ptr::without_provenance_mut};

pub use crate::generated::{driver_functions::Driver, driver_types::*};

// bindgen drops macros that hold a cast.

/// The default stream that synchronizes with every blocking stream of its context.
pub const CU_STREAM_LEGACY: CUstream = without_provenance_mut(1);
/// The calling thread's own default stream.
pub const CU_STREAM_PER_THREAD: CUstream = without_provenance_mut(2);
/// The host, where a device is expected.
pub const CU_DEVICE_CPU: CUdevice = -1;
/// No device.
pub const CU_DEVICE_INVALID: CUdevice = -2;
/// Ends a launch's `extra` list.
pub const CU_LAUNCH_PARAM_END: *mut c_void =
    without_provenance_mut(CU_LAUNCH_PARAM_END_AS_INT as usize);
/// In a launch's `extra` list, precedes the address of the packed arguments.
pub const CU_LAUNCH_PARAM_BUFFER_POINTER: *mut c_void =
    without_provenance_mut(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize);
/// In a launch's `extra` list, precedes the address of the packed arguments' size.
pub const CU_LAUNCH_PARAM_BUFFER_SIZE: *mut c_void =
    without_provenance_mut(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize);
