//! Many copies in one call give the right bytes, and no others, on every route and in every space.

use std::ops::Range;
use std::ptr;

use anyhow::Result;
use cuda_copy::{Queue, QueueOptions, Space, Stream};
use cuda_copy_tests::pieces::{blocks_copied, carve};
use cuda_copy_tests::{Env, register};
use cuda_sim::{Failure, Profile};

use super::support::*;

/// A queue for each route: the planner's choice, the kernel, the driver, a mix of the two, tiny
/// chunks with swaps through scratch, and the legacy stream, which the batch call rejects.
fn routes(env: &Env) -> Result<Vec<Queue>> {
    let (device, new) = (env.device(), QueueOptions::new);
    let own = [
        new(),
        new().kernel_from(1).kernel_below(usize::MAX),
        new().kernel_from(usize::MAX),
        new().kernel_below(20),
        miniature(),
    ];
    let mut queues = own
        .into_iter()
        .map(|options| options.open(&device))
        .collect::<Result<Vec<_>, _>>()?;
    // SAFETY: the legacy stream is never destroyed.
    let legacy = unsafe { Stream::from_raw(&device, ptr::null_mut()) }?;
    queues.push(new().kernel_from(usize::MAX).over(&legacy));
    Ok(queues)
}

/// Calls `body` on every route with every destination space and source space.
fn everywhere(env: &Env, body: impl Fn(&Queue, Space, Space) -> Result<()>) -> Result<()> {
    for (route, queue) in routes(env)?.iter().enumerate() {
        for (to, from) in pairs_of_spaces() {
            println!("route {route}, {from} to {to}");
            body(queue, to, from)?;
        }
    }
    Ok(())
}

const LENGTHS: [usize; 13] = [1, 0, 2, 3, 15, 16, 17, 31, 64, 100, 255, 517, 4099];
const ARENA: usize = 32 << 10;

/// Ranges in order, with guard bytes between them. Real `i` starts `skew(i)` past a multiple of 16.
fn ranges(skew: impl Fn(usize) -> usize) -> Vec<Range<usize>> {
    let mut end = 0_usize;
    let next = |index| {
        let start = (end + 1).next_multiple_of(16) + skew(index) % 16;
        end = start + LENGTHS[index % LENGTHS.len()];
        start..end
    };
    (0..64).map(next).collect()
}

fn copy_many_touches_only_its_ranges(env: &Env) -> Result<()> {
    let (targets, sources) = (ranges(|i| i), ranges(|i| i * 5 + i / 16));
    let (source, guards) = (noise::<u8>(1, ARENA), noise::<u8>(2, ARENA));
    let mut expected = guards.clone();
    for (to, from) in targets.iter().zip(&sources) {
        expected[to.clone()].copy_from_slice(&source[from.clone()]);
    }
    everywhere(env, |queue, to, from| {
        let (mut dst, src) = (place(queue, to, &guards)?, place(queue, from, &source)?);
        let sources = sources
            .iter()
            .map(|range| src.slice(range.clone()).unwrap());
        queue.copy_many(
            carve(dst.as_slice_mut(), targets.iter().cloned())?
                .into_iter()
                .zip(sources),
        )?;
        same(&queue.to_vec(&dst)?, &expected);
        Ok(())
    })
}

fn one_batch_mixes_spaces_and_buffers(env: &Env) -> Result<()> {
    for queue in routes(env)? {
        let values: Vec<_> = (0..45).map(|i| noise::<u16>(i, 1 + 37 * i)).collect();
        let (mut targets, mut sources) = (Vec::new(), Vec::new());
        for (i, values) in values.iter().enumerate() {
            targets.push(place(&queue, SPACES[i % 3], &vec![0_u16; values.len()])?);
            sources.push(place(&queue, SPACES[i / 3 % 3], values)?);
        }
        queue.copy_many(targets.iter_mut().zip(&sources))?.wait()?;
        assert!(targets.iter().all(|target| target.is_ready().unwrap()));
        same(&queue.download_many(&targets)?.wait()?, &values.concat());
    }
    Ok(())
}

fn write_many_touches_only_its_ranges(env: &Env) -> Result<()> {
    let (source, guards, targets) = (noise::<u8>(1, ARENA), noise::<u8>(2, ARENA), ranges(|i| i));
    let writes: Vec<_> = (shuffled(3, targets.len()).into_iter())
        .map(|i| (targets[i].start, &source[i * 7..][..targets[i].len()]))
        .collect();
    for queue in routes(env)? {
        for (space, skew) in SPACES
            .into_iter()
            .flat_map(|space| [(space, 0), (space, 5)])
        {
            let (mut dst, mut expected) = (place(&queue, space, &guards)?, guards.clone());
            queue.write_many(dst.slice_mut(skew..)?, writes.iter().copied())?;
            for (offset, bytes) in &writes {
                expected[skew + offset..][..bytes.len()].copy_from_slice(bytes);
            }
            same(&queue.to_vec(&dst)?, &expected);
        }
    }
    Ok(())
}

