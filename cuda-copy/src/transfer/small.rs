//! Writes and reads of one piece, whose time is that of their calls. They skip the pipeline and its set-up.

use super::copy::copy_and_wait;
use super::host::{WIDE_FROM, wide};
use crate::queue::Slot;
use crate::support::unless_out_of_memory;
use crate::{Fence, Queue, Result, Slice, SliceMut, Space};

/// The CPU's own prefetcher is up to speed after so many bytes.
const FETCHED: usize = 4096;

impl Queue {
    /// Staging for a transfer of `bytes`, if it is small. Where pinned memory is short it gets none, since the
    /// pipeline makes do with less.
    #[inline]
    fn stage_one_piece(&self, bytes: usize) -> Result<Option<Slot<'_, u8>>> {
        let options = self.options();
        if bytes == 0
            || bytes > self.staging().kept_size(options.largest_chunk())
            || bytes >= options.large_from.min(WIDE_FROM)
            || self.stream().is_recording()
        {
            return Ok(None);
        }
        unless_out_of_memory(self.stage(self.stream(), bytes))
    }

    /// Enqueues a write, unless it is for the pipeline. The lengths must be equal.
    pub(super) fn write_small(&self, dst: SliceMut<'_, u8>, src: &[u8]) -> Result<Option<Fence>> {
        // The source is read as late as can be, so the call's checks hide the wait for it.
        wide::fetch(&src[..src.len().min(FETCHED)]);
        let (stream, Some(mut slot)) = (self.stream(), self.stage_one_piece(src.len())?) else {
            return Ok(None);
        };
        let staged = slot.slice_mut()?.into_slice();
        let fill = || (SliceMut::new(staged).view_mut()).map(|room| room.copy_from_slice(src));
        if dst.space() == Space::Device && self.detour(stream, dst.as_slice(), staged).is_none() {
            return stream.copy_after(dst, staged, fill).map(Some);
        }
        fill()?;
        self.cross(stream, dst, staged).map(Some)
    }

    /// Makes a read and returns `true`, unless it is for the pipeline. The lengths must be equal.
    pub(super) fn read_small(&self, dst: &mut [u8], src: Slice<'_, u8>) -> Result<bool> {
        if src.space() == Space::Pinned {
            return Ok(false);
        }
        let (stream, Some(mut slot)) = (self.stream(), self.stage_one_piece(dst.len())?) else {
            return Ok(false);
        };
        let mut staged = slot.slice_mut()?;
        match self.overtake(stream, staged.reborrow(), src)? {
            Some(fence) => fence.wait()?,
            None => copy_and_wait(stream, staged.reborrow(), src, || wide::fetch(dst))?,
        }
        dst.copy_from_slice(staged.as_slice().view()?);
        Ok(true)
    }
}
