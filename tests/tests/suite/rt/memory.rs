//! Allocations, pools, and the blocking copies that are safe.

use anyhow::Result;
use cuda_copy_tests::data::noise;
use cuda_copy_tests::expect::{invalid, pending, refused, same};
use cuda_copy_tests::{Env, register, simulate};
use cuda_rt::sys::driver::CUmemPool_attribute as Attribute;
use cuda_rt::{CuMemPool, CuMemory, CuStream, ErrorKind, Space};
use cuda_sim::{Profile, Sim};

use super::{BYTES, KINDS, WORDS, download, stream, upload};

/// One allocation of each kind, and two more in the order of a stream each.
fn of_every_kind(stream: &CuStream, len: usize) -> Result<Vec<CuMemory>> {
    let plain = KINDS.map(|kind| stream.context().malloc(kind, len));
    let ordered = [
        stream.malloc_async(len),
        CuStream::new(stream.context())?.malloc_async(len),
    ];
    Ok(plain.into_iter().chain(ordered).collect::<Result<_, _>>()?)
}

fn random_blocking_copies_match_plain_vectors(env: &Env) -> Result<()> {
    let (stream, mut random) = (stream(env)?, fastrand::Rng::with_seed(7));
    let mut all = Vec::new();
    for len in [1, 300, 70_000] {
        for mut memory in of_every_kind(&stream, len)? {
            let model = noise::<u8>(all.len(), len);
            memory.write(0, &model)?;
            all.push((memory, model));
        }
    }
    for step in 0..300 {
        random.shuffle(&mut all);
        let [(dst, expected), (src, source), ..] = &mut all[..] else {
            unreachable!()
        };
        let len = random.usize(..=dst.len());
        match random.u8(..3) {
            0 if src.len() <= dst.len() => {
                let at = random.usize(..=dst.len() - src.len());
                dst.copy_from(at, src)?;
                expected[at..][..source.len()].copy_from_slice(source);
            }
            1 => {
                let (at, mut found) = (random.usize(..=dst.len() - len), vec![0_u8; len]);
                dst.read(&mut found, at)?;
                same(&found, &expected[at..][..len]);
            }
            _ => {
                let (at, bytes) = (random.usize(..=dst.len() - len), noise::<u8>(step, len));
                dst.write(at, &bytes)?;
                expected[at..][..len].copy_from_slice(&bytes);
            }
        }
    }
    for (memory, expected) in &all {
        same(&download(memory)?, expected);
    }
    Ok(())
}

fn a_copy_that_does_not_fit_changes_nothing(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let (mut memory, longer) = (upload(&stream, &[1_u8; 8])?, upload(&stream, &[2_u8; 9])?);
    for offset in [5, 9, usize::MAX] {
        let phrases = [&*format!("4 bytes at offset {offset}"), "allocation of 8"];
        invalid(memory.write(offset, &[2_u32]), &phrases);
        invalid(memory.read(&mut [0_u32], offset), &phrases);
    }
    invalid(memory.copy_from(0, &longer), &["9 bytes"]);
    memory.write(8, &[0_u8; 0])?;
    assert_eq!(download::<u8>(&memory)?, [1; 8]);
    Ok(())
}

fn empty_memory_makes_no_driver_call(env: &Env) -> Result<()> {
    let (sim, stream) = (env.expect_sim(), stream(env)?);
    let before = sim.calls();
    let plain = KINDS.map(|kind| stream.context().malloc(kind, 0));
    for memory in plain.into_iter().chain([stream.malloc_async(0)]) {
        let mut memory = memory?;
        memory.write(0, &[(); 5])?;
        assert!(memory.is_empty() && memory.address() == 0);
    }
    assert_eq!(sim.calls(), before);
    Ok(())
}

fn a_read_follows_the_work_on_the_allocating_stream(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let (first, mut second) = (
        upload(&stream, &vec![1_u32; WORDS])?,
        stream.context().malloc(Space::Device, BYTES)?,
    );
    // SAFETY: these are the allocation's words, in its own stream's order.
    let fill = |value| unsafe { stream.memset_d32_async(first.address(), value, WORDS) };
    fill(2)?;
    same(&download(&first)?, &vec![2_u32; WORDS]);
    fill(3)?;
    second.copy_from(0, &first)?;
    same(&download(&second)?, &vec![3_u32; WORDS]);
    Ok(())
}

fn a_write_is_complete_when_it_returns(env: &Env) -> Result<()> {
    let (stream, values) = (stream(env)?, noise::<u32>(1, WORDS));
    let (mut src, dst) = (
        stream.context().malloc(Space::Device, BYTES)?,
        stream.malloc_async(BYTES)?,
    );
    src.write(0, &values)?;
    // SAFETY: both are as long, and `src` outlives the read below, which waits for the stream.
    unsafe { stream.memcpy_async(dst.address(), src.address(), BYTES) }?;
    same(&download(&dst)?, &values);
    Ok(())
}

