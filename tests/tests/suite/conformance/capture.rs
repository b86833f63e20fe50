//! What breaks a graph capture, and what does not.

use std::ptr::null_mut;

use anyhow::Result;
use cuda_copy_tests::threads::on_another_thread;
use cuda_copy_tests::{Env, register};
use cuda_sys::driver::{CUstreamCaptureMode as Mode, *};

use super::rig::*;

/// Makes `call` on another thread in `mode` during a global capture. Gives the statuses of the call
/// and of ending the capture.
fn during_capture(
    env: &Env,
    mut mode: Mode,
    call: fn(&Driver, CUevent) -> &'static str,
) -> Result<[&'static str; 2]> {
    let rig = Rig::new(env)?;
    let (stream, event, mut graph) = (rig.stream(), rig.event(), null_mut());
    let context: CUcontext = get!(rig, cuCtxGetCurrent());
    ok!(rig, cuEventRecord(event, rig.stream()));
    ok!(rig, cuEventSynchronize(event));
    ok!(
        rig,
        cuStreamBeginCapture_v2(stream, Mode::CU_STREAM_CAPTURE_MODE_GLOBAL)
    );
    let (driver, context, event): (&Driver, _, _) = (&rig, context as usize, event as usize);
    let other_thread = move || {
        ok!(driver, cuCtxSetCurrent(context as CUcontext));
        ok!(driver, cuThreadExchangeStreamCaptureMode(&mut mode));
        assert_eq!(mode, Mode::CU_STREAM_CAPTURE_MODE_GLOBAL);
        call(driver, event as CUevent)
    };
    let called = on_another_thread(other_thread);
    let ended = status!(rig, cuStreamEndCapture(stream, &mut graph));
    if !graph.is_null() {
        ok!(rig, cuGraphDestroy(graph));
    }
    Ok([called, ended])
}

const BROKEN: [&str; 2] = ["STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED"];

fn query(driver: &Driver, event: CUevent) -> &'static str {
    status!(driver, cuEventQuery(event))
}

fn another_threads_query_breaks_a_global_capture(env: &Env) -> Result<()> {
    assert_eq!(
        during_capture(env, Mode::CU_STREAM_CAPTURE_MODE_GLOBAL, query)?,
        BROKEN
    );
    Ok(())
}

fn another_threads_allocation_breaks_a_global_capture(env: &Env) -> Result<()> {
    let allocate = |driver: &Driver, _| status!(driver, cuMemAlloc_v2(&mut 0, 64));
    assert_eq!(
        during_capture(env, Mode::CU_STREAM_CAPTURE_MODE_GLOBAL, allocate)?,
        BROKEN
    );
    Ok(())
}

fn a_thread_in_relaxed_mode_leaves_a_capture_alone(env: &Env) -> Result<()> {
    assert_eq!(
        during_capture(env, Mode::CU_STREAM_CAPTURE_MODE_RELAXED, query)?,
        ["SUCCESS"; 2]
    );
    Ok(())
}

fn captured_work_does_not_run(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, block, mut graph) = (rig.stream(), rig.device(&[1_u32]), null_mut());
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    returns!(ILLEGAL_STATE, rig, cuStreamEndCapture(stream, &mut graph));
    ok!(
        rig,
        cuStreamBeginCapture_v2(stream, Mode::CU_STREAM_CAPTURE_MODE_GLOBAL)
    );
    ok!(rig, cuMemsetD32Async(block, 2, 1, stream));
    ok!(rig, cuStreamIsCapturing(stream, &mut status));
    assert_eq!(
        status,
        CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE
    );
    ok!(rig, cuStreamEndCapture(stream, &mut graph));
    ok!(rig, cuGraphDestroy(graph));
    assert_eq!(rig.read::<u32>(stream, block, 1), [1]);
    Ok(())
}

register! {
    alone: [
        another_threads_query_breaks_a_global_capture,
        another_threads_allocation_breaks_a_global_capture,
        a_thread_in_relaxed_mode_leaves_a_capture_alone,
        captured_work_does_not_run,
    ],
}
