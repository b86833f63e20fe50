//! Threads, the current context, and tearing down.

use std::any::Any;
use std::ptr::null_mut;

use anyhow::Result;
use cuda_copy::{Buffer, Queue, Space, Stream};
use cuda_copy_tests::raw::check;
use cuda_copy_tests::{Env, kernels, register, simulate};
use cuda_sim::{Profile, Sim};
use cuda_sys::driver::CUcontext;

use super::support::*;

fn current_context(env: &Env) -> Result<CUcontext> {
    let mut context = null_mut();
    // SAFETY: the pointer is to a local.
    check(unsafe { env.libraries().driver()?.cuCtxGetCurrent(&mut context) })?;
    Ok(context)
}

fn each_step_may_run_on_a_thread_of_its_own(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    fn step<T: Send>(env: &Env, body: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_another_thread(|| {
            let made = body()?;
            assert!(current_context(env)?.is_null());
            Ok(made)
        })
    }
    let (stream, mut a, mut c) = step(env, || {
        let [stream] = streams(env);
        let [a, c] = [(); 2].map(|()| Buffer::<f32>::new(&stream, Space::Device, WORDS));
        Ok((stream, a?, c?))
    })?;
    step(env, || {
        Ok(stream.write_blocking(a.slice_mut(..4)?, &[1.0, 2.0, 3.0, 4.0])?)
    })?;
    let input = a.slice(..4)?.matrix(2, 2)?;
    step(env, || {
        Ok(Queue::from_stream(&stream).gemm(
            1.0,
            input,
            input,
            0.0,
            c.slice_mut(..4)?.matrix_mut(2, 2)?,
        )?)
    })?;
    step(env, || {
        holds(&stream, c.slice(..4)?, &[7.0, 10.0, 15.0, 22.0])
    })?;
    step(env, move || {
        drop((stream, a, c));
        Ok(())
    })
}

/// With one GPU, the caller's context alternates with that GPU's primary one alone.
fn the_callers_context_stays_current(env: &Env) -> Result<()> {
    let (libraries, count, mut callers) = (
        env.libraries(),
        env.platform().device_count()?.min(2),
        null_mut(),
    );
    let driver = libraries.driver()?;
    // SAFETY: the pointer is to a local, and device 0 exists.
    check(unsafe { driver.cuCtxCreate_v2(&mut callers, 0, 0) })?;
    let undisturbed = || current_context(env).map(|current| assert_eq!(current, callers));

    let mut left: Vec<Box<dyn Any>> = Vec::new();
    for turn in 0..4 {
        let device = env.platform().device(turn % count)?;
        let (stream, kernel) = (
            Stream::new(&device)?,
            suite_kernel(&device, kernels::ADD_U32)?,
        );
        undisturbed()?;
        let (src, mut dst) = (
            filled(&stream, SPACES[turn % 3], 1)?,
            filled(&stream, Space::Device, 0)?,
        );
        add(&stream, &kernel, &mut dst, &src, 1)?;
        Queue::from_stream(&stream).blas().warm_up()?;
        assert!(device.free_memory()? > 0 && stream.fill(&mut dst.split_off(9)?, 0).is_ok());
        undisturbed()?;
        for earlier in left.drain(..) {
            drop(earlier);
            undisturbed()?;
        }
        holds_only(&stream, &dst, 2)?;
        left = vec![
            Box::new(stream.timestamp()?),
            Box::new(stream),
            Box::new(kernel),
            Box::new(src),
            Box::new(dst),
        ];
    }
    drop(left);
    undisturbed()?;
    // SAFETY: the context is ours, and nothing was made in it.
    check(unsafe { driver.cuCtxDestroy_v2(callers) })
}

fn calls_and_drops_alternate_between_two_devices(_: &Env) -> Result<()> {
    on_profile(
        Profile::TwoGpusNoPeerAccess,
        the_callers_context_stays_current,
    )
}

const ORDERS: usize = 5 * 4 * 3 * 2;

/// Drops five kinds of thing with work in flight, in the order that has this number.
fn drop_in_order(env: &Env, mut order: usize) -> Result<()> {
    let device = env.platform().device(0)?;
    let (stream, queue) = (Stream::new(&device)?, Queue::new(&device)?);
    let (on_stream, a) = (
        Queue::from_stream(&stream),
        queue.upload(&vec![1.0_f32; WORDS])?,
    );
    let (mut c, mut host) = (
        Buffer::<f32>::new(&stream, Space::Device, 4)?,
        Buffer::new(&stream, Space::Pinned, 4)?,
    );
    let input = a.slice(..4)?.matrix(2, 2)?;
    on_stream.gemm_fused(
        1.0,
        input,
        input,
        0.0,
        c.matrix_mut(2, 2)?,
        cuda_copy::Fusion::new(),
    )?;
    queue.copy(&mut host, &c)?;
    let fence = host.fence()?;

    let mut things: Vec<Box<dyn Any>> = vec![
        Box::new(device),
        Box::new(stream),
        Box::new(queue),
        Box::new(on_stream),
        Box::new((a, c, host)),
    ];
    for left in (1..=things.len()).rev() {
        things.remove(order % left);
        order /= left;
    }
    fence.wait()?;
    assert!(fence.is_ready()?);
    Ok(())
}

fn any_order_of_drops_is_clean(env: &Env) -> Result<()> {
    // A machine for each order, whose teardown is then judged for leaks.
    (0..ORDERS).try_for_each(|order| match env.sim() {
        Some(_) => {
            let machine = Sim::builder().profile(Profile::ALL[order % Profile::ALL.len()]);
            simulate(machine.build(), |env| drop_in_order(env, order))
        }
        None => drop_in_order(env, order),
    })
}

fn tearing_a_device_down_waits_for_its_dropped_buffers(_: &Env) -> Result<()> {
    on_every_profile(|env| {
        for space in SPACES {
            let device = env.platform().device(0)?;
            let (home, user) = (Stream::new(&device)?, Stream::new(&device)?);
            let mut buffer = filled(&home, space, 0)?;
            let hold = env.hold(&user).allow_waits();
            let fence = user.fill(&mut buffer, 1)?;
            let machine = env.expect_sim();
            std::thread::scope(|scope| {
                let teardown = scope.spawn(move || drop((buffer, home, user, device)));
                while machine.usage().blocked_threads() == 0 && !teardown.is_finished() {
                    std::thread::yield_now();
                }
                assert!(!teardown.is_finished());
                drop(hold);
            });
            assert!(fence.is_ready()?);
        }
        Ok(())
    })
}

register! {
    both: [each_step_may_run_on_a_thread_of_its_own, any_order_of_drops_is_clean],
    alone: [the_callers_context_stays_current],
    sim: [
        tearing_a_device_down_waits_for_its_dropped_buffers,
        calls_and_drops_alternate_between_two_devices,
    ],
}
