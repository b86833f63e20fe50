//! Sharing streams and memory with cudarc in one process.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use anyhow::{Result, bail};
use cuda_copy::cudarc::{borrow, borrow_mut, lend, lend_mut};
use cuda_copy::raw::check;
use cuda_copy::{Buffer, ErrorKind, Space, Stream};
use cuda_copy_tests::{Env, kernels, register};
use cuda_sim::{Failure, Profile, ReportKind, Sim};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};

use super::cudarc_driver::with_context;
use super::warm_queue;
use crate::lost_waits::{Noise, Outcome, Race, beside, beside_raw};
use crate::queue::support::on;
use crate::stream::support::*;

type Theirs = Arc<CudaStream>;

/// Runs `body` on each kind of stream, with cudarc's event tracking on and then off. It also gets a
/// stream for work whose order cudarc itself keeps: another one, where it tracks.
fn on_each_stream(env: &Env, body: impl Fn(&Theirs, &Theirs) -> Result<()> + Sync) -> Result<()> {
    // SAFETY: the legacy stream always exists. The first adoption would wait for a held stream.
    unsafe { Stream::from_raw(&env.device(), std::ptr::null_mut()) }?;
    [true, false].into_iter().try_for_each(|tracks| {
        with_context(env, |context| {
            if !tracks {
                // SAFETY: all work is then on one stream.
                unsafe { context.disable_event_tracking() };
            }
            let other = context.new_stream()?;
            for theirs in [
                context.new_stream()?,
                context.default_stream(),
                context.per_thread_stream(),
            ] {
                body(&theirs, if tracks { &other } else { &theirs })?;
                theirs.synchronize()?;
            }
            Ok(())
        })
    })
}

fn fetch(stream: &Theirs, memory: &impl DevicePtr<u32>) -> Result<Vec<u32>> {
    let found = stream.clone_dtoh(memory)?;
    stream.synchronize()?;
    Ok(found)
}

/// Whether a borrow waits for the device, so that no stream may be held.
fn borrows_block(theirs: &Theirs) -> bool {
    theirs.context().is_managing_stream_synchronization()
}

fn a_borrow_follows_cudarcs_work(env: &Env) -> Result<()> {
    let (queue, device) = (warm_queue(env)?, env.device());
    on_each_stream(env, |theirs, worker| {
        let (ones, twos) = (
            theirs.clone_htod(&vec![1_u32; WORDS])?,
            theirs.clone_htod(&vec![2; WORDS])?,
        );
        let [mut src, mut dst, mut seen] = [(); 3].map(|()| ones.clone());
        theirs.synchronize()?;
        let hold = (!borrows_block(theirs)).then(|| env.hold_raw(worker.cu_stream().cast()));
        worker.memcpy_dtod(&twos, &mut src)?;
        let download = borrow(&device, &src.slice(1..), |it| queue.download(it))?;
        drop(src);
        worker.memcpy_dtod(&dst, &mut seen)?;
        let written = borrow_mut(&device, &mut dst.as_view_mut(), |it| {
            queue.write(it, &words(WORDS, 3))
        })?;
        if hold.is_some() {
            pending(env, || written.is_ready());
            pending(env, || download.is_ready());
        }
        drop(hold);
        assert!(*download.wait()? == vec![2; WORDS - 1]);
        assert!(fetch(worker, &seen)? == vec![1; WORDS] && fetch(worker, &dst)? == words(WORDS, 3));
        Ok(())
    })
}

fn cudarcs_work_and_drop_follow_a_borrow(env: &Env) -> Result<()> {
    let ([ours], device) = (streams(env), env.device());
    on_each_stream(env, |theirs, worker| {
        let mut src = theirs.clone_htod(&vec![1_u32; WORDS])?;
        let (mut dst, mut copy) = (src.clone(), filled(&ours, Space::Device, 0)?);
        let hold = (!borrows_block(theirs)).then(|| env.hold(&ours));
        borrow(&device, &src, |it| ours.copy(&mut copy, it))?;
        borrow_mut(&device, &mut dst, |it| ours.fill(it, 2))?;
        worker.memset_zeros(&mut src)?;
        drop(src);
        let seen = worker.clone_dtod(&dst)?;
        drop((dst, hold));
        assert!(fetch(worker, &seen)? == vec![2; WORDS]);
        holds_only(&ours, &copy, 1)
    })
}

