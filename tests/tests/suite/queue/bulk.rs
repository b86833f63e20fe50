//! The routes of large transfers: what crosses the link by a copy engine, and how many calls that takes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use cuda_copy::{Buffer, Extent, Pitch, Queue, QueueOptions, Space};
use cuda_copy_kernels::{convert, fill, strided};
use cuda_copy_tests::transfers::{Job, Memory, Transfer};
use cuda_copy_tests::{Env, register};
use cuda_sim::Sim;

use super::support::*;

const KIB: usize = 1 << 10;

/// What a transfer has become.
#[derive(Debug, PartialEq)]
struct Taken {
    /// The launches of the strided kernel, and of any.
    launches: [u64; 2],
    pitched_copies: u64,
    host_functions: u64,
    /// The bytes of pinned memory that kernels have touched.
    by_kernels: u64,
}

/// Counts the launches of the strided kernel.
fn watch(sim: &Sim) -> Arc<AtomicUsize> {
    let count = Arc::new(AtomicUsize::new(0));
    let seen = count.clone();
    sim.watch_kernel(strided::ENTRY, move |_| _ = seen.fetch_add(1, Relaxed));
    count
}

fn taken(env: &Env, queue: &Queue, line: &str) -> Result<Taken> {
    let (sim, draw) = (env.expect_sim(), line.parse::<Transfer>()?);
    let [(mut host, mut to), (source, from)] = [0, 1].map(|end| {
        let (len, space) = (draw.lens()[end], draw.call.spaces()[end]);
        (
            vec![0_u8; len],
            space.map(|it| Buffer::<u8>::zeros(queue.stream(), it, len).unwrap()),
        )
    });
    queue.synchronize()?;
    let dst = to.as_mut().map_or(Memory::Pageable(&mut host[..]), |it| {
        Memory::Buffer(it.as_slice_mut())
    });
    let src = from.as_ref().map_or(Memory::Pageable(&source[..]), |it| {
        Memory::Buffer(it.as_slice())
    });
    let counts = || {
        let [a, b, c] =
            ["cuLaunchKernel", "cuMemcpy2DAsync_v2", "cuLaunchHostFunc"].map(|it| sim.calls_to(it));
        [a, b, c, sim.usage().pinned_bytes_by_kernels()]
    };
    let (strided, before) = (watch(sim), counts());
    Job::new(draw).run(queue, dst, src)?.wait()?;
    let [launches, pitched_copies, host_functions, by_kernels] =
        [0, 1, 2, 3].map(|at| counts()[at] - before[at]);
    Ok(Taken {
        launches: [strided.load(Relaxed) as u64, launches],
        pitched_copies,
        host_functions,
        by_kernels,
    })
}

fn no_kernel_moves_bulk_bytes_over_the_link(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    for line in [
        "write-pitched 65536x16 pitch=32,16",
        "read-pitched 65536x16 pitch=16,32",
        "pitched-up 65536x16 pitch=32,32",
        "pitched-down 65536x16 pitch=16,32",
        "pitched-down 131072x8 pitch=16,16",
        "upload-array 512x2048 view=8,1,0",
        "read-array 512x2048 view=8,1,0",
        "write-as 524288x1 types=F32,I16",
        "read-as 524288x1 types=F16,F32",
        "write-many 1024x8192 pitch=16384,8192",
        "write-many 64x16384 pitch=32768,16384",
        "download-many 1024x8192 pitch=8192,16384",
        "blocks-down 64x16384 pitch=131072,32768",
        "blocks-up 64x16384 pitch=32768,131072",
        // They are neighbours on the host, in another order.
        "blocks-down 1024x1024 pitch=1024,2048",
        "blocks-up 1024x1024 pitch=2048,1024",
    ] {
        // The tables of the lists are all that is left.
        let taken = taken(env, &queue, line).context(line)?;
        assert!(
            taken.launches[1] > 0 && taken.by_kernels <= 24 * 2048,
            "{line}: {taken:?}"
        );
    }
    Ok(())
}

