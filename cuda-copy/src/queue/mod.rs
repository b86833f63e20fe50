//! The queue, and its daily calls.

mod download;
mod edit;
mod read;
mod slots;
mod streams;
mod wait;
mod write;

use std::fmt;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use cuda_rt::{
    Argument, Blas, Buffer, Device, Element, ErrorKind, Fence, Kernel, LaunchConfig, MatMut,
    MatRef, Output, Result, Slice, SliceMut, Space, Stream,
};

pub use download::{Download, DownloadFuture, Downloaded};

pub(crate) use streams::Direction;
pub use wait::QueueFuture;

use crate::QueueOptions;
use crate::host::{Crew, workers};
use crate::staging::Staging;

/// Where pinned memory is short, chunks are halved down to this many bytes before a transfer fails.
pub(crate) const SMALLEST_CHUNK: usize = 4096;

/// Transfers, batches and products on one device, in program order.
///
/// Clones are the same queue, and any thread may use it. Large transfers run on the queue's own
/// upload and download streams, so a plain loop of upload, compute and download overlaps all three.
/// Dropping a queue does not wait, and its work still completes.
///
/// "Does not block" leaves out back-pressure at the [staging cap](QueueOptions::staging_cap) and the
/// [retire budget](cuda_rt::Pool::set_retire_budget), and the first-use costs that
/// [`warm_up`](Self::warm_up) pays. Besides the failures that each method lists, all fail when memory
/// has run out, while the stream that they would use is being captured into a graph, for memory that the queue's device
/// cannot reach, and once the device has faulted.
#[derive(Clone)]
pub struct Queue(Arc<Inner>);

struct Inner {
    /// Also holds the compute stream.
    blas: Blas,
    /// The upload and download streams, if this queue may have them.
    copy_streams: Option<[OnceLock<Stream>; 2]>,
    staging: Arc<Staging>,
    options: QueueOptions,
}

impl Queue {
    /// Makes a queue with the default [options](QueueOptions). Does not block; fails if the driver does.
    pub fn new(device: &Device) -> Result<Self> {
        QueueOptions::new().open(device)
    }

    /// Makes a queue that puts all its work on `stream`, such as one [adopted](Stream::from_raw) from
    /// another library. It makes no driver call, so one for every call is cheap. All such queues of a
    /// device share one staging cap.
    pub fn from_stream(stream: &Stream) -> Self {
        QueueOptions::new().over(stream)
    }

    pub(crate) fn assemble(stream: &Stream, own: bool, options: QueueOptions) -> Self {
        let staging = if own {
            Arc::new(Staging::keeping_slots(options.staging_cap))
        } else {
            stream.device().local()
        };
        let blas = Blas::new(stream).tf32(options.tf32);
        Self(Arc::new(Inner {
            blas,
            copy_streams: own.then(Default::default),
            staging,
            options,
        }))
    }

    /// The device that runs the queue's work.
    pub fn device(&self) -> &Device {
        self.stream().device()
    }

    /// The stream that runs kernels, products and small transfers. Use it for what the queue has no
    /// method for: buffers keep program order across streams.
    pub fn stream(&self) -> &Stream {
        self.0.blas.stream()
    }

    /// cuBLAS on [`stream`](Self::stream).
    pub fn blas(&self) -> &Blas {
        &self.0.blas
    }

    /// Pays now for what first transfers would: the copy streams, the workers, the staging cap's worth
    /// of pinned memory, and the gather/scatter kernel. For cuBLAS, see [`Blas::warm_up`].
    ///
    /// Blocks, and may wait for every stream of the device.
    pub fn warm_up(&self) -> Result<()> {
        self.device().warm_up()?;
        workers::start(self.options().workers_for(usize::MAX));
        for direction in [Direction::Up, Direction::Down] {
            self.stream_for(Some(direction), usize::MAX)?;
        }
        // The extra chunk covers tables and rounding. Where pinning is limited, less will do.
        let bytes = self
            .options()
            .staging_cap
            .saturating_add(self.options().largest_chunk())
            .min(1 << 30);
        // In pieces, since the pool does not share a huge slab among small blocks.
        let pieces = (0..bytes).step_by(32 << 20).map(|done| {
            Buffer::<u8>::new(self.stream(), Space::Pinned, (bytes - done).min(32 << 20))
        });
        match pieces.collect::<Result<Vec<_>>>() {
            Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
            _ => {}
        }
        self.warm_up_kernel()
    }

