//! Devices and contexts: any thread, any order of drops, and what a scope saves.

use std::ptr::null_mut;

use anyhow::Result;
use cuda_copy_tests::expect::{invalid, pending};
use cuda_copy_tests::raw::check;
use cuda_copy_tests::threads::on_another_thread;
use cuda_copy_tests::{Env, register, simulate};
use cuda_rt::cublas::CublasHandle;
use cuda_rt::{CuDevice, CuEvent, CuMemPool, CuStream, Cudart};
use cuda_sim::{Profile, Sim};

use super::{context, download, stream, upload};

fn current(env: &Env) -> Result<usize> {
    let mut context = null_mut();
    // SAFETY: the pointer is to a live local.
    check(unsafe { env.libraries().driver()?.cuCtxGetCurrent(&mut context) })?;
    Ok(context.addr())
}

fn a_device_that_is_not_there_is_named(env: &Env) -> Result<()> {
    let (libraries, count) = (env.libraries(), CuDevice::count(&env.libraries())?);
    assert_eq!(CuDevice::get(&libraries, count - 1)?.ordinal(), count - 1);
    for ordinal in [count, 1 << 32, usize::MAX] {
        invalid(
            CuDevice::get(&libraries, ordinal),
            &[&format!("no device {ordinal}")],
        );
    }
    Ok(())
}

fn each_call_works_on_a_new_thread_and_leaves_no_context_current(env: &Env) -> Result<()> {
    fn apart<T: Send>(env: &Env, call: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_another_thread(|| {
            let value = call()?;
            assert_eq!(current(env)?, 0);
            Ok(value)
        })
    }
    let stream = apart(env, || stream(env))?;
    let memory = apart(env, || upload(&stream, &[1_u32, 2]))?;
    apart(env, || {
        // SAFETY: the word is the allocation's first, which is used in its own stream's order.
        Ok(unsafe { stream.memset_d32_async(memory.address(), 7, 1) }?)
    })?;
    assert_eq!(apart(env, || download::<u32>(&memory))?, [7, 2]);
    apart(env, || {
        drop((stream, memory));
        Ok(())
    })
}

fn calls_use_their_own_context_inside_anothers_scope(_: &Env) -> Result<()> {
    simulate(Sim::builder().profile(Profile::TwoGpus).build(), |env| {
        let (near, far) = (context(env, 0)?, context(env, 1)?);
        let (here, there) = (CuStream::new(&near)?, CuStream::new(&far)?);
        let _outer = near.enter()?;
        for stream in [&there, &here, &there] {
            assert_eq!(download::<u8>(&upload(stream, &[5_u8])?)?, [5]);
            assert_eq!(current(env)?, near.as_raw().addr());
        }
        Ok(())
    })
}

fn inside_a_scope_a_call_is_one_driver_call(env: &Env) -> Result<()> {
    let (sim, stream) = (env.expect_sim(), stream(env)?);
    let event = CuEvent::new(stream.context())?;
    let calls = || {
        let before = sim.calls();
        stream.record(&event).map(|()| sim.calls() - before)
    };
    let scope = stream.context().enter()?;
    assert_eq!(calls()?, 1);
    drop(scope);
    assert_eq!(calls()?, 6);
    Ok(())
}

fn scopes_that_are_dropped_out_of_order_leave_calls_working(_: &Env) -> Result<()> {
    simulate(Sim::builder().profile(Profile::TwoGpus).build(), |env| {
        let (near, far) = (context(env, 0)?, context(env, 1)?);
        let stream = CuStream::new(&near)?;
        drop((near.enter()?, far.enter()?));
        assert_eq!(current(env)?, 0);
        assert_eq!(download::<u8>(&upload(&stream, &[5_u8])?)?, [5]);
        Ok(())
    })
}