fn small_blocks_and_small_batches_cross_by_the_kernel(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    let by_kernel = |count: usize, len: usize| {
        let mut host = Buffer::<u8>::new(queue.stream(), Space::Pinned, 2 * count * len)?;
        let (cache, usage) = (queue.zeros(count * len)?, || env.expect_sim().usage());
        let before = usage().pinned_bytes_by_kernels();
        queue
            .copy_blocks(&mut host, &cache, len, (0..count).map(|at| (2 * at, at)))?
            .wait()?;
        anyhow::Ok(usage().pinned_bytes_by_kernels() - before >= (count * len) as u64)
    };
    assert!(!by_kernel(64, 16 * KIB)? && by_kernel(63, 16 * KIB)? && by_kernel(65, 16 * KIB - 1)?);
    let list = taken(env, &queue, "download-many 1023x8192 pitch=8192,16384")?;
    assert!(list.by_kernels >= 1023 * 8192);
    // A loop would cost the host more than the kernel costs the GPU.
    env.device().allow_batch_copy(false);
    assert!(!by_kernel(9, 128 * KIB)? && by_kernel(9, 128 * KIB - 1)?);
    Ok(())
}

fn a_window_leaves_the_driver_only_where_that_is_slow(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    // The strided kernel's launches, the driver's pitched copies, and host functions.
    for (line, expected) in [
        ("pitched-device 2047x1 pitch=2,2", [0, 1, 0]),
        ("pitched-device 2048x1 pitch=2,2", [1, 0, 0]),
        ("pitched-device 4x9 pitch=10,10 layers=2", [1, 0, 0]),
        ("pitched-device 4096x1025 pitch=1026,1026", [0, 1, 0]),
        ("pitched-device 511x8192 pitch=8208,8192", [0, 1, 0]),
        ("pitched-device 512x8192 pitch=8208,8192", [1, 0, 0]),
        ("write-pitched 8192x32 pitch=64,32", [1, 0, 0]),
        ("write-pitched 8192x64 pitch=128,64", [0, 1, 0]),
        ("write-pitched 8192x1 pitch=1,2", [0, 0, 0]),
        ("pitched-up 70000x2 pitch=4,8", [1, 0, 0]),
        ("pitched-up 70000x2 pitch=4,9", [1, 0, 1]),
        ("pitched-down 65536x2 pitch=4,2", [1, 0, 0]),
        ("pitched-down 65537x2 pitch=4,2", [0, 0, 1]),
        ("pitched-down 40000x32 pitch=64,32", [0, 1, 0]),
        ("pitched-host 32768x16 pitch=32,32", [1, 0, 0]),
        ("pitched-host 32769x16 pitch=32,32", [0, 0, 1]),
        ("pitched-host 64x16 pitch=32,32", [0, 0, 0]),
        ("pitched-down 2048x2000 pitch=2001,2001 layers=8", [0, 8, 0]),
        (
            "pitched-down 1200x2000 pitch=2001,2001 layers=300",
            [0, 4, 0],
        ),
        ("pitched-down 90000x81 pitch=107,159 layers=300", [1, 0, 1]),
        ("upload-array 64x128 view=1,1,0", [1, 0, 0]),
        ("upload-array 64x127 view=1,1,0", [0, 0, 0]),
        ("upload-array 64x255 layers=8 view=1,2,0", [1, 0, 0]),
        ("upload-array 64x256 layers=8 view=1,2,0", [0, 0, 0]),
    ] {
        let taken = taken(env, &queue, line).context(line)?;
        assert_eq!(
            [
                taken.launches[0],
                taken.pitched_copies,
                taken.host_functions
            ],
            expected,
            "{line}"
        );
    }
    let queue = QueueOptions::new()
        .kernel_from(usize::MAX)
        .open(&env.device())?;
    assert_eq!(
        taken(env, &queue, "pitched-device 1024x8192 pitch=8208,8192")?.launches,
        [0, 0]
    );
    Ok(())
}

fn a_fill_takes_one_launch_or_a_few_however_long(env: &Env) -> Result<()> {
    let queue = Queue::new(&env.device())?;
    for (width, launches) in [(1, 0), (4, 0), (3, 1), (12, 1), (64, 1), (72, 3), (256, 5)] {
        let taken = taken(env, &queue, &format!("fill 20000x{width} seed=1"))?;
        assert_eq!(taken.launches[1], launches, "{width}");
    }
    assert_eq!(env.expect_sim().calls_to("cuMemcpyAsync"), 0);
    Ok(())
}

