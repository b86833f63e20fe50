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
    pub(crate) speeds: Speeds,
}

/// What the time of a product is estimated from. These are the card's ratings, and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Speeds {
    pub(crate) megahertz: u32,
    /// The peak of its memory, which is also in bytes a microsecond.
    pub(crate) megabytes_a_second: u32,
    /// How many times slower `f64` arithmetic is than `f32`.
    pub(crate) f64_slowdown: u32,
}

impl Speeds {
    /// A card that does not state a rate counts as a slow one.
    fn query(context: &Context) -> Result<Self> {
        let ask = |attribute| context.attribute(attribute);
        // Two transfers a clock.
        let bytes_a_clock = ask(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 4;
        let memory_megahertz = ask(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)? / 1000;
        Ok(Self {
            megahertz: (ask(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? / 1000).max(500),
            megabytes_a_second: memory_megahertz.saturating_mul(bytes_a_clock).max(50_000),
            f64_slowdown: ask(
                Attribute::CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO,
            )?,
        })
    }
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
            speeds: Speeds::query(context)?,
        })
    }
}
