//! Keeping kernels off the link.
//!
//! A kernel that reads or writes pinned memory holds its multiprocessors for as long as the link takes. cuBLAS
//! wants them all, so a GEMM beside it takes twice as long. Bulk bytes therefore cross by a copy engine, to or
//! from device scratch, and the kernel runs at the device's speed.

use std::ops::Range;

use super::copy::Route;
use crate::heap::Request;
use crate::support::unless_out_of_memory;
use crate::{Buffer, Fence, LaunchConfig, Queue, Result, Slice, SliceMut, Space, Stream};

/// Over the link, this many blocks keep enough bytes in flight.
const LINK_BLOCKS: u64 = 64;
const MOST_BLOCKS: u64 = 1 << 20;

/// The launch of a kernel that strides over `blocks` of work, between two spaces.
pub(super) fn grid(ends: [Space; 2], blocks: u64, threads: u32) -> LaunchConfig {
    let most = match ends.contains(&Space::Pinned) {
        true => LINK_BLOCKS,
        false => MOST_BLOCKS,
    };
    LaunchConfig::new(blocks.clamp(1, most) as u32, threads)
}

/// Has `enqueue` put `len` bytes on one stream, `chunk` at a time.
pub(super) fn in_chunks(
    len: usize,
    chunk: usize,
    mut enqueue: impl FnMut(Range<usize>) -> Result<Fence>,
) -> Result<Fence> {
    let mut starts = (0..len).step_by(chunk);
    starts.try_fold(Fence::default(), |_, start| {
        enqueue(start..len.min(start + chunk))
    })
}

impl Queue {
    /// Device memory for work on `stream`, if there is room without waiting for dropped buffers.
    pub(crate) fn scratch(&self, stream: &Stream, bytes: usize) -> Result<Option<Buffer<u8>>> {
        let request = Request::buffer(Space::Device).without_waiting();
        unless_out_of_memory(Buffer::request(stream, request, bytes))
    }

    /// Has `work` enqueue a kernel on `stream` that goes from `src` to `dst`. Where one is about a chunk of pinned
    /// memory and the other is on the device, it gets scratch in place of the pinned one. So it must write all of
    /// a pinned `dst`.
    pub(crate) fn through_device(
        &self,
        stream: &Stream,
        dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
        work: impl FnOnce(SliceMut<'_, u8>, Slice<'_, u8>) -> Result<Fence>,
    ) -> Result<Fence> {
        let (pinned, device) = match (dst.space(), src.space()) {
            (Space::Device, Space::Pinned) => (src.len(), dst.device()),
            (Space::Pinned, Space::Device) => (dst.len(), src.device()),
            _ => return work(dst, src),
        };
        // Without the driver's pools, scratch is not freed in stream order, and the host could have to wait for it.
        let has_scratch = device == self.device() && device.abilities().memory_pools;
        if !has_scratch || !self.options().is_about_a_chunk(pinned) {
            return work(dst, src);
        }
        Route::between(dst.as_slice(), src, device)?;
        let link = self.feeder_of(stream)?;
        let Some(mut near) = self.scratch(link, pinned)? else {
            return work(dst, src);
        };
        if src.space() == Space::Pinned {
            link.copy(&mut near, src)?;
            work(dst, near.as_slice())
        } else {
            work(near.as_slice_mut(), src)?;
            stream.copy(dst, &near)
        }
    }
}
