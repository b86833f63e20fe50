//! The plain calls of libcudart, for programs that share a thread's current device with C code.
//!
//! Nothing here is fenced. The runtime uses the same primary contexts as the rest of this crate, so
//! its pointers can be adopted with [`Buffer::from_raw`](crate::Buffer::from_raw). Its copies can block, so
//! they take no lock of ours.
//!
//! ```
//! use cuda_copy::cudart::Cudart;
//!
//! # let device = cuda_sim::Sim::new().device(0)?;
//! let cudart = Cudart::of(device.platform())?; // or `Cudart::load()`
//! cudart.set_device(0)?;
//! let (pointer, mut word) = (cudart.malloc(4)?, 0_u32);
//! // SAFETY: each range has four bytes, and the allocation is not used after its free.
//! unsafe {
//!     cudart.memcpy(pointer, std::ptr::from_ref(&7_u32).cast(), 4)?;
//!     cudart.memcpy((&raw mut word).cast(), pointer, 4)?;
//!     cudart.free(pointer)?;
//! }
//! assert_eq!(word, 7);
//! # Ok::<(), cuda_copy::Error>(())
//! ```

use std::ffi::c_void;

use crate::support::Bytes;
use crate::{Error, Platform, Result, Stream};

/// A handle to libcudart. Its calls act on their stream's device, or else on the thread's current one. Each fails with
/// the runtime's own error.
#[derive(Clone, Debug)]
pub struct Cudart(cuda_rt::Cudart);

impl Cudart {
    /// Loads this machine's libcudart. Blocks while it does, and fails with what was tried.
    pub fn load() -> Result<Self> {
        Self::of(&Platform::system())
    }

    /// As [`load`](Self::load), for a platform's libcudart.
    pub fn of(platform: &Platform) -> Result<Self> {
        cuda_rt::Cudart::load(platform.libraries()).map(Self)
    }

    /// The ordinal of the thread's current device. Does not block.
    #[doc(alias = "cudaGetDevice")]
    pub fn device(&self) -> Result<usize> {
        self.0.device()
    }

    /// Makes a device the thread's current one. Blocks if its context must first be made.
    #[doc(alias = "cudaSetDevice")]
    pub fn set_device(&self, ordinal: usize) -> Result<()> {
        (self.0.set_device(ordinal))
            .map_err(|error| error.context(format_args!("selecting device {ordinal}")))
    }

    /// Allocates device memory. Blocks while the driver maps it, and is `OutOfMemory` if there is no room.
    #[doc(alias = "cudaMalloc")]
    pub fn malloc(&self, bytes: usize) -> Result<*mut c_void> {
        self.0.malloc(bytes).map_err(allocating(bytes))
    }

    /// Allocates device memory that exists from this point of `stream`. Does not block. Also fails if
    /// the stream is of another platform.
    #[doc(alias = "cudaMallocAsync")]
    pub fn malloc_async(&self, bytes: usize, stream: &Stream) -> Result<*mut c_void> {
        (stream.core().enqueue(|it| self.0.malloc_async(bytes, it))).map_err(allocating(bytes))
    }

    /// Frees device memory. For memory from [`malloc`](Self::malloc), it blocks until the device is idle.
    ///
    /// # Safety
    ///
    /// `pointer` must be null or a live allocation of the caller's, which nothing uses afterwards.
    /// Work on memory from a stream-ordered allocation must be complete, since the driver does not wait for it.
    #[doc(alias = "cudaFree")]
    pub unsafe fn free(&self, pointer: *mut c_void) -> Result<()> {
        // SAFETY: the caller's terms.
        unsafe { self.0.free(pointer) }
    }

    /// Frees device memory at this point of `stream`. Does not block.
    ///
    /// # Safety
    ///
    /// `pointer` must be null or a live allocation of the caller's, and all work on it must be ordered before
    /// this point.
    #[doc(alias = "cudaFreeAsync")]
    pub unsafe fn free_async(&self, pointer: *mut c_void, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's terms.
        (stream.core()).enqueue(|it| unsafe { self.0.free_async(pointer, it) })
    }

    /// Copies on the default stream, in the direction that the pointers imply. Blocks until the copy
    /// is complete, which `cudaMemcpy` alone does not.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid and disjoint, and no other work may write either or read `dst`.
    #[doc(alias = "cudaMemcpy")]
    pub unsafe fn memcpy(&self, dst: *mut c_void, src: *const c_void, bytes: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        unsafe { self.0.memcpy(dst, src, bytes) }.map_err(copying(bytes))
    }

    /// Enqueues a copy, in the direction that the pointers imply. With ordinary host memory it may
    /// block until the stream is idle.
    ///
    /// # Safety
    ///
    /// As for [`memcpy`](Self::memcpy), until the stream has passed the copy.
    #[doc(alias = "cudaMemcpyAsync")]
    pub unsafe fn memcpy_async(
        &self,
        dst: *mut c_void,
        src: *const c_void,
        bytes: usize,
        stream: &Stream,
    ) -> Result<()> {
        // SAFETY: the caller's terms.
        unsafe { self.0.memcpy_async(dst, src, bytes, stream.core().inner()) }
            .map_err(copying(bytes))
    }
}

fn allocating(bytes: usize) -> impl FnOnce(Error) -> Error {
    move |error| error.context(format_args!("allocating {}", Bytes(bytes)))
}

fn copying(bytes: usize) -> impl FnOnce(Error) -> Error {
    move |error| error.context(format_args!("copying {}", Bytes(bytes)))
}
