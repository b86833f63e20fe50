//! The plain calls of libcudart, for programs that share a thread's current device with C code.

use std::ffi::c_void;
use std::ptr::{self, null_mut};

use cuda_sys::Libraries;
use cuda_sys::runtime::{Runtime, cudaMemcpyKind, cudaStream_t};

use crate::error::{call, invalid};
use crate::{CuStream, Result};

const ANY_DIRECTION: cudaMemcpyKind = cudaMemcpyKind::cudaMemcpyDefault;

/// A handle to libcudart, which uses the same primary contexts as the rest of this crate. A call acts on its
/// stream's device, or else on the thread's current one, and fails for a stream of other [`Libraries`].
#[derive(Clone, Debug)]
pub struct Cudart(Libraries);

impl Cudart {
    /// Blocks to load libcudart, or fails with what was tried.
    pub fn load(libraries: &Libraries) -> Result<Self> {
        libraries.runtime()?;
        Ok(Self(libraries.clone()))
    }

    /// The runtime's version, as 1000 × major + 10 × minor. Does not block, or initialize CUDA.
    #[doc(alias = "cudaRuntimeGetVersion")]
    pub fn version(&self) -> Result<u32> {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self.0.runtime()?, cudaRuntimeGetVersion(&mut version)) }?;
        Ok(version.unsigned_abs())
    }

    /// The ordinal of the thread's current device. Does not block.
    #[doc(alias = "cudaGetDevice")]
    pub fn device(&self) -> Result<usize> {
        let mut ordinal = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self.0.runtime()?, cudaGetDevice(&mut ordinal)) }?;
        Ok(ordinal.unsigned_abs() as usize)
    }

    /// Makes a device the thread's current one. Blocks if its context must first be made.
    #[doc(alias = "cudaSetDevice")]
    pub fn set_device(&self, ordinal: usize) -> Result<()> {
        let index = i32::try_from(ordinal).map_err(|_| invalid!("there is no device {ordinal}"))?;
        crate::context::forget_what_is_current();
        // SAFETY: the runtime checks the ordinal.
        unsafe { call!(self.0.runtime()?, cudaSetDevice(index)) }
    }

    /// Allocates device memory. Blocks while the driver maps it, and is `OutOfMemory` if there is no room.
    #[doc(alias = "cudaMalloc")]
    pub fn malloc(&self, len: usize) -> Result<*mut c_void> {
        let mut pointer = null_mut();
        // SAFETY: the pointer is to a live local.
        unsafe { call!(self.0.runtime()?, cudaMalloc(&mut pointer, len)) }?;
        Ok(pointer)
    }

    /// Allocates device memory that exists from this point of `stream`. Does not block.
    #[doc(alias = "cudaMallocAsync")]
    pub fn malloc_async(&self, len: usize, stream: &CuStream) -> Result<*mut c_void> {
        let mut pointer = null_mut();
        // SAFETY: the pointer is to a live local, and the stream is alive and this runtime's.
        self.on(stream, |runtime, raw| unsafe {
            call!(runtime, cudaMallocAsync(&mut pointer, len, raw))
        })?;
        Ok(pointer)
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
        unsafe { call!(self.0.runtime()?, cudaFree(pointer)) }
    }

    /// Frees device memory at this point of `stream`. Does not block.
    ///
    /// # Safety
    ///
    /// `pointer` must be null or a live allocation of the caller's, and all work on it must be ordered before
    /// this point.
    #[doc(alias = "cudaFreeAsync")]
    pub unsafe fn free_async(&self, pointer: *mut c_void, stream: &CuStream) -> Result<()> {
        // SAFETY: the caller's terms.
        self.on(stream, |runtime, raw| unsafe {
            call!(runtime, cudaFreeAsync(pointer, raw))
        })
    }

    /// Copies on the default stream, in the direction that the pointers imply. Blocks until the copy is
    /// complete, which `cudaMemcpy` alone does not.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid and disjoint, and no other work may write either or read `dst`.
    #[doc(alias = "cudaMemcpy")]
    pub unsafe fn memcpy(&self, dst: *mut c_void, src: *const c_void, len: usize) -> Result<()> {
        let runtime = self.0.runtime()?;
        // SAFETY: the caller's terms; the null stream is always valid.
        unsafe {
            call!(runtime, cudaMemcpy(dst, src, len, ANY_DIRECTION))?;
            call!(runtime, cudaStreamSynchronize(null_mut()))
        }
    }

    /// Enqueues a copy, in the direction that the pointers imply. Blocks as [`CuStream::memcpy_async`] does.
    ///
    /// # Safety
    ///
    /// As for [`CuStream::memcpy_async`].
    #[doc(alias = "cudaMemcpyAsync")]
    pub unsafe fn memcpy_async(
        &self,
        dst: *mut c_void,
        src: *const c_void,
        len: usize,
        stream: &CuStream,
    ) -> Result<()> {
        // SAFETY: the caller's terms.
        self.on(stream, |runtime, raw| unsafe {
            call!(runtime, cudaMemcpyAsync(dst, src, len, ANY_DIRECTION, raw))
        })
    }

    /// Pool memory needs the stream's context to be current.
    fn on(
        &self,
        stream: &CuStream,
        call: impl FnOnce(&Runtime, cudaStream_t) -> Result<()>,
    ) -> Result<()> {
        if !ptr::eq(self.0.driver()?, stream.context().device().driver()) {
            return Err(invalid!(
                "the stream belongs to another platform than this libcudart"
            ));
        }
        let _scope = stream.context().enter()?;
        call(self.0.runtime()?, stream.as_raw())
    }
}
