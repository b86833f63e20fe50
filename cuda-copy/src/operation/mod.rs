//! The one path to the driver for all tracked work.

mod accesses;
mod fencing;
mod step;

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use cuda_rt::CuStream;

use self::accesses::Accesses;
pub(crate) use self::accesses::Targets;
pub(crate) use self::fencing::{Author, fenced};
pub(crate) use self::step::{Holding, Step};
use crate::buffer::{Recorder, Region, Runs, Spacing};
use crate::fence::{Mark, Mode, StreamCore};
use crate::support::invalid;
use crate::sys::driver::CUstream;
use crate::{Error, Fence, MatMut, MatRef, Result, Slice, SliceMut, Stream};

/// Work about to be enqueued on a stream, and the memory that it reads and writes.
///
/// Every copy, launch and GEMM in this crate is one of these, and it is also the way out to other
/// libraries: name the memory, get its addresses, and enqueue the work inside
/// [`submit`](Self::submit). Dropping it instead does nothing.
///
/// ```
/// # use cuda_copy::{Buffer, Result, Stream};
/// # unsafe fn their_scale(_: cuda_copy::sys::driver::CUstream, _: u64, _: u64, _: usize) {}
/// fn scale(stream: &Stream, dst: &mut Buffer<f32>, src: &Buffer<f32>) -> Result<()> {
///     let len = dst.len().min(src.len());
///     let mut operation = stream.operation();
///     let (dst, src) = (operation.write(dst)?, operation.read(src)?);
///     operation.submit(|submission| {
///         // SAFETY: both addresses hold `len` elements, and the work goes on the given stream.
///         unsafe { their_scale(submission.as_raw(), dst, src, len) };
///         Result::<()>::Ok(())
///     })?;
///     Ok(())
/// }
/// ```
#[must_use = "nothing is enqueued until `submit`"]
pub struct Operation<'a> {
    stream: &'a Stream,
    touched: Accesses<'a>,
}

impl Stream {
    /// Starts describing work of your own, or of another library, on this stream's buffers.
    #[inline]
    pub fn operation(&self) -> Operation<'_> {
        Operation {
            stream: self,
            touched: Accesses::default(),
        }
    }
}

impl<'a> Operation<'a> {
    /// Notes that the work reads `src`, and returns its address on the stream's device. Only work
    /// enqueued inside [`submit`](Self::submit) may use the address.
    ///
    /// Does not block. Fails if the device cannot address that memory.
    #[inline]
    pub fn read<T: Pod>(&mut self, src: impl Into<Slice<'a, T>>) -> Result<u64> {
        self.address(src.into().region(), Mode::Read)
    }

    /// As [`read`](Self::read), for memory that the work writes, or reads and writes.
    #[inline]
    pub fn write<T: Pod>(&mut self, dst: impl Into<SliceMut<'a, T>>) -> Result<u64> {
        self.address(dst.into().region(), Mode::Write)
    }

    /// As [`read`](Self::read), for a matrix. Returns the address of its first element, from which
    /// only its [`strides`](MatRef::strides) lead to the others: they may be any numbers. It also fails for a
    /// [conjugate](MatRef::conjugate), which an address cannot stand for.
    #[inline]
    pub fn read_matrix<T: Pod>(&mut self, matrix: MatRef<'a, T>) -> Result<u64> {
        if matrix.conjugated != 0 {
            return Err(invalid!(
                "only a product takes a conjugated matrix: pass the matrix itself, and conjugate in the kernel"
            ));
        }
        let address = self.read(matrix.span())?;
        self.narrow_to_matrices(address, Mode::Read, matrix, Spacing::ONE);
        Ok(address)
    }

    /// As [`write`](Self::write), for a matrix. Returns the address of its first element. Neither of its
    /// [`strides`](MatMut::strides) need be 1.
    #[inline]
    pub fn write_matrix<T: Pod>(&mut self, matrix: MatMut<'a, T>) -> Result<u64> {
        let address = self.address(matrix.0.span().region(), Mode::Write)?;
        self.narrow_to_matrices(address, Mode::Write, matrix.0, Spacing::ONE);
        Ok(address)
    }

