//! Ordering work by the ledgers of its memory: wait, enqueue, stamp.
//!
//! The borrow checker makes conflicting calls come one after another, so each must have stamped before it
//! returns, even by a failure or a panic. If no event can be recorded, nothing would say when the work has
//! ended. The buffers named are then lost: they refuse further use, and leak, with their storage and its
//! context.

use std::marker::PhantomData;

use super::Submission;
use crate::buffer::Allocation;
use crate::fence::{Event, Marks, Mode, tidy};
use crate::support::quietly;
use crate::{Error, ErrorKind, Fence, Result, Space, Stream};

/// Whose code enqueues the work. A user's may leave a capture open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Author {
    Us,
    /// Ours, but the work has a user's kernels, which may print.
    UsForUser,
    User,
}

/// Makes `stream` wait for the work that conflicts with `touched`, calls `enqueue`, and stamps the end
/// of its work on them all. The caller must have the guards of those that a graph holds.
#[inline]
pub(crate) fn fenced<A: AsRef<Allocation>, E: From<Error>>(
    stream: &Stream,
    touched: &[(A, Mode)],
    author: Author,
    enqueue: impl FnOnce(&Submission<'_>) -> Result<(), E>,
) -> Result<Fence, E> {
    #[cfg(feature = "tracing")]
    if tracing::enabled!(tracing::Level::DEBUG) {
        touched
            .iter()
            .for_each(|(it, mode)| trace_waits(stream, it.as_ref(), *mode));
    }
    let _scope = stream.enter()?;
    let (mut waited, mut pinned_is_settled) = (Marks::new(), true);
    for (allocation, mode) in touched {
        let allocation = allocation.as_ref();
        let busy = (allocation.ledger).conflicts_for(stream.core().id(), *mode, &mut waited)?;
        pinned_is_settled &= !busy || allocation.space() != Space::Pinned;
    }
    tidy(&mut waited);
    stream.core().wait_for(&waited)?;

    // Taken first, so that running out of events fails while nothing is enqueued.
    let mut event = stream.take_event()?;
    event.ends_our_work = author == Author::Us && stream.core().owned;
    let mut stamper = Stamper {
        stream,
        touched,
        author,
        waited,
        event: Some(event),
    };
    let outcome = enqueue(&Submission {
        stream,
        pinned_is_settled,
        _this_thread: PhantomData,
    });
    let fence = stamper.stamp();
    outcome?;
    Ok(fence?)
}

/// It reads the ledger for itself, so that no subscriber runs between the real reading and the stamp.
#[cfg(feature = "tracing")]
#[cold]
fn trace_waits(stream: &Stream, allocation: &Allocation, mode: Mode) {
    use crate::fence::Point;

    let (stream, block, mut others) = (
        stream.core().id(),
        &allocation.storage().block,
        Marks::new(),
    );
    // The operation reports a lost ledger.
    _ = allocation.ledger.conflicts_for(stream, mode, &mut others);
    for other in others.iter().filter(|it| !it.poll().unwrap_or(false)) {
        let (space, address, bytes) = (block.space, block.address, block.size);
        crate::support::event!(DEBUG, stream, waits_for = other.stream(), ?mode, %space, address, bytes, "wait between streams");
    }
}

/// Stamps an operation's fence exactly once, on unwinding at the latest.
struct Stamper<'a, A: AsRef<Allocation>> {
    stream: &'a Stream,
    touched: &'a [(A, Mode)],
    author: Author,
    waited: Marks,
    event: Option<Event>,
}

impl<A: AsRef<Allocation>> Stamper<'_, A> {
    fn stamp(&mut self) -> Result<Fence> {
        let Some(event) = self.event.take() else {
            return Ok(Fence::default());
        };
        let core = self.stream.core();
        // In a capture the record would succeed, and stand for nothing. If the question itself fails for
        // good, so does the record.
        let recorded = match (self.author == Author::User).then(|| core.refuse_capture()) {
            Some(Err(error)) if error.kind() == ErrorKind::Capturing => {
                Err(error.with_kind(ErrorKind::InvalidInput))
            }
            _ => core.record(event),
        };
        let mark = recorded.inspect_err(|error| {
            // Borrowed memory cannot be leaked, so the host waits for it. If that fails too, the device
            // has faulted, or a user's closure has left a capture open.
            let is_borrowed = |(it, _): &(A, Mode)| it.as_ref().storage().block.is_borrowed();
            if self.touched.iter().any(is_borrowed) {
                quietly(|| {
                    core.refuse_capture()
                        .and_then(|()| core.inner().synchronize())
                });
            }
            let lost = error
                .clone()
                .context("the buffer is lost, since the end of work on it could not be recorded");
            (self.touched.iter())
                .for_each(|(allocation, _)| allocation.as_ref().ledger.fail(&lost));
        })?;
        for (allocation, mode) in self.touched {
            allocation.as_ref().stamp(&mark, *mode, &self.waited);
        }
        Ok(Fence::at(mark))
    }
}

impl<A: AsRef<Allocation>> Drop for Stamper<'_, A> {
    fn drop(&mut self) {
        let _ = self.stamp();
    }
}
