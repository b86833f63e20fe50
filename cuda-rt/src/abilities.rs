//! What a device and its driver can do.

use cuda_sys::driver::CUdevice_attribute as Attribute;

use crate::Result;
use crate::context::Context;

/// What a device and its driver can do. Every call works without any of these, by a slower route,
/// except a host view of managed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abilities {
    /// The compute capability, as major and minor.
    pub compute_capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
    /// Stream-ordered allocation from a pool of the driver's.
    pub memory_pools: bool,
    /// The host may touch managed memory while kernels run.
    pub concurrent_managed_access: bool,
    /// The driver has `cuMemcpyBatchAsync` (CUDA 12.8 and later).
    pub batch_copy: bool,
    pub(crate) batch_copy_v2: bool,
    pub(crate) max_pitch: usize,
}

impl Abilities {
    pub(crate) fn query(context: &Context) -> Result<Self> {
        let batch_copy_v2 = context.driver().has(c"cuMemcpyBatchAsync_v2");
        Ok(Self {
            compute_capability: (
                context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: context
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            memory_pools: context
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)?
                != 0,
            concurrent_managed_access: context
                .attribute(Attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?
                != 0,
            batch_copy: batch_copy_v2 || context.driver().has(c"cuMemcpyBatchAsync"),
            batch_copy_v2,
            max_pitch: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH)? as usize,
        })
    }
}