fn a_spare_buffer_is_filled_with_no_scratch(env: &Env) -> Result<()> {
    let (queue, pool) = (warm_queue(env)?, env.device().pool(Space::Device));
    assert_eq!(
        taken(env, &queue, "blocks-up 32x65536 pitch=65536,262144")?.launches,
        [0, 0]
    );
    assert_eq!(pool.usage()?.peak_live, 2 * MIB);

    // A part of a cache is not one, and its blocks cross while earlier work has the cache.
    let (mut cache, host) = (
        queue.alloc::<u8>(4 * MIB)?,
        place(&queue, Space::Pinned, &noise(1, 2 * MIB))?,
    );
    let hold = hold_buffer(env, &mut cache)?;
    queue.copy_blocks(cache.slice_mut(..2 * MIB)?, &host, MIB, [(0, 1), (1, 0)])?;
    host.fence()?.wait()?;
    drop(hold);
    Ok(())
}

fn scratch_is_a_few_chunks_however_uneven_a_transfer_is(env: &Env) -> Result<()> {
    let options = QueueOptions::new()
        .chunk_size(64 * KIB)
        .large_from(64 * KIB);
    let (queue, pool) = (
        options.open(&env.device())?,
        env.device().pool(Space::Device),
    );
    let (mut device, host) = (
        queue.zeros::<u8>(MIB)?,
        Buffer::zeros(queue.stream(), Space::Pinned, 2 * MIB)?,
    );
    let (far, extent) = (
        Pitch::new(4).layer(3 * MIB / 2),
        Extent::new(4, 60_001).layers(2),
    );
    queue.copy_pitched(&mut device, Pitch::new(8), &host, far, extent)?;
    let pieces = (0..100)
        .map(|at| 2 * at..2 * at + 1)
        .chain(std::iter::once(0..MIB));
    queue
        .download_many(pieces.map(|it| device.slice(it).unwrap()))?
        .wait()?;
    assert!(pool.usage()?.peak_live <= MIB + 128 * KIB);
    Ok(())
}

fn without_pools_a_conversion_of_pinned_memory_does_not_wait(env: &Env) -> Result<()> {
    env.platform().allow_memory_pools(false);
    let queue = miniature().open(&env.device())?;
    env.device().pool(Space::Device).set_retire_budget(0);
    let (host, mut floats) = (
        place(&queue, Space::Pinned, &[3_u8; 9000])?,
        queue.alloc::<f32>(9000)?,
    );
    queue.copy_as(&mut floats, &host)?;
    let hold = hold_buffer(env, &mut floats)?;
    pending(env, &queue.copy_scaled(&mut floats, &host, 2.0, 0.0)?);
    drop(hold);
    same(&queue.to_vec(&floats)?, &[6.0; 9000]);
    Ok(())
}

fn warming_up_loads_every_kernel_of_a_transfer(env: &Env) -> Result<()> {
    let (sim, seen) = (env.expect_sim(), Arc::new(AtomicUsize::new(0)));
    for entry in [
        strided::ENTRY,
        fill::ENTRY,
        convert::ENTRY,
        cuda_copy_kernels::ENTRY,
    ] {
        let seen = seen.clone();
        sim.watch_kernel(entry, move |_| _ = seen.fetch_add(1, Relaxed));
    }
    warm_queue(env)?;
    assert_eq!(seen.load(Relaxed), 4);
    Ok(())
}

