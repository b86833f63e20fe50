//! What a capture refuses, and what is left when one fails.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use cuda_copy::{Buffer, Error, ErrorKind, Extent, Fence, Pitch, Queue, Space, Submission};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::raw::{Primary, check};
use cuda_copy_tests::threads::block_on;
use cuda_copy_tests::{Env, kernels, register};
use cuda_sim::Profile;

use super::support::*;

#[track_caller]
fn all_refused(outcomes: impl IntoIterator<Item = Result<(), Error>>, phrases: &[&str]) {
    for (index, outcome) in outcomes.into_iter().enumerate() {
        assert!(outcome.is_err(), "call {index} succeeded");
        refused(outcome, ErrorKind::Capturing, phrases);
    }
}

/// Makes `calls` in a capture, on a buffer of ones. They must record nothing, and spoil nothing.
fn records_nothing(
    queue: &Queue,
    calls: impl FnOnce(&Queue, &mut Buffer<u32>) -> Result<()>,
) -> Result<()> {
    let mut data = queue.upload(&[1_u32; 64])?;
    let (graph, _) = queue.capture(|q| {
        calls(q, &mut data)?;
        bump(q, &mut data, 1)
    })?;
    queue.replay(&graph)?;
    assert_eq!(queue.to_vec(&data)?, [2; 64]);
    Ok(())
}

fn waits_and_reads_are_refused_and_the_capture_goes_on(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (zeros, earlier) = (queue.zeros::<u32>(64)?, queue.fence()?);
    records_nothing(&queue, |q, data| {
        let stream = q.stream();
        let calls = [
            q.read(&mut [0; 64], &*data),
            q.to_vec(&*data).map(drop),
            q.read_with(&*data, |_, _| panic!("the closure ran")),
            q.read_as(&mut [0.0_f64; 64], data.as_slice().cast::<f32>()?),
            q.read_pitched(
                &mut [0],
                Pitch::new(1),
                &*data,
                Pitch::new(1),
                Extent::new(1, 1),
            ),
            q.download(&*data).map(drop),
            q.download_many([&*data]).map(drop),
            q.edit(&mut *data, |_| ()),
            q.synchronize(),
            q.fence().map(drop),
            q.is_ready().map(drop),
            block_on(q),
            q.warm_up(),
            q.blas().warm_up(),
            stream.wait_for(&earlier),
            stream.wait_for(&Fence::default()),
            stream.timestamp().map(drop),
            stream.copy_blocking(&mut *data, &zeros),
            stream.write_blocking(&mut *data, &[0; 64]),
            stream.read_blocking(&mut [0; 64], &*data),
        ];
        all_refused(calls, &["on the original"]);
        Ok(())
    })
}

fn the_fence_of_a_captured_call_never_passes(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let mut data = queue.alloc::<u32>(4)?;
    let waits = |fence: &Fence| {
        let both = Fence::from_iter([fence.clone(), queue.fence().unwrap()]);
        let (ready, awaited) = (fence.is_ready().map(drop), block_on(fence.clone()));
        let calls = [
            fence.wait(),
            ready,
            awaited,
            both.wait(),
            queue.stream().wait_for(fence),
        ];
        all_refused(calls, &["did not run", "replay"]);
    };
    let (graph, fence) = queue.capture(|q| q.fill(&mut data, 1).inspect(waits))?;
    queue.replay(&graph)?.wait()?;
    waits(&fence);
    Ok(())
}

