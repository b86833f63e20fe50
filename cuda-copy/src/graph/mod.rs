//! Capturing calls into a graph, and replaying it as one operation.
//!
//! A capture records on a private stream, in relaxed mode. There an operation neither waits nor stamps, but
//! has the thread's recorder hold the allocations that it names.
//!
//! - New buffers lie in slabs that are allocated on the original stream, so the graph has no allocation
//!   nodes. A dropped one makes room for later ones, by best fit, and all graphs of that stream use the same
//!   slabs. Their ledgers refuse every access until the capture ends.
//! - Only then is it known which of them outlive the closure. Each of those moves to a block of zeros, and
//!   the graph ends with a copy into that. It is *blank* until work that really runs has written it.
//! - Host data is uploaded at once, on a stream of its own, to a buffer that only the graph then has.
//! - A replay is one operation over all that the graph holds. Whatever nothing else can name shares one
//!   ledger, and the slabs another, so temporaries and constants cost it nothing.
//! - A capture that joins another library's has slabs and a stream of its own, and waits on the host for
//!   all that it holds, since that library's replays wait for nothing of ours. Its buffers do not move, since
//!   that library may have recorded their addresses.
//!
//! Synchronizing a context invalidates every capture in it, so only closing a device does that. If another
//! library captures one of our streams, dropping a buffer of that stream on another thread just as the
//! capture begins can still invalidate it.

mod joined;
mod queue;

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use cuda_rt::{CuGraph, CuGraphExec};

pub use self::joined::Recorded;
use crate::buffer::{Allocation, Contents, Held, Recorder, Recording, Slab, Survivor};
use crate::fence::{Marks, Mode, ReplayGuards, StreamCore, merge_all};
use crate::heap::Need;
use crate::operation::{Author, Holding, InsideSubmit, fenced};
use crate::support::{capturing, invalid, quietly};
use crate::{Buffer, Device, Error, Fence, QueueOptions, Result, Space, Stream};

/// Calls that were [captured](Stream::capture), to be [replayed](Stream::replay) for the host's cost of
/// one.
///
/// It borrows nothing, and keeps every buffer and kernel that the calls used. Dropping it never waits,
/// and a replay in flight still completes.
#[doc(alias = "cudaGraphExec_t", alias = "CUgraphExec")]
pub struct Graph {
    executable: CuGraphExec,
    /// What a replay orders itself by, in the order of the addresses. It includes `own`.
    named: Vec<(Held, Mode)>,
    /// One ledger for all the memory that nothing else can name: constants, and buffers that were
    /// dropped during the capture.
    own: Arc<Allocation>,
    private: Vec<Held>,
    /// Other graphs' outputs, which must have been written before a replay.
    blank_inputs: Vec<Arc<Allocation>>,
    _slabs: Vec<Arc<Slab>>,
    _kept: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Graph {
    fn new(executable: CuGraphExec, device: &Device, contents: Contents) -> Self {
        let (mut named, mut private, mut marks) = (Vec::new(), Vec::new(), Marks::new());
        for slab in contents.slabs.values() {
            slab.allocation.ledger.all_known(&mut marks);
        }
        for (mut held, mode) in contents.named.into_values() {
            match (held.is_sole_holder()).then(|| allocation(&held).fence(Mode::Write)) {
                Some(Ok(earlier)) => {
                    merge_all(&mut marks, earlier.0);
                    private.push(held);
                }
                // One that was lost meanwhile makes every replay fail.
                Some(Err(_)) | None => named.push((held, mode)),
            }
        }
        let own = Arc::new(Allocation::empty(device, marks));
        named.push((Held::new(own.clone()), Mode::Write));
        named.sort_unstable_by_key(|(held, _)| std::ptr::from_ref(allocation(held)));
        Self {
            executable,
            named,
            own,
            private,
            blank_inputs: contents.blank_inputs.into_values().collect(),
            _slabs: contents.slabs.into_values().collect(),
            _kept: contents.kept.into_values().collect(),
        }
    }

    /// The device whose streams can replay the graph.
    pub fn device(&self) -> &Device {
        self.own.device()
    }
}

fn allocation(held: &Held) -> &Allocation {
    held.as_ref()
}

fn note_written<'a>(named: impl Iterator<Item = &'a (Held, Mode)>) {
    let written = named.filter(|(_, mode)| *mode == Mode::Write);
    written.for_each(|(held, _)| allocation(held).note_written());
}

