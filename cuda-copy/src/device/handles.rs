//! A device's cuBLAS handles.
//!
//! Making or destroying one waits for the device, and each takes tens of megabytes. So they are kept,
//! and there are only as many as calls at once, and streams that have reserved one.

use std::any::Any;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Arc, Mutex, Weak};

use cuda_rt::ExitGuard;
use cuda_sys::cublas::*;

use crate::Result;
use crate::fence::{Context, Handle, StreamCore};
use crate::heap::{Heap, Need, Refusal};
use crate::support::{call, lock};

/// The handles that no call is using and no stream has reserved.
#[derive(Default)]
pub(crate) struct Handles(Mutex<Vec<BlasHandle>>);

/// A workspace's size and address. Without one, a handle uses its own, which is as safe on several
/// streams but may give other bits there.
pub(crate) type Workspace = Option<(usize, u64)>;

pub(crate) struct BlasHandle {
    raw: Handle<cublasHandle_t>,
    context: Arc<Context>,
    /// The id of its stream, and its workspace, if those and the modes are known to be set.
    binding: Option<(u64, Workspace)>,
}

/// A stream's claim on a handle. It is locked during a product, so that threads which share the
/// stream take turns, and none has to make a second handle.
pub(crate) struct Turn {
    pub(crate) claim: Mutex<Claim>,
    /// The workspace that the stream's graphs share, while one of them lives.
    pub(crate) graph_workspace: Mutex<Weak<dyn Any + Send + Sync>>,
    handles: Arc<Handles>,
}

#[derive(Default)]
pub(crate) struct Claim {
    pub(crate) is_reserved: bool,
    handle: Option<BlasHandle>,
}

impl Turn {
    pub(crate) fn new(handles: &Arc<Handles>) -> Self {
        Self {
            claim: Mutex::default(),
            graph_workspace: Mutex::new(Weak::<()>::new()),
            handles: handles.clone(),
        }
    }

    /// The stream's own handle, or else an idle one.
    pub(crate) fn check_out(&self, claim: &mut Claim) -> Option<BlasHandle> {
        (claim.handle.take()).or_else(|| lock(&self.handles.0).pop())
    }

    pub(crate) fn check_in(&self, claim: &mut Claim, handle: BlasHandle) {
        match claim.handle {
            None if claim.is_reserved => claim.handle = Some(handle),
            _ => lock(&self.handles.0).push(handle),
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let reserved = lock(&self.claim).handle.take();
        lock(&self.handles.0).extend(reserved);
    }
}

impl BlasHandle {
    /// The context must be current.
    pub(crate) fn create(context: &Arc<Context>, heap: &Heap) -> Result<Self> {
        let cublas = context.libraries().cublas()?;
        let mut raw = null_mut();
        heap.reclaiming(&Need::WITHIN_WORK, |_| {
            // SAFETY: the pointer is to a live local, and the context is current.
            unsafe { call!(cublas, cublasCreate_v2(&mut raw)) }.map_err(|error| {
                // On a full device, it may also say that it could not initialize.
                match error.code() == Some(cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED.0) {
                    true => Refusal::Driver(error),
                    false => error.into(),
                }
            })
        })?;
        Ok(Self {
            raw: Handle(raw),
            context: context.clone(),
            binding: None,
        })
    }

    /// Returns the handle, on `stream` and in our modes. Unless the caller `keeps_settings`, they are
    /// all set again next time. The context must be current.
    pub(crate) fn bind(
        &mut self,
        stream: &StreamCore,
        workspace: Workspace,
        keeps_settings: bool,
    ) -> Result<cublasHandle_t> {
        let (wanted, earlier) = (Some((stream.id(), workspace)), self.binding.take());
        let raw = self.raw.0;
        if earlier != wanted {
            let cublas = self.context.libraries().cublas()?;
            // SAFETY: the handle is checked out by one call, whose stream is alive. cuBLAS touches the
            // workspace only in work on that stream, and is given the next call's before that call.
            unsafe {
                // This also puts the handle back on its own workspace.
                call!(cublas, cublasSetStream_v2(raw, stream.raw()))?;
                if let Some((bytes, address)) = workspace {
                    let address = without_provenance_mut(address as usize);
                    call!(cublas, cublasSetWorkspace_v2(raw, address, bytes))?;
                }
                if earlier.is_none() {
                    let on_host = cublasPointerMode_t::CUBLAS_POINTER_MODE_HOST;
                    call!(cublas, cublasSetPointerMode_v2(raw, on_host))?;
                    // By default, partial sums of halves may be rounded to halves.
                    let exact = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
                    call!(cublas, cublasSetMathMode(raw, exact))?;
                }
            }
        }
        self.binding = wanted.filter(|_| keeps_settings);
        Ok(raw)
    }

    /// Makes the next [`bind`](Self::bind) set everything.
    pub(crate) fn forget_settings(&mut self) {
        self.binding = None;
    }
}

impl Drop for BlasHandle {
    fn drop(&mut self) {
        let Ok(_inside) = ExitGuard::enter() else {
            return;
        };
        // SAFETY: the handle is ours alone, and cuBLAS waits for its work.
        self.context.clean_up(|_| unsafe {
            call!(
                self.context.libraries().cublas()?,
                cublasDestroy_v2(self.raw.0)
            )
        });
    }
}