fn memory_that_the_host_can_view_is_refused(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let zeros = queue.zeros::<u32>(32)?;
    for space in [Space::Pinned, Space::Managed] {
        let mut host = place(&queue, space, &[0_u32; 64])?;
        records_nothing(&queue, |q, data| {
            let (head, tail) = data.as_slice_mut().split_at(32)?;
            let mixed = q.copy_many([(head, zeros.as_slice()), (tail, host.slice(..32)?)]);
            let floats = host.slice(..4)?.cast::<f32>()?.matrices(2, 2)?;
            let product = data.slice_mut(..4)?.cast::<f32>()?.matrices_mut(2, 2)?;
            let calls = [
                mixed.map(drop),
                q.gemm_batched(1.0, floats.clone(), floats, 0.0, product)
                    .map(drop),
                Buffer::<u8>::new(q.stream(), space, 1).map(drop),
                q.copy_to(space, &*data).map(drop),
                q.copy_to(Space::Device, &host).map(drop),
                q.copy(&mut *data, &host).map(drop),
                q.copy(&mut host, &*data).map(drop),
                q.fill(&mut host, 1).map(drop),
                q.write(&mut host, &[1; 64]).map(drop),
                q.write_many(&mut host, [(0, &[1])]).map(drop),
                q.copy_blocks(&mut *data, &host, 1, (0..64).zip((0..64).rev()))
                    .map(drop),
                add(q, data, &host, 0)
                    .map(drop)
                    .map_err(|it| it.downcast().unwrap()),
            ];
            all_refused(
                calls,
                &[&format!("cannot use {space} memory"), "device buffer"],
            );
            Ok(())
        })?;
        assert_eq!(queue.to_vec(&host)?, [0; 64]);
    }
    Ok(())
}

fn memory_of_a_device_without_peer_access_is_refused(_: &Env) -> Result<()> {
    on(Profile::TwoGpusNoPeerAccess, |env, sim| {
        let theirs = Queue::new(&sim.device(1)?)?.zeros::<u32>(64)?;
        records_nothing(&Queue::new(&env.device())?, |q, data| {
            all_refused(
                [q.copy(data, &theirs).map(drop)],
                &["device 1", "peer access"],
            );
            Ok(())
        })
    })
}

fn captures_and_replays_do_not_nest(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (graph, ()) = queue.capture(|_| anyhow::Ok(()))?;
    records_nothing(&queue, |q, _| {
        for queue in [q, &queue] {
            let nested = queue.capture(|_| -> Result<(), Error> { panic!("the closure ran") });
            all_refused([nested.map(drop)], &["inside another"]);
            all_refused([queue.replay(&graph).map(drop)], &["part of a capture"]);
        }
        Ok(())
    })?;
    let inside = |_: &Submission<'_>| queue.replay(&graph).map(drop);
    invalid(
        queue.stream().operation().submit(inside),
        &["inside `submit`"],
    );
    let operation = queue.stream().operation();
    invalid(
        queue.blas().submit(operation, |it, _| inside(it)),
        &["inside `submit`"],
    );
    Ok(queue.replay(&graph)?.wait()?)
}

fn a_stray_clone_of_the_capturing_queue_takes_no_work(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (empty, ()) = queue.capture(|_| anyhow::Ok(()))?;
    let try_all = |q: &Queue, data: &mut Buffer<u32>| {
        let mut floats = data
            .as_slice_mut()
            .cast::<f32>()
            .unwrap()
            .matrices_mut(2, 2)
            .unwrap();
        let (a, c) = (floats.next().unwrap(), floats.next().unwrap());
        let calls = [
            q.gemm(1.0, a.as_matrix(), a.as_matrix(), 0.0, c).map(drop),
            q.alloc::<u8>(1).map(drop),
            q.upload(&[1_u8]).map(drop),
            q.write(&mut *data, &[0; 64]).map(drop),
            q.fill(&mut *data, 0).map(drop),
        ];
        all_refused(calls, &["its own thread", "until its closure returns"]);
        let nested = q.capture(|_| Ok::<_, Error>(())).map(drop);
        all_refused([q.synchronize(), q.replay(&empty).map(drop), nested], &[]);
    };
    let mut stray = None;
    records_nothing(&queue, |q, data| {
        on_another_thread(|| try_all(q, data));
        stray = Some(q.clone());
        Ok(())
    })?;
    let stray = stray.unwrap();
    try_all(&stray, &mut queue.zeros(64)?);
    records_nothing(&queue, |_, data| {
        try_all(&stray, data);
        Ok(())
    })
}

fn a_new_buffer_is_for_its_capture_alone_until_that_ends(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (graph, mut made) = queue.capture(|q| {
        let mut made = q.upload(&[4_u32])?;
        let elsewhere = on_another_thread(|| queue.capture(|q| q.fill(&mut made, 0)).map(drop));
        let calls = [
            elsewhere,
            queue.fill(&mut made, 0).map(drop),
            queue.to_vec(&made).map(drop),
            made.is_ready().map(drop),
        ];
        all_refused(calls, &["still open"]);
        let rejected = made.into_raw().unwrap_err();
        assert_eq!(rejected.error().kind(), ErrorKind::Capturing);
        anyhow::Ok(rejected.into_inner())
    })?;
    let (second, _) = queue.capture(|q| bump(q, &mut made, 1))?;
    queue.replay(&graph)?;
    queue.replay(&second)?;
    assert_eq!(queue.to_vec(&made)?, [5]);
    Ok(())
}

