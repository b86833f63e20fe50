//! The output of `cargo xtask codegen`. This file alone is written by hand.

#![allow(missing_docs, missing_debug_implementations)]
#![allow(
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unused_parens
)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

#[rustfmt::skip]
pub(crate) mod cublas_functions;
#[rustfmt::skip]
pub(crate) mod cublas_types;
#[rustfmt::skip]
pub(crate) mod driver_functions;
#[rustfmt::skip]
pub(crate) mod driver_types;
#[rustfmt::skip]
pub(crate) mod runtime_functions;
#[rustfmt::skip]
pub(crate) mod runtime_types;
