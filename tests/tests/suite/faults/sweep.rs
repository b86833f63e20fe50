//! Fails each call of a piece of work in turn, in each way, and judges what follows.

use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use cuda_copy::Space;
use cuda_copy::{Error, Queue};
use cuda_copy_tests::raw::check;
use cuda_copy_tests::threads::block_on;
use cuda_copy_tests::{Env, simulate};
use cuda_sim::{Failure, Profile, Schedule, Sim};
use cuda_sys::driver::CUresult;

const ILLEGAL_ADDRESS: u32 = CUresult::CUDA_ERROR_ILLEGAL_ADDRESS.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Unknown,
    OutOfMemory,
    Sticky,
}

/// One run, in which one call is to fail.
pub struct Trial<'a> {
    pub env: &'a Env,
    pub fault: Fault,
    /// Which call fails, counted from [`Trial::arm`].
    pub call: u64,
    sim: &'a Sim,
    /// Memory is given up if the end of work on it cannot be recorded.
    may_leak: bool,
}

impl Trial<'_> {
    pub fn arm(&self) {
        let failure = Failure::call(self.sim.calls() + self.call);
        self.sim.inject(match self.fault {
            Fault::Unknown => failure,
            Fault::OutOfMemory => failure.code(CUresult::CUDA_ERROR_OUT_OF_MEMORY.0),
            Fault::Sticky => failure.sticky(),
        });
    }

    pub fn disarm(&self) {
        self.sim.clear_failures();
    }

    pub fn has_struck(&self) -> bool {
        self.sim.failures_injected() > 0
    }

    /// Accepts a right result, or the library's account of the injected failure.
    pub fn judge<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        let error = match outcome {
            Ok(value) => return Ok(Some(value)),
            Err(error) => error,
        };
        match error.downcast_ref::<Error>().and_then(Error::call) {
            Some(call) if self.has_struck() => {
                self.may_leak |= call == "cuEventRecord";
                Ok(None)
            }
            _ => Err(error),
        }
    }

    /// Every way to wait for a queue of a faulted device gives the fault.
    pub fn expect_dead(&self, queue: &Queue) -> Result<()> {
        let waits = [
            queue.synchronize(),
            queue.is_ready().map(drop),
            queue.fence().and_then(|fence| fence.wait()),
            block_on(queue),
            queue.upload(&[1_u8]).map(drop),
        ];
        waits.into_iter().try_for_each(expect_fault)
    }
}

pub fn expect_fault(outcome: Result<(), Error>) -> Result<()> {
    let code = outcome.as_ref().err().and_then(Error::code);
    ensure!(code == Some(ILLEGAL_ADDRESS), "after a fault: {outcome:?}");
    Ok(())
}

/// Runs `body` until the call that is to fail is one that it never makes.
pub fn sweep(profile: Profile, body: impl Fn(&mut Trial<'_>) -> Result<()>) -> Result<()> {
    for fault in [Fault::Unknown, Fault::OutOfMemory, Fault::Sticky] {
        for call in 0.. {
            let struck = attempt(profile, fault, call, &body)
                .with_context(|| format!("{fault:?} at call {call} on {profile:?}"))?;
            if !struck {
                break;
            }
        }
    }
    Ok(())
}

fn attempt(
    profile: Profile,
    fault: Fault,
    call: u64,
    body: impl Fn(&mut Trial<'_>) -> Result<()>,
) -> Result<bool> {
    let schedule = match fault {
        Fault::OutOfMemory => Schedule::Random,
        _ => Schedule::Late,
    };
    let sim = Sim::builder().profile(profile).schedule(schedule).build();
    let mut struck = false;
    simulate(sim.clone(), |env| {
        let mut trial = Trial {
            env,
            fault,
            call,
            sim: &sim,
            may_leak: false,
        };
        body(&mut trial)?;
        trial.disarm();
        struck = trial.has_struck();
        if fault == Fault::Sticky || trial.may_leak {
            return Ok(());
        }
        expect_nothing_left(&sim)
    })?;
    Ok(struck)
}

/// Stricter than the simulator, which excuses leaks after most failures.
fn expect_nothing_left(sim: &Sim) -> Result<()> {
    let usage = sim.usage();
    let kinds = [Space::Device, Space::Pinned, Space::Managed];
    let bytes: usize = kinds.map(|kind| usage.live_bytes(kind)).iter().sum();
    let handles = usage.streams() + usage.events() + usage.blas_handles() + usage.graphs();
    ensure!(bytes == 0 && handles == 0, "leaked: {usage:?}");

    let (libraries, mut context) = (sim.libraries(), null_mut());
    // SAFETY: the pointer is to a live local.
    check(unsafe { libraries.driver()?.cuCtxGetCurrent(&mut context) })?;
    ensure!(context.is_null(), "a context was left current");
    Ok(())
}
