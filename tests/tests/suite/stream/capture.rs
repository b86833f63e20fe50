//! Living beside another library's graph capture.

use std::ptr::null_mut;

use anyhow::{Context, Result};
use cuda_copy::{Buffer, ErrorKind, Queue, Space, Stream};
use cuda_copy_tests::raw::{Primary, check};
use cuda_copy_tests::{Env, kernels, register};
use cuda_sys::driver::CUstreamCaptureMode as Mode;

use super::support::*;

/// Runs `body` while `stream` is captured in the strictest mode. Fails if that spoils the capture.
fn while_capturing(env: &Env, stream: &Stream, body: impl FnOnce() -> Result<()>) -> Result<()> {
    Primary::retain(env.libraries())?.with(|driver| {
        let (raw, mut graph, mut mode) = (
            stream.as_raw(),
            null_mut(),
            Mode::CU_STREAM_CAPTURE_MODE_GLOBAL,
        );
        // SAFETY: the stream is alive, and the pointers are to locals.
        unsafe {
            check(driver.cuStreamBeginCapture_v2(raw, mode))?;
            let outcome = body();
            let ended = check(driver.cuStreamEndCapture(raw, &mut graph));
            outcome?;
            ended.context("the capture was spoilt")?;
            check(driver.cuGraphDestroy(graph))?;
            check(driver.cuThreadExchangeStreamCaptureMode(&mut mode))?;
        }
        assert_eq!(
            mode,
            Mode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            "the thread's mode is as it was"
        );
        Ok(())
    })
}

fn work_on_a_captured_stream_is_refused_and_the_capture_survives(env: &Env) -> Result<()> {
    let (foreign, [ours, other]) = (ForeignStream::new(env)?, streams(env));
    let kernel = suite_kernel(&env.device(), kernels::ADD_U32)?;
    // SAFETY: `foreign` outlives the loop.
    for stream in [ours, unsafe { foreign.adopt(env) }?] {
        let (mut dst, src) = (
            filled(&stream, Space::Device, 1)?,
            filled(&stream, Space::Pinned, 2)?,
        );
        let (dropped, queue) = (
            filled(&stream, Space::Device, 3)?,
            Queue::from_stream(&stream),
        );
        queue.blas().warm_up()?;
        let (graph, ()) = stream.capture(|_| anyhow::Ok(()))?;
        let elsewhere = other.fence()?;
        // This leaves a spare block, which needs no driver call.
        drop(Buffer::<u8>::new(&stream, Space::Device, 64)?);
        while_capturing(env, &stream, || {
            let (input, output) = (
                src.slice(..4)?.cast::<f32>()?.matrix(2, 2)?,
                dst.slice_mut(..4)?.cast::<f32>()?,
            );
            let outcomes = [
                queue
                    .gemm(1.0, input, input, 0.0, output.matrix_mut(2, 2)?)
                    .map(drop),
                stream.fill(&mut dst, 0).map(drop),
                stream.copy(&mut dst, &src).map(drop),
                stream.write_blocking(dst.slice_mut(..1)?, &[0]),
                add(&stream, &kernel, &mut dst, &src, 0).map(drop),
                Buffer::<u8>::new(&stream, Space::Device, MIB + 256).map(drop),
                Buffer::<u8>::new(&stream, Space::Device, 64).map(drop),
                stream
                    .capture(|_| panic!("the closure ran"))
                    .map(|(_, ())| ()),
                stream.replay(&graph).map(drop),
                stream
                    .operation()
                    .submit(|_| -> cuda_copy::Result<()> { panic!("the closure ran") })
                    .map(drop),
                stream.wait_for(&elsewhere),
                stream.timestamp().map(drop),
                stream.is_ready().map(drop),
                stream.synchronize(),
            ];
            for outcome in outcomes {
                refused(
                    outcome,
                    ErrorKind::Capturing,
                    &["captured into a graph", "end the capture"],
                );
            }
            drop(dropped);
            Ok(())
        })?;
        holds_only(&stream, &dst, 1)?;
        queue.blas().warm_up()?;
        stream.synchronize()?;
    }
    Ok(())
}