    pub(crate) fn include_targets(&mut self, targets: &Targets<'a>) -> Result<()> {
        let (ours, theirs) = (self.stream.device(), targets.device);
        if ours != theirs {
            let (here, there) = (ours.ordinal(), theirs.ordinal());
            return Err(invalid!(
                "addresses meant for device {there} cannot be used on another (device {here})"
            ));
        }
        self.touched.extend(&targets.accesses);
        Ok(())
    }

    #[inline]
    pub(crate) fn address(&mut self, region: Region<'a>, mode: Mode) -> Result<u64> {
        self.touched.address(region, mode, self.stream.device())
    }

    /// Returns the address of the region, which must be of the stream's platform.
    #[inline]
    pub(crate) fn track(&mut self, region: Region<'a>, mode: Mode) -> u64 {
        self.touched.track(region, mode)
    }

    /// Notes that the work uses exactly these `bytes` of the allocation that it has just been said to use at `address`,
    /// as one of its last two regions. The output of a capture keeps the others.
    #[inline]
    pub(crate) fn narrow<I: Iterator<Item = Runs>>(
        &mut self,
        address: u64,
        mode: Mode,
        bytes: impl FnOnce() -> I,
    ) {
        if !self.touched.blanks.is_empty() {
            self.touched.narrow(address, mode, bytes);
        }
    }

    /// As [`narrow`](Self::narrow), for the matrices that start with `first`.
    #[inline]
    pub(crate) fn narrow_to_matrices<T: Pod>(
        &mut self,
        address: u64,
        mode: Mode,
        first: MatRef<'_, T>,
        spacing: Spacing,
    ) {
        if !first.layout.is_empty() {
            self.narrow(address, mode, || [spacing.runs(address, first)].into_iter());
        }
    }

    /// Notes that the work first reads all that it has been said to write so far.
    #[inline]
    pub(crate) fn read_destinations(&mut self) {
        (self.touched.blanks.iter_mut()).for_each(|it| it.reads = true);
    }

    /// Whether it has guards to take.
    #[inline]
    pub(crate) fn needs_step(&self) -> bool {
        !self.stream.is_recording() && self.touched.meets_graphs()
    }

