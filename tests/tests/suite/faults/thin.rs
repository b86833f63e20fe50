//! The sweep of a program that uses `cuda-rt` alone.

use anyhow::Result;
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;

use super::sweep::sweep;
use crate::rt::multiply_through_tables;

fn cuda_rt_alone_frees_what_it_made_after_any_failure(_: &Env) -> Result<()> {
    sweep(Profile::Cuda13, |trial| {
        cuda_rt::CuDevice::count(&trial.env.libraries())?;
        trial.arm();
        let outcome = multiply_through_tables(trial.env);
        trial.judge(outcome).map(drop)
    })
}

register! { sim: [cuda_rt_alone_frees_what_it_made_after_any_failure] }
