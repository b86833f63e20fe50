//! Ordering: events on streams, the fences made of them, and the ledgers that memory keeps them in.
//!
//! A *mark* is one recorded event, numbered on its stream's *timeline*. It has *passed* once a query or a
//! wait for it has succeeded, and that vouches for every earlier mark of the stream. A failure never
//! passes.
//!
//! | Rule | Because |
//! |---|---|
//! | An event is numbered and recorded under one lock. | Numbers then follow the stream's order. |
//! | Streams are compared by ids of our own, or two adoptions of one stream by the driver's id. A mark owns its event. | The driver reuses handles. |
//! | Stamps merge, and never simply replace each other. | Threads that share a buffer, or slices of one, stamp in any order. |

mod context;
mod future;
pub(crate) mod ledger;
mod mark;
mod pace;
mod stream_core;
mod watcher;

use std::fmt;

pub(crate) use self::context::Context;
pub use self::future::FenceFuture;
pub(crate) use self::ledger::{
    CallGuards, Guard, Ledger, Mode, Point, Points, ReplayGuards, Timeline, merge_all, tidy,
};
pub(crate) use self::mark::{Event, Mark, Marks, Track};
pub(crate) use self::pace::{outlast, pause, wait_for_any, wait_for_event};
pub(crate) use self::stream_core::{Relays, StreamCore};
use crate::Result;

/// The end of an operation. Poll it, [`wait`](Self::wait) for it, `.await` it on any executor, or
/// ignore it: memory is safe whatever becomes of its fences.
///
/// A fence is pending, passed or failed, and only success passes. The default fence has already
/// passed. Collecting fences gives one that passes when all of them have. The fence of a
/// [captured](crate::Stream::capture) call has failed, since that call did not run.
#[derive(Clone, Default)]
#[doc(alias = "cudaEvent_t", alias = "CUevent")]
pub struct Fence(pub(crate) Marks);

impl Fence {
    /// Whether the work has finished. Does not block. Fails if the work, or the query, has failed.
    #[doc(alias = "cudaEventQuery")]
    pub fn is_ready(&self) -> Result<bool> {
        self.0
            .iter()
            .try_fold(true, |ready, mark| Ok(mark.poll()? && ready))
    }

    /// Blocks until the work has finished. It spins for a few milliseconds, and then mostly sleeps. Fails if
    /// the work, or the wait, has failed.
    #[doc(alias = "cudaEventSynchronize")]
    pub fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(Mark::wait)
    }

    #[inline]
    pub(crate) fn at(mark: Mark) -> Self {
        Self(smallvec::smallvec![mark])
    }
}

impl FromIterator<Fence> for Fence {
    fn from_iter<I: IntoIterator<Item = Fence>>(fences: I) -> Self {
        let mut marks = Marks::new();
        merge_all(&mut marks, fences.into_iter().flat_map(|fence| fence.0));
        Self(marks)
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fence")
            .field("seen_to_pass", &self.0.iter().all(Mark::has_passed))
            .finish()
    }
}
