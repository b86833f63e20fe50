//! Downloads into pinned memory, which need no copy on the host and do not block.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;

use crate::{Buffer, Fence, FenceFuture, Queue, Result, Slice, Space};

impl Queue {
    /// Starts copying a buffer of any space into the device's pinned pool. Does not block.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let mut loss = queue.upload(&[0.5_f32])?;
    /// let download = queue.download(&loss)?;
    /// queue.fill(&mut loss, 0.0)?; // comes later, so the download does not see it
    /// assert_eq!(*download.wait()?, [0.5]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn download<'a, T: Pod>(&self, src: impl Into<Slice<'a, T>>) -> Result<Download<T>> {
        self.refuse_capture("a download")?;
        Download::of(self.copy_to(Space::Pinned, src)?)
    }
}

/// Elements on their way to the host. [`wait`](Self::wait) for them, poll, or `.await`.
///
/// Clones share the one result. Dropping or forgetting one is safe at any moment, and does not wait.
#[derive(Clone, Debug)]
#[must_use = "the elements can only be had through this"]
pub struct Download<T> {
    buffer: Arc<Buffer<T>>,
    fence: Fence,
}

impl<T: Pod> Download<T> {
    pub(crate) fn of(buffer: Buffer<T>) -> Result<Self> {
        Ok(Self {
            fence: buffer.fence()?,
            buffer: Arc::new(buffer),
        })
    }

    /// The end of the copy.
    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    /// Whether [`wait`](Self::wait) would return at once. Does not block; fails if the work has failed.
    pub fn is_ready(&self) -> Result<bool> {
        self.fence.is_ready()
    }

    /// Blocks until the elements have arrived. Fails if the copy, or the work before it, has failed.
    pub fn wait(self) -> Result<Downloaded<T>> {
        Ok(Downloaded {
            elements: NonNull::from(self.buffer.view()?),
            buffer: self.buffer,
        })
    }
}

/// The future of a [`Download`]. It behaves as a [`FenceFuture`] does.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct DownloadFuture<T> {
    download: Download<T>,
    arrival: FenceFuture,
}

impl<T: Pod> IntoFuture for Download<T> {
    type Output = Result<Downloaded<T>>;
    type IntoFuture = DownloadFuture<T>;

    fn into_future(self) -> DownloadFuture<T> {
        DownloadFuture {
            arrival: self.fence.clone().into_future(),
            download: self,
        }
    }
}

impl<T: Pod> Future for DownloadFuture<T> {
    type Output = Result<Downloaded<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(Pin::new(&mut self.arrival).poll(context))?;
        Poll::Ready(self.download.clone().wait())
    }
}

/// Elements that have arrived in pinned memory. It derefs to a slice without blocking.
///
/// Clones share the memory, which goes back to the pool with the last of them.
#[derive(Clone)]
pub struct Downloaded<T> {
    /// A view of `buffer`, which is shared and so never written again.
    elements: NonNull<[T]>,
    buffer: Arc<Buffer<T>>,
}

// SAFETY: this is an `Arc<Buffer<T>>` and a `&[T]` into it.
unsafe impl<T: Send + Sync> Send for Downloaded<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Downloaded<T> {}

impl<T> Downloaded<T> {
    /// The pinned buffer, to send the elements back to a GPU without staging.
    pub fn buffer(&self) -> &Buffer<T> {
        &self.buffer
    }
}

impl<T> Deref for Downloaded<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the view was made after the last write, and `buffer` keeps its memory alive.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> AsRef<[T]> for Downloaded<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<'a, T> IntoIterator for &'a Downloaded<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T: fmt::Debug> fmt::Debug for Downloaded<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}
