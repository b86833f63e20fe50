//! When memory is short: nothing unused is the reason for a failure, and nobody waits for another
//! queue without need.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::Result;
use cuda_copy::{Buffer, ErrorKind, Queue, QueueOptions, Space, Stream};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::{Env, kernels, register, simulate};
use cuda_sim::{Profile, ReportKind, Schedule, Sim};

use super::footprint::multiply;
use super::support::*;

const KIB: usize = 1 << 10;

/// Fills the device with buffers of every size, and drops them.
fn fill_and_drop(queue: &Queue) -> Result<()> {
    let mut buffers = Vec::new();
    for len in [1 << 30, 32 * MIB, 4 * MIB, MIB] {
        buffers.extend(std::iter::from_fn(|| queue.alloc::<u8>(len).ok()));
    }
    assert!(queue.device().free_memory()? < 64 * MIB);
    Ok(())
}

fn a_device_full_of_dropped_buffers_has_room_for_the_drivers_objects(env: &Env) -> Result<()> {
    let env = env.through_cublas();
    let (device, filler) = (env.device(), Queue::new(&env.device())?);
    fill_and_drop(&filler)?;
    multiply(&Queue::new(&device)?)?;
    fill_and_drop(&filler)?;
    let queues: Vec<_> = (0..200)
        .map(|_| Queue::new(&device))
        .collect::<Result<_, _>>()?;
    fill_and_drop(&filler)?;
    kernels::load(&device)?.kernel(kernels::EMPTY)?;
    load_kernels(&filler)?;
    fill_and_drop(&filler)?;
    // SAFETY: the kernel takes nothing.
    unsafe { launch(&filler, kernels::EMPTY, ()) }?.wait()?;
    fill_and_drop(&filler)?;
    filler.stream().timestamp()?;
    fill_and_drop(&filler)?;
    queues.iter().step_by(50).try_for_each(multiply)
}

fn the_drivers_objects_find_room_on_the_simulator(_: &Env) -> Result<()> {
    for profile in [Profile::Cuda13, Profile::NoMemoryPools] {
        let sim = Sim::builder().profile(profile).device_memory(128 * MIB);
        simulate(
            sim.headroom(2 * MIB).build(),
            a_device_full_of_dropped_buffers_has_room_for_the_drivers_objects,
        )?;
    }
    Ok(())
}

fn a_product_works_with_no_room_for_a_workspace(_: &Env) -> Result<()> {
    simulate(Sim::builder().device_memory(MIB).build(), |env| {
        let env = env.through_cublas();
        let (queue, sim) = (Queue::new(&env.device())?, env.expect_sim());
        multiply(&queue)?;
        let trims = sim.calls_to("cuMemPoolTrimTo");
        (0..10).try_for_each(|_| multiply(&queue))?;
        assert_eq!(sim.calls_to("cuMemPoolTrimTo"), trims);
        assert_eq!(sim.calls_to("cublasSetWorkspace_v2"), 0);
        assert_eq!(sim.calls_to("cublasGemmEx"), 11);
        Ok(())
    })
}

fn our_own_staging_is_never_the_reason_for_running_out(env: &Env) -> Result<()> {
    let (queue, idle) = (Queue::new(&env.device())?, Queue::new(&env.device())?);
    let pinned = env.device().pool(Space::Pinned);
    pinned.set_cap(Some(64 * KIB))?;
    let values = noise::<u8>(1, 512 * KIB);
    let mut dst = queue.zeros::<u8>(values.len())?;
    let keep_every_slot = |queue: &Queue| {
        let mut small = queue.alloc::<u8>(4)?;
        // Freeing a slab would wait for the hold, so there is none to free.
        queue.synchronize()?;
        drop(Buffer::<u8>::new(queue.stream(), Space::Pinned, 64 * KIB)?);
        let _hold = env.hold(queue.stream());
        (0..4).try_for_each(|_| queue.write(&mut small, &[1; 4]).map(drop))?;
        if env.is_holding() {
            assert_eq!(pinned.usage()?.live, 64 * KIB);
        }
        anyhow::Ok(())
    };
    for keeper in [&queue, &idle] {
        keep_every_slot(keeper)?;
        queue.write(&mut dst, &values)?;
        keep_every_slot(keeper)?;
        same(&queue.to_vec(&dst)?, &values);
        keep_every_slot(keeper)?;
        queue.stream().write_blocking(&mut dst, &values)?;
        keep_every_slot(keeper)?;
        let mut found = vec![0; values.len()];
        queue.stream().read_blocking(&mut found, &dst)?;
        same(&found, &values);
        keep_every_slot(keeper)?;
        same(
            &queue.download(dst.slice(..64 * KIB)?)?.wait()?,
            &values[..64 * KIB],
        );
    }
    Ok(())
}

