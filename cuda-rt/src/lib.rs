//! A thin, safe layer over the CUDA driver and cuBLAS, in which memory carries its own fences.
//!
//! Each [`Buffer`] remembers the work enqueued on it. Every copy, launch and GEMM first makes its
//! [`Stream`] wait for conflicting work on other streams, so results are those of running each call
//! to completion in the order it was made. Dropping never waits, and forgetting can only leak.
//!
//! ```no_run
//! use cuda_rt::{Buffer, Device, Space, Stream};
//!
//! let device = Device::open(0)?;
//! let (first, second) = (Stream::new(&device)?, Stream::new(&device)?);
//!
//! let mut ones = Buffer::<f32>::new(&first, Space::Device, 1024)?;
//! let mut host = Buffer::<f32>::new(&second, Space::Pinned, 1024)?;
//! first.fill(&mut ones, 1.0)?;
//! second.copy(&mut host, &ones)?;    // the GPU waits for the fill; the host does not
//! drop(ones);                        // freed once the copy has run
//! assert_eq!(host.view()?[0], 1.0);  // waits for the copy, and nothing else
//! # Ok::<(), cuda_rt::Error>(())
//! ```
//!
//! | Here | On the CPU | In CUDA C |
//! |---|---|---|
//! | [`Buffer<T>`] | `Box<[T]>` | `cudaMalloc`, `cudaMallocHost`, `cudaMallocManaged` |
//! | [`Slice`], [`SliceMut`] | `&[T]`, `&mut [T]` | a pointer and a count |
//! | [`MatRef`], [`MatMut`] | a strided view | a pointer, `lda` and `transa` |
//! | [`Fence`] | a join handle | `cudaEvent_t` |
//! | [`Module`], [`Kernel`] | a shared library, a function | `CUmodule`, `CUfunction` |
//! | [`Blas`] | | `cublasHandle_t` |
//!
//! Reading takes `&`, writing takes `&mut`, and the destination comes first. A method blocks only if
//! its documentation says so. [`Operation`] is the way out to other libraries, and [`raw`] has what
//! a library of batched operations needs. For fast transfers with ordinary memory, use `cuda-copy`.

mod abilities;
mod blas;
mod context;
mod copy;
pub mod cudart;
mod device;
mod error;
mod fence;
mod heap;
mod kernel;
mod ledger;
mod matrix;
mod memory;
mod platform;
mod stream;
mod sync;

pub use abilities::Abilities;
pub use blas::{Blas, Element, Output};
pub use bytemuck::{self, Pod};
pub use copy::{Extent, Pitch};
pub use cuda_sys as sys;
pub use device::Device;
pub use error::{Error, ErrorKind, Rejected, Result};
pub use fence::{Fence, FenceFuture};
pub use half::{self, bf16, f16};
pub use heap::{Pool, PoolUsage};
pub use kernel::{Argument, Arguments, ByValue, Dim3, Kernel, LaunchConfig, Module};
pub use matrix::{MatMut, MatRef, Matrices, MatricesMut};
pub use memory::{Buffer, Slice, SliceMut, Space};
pub use platform::Platform;
pub use stream::{Operation, Stream, Submission, Timestamp};

/// Copies and products over raw addresses, for libraries that plan their own batches.
pub mod raw {
    pub use crate::blas::{GemmBatch, GemmShape, batch_size};
    pub use crate::copy::{RawCopy, Route};
    pub use crate::memory::AllocationId;
}

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(
        Platform,
        Device,
        Pool,
        Stream,
        Timestamp,
        Fence,
        FenceFuture,
        Error,
        Rejected<Buffer<u8>>,
    )>();
    shareable::<(
        Buffer<f32>,
        Slice<f32>,
        SliceMut<f32>,
        MatRef<f32>,
        MatMut<f32>,
        Matrices<f32>,
        MatricesMut<f32>,
    )>();
    shareable::<(
        Operation,
        Module,
        Kernel,
        Blas,
        cudart::Cudart,
        raw::Route,
        raw::GemmBatch<f32, f32>,
    )>();
};
