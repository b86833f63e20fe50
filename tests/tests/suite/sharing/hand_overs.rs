//! How another library's stream is made to wait: what that costs, and what happens where it cannot be.

use std::ptr::null_mut;

use anyhow::Result;
use cuda_copy::{Buffer, Platform, Space, Stream};
use cuda_copy_tests::{Env, register};
use cuda_sim::{Failure, Profile, Sim};
use cuda_sys::driver::CUresult;

use super::Library;
use crate::stream::support::*;

fn value_calls(sim: &Sim) -> [u64; 2] {
    ["cuStreamWriteValue32_v2", "cuStreamWaitValue32_v2"].map(|it| sim.calls_to(it))
}

fn adopt_again(theirs: &Library) -> Result<Stream> {
    // SAFETY: the tests drop the result before the library.
    Ok(unsafe { Stream::from_raw(theirs.stream.device(), theirs.raw) }?)
}

/// Has `theirs` wait for work of ours, and make a replay, a prefetch and a copy by host function, each of
/// which needs the one before. If it `holds` our work meanwhile, none of those may block.
fn run_a_chain(env: &Env, theirs: &Library, holds: bool) -> Result<()> {
    let ([ours], stream) = (streams(env), &theirs.stream);
    let new = |space| filled(&ours, space, 0);
    let mut source = new(Space::Device)?;
    let (mut first, mut second) = (new(Space::Device)?, new(Space::Device)?);
    let (mut managed, mut pinned) = (new(Space::Managed)?, new(Space::Pinned)?);
    let (mut last, address) = (new(Space::Pinned)?, theirs.alloc()?);
    let (graph, _) = stream.capture(|it| it.copy(&mut second, &first))?;
    let hold = holds.then(|| env.hold(&ours));
    ours.fill(&mut source, 7)?;
    stream.copy(&mut first, &source)?;
    stream.replay(&graph)?;
    theirs.copy(address, self::address(stream, &second)?)?;
    stream.copy(&mut managed, &second)?;
    stream.prefetch(&managed, Space::Device)?;
    stream.copy(&mut pinned, &managed)?;
    let end = stream.copy(&mut last, &pinned)?;
    if holds {
        pending(env, || end.is_ready());
    }
    drop(hold);
    assert!(last.view()? == vec![7; WORDS] && theirs.read(address)? == vec![7; WORDS]);
    theirs.recycle(address)
}

fn calls_made_beside_their_stream_keep_its_order_and_do_not_block(env: &Env) -> Result<()> {
    // Pinned memory is then copied by a host function on every stream.
    env.device().allow_batch_copy(false);
    for theirs in [Library::new(env)?, Library::legacy(env)?] {
        run_a_chain(env, &theirs, true)?;
    }
    Ok(())
}

fn the_first_hand_over_does_not_block(env: &Env) -> Result<()> {
    let device = Platform::new(env.libraries()).device(0)?;
    let (made, ours) = (ForeignStream::new(env)?, Stream::new(&device)?);
    let theirs = Library::on(&device, made.raw, Some(made))?;
    let _hold = env.hold(&ours);
    theirs.stream.wait_for(&ours.fence()?)?;
    pending(env, || theirs.stream.is_ready());
    Ok(())
}

fn a_hand_over_is_not_held_up_by_that_to_another_stream(env: &Env) -> Result<()> {
    let ([stalled, ours], libraries) = (streams(env), [Library::new(env)?, Library::new(env)?]);
    let [first, second] = libraries.each_ref().map(|it| &it.stream);
    let holds = (env.hold(&stalled), env.hold(&ours));
    first.wait_for(&stalled.fence()?)?;
    second.wait_for(&ours.fence()?)?;
    pending(env, || second.is_ready());
    drop(holds.1);
    second.synchronize()?;
    pending(env, || first.is_ready());
    Ok(())
}

fn a_stream_that_looks_at_its_counter_late_still_passes(env: &Env) -> Result<()> {
    let ([ours], late, other) = (streams(env), Library::new(env)?, Library::new(env)?);
    let hold = late.hold(env);
    // The counter wraps round meanwhile.
    for theirs in [&late].into_iter().chain([&other; 8]) {
        let hold = env.hold(&ours);
        theirs.stream.wait_for(&ours.fence()?)?;
        pending(env, || theirs.stream.is_ready());
        drop(hold);
        ours.synchronize()?;
        other.synchronize()?;
    }
    drop(hold);
    late.synchronize()
}