fn threads_share_the_little_staging_that_there_is(env: &Env) -> Result<()> {
    let (device, pinned) = (env.device(), env.device().pool(Space::Pinned));
    pinned.set_cap(Some(64 * KIB))?;
    let open = |own| match own {
        true => Queue::new(&device),
        false => Stream::new(&device).map(|stream| Queue::from_stream(&stream)),
    };
    in_parallel([true, true, false, false], |own| {
        let (queue, values) = (open(own)?, noise::<u8>(1, 512 * KIB));
        for _ in 0..20 {
            same(&queue.to_vec(&queue.upload(&values)?)?, &values);
        }
        Ok(())
    })?;
    // With no room at all, they do not wait for each other.
    let _all = Buffer::<u8>::new(&Stream::new(&device)?, Space::Pinned, 64 * KIB)?;
    in_parallel([true; 8], |own| {
        refused(
            open(own)?.upload(&[1_u8]),
            ErrorKind::OutOfMemory,
            &["64.0 KiB in use"],
        );
        Ok(())
    })
}

fn the_staging_of_a_queue_that_is_being_dropped_is_not_missed(env: &Env) -> Result<()> {
    env.device().pool(Space::Pinned).set_cap(Some(16 * KIB))?;
    in_parallel(0..6, |_| {
        for _ in 0..1500 {
            let queue = Queue::new(&env.device())?;
            assert_eq!(queue.to_vec(&queue.upload(&[7_u8])?)?, [7]);
        }
        Ok(())
    })
}

fn nobody_waits_for_staging_that_a_closure_has(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    env.device().pool(Space::Pinned).set_cap(Some(16 * KIB))?;
    queue.upload_with(16 * KIB, |_, chunk: &mut [u8]| {
        refused(
            on_another_thread(|| queue.upload(&[1_u8])),
            ErrorKind::OutOfMemory,
            &[],
        );
        chunk.fill(1);
        anyhow::Ok(())
    })?;
    Ok(())
}

/// Runs `request` while another thread keeps dropping buffers of 8 MiB that are still in use.
fn beside_a_pipeline<T>(env: &Env, request: impl FnOnce(&Stream) -> T) -> Result<T> {
    let [home, user, asker] = [(); 3].map(|()| Stream::new(&env.device()).unwrap());
    let (steps, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let pipeline = scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                user.fill(
                    Buffer::<u8>::new(&home, Space::Device, 8 * MIB)?.slice_mut(..9)?,
                    1,
                )?;
                steps.fetch_add(1, Ordering::Relaxed);
            }
            anyhow::Ok(())
        });
        until(|| steps.load(Ordering::Relaxed) > 50 || pipeline.is_finished());
        let outcome = request(&asker);
        done.store(true, Ordering::Relaxed);
        pipeline.join().unwrap().map(|()| outcome)
    })
}

fn a_pipeline_does_not_keep_a_request_from_its_answer(_: &Env) -> Result<()> {
    for profile in [Profile::Cuda13, Profile::NoMemoryPools] {
        simulate(
            Sim::builder()
                .profile(profile)
                .device_memory(256 * MIB)
                .build(),
            |env| {
                let others = cuda_copy::Platform::new(env.libraries()).device(0)?;
                let _theirs = Buffer::<u8>::new(&Stream::new(&others)?, Space::Device, 128 * MIB)?;
                let ask = |len| {
                    beside_a_pipeline(env, |on| {
                        Buffer::<u8>::new(on, Space::Device, len).map(drop)
                    })
                };
                refused(ask(130 * MIB)?, ErrorKind::OutOfMemory, &[]);
                Ok(ask(80 * MIB)??)
            },
        )?;
    }
    Ok(())
}

