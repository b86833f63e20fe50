//! Launching the gather/scatter kernel.

use cuda_copy_kernels::{Segment, THREADS};

use crate::launch::{RawLaunch, kernels};
use crate::{Device, Kernel, LaunchConfig, Queue, Result, Submission};

/// Over the link, this many blocks keep enough bytes in flight, and leave the GPU to compute.
const LINK_BLOCKS: u32 = 32;
/// Within the device, the grid is as many blocks as can be resident.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 8;

/// The kernel with a table of segments, at an address that the operation has given.
pub(crate) struct Gather {
    pub(super) kernel: Kernel,
    config: LaunchConfig,
    table: u64,
    segments: u64,
}

impl Gather {
    /// `local` says that every segment lies within `device`.
    pub(crate) fn new(
        kernel: Kernel,
        device: &Device,
        table: u64,
        segments: usize,
        local: bool,
    ) -> Self {
        let most = match local {
            true => device.abilities().multiprocessors * BLOCKS_PER_MULTIPROCESSOR,
            false => LINK_BLOCKS,
        };
        let blocks = u32::try_from(segments)
            .unwrap_or(u32::MAX)
            .div_ceil(THREADS / 32)
            .min(most.max(1));
        Self {
            kernel,
            config: LaunchConfig::new(blocks, THREADS),
            table,
            segments: segments as u64,
        }
    }

    /// # Safety
    ///
    /// The operation must name the table and the memory of every segment, which the stream's device
    /// must be able to address. No destination may overlap a source or another destination.
    pub(crate) unsafe fn enqueue(&self, submission: &Submission<'_>) -> Result<()> {
        let launch = RawLaunch::new(&self.kernel, self.config);
        // SAFETY: the kernel takes a table and a count, and touches only the table and its segments.
        unsafe { submission.launch(&launch.parameter(&self.table).parameter(&self.segments)) }
    }
}

impl Queue {
    /// Loads the kernel and launches it once: some drivers load code only then.
    pub(crate) fn warm_up_kernel(&self) -> Result<()> {
        let Some(kernel) = kernels::unless_refused(kernels::gather(self.device()))? else {
            return Ok(());
        };
        let table = self.zeros::<Segment>(1)?;
        let mut operation = self.stream().operation();
        let gather = Gather::new(
            kernel.clone(),
            self.device(),
            operation.read(&table)?,
            1,
            true,
        );
        // SAFETY: the operation names the table, whose one segment is empty.
        let fence = operation.submit_ours(|submission| unsafe { gather.enqueue(submission) })?;
        self.link().note_kernel(&kernel);
        fence.wait()
    }
}
