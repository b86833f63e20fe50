//! cuBLAS (`cublas_v2.h`): its types and constants, and the [`Cublas`] table.
//!
//! Functions go by their exported symbols, not by the header's macros: `cublasCreate` in C is
//! [`Cublas::cublasCreate_v2`]. These are the header's C declarations, so half precision goes
//! through the `Ex` functions, such as [`Cublas::cublasGemmEx`].

pub use crate::generated::{cublas_functions::Cublas, cublas_types::*};
