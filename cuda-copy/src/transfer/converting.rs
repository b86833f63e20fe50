//! Transfers that convert between floating-point formats. Whichever side has the wider format does the
//! work, so that the narrower one crosses the link.

use cuda_copy_kernels::convert::{BLOCK_ELEMENTS, THREADS};

use super::Flow;
use crate::element::format_of;
use crate::fence::Mode;
use crate::launch::kernels;
use crate::queue::Direction;
use crate::support::check_lengths;
use crate::transfer::host::pages;
use crate::{
    Buffer, Element, Fence, Kernel, LaunchConfig, Queue, Result, Slice, SliceMut, Space, Stream,
};

/// Over the link, this many blocks keep enough bytes in flight, and leave the GPU to compute.
const LINK_BLOCKS: u32 = 64;
/// Within the device, the grid is as many blocks as can be resident.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 8;

/// Enqueues the kernel, for two formats that differ and slices that are as long.
fn launch<D: Element, S: Element>(
    kernel: &Kernel,
    stream: &Stream,
    dst: SliceMut<'_, D>,
    src: Slice<'_, S>,
) -> Result<Fence> {
    let most = match Direction::of(dst.space(), src.space()) {
        Some(_) => LINK_BLOCKS,
        None => stream.device().abilities().multiprocessors * BLOCKS_PER_MULTIPROCESSOR,
    };
    let count = dst.len().min(src.len()) as u64;
    let blocks = count.div_ceil(BLOCK_ELEMENTS).clamp(1, most.max(1).into()) as u32;
    let arguments = (
        dst,
        src,
        count,
        format_of::<D>() as u32,
        format_of::<S>() as u32,
    );
    // SAFETY: these are the kernel's parameters, and it touches `count` elements of each format.
    unsafe { stream.launch(kernel, LaunchConfig::new(blocks, THREADS), arguments) }
}

fn is_same<A: Element, B: Element>() -> bool {
    format_of::<A>() == format_of::<B>()
}

impl Queue {
    /// As [`upload`](Self::upload), converted as by [`write_as`](Self::write_as).
    ///
    /// ```
    /// # let queue = cuda_copy::Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let narrow = queue.upload_as::<cuda_copy::bf16>(&[1.0_f32, 2.5])?;
    /// let doubles: Vec<f64> = queue.to_vec_as(&narrow)?;
    /// assert_eq!(doubles, [1.0, 2.5]);
    /// # Ok::<(), cuda_copy::Error>(())
    /// ```
    pub fn upload_as<D: Element>(&self, src: &[impl Element]) -> Result<Buffer<D>> {
        let crossing = size_of_val(src).min(src.len().saturating_mul(size_of::<D>()));
        let stream = self.stream_for(Some(Direction::Up), crossing)?;
        let mut buffer = Buffer::new(stream, Space::Device, src.len())?;
        self.write_as(&mut buffer, src)?;
        Ok(buffer)
    }

