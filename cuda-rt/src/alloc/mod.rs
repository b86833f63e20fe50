//! Allocating, freeing, pinning and mapping memory.

mod mapped;
mod memory;
mod pool;

use std::ptr::{null_mut, with_exposed_provenance_mut};

use cuda_sys::driver::*;

pub use self::mapped::{CuAddressRange, CuPhysicalMemory};
pub use self::memory::CuMemory;
pub use self::pool::CuMemPool;
use crate::error::call;
use crate::{CuContext, CuStream, Error, ErrorKind, Result, Space};

impl CuContext {
    /// Allocates `len` bytes with unspecified contents, aligned to 256 bytes. A length of zero makes no call.
    ///
    /// Blocks while the driver maps or pins them, and pinning holds other threads' calls too. Dropping the
    /// result waits for the whole device. Fails with [`ErrorKind::OutOfMemory`] if there is no room.
    #[doc(
        alias = "cuMemAlloc",
        alias = "cuMemHostAlloc",
        alias = "cuMemAllocManaged",
        alias = "cudaMalloc"
    )]
    pub fn malloc(&self, space: Space, len: usize) -> Result<CuMemory> {
        let (mut address, mut pointer) = (0, null_mut());
        // SAFETY: the pointers are to live locals.
        let allocate = |driver: &Driver| unsafe {
            match space {
                Space::Device => call!(driver, cuMemAlloc_v2(&mut address, len)),
                Space::Managed => {
                    let flags = CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL.0;
                    call!(driver, cuMemAllocManaged(&mut address, len, flags))
                }
                Space::Pinned => {
                    let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
                    call!(driver, cuMemHostAlloc(&mut pointer, len, flags))
                        .map_err(pinning_failure)?;
                    address = pointer.expose_provenance() as u64;
                    Ok(())
                }
            }
        };
        if len > 0 {
            self.run_checked(allocate)?;
        }
        Ok(CuMemory::plain(self, space, address, len))
    }

    /// Frees memory that [`CuMemory::into_raw`] has given up. For memory from [`malloc`](Self::malloc), it blocks
    /// until the device is idle, and holds other threads' calls meanwhile.
    ///
    /// # Safety
    ///
    /// `address` must be of a live allocation of this context and space, which nothing uses afterwards.
    /// Work on memory from a stream-ordered allocation must be complete, since the driver does not wait for it.
    #[doc(alias = "cuMemFree", alias = "cuMemFreeHost", alias = "cudaFree")]
    pub unsafe fn free(&self, space: Space, address: u64) -> Result<()> {
        // SAFETY: the caller's terms.
        self.run_checked(|driver| unsafe {
            match space {
                Space::Pinned => call!(
                    driver,
                    cuMemFreeHost(with_exposed_provenance_mut(address as usize))
                ),
                Space::Device | Space::Managed => call!(driver, cuMemFree_v2(address)),
            }
        })
    }

    /// Pins pageable memory for every GPU. Blocks while the driver pins, and holds other threads' calls. Fails
    /// with [`ErrorKind::OutOfMemory`] at the system's limit, and for a page that is already registered.
    ///
    /// # Safety
    ///
    /// The range must be writable memory, and stay so until it is [unregistered](Self::host_unregister).
    #[doc(alias = "cuMemHostRegister", alias = "cudaHostRegister")]
    pub unsafe fn host_register(&self, address: u64, len: usize) -> Result<()> {
        let start = with_exposed_provenance_mut(address as usize);
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller's terms.
        self.run_checked(|driver| unsafe {
            call!(driver, cuMemHostRegister_v2(start, len, flags)).map_err(pinning_failure)
        })
    }

    /// Unpins registered memory. Blocks as [`free`](Self::free) does.
    ///
    /// # Safety
    ///
    /// A registered range must start at `address`, and no work may use it afterwards.
    #[doc(alias = "cuMemHostUnregister", alias = "cudaHostUnregister")]
    pub unsafe fn host_unregister(&self, address: u64) -> Result<()> {
        let start = with_exposed_provenance_mut(address as usize);
        // SAFETY: the caller's terms.
        self.run_checked(|driver| unsafe { call!(driver, cuMemHostUnregister(start)) })
    }
}

impl CuStream {
    /// Allocates `len` bytes of device memory with unspecified contents, from the device's current pool. They
    /// exist from this point of the stream, and dropping the result frees them in the stream's order. A length
    /// of zero makes no call.
    ///
    /// Does not block. Fails with [`ErrorKind::OutOfMemory`] if there is no room, and with
    /// [`ErrorKind::Capturing`] in a capture, where the memory would be the graph's.
    #[doc(alias = "cuMemAllocAsync", alias = "cudaMallocAsync")]
    pub fn malloc_async(&self, len: usize) -> Result<CuMemory> {
        // SAFETY: the stream is alive, and the pointer is to a live local.
        self.allocate(len, |driver, address| unsafe {
            call!(driver, cuMemAllocAsync(address, len, self.as_raw()))
        })
    }

    /// As [`malloc_async`](Self::malloc_async), from `pool`. It also fails for a pool of another device.
    #[doc(alias = "cuMemAllocFromPoolAsync", alias = "cudaMallocFromPoolAsync")]
    pub fn malloc_from_pool_async(&self, pool: &CuMemPool, len: usize) -> Result<CuMemory> {
        (self.context().device()).check_same_device(pool.context().device(), "pool")?;
        // SAFETY: the pool and the stream are alive, and the pointer is to a live local.
        self.allocate(len, |driver, address| unsafe {
            call!(
                driver,
                cuMemAllocFromPoolAsync(address, len, pool.as_raw(), self.as_raw())
            )
        })
    }

    fn allocate(
        &self,
        len: usize,
        call: impl FnOnce(&Driver, &mut u64) -> Result<()>,
    ) -> Result<CuMemory> {
        let mut address = 0;
        if len > 0 {
            self.run(|driver, _| {
                self.refuse_capture()?;
                call(driver, &mut address)
            })?;
        }
        Ok(CuMemory::stream_ordered(self, address, len))
    }

    /// Frees memory that [`CuMemory::into_raw`] has given up, at this point of the stream. Does not block.
    ///
    /// # Safety
    ///
    /// `address` must be of a live allocation of device memory. Its allocation and all work on it must be
    /// ordered before this point.
    #[doc(alias = "cuMemFreeAsync", alias = "cudaFreeAsync")]
    pub unsafe fn free_async(&self, address: u64) -> Result<()> {
        // SAFETY: the caller's terms.
        self.run(|driver, raw| unsafe { call!(driver, cuMemFreeAsync(address, raw)) })
    }
}

/// Where the system limits pinning, the driver reports that by these statuses too.
fn pinning_failure(error: Error) -> Error {
    const AT_THE_LIMIT: [CUresult; 3] = [
        CUresult::CUDA_ERROR_INVALID_VALUE,
        CUresult::CUDA_ERROR_ALREADY_MAPPED,
        CUresult::CUDA_ERROR_OPERATING_SYSTEM,
    ];
    match AT_THE_LIMIT.into_iter().any(|status| error.is(status)) {
        true => error.with_kind(ErrorKind::OutOfMemory),
        false => error,
    }
}
