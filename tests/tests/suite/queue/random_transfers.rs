//! The explorer's transfers, with every byte checked.

use anyhow::{Context, Result};
use cuda_copy::{Buffer, Queue, QueueOptions, Space};
use cuda_copy_tests::expect::compare;
use cuda_copy_tests::transfers::{Call, Job, Memory, Transfer};
use cuda_copy_tests::{Env, register};
use cuda_sim::Failure;
use cuda_sys::driver::CUresult;

use super::support::*;

/// What stands in for the device memory at a transfer's ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Twist {
    Plain,
    /// The destination's, or the source's.
    Moved(usize, Space),
    Captured,
}

pub fn check(queue: &Queue, draw: Transfer, twist: Twist) -> Result<()> {
    let (job, [dst_len, src_len], mut spaces) = (Job::new(draw), draw.lens(), draw.call.spaces());
    if let Twist::Moved(end, space) = twist
        && spaces[end] == Some(Space::Device)
    {
        spaces[end] = Some(space);
    }
    let (mut found, source) = (noise::<u8>(1, dst_len), noise::<u8>(2, src_len));
    let mut expected = found.clone();
    job.imitate(&mut expected, &source)?;

    // With the default settings, so that it makes few calls.
    let plain = Queue::from_stream(queue.stream());
    let on =
        |space: Option<Space>, bytes: &[u8]| space.map(|it| place(&plain, it, bytes)).transpose();
    let (mut to, from): (Option<Buffer<u8>>, _) = (on(spaces[0], &found)?, on(spaces[1], &source)?);
    let dst = to.as_mut().map_or(Memory::Pageable(&mut found[..]), |it| {
        Memory::Buffer(it.as_slice_mut())
    });
    let src = from.as_ref().map_or(Memory::Pageable(&source[..]), |it| {
        Memory::Buffer(it.as_slice())
    });
    let output = if twist == Twist::Captured
        && spaces[0] == Some(Space::Device)
        && spaces[1] != Some(Space::Pinned)
    {
        let (graph, output) = queue.capture(|q| job.run(q, dst, src))?;
        queue.replay(&graph)?;
        output
    } else {
        job.run(queue, dst, src)?
    };
    drop(from);
    let found = match (output.contents(&plain)?, to) {
        (Some(new), _) => new,
        (None, Some(buffer)) => plain.to_vec(&buffer)?,
        (None, None) => found,
    };
    compare(&found, &expected)
}

/// So many draws of each call, of up to `most` bytes.
fn sweep(queue: &Queue, seed: u32, count: u32, most: usize, twists: &[Twist]) -> Result<()> {
    for (&call, index) in Call::ALL
        .iter()
        .flat_map(|call| (0..count).map(move |index| (call, index)))
    {
        let (draw, twist) = (
            call.draw(seed, index, most / 256..=most),
            twists[index as usize % twists.len()],
        );
        check(queue, draw, twist).with_context(|| format!("`{draw}`, {twist:?}"))?;
    }
    Ok(())
}

const TWISTS: [Twist; 7] = [
    Twist::Plain,
    Twist::Plain,
    Twist::Captured,
    Twist::Moved(0, Space::Pinned),
    Twist::Moved(1, Space::Pinned),
    Twist::Moved(0, Space::Managed),
    Twist::Moved(1, Space::Managed),
];

fn they_are_right_with_the_default_settings(env: &Env) -> Result<()> {
    let (count, most) = if env.sim().is_some() {
        (4, MIB / 4)
    } else {
        (42, 8 * MIB)
    };
    sweep(&Queue::new(&env.device())?, 1, count, most, &TWISTS)
}

fn they_are_right_in_many_chunks_by_any_route(env: &Env) -> Result<()> {
    let options = [
        miniature().kernel_from(1).kernel_below(256),
        miniature().chunk_size(1024).kernel_below(32),
        miniature().kernel_from(usize::MAX),
        QueueOptions::new()
            .chunk_size(usize::MAX)
            .staging_cap(usize::MAX)
            .large_from(0)
            .kernel_from(0)
            .kernel_below(usize::MAX),
    ];
    (options.into_iter().zip(2..)).try_for_each(|(options, seed)| {
        sweep(&options.open(&env.device())?, seed, 14, 8 << 10, &TWISTS)
    })
}

fn they_are_right_without_our_kernels(env: &Env) -> Result<()> {
    let missing = CUresult::CUDA_ERROR_JIT_COMPILER_NOT_FOUND.0;
    (env.expect_sim()).inject(Failure::every("cuModuleLoadDataEx").code(missing));
    let queue = miniature()
        .kernel_from(1)
        .kernel_below(256)
        .open(&env.device())?;
    let calls = Call::ALL.iter().filter(|&&it| it != Call::CopyAs);
    for (&call, index) in calls.cycle().zip(0..200) {
        let draw = call.draw(5, index, 64..=8 << 10);
        check(&queue, draw, Twist::Plain).with_context(|| draw.to_string())?;
    }
    Ok(())
}

fn they_are_right_with_no_room_for_scratch(env: &Env) -> Result<()> {
    let queue = QueueOptions::new()
        .large_from(512)
        .chunk_size(2048)
        .kernel_from(1)
        .open(&env.device())?;
    let pool = env.device().pool(Space::Device);
    for line in [
        "write-pitched 2048x1 pitch=2,2",
        "read-pitched 2048x1 pitch=2,2",
        "pitched-up 2048x1 pitch=2,2",
        "write-many 256x8 pitch=16,16",
        "download-many 256x8 pitch=8,16",
        "blocks-down 256x8 pitch=16,16",
        "write-as 1024x1 types=F32,U8",
        "read-as 1024x1 types=F16,F32",
        "read-array 64x64 view=1,1,0",
    ] {
        // Each has 4 KiB on the device.
        pool.set_cap(Some(4096))?;
        check(&queue, line.parse()?, Twist::Plain).context(line)?;
    }
    assert_eq!(pool.usage()?.peak_live, 4096);
    Ok(())
}

register! {
    both: [they_are_right_with_the_default_settings, they_are_right_in_many_chunks_by_any_route],
    sim: [they_are_right_without_our_kernels, they_are_right_with_no_room_for_scratch],
}