    /// Takes them ahead of [`submit`](Self::submit), for a caller that takes a lock between the two.
    pub(crate) fn step(&self) -> Result<Step<'a>> {
        Step::admit(&self.touched)
    }

    #[inline]
    pub(crate) fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// Makes the stream wait for conflicting work on other streams, calls `enqueue` with the
    /// device's context current, and stamps one fence on all the memory named, even if `enqueue`
    /// fails or panics. `enqueue` must put its work on the stream it is given, and leave the
    /// current context as it was.
    ///
    /// Inside a [capture](Stream::capture), the work goes into the graph, which holds the memory named.
    /// Whatever else the work needs, such as host memory or a kernel launched by its raw handle, must
    /// outlive the graph. Code that cannot see to that must check [`Stream::is_recording`], and fail.
    ///
    /// A conflicting replay waits for `enqueue`, so that must not wait for a thread that replays, or that sleeps or
    /// shares the [mapping](crate::Mapping) of a buffer that it names.
    ///
    /// On a stream that this library made, `enqueue` may launch a graph or a host function, prefetch, or wait
    /// for an event only while no other thread uses the stream: see [`Stream::as_raw`].
    ///
    /// Does not block unless `enqueue` does, or another thread is enqueuing a conflicting replay. Fails
    /// with `enqueue`'s error. Fails before calling it if another library is capturing the stream, if the
    /// driver fails, or if the [rules of a capture](Stream::capture) forbid this use of a buffer. If no fence
    /// can be recorded afterwards, as when `enqueue` leaves a capture open,
    /// the memory named is lost: every later use of it fails, and it is never freed. Borrowed memory
    /// cannot be kept so: `enqueue` must not leave a capture open behind work on that.
    pub fn submit<E: From<Error>>(
        mut self,
        enqueue: impl FnOnce(&Submission<'_>) -> Result<(), E>,
    ) -> Result<Fence, E> {
        self.submit_by(Author::User, enqueue)
    }

    /// As [`submit`](Self::submit), for a closure that only enqueues, and no kernel that prints.
    #[inline]
    pub(crate) fn submit_ours(
        mut self,
        enqueue: impl FnOnce(&Submission<'_>) -> Result<()>,
    ) -> Result<Fence> {
        self.submit_by(Author::Us, enqueue)
    }

    /// The operation must not be used afterwards. It is borrowed only because it is large to move.
    #[inline]
    pub(crate) fn submit_by<E: From<Error>>(
        &mut self,
        author: Author,
        enqueue: impl FnOnce(&Submission<'_>) -> Result<(), E>,
    ) -> Result<Fence, E> {
        self.touched.drop_repeats();
        let (stream, touched, blanks) =
            (self.stream, self.touched.as_slice(), &self.touched.blanks);
        let _inside = (author == Author::User).then(InsideSubmit::enter);
        if let Some(recorder) = Recorder::of(stream)? {
            let _scope = stream.core().context().enter()?;
            let submission = Submission {
                stream,
                pinned_is_settled: true,
                _this_thread: PhantomData,
            };
            recorder.record(touched, blanks, || enqueue(&submission))?;
            return Ok(Fence::at(Mark::in_graph(&stream.core().track)));
        }
        let _step;
        if self.needs_step() {
            _step = self.step()?;
        }
        let fence = fenced(stream, touched, author, enqueue)?;
        (blanks.iter().filter(|it| it.writes)).for_each(|it| it.allocation.note_written());
        Ok(fence)
    }
}

thread_local! {
    static IS_INSIDE_SUBMIT: Cell<bool> = const { Cell::new(false) };
}

/// Notes that this thread runs a user's closure, for which it may be holding guards.
pub(crate) struct InsideSubmit {
    was_inside: bool,
}

impl InsideSubmit {
    fn enter() -> Self {
        let was_inside = IS_INSIDE_SUBMIT.replace(true);
        Self { was_inside }
    }

    pub(crate) fn is_this_thread() -> bool {
        IS_INSIDE_SUBMIT.get()
    }
}

impl Drop for InsideSubmit {
    fn drop(&mut self) {
        IS_INSIDE_SUBMIT.set(self.was_inside);
    }
}

impl fmt::Debug for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("stream", self.stream)
            .finish_non_exhaustive()
    }
}

/// The stream inside [`Operation::submit`]: its context is current, and it is ordered behind all
/// conflicting work on the memory named.
pub struct Submission<'a> {
    pub(crate) stream: &'a Stream,
    /// Whether all conflicting work on the pinned memory named has been seen to finish.
    pub(crate) pinned_is_settled: bool,
    _this_thread: PhantomData<*const ()>,
}

impl Submission<'_> {
    /// The stream to enqueue on.
    pub fn as_raw(&self) -> CUstream {
        self.stream.as_raw()
    }

    /// Makes one call that puts work on the stream.
    #[inline]
    pub(crate) fn enqueue<T>(&self, call: impl FnOnce(&CuStream) -> T) -> T {
        self.stream.core().enqueue(call)
    }

    /// Enqueues a graph, a host function or a prefetch in the stream's order, where it can undo nobody's
    /// wait. `enqueue` must put it on the stream that it is given, alone, and put nothing there if it fails.
    #[inline]
    pub(crate) fn apart(&self, enqueue: impl FnOnce(&StreamCore) -> Result<()>) -> Result<()> {
        let core = self.stream.core();
        if core.owned {
            return enqueue(core);
        }
        let Some(relay) = self.stream.with_room(|| core.relay())? else {
            return enqueue(core);
        };
        enqueue(self.stream.with_room(|| relay.take_over())?)?;
        relay.hand_over()
    }
}

impl fmt::Debug for Submission<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Submission").field(self.stream).finish()
    }
}

/// Whether this thread is inside a capture or a `submit` closure. Work that it handed to another thread
/// would escape their rules.
pub(crate) fn is_tied_to_this_thread() -> bool {
    Recorder::is_open_on_this_thread() || InsideSubmit::is_this_thread()
}
