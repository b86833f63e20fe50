//! What each allocation remembers, and so what later work and host views wait for.

use anyhow::Result;
use cuda_copy::{Buffer, Fence, Space, Stream};
use cuda_copy_tests::kernels::ADD_U32;
use cuda_copy_tests::raw::check;
use cuda_copy_tests::{Env, register};

use super::support::*;

/// As when two threads write the halves: the later stamp never waited for the earlier one.
fn a_write_keeps_the_stamps_that_it_did_not_wait_for(env: &Env) -> Result<()> {
    let ([quick, slow], libraries) = (streams(env), env.libraries());
    let mut buffer = filled(&quick, Space::Pinned, 0)?;
    let (left, right) = buffer.as_slice_mut().split_at(WORDS / 2)?;
    let hold = env.hold(&slow);
    let mut operation = quick.operation();
    let start = operation.write(left)?;
    let written = operation.submit(|submission| {
        on_another_thread(|| slow.fill(right, 1))?;
        // SAFETY: the operation writes these words, and the work goes on its stream.
        check(unsafe {
            libraries
                .driver()?
                .cuMemsetD32Async(start, 1, WORDS / 2, submission.as_raw())
        })
    })?;
    written.wait()?;
    pending(env, || buffer.is_ready());
    drop(hold);
    assert!(buffer.view()? == vec![1; WORDS]);
    Ok(())
}

fn a_read_keeps_the_write_before_it_and_the_reads_beside_it(env: &Env) -> Result<()> {
    let [slow, quick] = streams(env);
    let [mut src, mut first, mut second] =
        [(); 3].map(|()| filled(&quick, Space::Device, 0).unwrap());
    let hold = env.hold(&slow);
    slow.fill(&mut src, 1)?;
    slow.copy(&mut first, &src)?;
    let read = quick.copy(&mut second, &src)?;
    pending(env, || read.is_ready());
    drop(hold);
    holds_only(&quick, &second, 1)?;

    let hold = env.hold(&slow);
    slow.copy(&mut first, &src)?;
    note_a_read(&quick, &src)?.wait()?;
    let overwritten = quick.fill(&mut src, 2)?;
    pending(env, || overwritten.is_ready());
    drop(hold);
    holds_only(&quick, &first, 1)
}

fn threads_that_read_on_one_stream_leave_the_newest_stamp(env: &Env) -> Result<()> {
    let [shared, writer] = streams(env);
    let mut src = Buffer::<u32>::new(&writer, Space::Pinned, 256)?;
    for round in 0..50 {
        src.view_mut()?.fill(round);
        let copy = || {
            let mut dst = Buffer::new(&shared, Space::Device, 256)?;
            shared.copy(&mut dst, &src).map(|_| dst)
        };
        let copies = std::thread::scope(|scope| {
            [(); 4]
                .map(|()| scope.spawn(copy))
                .map(|thread| thread.join().unwrap())
        });
        writer.fill(&mut src, u32::MAX)?;
        copies
            .into_iter()
            .try_for_each(|copy| holds_only(&writer, &copy?, round))?;
    }
    Ok(())
}

fn a_buffer_read_on_many_streams_keeps_few_events(env: &Env) -> Result<()> {
    let [home] = streams(env);
    let buffer = filled(&home, Space::Device, 0)?;
    for _ in 0..1000 {
        note_a_read(&Stream::new(&env.device())?, &buffer)?;
    }
    assert!(
        env.expect_sim().usage().events() < 50,
        "{:?}",
        env.expect_sim().usage()
    );
    Ok(())
}

/// Stamps a read, with no work that could queue behind another stream's in a copy engine.
fn note_a_read(stream: &Stream, buffer: &Buffer<u32>) -> cuda_copy::Result<cuda_copy::Fence> {
    let mut operation = stream.operation();
    operation.read(buffer)?;
    operation.submit(|_| Ok(()))
}

fn new_memory_exists_only_from_its_place_in_the_allocating_stream(env: &Env) -> Result<()> {
    let [home, other] = streams(env);
    // The small block is reused without the driver, and the large one by it.
    for len in [64, WORDS] {
        let mut old = Buffer::<u32>::zeros(&home, Space::Device, len)?;
        let hold = env.hold(&home);
        home.fill(&mut old, 1)?;
        drop(old);
        let mut new = Buffer::<u32>::new(&home, Space::Device, len)?;
        let read = note_a_read(&other, &new)?;
        pending(env, || read.is_ready());
        other.fill(&mut new, 2)?;
        drop(hold);
        holds_only(&home, &new, 2)?;
    }
    Ok(())
}