    /// As [`write`](Self::write), converting among `f64`, `f32`, `f16` and `bf16` as
    /// [`convert`](crate::convert) does. The narrower format crosses the link.
    ///
    /// Blocks and fails as `write` does. The first conversion on the device also loads a kernel, unless
    /// [`warm_up`](Self::warm_up) has.
    pub fn write_as<'a, D: Element, S: Element>(
        &self,
        dst: impl Into<SliceMut<'a, D>>,
        src: &[S],
    ) -> Result<Fence> {
        let mut dst = dst.into();
        check_lengths(dst.len(), src.len())?;
        if is_same::<D, S>() {
            return self.write(dst, bytemuck::cast_slice(src));
        }
        let (flow, host_plan) = (Flow::of(src.len()), self.host_plan(size_of_val(src)));
        let Some(kernel) = self.kernel_for::<D, S>(dst.as_slice())? else {
            return self.write_chunks(dst, flow, |start, chunk| {
                host_plan.convert(chunk, &src[start..][..chunk.len()]);
                Ok(())
            });
        };
        let _step = self.stream().step([(dst.region(), Mode::Write)])?;
        let fill = |start: usize, chunk: &mut [S]| {
            let src = bytemuck::cast_slice(&src[start..][..chunk.len()]);
            host_plan.copy(bytemuck::cast_slice_mut(chunk), src);
            Ok(())
        };
        self.send_chunks(flow, fill, |stream, range, chunk| {
            launch(&kernel, stream, dst.reborrow().slice(range)?, chunk)
        })
    }

    /// As [`read`](Self::read), converted as by [`write_as`](Self::write_as).
    pub fn read_as<'a, D: Element, S: Element>(
        &self,
        dst: &mut [D],
        src: impl Into<Slice<'a, S>>,
    ) -> Result<()> {
        let src = src.into();
        check_lengths(dst.len(), src.len())?;
        if is_same::<D, S>() {
            return self.read(bytemuck::cast_slice_mut(dst), src);
        }
        self.refuse_capture("a read")?;
        let flow = Flow::of(src.len());
        let Some(kernel) = self.kernel_for::<S, D>(src)? else {
            return self.drain_chunks(src, flow, |host_plan, range, chunk| {
                host_plan.convert(&mut dst[range], chunk.view()?);
                Ok(())
            });
        };
        self.fetch_chunks::<D, _>(
            src.region(),
            flow,
            |stream, chunk, range| launch(&kernel, stream, chunk, src.slice(range)?),
            |host_plan, range, chunk| {
                host_plan.copy(
                    bytemuck::cast_slice_mut(&mut dst[range]),
                    chunk.into_bytes().view()?,
                );
                Ok(())
            },
        )
    }

    /// As [`read_as`](Self::read_as), into a new vector.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let narrow = queue.upload(&[bf16::from_f32(1.5)])?;
    /// let wide: Vec<f32> = queue.to_vec_as(&narrow)?;
    /// assert_eq!(wide, [1.5]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn to_vec_as<'a, D: Element, S: Element>(
        &self,
        src: impl Into<Slice<'a, S>>,
    ) -> Result<Vec<D>> {
        let src = src.into();
        let mut vector = pages::zeroed_vec(src.len())?;
        pages::fault_in(
            bytemuck::cast_slice_mut(&mut vector),
            self.host_plan(src.into_bytes().len()),
        );
        self.read_as(&mut vector, src)?;
        Ok(vector)
    }

    /// As [`copy`](Self::copy), converted on the device as [`convert`](crate::convert) does.
    ///
    /// Does not block, except to load its kernel if [`warm_up`](Self::warm_up) has not. Fails if the
    /// lengths differ, if the device cannot address a buffer, or if the kernel cannot be loaded.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (wide, mut narrow) = (queue.upload(&[0.25_f64])?, queue.alloc::<f16>(1)?);
    /// queue.copy_as(&mut narrow, &wide)?;
    /// assert_eq!(queue.to_vec(&narrow)?, [f16::from_f32(0.25)]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn copy_as<'a, D: Element, S: Element>(
        &self,
        dst: impl Into<SliceMut<'a, D>>,
        src: impl Into<Slice<'a, S>>,
    ) -> Result<Fence> {
        let (dst, src) = (dst.into(), src.into());
        check_lengths(dst.len(), src.len())?;
        if is_same::<D, S>() || src.is_empty() {
            return self.copy(dst.into_bytes(), src.into_bytes());
        }
        let direction = Direction::of(dst.space(), src.space());
        let stream = self.stream_for(direction, src.into_bytes().len())?;
        launch(&kernels::conversion(self.device())?, stream, dst, src)
    }

    /// The kernel, if the device is to convert between `buffer` and host elements of type `H`. Where it
    /// can never be loaded, the host does that, and `diagnose` says why.
    fn kernel_for<T: Element, H: Element>(&self, buffer: Slice<'_, T>) -> Result<Option<Kernel>> {
        if size_of::<T>() <= size_of::<H>() || buffer.space() != Space::Device || buffer.is_empty()
        {
            return Ok(None);
        }
        match kernels::conversion(self.device()) {
            Err(error) if kernels::is_for_good(&error) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Loads the kernel and launches it once: some drivers load code only then.
    pub(crate) fn warm_up_conversion(&self) -> Result<()> {
        let Ok(kernel) = kernels::conversion(self.device()) else {
            return Ok(());
        };
        let (mut dst, src) = (self.alloc::<f64>(0)?, self.alloc::<f32>(0)?);
        launch(&kernel, self.stream(), dst.as_slice_mut(), src.as_slice())?.wait()
    }
}
