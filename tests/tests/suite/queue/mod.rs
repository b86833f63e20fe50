//! `cuda-copy`, through its safe API.

mod batches;
mod bounds;
mod futures;
mod gemm;
mod gemm_limits;
mod hazards;
mod host_side;
mod lifetimes;
mod overlap;
mod planner;
mod pointers;
mod products;
mod rules;
mod staging;
mod support;
mod transfers;
mod user_code;