fn hand_overs_to_one_stream_share_a_relay(env: &Env) -> Result<()> {
    let ([ours], theirs, sim) = (streams(env), Library::new(env)?, env.expect_sim());
    let (before, hold) = (sim.usage().streams(), env.hold(&ours));
    for _ in 0..100 {
        let (stream, fence) = (adopt_again(&theirs)?, ours.fence()?);
        stream.wait_for(&fence)?;
        stream.wait_for(&fence)?;
    }
    // The relay waits for our event, and their stream for the relay's.
    assert_eq!(sim.calls_to("cuStreamWaitEvent"), 200);
    assert_eq!(value_calls(sim), [100; 2]);
    drop(hold);
    for _ in 0..100 {
        let (next, hold) = (Library::new(env)?, env.hold(&ours));
        next.stream.wait_for(&ours.fence()?)?;
        drop(hold);
        next.synchronize()?;
    }
    // A relay that is idle may still answer a few queries with "not ready".
    assert!(sim.usage().streams() <= before + 5);
    Ok(())
}

fn work_that_has_passed_or_is_on_the_same_stream_needs_no_hand_over(env: &Env) -> Result<()> {
    let ([ours], sim) = (streams(env), env.expect_sim());
    for theirs in Library::of_each_kind(env)? {
        let mut buffer = Buffer::<u32>::zeros(&ours, Space::Device, WORDS)?;
        // The library does not learn of this wait.
        Library::on(&env.device(), ours.as_raw(), None)?.synchronize()?;
        let hold = theirs.hold(env);
        theirs.stream.fill(&mut buffer, 1)?;
        adopt_again(&theirs)?.fill(&mut buffer, 2)?;
        assert_eq!(value_calls(sim), [0; 2]);
        drop(hold);
        holds_only(&ours, &buffer, 2)?;
    }
    Ok(())
}

fn a_stream_is_not_taken_for_an_earlier_one_with_its_handle(env: &Env) -> Result<()> {
    let earlier = Library::new(env)?;
    let mut buffer = filled(&earlier.stream, Space::Device, 0)?;
    let handle = earlier.raw;
    earlier.stream.fill(&mut buffer, 1)?;
    drop(earlier);
    let later = Library::new(env)?;
    assert_eq!(later.raw, handle);
    holds_only(&later.stream, &buffer, 1)
}

fn one_devices_legacy_stream_waits_for_anothers(_: &Env) -> Result<()> {
    on_profile(Profile::TwoGpus, |env| {
        let second = Library::on(&env.platform().device(1)?, null_mut(), None)?;
        let first = Library::legacy(env)?;
        let _hold = first.hold(env);
        second.stream.wait_for(&first.stream.fence()?)?;
        pending(env, || second.stream.is_ready());
        Ok(())
    })
}

fn a_relay_serves_only_streams_of_its_priority(env: &Env) -> Result<()> {
    let ([ours], device, sim) = (streams(env), env.device(), env.expect_sim());
    let owners = [Stream::new(&device)?, Stream::with_priority(&device, -1)?];
    let before = sim.usage().streams();
    for owner in owners.iter().cycle().take(20) {
        let (theirs, hold) = (Library::on(&device, owner.as_raw(), None)?, env.hold(&ours));
        theirs.stream.wait_for(&ours.fence()?)?;
        drop(hold);
        theirs.synchronize()?;
    }
    assert_eq!(sim.usage().streams(), before + 2);
    Ok(())
}

fn adopting_a_captured_stream_spoils_nothing_and_it_waits_afterwards(env: &Env) -> Result<()> {
    let theirs = Library::new(env)?;
    let (_graph, again) = theirs.capture(|| adopt_again(&theirs))?;
    let mut buffer = filled(&again, Space::Device, 0)?;
    theirs.stream.fill(&mut buffer, 3)?;
    holds_only(&again, &buffer, 3)
}