fn download_many_packs_its_sources_in_the_order_given(env: &Env) -> Result<()> {
    let (source, ranges) = (noise::<u8>(1, ARENA), ranges(|i| i));
    let picks = || {
        shuffled(2, 100)
            .into_iter()
            .map(|i| ranges[i % ranges.len()].clone())
    };
    let expected = picks()
        .map(|range| &source[range])
        .collect::<Vec<_>>()
        .concat();
    for queue in routes(env)? {
        for space in SPACES {
            let src = place(&queue, space, &source)?;
            let download = queue.download_many(picks().map(|range| src.slice(range).unwrap()))?;
            drop(src);
            same(&download.wait()?, &expected);
        }
    }
    Ok(())
}

fn upload_many_gives_aligned_buffers_of_one_allocation(env: &Env) -> Result<()> {
    let sources = LENGTHS.map(|len| noise::<[u8; 3]>(len, len));
    for queue in routes(env)? {
        let mut buffers = queue.upload_many(&sources)?;
        assert_eq!(buffers.len(), sources.len());
        let mut next = None;
        for buffer in buffers.iter().filter(|buffer| !buffer.is_empty()) {
            let address = queue.stream().operation().read(buffer)?;
            assert!(address % 256 == 0 && next.is_none_or(|next| next == address));
            next = Some(address + (3 * buffer.len() as u64).next_multiple_of(256));
        }
        // Each outlives, and may be written beside, the others.
        for source in sources.iter().rev() {
            let mut buffer = buffers.pop().unwrap();
            same(&queue.to_vec(&buffer)?, source);
            queue.fill(&mut buffer, [0xFF; 3])?;
        }
    }
    Ok(())
}

fn copy_blocks_touches_only_its_blocks(env: &Env) -> Result<()> {
    let sources = shuffled(2, 40).into_iter().map(|block| block / 2);
    let pairs: Vec<_> = shuffled(1, 40).into_iter().zip(sources).take(25).collect();
    everywhere(env, |queue, to, from| {
        for (len, skew) in [(1, 0), (67, 3), (4096, 0)] {
            let (source, mut guards) = (noise(3, 20 * len), noise(4, 40 * len + 9));
            let (mut dst, src) = (place(queue, to, &guards)?, place(queue, from, &source)?);
            queue.copy_blocks(dst.slice_mut(skew..)?, &src, len, pairs.clone())?;
            let changed = blocks_copied(&guards[skew..], &source, len, &pairs);
            guards[skew..].copy_from_slice(&changed);
            same(&queue.to_vec(&dst)?, &guards);
        }
        Ok(())
    })
}

fn copy_blocks_within_reads_every_source_first(env: &Env) -> Result<()> {
    let apart = (0..20).map(|i| (39 - i, i / 2)).collect();
    let shifted = (0..39).map(|i| (i + 1, i)).collect();
    let permuted = shuffled(1, 40).into_iter().zip(0..).collect();
    let cases: [Vec<_>; 4] = [apart, shifted, permuted, vec![(3, 3), (1, 2), (2, 1)]];
    let values = noise::<u8>(1, 40 * 67 + 5);
    for queue in routes(env)? {
        for space in SPACES {
            for pairs in &cases {
                let mut buffer = place(&queue, space, &values)?;
                queue.copy_blocks_within(&mut buffer, 67, pairs.clone())?;
                same(
                    &queue.to_vec(&buffer)?,
                    &blocks_copied(&values, &values, 67, pairs),
                );
            }
        }
    }
    Ok(())
}