fn an_error_or_a_panic_ends_the_capture_and_nothing_runs(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let live = || anyhow::Ok(env.device().pool(Space::Device).usage()?.live);
    let before = live()?;
    for panics in [false, true] {
        let (mut data, mut escaped) = (queue.zeros::<u32>(4)?, None);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            queue.capture(|q| {
                q.write(&mut data, &[1; 4])?;
                escaped = Some(q.zeros::<u32>(4)?);
                assert!(!panics, "on purpose");
                Err::<(), _>(anyhow!("on purpose"))
            })
        }));
        assert!(outcome.is_err() == panics && !outcome.is_ok_and(|it| it.is_ok()));
        assert_eq!(queue.to_vec(&data)?, [0; 4]);
        let mut escaped = escaped.unwrap();
        invalid(queue.to_vec(&escaped), &["lost", "capture"]);
        invalid(queue.capture(|q| q.fill(&mut escaped, 0)), &["lost"]);
        data.into_parts(&[1, 3])?;
    }
    assert_eq!(live()?, before);
    records_nothing(&queue, |_, _| Ok(()))
}

fn synchronizing_the_device_spoils_a_capture_and_the_error_says_so(env: &Env) -> Result<()> {
    let (queue, primary) = (
        Queue::new(&env.device())?,
        Primary::retain(env.libraries())?,
    );
    let mut data = queue.zeros::<u32>(4)?;
    let outcome = queue.capture(|q| {
        q.fill(&mut data, 1)?;
        // SAFETY: the call takes no arguments.
        let synchronize = || primary.with(|driver| check(unsafe { driver.cuCtxSynchronize() }));
        assert!(on_another_thread(synchronize).is_err());
        Ok::<_, Error>(())
    });
    refused(
        outcome,
        ErrorKind::Driver,
        &["synchronizes the whole device"],
    );
    assert_eq!(queue.to_vec(&data)?, [0; 4]);
    records_nothing(&queue, |_, _| Ok(()))
}

fn nothing_of_ours_on_another_thread_spoils_a_capture(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let (other, ()) = queue.capture(|_| anyhow::Ok(()))?;
    records_nothing(&queue, |_, _| {
        on_another_thread(|| {
            queue.replay(&other)?;
            drop(other);
            records_nothing(&queue, |_, _| Ok(()))?;
            let passing = Queue::new(queue.device())?;
            passing.warm_up()?;
            passing.blas().warm_up()?;
            drop((passing, kernels::load(queue.device())?));
            for space in SPACES {
                let pool = queue.device().pool(space);
                drop(place(&queue, space, &vec![0_u8; MIB])?);
                pool.trim()?;
                pool.set_cap(Some(pool.usage()?.live + MIB))?;
                let too_much = Buffer::<u8>::new(queue.stream(), space, 256 * MIB);
                refused(too_much, ErrorKind::OutOfMemory, &[]);
                pool.set_cap(None)?;
            }
            // Failing at just the device's size, the driver would take all of it from other tests first.
            let too_much = queue.alloc::<u8>(8 * queue.device().total_memory()?);
            refused(too_much, ErrorKind::OutOfMemory, &[]);
            Ok(())
        })
    })
}

register! {
    both: [
        waits_and_reads_are_refused_and_the_capture_goes_on,
        the_fence_of_a_captured_call_never_passes,
        memory_that_the_host_can_view_is_refused,
        captures_and_replays_do_not_nest,
        a_stray_clone_of_the_capturing_queue_takes_no_work,
        a_new_buffer_is_for_its_capture_alone_until_that_ends,
    ],
    alone: [
        an_error_or_a_panic_ends_the_capture_and_nothing_runs,
        synchronizing_the_device_spoils_a_capture_and_the_error_says_so,
        nothing_of_ours_on_another_thread_spoils_a_capture,
    ],
    sim: [memory_of_a_device_without_peer_access_is_refused],
}
