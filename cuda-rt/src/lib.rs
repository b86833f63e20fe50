//! A thin wrapper of the CUDA driver, cuBLAS and libcudart: one typed and checked method for each call.
//!
//! ```
//! use cuda_rt::{CuContext, CuStream};
//!
//! # let open = || cuda_sim::Sim::new().context(0);
//! let context: CuContext = open()?; // such as `CuContext::open(0)`
//! let stream = CuStream::new(&context)?;
//!
//! let (mut first, second) = (stream.malloc_async(12)?, stream.malloc_async(12)?);
//! first.write(0, &[1.0_f32, 2.0, 3.0])?;
//! // SAFETY: both have 12 bytes, and are used and freed only in this stream's order.
//! unsafe { stream.memcpy_async(second.address(), first.address(), 12) }?;
//! drop(first); // `cuMemFreeAsync`, behind the copy
//!
//! let mut found = [0.0_f32; 3];
//! second.read(&mut found, 0)?; // waits for the stream
//! assert_eq!(found, [1.0, 2.0, 3.0]);
//! # Ok::<(), cuda_rt::Error>(())
//! ```
//!
//! - **A handle owns its object,** frees it when dropped, and keeps its context alive.
//! - **A call that is complete when it returns is safe.** One whose work outlives it is `unsafe`, and lists
//!   its terms. Nothing here tracks that work: `cuda-copy` does, and has safe forms of those calls.
//! - **Any thread may make any call.** Each makes its context current and then restores the thread's.
//!   [`CuContext::enter`] does that once for many calls.
//! - **A failure is an [`Error`]** with the C function's name and status. Every method fails if its library
//!   does, so the docs name only further causes.
//!
//! | Here | In CUDA C |
//! |---|---|
//! | [`CuDevice`], [`CuContext`] | `CUdevice`, its primary `CUcontext` |
//! | [`CuStream`], [`CuEvent`] | `CUstream`, `CUevent` |
//! | [`CuMemory`], [`CuMemPool`] | a pointer from `cuMemAlloc` or `cuMemAllocAsync`, `CUmemoryPool` |
//! | [`CuPhysicalMemory`], [`CuAddressRange`] | a handle from `cuMemCreate`, a range from `cuMemAddressReserve` |
//! | [`CuModule`], [`CuFunction`] | `CUmodule`, `CUfunction` |
//! | [`CuGraph`], [`CuGraphExec`] | `CUgraph`, `CUgraphExec` |
//! | [`cublas::CublasHandle`] | `cublasHandle_t` |
//! | [`Cudart`] | the `cuda…` functions of libcudart |
//!
//! Sizes are in bytes, addresses are `u64`, and a copy's destination comes first. [`sys`] has the functions
//! that are not wrapped, and [`check`] turns their results into ours.

// The modules are layers: each uses only those above it in this list.
mod process;

mod error;

mod space;

mod device;

mod context;

mod event;

mod stream;

mod memcpy;

mod alloc;

mod module;

mod graph;

pub mod cublas;

mod cudart;

pub use alloc::{CuAddressRange, CuMemPool, CuMemory, CuPhysicalMemory};
pub use context::{CuContext, Scope};
pub use cuda_sys as sys;
pub use cudart::Cudart;
pub use device::{CuDevice, driver_version};
pub use error::{Error, ErrorKind, Result, Status, check};
pub use event::CuEvent;
pub use graph::{CuGraph, CuGraphExec};
pub use memcpy::{BatchHints, Memcpy, Pitched};
pub use module::{CuFunction, CuLaunchConfig, CuModule};
pub use space::Space;
pub use stream::CuStream;

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    const fn movable<T: Send>() {}
    shareable::<(CuDevice, CuContext, CuStream, CuEvent, CuMemory, CuMemPool)>();
    shareable::<(CuModule, CuFunction, CuGraph, CuGraphExec, Cudart, Error)>();
    shareable::<(CuAddressRange, CuPhysicalMemory)>();
    movable::<cublas::CublasHandle>();
};
