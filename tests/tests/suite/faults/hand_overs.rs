//! The sweep of work on an adopted stream: no failure leaves it waiting for ever, or running early.

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Queue, Space, Stream};
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;

use super::sweep_job;
use crate::queue::support::PLANNED;

/// Waits for the queue's work on the legacy stream, and makes there the three calls that a relay takes.
fn work_on_an_adopted_stream(queue: &Queue) -> Result<()> {
    // SAFETY: the legacy stream always exists.
    let theirs = unsafe { Stream::from_raw(queue.device(), std::ptr::null_mut()) }?;
    let new = |space| Buffer::<u32>::new(queue.stream(), space, 4);
    let (mut first, mut second) = (new(Space::Device)?, new(Space::Device)?);
    let (mut pinned, mut last) = (new(Space::Pinned)?, new(Space::Pinned)?);
    let managed = new(Space::Managed)?;
    let (graph, _) = queue.stream().capture(|it| it.copy(&mut second, &first))?;
    let mut chain = || {
        queue.fill(&mut first, 7)?;
        theirs.replay(&graph)?;
        queue.copy(&mut pinned, &second)?;
        theirs.copy(&mut last, &pinned)?;
        theirs.prefetch(&managed, Space::Device)
    };
    let outcome = chain();
    // After a failure too, these race with whatever was enqueued and is not fenced.
    let overwritten = [&mut first, &mut pinned].map(|it| queue.fill(it, 0));
    outcome?;
    overwritten.into_iter().try_for_each(|it| it.map(drop))?;
    ensure!(last.view()? == [7; 4]);
    Ok(theirs.synchronize()?)
}

fn hand_overs_survive_any_failure(_: &Env) -> Result<()> {
    [Profile::Cuda13, Profile::NoValueWaits]
        .into_iter()
        .try_for_each(|profile| sweep_job(profile, PLANNED, work_on_an_adopted_stream))
}

register! { sim: [hand_overs_survive_any_failure] }
