//! Getting small transfers past the ones that occupy the link's copy engines.
//!
//! An engine takes the copies of all streams in turn, so a small one would wait for megabytes, or for a
//! copy that itself waits for a kernel. The gather kernel needs no engine, but is slower on an idle link.

use bytemuck::Pod;
use cuda_copy_kernels::Segment;

use super::batch::Gather;
use crate::queue::Direction;
use crate::{Fence, Kernel, Queue, Result, Slice, SliceMut, Space, Stream};

/// A longer copy stays with the engine.
const LONGEST_DETOUR: usize = 16 << 10;
/// One warp copies so many bytes.
const SEGMENT: usize = 2 << 10;

impl Queue {
    /// Enqueues a copy that may cross the link, and that the caller does not wait for.
    pub(super) fn cross<T: Pod>(
        &self,
        stream: &Stream,
        mut dst: SliceMut<'_, T>,
        src: Slice<'_, T>,
    ) -> Result<Fence> {
        if let Some(fence) = self.overtake(stream, dst.reborrow().into_bytes(), src.into_bytes())? {
            return Ok(fence);
        }
        let direction = Direction::of(dst.space(), src.space());
        let fence = stream.copy(dst, src)?;
        // Small uploads are too many to note, and rarely wait for a kernel.
        let is_large = src.into_bytes().len() >= self.options().large_from;
        if let Some(direction) = direction.filter(|&it| is_large || it == Direction::Down) {
            self.link().note(direction, stream, &fence);
        }
        Ok(fence)
    }

    /// Enqueues a copy by the kernel, if it has a [detour](Self::detour).
    #[inline]
    pub(super) fn overtake(
        &self,
        stream: &Stream,
        dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
    ) -> Result<Option<Fence>> {
        match self.detour(stream, dst.as_slice(), src) {
            Some(kernel) => self.copy_by(kernel, stream, dst, src),
            None => Ok(None),
        }
    }

    /// The kernel, if this is a small copy over the link and the engine is busy.
    #[inline]
    pub(super) fn detour(
        &self,
        stream: &Stream,
        dst: Slice<'_, u8>,
        src: Slice<'_, u8>,
    ) -> Option<&Kernel> {
        let (direction, on_device) = match (dst.space(), src.space()) {
            (Space::Device, Space::Pinned) => (Direction::Up, dst),
            (Space::Pinned, Space::Device) => (Direction::Down, src),
            _ => return None,
        };
        let suits = on_device.device() == self.device()
            && (1..=LONGEST_DETOUR).contains(&src.len())
            && dst.len() == src.len()
            && self.options().kernel_from < usize::MAX
            && !stream.is_recording();
        suits.then(|| self.link().detour(direction, stream))?
    }

    /// Gives up rather than wait for staging.
    #[cold]
    fn copy_by(
        &self,
        kernel: &Kernel,
        stream: &Stream,
        dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
    ) -> Result<Option<Fence>> {
        let (len, count) = (src.len(), src.len().div_ceil(SEGMENT));
        let Some(mut table) = self.staging().take_if_room(stream, count, usize::MAX)? else {
            return Ok(None);
        };
        crate::support::event!(
            DEBUG,
            bytes = len,
            "route of a small copy: the kernel, as the link is busy"
        );
        let mut operation = stream.operation();
        let (dst, src) = (operation.write(dst)?, operation.read(src)?);
        for (segment, done) in table
            .slice_mut()?
            .view_mut()?
            .iter_mut()
            .zip((0..len).step_by(SEGMENT))
        {
            let (len, done) = (SEGMENT.min(len - done) as u64, done as u64);
            *segment = Segment {
                dst: dst + done,
                src: src + done,
                len,
            };
        }
        let gather = Gather::new(
            kernel.clone(),
            self.device(),
            operation.read(table.slice()?)?,
            count,
            false,
        );
        // SAFETY: the operation names the table and both ends, which the device can address. The segments
        // are disjoint, and `dst` is exclusive.
        operation
            .submit_ours(|submission| unsafe { gather.enqueue(submission) })
            .map(Some)
    }
}
