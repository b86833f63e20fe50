//! Work that fails, closures that fail, and devices that fault.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use anyhow::{Result, bail};
use cuda_copy::{Buffer, ErrorKind, LaunchConfig, Space, Stream};
use cuda_copy_tests::raw::check;
use cuda_copy_tests::{Env, kernels, register};
use cuda_sim::Failure;

use super::support::*;

fn a_fence_is_stamped_when_the_closure_fails_or_panics(env: &Env) -> Result<()> {
    let ([stream, reader], libraries) = (streams(env), env.libraries());
    for panics in [false, true] {
        let mut buffer = filled(&stream, Space::Device, 0)?;
        let hold = env.hold(&stream);
        let mut operation = stream.operation();
        let start = operation.write(&mut buffer)?;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            operation.submit(|submission| {
                // SAFETY: the operation writes these words, and the work goes on its stream.
                check(unsafe {
                    libraries
                        .driver()?
                        .cuMemsetD32Async(start, 1, WORDS, submission.as_raw())
                })?;
                if panics {
                    resume_unwind(Box::new(()));
                }
                bail!("halfway")
            })
        }));
        let message = outcome.ok().map(|result| result.unwrap_err().to_string());
        assert_eq!(message.as_deref(), (!panics).then_some("halfway"));
        pending(env, || buffer.is_ready());
        drop(hold);
        holds_only(&reader, &buffer, 1)?;
    }
    Ok(())
}

fn a_buffer_whose_work_cannot_be_fenced_is_lost_and_leaks(_: &Env) -> Result<()> {
    on_every_profile(|env| {
        let [stream] = streams(env);
        for space in SPACES {
            let (mut lost, mut other) = (
                filled(&stream, space, 0)?,
                filled(&stream, Space::Device, 0)?,
            );
            let start = address(&stream, &lost)?;
            env.expect_sim().inject(Failure::next("cuEventRecord"));
            refused(
                stream.fill(&mut lost, 1),
                ErrorKind::Driver,
                &["cuEventRecord"],
            );

            let phrases = &["the buffer is lost", "cuEventRecord"];
            refused(lost.is_ready(), ErrorKind::Driver, phrases);
            refused(stream.copy(&mut other, &lost), ErrorKind::Driver, phrases);
            if space == Space::Pinned {
                refused(lost.view(), ErrorKind::Driver, phrases);
            }
            drop((lost, other));
            stream.synchronize()?;
            let next = filled(&stream, space, 2)?;
            assert_ne!(address(&stream, &next)?, start);
            holds_only(&stream, &next, 2)?;
        }
        stream.synchronize()?;
        env.device().pool(Space::Device).trim()?;
        assert!(env.expect_sim().usage().live_bytes(Space::Device) >= MIB);
        Ok(())
    })
}

fn a_failed_query_or_wait_passes_no_fence(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let (mut buffer, _neighbour) = (
        filled(&stream, Space::Pinned, 0)?,
        filled(&stream, Space::Pinned, 0)?,
    );
    let (start, hold) = (address(&stream, &buffer)?, env.hold(&stream));
    let fence = stream.fill(&mut buffer, 1)?;
    for call in ["cuEventQuery", "cuEventSynchronize", "cuStreamSynchronize"] {
        env.expect_sim().inject(Failure::every(call));
    }
    refused(fence.is_ready(), ErrorKind::Driver, &["cuEventQuery"]);
    refused(fence.wait(), ErrorKind::Driver, &["cuEventSynchronize"]);
    refused(buffer.view(), ErrorKind::Driver, &["cuEventSynchronize"]);
    refused(
        stream.synchronize(),
        ErrorKind::Driver,
        &["cuEventSynchronize"],
    );
    env.expect_sim().inject(Failure::every("cuStreamQuery"));
    refused(
        stream.synchronize(),
        ErrorKind::Driver,
        &["cuStreamSynchronize"],
    );
    drop(buffer);
    assert_ne!(
        address(&stream, &Buffer::<u32>::new(&stream, Space::Pinned, WORDS)?)?,
        start
    );
    env.expect_sim().clear_failures();
    pending(env, || fence.is_ready());
    drop(hold);
    Ok(fence.wait()?)
}

fn after_a_fault_every_wait_fails_and_every_drop_is_quiet(env: &Env) -> Result<()> {
    let ([stream, other], fault) = (streams(env), suite_kernel(&env.device(), kernels::FAULT)?);
    let [mut device, mut pinned, managed] = SPACES.map(|space| filled(&stream, space, 0).unwrap());
    cuda_copy::Queue::from_stream(&stream).blas().warm_up()?;
    let (earlier, mut later) = (stream.fence()?, filled(&stream, Space::Pinned, 0)?);
    earlier.wait()?;
    // Without the batch call, a copy on the host is a host function, which a fault skips.
    env.device().allow_batch_copy(false);

    // Looking a kernel up loads it, and the copies have run once, so nothing waits for the hold.
    stream.copy(&mut pinned, &device)?;
    stream.copy_blocking(&mut later, &pinned)?;
    let hold = env.hold(&stream);
    // SAFETY: the kernel's one store is to an unmapped page.
    unsafe { stream.launch(&fault, LaunchConfig::new(1, 1), ()) }?;
    stream.copy(&mut pinned, &device)?;
    let fence = stream.copy(&mut later, &pinned)?;
    drop(hold);

    let outcomes = [
        block_on(fence.clone()),
        fence.wait(),
        fence.is_ready().map(drop),
        later.view().map(drop),
        stream.synchronize(),
        other.fill(&mut device, 1).map(drop),
        other.read_blocking(&mut [0], managed.slice(..1)?),
        Buffer::<u8>::zeros(&other, Space::Device, 3 * MIB).map(drop),
        Stream::new(&env.device()).and_then(|stream| stream.synchronize()),
    ];
    for outcome in outcomes {
        let error = refused(
            outcome,
            ErrorKind::Driver,
            &["CUDA_ERROR_ILLEGAL_ADDRESS", "has faulted"],
        );
        assert_eq!(error.code(), Some(700));
    }
    assert!(earlier.is_ready()?);
    Ok(())
}

fn a_fault_wakes_a_future_that_is_already_waiting(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let _hold = env.hold(&stream);
    let mut future = stream.fence()?.into_future();
    let outcome = block_on(std::future::poll_fn(|context| {
        let polled = std::pin::Pin::new(&mut future).poll(context);
        env.expect_sim().fault();
        polled
    }));
    assert_eq!(outcome.unwrap_err().code(), Some(700));
    Ok(())
}

register! {
    held: [a_fence_is_stamped_when_the_closure_fails_or_panics],
    alone: [after_a_fault_every_wait_fails_and_every_drop_is_quiet],
    sim: [
        a_buffer_whose_work_cannot_be_fenced_is_lost_and_leaks,
        a_failed_query_or_wait_passes_no_fence,
        a_fault_wakes_a_future_that_is_already_waiting,
    ],
}
