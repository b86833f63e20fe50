//! The queue: its streams, its settings and its staging. Later subjects add their calls to it.

mod holders;
mod link;
mod options;
mod recording;
mod staging;
mod streams;
mod wait;

use std::fmt;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;

pub(crate) use self::holders::outwaiting;
use self::link::Link;
pub use self::options::QueueOptions;
pub(crate) use self::staging::{Slot, Staging};
pub(crate) use self::streams::Direction;
pub use self::wait::QueueFuture;
use crate::heap::Cache;
use crate::{Argument, Buffer, Device, Fence, Kernel, LaunchConfig, Result, Space, Stream};

/// Transfers, batches and products on one device, in program order.
///
/// Clones are the same queue, and any thread may use it. Large transfers run on the queue's own
/// upload and download streams, so a plain loop of upload, compute and download overlaps all three.
/// Dropping a queue does not wait, and its work still completes.
///
/// "Does not block" leaves out back-pressure at the [staging cap](QueueOptions::staging_cap) and the
/// [retire budget](crate::Pool::set_retire_budget), and the first-use costs that
/// [`warm_up`](Self::warm_up) pays. Besides the failures that each method lists, all fail when memory
/// has run out, while another library is capturing the stream that they would use, for memory that the
/// queue's device cannot reach, and once the device has faulted. [`capture`](Self::capture) says what its
/// own queue refuses.
#[derive(Clone)]
pub struct Queue(Arc<Inner>);

struct Inner {
    stream: Stream,
    /// The upload and download streams and the one that feeds the first, if this queue may have them.
    copy_streams: Option<[OnceLock<Stream>; 3]>,
    staging: Arc<Staging>,
    link: Arc<Link>,
    options: QueueOptions,
}

impl Drop for Inner {
    /// The pool cannot ask a staging that is being dropped for its kept slots, so they go before that.
    fn drop(&mut self) {
        if self.copy_streams.is_some() {
            self.staging.release();
        }
    }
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

    /// A queue on `stream` that keeps no staging, and shares no cap with a queue that may be stalled.
    pub(crate) fn for_one_call(stream: &Stream) -> Self {
        let staging = Staging::of_one_queue(stream.device(), 0);
        Self::assemble(stream, false, staging, QueueOptions::new())
    }

    fn assemble(
        stream: &Stream,
        has_copy_streams: bool,
        staging: Arc<Staging>,
        options: QueueOptions,
    ) -> Self {
        Self(Arc::new(Inner {
            stream: stream.clone(),
            copy_streams: has_copy_streams.then(Default::default),
            staging,
            link: stream.device().local(),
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
        &self.0.stream
    }

    /// Allocates device memory with unspecified contents, which may be what this process had there
    /// before. Does not block; fails as [`Buffer::new`]
    /// does, which also allocates in the other spaces.
    ///
    /// The memory exists from this point of the compute stream, so a transfer into it waits for the
    /// kernels before. [`upload`](Self::upload), [`upload_with`](Self::upload_with) and
    /// [`copy_to`](Self::copy_to) avoid that.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(self.stream(), Space::Device, len)
    }

    /// Enqueues a kernel. Blocks and fails as [`Stream::launch`] does.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let sim = cuda_sim::Sim::new();
    /// # sim.register_kernel("double_each", |it| {
    /// #     let values = it.read::<f32>(it.arg(0), it.arg::<u32>(1) as usize);
    /// #     it.write(it.arg(0), &Vec::from_iter(values.iter().map(|x| 2.0 * x)));
    /// # });
    /// # let ptx = ".version 7.0 .target sm_70 .entry double_each(.param .u64 a, .param .u32 b) {}";
    /// # let queue = Queue::new(&sim.device(0)?)?;
    /// let mut values = queue.upload(&[1.0_f32, 2.0])?;
    /// // SAFETY: the kernel is `double_each(float *values, uint32_t len)`, and stays within `len`.
    /// unsafe {
    ///     let kernel = Module::load(queue.device(), ptx)?.kernel("double_each")?;
    ///     queue.launch(&kernel, LaunchConfig::new(1, 32), (&mut values, 2_u32))?;
    /// }
    /// assert_eq!(queue.to_vec(&values)?, [2.0, 4.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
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

    pub(crate) fn options(&self) -> &QueueOptions {
        &self.0.options
    }

    pub(crate) fn link(&self) -> &Link {
        &self.0.link
    }

    pub(crate) fn staging(&self) -> &Staging {
        &self.0.staging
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
