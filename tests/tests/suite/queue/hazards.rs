//! The five mistakes that the library exists to prevent, tried through the safe API.

use std::thread;

use anyhow::Result;
use cuda_copy::sys::Library;
use cuda_copy::{Buffer, Queue, Space, Stream};
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;

use super::products::{Case, Placement};
use super::support::*;

fn pointer_tables_outlive_the_function_that_built_them(env: &Env) -> Result<()> {
    const LEN: usize = 1024;
    let queue = warm_queue(env)?;
    load_kernels(&queue)?;
    let values: Vec<_> = (0..32).map(|seed| noise::<u32>(seed, LEN)).collect();
    let inputs = values
        .iter()
        .map(|values| queue.upload(values))
        .collect::<Result<Vec<_>, _>>()?;
    let picks = |call: usize| shuffled(call, 32).into_iter().take(2 + call % 5);

    // Two queues share the calls, since a stream takes only so many before the driver waits.
    let queues = [queue.clone(), warm_queue(env)?];
    let holds = queues.each_ref().map(|queue| env.hold(queue.stream()));
    let mut outputs = Vec::new();
    for call in 0..100 {
        let parts: Vec<_> = picks(call).map(|i| &inputs[i]).collect();
        outputs.push(stack(&queues[call % 2], &parts, LEN - call)?);
    }
    drop(inputs);
    pending(env, &outputs[0].fence()?);
    drop(holds);
    for (call, output) in outputs.iter().enumerate() {
        let expected: Vec<_> = picks(call).map(|i| &values[i][..LEN - call]).collect();
        same(&queue.to_vec(output)?, &expected.concat());
    }
    Ok(())
}

fn copies_do_not_wait_for_a_kernel_on_another_stream(env: &Env) -> Result<()> {
    let (busy, queue) = (warm_queue(env)?, warm_queue(env)?);
    load_kernels(&busy)?;
    let (mut output, input) = (busy.alloc(LARGE)?, busy.zeros(LARGE)?);
    let hold = env.hold(busy.stream());
    let kernel = add(&busy, &mut output, &input, 1)?;
    for len in [100, 5 * LARGE] {
        let values = noise::<u32>(len, len);
        same(&queue.to_vec(&queue.upload(&values)?)?, &values);
    }
    pending(env, &kernel);
    drop(hold);
    if let Some(sim) = env.sim() {
        assert!(batch_calls(sim) >= 4);
        assert_eq!(sim.usage().pageable_async_copies(), 0);
    }
    Ok(())
}

fn a_result_may_be_shared_or_abandoned_while_it_is_written(env: &Env) -> Result<()> {
    let queue = warm_queue(env)?;
    load_kernels(&queue)?;
    let values = noise::<u32>(1, LARGE);
    let input = queue.upload(&values)?;
    let mut result = Buffer::new(queue.stream(), Space::Managed, LARGE)?;
    let hold = env.hold(queue.stream());
    add(&queue, &mut result, &input, 1)?;
    let shared = queue.download(&result)?;
    drop(queue.download(&result)?);
    drop((result, input));
    // This would get the abandoned download's memory, if that were free too early.
    let mut bystander = Buffer::<u32>::new(queue.stream(), Space::Pinned, LARGE)?;
    bystander.view_mut()?.fill(7);
    pending(env, shared.fence());

    let consumers =
        [shared.clone(), shared.clone(), shared].map(|download| thread::spawn(|| download.wait()));
    drop(hold);
    let expected = plus(&values, 1);
    for consumer in consumers {
        let elements = consumer.join().unwrap()?;
        assert_eq!(elements.buffer().space(), Space::Pinned);
        same(&elements, &expected);
    }
    queue.synchronize()?;
    same(bystander.view()?, &vec![7; LARGE]);
    Ok(())
}

fn a_shared_result_touches_no_managed_page_without_concurrent_access(_: &Env) -> Result<()> {
    on(Profile::NoConcurrentManagedAccess, |env, _| {
        a_result_may_be_shared_or_abandoned_while_it_is_written(env)
    })
}

