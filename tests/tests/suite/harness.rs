//! The harness notices what it is there to notice.

use anyhow::Result;
use cuda_copy::Stream;
use cuda_copy_tests::raw::{Primary, check};
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::Sim;

fn a_held_stream_passes_no_fence(env: &Env) -> Result<()> {
    let stream = Stream::new(&env.device())?;
    let hold = env.hold(&stream);
    let fence = stream.fence()?;
    assert!(!env.is_holding() || !fence.is_ready()?);
    drop(hold);
    fence.wait()?;
    assert!(fence.is_ready()?);
    Ok(())
}

fn a_report_fails_a_test_that_returns_ok(_: &Env) -> Result<()> {
    let outcome = simulate(Sim::new(), |env| {
        let stream = Stream::new(&env.device())?;
        let _hold = env.hold(&stream);
        Primary::retain(env.libraries())?.with(|driver| {
            // SAFETY: the stream is live.
            check(unsafe { driver.cuStreamSynchronize(stream.as_raw()) })
        })
    });
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains("wait for a held stream"), "{message}");
    Ok(())
}

register! {
    held: [a_held_stream_passes_no_fence],
    sim: [a_report_fails_a_test_that_returns_ok],
}
