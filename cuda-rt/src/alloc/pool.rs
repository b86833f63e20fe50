//! The driver's pools of stream-ordered device memory.

use std::ptr::null_mut;

use cuda_sys::driver::*;

use crate::context::Handle;
use crate::error::call;
use crate::{CuContext, CuDevice, Result};

/// A pool for [`CuStream::malloc_from_pool_async`](crate::CuStream::malloc_from_pool_async). No method
/// blocks, and neither does its drop: the driver keeps the pool until its last allocation is freed.
#[derive(Debug)]
#[doc(alias = "CUmemoryPool", alias = "cudaMemPool_t")]
pub struct CuMemPool {
    raw: Handle<CUmemoryPool>,
    context: CuContext,
}

impl CuMemPool {
    /// An empty pool on the context's device. It gives its idle memory back at every synchronize, until its
    /// release threshold is raised. Fails on a device without pools, or where address space is short.
    #[doc(alias = "cuMemPoolCreate")]
    pub fn new(context: &CuContext) -> Result<Self> {
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: context.device().location(),
            ..Default::default()
        };
        let mut raw = null_mut();
        context.run_checked(|driver| {
            // SAFETY: the pointers are to live locals.
            unsafe { call!(driver, cuMemPoolCreate(&mut raw, &properties)) }
        })?;
        Ok(Self {
            raw: Handle(raw),
            context: context.clone(),
        })
    }

    /// The context that the pool was made in.
    pub fn context(&self) -> &CuContext {
        &self.context
    }

    /// The driver's handle, valid while this lives.
    pub fn as_raw(&self) -> CUmemoryPool {
        self.raw.0
    }

    /// One of the pool's settings or byte counts.
    #[doc(alias = "cuMemPoolGetAttribute")]
    pub fn attribute(&self, which: CUmemPool_attribute) -> Result<u64> {
        let mut value = 0_u64;
        // SAFETY: the pool is alive. No attribute has more than 64 bits, and CUDA's hosts are little-endian.
        self.context.run(|driver| unsafe {
            call!(
                driver,
                cuMemPoolGetAttribute(self.raw.0, which, (&raw mut value).cast())
            )
        })?;
        Ok(value)
    }

    /// Changes a setting, or resets a peak to zero.
    #[doc(alias = "cuMemPoolSetAttribute")]
    pub fn set_attribute(&self, which: CUmemPool_attribute, mut value: u64) -> Result<()> {
        // SAFETY: as in `attribute`.
        self.context.run(|driver| unsafe {
            call!(
                driver,
                cuMemPoolSetAttribute(self.raw.0, which, (&raw mut value).cast())
            )
        })
    }

    /// Lets the kernels of `peer`, which is another device, read and write the pool's memory, or stops them.
    /// Blocks while the driver maps it. Fails unless `peer` [can access](CuDevice::can_access_peer) the pool's device.
    #[doc(alias = "cuMemPoolSetAccess")]
    pub fn set_access(&self, peer: &CuDevice, allow: bool) -> Result<()> {
        self.context.device().check_same_driver(peer)?;
        let access = CUmemAccessDesc {
            location: peer.location(),
            flags: match allow {
                true => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                false => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE,
            },
        };
        // SAFETY: the pool is alive, and the array has the one entry stated.
        (self.context)
            .run(|driver| unsafe { call!(driver, cuMemPoolSetAccess(self.raw.0, &access, 1)) })
    }

    /// Gives idle memory back to the device, until the pool holds no more than `bytes` or has none idle.
    #[doc(alias = "cuMemPoolTrimTo")]
    pub fn trim_to(&self, bytes: usize) -> Result<()> {
        // SAFETY: the pool is alive.
        (self.context).run(|driver| unsafe { call!(driver, cuMemPoolTrimTo(self.raw.0, bytes)) })
    }
}

impl Drop for CuMemPool {
    fn drop(&mut self) {
        // SAFETY: the pool is ours.
        (self.context).clean_up(|driver| unsafe { call!(driver, cuMemPoolDestroy(self.raw.0)) });
    }
}
