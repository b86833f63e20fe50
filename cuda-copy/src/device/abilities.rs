//! What a device and its driver can do.

use crate::Result;
use crate::fence::Context;
use crate::sys::driver::CUdevice_attribute as Attribute;

/// What a device and its driver can do. Every call works without any of these, by a slower route,
/// except a host view of managed memory, and cooperative and cluster launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abilities {
    /// The compute capability, as major and minor.
    pub compute_capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
    /// Device memory comes from a pool of the driver's, in stream order. It does not where the driver
    /// has none or cannot make one, on an integrated GPU, or if that is
    /// [forbidden](crate::Platform::allow_memory_pools).
    pub memory_pools: bool,
    /// The host may touch managed memory while kernels run.
    pub concurrent_managed_access: bool,
    /// The driver has `cuMemcpyBatchAsync` (CUDA 12.8 and later).
    pub batch_copy: bool,

    pub(crate) max_pitch: usize,
    pub(crate) launches: LaunchLimits,
}

/// The largest launch that a device takes, and the kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaunchLimits {
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    /// For a kernel that opts in, its static shared memory included.
    pub(crate) shared_memory: u32,
    pub(crate) cooperative: bool,
    pub(crate) clusters: bool,
}

impl LaunchLimits {
    fn query(context: &Context) -> Result<Self> {
        let ask = |attribute| context.attribute(attribute);
        Ok(Self {
            grid: [
                ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
                ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y)?,
                ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)?,
            ],
            block: [
                ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X)?,
                ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y)?,
                ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z)?,
            ],
            shared_memory: ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                .max(ask(
                    Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK,
                )?),
            cooperative: ask(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0,
            clusters: ask(Attribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0,
        })
    }
}

impl Abilities {
    pub(crate) fn query(context: &Context) -> Result<Self> {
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
            batch_copy: context.has_memcpy_batch(),
            max_pitch: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH)? as usize,
            launches: LaunchLimits::query(context)?,
        })
    }
}