/// cudarc forgets every reader but the last, so this write waits for no earlier one.
fn read_and_overwrite(stream: &Theirs, memory: &mut CudaSlice<u32>) -> Result<()> {
    stream.clone_dtod(memory)?;
    stream.memset_zeros(memory)?;
    Ok(stream.synchronize()?)
}

fn no_write_overtakes_a_borrow_even_if_it_fails_or_panics(env: &Env) -> Result<()> {
    let ([ours], device) = (streams(env), env.device());
    let endings: [fn() -> Result<()>; 3] = [
        || Ok(()),
        || bail!("on purpose"),
        || resume_unwind(Box::new(())),
    ];
    on_each_stream(env, |theirs, worker| {
        for (ending, expected) in endings.iter().zip([Some(true), Some(false), None]) {
            let mut src = theirs.clone_htod(&vec![1_u32; WORDS])?;
            let mut copy = filled(&ours, Space::Device, 0)?;
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                borrow(&device, &src, |it| {
                    ours.copy(&mut copy, it)?;
                    ending()
                })
            }));
            assert_eq!(outcome.ok().map(|it| it.is_ok()), expected);
            read_and_overwrite(worker, &mut src)?;
            holds_only(&ours, &copy, 1)?;
        }
        Ok(())
    })
}

fn no_write_overtakes_a_borrow_from_a_stream_made_during_it(env: &Env) -> Result<()> {
    let ([ours], device) = (streams(env), env.device());
    with_context(env, |context| {
        let mut src = context.default_stream().clone_htod(&vec![1_u32; WORDS])?;
        let mut copy = filled(&ours, Space::Device, 0)?;
        let worker = borrow(&device, &src, |it| {
            let worker = context.new_stream()?;
            ours.copy(&mut copy, it)?;
            anyhow::Ok(worker)
        })?;
        read_and_overwrite(&worker, &mut src)?;
        holds_only(&ours, &copy, 1)
    })
}

fn borrows_do_not_wait_while_cudarc_has_only_its_default_stream(env: &Env) -> Result<()> {
    let ([ours], device) = (streams(env), env.device());
    // SAFETY: the legacy stream always exists. The first adoption would wait for a held stream.
    unsafe { Stream::from_raw(&device, std::ptr::null_mut()) }?;
    with_context(env, |context| {
        let theirs = context.default_stream();
        let mut memory = theirs.clone_htod(&vec![1_u32; WORDS])?;
        let mut copy = filled(&ours, Space::Device, 0)?;
        let hold = env.hold(&ours);
        let copied = borrow(&device, &memory, |it| ours.copy(&mut copy, it))?;
        borrow_mut(&device, &mut memory, |it| ours.fill(it, 2))?;
        pending(env, || copied.is_ready());
        assert!(context.is_event_tracking() && !context.is_in_multi_stream_mode());
        drop(hold);
        assert!(fetch(&theirs, &memory)? == vec![2; WORDS]);
        holds_only(&ours, &copy, 1)
    })
}

fn a_borrow_does_not_hide_cudarcs_last_reader(env: &Env) -> Result<()> {
    let ([ours], device) = (streams(env), env.device());
    on_each_stream(env, |theirs, worker| {
        let mut src = theirs.clone_htod(&vec![1_u32; WORDS])?;
        let mut seen = src.clone();
        theirs.synchronize()?;
        let hold = (!borrows_block(theirs)).then(|| env.hold_raw(worker.cu_stream().cast()));
        worker.memcpy_dtod(&src, &mut seen)?;
        borrow(&device, &src, |_| cuda_copy::Result::<()>::Ok(()))?;
        let overwritten = borrow_mut(&device, &mut src, |it| ours.fill(it, 2))?;
        if hold.is_some() {
            pending(env, || overwritten.is_ready());
        }
        drop(hold);
        assert!(fetch(worker, &seen)? == vec![1; WORDS]);
        Ok(())
    })
}

/// A borrow waits for the device by a free. The simulator waits then, but does not count that as an order, which
/// CUDA's manual does not promise. So only the values show it.
fn claim_unordered_accesses(env: &Env) {
    let reports = env.sim().map(Sim::take_reports).unwrap_or_default();
    assert!(reports.iter().all(|it| it.kind() == ReportKind::Race));
}

