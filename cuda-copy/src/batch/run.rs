//! Carrying out a plan.

use cuda_copy_kernels::Segment;
use cuda_rt::raw::Route;
use cuda_rt::{ErrorKind, Fence, Operation, Result, Stream};

use super::kernel;
use super::plan::{Copies, Limits, Plan};
use crate::Queue;

/// Batches are planned in windows of at most this many copies, which bounds their tables.
const LONGEST_WINDOW: usize = 16_384;
/// A driver call costs a few microseconds, in which the device itself copies many megabytes.
const LOCAL_FACTOR: usize = 64;

impl Queue {
    /// A window's table, with as many segments again for cuts, fits in a chunk.
    pub(super) fn window(&self) -> usize {
        (self.options().largest_chunk() / (2 * size_of::<Segment>())).clamp(8, LONGEST_WINDOW)
    }

    /// Enqueues one window of copies, under `operation`, which is of `stream`.
    ///
    /// # Safety
    ///
    /// As for [`cuda_rt::Submission::copy`].
    pub(super) unsafe fn run(
        &self,
        stream: &Stream,
        operation: Operation<'_>,
        route: Route,
        copies: Copies,
    ) -> Result<Fence> {
        let options = self.options();
        let limits = Limits {
            kernel_from: match options.kernel_from {
                _ if !route.is_addressable() => usize::MAX,
                copies if route.is_local() => copies / 2,
                copies => copies,
            },
            kernel_below: options.kernel_below.saturating_mul(if route.is_local() {
                LOCAL_FACTOR
            } else {
                1
            }),
            extra_segments: self.window(),
        };
        let mut plan = Plan::new(copies, limits);
        let mut fence = Fence::default();
        let kernel = plan.needs_kernel().then(|| kernel::load(self.device()));
        // The kernel reads each entry once, so the table is read where it is, in pinned memory.
        let staged = kernel.flatten().map(|kernel| {
            self.stage::<Segment>(stream, plan.segment_count())
                .map(|table| (kernel, table))
        });
        match staged {
            Some(Ok((kernel, mut table))) => {
                plan.write_segments(table.slice_mut()?.view_mut()?);
                // SAFETY: the segments make up the caller's copies, and the route is addressable.
                fence = unsafe {
                    kernel::launch(
                        stream,
                        &kernel,
                        &operation,
                        table.slice()?,
                        route.is_local(),
                    )
                }?;
            }
            Some(Err(error)) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
            // The driver needs no table.
            Some(Err(_)) | None => plan.without_kernel(),
        }
        if !plan.for_driver.is_empty() {
            // SAFETY: the caller's terms.
            fence = operation
                .submit(|submission| unsafe { submission.copy(route, &plan.for_driver) })?;
        }
        Ok(fence)
    }
}
