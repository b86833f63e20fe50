//! On another library's stream, neither side loses a wait.

use std::ptr::null_mut;

use anyhow::{Context, Result};
use cuda_copy::{Buffer, Space, Stream};
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;

use super::{Noise, Outcome, Race, beside, beside_raw};
use crate::conformance::rig::*;
use crate::queue::support::on;
use crate::stream::support::ForeignStream;

/// Calls `case` with each noise that driver 580 minds on each kind of stream, and a count of waits.
fn each_case(env: &Env, mut case: impl FnMut(Noise, &Stream, u32) -> Result<()>) -> Result<()> {
    let made = ForeignStream::new(env)?;
    let on_legacy = Noise::ALL.map(|noise| (noise, null_mut(), 2000));
    for (noise, raw, waits) in [(Noise::Replay, made.raw, 50_000)]
        .into_iter()
        .chain(on_legacy)
    {
        // SAFETY: `made` outlives the loop, and the legacy stream always exists.
        let theirs = unsafe { Stream::from_raw(&env.device(), raw) }?;
        case(noise, &theirs, waits).with_context(|| format!("{noise:?} on {theirs:?}"))?;
    }
    Ok(())
}

fn we_lose_no_wait_beside_their_raw_calls(env: &Env) -> Result<()> {
    let (race, ours) = (Race::new(env)?, Stream::new(&env.device())?);
    let mut word = Buffer::<u32>::zeros(&ours, Space::Device, 1)?;
    let mut seen = Buffer::<u32>::zeros(&ours, Space::Pinned, 1)?;
    let mut passed_on = Buffer::<u32>::zeros(&ours, Space::Device, 1)?;
    let (graph, _) = ours.capture(|it| it.copy(&mut passed_on, &word))?;
    each_case(env, |noise, theirs, waits| {
        beside_raw(env, noise, theirs, || {
            race.run(noise, waits, |round| {
                let busy = round.delay(&ours)?;
                ours.fill(&mut word, round.value)?;
                // A replay also needs its relay to follow their stream, and their stream to follow that.
                let source = match round.value % 8 {
                    0 => theirs.replay(&graph).map(|_| &passed_on)?,
                    _ => &word,
                };
                theirs.copy(&mut seen, source)?;
                Ok(Outcome {
                    needed_a_wait: !busy.is_ready()?,
                    found: seen.view()?[0],
                })
            })
        })
    })
}

fn they_lose_no_raw_wait_beside_our_calls(env: &Env) -> Result<()> {
    let (race, writer, rig) = (Race::new(env)?, Stream::new(&env.device())?, Rig::new(env)?);
    let (word, seen, written) = (rig.device(&[0_u32]), rig.pinned(&[0_u32]), rig.event());
    each_case(env, |noise, theirs, waits| {
        beside(noise, theirs, || {
            race.run(noise, waits, |round| {
                let busy = round.delay(&writer)?;
                ok!(rig, cuMemsetD32Async(word, round.value, 1, writer.as_raw()));
                ok!(rig, cuEventRecord(written, writer.as_raw()));
                ok!(rig, cuStreamWaitEvent(theirs.as_raw(), written, 0));
                ok!(rig, cuMemcpyAsync(seen, word, 4, theirs.as_raw()));
                let needed_a_wait = !busy.is_ready()?;
                theirs.fence()?.wait()?;
                Ok(Outcome {
                    needed_a_wait,
                    found: load(seen, 1)[0],
                })
            })
        })
    })
}

fn we_lose_none_on_a_driver_that_always_loses_such_waits(_: &Env) -> Result<()> {
    on(Profile::LostWaits, |env, _| {
        we_lose_no_wait_beside_their_raw_calls(env)
    })
}

fn they_lose_none_on_a_driver_that_always_loses_such_waits(_: &Env) -> Result<()> {
    on(Profile::LostWaits, |env, _| {
        they_lose_no_raw_wait_beside_our_calls(env)
    })
}

register! {
    sim: [
        we_lose_none_on_a_driver_that_always_loses_such_waits,
        they_lose_none_on_a_driver_that_always_loses_such_waits,
    ],
    huge: [we_lose_no_wait_beside_their_raw_calls, they_lose_no_raw_wait_beside_our_calls],
}