fn a_borrow_hides_no_write_of_a_neighbouring_view(env: &Env) -> Result<()> {
    let ([ours], device) = (streams(env), env.device());
    with_context(env, |context| {
        let (theirs, worker) = (context.new_stream()?, context.new_stream()?);
        let mut memory = theirs.clone_htod(&vec![1_u32; WORDS])?;
        let (mut front, mut back) = memory.split_at_mut(WORDS / 2);
        borrow_mut(&device, &mut back, |it| {
            worker.memset_zeros(&mut front)?;
            anyhow::Ok(ours.fill(it, 2)?)
        })?;
        assert!(fetch(&theirs, &memory)? == [vec![0; WORDS / 2], vec![2; WORDS / 2]].concat());
        Ok(())
    })
}

fn a_borrow_follows_the_work_that_cudarc_has_lost_track_of(env: &Env) -> Result<()> {
    let ([ours], device) = (streams(env), env.device());
    with_context(env, |context| {
        let (early, late) = (context.new_stream()?, context.new_stream()?);
        let mut memory = late.clone_htod(&vec![1_u32; WORDS])?;
        // The second read replaces the event of the first.
        let seen = [early.clone_dtod(&memory)?, late.clone_dtod(&memory)?];
        borrow_mut(&device, &mut memory, |it| ours.fill(it, 2))?.wait()?;
        assert!(fetch(&early, &seen[0])? == vec![1; WORDS]);

        // Both halves have one event for their writes. A write to the second makes no wait for the first.
        let (mut front, mut back) = memory.split_at_mut(WORDS / 2);
        let (_, written) = back.device_ptr_mut(&late);
        early.memset_zeros(&mut front)?;
        drop(written);
        let mut found = vec![1; WORDS];
        borrow(&device, &memory, |it| ours.read_blocking(&mut found, it))?;
        assert!(found == [vec![0; WORDS / 2], vec![2; WORDS / 2]].concat());
        // cudarc's free would follow only the events that it has kept.
        Ok(context.synchronize()?)
    })?;
    claim_unordered_accesses(env);
    Ok(())
}

fn a_borrow_follows_cudarcs_work_beside_our_replays(_: &Env) -> Result<()> {
    on(Profile::LostWaits, |env, _| {
        let ([ours], device) = (streams(env), env.device());
        with_context(env, |context| {
            let (theirs, worker) = (context.new_stream()?, context.new_stream()?);
            let mut memory = theirs.alloc_zeros::<u32>(1)?;
            // SAFETY: `theirs` outlives it.
            let shared = unsafe { Stream::from_raw(&device, theirs.cu_stream().cast()) }?;
            beside(Noise::Replay, &shared, || {
                let mut found = [1];
                worker.memset_zeros(&mut memory)?;
                borrow(&device, &memory, |it| ours.read_blocking(&mut found, it))?;
                worker.memset_zeros(&mut memory)?;
                borrow_mut(&device, &mut memory, |it| ours.fill(it, 2))?;
                assert!(found == [0] && fetch(&worker, &memory)? == [2]);
                Ok(())
            })
        })
    })
}

/// In turn, we read what cudarc writes late on another stream, and cudarc reads what we write late.
fn borrows_lose_no_wait_beside_launches_of_graphs(env: &Env) -> Result<()> {
    let ([ours], device, race) = (streams(env), env.device(), Race::new(env)?);
    let mut seen = Buffer::<u32>::zeros(&ours, Space::Pinned, 1)?;
    with_context(env, |context| {
        let (theirs, worker) = (context.new_stream()?, context.new_stream()?);
        let mut memory = theirs.alloc_zeros::<u32>(1)?;
        // SAFETY: cudarc's streams outlive these.
        let adopt = |it: &Theirs| unsafe { Stream::from_raw(&device, it.cu_stream().cast()) };
        let (shared, writer) = (adopt(&theirs)?, adopt(&worker)?);
        beside_raw(env, Noise::Replay, &shared, || {
            race.run(Noise::Replay, 50_000, |round| {
                if round.value % 2 == 0 {
                    let needed_a_wait = borrow_mut(&device, &mut memory, |it| {
                        let busy = round.delay(&ours)?;
                        ours.fill(it, round.value)?;
                        anyhow::Ok(!busy.is_ready()?)
                    })?;
                    return Ok(Outcome {
                        needed_a_wait,
                        found: fetch(&theirs, &memory)?[0],
                    });
                }
                let (address, written) = memory.device_ptr_mut(&worker);
                let busy = round.delay(&writer)?;
                // SAFETY: the address is of one word, and cudarc's guard stands for this write.
                device.with_context(|it| unsafe {
                    check(it.cuMemsetD32Async(address, round.value, 1, writer.as_raw()))
                })?;
                drop(written);
                let needed_a_wait = !busy.is_ready()?;
                borrow(&device, &memory, |it| ours.copy(&mut seen, it))?;
                Ok(Outcome {
                    needed_a_wait,
                    found: seen.view()?[0],
                })
            })
        })
    })
}

