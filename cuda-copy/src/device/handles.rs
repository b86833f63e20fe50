//! A device's cuBLAS handles.
//!
//! Making or destroying one waits for the device, and each takes tens of megabytes. So they are kept,
//! and there are only as many as calls at once, and streams that have reserved one.

use std::sync::{Arc, Mutex};

use cuda_rt::cublas::CublasHandle;

use crate::Result;
use crate::fence::{Context, StreamCore};
use crate::heap::{Heap, Need, Refusal};
use crate::support::lock;
use crate::sys::cublas::cublasStatus_t;

/// The handles that no call is using and no stream has reserved.
#[derive(Default)]
pub(crate) struct Handles(Mutex<Vec<BlasHandle>>);

/// A workspace's size and address. Without one, a handle uses its own, which is as safe on several
/// streams but may give other bits there.
pub(crate) type Workspace = Option<(usize, u64)>;

pub(crate) struct BlasHandle {
    inner: CublasHandle,
    /// The id of its stream, and its workspace, if those and the modes are known to be set.
    binding: Option<(u64, Workspace)>,
}

/// A stream's claim on a handle. It is locked during a product, so that threads which share the
/// stream take turns, and none has to make a second handle.
pub(crate) struct Turn {
    pub(crate) claim: Mutex<Claim>,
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
    pub(crate) fn create(context: &Context, heap: &Heap) -> Result<Self> {
        let inner = heap.reclaiming(&Need::WITHIN_WORK, |_| {
            CublasHandle::new(context).map_err(|error| {
                // On a full device, it may also say that it could not initialize.
                match error.code() == Some(cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED.0) {
                    true => Refusal::Driver(error),
                    false => error.into(),
                }
            })
        })?;
        Ok(Self {
            inner,
            binding: None,
        })
    }

    /// Returns the handle, on `stream` and in our modes. Unless the caller `keeps_settings`, they are
    /// all set again next time.
    ///
    /// # Safety
    ///
    /// The handle must be used only in an operation on `stream` that names the workspace as written.
    pub(crate) unsafe fn bind(
        &mut self,
        stream: &StreamCore,
        workspace: Workspace,
        keeps_settings: bool,
    ) -> Result<&CublasHandle> {
        let (wanted, earlier) = (Some((stream.id(), workspace)), self.binding.take());
        if earlier != wanted {
            // This also puts the handle back on its own workspace.
            self.inner.set_stream(stream.inner())?;
            if let Some((bytes, address)) = workspace {
                // SAFETY: the caller's terms.
                unsafe { self.inner.set_workspace(address, bytes) }?;
            }
            if earlier.is_none() {
                self.inner.reset_modes()?;
            }
        }
        self.binding = wanted.filter(|_| keeps_settings);
        Ok(&self.inner)
    }

    /// Makes the next [`bind`](Self::bind) set everything.
    pub(crate) fn forget_settings(&mut self) {
        self.binding = None;
    }
}
