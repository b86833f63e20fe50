//! A cuBLAS handle, and what it is bound to.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::{null_mut, without_provenance_mut};

use cuda_sys::cublas::{Cublas, cublasHandle_t, cublasMath_t, cublasPointerMode_t};

use super::{ExitGuard, Gemm};
use crate::context::Handle;
use crate::error::call;
use crate::{CuContext, CuStream, Result};

/// A handle of cuBLAS, which serves cuBLASLt too. One thread may use it at a time.
///
/// It takes tens of megabytes. Making and dropping it both wait for the whole device, and the drop invalidates
/// every capture in the context, so keep it. Other methods do not block, except that cuBLAS may wait for the
/// device when it first uses each of its kernels.
#[derive(Debug)]
#[doc(alias = "cublasHandle_t")]
pub struct CublasHandle {
    raw: Handle<cublasHandle_t>,
    context: CuContext,
    _not_sync: PhantomData<Cell<()>>,
}

impl CublasHandle {
    /// A handle on the legacy default stream, in the [modes](Self::reset_modes) that the calls here need. Fails
    /// with [`Unavailable`](crate::ErrorKind::Unavailable) if cuBLAS cannot be loaded.
    #[doc(alias = "cublasCreate")]
    pub fn new(context: &CuContext) -> Result<Self> {
        let (cublas, mut raw) = (context.device().libraries().cublas()?, null_mut());
        let (_guard, _scope) = (ExitGuard::new()?, context.enter()?);
        // SAFETY: the pointer is to a live local, and the context is current.
        unsafe { call!(cublas, cublasCreate_v2(&mut raw)) }?;
        let handle = Self {
            raw: Handle(raw),
            context: context.clone(),
            _not_sync: PhantomData,
        };
        handle.reset_modes()?;
        Ok(handle)
    }

    /// The context that the handle was made in.
    pub fn context(&self) -> &CuContext {
        &self.context
    }

    /// cuBLAS's handle, valid while this lives. If raw calls change its modes, reset them afterwards.
    #[inline]
    pub fn as_raw(&self) -> cublasHandle_t {
        self.raw.0
    }

    /// Has alpha and beta read from the host, and forbids rounding partial sums to 16 bits, which cuBLAS allows
    /// by default.
    #[doc(alias = "cublasSetPointerMode", alias = "cublasSetMathMode")]
    pub fn reset_modes(&self) -> Result<()> {
        self.set_pointer_mode(cublasPointerMode_t::CUBLAS_POINTER_MODE_HOST)?;
        let exact = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is alive, and this thread's alone.
        self.run(|cublas, raw| unsafe { call!(cublas, cublasSetMathMode(raw, exact)) })
    }

    /// Puts later GEMMs on `stream`, and the handle back on its own workspace. It does not keep the stream.
    #[doc(alias = "cublasSetStream")]
    pub fn set_stream(&self, stream: &CuStream) -> Result<()> {
        (self.context.device()).check_same_driver(stream.context().device())?;
        // SAFETY: the handle and the stream are alive.
        self.run(|cublas, raw| unsafe { call!(cublas, cublasSetStream_v2(raw, stream.as_raw())) })
    }

    /// Gives later GEMMs `len` bytes of scratch memory, until the stream is next set. A captured GEMM needs
    /// that, or it puts allocations into the graph. Fails unless `address` is aligned to 256 bytes.
    ///
    /// # Safety
    ///
    /// The range must be device memory that each of those GEMMs may write, as it may write its C.
    #[doc(alias = "cublasSetWorkspace")]
    pub unsafe fn set_workspace(&self, address: u64, len: usize) -> Result<()> {
        let address = without_provenance_mut(address as usize);
        // SAFETY: the caller's terms.
        self.run(|cublas, raw| unsafe { call!(cublas, cublasSetWorkspace_v2(raw, address, len)) })
    }

    /// As [`run`](Self::run), in the pointer mode that `gemm` needs.
    #[inline]
    pub(super) fn run_gemm(
        &self,
        gemm: &Gemm,
        call: impl FnOnce(&Cublas, cublasHandle_t) -> Result<()>,
    ) -> Result<()> {
        if gemm.scalars_at.is_none() {
            return self.run(call);
        }
        self.set_pointer_mode(cublasPointerMode_t::CUBLAS_POINTER_MODE_DEVICE)?;
        let outcome = self.run(call);
        outcome.and(self.set_pointer_mode(cublasPointerMode_t::CUBLAS_POINTER_MODE_HOST))
    }

    fn set_pointer_mode(&self, mode: cublasPointerMode_t) -> Result<()> {
        // SAFETY: the handle is alive, and this thread's alone.
        self.run(|cublas, raw| unsafe { call!(cublas, cublasSetPointerMode_v2(raw, mode)) })
    }

    /// Makes a call on the handle, with its context current and an exit held off.
    #[inline]
    pub(super) fn run<T>(
        &self,
        call: impl FnOnce(&Cublas, cublasHandle_t) -> Result<T>,
    ) -> Result<T> {
        let (cublas, _guard) = (
            self.context.device().libraries().cublas()?,
            ExitGuard::new()?,
        );
        self.context.run(|_| call(cublas, self.as_raw()))
    }
}

impl Drop for CublasHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and cuBLAS waits for its work.
        let destroy = |cublas: &Cublas, raw| unsafe { call!(cublas, cublasDestroy_v2(raw)) };
        self.context.clean_up(|_| self.run(destroy));
    }
}
