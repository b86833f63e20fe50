//! Recording our calls into a graph that another library is capturing.

use std::fmt;

use crate::buffer::{Allocation, Contents, Recorder, Recording};
use crate::fence::Mode;
use crate::support::{capturing, invalid};
use crate::{Error, ErrorKind, Queue, Result, Stream};

/// What calls that [joined another library's capture](crate::Queue::join_capture) need at each replay: buffers,
/// constants, kernels and a workspace. Dropping it never waits.
#[must_use = "the graph uses freed memory once this is dropped"]
pub struct Recorded {
    _contents: Contents,
}

impl Stream {
    /// Whether another library is capturing this stream, which then takes work only through
    /// [`join_capture`](crate::Queue::join_capture). Does not block; fails if the driver does.
    #[doc(alias = "cudaStreamIsCapturing")]
    pub fn is_captured_by_another(&self) -> Result<bool> {
        // The legacy stream is never captured, though another's capture can make it unusable.
        if self.is_recording() || self.core().is_legacy() {
            return Ok(false);
        }
        match self.refuse_capture() {
            Err(error) if error.kind() == ErrorKind::Capturing => Ok(true),
            outcome => outcome.map(|()| false),
        }
    }
}

impl Queue {
    /// Calls `record` with a queue whose calls go into the graph that another library is capturing on
    /// this queue's [adopted](Self::from_stream) stream, such as under `torch.cuda.graph`.
    /// Returns what that graph needs kept, beside what
    /// `record` returns.
    ///
    /// The rules of [`capture`](Self::capture) hold inside, except that the library's device memory can
    /// be [borrowed](Stream::borrowing), through the stream of the queue that `record` gets. New buffers
    /// share no memory with other graphs, and keep their addresses. One that outlives `record` holds zeros until
    /// the first replay, and keeps the whole block that it was placed in.
    ///
    /// Blocks until earlier work on the buffers that the calls use has finished, since no replay would
    /// wait for it. Fails with `record`'s error, if the stream is not [being captured](Stream::is_captured_by_another),
    /// or inside another capture of ours. A per-thread default stream cannot be joined.
    ///
    /// # Safety
    ///
    /// The library's replays have no fences. So:
    ///
    /// - The [`Recorded`], and borrowed memory, must stay until the last replay has finished.
    /// - No other use of a buffer that the calls name may conflict with a replay. An
    ///   [`Operation`](crate::Operation) that names the buffer and launches the graph sees to that.
    /// - Graphs that were recorded through one `Stream` or its clones share a workspace, and must not
    ///   run at the same time.
    /// - The capture must stay open until this returns. If this fails or panics, the graph must not run.
    pub unsafe fn join_capture<R, E: From<Error>>(
        &self,
        record: impl FnOnce(&Queue) -> Result<R, E>,
    ) -> Result<(Recorded, R), E> {
        if Recorder::is_open_on_this_thread() {
            return Err(capturing!(
                "a capture cannot be joined inside another: make its calls directly"
            )
            .into());
        }
        if !self.stream().is_captured_by_another()? {
            return Err(invalid!(
                "no library is capturing the stream: make the calls on it directly"
            )
            .into());
        }
        let stream = self.stream().recording_alias();
        let origin = self.stream().twin(false)?;
        let recording = Recording::open(&origin, &stream);
        let value = record(&self.options().clone().over(&stream))?;
        recording.close();
        // Nothing says when that library has replayed, so outputs can be read at once, and start as zeros.
        let survivors = recording.survivors();
        for mut slab in recording
            .slabs()
            .into_iter()
            .filter(|_| !survivors.is_empty())
        {
            origin.fill(&mut slab, 0)?;
        }
        let contents = recording.finish(survivors)?;
        super::note_written(contents.named.values());
        let named = (contents.named.values()).map(|(held, mode)| (held.as_ref(), *mode));
        let slabs = (contents.slabs.values()).map(|slab| (&*slab.allocation, Mode::Write));
        (named.chain(slabs)).try_for_each(|(it, mode): (&Allocation, _)| it.fence(mode)?.wait())?;
        Ok((
            Recorded {
                _contents: contents,
            },
            value,
        ))
    }
}

impl fmt::Debug for Recorded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorded").finish_non_exhaustive()
    }
}
