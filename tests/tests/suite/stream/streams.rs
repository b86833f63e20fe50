//! Streams and fences: priority, queries, waits and timing.

use std::time::Duration;

use anyhow::Result;
use cuda_copy::{Fence, LaunchConfig, Space, Stream};
use cuda_copy_tests::{Env, kernels, register};

use super::support::*;

fn priority_is_kept_and_clamped(env: &Env) -> Result<()> {
    let priority = |asked| Stream::with_priority(&env.device(), asked)?.priority();
    assert_eq!(Stream::new(&env.device())?.priority()?, 0);
    assert_eq!(priority(-1)?, -1);
    assert_eq!(priority(1000)?, 0);
    assert!((-100..0).contains(&priority(-1000)?));
    Ok(())
}

fn queries_and_waits_follow_the_work(env: &Env) -> Result<()> {
    let [held, follower, free] = streams(env);
    let mut buffer = filled(&held, Space::Device, 0)?;
    let hold = env.hold(&held);
    let written = held.fill(&mut buffer, 1)?;
    follower.wait_for(&written)?;
    let (followed, passed) = (follower.fence()?, free.fence()?);
    free.synchronize()?;
    let both: Fence = [passed.clone(), followed.clone()].into_iter().collect();

    assert!(free.is_ready()? && passed.is_ready()? && Fence::default().is_ready()?);
    pending(env, || held.is_ready());
    pending(env, || buffer.is_ready());
    pending(env, || followed.is_ready());
    pending(env, || both.is_ready());
    drop(hold);
    follower.synchronize()?;
    assert!(written.is_ready()? && both.is_ready()? && buffer.is_ready()? && held.is_ready()?);
    Ok(())
}

fn work_outlives_its_stream(env: &Env) -> Result<()> {
    let [home, brief] = streams(env);
    let mut buffer = filled(&home, Space::Device, 0)?;
    let hold = env.hold(&brief);
    let fence = brief.fill(&mut buffer, 5)?;
    drop(brief);
    pending(env, || fence.is_ready());
    drop(hold);
    holds_only(&home, &buffer, 5)
}

fn timestamps_measure_the_work_between_them(env: &Env) -> Result<()> {
    let ([stream], spin) = (streams(env), suite_kernel(&env.device(), kernels::SPIN)?);
    let start = stream.timestamp()?;
    // SAFETY: the kernel takes one `u64`, and touches no memory.
    let spun = unsafe { stream.launch(&spin, LaunchConfig::new(1, 1), 5_000_000_u64) }?;
    let end = stream.timestamp()?;
    let taken = end.duration_since(&start)?;
    assert!(spun.is_ready()?);
    // The kernel spins by the GPU's clock, so load cannot make it shorter. The simulator has none.
    assert!(
        env.sim().is_some() || taken >= Duration::from_millis(4),
        "{taken:?}"
    );
    assert!(taken < Duration::from_secs(4), "{taken:?}");
    assert_eq!(start.duration_since(&end)?, Duration::ZERO);
    Ok(())
}

register! {
    both: [priority_is_kept_and_clamped, timestamps_measure_the_work_between_them],
    held: [queries_and_waits_follow_the_work, work_outlives_its_stream],
}