fn borrows_lose_none_on_a_driver_that_always_loses_such_waits(_: &Env) -> Result<()> {
    on(Profile::LostWaits, |env, _| {
        borrows_lose_no_wait_beside_launches_of_graphs(env)
    })
}

fn borrows_keep_their_order_without_waits_for_values(_: &Env) -> Result<()> {
    on(Profile::NoValueWaits, |env, _| {
        let ([ours], device) = (streams(env), env.device());
        on_each_stream(env, |theirs, worker| {
            let (mut memory, mut found) = (theirs.clone_htod(&[1_u32])?, [1]);
            worker.memset_zeros(&mut memory)?;
            borrow(&device, &memory, |it| ours.read_blocking(&mut found, it))?;
            borrow_mut(&device, &mut memory, |it| ours.fill(it, 2))?;
            assert!(found == [0] && fetch(worker, &memory)? == [2]);
            Ok(())
        })
    })
}

fn a_borrow_that_fails_leaves_cudarcs_own_order(env: &Env) -> Result<()> {
    with_context(env, |context| {
        let (theirs, worker) = (context.new_stream()?, context.new_stream()?);
        let mut memory = theirs.clone_htod(&[1_u32])?;
        worker.memset_zeros(&mut memory)?;
        env.expect_sim().inject(Failure::every("cuStreamWaitEvent"));
        let never = |_: cuda_copy::SliceMut<u32>| -> cuda_copy::Result<()> { panic!("it ran") };
        let outcome = borrow_mut(&env.device(), &mut memory, never);
        env.expect_sim().clear_failures();
        refused(outcome, ErrorKind::Driver, &[]);
        assert_eq!(fetch(&theirs, &memory)?, [0]);
        Ok(())
    })
}

fn a_lent_view_is_ordered_both_ways_even_in_a_panic(env: &Env) -> Result<()> {
    let [ours, other] = streams(env);
    on_each_stream(env, |theirs, _| {
        let (mut src, mut dst) = (
            filled(&ours, Space::Device, 0)?,
            filled(&ours, Space::Device, 0)?,
        );
        let holds = (env.hold(&ours), env.hold_raw(theirs.cu_stream().cast()));
        ours.fill(&mut src, 1)?;
        // SAFETY: the views are used on that stream.
        let outcome = catch_unwind(AssertUnwindSafe(|| unsafe {
            lend(theirs, &src, |from| {
                lend_mut(theirs, &mut dst, |mut to| -> Result<()> {
                    theirs.memcpy_dtod(&from, &mut to)?;
                    panic!("on purpose")
                })
            })
        }));
        assert!(outcome.is_err());
        let overwritten = other.fill(&mut src, 2)?;
        drop(holds.0);
        ours.synchronize()?;
        pending(env, || overwritten.is_ready());
        drop(holds.1);
        holds_only(&other, &dst, 1)
    })
}

fn what_cudarc_cannot_share_is_refused(env: &Env) -> Result<()> {
    let [ours] = streams(env);
    with_context(env, |context| {
        let theirs = context.new_stream()?;
        let (slice, pinned) = (
            theirs.alloc_zeros::<u32>(4)?,
            filled(&ours, Space::Pinned, 0)?,
        );
        let never = || -> cuda_copy::Result<()> { panic!("the closure ran") };
        invalid(
            borrow(&Sim::new().device(0)?, &slice, |_| never()),
            &["primary context"],
        );
        // SAFETY: the closure does nothing.
        invalid(unsafe { lend(&theirs, &pinned, |_| never()) }, &["pinned"]);
        // cudarc goes on after a wait of its own has failed.
        env.expect_sim().inject(Failure::next("cuStreamWaitEvent"));
        refused(
            borrow(&env.device(), &slice, |_| never()),
            ErrorKind::Driver,
            &[],
        );
        Ok(())
    })
}