fn no_call_acts_on_another_device_that_was_made_current_inside_a_scope(_: &Env) -> Result<()> {
    simulate(Sim::builder().profile(Profile::TwoGpus).build(), |env| {
        let (near, far, libraries) = (context(env, 0)?, context(env, 1)?, env.libraries());
        let _taken = far.malloc(cuda_rt::Space::Device, 1 << 30)?;
        let (free, legacy, scope) = (near.memory_info()?, CuStream::legacy(&near), near.enter()?);
        let _hold = env.hold_raw(legacy.as_raw());
        // SAFETY: `far` outlives its time as the current context, which the pop below ends.
        check(unsafe { libraries.driver()?.cuCtxPushCurrent_v2(far.as_raw()) })?;
        assert_eq!(near.memory_info()?, free);
        pending(env, || legacy.query());
        // SAFETY: the pointer is to a live temporary.
        check(unsafe { libraries.driver()?.cuCtxPopCurrent_v2(&mut null_mut()) })?;
        drop(scope);
        Ok(())
    })
}

fn a_scope_is_not_taken_for_a_later_one_like_it(_: &Env) -> Result<()> {
    simulate(Sim::builder().profile(Profile::TwoGpus).build(), |env| {
        let (near, far) = (context(env, 0)?, context(env, 1)?);
        let (stream, sim) = (CuStream::new(&near)?, env.expect_sim());
        let (first, second, third, fourth) =
            (near.enter()?, near.relax()?, far.enter()?, near.relax()?);
        drop(second);
        let pushes = sim.calls_to("cuCtxPushCurrent_v2");
        stream.query()?;
        assert_eq!(sim.calls_to("cuCtxPushCurrent_v2"), pushes + 1);
        drop((fourth, third, first));
        Ok(())
    })
}

/// The simulator reports a leak, and a use of a context that was released.
fn objects_keep_their_context_whatever_the_order_of_drops(_: &Env) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..40).try_for_each(|_| {
        simulate(Sim::new(), |env| {
            let context = context(env, 0)?;
            let (stream, pool) = (CuStream::new(&context)?, CuMemPool::new(&context)?);
            let mut objects: Vec<Box<dyn Send>> = vec![
                Box::new(stream.malloc_from_pool_async(&pool, 64)?),
                Box::new(context.malloc(cuda_rt::Space::Pinned, 64)?),
                Box::new(CuEvent::new(&context)?),
                Box::new(CublasHandle::new(&context)?),
                Box::new(pool),
                Box::new(stream),
                Box::new(context),
            ];
            random.shuffle(&mut objects);
            drop(objects);
            let usage = env.expect_sim().usage();
            assert_eq!(usage.streams() + usage.events() + usage.blas_handles(), 0);
            Ok(())
        })
    })
}

fn a_handle_of_another_driver_is_refused(env: &Env) -> Result<()> {
    let (ours, sim) = (stream(env)?, Sim::new());
    let other = sim.context(0)?;
    let (theirs, event, pool) = (
        CuStream::new(&other)?,
        CuEvent::new(&other)?,
        CuMemPool::new(&other)?,
    );
    let outcomes = [
        ours.record(&event),
        ours.wait_event(&event),
        ours.malloc_from_pool_async(&pool, 4).map(drop),
        ours.malloc_async(4)?.copy_from(0, &theirs.malloc_async(4)?),
        ours.context().enable_peer_access(&other),
        pool.set_access(ours.context().device(), true),
        CuEvent::with_timing(ours.context())?
            .duration_since(&event)
            .map(drop),
        CublasHandle::new(&other)?.set_stream(&ours),
    ];
    for outcome in outcomes {
        invalid(outcome, &["different `Libraries`"]);
    }
    invalid(
        Cudart::load(&sim.libraries())?.malloc_async(4, &ours),
        &["another platform"],
    );
    Ok(())
}

register! {
    both: [
        a_device_that_is_not_there_is_named,
        each_call_works_on_a_new_thread_and_leaves_no_context_current,
        a_handle_of_another_driver_is_refused,
    ],
    sim: [
        calls_use_their_own_context_inside_anothers_scope,
        inside_a_scope_a_call_is_one_driver_call,
        scopes_that_are_dropped_out_of_order_leave_calls_working,
        no_call_acts_on_another_device_that_was_made_current_inside_a_scope,
        a_scope_is_not_taken_for_a_later_one_like_it,
        objects_keep_their_context_whatever_the_order_of_drops,
    ],
}
