//! Waiting for, polling and awaiting a whole queue.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::Queue;
use crate::{Fence, FenceFuture, Result, Stream};

impl Queue {
    /// A fence for everything enqueued so far, on all of the queue's streams. Does not block.
    /// `queue.fence()?.await` and `(&queue).await` are the same.
    pub fn fence(&self) -> Result<Fence> {
        self.streams().map(Stream::fence).collect()
    }

    /// Whether everything enqueued so far has finished. Does not block.
    pub fn is_ready(&self) -> Result<bool> {
        self.streams()
            .try_fold(true, |ready, stream| Ok(stream.is_ready()? && ready))
    }

    /// Blocks until everything enqueued so far has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.streams().try_for_each(Stream::synchronize)
    }
}

/// The future of a whole [`Queue`]: everything enqueued before it was made.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct QueueFuture(Result<FenceFuture>);

impl IntoFuture for &Queue {
    type Output = Result<()>;
    type IntoFuture = QueueFuture;

    fn into_future(self) -> QueueFuture {
        QueueFuture(self.fence().map(Fence::into_future))
    }
}

impl Future for QueueFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(self.0.as_mut().map_err(|error| error.clone())?).poll(context)
    }
}
