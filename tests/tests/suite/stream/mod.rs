//! Bare streams, buffers and devices of `cuda-copy`.

mod buffers;
mod callbacks;
mod capture;
mod contexts;
mod copies;
mod cudart;
mod devices;
mod dropping;
mod failures;
mod fill;
mod foreign;
mod fp8;
mod gemm;
mod gemm_edges;
#[cfg(target_os = "linux")]
mod host_limit;
mod launches;
mod loading;
mod modules;
mod ordering;
mod owners;
mod parts;
mod peers;
mod pitched;
mod pools;
mod reclaiming;
mod sizes;
mod sources;
mod streams;
pub mod support;
