//! A stream keeps its order while other threads make the calls under which driver 580 loses waits.

mod adopted;
mod noise;
mod race;

use std::ptr::null_mut;

use anyhow::{Context, Result, bail, ensure};
use cuda_copy::raw::check;
use cuda_copy::{Buffer, LaunchConfig, Space, Stream};
use cuda_copy_tests::{Env, kernels, register};
use cuda_sim::{Profile, ReportKind};

pub use self::noise::{Noise, beside, beside_raw};
pub use self::race::{Outcome, Race};
use crate::queue::support::on;

/// Each value is written late on one stream, and copied at once on the other.
fn hand_over(rounds: u32, streams: [&Stream; 2]) -> Result<()> {
    let spin = kernels::load(streams[0].device())?.kernel(kernels::SPIN)?;
    let mut word = Buffer::<u32>::zeros(streams[0], Space::Device, 1)?;
    let mut seen = Buffer::<u32>::zeros(streams[0], Space::Pinned, 1)?;
    for round in 1..=rounds {
        let [writer, reader] = [0, 1].map(|it| streams[(round as usize + it) % 2]);
        // Long enough, at times, for the reader to get through the noise that is ahead of it.
        let delay = 1000 * u64::from(round % 701);
        // SAFETY: the kernel takes a time in nanoseconds, and touches no memory.
        unsafe { writer.launch(&spin, LaunchConfig::new(1, 1), delay) }?;
        writer.fill(&mut word, round)?;
        // So that the wait does not keep step with the noise.
        (0..round * 7 % 1000).for_each(|_| std::hint::spin_loop());
        reader.copy(&mut seen, &word)?;
        ensure!(seen.view()? == [round], "round {round} was read early");
    }
    Ok(())
}

fn keeps_order(env: &Env, noise: Noise) -> Result<()> {
    let (device, rounds) = (env.device(), if env.sim().is_some() { 60 } else { 4000 });
    // SAFETY: the legacy stream always exists.
    let legacy = unsafe { Stream::from_raw(&device, null_mut()) }?;
    for shared in [Stream::new(&device)?, legacy] {
        let own = Stream::new(&device)?;
        beside(noise, &shared, || hand_over(rounds, [&own, &shared]))
            .with_context(|| format!("{noise:?} on {shared:?}"))?;
    }
    Ok(())
}

fn order_holds_beside_replays(env: &Env) -> Result<()> {
    keeps_order(env, Noise::Replay)
}

fn order_holds_beside_host_functions(env: &Env) -> Result<()> {
    keeps_order(env, Noise::HostFunction)
}

fn order_holds_beside_prefetches(env: &Env) -> Result<()> {
    keeps_order(env, Noise::Prefetch)
}

fn order_holds_on_a_driver_that_always_loses_such_waits(_: &Env) -> Result<()> {
    Noise::ALL
        .into_iter()
        .try_for_each(|noise| on(Profile::LostWaits, |env, _| keeps_order(env, noise)))
}

fn that_driver_loses_a_raw_wait(_: &Env) -> Result<()> {
    on(Profile::LostWaits, |env, sim| {
        let device = env.device();
        let (own, shared) = (Stream::new(&device)?, Stream::new(&device)?);
        let word = Buffer::<u8>::zeros(&own, Space::Device, 1)?;
        own.synchronize()?;
        let address = own.operation().read(&word)?;
        // SAFETY: the streams and the byte outlive the work, and the event is this closure's.
        let write_twice = |driver: &cuda_sys::driver::Driver| unsafe {
            let mut event = null_mut();
            check(driver.cuEventCreate(&mut event, 0))?;
            check(driver.cuMemsetD8Async(address, 1, 1, own.as_raw()))?;
            check(driver.cuEventRecord(event, own.as_raw()))?;
            check(driver.cuStreamWaitEvent(shared.as_raw(), event, 0))?;
            check(driver.cuMemsetD8Async(address, 2, 1, shared.as_raw()))?;
            check(driver.cuEventDestroy_v2(event))
        };
        beside(Noise::Replay, &shared, || {
            for _ in 0..100_000 {
                device.with_context(write_twice)?;
                shared.synchronize().and_then(|()| own.synchronize())?;
                if let Some(report) = sim.take_reports().first() {
                    ensure!(report.kind() == ReportKind::Race, "{report}");
                    return Ok(());
                }
            }
            bail!("no wait was lost")
        })
    })
}

register! {
    sim: [
        order_holds_on_a_driver_that_always_loses_such_waits,
        that_driver_loses_a_raw_wait,
    ],
    long: [
        order_holds_beside_replays,
        order_holds_beside_host_functions,
        order_holds_beside_prefetches,
    ],
}