fn we_use_cudarcs_stream_and_memory(env: &Env) -> Result<()> {
    let (context, [ours]) = (CudaContext::new(0)?, streams(env));
    assert_eq!(context.cu_ctx().cast(), env.device().as_raw());
    let kernel = suite_kernel(&env.device(), kernels::ADD_U32)?;
    for theirs in [context.new_stream()?, context.default_stream()] {
        let slice = theirs.clone_htod(&vec![40_u32; WORDS])?;
        let start = slice.device_ptr(&theirs).0;
        // SAFETY: `theirs` outlives the adopted stream. The slice owns the memory, and its one
        // write is on that stream.
        let (stream, src) = unsafe {
            let stream = Stream::from_raw(&env.device(), theirs.cu_stream().cast())?;
            let src = Buffer::<u32>::from_raw(&stream, Space::Device, start, WORDS, slice)?;
            (stream, src)
        };
        let (mut between, mut dst) = (
            Buffer::new(&stream, Space::Device, WORDS)?,
            filled(&ours, Space::Pinned, 0)?,
        );
        add(&ours, &kernel, &mut between, &src, 1)?;
        drop(src);
        add(&stream, &kernel, &mut dst, &between, 1)?;
        assert!(dst.view()? == vec![42; WORDS]);
        ours.synchronize()?;
    }
    Ok(context.check_err()?)
}

fn cudarc_uses_our_stream_and_memory(env: &Env) -> Result<()> {
    let (context, [writer, stream]) = (CudaContext::new(0)?, streams(env));
    let theirs = context.new_stream()?;
    let (mut src, mut dst) = (
        filled(&stream, Space::Device, 0)?,
        filled(&stream, Space::Device, 0)?,
    );
    writer.fill(&mut src, 5)?;
    let mut operation = stream.operation();
    let (to, from) = (operation.write(&mut dst)?, operation.read(&src)?);
    operation.submit(|submission| {
        // SAFETY: the operation names both ranges, and the copy goes on its stream.
        unsafe {
            cudarc::driver::result::memcpy_dtod_async(to, from, MIB, submission.as_raw().cast())
        }?;
        anyhow::Ok(())
    })?;

    // SAFETY: the address is of `WORDS` finished elements, which cudarc may free.
    let slice = unsafe { theirs.upgrade_device_ptr::<u32>(dst.into_raw()?, WORDS) };
    let found = theirs.clone_dtoh(&slice)?;
    drop(slice);
    theirs.synchronize()?;
    assert!(found == vec![5; WORDS]);
    Ok(context.check_err()?)
}

register! {
    both: [
        a_borrow_hides_no_write_of_a_neighbouring_view,
        a_borrow_follows_the_work_that_cudarc_has_lost_track_of,
        no_write_overtakes_a_borrow_even_if_it_fails_or_panics,
        no_write_overtakes_a_borrow_from_a_stream_made_during_it,
    ],
    held: [
        a_borrow_does_not_hide_cudarcs_last_reader,
        a_borrow_follows_cudarcs_work,
        cudarcs_work_and_drop_follow_a_borrow,
        borrows_do_not_wait_while_cudarc_has_only_its_default_stream,
        a_lent_view_is_ordered_both_ways_even_in_a_panic,
    ],
    sim: [
        a_borrow_follows_cudarcs_work_beside_our_replays,
        borrows_lose_none_on_a_driver_that_always_loses_such_waits,
        borrows_keep_their_order_without_waits_for_values,
        a_borrow_that_fails_leaves_cudarcs_own_order,
        what_cudarc_cannot_share_is_refused,
    ],
    huge: [borrows_lose_no_wait_beside_launches_of_graphs],
    gpu: [we_use_cudarcs_stream_and_memory, cudarc_uses_our_stream_and_memory],
}
