//! What the queue's tests share: queues, held buffers and launches.

use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use cuda_copy::{
    Argument, Buffer, Fence, Kernel, LaunchConfig, Pod, Queue, QueueOptions, Space, Stream,
};
pub use cuda_copy_tests::data::{MIB, SPACES, noise, pairs_of_spaces, shuffled};
pub use cuda_copy_tests::expect::{invalid, same};
pub use cuda_copy_tests::threads::{in_parallel, on_another_thread};
use cuda_copy_tests::{Env, Hold, expect, kernels, simulate};
use cuda_sim::{Profile, Sim};

/// The `u32`s in a transfer that just counts as large.
pub const LARGE: usize = MIB / 4;

/// A k that is too long for the mixed kernel, however small m and n are. So [`Env::through_cublas`] leaves
/// such a product to cuBLAS even among other shapes.
pub const LONG_SUM: usize = 136;

/// Chooses what multiplies in an environment.
pub type Way = fn(&Env) -> &Env;
/// The planner's own choice of routes.
pub const PLANNED: Way = |env| env;
/// In the order that one simulator can take them.
pub const WAYS: [Way; 2] = [PLANNED, Env::through_cublas];

pub fn plus(values: &[u32], addend: u32) -> Vec<u32> {
    values.iter().map(|x| x.wrapping_add(addend)).collect()
}

#[track_caller]
pub fn pending(env: &Env, fence: &Fence) {
    expect::pending(env, || fence.is_ready());
}

/// A queue that makes no first-use call while a test holds a stream and stages under 16 MiB.
pub fn warm_queue(env: &Env) -> Result<Queue> {
    let queue = QueueOptions::new()
        .staging_cap(32 * MIB)
        .open(&env.device())?;
    queue.warm_up()?;
    Ok(queue)
}

/// Options under which a few KiB take the workers, the copy streams and many chunks.
pub fn miniature() -> QueueOptions {
    QueueOptions::new()
        .workers(2)
        .large_from(512)
        .chunk_size(1000)
        .staging_cap(4096)
}

/// A new buffer in `space` that holds `values`.
pub fn place<T: Pod>(queue: &Queue, space: Space, values: &[T]) -> Result<Buffer<T>> {
    let mut buffer = Buffer::new(queue.stream(), space, values.len())?;
    queue.write(&mut buffer, values)?;
    Ok(buffer)
}

/// Holds up all later work on `buffer`, whichever stream it takes.
pub fn hold_buffer<T: Pod>(env: &Env, buffer: &mut Buffer<T>) -> Result<Hold> {
    let stream = Stream::new(buffer.device())?;
    let hold = env.hold(&stream);
    let mut operation = stream.operation();
    operation.write(buffer)?;
    operation.submit(|_| anyhow::Ok(()))?;
    Ok(hold)
}

/// Runs `body` on a fresh simulator of `profile`.
pub fn on(profile: Profile, body: impl FnOnce(&Env, &Sim) -> Result<()>) -> Result<()> {
    println!("profile {profile:?}");
    simulate(Sim::builder().profile(profile).build(), |env| {
        body(env, env.expect_sim())
    })
}

/// The calls so far to either form of `cuMemcpyBatchAsync`.
pub fn batch_calls(sim: &Sim) -> u64 {
    sim.calls_to("cuMemcpyBatchAsync") + sim.calls_to("cuMemcpyBatchAsync_v2")
}

/// Loads the suite's kernels once for each device. That waits for held streams, so call it first.
pub fn load_kernels(queue: &Queue) -> Result<()> {
    kernel(queue, kernels::EMPTY).map(drop)
}

fn kernel(queue: &Queue, name: &str) -> Result<Kernel> {
    use kernels::{ADD_U32, BUMP_EACH, EMPTY, FAULT, STACK_U32};
    #[derive(Default)]
    struct Loaded(OnceLock<Vec<Kernel>>);

    let loaded = queue.device().local::<Loaded>();
    if loaded.0.get().is_none() {
        let module = kernels::load(queue.device())?;
        let all = [ADD_U32, BUMP_EACH, EMPTY, FAULT, STACK_U32].map(|name| module.kernel(name));
        _ = loaded.0.set(all.into_iter().collect::<Result<_, _>>()?);
    }
    let mut all = loaded.0.get().into_iter().flatten();
    Ok(all.find(|kernel| kernel.name() == name).unwrap().clone())
}

/// # Safety
///
/// `arguments` must be what [`kernels`] documents for `name`.
pub unsafe fn launch<'a>(
    queue: &'a Queue,
    name: &str,
    arguments: impl Argument<'a>,
) -> Result<Fence> {
    // SAFETY: the caller's terms, and these kernels take any grid.
    Ok(unsafe { queue.launch(&kernel(queue, name)?, LaunchConfig::new(64, 256), arguments) }?)
}

/// Enqueues `dst = src + addend`.
pub fn add(queue: &Queue, dst: &mut Buffer<u32>, src: &Buffer<u32>, addend: u32) -> Result<Fence> {
    let len = dst.len().min(src.len()) as u64;
    // SAFETY: both buffers hold `len` elements.
    unsafe { launch(queue, kernels::ADD_U32, (dst, src, addend, len)) }
}

/// Enqueues `counters += addend`.
pub fn bump(queue: &Queue, counters: &mut Buffer<u32>, addend: u32) -> Result<Fence> {
    let len = counters.len() as u64;
    let table = queue.pointer_array_mut([counters])?;
    // SAFETY: the table lists one array of `len` elements.
    unsafe { launch(queue, kernels::BUMP_EACH, (&table, 1_u64, len, addend)) }
}

/// Enqueues laying `parts`, each `len` long, end to end in a new buffer. The table of addresses and
/// the dims are gone from the host when it returns.
pub fn stack(queue: &Queue, parts: &[&Buffer<u32>], len: usize) -> Result<Buffer<u32>> {
    assert!(parts.iter().all(|part| part.len() >= len));
    let table = queue.pointer_array(parts.iter().copied())?;
    let dims = queue.upload_many([&[parts.len() as u64, len as u64]])?;
    let mut stacked = queue.alloc(parts.len() * len)?;
    // SAFETY: the dims describe the table, its targets and the destination.
    unsafe { launch(queue, kernels::STACK_U32, (&mut stacked, &table, &dims[0])) }?;
    Ok(stacked)
}

/// Returns once another thread has made `condition` true.
pub fn until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_micros(200));
    }
}

/// The calls so far that pin, unpin or stall the device to free.
pub fn costly_calls(sim: &Sim) -> [u64; 4] {
    [
        "cuMemHostAlloc",
        "cuMemFreeHost",
        "cuMemAlloc_v2",
        "cuMemFree_v2",
    ]
    .map(|name| sim.calls_to(name))
}
