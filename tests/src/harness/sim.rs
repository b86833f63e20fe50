//! Runs a test on fresh simulators, and fails it on anything they report.

use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, bail};
use cuda_sim::{Schedule, Sim};

use super::{Env, Kind, Test};
use crate::kernels;

pub(super) fn run(test: &Test) -> Result<()> {
    let schedules: &[Schedule] = match test.kind {
        Kind::Sim => &[Schedule::Late],
        Kind::Long => &[Schedule::Late, Schedule::Random],
        _ => &[Schedule::Late, Schedule::Random, Schedule::Early],
    };
    for &schedule in schedules {
        // Printed first, so that it precedes a panic's message too.
        println!("on the simulator, schedule {schedule:?}");
        // As in the warm-up pass on a GPU.
        let holding = (test.kind, schedule) != (Kind::Held, Schedule::Early);
        judge(
            Sim::builder().schedule(schedule).build(),
            holding,
            test.body,
        )?;
    }
    Ok(())
}

/// Runs `body` on `sim` as the harness would: with the test kernels registered, and failing on any
/// report that `body` has not taken. This is how a `sim` test tries another profile.
pub fn simulate(sim: Sim, body: impl FnOnce(&Env) -> Result<()>) -> Result<()> {
    judge(sim, true, body)
}

fn judge(sim: Sim, holding: bool, body: impl FnOnce(&Env) -> Result<()>) -> Result<()> {
    kernels::register(&sim);
    let env = Env::on_sim(sim, holding);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| body(&env)));

    // Work that is still queued is judged only when it runs.
    let sim = env.into_sim().expect("made from a simulator");
    sim.run_queued();
    let reports: String = sim
        .take_reports()
        .iter()
        .filter(|report| !kernels::is_intended(report))
        .map(|report| format!("\n{report}"))
        .collect();
    if !reports.is_empty() || !matches!(outcome, Ok(Ok(()))) {
        // Otherwise leaks are judged as the simulator is dropped, by a panic that would hide this.
        sim.allow_leaks();
    }
    match outcome {
        Ok(result) if reports.is_empty() => result,
        Ok(Ok(())) => bail!("the simulator reports:{reports}"),
        Ok(Err(error)) => bail!("{error:?}\nthe simulator reports:{reports}"),
        Err(payload) => {
            if !reports.is_empty() {
                println!("the simulator reports:{reports}");
            }
            panic::resume_unwind(payload)
        }
    }
}