impl Drop for Graph {
    fn drop(&mut self) {
        let replays = self.own.fence(Mode::Write);
        for held in &self.private {
            allocation(held).storage().inherit(replays.clone());
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("device", self.device())
            .finish_non_exhaustive()
    }
}

impl Stream {
    /// Calls `record` with a stream that runs nothing, and returns a graph of the calls made on that,
    /// beside what `record` returns.
    ///
    /// | Inside `record` | Becomes |
    /// |---|---|
    /// | a buffer from outside, or a kernel | held by the graph, even if you drop it |
    /// | a new buffer | a temporary, whose memory the capture reuses once it is dropped. All graphs of this stream share that memory, so their replays take turns. Until the capture ends, no other stream can use the buffer |
    /// | a new buffer that outlives `record` | an output, with memory of its own. It starts as zeros. Each replay ends by copying there the bytes that the recorded calls write, and leaves the others alone. Your own kernel counts as writing all of each slice or matrix that it gets to write. An [`Operation`](crate::Operation) or a pointer array that took the buffer's earlier address fails from then on |
    /// | a product | run with a workspace that this stream's graphs share, so their replays take turns |
    /// | pinned, managed or borrowed memory, or that of a device without peer access; a wait, a query or a fence; another capture, or a replay | an error of kind [`Capturing`](crate::ErrorKind::Capturing). The capture goes on |
    ///
    /// The stream takes calls only from this thread, and only until `record` returns.
    ///
    /// These uses of a buffer would read stale or uninitialized memory, and fail. A product with a beta other than zero
    /// reads C.
    ///
    /// | Use | Error |
    /// |---|---|
    /// | a recorded call reads a new buffer that none has written | `InvalidInput`: make inputs outside |
    /// | a recorded call reads a part of an output that no earlier one has written | the same, from `capture` itself |
    /// | a recorded call uses over 2²⁰ separate runs of an output, and no earlier one has written the gaps | the same |
    /// | a call or a replay reads an output before anything has really written it | `InvalidInput`: replay first |
    /// | this thread uses another stream on a buffer that a recorded call has used, and either call writes it | `Capturing` |
    ///
    /// Temporaries cannot move once recorded, so graphs hold more than their peak if later ones outgrow those
    /// dropped before. Capture the largest first. Graphs that must overlap are captured on different streams.
    ///
    /// Does not wait for the GPU, except as the same calls would on first use, to allocate, or when the
    /// driver grows its memory for graphs, about every 4,000 calls. Building
    /// the graph takes the host some microseconds for each call. Fails with `record`'s error, if another
    /// library is capturing this stream, or if the driver does, as it will after any thread has
    /// synchronized the whole device meanwhile. After a failure or a panic no recorded call runs, and the
    /// buffers made in `record` refuse all use.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let device = cuda_sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut flag = Buffer::<u32>::zeros(&stream, Space::Device, 1)?;
    /// let (graph, _) = stream.capture(|s| s.fill(&mut flag, 1))?;
    /// let mut found = [9];
    /// stream.read_blocking(&mut found, &flag)?;
    /// assert_eq!(found, [0]);
    /// stream.replay(&graph)?;
    /// stream.read_blocking(&mut found, &flag)?;
    /// assert_eq!(found, [1]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "cudaStreamBeginCapture", alias = "cudaGraphInstantiate")]
    pub fn capture<R, E: From<Error>>(
        &self,
        record: impl FnOnce(&Stream) -> Result<R, E>,
    ) -> Result<(Graph, R), E> {
        if Recorder::is_open_on_this_thread() {
            return Err(capturing!(
                "a capture cannot start inside another: make its calls directly, and they become part of the open one"
            )
            .into());
        }
        self.refuse_capture()?;
        let stream = self.twin(true)?;
        let mut capture = Capture::begin(&stream)?;
        let recording = Recording::open(self, &stream);
        let value = record(&stream)?;
        let mut survivors = recording.survivors();
        self.give_homes(&stream, &mut survivors)?;
        recording.close();
        let mut template = capture.end()?;
        let executable =
            (self.device().heap()).retrying(&Need::OBJECT, || template.instantiate())?;
        drop(template);
        let graph = Graph::new(executable, self.device(), recording.finish(survivors)?);
        Ok((graph, value))
    }

