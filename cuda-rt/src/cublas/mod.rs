//! cuBLAS and cuBLASLt: a handle, its stream and workspace, and the GEMM calls.
//!
//! Matrices are column-major, as in cuBLAS. The calls go to the library as they are, so they have the faults
//! that its release notes list. `cuda-copy` goes round those, and its `diagnose` names the ones that apply.

mod gemm;
mod handle;
mod lt;

use std::ffi::c_int;
use std::marker::PhantomData;

use cuda_sys::Libraries;
use cuda_sys::cublas::libraryPropertyType as Property;

pub use self::gemm::{Gemm, table_alignment};
pub use self::handle::CublasHandle;
pub use self::lt::{Algorithm, Batch, Epilogue, Matmul, Preference};
use crate::error::call;
use crate::{Error, ErrorKind, Result, process};

/// Makes an exit of the process wait, for up to 2 s, before it tears cuBLAS down under this thread.
///
/// Each call of this module holds one. Hold one yourself around raw calls of cuBLAS, or around several of
/// these, which then cost less.
#[derive(Debug)]
pub struct ExitGuard(PhantomData<*const ()>);

impl ExitGuard {
    /// Does not block, unless another thread is ending the process. It then waits up to 5 s for that end, and
    /// fails with [`ErrorKind::Unavailable`].
    #[inline]
    pub fn new() -> Result<Self> {
        let message = "the process is exiting, so cuBLAS takes no more calls";
        match process::enter_cublas() {
            true => Ok(Self(PhantomData)),
            false => Err(Error::new(ErrorKind::Unavailable, message)),
        }
    }
}

impl Drop for ExitGuard {
    #[inline]
    fn drop(&mut self) {
        process::leave_cublas();
    }
}

/// cuBLAS's major, minor and patch version. Blocks to load it, and fails if there is none.
#[doc(alias = "cublasGetProperty")]
pub fn version(libraries: &Libraries) -> Result<[u32; 3]> {
    let cublas = libraries.cublas()?;
    // SAFETY: the call only writes the integer, and needs no handle.
    ask_version(|which, value| unsafe { call!(cublas, cublasGetProperty(which, value)) })
}

/// As [`version`], for cuBLASLt.
#[doc(alias = "cublasLtGetProperty")]
pub fn lt_version(libraries: &Libraries) -> Result<[u32; 3]> {
    let lt = libraries.cublas_lt()?;
    // SAFETY: the call only writes the integer, and needs no handle.
    ask_version(|which, value| unsafe { call!(lt, cublasLtGetProperty(which, value)) })
}

/// Whether cuBLAS has [the grouped call](CublasHandle::gemm_grouped_batched), as it does from CUDA 12.5. Blocks
/// and fails as [`version`] does.
pub fn has_gemm_grouped_batched(libraries: &Libraries) -> Result<bool> {
    Ok(libraries.cublas()?.has(c"cublasGemmGroupedBatchedEx"))
}

fn ask_version(ask: impl Fn(Property, &mut c_int) -> Result<()>) -> Result<[u32; 3]> {
    let (_guard, mut parts) = (ExitGuard::new()?, [0; 3]);
    let properties = [
        Property::MAJOR_VERSION,
        Property::MINOR_VERSION,
        Property::PATCH_LEVEL,
    ];
    for (which, part) in properties.into_iter().zip(&mut parts) {
        ask(which, part)?;
    }
    Ok(parts.map(c_int::unsigned_abs))
}