fn without_waits_for_values_the_host_waits(_: &Env) -> Result<()> {
    on_profile(Profile::NoValueWaits, |env| {
        run_a_chain(env, &Library::legacy(env)?, false)?;
        let [writes, waits] = value_calls(env.expect_sim());
        assert!(writes >= 3 && waits == 0);
        Ok(())
    })
}

fn a_hand_over_that_fails_half_way_is_finished_by_the_host(_: &Env) -> Result<()> {
    [
        "cuStreamWriteValue32_v2",
        "cuStreamWaitValue32_v2",
        "cuLaunchKernel",
    ]
    .into_iter()
    .try_for_each(|call| {
        on_profile(Profile::Cuda13, |env| {
            env.expect_sim().inject(Failure::every(call));
            run_a_chain(env, &Library::legacy(env)?, false)?;
            assert!(env.expect_sim().failures_injected() >= 3);
            Ok(())
        })
    })
}

fn without_the_sentry_the_host_waits_and_loading_is_tried_once(env: &Env) -> Result<()> {
    let sim = env.expect_sim();
    sim.inject(Failure::every("cuModuleLoadDataEx"));
    run_a_chain(env, &Library::legacy(env)?, false)?;
    run_a_chain(env, &Library::new(env)?, false)?;
    assert!(sim.failures_injected() == 1 && value_calls(sim) == [0; 2]);
    Ok(())
}

fn a_warm_up_reports_a_sentry_that_failed_to_load_and_tries_it_again(env: &Env) -> Result<()> {
    let (sim, queue) = (env.expect_sim(), cuda_copy::Queue::new(&env.device())?);
    sim.inject(Failure::next("cuModuleLoadDataEx"));
    let outcome = queue.warm_up();
    refused(
        outcome,
        cuda_copy::ErrorKind::Driver,
        &["cuModuleLoadDataEx"],
    );
    queue.warm_up()?;
    run_a_chain(env, &Library::new(env)?, false)?;
    assert_ne!(value_calls(sim), [0; 2]);
    Ok(())
}

fn without_room_for_a_relay_or_its_counter_the_host_waits(_: &Env) -> Result<()> {
    ["cuStreamCreateWithPriority", "cuMemHostAlloc"]
        .into_iter()
        .try_for_each(|call| {
            on_profile(Profile::Cuda13, |env| {
                let ([ours], theirs, sim) = (streams(env), Library::new(env)?, env.expect_sim());
                let mut buffer = filled(&ours, Space::Device, 0)?;
                sim.inject(Failure::every(call).code(CUresult::CUDA_ERROR_OUT_OF_MEMORY.0));
                for value in 0..10 {
                    ours.fill(&mut buffer, value)?;
                    theirs.stream.fill(&mut buffer, value + 1)?;
                }
                assert!(sim.failures_injected() > 0 && value_calls(sim) == [0; 2]);
                sim.clear_failures();
                holds_only(&ours, &buffer, 10)
            })
        })
}

fn replays_prefetches_and_host_copies_take_their_place_in_their_stream(env: &Env) -> Result<()> {
    [Library::new(env)?, Library::legacy(env)?]
        .iter()
        .try_for_each(|theirs| run_a_chain(env, theirs, false))
}

register! {
    both: [
        replays_prefetches_and_host_copies_take_their_place_in_their_stream,
        adopting_a_captured_stream_spoils_nothing_and_it_waits_afterwards,
    ],
    held: [
        calls_made_beside_their_stream_keep_its_order_and_do_not_block,
        the_first_hand_over_does_not_block,
        a_hand_over_is_not_held_up_by_that_to_another_stream,
        a_stream_that_looks_at_its_counter_late_still_passes,
    ],
    sim: [
        hand_overs_to_one_stream_share_a_relay,
        work_that_has_passed_or_is_on_the_same_stream_needs_no_hand_over,
        a_stream_is_not_taken_for_an_earlier_one_with_its_handle,
        one_devices_legacy_stream_waits_for_anothers,
        a_relay_serves_only_streams_of_its_priority,
        without_waits_for_values_the_host_waits,
        a_hand_over_that_fails_half_way_is_finished_by_the_host,
        without_the_sentry_the_host_waits_and_loading_is_tried_once,
        a_warm_up_reports_a_sentry_that_failed_to_load_and_tries_it_again,
        without_room_for_a_relay_or_its_counter_the_host_waits,
    ],
}
