//! Fast transfers to and from NVIDIA GPUs that safe Rust cannot get wrong, and batched GEMM.
//!
//! ```
//! use cuda_copy::{Device, Queue};
//!
//! # let (batch, m, n, k) = (8, 4, 5, 6);
//! # let (host_a, host_b) = (vec![1.0_f32; batch * m * k], vec![1.0_f32; batch * k * n]);
//! # let open = || cuda_sim::Sim::new().device(0);
//! let device: Device = open()?; // such as `Device::open(0)`
//! let queue = Queue::new(&device)?;
//!
//! let a = queue.upload(&host_a)?; // host_a may now be changed or dropped
//! let b = queue.upload(&host_b)?;
//! let mut c = queue.zeros::<f32>(batch * m * n)?;
//!
//! queue.gemm_batched(1.0, a.matrices(m, k)?, b.matrices(k, n)?, 0.0, c.matrices_mut(m, n)?)?;
//! drop((a, b)); // returns at once; freed when the GPU is done with them
//!
//! let product: Vec<f32> = queue.to_vec(&c)?;
//! # Ok::<(), cuda_copy::Error>(())
//! ```
//!
//! Results are those of running each call to completion in the order it was made, on any mix of
//! queues and threads, whatever is dropped or forgotten meanwhile. Start at [`Queue`]:
//!
//! | To | Call | Blocks |
//! |---|---|---|
//! | send pageable memory | [`upload`](Queue::upload), [`write`](Queue::write) | while it copies the bytes out |
//! | send a file, or computed values | [`upload_with`](Queue::upload_with), [`write_with`](Queue::write_with) | while it fills |
//! | fetch into pageable memory | [`read`](Queue::read), [`to_vec`](Queue::to_vec) | until complete |
//! | fetch into a file, or a checksum | [`read_with`](Queue::read_with) | until complete |
//! | convert on the way | [`upload_as`](Queue::upload_as), [`write_as`](Queue::write_as), [`read_as`](Queue::read_as), [`to_vec_as`](Queue::to_vec_as), [`copy_as`](Queue::copy_as) | as the plain forms |
//! | move a window | [`write_pitched`](Queue::write_pitched), [`read_pitched`](Queue::read_pitched), [`copy_pitched`](Queue::copy_pitched) | as the plain forms |
//! | fetch without waiting | [`download`](Queue::download) | no |
//! | copy between buffers | [`copy`](Queue::copy), [`copy_to`](Queue::copy_to), [`move_to`](Queue::move_to) | no |
//! | do many at once | [`upload_many`](Queue::upload_many), [`write_many`](Queue::write_many), [`download_many`](Queue::download_many), [`copy_many`](Queue::copy_many), [`copy_blocks`](Queue::copy_blocks) | as the single forms |
//! | multiply | [`gemm`](Queue::gemm), [`gemm_batched`](Queue::gemm_batched) | no |
//! | multiply by matrices that indices on the device choose | [`gemm_routed`](Queue::gemm_routed), [`gemm_indexed`](Queue::gemm_indexed) | no |
//! | multiply with a bias and an activation, or in 8 bits | [`gemm_fused`](Queue::gemm_fused) | no |
//! | repeat a step for the cost of one call | [`capture`](Queue::capture), [`replay`](Queue::replay) | no |
//! | share memory with other libraries | [`Stream::borrowing`], [`Stream::lend`], [`dlpack`] | no |
//! | give device memory back for a while, or share it between processes | [`Mapping`] | until complete |
//! | run your own kernel | [`launch`](Queue::launch), [`pointer_array`](Queue::pointer_array) | no |
//!
//! | Here | On the CPU | In CUDA C |
//! |---|---|---|
//! | [`Buffer<T>`] | `Box<[T]>` | `cudaMalloc`, `cudaMallocHost`, `cudaMallocManaged` |
//! | [`Slice`], [`SliceMut`] | `&[T]`, `&mut [T]` | a pointer and a count |
//! | [`MatRef`], [`MatMut`] | a strided view | a pointer, `lda` and `transa` |
//! | [`Queue`], [`Stream`] | | up to four `cudaStream_t`, and one |
//! | [`Fence`] | a join handle | `cudaEvent_t` |
//! | [`Module`], [`Kernel`] | a shared library, a function | `CUmodule`, `CUfunction` |
//! | [`Graph`] | a closure | `cudaGraphExec_t` |
//!
//! Reading takes `&`, writing takes `&mut`, and a copy's destination comes first. A method blocks only if its
//! documentation says so. [`Operation`] is the way out to raw calls and other libraries.
//!
//! This is the only dependency that a program needs. The feature `safetensors` adds a module that loads
//! and saves checkpoints, `cudarc` one that shares memory with that crate,
//! `ndarray` methods for its arrays, `num-complex` products of its numbers, and `tracing` events for routes, growth and waits.

// The modules are layers: each uses only those above it in this list.
mod support;

mod element;

mod fence;

mod heap;

mod device;

mod buffer;

mod operation;

mod launch;

mod queue;

mod transfer;

mod gemm;

mod graph;

mod interop;

mod mapping;

#[cfg(feature = "safetensors")]
#[path = "checkpoint/mod.rs"]
pub mod safetensors;

mod setup;

pub use buffer::{Buffer, MatMut, MatRef, Matrices, MatricesMut, Slice, SliceMut};
pub use bytemuck::{self, Pod};
pub use cuda_rt::{Error, ErrorKind, Result, Space, sys};
pub use device::{Abilities, Device, Platform, Pool, PoolUsage, Stream, Timestamp};
pub use element::{Convertible, Dtype, Element, F8E4M3, F8E5M2, FusedOutput, GemmElement, Output};
pub use fence::{Fence, FenceFuture};
pub use gemm::{Activation, Blas, Fusion};
pub use graph::{Graph, Recorded};
pub use half::{self, bf16, f16};
#[cfg(feature = "cudarc")]
pub use interop::cudarc;
pub use interop::{Lendable, Lender, Loan, cudart, dlpack};
pub use launch::{Argument, Arguments, ByValue, Dim3, Kernel, LaunchConfig, Module};
pub use mapping::Mapping;
#[cfg(feature = "num-complex")]
pub use num_complex::{self, Complex};
pub use operation::{Operation, Submission};
pub use queue::{Queue, QueueFuture, QueueOptions};
pub use setup::{Diagnosis, diagnose};
pub use support::Rejected;
pub use transfer::{Download, DownloadFuture, Downloaded, Extent, Pitch, PointerArray, convert};

/// Checking the result of a raw call of [`sys`].
pub mod raw {
    pub use cuda_rt::{Status, check};
}

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(
        Platform,
        Device,
        Pool,
        Stream,
        Timestamp,
        Diagnosis,
        Mapping,
    )>();
    shareable::<(Fence, FenceFuture, Error, Rejected<Buffer<u8>>)>();
    shareable::<(Buffer<f32>, Slice<f32>, SliceMut<f32>, PointerArray)>();
    shareable::<(MatRef<f32>, MatMut<f32>, Matrices<f32>, MatricesMut<f32>)>();
    shareable::<(
        Operation,
        Graph,
        Recorded,
        Module,
        Kernel,
        Blas,
        Fusion<f32>,
    )>();
    shareable::<(Queue, QueueOptions, QueueFuture)>();
    shareable::<(Download<f32>, DownloadFuture<f32>, Downloaded<f32>)>();
    shareable::<(
        Loan<Buffer<f32>>,
        dlpack::Managed,
        dlpack::Tensor<f32>,
        cudart::Cudart,
    )>();
};