/// A pipeline that always has dropped buffers in flight would otherwise keep the request waiting while it runs.
fn a_pipeline_gives_way_to_a_request_that_it_has_overtaken(env: &Env) -> Result<()> {
    let [home, user, asker] = [(); 3].map(|()| Stream::new(&env.device()).unwrap());
    let (sim, pool) = (env.expect_sim(), env.device().pool(Space::Device));
    pool.set_cap(Some(100 * MIB))?;
    let step = || {
        let (mut buffer, hold) = (
            Buffer::<u8>::new(&home, Space::Device, 30 * MIB)?,
            env.hold(&user),
        );
        anyhow::Ok((user.fill(buffer.slice_mut(..1)?, 1)?, hold))
    };
    let is_waiting = || sim.usage().blocked_threads() > 0;
    let (_, first_hold) = step()?;
    std::thread::scope(|scope| {
        let request = scope.spawn(|| Buffer::<u8>::new(&asker, Space::Device, 80 * MIB));
        until(is_waiting);
        let (second, second_hold) = step()?;
        drop(first_hold);
        until(|| pool.usage().is_ok_and(|it| it.retired == 30 * MIB) && is_waiting());

        let third = scope.spawn({
            let home = &home;
            move || Buffer::<u8>::new(home, Space::Device, MIB).and_then(|_| second.is_ready())
        });
        // The request makes only queries, so these are the third step's polls.
        let entries = || sim.calls_to("cuThreadExchangeStreamCaptureMode");
        let before = entries();
        until(|| entries() > before + 500 || third.is_finished());
        drop(second_hold);
        assert!(
            third.join().unwrap()?,
            "it did not wait for the step before"
        );
        Ok(request.join().unwrap().map(drop)?)
    })
}

fn a_small_block_that_is_dropped_late_counts_for_its_whole_slab(_: &Env) -> Result<()> {
    let sim = Sim::builder().profile(Profile::NoMemoryPools);
    simulate(sim.device_memory(128 * MIB).build(), |env| {
        let [early, late, asker] = [(); 3].map(|()| Stream::new(&env.device()).unwrap());
        let (sim, new) = (env.expect_sim(), |len| {
            Buffer::<u8>::new(&asker, Space::Device, len)
        });
        // One in each of three slabs of 32 MiB.
        let pairs = [(); 3].map(|()| (new(31 * MIB).unwrap(), new(MIB).unwrap()));
        let [mut first, second, third] = pairs.map(|(_, small)| small);
        let holds = (env.hold(&early), env.hold(&late));
        early.fill(&mut first, 1)?;
        drop(first);
        std::thread::scope(|scope| {
            let request = scope.spawn(|| new(120 * MIB));
            until(|| sim.usage().blocked_threads() > 0 || request.is_finished());
            for mut small in [second, third] {
                late.fill(&mut small, 1)?;
            }
            drop(holds.0);
            until(|| sim.calls_to("cuMemFree_v2") > 0 || request.is_finished());
            drop(holds.1);
            Ok(request.join().unwrap().map(drop)?)
        })
    })
}

fn pinned_memory_that_another_device_holds_idle_is_taken_back(_: &Env) -> Result<()> {
    let sim = Sim::builder()
        .profile(Profile::TwoGpus)
        .pinned_limit(4 * MIB);
    simulate(sim.build(), |env| {
        let (near, far) = (
            Queue::new(&env.device())?,
            Queue::new(&env.platform().device(1)?)?,
        );
        // A kept slot, and a dropped buffer that is still in use.
        far.upload(&[1_u8])?;
        far.fill(
            &mut Buffer::<u8>::new(far.stream(), Space::Pinned, 2 * MIB)?,
            1,
        )?;
        same(&near.to_vec(&near.upload(&[7_u32])?)?, &[7]);
        far.upload(&[1_u8])?;
        Buffer::<u8>::new(near.stream(), Space::Pinned, 4 * MIB)?;
        Ok(())
    })
}

