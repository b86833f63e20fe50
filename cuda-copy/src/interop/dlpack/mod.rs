//! Exchanging tensors with PyTorch, CuPy, JAX and others by DLPack 1.x, with no copy and no wait.
//!
//! A [`Managed`] owns one of the protocol's structs. Import one by [adopting](Managed::adopt) or
//! [borrowing](Managed::borrow) it, which gives a [`Tensor`]. Export a buffer by [lending](crate::Stream::lend)
//! it to the consumer's stream, and [describing](Managed::export) that loan.
//!
//! The protocol passes its stream beside the struct, as in Python's `__dlpack__(stream=…)`.
//! [`Stream::from_raw`](crate::Stream::from_raw) takes those numbers, with null for `None`, and refuses -1,
//! which asks for no ordering. Give a producer 1 in place of a null handle.
//!
//! ```
//! use std::{ffi::c_void, ptr::NonNull};
//!
//! use cuda_copy::dlpack::{Abi, Managed};
//! use cuda_copy::{Buffer, Dtype, Result, Space, Stream};
//!
//! /// # Safety
//! ///
//! /// `raw` is a `DLManagedTensorVersioned` to consume, and both sides use their tensors on `stream`.
//! unsafe fn duplicate(stream: &Stream, raw: NonNull<c_void>) -> Result<NonNull<c_void>> {
//!     // SAFETY: the caller's terms.
//!     let tensor = unsafe { Managed::from_raw(raw, Abi::Versioned)?.adopt::<f32>(stream) }?;
//!     let mut copy = Buffer::<f32>::new(stream, Space::Device, tensor.as_slice()?.len())?;
//!     stream.copy(&mut copy, tensor.as_slice()?)?;
//!     // SAFETY: the caller's terms.
//!     let loan = unsafe { stream.lend(copy) }?;
//!     Ok(Managed::export(loan, Dtype::F32, tensor.shape(), None, Abi::Versioned)?.into_raw())
//! }
//! ```

mod abi;
mod export;
mod geometry;
mod managed;
mod tensor;

pub use managed::{Abi, Managed};
pub use tensor::{Scalar, Tensor};