fn another_stream_never_reads_stale_bytes(env: &Env) -> Result<()> {
    let (writer, reader) = (warm_queue(env)?, warm_queue(env)?);
    let (stream, values) = (Stream::new(&env.device())?, noise::<u32>(1, LARGE));
    let (mut first, mut second) = (writer.zeros(LARGE)?, writer.zeros(LARGE)?);
    let pinned = || Buffer::<u32>::zeros(&stream, Space::Pinned, LARGE);
    let (mut landed, mut copied) = (pinned()?, pinned()?);
    stream.synchronize()?;

    let hold = hold_buffer(env, &mut first)?;
    writer.write(&mut first, &values)?;
    let after_upload = reader.download(&first)?;
    writer.copy(&mut second, &first)?;
    let after_copy = reader.download(&second)?;
    let plain = Queue::from_stream(&stream);
    plain.copy(&mut landed, &second)?;
    let host_to_host = plain.copy(&mut copied, &landed)?;
    for fence in [after_upload.fence(), after_copy.fence(), &host_to_host] {
        pending(env, fence);
    }
    drop(hold);
    same(&after_upload.wait()?, &values);
    same(&after_copy.wait()?, &values);
    same(copied.view()?, &values);

    let values = noise::<u32>(2, LARGE);
    stream.write_blocking(&mut first, &values)?;
    assert!(first.is_ready()?);
    stream.copy_blocking(&mut second, &first)?;
    assert!(second.is_ready()?);
    same(&reader.to_vec(&second)?, &values);
    Ok(())
}

fn no_stale_bytes_on_a_driver_without_the_batch_call(_: &Env) -> Result<()> {
    on(Profile::Cuda12_0, |env, _| {
        another_stream_never_reads_stale_bytes(env)
    })
}

fn growing_gemms_alternate_between_a_held_stream_and_a_free_one(env: &Env) -> Result<()> {
    alternate_growing_gemms(env, [4; 3])
}

fn growing_gemms_alternate_through_cublas_too(env: &Env) -> Result<()> {
    alternate_growing_gemms(env.through_cublas(), [1, 1, LONG_SUM])
}

fn growing_gemms_alternate_on_the_panel_kernel_too(env: &Env) -> Result<()> {
    alternate_growing_gemms(env, [1, 1, LONG_SUM])
}

fn alternate_growing_gemms(env: &Env, shape: [usize; 3]) -> Result<()> {
    let queues = [warm_queue(env)?, warm_queue(env)?];
    let mut batches = Vec::new();
    for (seed, count) in (0..).zip([3, 4, 20, 40, 200, 250, 300, 700, 2000, 3000]) {
        let case = Case {
            seed,
            ..Case::new(count, shape, Placement::Scattered)
        };
        batches.push(case.upload::<f32, f32>(&queues[1])?);
    }
    assert!(env.sim().is_none_or(|sim| !sim.is_loaded(Library::Cublas)));
    queues.iter().try_for_each(|queue| queue.blas().warm_up())?;
    assert!(env.sim().is_none_or(|sim| sim.is_loaded(Library::Cublas)));

    let hold = env.hold(queues[0].stream());
    for [held, free] in batches.as_chunks_mut().0 {
        let fence = held.multiply(&queues[0])?;
        free.multiply(&queues[1])?;
        free.verify(&queues[1])?;
        pending(env, &fence);
    }
    drop(hold);
    batches
        .iter()
        .try_for_each(|batch| batch.verify(&queues[0]))
}

register! {
    held: [
        pointer_tables_outlive_the_function_that_built_them,
        copies_do_not_wait_for_a_kernel_on_another_stream,
        a_result_may_be_shared_or_abandoned_while_it_is_written,
        another_stream_never_reads_stale_bytes,
        growing_gemms_alternate_between_a_held_stream_and_a_free_one,
        growing_gemms_alternate_through_cublas_too,
        growing_gemms_alternate_on_the_panel_kernel_too,
    ],
    sim: [
        a_shared_result_touches_no_managed_page_without_concurrent_access,
        no_stale_bytes_on_a_driver_without_the_batch_call,
    ],
}
