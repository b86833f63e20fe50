//! A device's cuBLAS handles. Making or destroying one waits for the device, so they are kept.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use cuda_sys::cublas::*;
use cuda_sys::driver::CUstream;

use crate::context::{Context, Handle};
use crate::error::call;
use crate::stream::StreamCore;
use crate::sync::lock;
use crate::{Fence, Result, Stream};

/// The handles that no call is using. Each stays with its stream for as long as that lives, so that
/// no two streams share a workspace.
#[derive(Default)]
pub(crate) struct Handles(Mutex<Vec<BlasHandle>>);

pub(super) struct BlasHandle {
    raw: Handle<cublasHandle_t>,
    context: Arc<Context>,
    user: Weak<Mutex<()>>,
    stream: (u64, Handle<CUstream>),
    /// Whether the stream and the modes are known to be set.
    pub(super) configured: bool,
    /// The end of the last work that used the workspace, unless that could not be marked.
    pub(super) last_use: Option<Fence>,
}

impl Handles {
    pub(super) fn check_out(&self, stream: &Stream) -> Result<BlasHandle> {
        let core: &StreamCore = stream.core();
        let mut idle = lock(&self.0);
        if let Some(index) = idle.iter().position(|handle| handle.stream.0 == core.id()) {
            return Ok(idle.swap_remove(index));
        }
        // A foreign stream adopted anew for each call finds its handle by the raw value. That is no
        // identity, so the stream is made to wait, which costs nothing if it is the same one.
        let same_raw = |handle: &BlasHandle| !core.owned && handle.stream.1.0 == core.raw();
        let orphaned =
            |handle: &BlasHandle| handle.user.strong_count() == 0 && handle.last_use.is_some();
        let found = idle
            .iter()
            .position(|handle| orphaned(handle) && same_raw(handle))
            .or_else(|| {
                idle.iter().position(|handle| {
                    orphaned(handle)
                        && handle
                            .last_use
                            .iter()
                            .all(|end| end.is_ready().unwrap_or(false))
                })
            });
        let found = found.map(|index| idle.swap_remove(index));
        drop(idle);

        let mut handle = found.map_or_else(|| BlasHandle::create(stream), Ok)?;
        if let Err(error) = handle
            .last_use
            .iter()
            .try_for_each(|end| stream.wait_for(end))
        {
            self.check_in(handle);
            return Err(error);
        }
        handle.user = Arc::downgrade(stream.blas_turn());
        handle.stream = (core.id(), Handle(core.raw()));
        handle.configured = false;
        Ok(handle)
    }

    pub(super) fn check_in(&self, handle: BlasHandle) {
        lock(&self.0).push(handle);
    }
}

impl BlasHandle {
    fn create(stream: &Stream) -> Result<Self> {
        let context = stream.device().context().clone();
        let cublas = context.libraries().cublas()?;
        let _scope = stream.enter()?;
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live local, and the context is current.
        unsafe { call!(cublas, cublasCreate_v2(&mut raw)) }?;
        let (user, stream) = (Weak::new(), (0, Handle(null_mut())));
        Ok(Self {
            raw: Handle(raw),
            context,
            user,
            stream,
            configured: false,
            last_use: Some(Fence::default()),
        })
    }

    /// Returns the handle, bound to its stream and in our modes. The context must be current.
    pub(super) fn configure(&mut self) -> Result<cublasHandle_t> {
        if !self.configured {
            let (cublas, raw) = (self.context.libraries().cublas()?, self.raw.0);
            // SAFETY: the handle is checked out by one call, whose stream is alive.
            unsafe {
                call!(cublas, cublasSetStream_v2(raw, self.stream.1.0))?;
                call!(
                    cublas,
                    cublasSetPointerMode_v2(raw, cublasPointerMode_t::CUBLAS_POINTER_MODE_HOST)
                )?;
                // By default, partial sums of halves may be rounded to halves.
                call!(
                    cublas,
                    cublasSetMathMode(
                        raw,
                        cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
                    )
                )?;
            }
            self.configured = true;
        }
        Ok(self.raw.0)
    }
}

impl Drop for BlasHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours alone, and cuBLAS waits for its work.
        self.context.clean_up(|_| unsafe {
            call!(
                self.context.libraries().cublas()?,
                cublasDestroy_v2(self.raw.0)
            )
        });
    }
}
