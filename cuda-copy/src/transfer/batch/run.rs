//! Carrying out a plan.

use cuda_copy_kernels::Segment;

use super::kernel::Gather;
use super::plan::{Copies, Limits, Plan};
use crate::launch::kernels;
use crate::transfer::copy::Route;
use crate::{Fence, Operation, Queue, Result, Stream};

/// Batches are planned in windows of at most this many copies, which bounds their tables.
const LONGEST_WINDOW: usize = 16_384;
/// A driver call costs a few microseconds, in which the device itself copies many megabytes.
const LOCAL_FACTOR: usize = 64;
/// Bulk bytes [stay off the multiprocessors](crate::transfer::landing) down to copies of this share of the usual size,
/// if there is a batch call to take them. By default the host then takes about as long as the link does.
const BULK_SHARE: usize = 8;

impl Queue {
    /// A window's table, with as many segments again for cuts, fits in a chunk.
    pub(super) fn window(&self) -> usize {
        (self.options().largest_chunk() / (2 * size_of::<Segment>())).clamp(8, LONGEST_WINDOW)
    }

    /// The size below which a copy is one for the kernel.
    fn small_below(&self, stream: &Stream, route: Route, copies: &Copies) -> usize {
        let usual = self.options().kernel_below;
        if route.is_local() {
            return usual.saturating_mul(LOCAL_FACTOR);
        }
        // Where most copies are for the kernel anyway, giving the driver the rest would only cost the host's time.
        let (bytes, least) = (copies.bytes(), self.least_for_engine(stream));
        let is_for_engine =
            bytes >= self.options().large_from && bytes / copies.len().max(1) >= least;
        if route.has_pinned_end() && is_for_engine {
            least
        } else {
            usual
        }
    }

    /// The size from which the copies of a large batch cross the link by a copy engine.
    pub(super) fn least_for_engine(&self, stream: &Stream) -> usize {
        let share = if stream.takes_batches() {
            BULK_SHARE
        } else {
            1
        };
        self.options().kernel_below.div_ceil(share)
    }

    /// Whether `count` copies between the device and one run of `bytes` in pinned memory are better made by the kernel
    /// [within the device](Self::through_device). The second leg shows in the time of a short call with tiny pieces,
    /// which hardly holds the multiprocessors. `total` is the bytes in the call.
    pub(super) fn takes_two_legs(
        &self,
        stream: &Stream,
        count: usize,
        bytes: usize,
        total: usize,
    ) -> bool {
        let options = self.options();
        let least = if total < options.largest_chunk() {
            self.least_for_engine(stream)
        } else {
            0
        };
        count >= options.kernel_from.max(1)
            && (least..options.kernel_below).contains(&(bytes / count))
    }

    /// Enqueues one window of copies, under `operation`, which is of `stream`.
    ///
    /// # Safety
    ///
    /// As for [`crate::Submission::copy`].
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
            kernel_below: self.small_below(stream, route, &copies),
            extra_segments: self.window(),
        };
        let mut plan = Plan::new(copies, limits);
        // `diagnose` says why a kernel does not load.
        let kernel = plan
            .needs_kernel()
            .then(|| kernels::gather(self.device()).ok())
            .flatten();
        // The kernel reads each entry once, so the table is read where it is, in pinned memory.
        let fill = |segments: &mut [Segment]| plan.write_segments(segments);
        let table = match kernel {
            Some(_) => self.source_if_room(stream, plan.segment_count(), fill)?,
            None => None,
        };
        // Declared again after the table, which it borrows.
        let (mut operation, mut gather) = (operation, None);
        if let (Some(kernel), Some(table)) = (kernel, &table) {
            let table = table.slice()?;
            let (address, local) = (operation.read(table)?, route.is_local());
            gather = Some(Gather::new(
                kernel,
                self.device(),
                address,
                table.len(),
                local,
            ));
        } else {
            // The driver needs no table.
            plan.without_kernel();
        }
        if gather.is_none() && plan.for_driver.is_empty() {
            return Ok(Fence::default());
        }
        crate::support::event!(
            DEBUG,
            by_kernel = plan.segment_count(),
            by_driver = plan.for_driver.len(),
            "route of a batch of copies"
        );
        // SAFETY: the caller's terms. The segments and the driver's part make up its copies, and there
        // are segments only if the route is addressable.
        let fence = operation.submit_ours(|submission| unsafe {
            gather.iter().try_for_each(|it| it.enqueue(submission))?;
            match &plan.for_driver[..] {
                [] => Ok(()),
                copies => submission.copy(route, copies),
            }
        })?;
        if let Some(gather) = gather.filter(|_| !stream.is_recording()) {
            self.link().note_kernel(&gather.kernel);
        }
        if let Some(direction) = self
            .direction_of(stream)
            .filter(|_| !plan.for_driver.is_empty())
        {
            self.link().note(direction, stream, &fence);
        }
        Ok(fence)
    }
}