    /// Allocates device memory with unspecified contents. Does not block; fails as [`Buffer::new`]
    /// does, which also allocates in the other spaces.
    ///
    /// The memory exists from this point of the compute stream, so a transfer into it waits for the
    /// kernels before. [`upload`](Self::upload), [`upload_with`](Self::upload_with) and
    /// [`copy_to`](Self::copy_to) avoid that.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self.stream(), Space::Device, len)
    }

    /// As [`alloc`](Self::alloc), filled with zeros.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::zeros(self.stream(), Space::Device, len)
    }

    /// Enqueues setting every element to `value`. Does not block.
    pub fn fill<'a, T: Pod>(&self, dst: impl Into<SliceMut<'a, T>>, value: T) -> Result<Fence> {
        self.stream().fill(dst, value)
    }

    /// Enqueues a copy between buffers of any spaces and devices. Does not block; fails if the lengths
    /// differ.
    pub fn copy<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        src: impl Into<Slice<'a, T>>,
    ) -> Result<Fence> {
        let (dst, src) = (dst.into(), src.into());
        self.stream_for(
            Direction::of(dst.space(), src.space()),
            src.into_bytes().len(),
        )?
        .copy(dst, src)
    }

    /// Enqueues a copy of `src` to a new buffer in `space`, of the queue's device. Does not block.
    pub fn copy_to<'a, T: Pod>(
        &self,
        space: Space,
        src: impl Into<Slice<'a, T>>,
    ) -> Result<Buffer<T>> {
        let src = src.into();
        let stream = self.stream_for(Direction::of(space, src.space()), src.into_bytes().len())?;
        let mut buffer = Buffer::new(stream, space, src.len())?;
        stream.copy(&mut buffer, src)?;
        Ok(buffer)
    }

    /// Replaces `buffer` by a copy in `space`, unless it is there already. Does not block. On failure
    /// the buffer is unchanged.
    pub fn move_to<T: Pod>(&self, space: Space, buffer: &mut Buffer<T>) -> Result<()> {
        if buffer.space() != space || buffer.device() != self.device() {
            *buffer = self.copy_to(space, &*buffer)?;
        }
        Ok(())
    }

    /// Enqueues a kernel. Blocks and fails as [`Stream::launch`] does.
    ///
    /// # Safety
    ///
    /// As for [`Stream::launch`].
    pub unsafe fn launch<'a>(
        &'a self,
        kernel: &Kernel,
        config: LaunchConfig,
        arguments: impl Argument<'a>,
    ) -> Result<Fence> {
        // SAFETY: the caller's terms.
        unsafe { self.stream().launch(kernel, config, arguments) }
    }

    /// Enqueues C = alpha × A × B + beta × C. Blocks and fails as [`Blas::gemm`] does.
    pub fn gemm<I: Element, O: Output<I>>(
        &self,
        alpha: I::Scalar,
        a: MatRef<'_, I>,
        b: MatRef<'_, I>,
        beta: I::Scalar,
        c: MatMut<'_, O>,
    ) -> Result<Fence> {
        self.blas().gemm(alpha, a, b, beta, c)
    }

    pub(crate) fn options(&self) -> &QueueOptions {
        &self.0.options
    }

    pub(crate) fn crew(&self, bytes: usize) -> Crew {
        Crew::new(self.options(), bytes)
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue")
            .field("stream", self.stream())
            .field("options", self.options())
            .finish()
    }
}
