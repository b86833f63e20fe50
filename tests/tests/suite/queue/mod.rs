//! `cuda-copy`, through its safe API.

mod batches;
mod gemm;
mod gemm_limits;
mod hazards;
mod planner;
mod products;
mod support;
mod transfers;
