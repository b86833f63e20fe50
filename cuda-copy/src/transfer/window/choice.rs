//! Whether the driver is good enough for a window. Costs count driver calls, of about 3 µs each.

use cuda_copy_kernels::strided::AXES;

use super::Window;
use crate::buffer::Reach;
use crate::launch::kernels;
use crate::{Kernel, Queue, Result, Slice, Space};

/// The driver takes as long for so many rows as for a call.
const ROWS_A_CALL: usize = 2048;
/// The same for rows that lie a layer apart, and so mostly on other pages. Layers with fewer rows than this are
/// copied across.
pub(super) const ROWS_APART_A_CALL: usize = 256;

/// The width of a row at which the driver is as fast as the other way: the kernel beside the link, the kernel
/// within the device, and a host function.
const LINK_WIDTH: usize = 64;
const LOCAL_WIDTH: usize = 400;
const HOST_WIDTH: usize = 24;

/// Within the device, the kernel is twice as fast as the driver on any rows that it can copy in words of this
/// size. That pays for it from so many bytes.
const WIDE_WORD: usize = 8;
const WIDE_FROM: usize = 4 << 20;

/// A host function stalls its stream for as long as three times [`kernel_from`](crate::QueueOptions::kernel_from)
/// calls take by default.
const HOST_FUNCTION: usize = 3;

impl Window {
    /// The driver's calls, and what their rows add.
    fn driver_costs(&self) -> [usize; 2] {
        match self.long_axis(ROWS_APART_A_CALL) {
            None => [1, 0],
            Some(0) => [self.axes[0].len, ROWS_A_CALL].map(|each| self.rows() / each),
            Some(at) => [self.axes[at].len, ROWS_APART_A_CALL].map(|each| self.rows() / each),
        }
    }

    /// The driver's cost, less that of a way which is as fast on rows of `width` bytes. It is at least one call.
    fn excess(&self, width: usize) -> usize {
        let [calls, rows] = self.driver_costs();
        (calls + rows)
            .saturating_sub(self.len() / width / ROWS_A_CALL)
            .max(1)
    }
}

impl Queue {
    /// The strided kernel, if it is to copy the whole box `window`. The ends that are not among `buffers` are staging.
    pub(super) fn kernel_for_window(
        &self,
        window: &Window,
        buffers: &[Slice<'_, u8>],
    ) -> Result<Option<Kernel>> {
        let (excess, is_wide) = match buffers {
            _ if buffers.iter().all(|it| it.space() == Space::Pinned) => return Ok(None),
            [dst, src] if dst.space() != Space::Pinned && src.space() != Space::Pinned => {
                let word = window.word([dst, src].map(|it| it.region().address()));
                // Here the bytes of a call never hide its cost.
                let excess = window.excess(LOCAL_WIDTH).max(window.driver_costs()[0]);
                (excess, word >= WIDE_WORD && window.len() >= WIDE_FROM)
            }
            _ => (window.excess(LINK_WIDTH), false),
        };
        match is_wide || excess >= self.options().kernel_from / 2 {
            true => self.kernel_if_it_can(window, buffers),
            false => Ok(None),
        }
    }

    /// As [`kernel_for_window`](Self::kernel_for_window), whatever the driver would take.
    pub(super) fn kernel_if_it_can(
        &self,
        window: &Window,
        buffers: &[Slice<'_, u8>],
    ) -> Result<Option<Kernel>> {
        let is_in_reach = |it: &Slice<'_, u8>| {
            (it.region().reach(self.device())).is_ok_and(|reach| reach != Reach::CopyOnly)
        };
        let can = (1..AXES).contains(&window.axes.len())
            && self.options().kernel_from < usize::MAX
            && buffers.iter().all(is_in_reach);
        match can {
            true => kernels::unless_refused(kernels::strided(self.device())),
            false => Ok(None),
        }
    }

    /// Whether the kernel, with gaps across the link, is done before a host function would have begun. It moves about
    /// 2 GB/s of the narrowest rows, and four times that from 16 bytes.
    pub(super) fn is_brief(&self, window: &Window) -> bool {
        window.len() <= self.options().large_from / if window.width < 16 { 8 } else { 2 }
    }

    /// Whether a host function and dense copies beat the driver, for a whole box whose pinned end has gaps.
    pub(super) fn is_for_host_function(&self, window: &Window) -> bool {
        window.excess(HOST_WIDTH) >= self.options().kernel_from.saturating_mul(HOST_FUNCTION)
    }
}
