//! Ordering work by the ledgers of its memory: wait, enqueue, stamp.
//!
//! The borrow checker makes conflicting calls come one after another, so each must have stamped before it
//! returns, even by a failure or a panic. If no event can be recorded, nothing would say when the work has
//! ended. The buffers named are then lost: they refuse further use, and leak, with their storage and its
//! context.

use std::marker::PhantomData;

use super::Submission;
use crate::buffer::Allocation;
use crate::fence::{Event, Mark, Marks, Mode, tidy};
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
    let mut stamper = Stamper {
        stream,
        touched,
        author,
        waited: None,
        event: None,
    };
    let outcome = enqueue(&stamper.prepare()?);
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
    /// Missing if no ledger had to be read.
    waited: Option<Marks>,
    event: Option<Event>,
}

impl<'a, A: AsRef<Allocation>> Stamper<'a, A> {
    /// Makes the stream wait, and takes the event, so that running out of those fails while nothing is enqueued.
    fn prepare(&mut self) -> Result<Submission<'a>> {
        let (core, mut pinned_is_settled) = (self.stream.core(), true);
        for (allocation, mode) in self.touched {
            let allocation = allocation.as_ref();
            let (ledger, is_pinned) = (&allocation.ledger, allocation.space() == Space::Pinned);
            let is_clear = match is_pinned {
                true => ledger.is_settled(),
                false => ledger.is_clear_for(core.id()),
            };
            if !is_clear {
                let waited = self.waited.get_or_insert_default();
                let is_busy = ledger.conflicts_for(core.id(), *mode, waited)?;
                pinned_is_settled &= !(is_busy && is_pinned);
            }
        }
        if let Some(waited) = self.waited.as_mut().filter(|it| !it.is_empty()) {
            tidy(waited);
            core.wait_for(waited)?;
        }
        self.event = Some(self.stream.take_event(self.author == Author::Us)?);
        Ok(Submission {
            stream: self.stream,
            pinned_is_settled,
            _this_thread: PhantomData,
        })
    }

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
        let mark = recorded.inspect_err(|error| self.lose(error))?;
        let waited = self.waited.as_deref().unwrap_or_default();
        for (allocation, mode) in self.touched {
            (allocation.as_ref().ledger).stamp(&mark, *mode, waited, Mark::look);
        }
        Ok(Fence::at(mark))
    }

    #[cold]
    fn lose(&self, error: &Error) {
        // Borrowed memory cannot be leaked, so the host waits for it. If that fails too, the device
        // has faulted, or a user's closure has left a capture open.
        let is_borrowed = |(it, _): &(A, Mode)| it.as_ref().storage().block.is_borrowed();
        if self.touched.iter().any(is_borrowed) {
            let core = self.stream.core();
            quietly(|| {
                core.refuse_capture()
                    .and_then(|()| core.inner().synchronize())
            });
        }
        let lost = error
            .clone()
            .context("the buffer is lost, since the end of work on it could not be recorded");
        (self.touched.iter()).for_each(|(allocation, _)| allocation.as_ref().ledger.fail(&lost));
    }
}

impl<A: AsRef<Allocation>> Drop for Stamper<'_, A> {
    #[inline]
    fn drop(&mut self) {
        if self.event.is_some() {
            _ = self.stamp();
        }
    }
}