fn a_write_at_the_staging_cap_waits_for_whatever_passes_first(env: &Env) -> Result<()> {
    let options = QueueOptions::new().staging_cap(MIB).large_from(256 * KIB);
    let queue = options.open(&env.device())?;
    queue.warm_up()?;
    let values = noise::<u8>(1, MIB);
    let [mut first, mut rest, mut last] =
        [32 * KIB, MIB - 32 * KIB, 128 * KIB].map(|len| queue.zeros::<u8>(len).unwrap());
    queue.synchronize()?;
    let hold = env.hold(queue.stream());
    let behind_the_hold = queue.write(&mut first, &values[..32 * KIB])?;
    for _ in 0..20 {
        queue.write(&mut rest, &values[32 * KIB..])?;
    }
    queue.write(&mut last, &values[..128 * KIB])?;
    pending(env, &behind_the_hold);
    drop(hold);
    same(&queue.to_vec(&rest)?, &values[32 * KIB..]);
    same(&queue.to_vec(&last)?, &values[..128 * KIB]);
    Ok(())
}

/// There is room for one buffer of `len` bytes, and for a small one.
fn a_stalled_queue_holds_up_no_other(env: &Env, space: Space, len: usize) -> Result<()> {
    let [stalled, asker, helper] = [(); 3].map(|()| Stream::new(&env.device()).unwrap());
    let mut small = Buffer::<u8>::new(&stalled, space, 256)?;
    let mut large = Buffer::<u8>::new(&asker, space, len)?;
    asker.fill(&mut small, 0)?.wait()?;
    let hold = env.hold(&stalled);
    let behind_the_hold = stalled.fill(&mut small, 1)?;
    drop(small);
    for user in [&asker, &helper, &helper, &asker] {
        user.fill(large.slice_mut(..MIB)?, 2)?;
        drop(large);
        large = Buffer::new(&asker, space, len)?;
    }
    // The managed pool of a real GPU is not asked for more than the card has.
    if space != Space::Managed || env.sim().is_some() {
        let outcome = Buffer::<u8>::new(&asker, space, 1 << 50);
        refused(outcome, ErrorKind::OutOfMemory, &["1.0 PiB"]);
    }
    pending(env, &behind_the_hold);
    drop(hold);
    Ok(stalled.synchronize()?)
}

fn at_a_cap_a_stalled_queue_holds_up_no_other(env: &Env) -> Result<()> {
    SPACES.into_iter().try_for_each(|space| {
        env.device().pool(space).set_cap(Some(12 * MIB))?;
        a_stalled_queue_holds_up_no_other(env, space, 8 * MIB)
    })
}

fn on_a_full_machine_a_stalled_queue_holds_up_no_other(_: &Env) -> Result<()> {
    for &profile in Profile::ALL {
        for schedule in [Schedule::Late, Schedule::Random] {
            for (space, len) in [
                (Space::Device, 80 * MIB),
                (Space::Pinned, 80 * MIB),
                (Space::Managed, MIB),
            ] {
                println!("{space} memory on {profile:?}, schedule {schedule:?}");
                let sim = Sim::builder().profile(profile).schedule(schedule);
                let sim = sim.device_memory(100 * MIB).pinned_limit(100 * MIB);
                simulate(sim.build(), |env| {
                    a_stalled_queue_holds_up_no_other(env, space, len)
                })?;
            }
        }
    }
    Ok(())
}

fn on_a_full_gpu_a_stalled_queue_holds_up_no_other(env: &Env) -> Result<()> {
    a_stalled_queue_holds_up_no_other(env, Space::Device, env.device().free_memory()? / 5 * 3)
}

fn a_request_that_waits_notices_a_drop_on_another_thread(env: &Env) -> Result<()> {
    let (sim, [first, second, asker]) = (
        env.expect_sim(),
        [(); 3].map(|()| Stream::new(&env.device()).unwrap()),
    );
    env.device().pool(Space::Device).set_cap(Some(4 * MIB))?;
    let live = Buffer::<u8>::new(&asker, Space::Device, 2 * MIB)?;
    asker.synchronize()?;
    let _holds = [&first, &second].map(|stream| env.hold(stream));
    for stalled in [&first, &second] {
        stalled.fill(&mut Buffer::<u8>::new(&asker, Space::Device, MIB)?, 1)?;
    }
    let before = sim.calls_to("cuEventQuery");
    std::thread::scope(|scope| {
        let request = scope.spawn(|| Buffer::<u8>::new(&asker, Space::Device, 2 * MIB));
        until(|| sim.calls_to("cuEventQuery") > before + 100);
        drop(live);
        assert_eq!(request.join().unwrap()?.len(), 2 * MIB);
        Ok(())
    })
}

