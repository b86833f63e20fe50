//! The model check: random programs give the bytes that plain vectors do, with no report or leak.
//!
//! `CUDA_TEST_PROGRAMS` sets how many programs run, and `CUDA_TEST_PROGRAM_SEED` which ones. A
//! failing program is shrunk before it is printed. A run of more than some 20,000 programs also
//! needs a longer `CUDA_TEST_TIMEOUT`.

mod batches;
mod compute;
mod copies;
mod host;
mod lifetime;
pub mod program;
mod turn;
pub mod world;

use std::cell::RefCell;
use std::fmt::Debug;

use anyhow::{Context, Result, anyhow, ensure};
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::{Profile, Schedule, Sim};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use self::program::{Program, program};
use self::world::World;

const DEFAULT_PROGRAMS: u32 = 400;

/// A call that marks each route through the libraries.
const ROUTES: &[&str] = &[
    "cuMemAllocFromPoolAsync",
    "cuMemFreeAsync",
    "cuMemAlloc_v2",
    "cuMemAllocManaged",
    "cuMemHostAlloc",
    "cuMemPoolTrimTo",
    "cuMemcpyAsync",
    "cuMemcpyBatchAsync",
    "cuMemcpyBatchAsync_v2",
    "cuMemcpyPeerAsync",
    "cuMemcpy2DAsync_v2",
    "cuMemcpy3DPeerAsync",
    "cuLaunchHostFunc",
    "cuMemsetD8Async",
    "cuMemsetD16Async",
    "cuMemsetD32Async",
    "cuMemPrefetchAsync",
    "cuMemPrefetchAsync_v2",
    "cuStreamWaitEvent",
    "cuCtxEnablePeerAccess",
    "cuLaunchKernel",
    "cublasGemmEx",
    "cublasGemmBatchedEx",
    "cublasGemmStridedBatchedEx",
];

pub fn setting(name: &str, default: u32) -> Result<u32> {
    std::env::var(name).map_or(Ok(default), |text| {
        text.parse()
            .with_context(|| format!("{name} is {text:?}: set it to a number"))
    })
}

fn programs() -> Result<u32> {
    setting("CUDA_TEST_PROGRAMS", DEFAULT_PROGRAMS)
}

fn for_all<T: Debug>(
    cases: u32,
    inputs: impl Strategy<Value = T>,
    test: impl Fn(T) -> Result<()>,
) -> Result<()> {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(setting("CUDA_TEST_PROGRAM_SEED", 0)?.into()),
        failure_persistence: None,
        max_shrink_iters: 600,
        ..Config::default()
    };
    TestRunner::new(config)
        .run(&inputs, |input| {
            test(input).map_err(|error| TestCaseError::fail(format!("{error:#}")))
        })
        .map_err(|failure| anyhow!("{failure}"))
}

pub fn run(world: &mut World, program: &Program) -> Result<()> {
    for (index, step) in program.steps.iter().enumerate() {
        world
            .step(step)
            .with_context(|| format!("step {index}, {step:?}"))?;
    }
    world.verify().context("after the last step")
}

fn random_programs_match_the_model_on_every_profile(_: &Env) -> Result<()> {
    let machines = (
        select(Profile::ALL),
        select(&[Schedule::Late, Schedule::Random][..]),
        any::<u32>().no_shrink(),
    );
    let unreached = RefCell::new([ROUTES, &["the gather/scatter kernel"]].concat());
    let cases = programs()?;
    for_all(cases, (machines, program()), |(machine, program)| {
        let (profile, schedule, seed) = machine;
        let builder = Sim::builder().profile(profile).schedule(schedule);
        simulate(builder.seed(seed.into()).build(), |env| {
            let sim = env.expect_sim();
            let machine = world::Machine::open(&env.platform())?;
            let loaded = sim.calls_to("cuModuleGetFunction");
            run(&mut World::new(machine, &program.setup)?, &program)?;
            ensure!(sim.usage().pageable_async_copies() == 0);
            unreached.borrow_mut().retain(|route| {
                if ROUTES.contains(route) {
                    sim.calls_to(route) == 0
                } else {
                    sim.calls_to("cuModuleGetFunction") == loaded
                }
            });
            Ok(())
        })
    })?;
    let unreached = unreached.into_inner();
    ensure!(
        cases < DEFAULT_PROGRAMS || unreached.is_empty(),
        "no program reached {unreached:?}"
    );
    Ok(())
}

/// Each program meets the pools, events and cuBLAS handles as the one before left them.
fn random_programs_match_the_model_on_one_machine(env: &Env) -> Result<()> {
    // On the simulator, the test above does the bulk.
    let cases = match env.sim() {
        Some(_) => (programs()? / 10).clamp(1, 500),
        None => programs()?,
    };
    let machine = world::Machine::open(&env.platform())?;
    for_all(cases, program(), |program| {
        run(&mut World::new(machine.clone(), &program.setup)?, &program)
    })
}

register! {
    sim: [random_programs_match_the_model_on_every_profile],
    alone: [random_programs_match_the_model_on_one_machine],
}
