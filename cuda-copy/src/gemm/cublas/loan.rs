//! A handle and a workspace, checked out for one operation.

use std::sync::{Arc, MutexGuard};

use cuda_rt::cublas::{self, CublasHandle, ExitGuard};

use super::caller::Caller;
use super::faults::Faults;
use super::workspace::{Item, Keeper, graph_workspace};
use crate::buffer::Recorder;
use crate::device::{BlasHandle, Claim, Workspace};
use crate::operation::Author;
use crate::support::lock;
use crate::sys::cublas::cublasHandle_t;
use crate::{Buffer, Device, Error, ErrorKind, Fence, Operation, Result, Stream, Submission};

/// Returns its handle on every exit, since dropping that would wait for the device.
pub(in crate::gemm) struct Loan<'a> {
    stream: &'a Stream,
    /// Missing only inside `drop`.
    handle: Option<BlasHandle>,
    /// The workspace, in a capture.
    shared: Option<Arc<Buffer<u8>>>,
    /// Held throughout, unless the handle is lent to user code.
    turn: Option<MutexGuard<'a, Claim>>,
}

impl<'a> Loan<'a> {
    /// Submits calls of our own, which leave the handle's settings as they were unless they fail.
    #[inline]
    pub(super) fn multiply(
        operation: Operation<'a>,
        faults: Faults,
        enqueue: impl FnOnce(&Caller<'_>) -> Result<()>,
    ) -> Result<Fence> {
        let (stream, _inside) = (operation.stream(), ExitGuard::new()?);
        let enqueue = |submission: &Submission<'_>, handle: &CublasHandle, workspace| {
            enqueue(&Caller {
                submission,
                handle,
                workspace,
                faults,
            })
        };
        // Giving way to a replay must not hold up the stream's other products.
        let _step;
        if operation.needs_step() {
            _step = operation.step()?;
        }
        let outcome = Self::in_turn(stream).and_then(|mut loan| loan.submit(operation, enqueue));
        outcome.map_err(|error| name_the_card(stream.device(), error))
    }

    /// Submits a user's calls.
    pub(in crate::gemm) fn lend<E: From<Error>>(
        stream: &'a Stream,
        operation: Operation<'_>,
        enqueue: impl FnOnce(&Submission<'_>, cublasHandle_t) -> Result<(), E>,
    ) -> Result<Fence, E> {
        let _inside = ExitGuard::new()?;
        let mut loan =
            Self::in_turn(stream).map_err(|error| name_the_card(stream.device(), error))?;
        loan.turn = None;
        loan.submit(operation, |submission, handle, _| {
            enqueue(submission, handle.as_raw())
        })
    }

    fn in_turn(stream: &'a Stream) -> Result<Self> {
        // Before the turn, since finding room may drop an owner.
        let shared = Recorder::of(stream)?
            .map(|it| graph_workspace(&it))
            .transpose()?;
        let mut turn = lock(&stream.blas_turn().claim);
        let handle = match stream.blas_turn().check_out(&mut turn) {
            Some(handle) => handle,
            None => {
                if shared.is_none() {
                    stream.refuse_capture()?;
                }
                let device = stream.device();
                let _scope = device.context().enter()?;
                BlasHandle::create(device.context(), device.heap())?
            }
        };
        Ok(Self {
            stream,
            handle: Some(handle),
            shared,
            turn: Some(turn),
        })
    }

    /// Submits `operation`, which is of the loan's stream, with the handle bound to that.
    #[inline]
    fn submit<E: From<Error>>(
        &mut self,
        operation: Operation<'_>,
        enqueue: impl FnOnce(&Submission<'_>, &CublasHandle, Workspace) -> Result<(), E>,
    ) -> Result<Fence, E> {
        let (keeper, mut own) = (Keeper::of(self.stream), None);
        let workspace = match &self.shared {
            // SAFETY: only captures name this buffer, and they run nothing. Replays take its guard.
            Some(shared) => Some(unsafe { shared.as_slice_mut_unchecked() }),
            None => {
                own = keeper.take(self.stream)?;
                own.as_mut().map(Buffer::as_slice_mut)
            }
        };
        // Declared again after the workspace, which it borrows.
        let mut operation = operation;
        let place = match workspace {
            Some(bytes) => Some((bytes.len(), operation.write(bytes)?)),
            None => None,
        };
        let (stream, keeps_settings) = (self.stream.core(), self.turn.is_some());
        let author = if keeps_settings {
            Author::Us
        } else {
            Author::User
        };
        let handle = self.handle.as_mut().expect("a loan has its handle");
        let outcome = operation.submit_by(author, |submission| {
            // SAFETY: the operation is of this stream, and names the workspace.
            let bound = unsafe { handle.bind(stream, place, keeps_settings) }?;
            enqueue(submission, bound, place).inspect_err(|_| handle.forget_settings())
        });
        // After a failure it may be lost.
        if let (Ok(_), Some(workspace)) = (&outcome, own) {
            keeper.keep(Item::Workspace, workspace);
        }
        outcome
    }
}

/// What cuBLAS refuses is often the fault of the card, or of a cuBLAS that is too new for it.
#[cold]
fn name_the_card(device: &Device, error: Error) -> Error {
    let capability @ (major, minor) = device.abilities().compute_capability;
    let card = format!(
        "device {} has compute capability {major}.{minor}",
        device.ordinal()
    );
    let is_from_cublas = error.call().is_some_and(|it| it.starts_with("cublas"));
    if is_from_cublas
        && capability < (7, 5)
        && cublas::version(device.platform().libraries()).is_ok_and(|it| it[0] >= 13)
    {
        error.note(format_args!(
            "{card}, and cuBLAS 13 needs 7.5: run `pip install nvidia-cublas-cu12`, and point CUDA_COPY_CUBLAS at it"
        ))
    } else if error.kind() == ErrorKind::Unsupported {
        error.note(card)
    } else {
        error
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let turn = self.stream.blas_turn();
        let mut claim = self.turn.take().unwrap_or_else(|| lock(&turn.claim));
        if let Some(handle) = self.handle.take() {
            turn.check_in(&mut claim, handle);
        }
    }
}