fn a_new_stream_with_an_old_handle_is_another_stream(env: &Env) -> Result<()> {
    let [home, old] = streams(env);
    let (mut src, mut dst) = (
        filled(&home, Space::Device, 0)?,
        filled(&home, Space::Device, 0)?,
    );
    let (handle, hold) = (old.as_raw(), env.hold(&old));
    old.fill(&mut src, 1)?;
    drop(old);
    let [new] = streams(env);
    assert!(
        env.sim().is_none() || new.as_raw() == handle,
        "the simulator reuses handles at once"
    );
    let copied = new.copy(&mut dst, &src)?;
    pending(env, || copied.is_ready());
    drop(hold);
    holds_only(&new, &dst, 1)
}

fn a_fence_keeps_its_event_until_its_last_clone_goes(env: &Env) -> Result<()> {
    let [held, busy] = streams(env);
    let hold = env.hold(&held);
    let original = held.fence()?;
    let clone = original.clone();
    drop(original);
    for _ in 0..4 {
        let fences = (0..40)
            .map(|_| busy.fence())
            .collect::<Result<Vec<_>, _>>()?;
        busy.synchronize()?;
        pending(env, || clone.is_ready());
        drop(fences);
    }
    drop(hold);
    Ok(clone.wait()?)
}

fn a_host_view_waits_only_for_its_own_allocation(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    reserve_slabs(&stream)?;
    let viewable = 2 + usize::from(env.device().abilities().concurrent_managed_access);
    for &space in &SPACES[1..viewable] {
        let [mut viewed, mut read, mut busy] = [(); 3].map(|()| filled(&stream, space, 0).unwrap());
        stream.fill(&mut viewed, 1)?;
        stream.fill(&mut read, 2)?;
        let hold = env.hold(&stream);
        stream.copy(&mut busy, &read)?;
        assert!(viewed.view_mut()? == vec![1; WORDS]);
        assert!(
            read.view()? == vec![2; WORDS],
            "a view for reading waits for no read"
        );
        pending(env, || busy.is_ready());
        drop(hold);
        read.view_mut()?.fill(3);
        assert!(busy.view()? == vec![2; WORDS]);
    }
    Ok(())
}

fn host_views_wait_alike_on_every_profile(_: &Env) -> Result<()> {
    on_every_profile(a_host_view_waits_only_for_its_own_allocation)
}

/// The driver's wait is what prints a kernel's output.
fn only_our_own_work_passes_by_a_query_alone(env: &Env) -> Result<()> {
    let ([stream, other], sim) = (streams(env), env.expect_sim());
    let kernel = suite_kernel(&env.device(), ADD_U32)?;
    let (mut src, mut dst) = (
        filled(&stream, Space::Device, 1)?,
        filled(&stream, Space::Device, 0)?,
    );
    let waits_to_pass = |fence: Fence| -> Result<u64> {
        let before = sim.calls_to("cuEventSynchronize");
        while !fence.is_ready()? {}
        Ok(sim.calls_to("cuEventSynchronize") - before)
    };
    stream.synchronize()?;
    assert_eq!(waits_to_pass(stream.copy(&mut dst, &src)?)?, 0);
    assert_eq!(waits_to_pass(add(&stream, &kernel, &mut src, &dst, 1)?)?, 1);
    let (graph, _) = stream.capture(|it| add(it, &kernel, &mut src, &dst, 1))?;
    assert_eq!(waits_to_pass(stream.replay(&graph)?)?, 1);
    let theirs = stream
        .operation()
        .submit(|_| cuda_copy::Result::<()>::Ok(()))?;
    assert_eq!(waits_to_pass(theirs)?, 1);
    for launcher in [&stream, &other] {
        add(launcher, &kernel, &mut src, &dst, 1)?;
        assert_eq!(waits_to_pass(stream.copy(&mut dst, &src)?)?, 1);
    }
    let mut apart = filled(&other, Space::Device, 0)?;
    stream.wait_for(&add(&other, &kernel, &mut apart, &src, 1)?)?;
    assert_eq!(waits_to_pass(stream.copy(&mut dst, &src)?)?, 1);
    holds_only(&stream, &dst, 3)
}

register! {
    both: [threads_that_read_on_one_stream_leave_the_newest_stamp],
    held: [
        a_write_keeps_the_stamps_that_it_did_not_wait_for,
        a_read_keeps_the_write_before_it_and_the_reads_beside_it,
        new_memory_exists_only_from_its_place_in_the_allocating_stream,
        a_new_stream_with_an_old_handle_is_another_stream,
        a_fence_keeps_its_event_until_its_last_clone_goes,
        a_host_view_waits_only_for_its_own_allocation,
    ],
    sim: [
        a_buffer_read_on_many_streams_keeps_few_events,
        host_views_wait_alike_on_every_profile,
        only_our_own_work_passes_by_a_query_alone,
    ],
}
