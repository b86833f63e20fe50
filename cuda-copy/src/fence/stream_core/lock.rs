//! Keeping a stream's waits apart from the work that other threads put on it.
//!
//! CUDA's manual lets threads share a stream. But driver 580 forgets some of the waits that it gets while
//! another thread launches a graph on that stream, or puts a host function or a prefetch on the legacy
//! one. Later work then runs too early. So a wait is made alone, in case other calls do the same on other
//! drivers. So are those three, in case another call makes a wait of its own.
//!
//! That protects a stream of ours. An adopted one has users that take no lock of ours, and needs a relay.

use std::sync::PoisonError;

use cuda_rt::CuStream;

use super::StreamCore;

impl StreamCore {
    /// Makes one call that puts work on the stream.
    #[inline]
    pub(crate) fn enqueue<T>(&self, call: impl FnOnce(&CuStream) -> T) -> T {
        let _shared = self.lock.read().unwrap_or_else(PoisonError::into_inner);
        call(&self.inner)
    }

    /// As [`enqueue`](Self::enqueue), while no other call of ours is made on the stream. It is for waits,
    /// graphs, host functions and prefetches.
    #[inline]
    pub(crate) fn enqueue_alone<T>(&self, call: impl FnOnce(&CuStream) -> T) -> T {
        let _alone = self.lock.write().unwrap_or_else(PoisonError::into_inner);
        self.track.timeline.between_points(|| call(&self.inner))
    }
}