fn memory_whose_copy_cannot_be_waited_for_is_never_freed(env: &Env) -> Result<()> {
    let (sim, context) = (env.expect_sim(), super::context(env, 0)?);
    let (mut dst, src) = (
        context.malloc(Space::Device, BYTES)?,
        context.malloc(Space::Device, BYTES)?,
    );
    sim.inject(cuda_sim::Failure::every("cuStreamSynchronize"));
    refused(
        dst.copy_from(0, &src),
        ErrorKind::Driver,
        &["cuStreamSynchronize"],
    );
    sim.clear_failures();
    for memory in [dst, src] {
        refused(memory.read(&mut [0_u8], 0), ErrorKind::Driver, &["lost"]);
    }
    assert_eq!(sim.calls_to("cuMemFree_v2"), 0);
    sim.allow_leaks();
    Ok(())
}

fn stream_ordered_memory_is_made_and_dropped_without_a_wait(env: &Env) -> Result<()> {
    let (stream, values) = (stream(env)?, noise::<u32>(2, WORDS));
    let (src, dst) = (upload(&stream, &values)?, stream.malloc_async(BYTES)?);
    let hold = env.hold_raw(stream.as_raw());
    // SAFETY: both are as long, and are used and freed in their own stream's order.
    unsafe { stream.memcpy_async(dst.address(), src.address(), BYTES) }?;
    drop(src);
    let reused = stream.malloc_async(BYTES)?;
    // SAFETY: as above.
    unsafe { stream.memset_d8_async(reused.address(), 0, BYTES) }?;
    pending(env, || stream.query());
    drop(hold);
    same(&download(&dst)?, &values);
    Ok(())
}

fn more_than_there_is_runs_out_of_memory(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let len = 4 * stream.context().memory_info()?.1;
    refused(
        stream.context().malloc(Space::Device, len),
        ErrorKind::OutOfMemory,
        &["cuMemAlloc_v2"],
    );
    refused(
        stream.malloc_async(len),
        ErrorKind::OutOfMemory,
        &["cuMemAllocAsync"],
    );
    assert_eq!(download::<u8>(&upload(&stream, &[3_u8])?)?, [3]);
    Ok(())
}

fn a_pool_keeps_memory_up_to_its_threshold_until_it_is_trimmed(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let pool = CuMemPool::new(stream.context())?;
    let reserved = || pool.attribute(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
    pool.set_attribute(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
    let address = stream.malloc_from_pool_async(&pool, BYTES)?.into_raw();
    assert_eq!(
        pool.attribute(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?,
        BYTES as u64
    );
    // SAFETY: the memory was allocated on this stream, and never used.
    unsafe { stream.free_async(address) }?;
    stream.synchronize()?;
    assert!(reserved()? >= BYTES as u64);
    pool.trim_to(0)?;
    assert_eq!(reserved()?, 0);
    Ok(())
}

fn registered_memory_is_reached_by_the_device(env: &Env) -> Result<()> {
    match env.sim() {
        Some(_) => simulate(
            Sim::builder().profile(Profile::RegisteredMemory).build(),
            download_to_a_vector,
        ),
        None => download_to_a_vector(env),
    }
}

fn download_to_a_vector(env: &Env) -> Result<()> {
    let (stream, mut host) = (stream(env)?, vec![0_u32; WORDS]);
    let (src, address) = (
        upload(&stream, &vec![9_u32; WORDS])?,
        host.as_mut_ptr().expose_provenance() as u64,
    );
    // SAFETY: the vector outlives its registration, and is not touched until the stream has finished.
    unsafe {
        stream.context().host_register(address, BYTES)?;
        stream.memcpy_async(address, src.address(), BYTES)?;
        stream.synchronize()?;
        stream.context().host_unregister(address)?;
    }
    same(&host, &vec![9; WORDS]);
    assert!(
        env.sim()
            .is_none_or(|sim| sim.usage().pageable_async_copies() == 0)
    );
    Ok(())
}

register! {
    both: [
        random_blocking_copies_match_plain_vectors,
        a_copy_that_does_not_fit_changes_nothing,
        a_read_follows_the_work_on_the_allocating_stream,
        a_write_is_complete_when_it_returns,
        more_than_there_is_runs_out_of_memory,
        a_pool_keeps_memory_up_to_its_threshold_until_it_is_trimmed,
        registered_memory_is_reached_by_the_device,
    ],
    held: [stream_ordered_memory_is_made_and_dropped_without_a_wait],
    sim: [empty_memory_makes_no_driver_call, memory_whose_copy_cannot_be_waited_for_is_never_freed],
}
