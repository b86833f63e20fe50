//! Copying a window between pageable memory and a buffer. Only its own bytes cross the link, in the order of its axes.

use super::{DST, SRC, Window};
use crate::fence::Mode;
use crate::transfer::Flow;
use crate::{Fence, Kernel, Queue, Result, Slice, SliceMut, Space};

impl Queue {
    /// Copies a whole box. `kernel` is for its [packed](Window::packed) source, as in [`copy_window`](Self::copy_window).
    ///
    /// # Safety
    ///
    /// The window's bytes at `src` must be valid, and nothing may write them during the call.
    pub(super) unsafe fn write_window(
        &self,
        kernel: Option<Kernel>,
        window: &Window,
        mut dst: SliceMut<'_, u8>,
        src: *const u8,
    ) -> Result<Fence> {
        let (packing, placing) = (window.packed(DST), window.packed(SRC));
        let _step = self.stream().step([(dst.region(), Mode::Write)])?;
        let host_plan = self.host_plan_with_effort(window.len(), packing.effort());
        let pack = |start: usize, chunk: &mut [u8]| {
            let part = packing.chunk(DST, start..start + chunk.len());
            // SAFETY: the part is all of the chunk, and the caller vouches for its source.
            unsafe { host_plan.copy_window(&part, chunk.as_mut_ptr(), src) };
            Ok(())
        };
        self.send_chunks(Flow::of(window.len()), pack, |stream, bytes, chunk| {
            self.copy_window(
                stream,
                kernel.as_ref(),
                &placing.chunk(SRC, bytes),
                dst.reborrow(),
                chunk,
            )
        })
    }

    /// The reverse, with a `kernel` for the packed destination.
    ///
    /// # Safety
    ///
    /// The window's bytes at `dst` must be valid, and nothing else may use them during the call.
    pub(super) unsafe fn read_window(
        &self,
        kernel: Option<Kernel>,
        window: &Window,
        dst: *mut u8,
        src: Slice<'_, u8>,
    ) -> Result<()> {
        if src.space() == Space::Pinned {
            self.refuse_capture("a read")?;
            let (host_plan, src) = (
                self.host_plan_with_effort(window.len(), window.effort()),
                src.view()?,
            );
            assert!(window.span(SRC).end <= src.len());
            // SAFETY: the source has been checked, and the caller vouches for the destination.
            unsafe { host_plan.copy_window(window, dst, src.as_ptr()) };
            return Ok(());
        }
        let (packing, placing) = (window.packed(DST), window.packed(SRC));
        self.fetch_chunks::<u8, _>(
            src.region(),
            Flow::of(window.len()).with_effort(placing.effort()),
            |stream, chunk, bytes| {
                self.copy_window(
                    stream,
                    kernel.as_ref(),
                    &packing.chunk(DST, bytes),
                    chunk,
                    src,
                )
            },
            |host_plan, bytes, chunk| {
                let (part, chunk) = (placing.chunk(SRC, bytes), chunk.view()?);
                // SAFETY: the part is all of the chunk, and the caller vouches for its destination.
                unsafe { host_plan.copy_window(&part, dst, chunk.as_ptr()) };
                Ok(())
            },
        )
    }
}
