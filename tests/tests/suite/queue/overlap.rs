//! Which streams a queue uses: its own copy streams, or someone else's stream alone.

use std::ptr;

use anyhow::Result;
use cuda_copy::{Buffer, Queue, Space, Stream};
use cuda_copy_tests::raw::{Primary, check};
use cuda_copy_tests::{Env, register};

use super::products::{self, Case, Placement};
use super::support::*;

fn upload_compute_and_download_do_not_wait_for_each_other(env: &Env) -> Result<()> {
    let (queue, values) = (warm_queue(env)?, noise::<u32>(1, 2 * LARGE));
    let (resident, mut stuck) = (queue.upload(&values)?, queue.upload(&values)?);
    let pinned = place(&queue, Space::Pinned, &values)?;
    let mut scratch = queue.zeros::<u32>(16)?;
    let up = || {
        queue.upload(&values)?.fence()?.wait()?;
        queue.upload_many([&values])?[0].fence()?.wait()?;
        queue.copy_to(Space::Device, &pinned)?.fence()?.wait()
    };
    let down = || {
        same(&queue.to_vec(&resident)?, &values);
        same(&queue.download(&resident)?.wait()?, &values);
        same(&queue.download_many([&resident])?.wait()?, &values);
        anyhow::Ok(())
    };
    // Whatever waits for the queue covers the stream that is held.
    let release = |hold, work| {
        pending(env, &queue.fence()?);
        assert!(!env.is_holding() || !queue.is_ready()?);
        drop(hold);
        queue.synchronize()?;
        assert!(cuda_copy::Fence::is_ready(&work)?);
        anyhow::Ok(())
    };

    let hold = env.hold(queue.stream());
    let work = queue.fill(&mut scratch, 1)?;
    up()?;
    down()?;
    release(hold, work)?;

    let hold = hold_buffer(env, &mut stuck)?;
    let work = queue.write(&mut stuck, &values)?;
    queue.fill(&mut scratch, 2)?.wait()?;
    down()?;
    release(hold, work)?;

    let hold = hold_buffer(env, &mut stuck)?;
    let work = queue.download(&stuck)?.fence().clone();
    queue.fill(&mut scratch, 3)?.wait()?;
    up()?;
    release(hold, work)
}

fn a_plain_pipeline_is_enqueued_without_a_wait_and_keeps_order(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    load_kernels(&queue)?;
    let (hold, mut results) = (env.hold(queue.stream()), Vec::new());
    let mut output = queue.alloc(LARGE)?;
    for step in 0..6 {
        add(&queue, &mut output, &queue.upload(&noise(step, LARGE))?, 1)?;
        results.push(queue.download(&output)?);
    }
    pending(env, results[0].fence());
    drop(hold);
    for (step, result) in results.into_iter().enumerate() {
        same(&result.wait()?, &plus(&noise(step, LARGE), 1));
    }
    Ok(())
}

fn a_swap_leaves_the_device_buffer_free_while_blocks_cross_the_link(env: &Env) -> Result<()> {
    const BLOCK: usize = 1024;
    let (queue, values) = (warm_queue(env)?, noise::<u32>(1, 2 * LARGE));
    let pairs = || shuffled(1, 2 * LARGE / BLOCK).into_iter().zip(0..);
    let mut cache = queue.upload(&values)?;
    let mut host = Buffer::<u32>::new(queue.stream(), Space::Pinned, 2 * LARGE)?;

    // Holding the host's side holds the trip over the link.
    let hold = hold_buffer(env, &mut host)?;
    let out = queue.copy_blocks(&mut host, &cache, BLOCK, pairs())?;
    queue.fill(&mut cache, 0)?.wait()?;
    pending(env, &out);
    drop(hold);
    out.wait()?;

    // On the way back the trip is made while the cache is busy, which frees the host's side.
    let hold = hold_buffer(env, &mut cache)?;
    let back = queue.copy_blocks(&mut cache, &host, BLOCK, pairs().map(|(a, b)| (b, a)))?;
    host.view_mut()?.fill(0);
    pending(env, &back);
    drop(hold);
    same(&queue.to_vec(&cache)?, &values);
    Ok(())
}

