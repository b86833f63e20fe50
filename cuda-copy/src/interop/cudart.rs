//! The plain calls of libcudart, for programs that share a thread's current device with C code.
//!
//! Nothing here is fenced. The runtime uses the same primary contexts as the rest of this crate, so
//! its pointers can be adopted with [`Buffer::from_raw`](crate::Buffer::from_raw). Its copies can block, so
//! they take no lock of ours.

use std::ffi::c_void;
use std::ptr::null_mut;

use cuda_sys::Libraries;
use cuda_sys::runtime::{Runtime, cudaMemcpyKind};

use crate::fence::{Scope, enqueue};
use crate::support::{Bytes, call, invalid};
use crate::{Platform, Result, Stream};

/// A handle to libcudart. Its calls act on their stream's device, or else on the thread's current one. Each fails with
/// the runtime's own error.
#[derive(Clone, Debug)]
pub struct Cudart(Libraries);

impl Cudart {
    /// Loads this machine's libcudart, or fails with what was tried.
    pub fn load() -> Result<Self> {
        Self::of(&Platform::system())
    }

    /// Loads a platform's libcudart, or fails with what was tried.
    pub fn of(platform: &Platform) -> Result<Self> {
        platform.libraries().runtime()?;
        Ok(Self(platform.libraries().clone()))
    }

    fn table(&self) -> Result<&Runtime> {
        Ok(self.0.runtime()?)
    }

    /// The ordinal of the thread's current device. Does not block.
    #[doc(alias = "cudaGetDevice")]
    pub fn device(&self) -> Result<usize> {
        let mut ordinal = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(self.table()?, cudaGetDevice(&mut ordinal)) }?;
        Ok(ordinal.unsigned_abs() as usize)
    }

    /// Makes a device the thread's current one. Blocks if its context must first be made.
    #[doc(alias = "cudaSetDevice")]
    pub fn set_device(&self, ordinal: usize) -> Result<()> {
        let index = i32::try_from(ordinal).map_err(|_| invalid!("there is no device {ordinal}"))?;
        // SAFETY: the runtime checks the ordinal.
        unsafe { call!(self.table()?, cudaSetDevice(index)) }
            .map_err(|error| error.context(format_args!("selecting device {ordinal}")))
    }

    /// Allocates device memory. May block.
    #[doc(alias = "cudaMalloc")]
    pub fn malloc(&self, bytes: usize) -> Result<*mut c_void> {
        // SAFETY: the pointer is to a live local.
        allocate(bytes, |pointer| unsafe {
            call!(self.table()?, cudaMalloc(pointer, bytes))
        })
    }

    /// Allocates device memory that exists from this point of `stream`. Does not block. Also fails if
    /// the stream is of another platform.
    #[doc(alias = "cudaMallocAsync")]
    pub fn malloc_async(&self, bytes: usize, stream: &Stream) -> Result<*mut c_void> {
        let (table, _scope) = self.enter(stream)?;
        // SAFETY: the pointer is to a live local, and the stream is alive and this runtime's.
        allocate(bytes, |pointer| unsafe {
            enqueue!(
                stream.core(),
                table,
                cudaMallocAsync(pointer, bytes, stream.as_raw())
            )
        })
    }

    /// Frees device memory. Blocks until the device is idle.
    ///
    /// # Safety
    ///
    /// `pointer` must be null or a live allocation of the caller's, which nothing uses afterwards.
    #[doc(alias = "cudaFree")]
    pub unsafe fn free(&self, pointer: *mut c_void) -> Result<()> {
        // SAFETY: the caller's terms.
        unsafe { call!(self.table()?, cudaFree(pointer)) }
    }

    /// Frees device memory at this point of `stream`. Does not block.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free), and all work on the memory must be ordered before this point.
    #[doc(alias = "cudaFreeAsync")]
    pub unsafe fn free_async(&self, pointer: *mut c_void, stream: &Stream) -> Result<()> {
        let (table, _scope) = self.enter(stream)?;
        // SAFETY: the caller's terms.
        unsafe {
            enqueue!(
                stream.core(),
                table,
                cudaFreeAsync(pointer, stream.as_raw())
            )
        }
    }

    /// Copies on the default stream, in the direction that the pointers imply. Blocks until the copy
    /// is complete, which `cudaMemcpy` alone does not.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid and disjoint, and no other work may write either or read `dst`.
    #[doc(alias = "cudaMemcpy")]
    pub unsafe fn memcpy(&self, dst: *mut c_void, src: *const c_void, bytes: usize) -> Result<()> {
        let table = self.table()?;
        // SAFETY: the caller's terms; the null stream is always valid.
        unsafe {
            call!(
                table,
                cudaMemcpy(dst, src, bytes, cudaMemcpyKind::cudaMemcpyDefault)
            )
            .and_then(|()| call!(table, cudaStreamSynchronize(null_mut())))
        }
        .map_err(|error| error.context(format_args!("copying {}", Bytes(bytes))))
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
        let ((table, _scope), kind) = (self.enter(stream)?, cudaMemcpyKind::cudaMemcpyDefault);
        // SAFETY: the caller's terms.
        unsafe {
            call!(
                table,
                cudaMemcpyAsync(dst, src, bytes, kind, stream.as_raw())
            )
        }
        .map_err(|error| error.context(format_args!("copying {}", Bytes(bytes))))
    }

    /// A stream's handle means nothing to the runtime of another driver, and pool memory needs the
    /// stream's context to be current.
    fn enter<'a>(&self, stream: &'a Stream) -> Result<(&Runtime, Scope<'a>)> {
        if !std::ptr::eq(self.0.driver()?, stream.core().context().driver()) {
            return Err(invalid!(
                "the stream belongs to another platform than this libcudart"
            ));
        }
        Ok((self.table()?, stream.core().context().enter()?))
    }
}

fn allocate(
    bytes: usize,
    call: impl FnOnce(&mut *mut c_void) -> Result<()>,
) -> Result<*mut c_void> {
    let mut pointer = null_mut();
    call(&mut pointer)
        .map_err(|error| error.context(format_args!("allocating {}", Bytes(bytes))))?;
    Ok(pointer)
}