fn polling_for_work_that_the_thread_itself_holds_is_reported(_: &Env) -> Result<()> {
    let sim = Sim::builder()
        .wait_timeout(std::time::Duration::ZERO)
        .build();
    let stream = Stream::new(&sim.device(0)?)?;
    let _hold = sim.hold(&stream);
    let fence = stream.fence()?;
    while !fence.is_ready()? {}
    let kinds: Vec<_> = sim.take_reports().iter().map(|it| it.kind()).collect();
    assert_eq!(kinds, [ReportKind::HeldWait]);
    Ok(())
}

/// The library waits by polling, so the simulator has to take that for a wait.
fn each_wait_for_work_that_the_thread_itself_holds_is_reported_at_once(_: &Env) -> Result<()> {
    let waits: [fn(&Stream) -> cuda_copy::Result<()>; 2] =
        [Stream::synchronize, |stream| stream.fence()?.wait()];
    for wait in waits {
        let sim = Sim::builder()
            .wait_timeout(std::time::Duration::MAX)
            .build();
        let stream = Stream::new(&sim.device(0)?)?;
        let _hold = sim.hold(&stream);
        wait(&stream)?;
        let kinds: Vec<_> = sim.take_reports().iter().map(|it| it.kind()).collect();
        assert_eq!(kinds, [ReportKind::HeldWait]);
        assert!(sim.calls_to("cuEventQuery") >= 1000);
    }
    Ok(())
}

fn a_write_under_the_staging_cap_does_not_block(env: &Env) -> Result<()> {
    let queue = QueueOptions::new()
        .staging_cap(512 * MIB)
        .open(&env.device())?;
    queue.warm_up()?;
    let (values, mut dst) = (vec![7_u8; 160 * MIB], queue.alloc::<u8>(160 * MIB)?);
    let hold = hold_buffer(env, &mut dst)?;
    pending(env, &queue.write(&mut dst, &values)?);
    drop(hold);
    same(&queue.to_vec(dst.slice(159 * MIB..)?)?, &values[..MIB]);
    Ok(())
}

fn any_number_of_small_buffers_may_be_dropped_in_flight(env: &Env) -> Result<()> {
    let [home, user] = [(); 2].map(|()| Stream::new(&env.device()).unwrap());
    let _hold = env.hold(&user);
    for space in SPACES {
        for _ in 0..50 {
            let buffers = (0..100).map(|_| Buffer::<u8>::new(&home, space, 8));
            let (buffers, mut operation) =
                (buffers.collect::<Result<Vec<_>, _>>()?, user.operation());
            buffers
                .iter()
                .try_for_each(|it| operation.read(it).map(drop))?;
            operation.submit(|_| anyhow::Ok(()))?;
        }
    }
    Ok(home.synchronize()?)
}

register! {
    held: [
        our_own_staging_is_never_the_reason_for_running_out,
        a_write_at_the_staging_cap_waits_for_whatever_passes_first,
        at_a_cap_a_stalled_queue_holds_up_no_other,
        a_write_under_the_staging_cap_does_not_block,
    ],
    alone: [threads_share_the_little_staging_that_there_is,
        the_staging_of_a_queue_that_is_being_dropped_is_not_missed, nobody_waits_for_staging_that_a_closure_has],
    sim: [
        a_pipeline_does_not_keep_a_request_from_its_answer,
        a_pipeline_gives_way_to_a_request_that_it_has_overtaken,
        a_small_block_that_is_dropped_late_counts_for_its_whole_slab,
        the_drivers_objects_find_room_on_the_simulator,
        a_product_works_with_no_room_for_a_workspace,
        pinned_memory_that_another_device_holds_idle_is_taken_back,
        on_a_full_machine_a_stalled_queue_holds_up_no_other,
        a_request_that_waits_notices_a_drop_on_another_thread,
        polling_for_work_that_the_thread_itself_holds_is_reported,
        each_wait_for_work_that_the_thread_itself_holds_is_reported_at_once,
        any_number_of_small_buffers_may_be_dropped_in_flight,
    ],
    huge: [
        a_device_full_of_dropped_buffers_has_room_for_the_drivers_objects,
        on_a_full_gpu_a_stalled_queue_holds_up_no_other,
    ],
}
