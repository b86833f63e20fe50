//! What all the cuBLAS calls of one operation share.

use bytemuck::{Pod, bytes_of};
use cuda_sys::cublas::*;

use super::Element;
use crate::{Result, Stream};

/// A configured handle, with the scalars and the precision.
pub(super) struct Settings<'a, I: Element> {
    pub(super) stream: &'a Stream,
    pub(super) cublas: &'a Cublas,
    pub(super) handle: cublasHandle_t,
    pub(super) alpha: I::Scalar,
    pub(super) beta: I::Scalar,
    pub(super) compute: cublasComputeType_t,
}

impl<'a, I: Element> Settings<'a, I> {
    pub(super) fn new(
        stream: &'a Stream,
        cublas: &'a Cublas,
        handle: cublasHandle_t,
        [alpha, beta]: [I::Scalar; 2],
        tf32: bool,
    ) -> Self {
        Self {
            stream,
            cublas,
            handle,
            alpha,
            beta: without_negative_zero(beta),
            compute: compute_type(I::TYPE, tf32),
        }
    }

    pub(super) fn multiply(&self, call: impl FnMut() -> Result<()>) -> Result<()> {
        multiply(self.stream, self.beta, call)
    }
}

/// Makes a cuBLAS call, and again if it ran out of memory. cuBLAS does not promise that such a call
/// has changed nothing, so that is only for one which does not read C.
pub(super) fn multiply(
    stream: &Stream,
    beta: impl Pod,
    mut call: impl FnMut() -> Result<()>,
) -> Result<()> {
    match is_positive_zero(beta) {
        true => stream.with_room(call),
        false => call(),
    }
}

pub(super) fn is_positive_zero(scalar: impl Pod) -> bool {
    bytes_of(&scalar).iter().all(|&byte| byte == 0)
}

/// Many of cuBLAS's kernels take a beta of -0.0 for a number, and read C.
pub(super) fn without_negative_zero<S: Pod>(beta: S) -> S {
    match [bytes_of(&-0.0_f32), bytes_of(&-0.0_f64)].contains(&bytes_of(&beta)) {
        true => S::zeroed(),
        false => beta,
    }
}

pub(super) fn compute_type(input: cudaDataType, tf32: bool) -> cublasComputeType_t {
    match input {
        cudaDataType::CUDA_R_8I => cublasComputeType_t::CUBLAS_COMPUTE_32I,
        cudaDataType::CUDA_R_64F => cublasComputeType_t::CUBLAS_COMPUTE_64F,
        cudaDataType::CUDA_R_32F if tf32 => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
        _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
    }
}

pub(super) fn operation(transposed: bool) -> cublasOperation_t {
    if transposed {
        cublasOperation_t::CUBLAS_OP_T
    } else {
        cublasOperation_t::CUBLAS_OP_N
    }
}