fn a_bad_entry_is_refused_before_anything_moves(env: &Env) -> Result<()> {
    for queue in routes(env)? {
        let (mut dst, src) = (queue.zeros::<u32>(402)?, queue.upload(&[1_u32; 400])?);
        let blocks = |last| (0..99).map(|i| (i, 98 - i)).chain([last]);
        for (last, text) in [
            ((100, 0), "pair 99 copies block 0 to block 100"),
            ((99, 100), "pair 99 copies block 100 to block 99"),
            ((usize::MAX, 0), "pair 99"),
            ((7, 0), "block 7 is the destination of two pairs"),
        ] {
            invalid(queue.copy_blocks(&mut dst, &src, 4, blocks(last)), &[text]);
            invalid(queue.copy_blocks_within(&mut dst, 4, blocks(last)), &[text]);
        }
        invalid(
            queue.copy_blocks(&mut dst, &src, usize::MAX, [(0, 0)]),
            &["has 0 blocks"],
        );

        for (last, text) in [
            (
                399,
                "write 99 puts 4 elements at 399, but the destination has 402",
            ),
            (usize::MAX, "write 99"),
            (395, "the writes to 392..396 and 395..399 overlap"),
        ] {
            let writes = (0..99)
                .map(|i| 4 * i)
                .chain([last])
                .map(|at| (at, &[1_u32; 4]));
            invalid(queue.write_many(&mut dst, writes), &[text]);
        }
        let sources = src.as_slice().chunks(4)?.chain([src.slice(..3)?]);
        invalid(
            queue.copy_many(dst.as_slice_mut().chunks(4)?.zip(sources)),
            &["copy 100 has a destination of 2 elements but a source of 3"],
        );
        same(&queue.to_vec(&dst)?, &[0; 402]);
    }
    Ok(())
}

fn every_batch(env: &Env) -> Result<()> {
    copy_many_touches_only_its_ranges(env)?;
    one_batch_mixes_spaces_and_buffers(env)?;
    write_many_touches_only_its_ranges(env)?;
    download_many_packs_its_sources_in_the_order_given(env)?;
    copy_blocks_within_reads_every_source_first(env)
}

fn batches_are_right_with_the_batch_call_forbidden(env: &Env) -> Result<()> {
    env.device().allow_batch_copy(false);
    let outcome = every_batch(env);
    env.device().allow_batch_copy(true);
    assert!(env.sim().is_none_or(|sim| batch_calls(sim) == 0));
    outcome
}

fn batches_are_right_on_lesser_machines(_: &Env) -> Result<()> {
    use Profile::*;
    [Cuda12_8, Cuda12_0, NoMemoryPools, NoConcurrentManagedAccess]
        .into_iter()
        .try_for_each(|profile| on(profile, |env, _| every_batch(env)))
}

fn batches_use_the_driver_when_the_module_cannot_load(env: &Env) -> Result<()> {
    const JIT_COMPILER_NOT_FOUND: u32 = 221;
    let sim = env.expect_sim();
    sim.inject(Failure::every("cuModuleLoadDataEx").code(JIT_COMPILER_NOT_FOUND));
    Queue::new(&env.device())?.warm_up()?;
    let tries = sim.failures_injected();
    every_batch(env)?;
    assert_eq!(sim.failures_injected(), tries, "each load is tried once");
    assert_eq!(sim.calls_to("cuLaunchKernel"), 0);
    Ok(())
}

fn batches_cross_devices_with_and_without_peer_access(_: &Env) -> Result<()> {
    for (profile, enable) in [
        (Profile::TwoGpus, true),
        (Profile::TwoGpus, false),
        (Profile::TwoGpusNoPeerAccess, false),
    ] {
        on(profile, |env, sim| {
            let (here, there) = (Queue::new(&env.device())?, Queue::new(&sim.device(1)?)?);
            if enable {
                here.device().enable_peer_access(there.device())?;
            }
            let (values, pairs) = (noise::<u8>(1, 640), || shuffled(1, 40).into_iter().zip(0..));
            let (mut near, mut far) = (here.zeros(640)?, there.upload(&values)?);
            here.copy_blocks(&mut near, &far, 16, pairs())?;
            let expected = blocks_copied(&values, &values, 16, &pairs().collect::<Vec<_>>());
            here.copy_many(
                far.as_slice_mut()
                    .chunks(16)?
                    .zip(near.as_slice().chunks(16)?)
                    .rev(),
            )?;
            same(&there.to_vec(&far)?, &expected);
            Ok(())
        })?;
    }
    Ok(())
}

register! {
    both: [
        copy_many_touches_only_its_ranges,
        one_batch_mixes_spaces_and_buffers,
        write_many_touches_only_its_ranges,
        download_many_packs_its_sources_in_the_order_given,
        upload_many_gives_aligned_buffers_of_one_allocation,
        copy_blocks_touches_only_its_blocks,
        copy_blocks_within_reads_every_source_first,
        a_bad_entry_is_refused_before_anything_moves,
    ],
    alone: [batches_are_right_with_the_batch_call_forbidden],
    sim: [
        batches_are_right_on_lesser_machines,
        batches_use_the_driver_when_the_module_cannot_load,
        batches_cross_devices_with_and_without_peer_access,
    ],
}