fn our_work_on_other_streams_spoils_no_capture(env: &Env) -> Result<()> {
    let [captured, stream, other] = streams(env);
    let work = || {
        for space in SPACES {
            // Larger than what the pool has, unless another test has grown it.
            let mut buffer = Buffer::<u32>::new(&stream, space, 3 * WORDS)?;
            let fence = other.fill(&mut buffer, 1)?;
            while !fence.is_ready()? || !other.is_ready()? {}
            block_on(other.fill(&mut buffer, 2)?)?;
            holds_only(&stream, buffer.slice(..9)?, 2)?;
            other.fill(&mut buffer, 3)?;
            drop(buffer);
            other.synchronize()?;
            drop(kernels::load(stream.device())?);
            stream.device().pool(space).trim()?;
        }
        let (graph, _) = other.capture(|it| Buffer::<u32>::zeros(it, Space::Device, 9))?;
        stream.replay(&graph)?;
        anyhow::Ok(())
    };
    while_capturing(env, &captured, || on_another_thread(work))?;
    while_capturing(env, &captured, work)
}

fn the_legacy_stream_is_refused_while_a_blocking_one_is_captured(env: &Env) -> Result<()> {
    // SAFETY: the legacy stream is always there.
    let legacy = unsafe { Stream::from_raw(&env.device(), null_mut()) }?;
    let (primary, mut raw) = (Primary::retain(env.libraries())?, null_mut());
    // SAFETY: the pointer is to a local.
    primary.with(|driver| check(unsafe { driver.cuStreamCreate(&mut raw, 0) }))?;
    // SAFETY: the stream is destroyed after its last use.
    let blocking = unsafe { Stream::from_raw(&env.device(), raw) }?;
    let mut data = filled(&legacy, Space::Device, 1)?;
    while_capturing(env, &blocking, || {
        refused(legacy.fill(&mut data, 2), ErrorKind::Capturing, &[]);
        refused(
            Buffer::<u8>::new(&legacy, Space::Device, 1),
            ErrorKind::Capturing,
            &[],
        );
        Ok(())
    })?;
    // SAFETY: nothing uses the stream any more.
    primary.with(|driver| check(unsafe { driver.cuStreamDestroy_v2(raw) }))?;
    holds_only(&legacy, &data, 1)
}

fn a_closure_that_leaves_a_capture_open_loses_its_buffers(env: &Env) -> Result<()> {
    env.sim().inspect(|sim| sim.allow_leaks());
    let ([stream, other], primary) = (streams(env), Primary::retain(env.libraries())?);
    let (mut written, read) = (
        filled(&stream, Space::Device, 1)?,
        filled(&stream, Space::Pinned, 2)?,
    );
    let mut operation = stream.operation();
    _ = (operation.write(&mut written)?, operation.read(&read)?);
    let mode = Mode::CU_STREAM_CAPTURE_MODE_RELAXED;
    let outcome = operation.submit(|it| {
        // SAFETY: the stream is alive.
        check(unsafe { primary.driver().cuStreamBeginCapture_v2(it.as_raw(), mode) }).unwrap();
        cuda_copy::Result::<()>::Ok(())
    });
    invalid(outcome, &["end the capture"]);
    primary.with(|driver| {
        let mut graph = null_mut();
        // SAFETY: the stream is alive, and the pointer is to a local.
        unsafe {
            check(driver.cuStreamEndCapture(stream.as_raw(), &mut graph))?;
            check(driver.cuGraphDestroy(graph))
        }
    })?;
    for stream in [&stream, &other] {
        invalid(stream.fill(&mut written, 0), &["lost"]);
    }
    invalid(read.view(), &["lost"]);
    Ok(stream.synchronize()?)
}

register! {
    both: [work_on_a_captured_stream_is_refused_and_the_capture_survives],
    alone: [
        our_work_on_other_streams_spoils_no_capture,
        the_legacy_stream_is_refused_while_a_blocking_one_is_captured,
        a_closure_that_leaves_a_capture_open_loses_its_buffers,
    ],
}