fn a_swap_works_on_a_full_device(env: &Env) -> Result<()> {
    let (queue, values) = (Queue::new(&env.device())?, noise::<u32>(1, 2 * LARGE));
    let cache = queue.upload(&values)?;
    let mut host = Buffer::<u32>::new(queue.stream(), Space::Pinned, 2 * LARGE)?;
    env.device().pool(Space::Device).set_cap(Some(2 * MIB))?;
    queue.copy_blocks(&mut host, &cache, LARGE, [(0, 1), (1, 0)])?;
    same(host.view()?, &[&values[LARGE..], &values[..LARGE]].concat());
    Ok(())
}

fn a_queue_over_a_foreign_stream_keeps_its_order(env: &Env) -> Result<()> {
    const NON_BLOCKING: u32 = 1;
    warm_queue(env)?;
    let (context, mut theirs) = (Primary::retain(env.libraries())?, ptr::null_mut());
    // SAFETY: the pointer is to a local.
    context.with(|driver| check(unsafe { driver.cuStreamCreate(&mut theirs, NON_BLOCKING) }))?;
    let mut survivors = Vec::new();
    for raw in [theirs, ptr::null_mut()] {
        // SAFETY: the one is destroyed only below, and the legacy stream never.
        let stream = unsafe { Stream::from_raw(&env.device(), raw) }?;
        let queue = || Queue::from_stream(&stream);
        products::check::<f32, f32>(&queue(), &Case::new(5, [8; 3], Placement::Scattered))?;

        let (values, mut buffer) = (noise::<u32>(1, 2 * LARGE), queue().alloc(2 * LARGE)?);
        buffer.fence()?.wait()?;
        let hold = env.hold(&stream);
        pending(env, &queue().write(&mut buffer, &values)?);
        let download = queue().download_many(buffer.as_slice().chunks(LARGE)?.rev())?;
        drop(hold);
        // SAFETY: the stream is live.
        context.with(|driver| check(unsafe { driver.cuStreamSynchronize(raw) }))?;
        assert!(download.is_ready()?, "the work was not all on their stream");
        same(
            &download.wait()?,
            &[&values[LARGE..], &values[..LARGE]].concat(),
        );
        survivors.push((buffer, values));
    }
    // SAFETY: nothing that was built on the stream is left.
    context.with(|driver| check(unsafe { driver.cuStreamDestroy_v2(theirs) }))?;
    for (buffer, values) in survivors {
        same(&Queue::new(&env.device())?.to_vec(&buffer)?, &values);
    }
    Ok(())
}

fn streams_are_made_on_first_need_and_never_for_a_foreign_queue(env: &Env) -> Result<()> {
    let (sim, queue) = (env.expect_sim(), Queue::new(&env.device())?);
    let calls = sim.calls();
    let foreign = Queue::from_stream(queue.stream());
    drop(Queue::from_stream(queue.stream()));
    assert_eq!(sim.calls(), calls);

    let (streams, large) = (sim.usage().streams(), vec![1_u8; MIB]);
    foreign.to_vec(&foreign.upload(&large)?)?;
    queue.to_vec(&queue.upload(&large[1..])?)?;
    assert_eq!(sim.usage().streams(), streams);
    let buffer = queue.upload(&large)?;
    assert_eq!(sim.usage().streams(), streams + 1);
    queue.clone().to_vec(&buffer)?;
    queue.to_vec(&queue.upload(&large)?)?;
    assert_eq!(sim.usage().streams(), streams + 2);
    Ok(())
}

register! {
    held: [
        upload_compute_and_download_do_not_wait_for_each_other,
        a_plain_pipeline_is_enqueued_without_a_wait_and_keeps_order,
        a_swap_leaves_the_device_buffer_free_while_blocks_cross_the_link,
        a_queue_over_a_foreign_stream_keeps_its_order,
    ],
    sim: [
        a_swap_works_on_a_full_device,
        streams_are_made_on_first_need_and_never_for_a_foreign_queue,
    ],
}
