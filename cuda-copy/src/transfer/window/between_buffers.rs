//! Copying a window from one buffer to another.

use std::ptr;

use cuda_rt::Memcpy;

use super::choice::ROWS_APART_A_CALL;
use super::{DST, SRC, Stack, Window};
use crate::fence::Mode;
use crate::queue::Direction;
use crate::support::unless_out_of_memory;
use crate::transfer::copy::{Route, Rows};
use crate::transfer::landing::in_chunks;
use crate::{Fence, Kernel, Queue, Result, Slice, SliceMut, Stream};

/// Within pinned memory, the driver takes rows as a list, which costs the host about a microsecond each.
/// A host function stalls the stream for some tens of them, and copies more slowly than the link does.
/// So it is for more than this many rows, of less than this many bytes.
const FEW_ROWS: usize = 64;
const WIDE_ROW: usize = 64 << 10;

/// An upload sends its gaps too, if it is then at most so many times as long.
const MOST_SPREAD: usize = 4;

impl Queue {
    /// Enqueues the copy of a whole box, whose strides are positive.
    pub(super) fn copy_box(
        &self,
        window: &Window,
        mut dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
    ) -> Result<Fence> {
        let route = Route::between(dst.as_slice(), src, self.device())?;
        let direction = Direction::of(dst.space(), src.space());
        let stream = self.stream_for(direction, window.len())?;
        let _step =
            (self.stream()).step([(dst.region(), Mode::Write), (src.region(), Mode::Read)])?;
        if self.is_brief(window) {
            let kernel = match route.is_on_host() && window.rows() > FEW_ROWS {
                true => self.kernel_if_it_can(window, &[dst.as_slice(), src])?,
                false => self.kernel_for_window(window, &[dst.as_slice(), src])?,
            };
            if let Some(kernel) = kernel {
                return window.launch(&kernel, stream, dst, src);
            }
        }
        let (pinned, most_spread) = match direction.filter(|_| !route.is_on_host()) {
            Some(Direction::Up) => (SRC, MOST_SPREAD),
            Some(Direction::Down) => (DST, 1),
            None => {
                let kernel = self.kernel_for_window(window, &[dst.as_slice(), src])?;
                return self.copy_window(stream, kernel.as_ref(), window, dst, src);
            }
        };

        let spread = window.span(pinned).len().div_ceil(window.len());
        if spread <= most_spread
            && let Some(kernel) = self.kernel_for_window(window, &[dst.as_slice(), src])?
        {
            let chunk = (self.options().largest_chunk() / spread).next_power_of_two();
            return in_chunks(window.len(), chunk, |bytes| {
                let part = window.part(bytes);
                let span = part.span(pinned);
                let (dst, src) = match pinned {
                    DST => (dst.reborrow().slice(span.clone())?, src),
                    _ => (dst.reborrow(), src.slice(span.clone())?),
                };
                self.copy_window(
                    stream,
                    Some(&kernel),
                    &part.starting_at(pinned, span.start),
                    dst,
                    src,
                )
            });
        }
        if spread > 1
            && self.is_for_host_function(window)
            && let Some(fence) =
                self.copy_through_staging(stream, window, pinned, dst.reborrow(), src)?
        {
            return Ok(fence);
        }
        self.copy_window(stream, None, window, dst, src)
    }

    /// Copies a whole box in two legs, with its bytes dense between them. The stream's order lets one slot serve all the
    /// chunks. Returns `None`, with nothing enqueued, if pinned memory has no room for it.
    fn copy_through_staging(
        &self,
        stream: &Stream,
        window: &Window,
        pinned: usize,
        mut dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
    ) -> Result<Option<Fence>> {
        let (packing, placing) = (window.packed(DST), window.packed(SRC));
        let kernels = match pinned {
            DST => [self.kernel_for_window(&packing, &[src])?, None],
            _ => [None, self.kernel_for_window(&placing, &[dst.as_slice()])?],
        };
        let longest = window.len().min(self.options().largest_chunk());
        let Some(mut slot) = unless_out_of_memory(self.stage_up_to::<u8>(stream, longest, 1))?
        else {
            return Ok(None);
        };
        let [first, second] = kernels.each_ref().map(Option::as_ref);
        let fence = in_chunks(window.len(), slot.len(), |bytes| {
            let mut chunk = slot.slice_mut()?.slice(..bytes.len())?;
            self.copy_window(
                stream,
                first,
                &packing.chunk(DST, bytes.clone()),
                chunk.reborrow(),
                src,
            )?;
            self.copy_window(
                stream,
                second,
                &placing.chunk(SRC, bytes),
                dst.reborrow(),
                chunk.as_slice(),
            )
        });
        fence.map(Some)
    }

    /// Enqueues a copy by `kernel`, for which the window must cover all of a pinned `dst`. Without it, the strides must be
    /// positive.
    pub(super) fn copy_window(
        &self,
        stream: &Stream,
        kernel: Option<&Kernel>,
        window: &Window,
        dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
    ) -> Result<Fence> {
        if let Some(kernel) = kernel {
            return self.through_device(stream, dst, src, |dst, src| {
                window.launch(kernel, stream, dst, src)
            });
        }
        window.assert_within([dst.len(), src.len()]);
        let mut operation = stream.operation();
        let (route, Memcpy { dst, src, .. }) = operation.transfer(dst, src)?;
        window.narrow(&mut operation, [dst, src]);
        if route.is_on_host() && window.rows() > FEW_ROWS && window.width < WIDE_ROW {
            let (host_plan, window) = (
                self.host_plan_with_effort(window.len(), window.effort()),
                window.clone(),
            );
            let copy = move || {
                let dst = ptr::with_exposed_provenance_mut(dst as usize);
                // SAFETY: the window lies within both slices of pinned memory, which the operation's fence keeps alive
                // and otherwise untouched until the host function has returned.
                unsafe {
                    host_plan.copy_window(&window, dst, ptr::with_exposed_provenance(src as usize))
                };
            };
            // SAFETY: it only copies, and waits only for the shares that workers have begun.
            return operation.submit_ours(|submission| unsafe { submission.run_on_host(copy) });
        }
        let planes = |stack: Stack| {
            (0..stack.layers.len).map(move |layer| {
                let offsets = stack.layers.advance(stack.offsets, layer);
                Rows {
                    first: Memcpy {
                        dst: dst + offsets[DST] as u64,
                        src: src + offsets[SRC] as u64,
                        len: stack.width,
                    },
                    count: stack.rows.len,
                    pitches: stack.rows.strides.map(isize::cast_unsigned),
                }
            })
        };
        let mut planes = window.stacks(ROWS_APART_A_CALL).flat_map(planes);
        operation.submit_ours(|submission| {
            // SAFETY: the window lies within both slices, `dst` is exclusive, and no two bytes have one place there.
            planes.try_for_each(|it| unsafe { submission.copy_plane(route, it) })
        })
    }
}
