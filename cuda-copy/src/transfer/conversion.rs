//! Carrying out a conversion, on bytes. Whichever side has the wider format does the work, so that the narrower
//! one crosses the link. Between formats of one size, the device does.

use cuda_copy_kernels::convert::{BLOCK_ELEMENTS, Format, THREADS};

use super::landing::{grid, in_chunks};
use super::{Conversion, Flow};
use crate::fence::Mode;
use crate::launch::kernels;
use crate::queue::Direction;
use crate::{Fence, Kernel, Queue, Result, Slice, SliceMut, Space, Stream};

impl Conversion {
    /// The host's effort for each byte that crosses the link, if it converts.
    fn effort(self) -> usize {
        let (to, from) = (self.to.size(), self.from.size());
        // Values pass through `f32` on their way, and decoding an 8-bit float is as much work again.
        let passes = usize::from(![self.to, self.from].contains(&Format::F32))
            + usize::from(matches!(self.from, Format::F8E4M3 | Format::F8E5M2));
        (to + passes * Format::F32.size() + from) / to.min(from)
    }

    /// Enqueues the kernel. The conversion must not be a plain copy.
    fn launch(
        self,
        kernel: &Kernel,
        stream: &Stream,
        dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
    ) -> Result<Fence> {
        let count = (dst.len() / self.to.size()).min(src.len() / self.from.size()) as u64;
        let blocks = count.div_ceil(BLOCK_ELEMENTS);
        let config = grid([dst.space(), src.space()], blocks, THREADS);
        let [scale, offset] = self.scaling.unwrap_or_default();
        let (to, from, is_scaled) = (
            self.to as u32,
            self.from as u32,
            u32::from(self.scaling.is_some()),
        );
        let arguments = (dst, src, count, to, from, is_scaled, scale, offset);
        // SAFETY: these are the kernel's parameters, and it touches `count` elements of each format.
        unsafe { stream.launch(kernel, config, arguments) }
    }
}

/// In all of these, the two ends have as many elements. All but a source in pageable memory are aligned for them.
impl Queue {
    pub(crate) fn write_converted(
        &self,
        conversion: Conversion,
        mut dst: SliceMut<'_, u8>,
        src: &[u8],
    ) -> Result<Fence> {
        if conversion.is_a_copy() {
            return self.write(dst, src);
        }
        let Conversion { to, from, .. } = conversion;
        let Some(kernel) = self.kernel_for(dst.as_slice(), to, from)? else {
            let host_plan =
                self.host_plan_with_effort(dst.len().min(src.len()), conversion.effort());
            let flow = Flow::of_elements(dst.len(), to.size());
            return self.write_chunks(dst, flow, |start, chunk| {
                let sources = conversion.sources(start..start + chunk.len());
                host_plan.convert(conversion, chunk, &src[sources]);
                Ok(())
            });
        };
        let _step = self.stream().step([(dst.region(), Mode::Write)])?;
        let host_plan = self.host_plan(src.len()).filling(src.len());
        let fill = |start: usize, chunk: &mut [u8]| {
            host_plan.copy(chunk, &src[start..][..chunk.len()]);
            Ok(())
        };
        let flow = Flow::of_elements(src.len(), from.size());
        self.send_chunks(flow, fill, |stream, bytes, chunk| {
            let dst = dst.reborrow().slice(conversion.results(bytes))?;
            self.convert_on(stream, &kernel, conversion, dst, chunk)
        })
    }

    pub(super) fn read_converted(
        &self,
        conversion: Conversion,
        dst: &mut [u8],
        src: Slice<'_, u8>,
    ) -> Result<()> {
        if conversion.is_a_copy() {
            return self.read(dst, src);
        }
        self.refuse_capture("a read")?;
        let Conversion { to, from, .. } = conversion;
        let Some(kernel) = self.kernel_for(src, from, to)? else {
            let flow = Flow::of_elements(src.len(), from.size()).with_effort(conversion.effort());
            return self.drain_chunks(src, flow, |host_plan, bytes, chunk| {
                host_plan.convert(
                    conversion,
                    &mut dst[conversion.results(bytes)],
                    chunk.view()?,
                );
                Ok(())
            });
        };
        self.fetch_chunks(
            src.region(),
            Flow::of_elements(dst.len(), to.size()),
            |stream, chunk, bytes| {
                let src = src.slice(conversion.sources(bytes))?;
                self.convert_on(stream, &kernel, conversion, chunk, src)
            },
            |host_plan, bytes, chunk| {
                host_plan.copy(&mut dst[bytes], chunk.view()?);
                Ok(())
            },
        )
    }

    pub(crate) fn copy_converted(
        &self,
        conversion: Conversion,
        mut dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
    ) -> Result<Fence> {
        if conversion.is_a_copy() || src.is_empty() {
            return self.copy(dst, src);
        }
        let kernel = kernels::conversion(self.device())?;
        let Some(direction) = Direction::of(dst.space(), src.space()) else {
            return conversion.launch(&kernel, self.stream(), dst, src);
        };
        let _step =
            (self.stream()).step([(dst.region(), Mode::Write), (src.region(), Mode::Read)])?;
        let (crossing, format) = match direction {
            Direction::Up => (src.len(), conversion.from),
            Direction::Down => (dst.len(), conversion.to),
        };
        let stream = self.stream_for(Some(direction), crossing)?;
        let count = self
            .options()
            .largest_chunk()
            .min(crossing)
            .div_ceil(format.size());
        in_chunks(src.len(), count * conversion.from.size(), |bytes| {
            let dst = dst.reborrow().slice(conversion.results(bytes.clone()))?;
            self.convert_on(stream, &kernel, conversion, dst, src.slice(bytes)?)
        })
    }

    fn convert_on(
        &self,
        stream: &Stream,
        kernel: &Kernel,
        conversion: Conversion,
        dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
    ) -> Result<Fence> {
        self.through_device(stream, dst, src, |dst, src| {
            conversion.launch(kernel, stream, dst, src)
        })
    }

    /// The kernel, if the device is to convert between `buffer`, which has the format `own`, and the host's.
    fn kernel_for(
        &self,
        buffer: Slice<'_, u8>,
        own: Format,
        host: Format,
    ) -> Result<Option<Kernel>> {
        if own.size() < host.size() || buffer.space() != Space::Device || buffer.is_empty() {
            return Ok(None);
        }
        kernels::unless_refused(kernels::conversion(self.device()))
    }

    /// Loads the kernel and launches it once: some drivers load code only then.
    pub(crate) fn warm_up_conversion(&self) -> Result<()> {
        let Some(kernel) = kernels::unless_refused(kernels::conversion(self.device()))? else {
            return Ok(());
        };
        let (mut dst, src) = (self.alloc(0)?, self.alloc(0)?);
        (Conversion::of::<f64, f32>().launch(
            &kernel,
            self.stream(),
            dst.as_slice_mut(),
            src.as_slice(),
        ))?
        .wait()
    }
}