    /// Gives each survivor zeroed memory of its own, and ends the capture of `recording` with the copies there.
    fn give_homes(&self, recording: &Stream, survivors: &mut [Survivor]) -> Result<()> {
        for survivor in survivors.iter_mut() {
            survivor.home = Some(Buffer::zeros(self, Space::Device, survivor.size())?);
        }
        let copies = survivors.iter_mut().map(Survivor::copies);
        let copies = copies.collect::<Result<Vec<_>>>()?.into_iter().flatten();
        // A few outputs are not worth loading a kernel, which waits for the device.
        let queue = QueueOptions::new().kernel_from(64).over(recording);
        queue.copy_many(copies).map(drop)
    }

    /// Enqueues the calls of `graph` again, on the same memory, as one operation. Any stream of the
    /// graph's device will do.
    ///
    /// A replay writes its buffers although it borrows none. It takes its place among the calls of other
    /// threads, before or after the whole of each.
    ///
    /// Does not wait for the GPU, except where [an adopted stream cannot](Self::from_raw), and for room in a
    /// stream that has about a thousand operations or replays queued. It does wait for a conflicting call that another thread
    /// has begun, such as a long transfer or an [`edit`](crate::Queue::edit), and later calls give way to it.
    ///
    /// Fails for a graph of another device, inside a capture or the closure of
    /// [`Operation::submit`](crate::Operation::submit), or if a buffer of the graph is lost, [lent](Self::lend)
    /// in a way that conflicts, or an output of another graph that has yet to be written. It also fails if a buffer's
    /// [mapping](crate::Mapping) is asleep, or is shared and the graph writes it. Inside the closure of
    /// a call on a buffer that any graph or mapping holds, it fails where it would wait for a call.
    #[doc(alias = "cudaGraphLaunch", alias = "cuGraphLaunch")]
    pub fn replay(&self, graph: &Graph) -> Result<Fence> {
        if Recorder::is_open_on_this_thread() {
            return Err(capturing!(
                "a replay cannot be part of a capture: make the graph's calls again instead"
            ));
        }
        if InsideSubmit::is_this_thread() {
            return Err(invalid!(
                "a replay inside `submit` could wait for that very operation: replay before or after it"
            ));
        }
        if graph.device() != self.device() {
            let (there, here) = (graph.device().ordinal(), self.device().ordinal());
            return Err(invalid!(
                "the graph was captured on device {there}, but the stream is on another (device {here})"
            ));
        }
        self.device().resume_put_off();
        let Some(_guards) = ReplayGuards::take(&graph.named, Holding::is_this_thread()) else {
            return Err(invalid!(
                "the replay would wait for a call that uses its buffers, from inside the closure of a call that other replays wait for: replay before or after that call"
            ));
        };
        for input in &graph.blank_inputs {
            (input.refuse_blank()).map_err(|it| it.context("the graph reads another's output"))?;
        }
        if (graph.named.iter()).any(|(held, mode)| allocation(held).guard.is_lent_against(*mode)) {
            return Err(invalid!(
                "a buffer of the graph is lent to another library: end the loan first"
            ));
        }
        let fence = fenced(self, &graph.named, Author::UsForUser, |submission| {
            let launch = |on: &StreamCore| {
                // SAFETY: the graph keeps all that its work uses, and this operation fences it. The guard of its own
                // ledger keeps other threads from the driver's object, and the call is made alone.
                on.enqueue_alone(|it| unsafe { it.launch_graph(&graph.executable) })
            };
            submission.apart(|on| self.with_room(|| launch(on)))
        })?;
        note_written(graph.named.iter());
        Ok(fence)
    }
}

/// The driver's capture of a stream. Dropping it ends that, and discards the work.
struct Capture<'a> {
    stream: &'a Stream,
    is_open: bool,
}

impl<'a> Capture<'a> {
    fn begin(stream: &'a Stream) -> Result<Self> {
        let _scope = stream.core().context().enter()?;
        // SAFETY: the stream is new, takes calls only from this thread, and has no allocations.
        unsafe { stream.core().inner().begin_capture() }?;
        let is_open = true;
        Ok(Self { stream, is_open })
    }

    fn end(&mut self) -> Result<CuGraph> {
        let template = self.stream.core().inner().end_capture()?;
        self.is_open = false;
        Ok(template)
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if self.is_open {
            quietly(|| self.end().map(drop));
        }
    }
}
