//! Ordering streams by events, values and host functions.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::Result;
use cuda_copy_tests::expect::{pending, same};
use cuda_copy_tests::{Env, register};
use cuda_rt::{CuEvent, CuStream, Space};
use cuda_sim::Failure;

use super::{BYTES, WORDS, download, stream, upload};

fn events_let_another_stream_use_stream_ordered_memory(env: &Env) -> Result<()> {
    let (owner, user) = (stream(env)?, stream(env)?);
    let (dst, event) = (
        upload(&user, &vec![0_u32; WORDS])?,
        CuEvent::new(owner.context())?,
    );
    assert!(event.query()?);
    let hold = env.hold_raw(owner.as_raw());
    let src = owner.malloc_async(BYTES)?;
    // SAFETY: one wait orders the copy behind the allocation and the fill, and the other the free behind the copy.
    unsafe {
        owner.memset_d32_async(src.address(), 4, WORDS)?;
        owner.record(&event)?;
        user.wait_event(&event)?;
        user.memcpy_async(dst.address(), src.address(), BYTES)?;
        user.record(&event)?;
        owner.wait_event(&event)?;
    }
    drop(src);
    pending(env, || event.query());
    drop(hold);
    event.synchronize()?;
    assert!(user.query()?);
    same(&download(&dst)?, &vec![4_u32; WORDS]);
    Ok(())
}

fn a_stream_waits_for_a_value_that_another_writes(env: &Env) -> Result<()> {
    let (writer, waiter) = (stream(env)?, stream(env)?);
    let mut word = writer.context().malloc(Space::Pinned, 4)?;
    word.write(0, &[u32::MAX])?;
    let hold = env.hold_raw(writer.as_raw());
    // SAFETY: the word outlives the waits for both streams.
    unsafe {
        writer.write_value(word.address(), 1)?;
        waiter.wait_value(word.address(), 0)?;
    }
    pending(env, || waiter.query());
    drop(hold);
    waiter.synchronize()?;
    writer.synchronize()?;
    assert_eq!(download::<u32>(&word)?, [1]);
    Ok(())
}

fn a_host_function_runs_once_and_is_dropped_if_it_is_refused(env: &Env) -> Result<()> {
    let (stream, runs) = (stream(env)?, Arc::new(AtomicU32::new(0)));
    let launch = || {
        let runs = runs.clone();
        // SAFETY: the function makes no CUDA call, and no other thread has the stream.
        unsafe { stream.launch_host_function(move || _ = runs.fetch_add(1, SeqCst)) }
    };
    launch()?;
    if let Some(sim) = env.sim() {
        sim.inject(Failure::next("cuLaunchHostFunc"));
        assert_eq!(launch().unwrap_err().call(), Some("cuLaunchHostFunc"));
    }
    stream.synchronize()?;
    assert_eq!((runs.load(SeqCst), Arc::strong_count(&runs)), (1, 1));
    Ok(())
}

fn only_events_with_timing_give_a_duration(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let (memory, context) = (stream.malloc_async(BYTES)?, stream.context());
    let [start, end, untimed] = [
        CuEvent::with_timing(context)?,
        CuEvent::with_timing(context)?,
        CuEvent::new(context)?,
    ];
    stream.record(&start)?;
    // SAFETY: these are the allocation's bytes, in its own stream's order.
    unsafe { stream.memset_d8_async(memory.address(), 0, BYTES) }?;
    stream.record(&end)?;
    stream.record(&untimed)?;
    stream.synchronize()?;
    assert!(end.duration_since(&start)? > Duration::ZERO);
    assert_eq!(start.duration_since(&end)?, Duration::ZERO);
    assert_eq!(
        untimed.duration_since(&start).unwrap_err().call(),
        Some("cuEventElapsedTime")
    );
    Ok(())
}

fn a_wrapped_stream_is_the_same_stream_and_is_not_destroyed(env: &Env) -> Result<()> {
    let plain = stream(env)?;
    let urgent = CuStream::with_priority(plain.context(), i32::from(i8::MIN))?;
    // SAFETY: `urgent` outlives it.
    let wrapped = unsafe { CuStream::from_raw(plain.context(), urgent.as_raw()) };
    assert!(wrapped.is_in_its_context()? && !wrapped.is_legacy());
    assert!(wrapped.id()? == urgent.id()? && wrapped.id()? != plain.id()?);
    assert!(wrapped.priority()? < plain.priority()?);
    drop(wrapped);
    assert_eq!(download::<u8>(&upload(&urgent, &[1_u8])?)?, [1]);
    assert_eq!(
        download::<u8>(&upload(&CuStream::legacy(plain.context()), &[2_u8])?)?,
        [2]
    );
    Ok(())
}

register! {
    both: [
        a_host_function_runs_once_and_is_dropped_if_it_is_refused,
        only_events_with_timing_give_a_duration,
        a_wrapped_stream_is_the_same_stream_and_is_not_destroyed,
    ],
    held: [events_let_another_stream_use_stream_ordered_memory, a_stream_waits_for_a_value_that_another_writes],
}