/// Each goes in two legs. The first is held, so the second would meet old bytes if it did not wait.
fn transfers_of_two_legs_wait_for_nothing_and_keep_their_order(env: &Env) -> Result<()> {
    const ROWS: usize = 3 << 19;
    let (queue, values) = (warm_queue(env)?, noise::<u8>(1, 2 * ROWS));
    let (apart, dense, extent) = (Pitch::new(2), Pitch::new(1), Extent::new(1, ROWS));
    let (mut first, mut back) = (
        place(&queue, Space::Pinned, &values)?,
        place(&queue, Space::Pinned, &values)?,
    );
    let (mut bytes, mut floats) = (queue.zeros::<u8>(ROWS)?, queue.zeros::<f32>(2 * ROWS)?);
    let hold = hold_buffer(env, &mut first)?;
    queue.fill(&mut first, 7)?;
    queue.copy_scaled(&mut floats, &first, 2.0, 1.0)?;
    queue.copy_pitched(&mut bytes, dense, &first, apart, extent)?;
    pending(
        env,
        &queue.copy_pitched(&mut back, apart, &bytes, dense, extent)?,
    );
    queue.fill(&mut bytes, 0)?;
    drop((first, bytes, hold));
    same(
        back.view()?,
        Vec::from_iter(values.chunks(2).map(|it| [7, it[1]])).as_flattened(),
    );
    same(&queue.to_vec(&floats)?, &vec![15.0; 2 * ROWS]);
    Ok(())
}

/// Driver 580's batch call can read the end of a memset too early.
fn a_batch_of_uploads_sees_the_fill_before_it(env: &Env) -> Result<()> {
    let queue = QueueOptions::new()
        .kernel_from(usize::MAX)
        .open(&env.device())?;
    let (mut host, mut cache) = (
        Buffer::<u8>::new(queue.stream(), Space::Pinned, MIB / 2)?,
        queue.alloc(MIB / 2)?,
    );
    let sizes = [64, 256, 8 * KIB, 64 * KIB]
        .into_iter()
        .flat_map(|len| [1, 2, 3].map(|count| (len, count)));
    for ((len, count), value) in sizes.cycle().zip(1..=120) {
        let (hold, calls) = (env.hold(queue.stream()), env.sim().map(batch_calls));
        queue.fill(host.slice_mut(..count * len)?, value)?;
        queue.copy_blocks(
            &mut cache,
            &host,
            len,
            (0..count).map(|at| (count - 1 - at, at)),
        )?;
        assert_eq!(
            env.sim().map(batch_calls),
            calls.map(|it| it + u64::from(count > 1))
        );
        drop(hold);
        same(
            &queue.to_vec(cache.slice(..count * len)?)?,
            &vec![value; count * len],
        );
    }
    Ok(())
}

/// More rows than one launch takes, with offsets past 4 GiB.
fn a_window_of_over_a_billion_rows_is_right(env: &Env) -> Result<()> {
    const ROWS: usize = 251 * 4_600_000;
    let (queue, ramp) = (
        Queue::new(&env.device())?,
        std::array::from_fn::<u8, 251, _>(|at| at as u8),
    );
    let (mut src, mut dst) = (queue.alloc::<u8>(ROWS)?, queue.zeros::<u8>(5 * ROWS)?);
    queue.fill(src.as_slice_mut().cast()?, ramp)?;
    queue.copy_pitched(
        &mut dst,
        Pitch::new(5),
        &src,
        Pitch::new(1),
        Extent::new(1, ROWS),
    )?;
    for row in [0, (1 << 32) / 5 - 500, (1 << 30) - 500, ROWS - 1000] {
        let expected = Vec::from_iter((row..row + 1000).map(|it| [(it % 251) as u8, 0, 0, 0, 0]));
        same(
            &queue.to_vec(dst.slice(5 * row..5 * (row + 1000))?)?,
            expected.as_flattened(),
        );
    }
    Ok(())
}

register! {
    held: [transfers_of_two_legs_wait_for_nothing_and_keep_their_order, a_batch_of_uploads_sees_the_fill_before_it],
    huge: [a_window_of_over_a_billion_rows_is_right],
    sim: [
        no_kernel_moves_bulk_bytes_over_the_link,
        small_blocks_and_small_batches_cross_by_the_kernel,
        a_window_leaves_the_driver_only_where_that_is_slow,
        a_fill_takes_one_launch_or_a_few_however_long,
        a_spare_buffer_is_filled_with_no_scratch,
        scratch_is_a_few_chunks_however_uneven_a_transfer_is,
        without_pools_a_conversion_of_pinned_memory_does_not_wait,
        warming_up_loads_every_kernel_of_a_transfer,
    ],
}
