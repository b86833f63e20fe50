//! Awaiting a fence.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::watcher::Waiter;
use crate::{Fence, Result};

/// The future of a [`Fence`]. It needs no particular executor: a thread of this crate's wakes it,
/// and that thread sleeps while nobody waits. All futures of the process share it, so a waker must not
/// block. One that panics affects no other.
///
/// Polling never blocks. It resolves to an error if the work has failed. It may be dropped or
/// forgotten at any moment.
#[must_use = "futures do nothing unless awaited"]
pub struct FenceFuture {
    fence: Fence,
    waiter: Option<Arc<Waiter>>,
}

impl IntoFuture for Fence {
    type Output = Result<()>;
    type IntoFuture = FenceFuture;

    fn into_future(self) -> FenceFuture {
        FenceFuture {
            fence: self,
            waiter: None,
        }
    }
}

impl Future for FenceFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(waiter) = &self.waiter {
            return waiter.poll(context.waker());
        }
        if self.fence.is_ready()? {
            return Poll::Ready(Ok(()));
        }
        self.waiter = Some(Waiter::watch(self.fence.clone(), context.waker())?);
        Poll::Pending
    }
}

impl Drop for FenceFuture {
    fn drop(&mut self) {
        if let Some(waiter) = &self.waiter {
            waiter.cancel();
        }
    }
}

impl fmt::Debug for FenceFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FenceFuture").field(&self.fence).finish()
    }
}
