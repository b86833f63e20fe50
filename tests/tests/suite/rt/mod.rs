//! `cuda-rt` through its public API.

mod buffers;
mod copies;
mod devices;
mod fill;
mod gemm;
mod gemm_edges;
mod loading;
mod peers;
mod pitched;
mod pools;
mod sizes;
mod streams;
mod support;
