//! Pools: their counts, caps and trimming, and what happens when memory runs out.

use anyhow::Result;
use cuda_copy::{Buffer, ErrorKind, Space};
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::{Failure, Profile, Sim};

use super::support::*;

fn usage_follows_buffers_and_trim_gives_memory_back(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    for space in SPACES {
        let pool = env.device().pool(space);
        let kept = filled(&stream, space, 1)?;
        let dropped = Buffer::<u8>::zeros(&stream, space, 4 * MIB)?;
        assert_eq!(pool.usage()?.live, 5 * MIB, "{space}");
        drop(dropped);
        stream.synchronize()?;
        let usage = pool.usage()?;
        assert_eq!(
            (usage.live, usage.peak_live, usage.retired),
            (MIB, 5 * MIB, 0),
            "{space}"
        );
        assert!(
            usage.reserved >= 5 * MIB,
            "a pool keeps its memory: {usage:?}"
        );

        pool.trim()?;
        let mut copy = Buffer::new(&stream, space, WORDS)?;
        stream.copy_blocking(&mut copy, &kept)?;
        drop((kept, copy));
        stream.synchronize()?;
        pool.trim()?;
        let usage = pool.usage()?;
        assert_eq!((usage.live, usage.reserved), (0, 0), "{space}");
        assert!(usage.peak_reserved >= 5 * MIB, "{usage:?}");
    }
    Ok(())
}

fn a_cap_limits_live_bytes_only(env: &Env) -> Result<()> {
    let [stream, user] = streams(env);
    for space in SPACES {
        let pool = env.device().pool(space);
        pool.set_cap(Some(4 * MIB))?;
        let first = Buffer::<u8>::new(&stream, space, 3 * MIB)?;
        let phrases = [
            &format!("out of {space} memory"),
            "asked for 2.0 MiB with 3.0 MiB in use",
            "cap is 4.0 MiB",
        ];
        refused(
            Buffer::<u8>::new(&stream, space, 2 * MIB),
            ErrorKind::OutOfMemory,
            &phrases,
        );
        drop(first);
        for _ in 0..4 {
            user.fill(&mut Buffer::<u8>::new(&stream, space, 3 * MIB)?, 1)?;
        }
        pool.set_cap(None)?;
        assert_eq!(Buffer::<u8>::new(&stream, space, 6 * MIB)?.len(), 6 * MIB);
    }
    Ok(())
}

fn pools_work_without_the_drivers(_: &Env) -> Result<()> {
    on_profile(
        Profile::NoMemoryPools,
        usage_follows_buffers_and_trim_gives_memory_back,
    )?;
    on_profile(Profile::NoMemoryPools, a_cap_limits_live_bytes_only)
}

fn trim_keeps_what_the_gpu_still_uses(_: &Env) -> Result<()> {
    on_every_profile(|env| {
        let [home, reader] = streams(env);
        for space in SPACES {
            let (src, mut dst) = (filled(&home, space, 3)?, filled(&home, Space::Device, 0)?);
            env.device().pool(space).trim()?;
            let hold = env.hold(&reader);
            reader.copy(&mut dst, &src)?;
            drop(src);
            env.device().pool(space).trim()?;
            assert_eq!(env.device().pool(space).usage()?.retired, MIB);
            drop(hold);
            holds_only(&home, &dst, 3)?;
            drop(dst);
            home.synchronize()?;
        }
        Ok(())
    })
}

fn asking_for_more_than_the_device_has_says_what_is_free(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let outcome = Buffer::<u8>::new(&stream, Space::Device, 1 << 40);
    let error = refused(
        outcome,
        ErrorKind::OutOfMemory,
        &[
            "out of device memory: asked for 1.0 TiB",
            "device 0 has",
            "free of",
        ],
    );
    assert_eq!(error.code(), Some(2));
    holds_only(&stream, &filled(&stream, Space::Device, 1)?, 1)
}

fn memory_full_of_freed_blocks_still_gives_a_large_one(_: &Env) -> Result<()> {
    for &profile in Profile::ALL {
        for space in SPACES {
            println!("{space} memory on {profile:?}");
            let small = Sim::builder()
                .profile(profile)
                .device_memory(16 * MIB)
                .pinned_limit(16 * MIB);
            simulate(small.build(), |env| {
                let [home, user, asker] = streams(env);
                // Blocks end up as spares, freed in stream order, and on the retire list.
                let mut blocks = Vec::new();
                for index in 0..24 {
                    let mut block =
                        Buffer::<u8>::new(&home, space, if index < 12 { MIB } else { MIB / 4 })?;
                    [&home, &user][index % 2].fill(&mut block, 1)?;
                    blocks.push(block);
                }
                drop(blocks);
                let mut large = Buffer::<u8>::new(&asker, space, 16 * MIB)?;
                asker.fill(large.slice_mut(15 * MIB..)?, 2)?.wait()?;
                if space != Space::Managed {
                    let phrases = [&format!("out of {space} memory"), "with 16.0 MiB in use"];
                    refused(
                        Buffer::<u8>::new(&asker, space, MIB),
                        ErrorKind::OutOfMemory,
                        &phrases,
                    );
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}

fn a_device_full_of_freed_blocks_still_gives_a_large_one(env: &Env) -> Result<()> {
    let [home, user, asker] = streams(env);
    let tenth = env.device().free_memory()? / 10;
    let mut blocks = Vec::new();
    for index in 0..8 {
        let mut block = Buffer::<u8>::new(&home, Space::Device, tenth)?;
        [&home, &user][index % 2].fill(&mut block, 1)?;
        blocks.push(block);
    }
    drop(blocks);
    let large = Buffer::<u8>::zeros(&asker, Space::Device, 8 * tenth)?;
    holds_only(&asker, large.slice(large.len() - MIB..)?, 0)
}

fn a_large_pinned_buffer_costs_about_its_size(env: &Env) -> Result<()> {
    let ([stream], bytes) = (streams(env), (110 << 30) / 100);
    let _buffer = Buffer::<u8>::new(&stream, Space::Pinned, bytes)?;
    let pinned = env.expect_sim().usage().live_bytes(Space::Pinned);
    assert!(
        (bytes..=bytes + 2 * MIB).contains(&pinned),
        "{pinned} for {bytes}"
    );
    Ok(())
}

fn pinned_memory_is_not_write_combined(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let (mut buffer, mut flags) = (Buffer::<u8>::new(&stream, Space::Pinned, MIB)?, 0);
    let pointer = buffer.view_mut()?.as_mut_ptr().cast();
    cuda_copy_tests::raw::Primary::retain(env.libraries())?.with(|driver| {
        // SAFETY: the pointers are to a local and to live pinned memory.
        cuda_copy_tests::raw::check(unsafe { driver.cuMemHostGetFlags(&mut flags, pointer) })
    })?;
    assert_eq!(flags & cuda_sys::driver::CU_MEMHOSTALLOC_WRITECOMBINED, 0);
    Ok(())
}

fn retired_bytes_stay_within_their_budget(_: &Env) -> Result<()> {
    on_every_profile(|env| {
        let [home, user] = streams(env);
        for space in SPACES {
            let pool = env.device().pool(space);
            pool.set_retire_budget(4 * MIB);
            // Only the driver's pool can push back without the host, so only there is `user` held.
            let on_stream = space == Space::Device && env.device().abilities().memory_pools;
            let _hold = on_stream.then(|| env.hold(&user));
            for _ in 0..40 {
                user.fill(Buffer::<u8>::new(&home, space, MIB)?.slice_mut(..64)?, 1)?;
                assert!(
                    pool.usage()?.retired <= 5 * MIB,
                    "{space}: {:?}",
                    pool.usage()?
                );
            }
            assert!(
                pool.usage()?.peak_reserved <= 32 * MIB,
                "{space}: {:?}",
                pool.usage()?
            );
        }
        Ok(())
    })
}

/// Each way in which a slab is freed.
const SLAB_FREES: [(Profile, Space, &str); 4] = [
    (Profile::Cuda13, Space::Pinned, "cuMemFreeHost"),
    (
        Profile::RegisteredMemory,
        Space::Pinned,
        "cuMemHostUnregister",
    ),
    (Profile::Cuda13, Space::Managed, "cuMemFree_v2"),
    (Profile::NoMemoryPools, Space::Device, "cuMemFree_v2"),
];

fn trim_reports_a_failed_free_and_keeps_the_slab_for_the_next(_: &Env) -> Result<()> {
    SLAB_FREES
        .into_iter()
        .try_for_each(|(profile, space, call)| {
            on_profile(profile, |env| {
                let ([stream], sim) = (streams(env), env.expect_sim());
                let pool = env.device().pool(space);
                drop([(); 2].map(|()| Buffer::<u8>::new(&stream, space, 2 * MIB)));
                sim.inject(Failure::every(call));
                refused(pool.trim(), ErrorKind::Driver, &[call]);
                assert_eq!(pool.usage()?.reserved, 4 * MIB);
                sim.clear_failures();

                sim.inject(Failure::next(call));
                refused(pool.trim(), ErrorKind::Driver, &[call]);
                assert_eq!(pool.usage()?.reserved, 2 * MIB);
                let frees = sim.calls_to(call);
                pool.trim()?;
                assert_eq!((pool.usage()?.reserved, sim.calls_to(call)), (0, frees + 1));
                Ok(())
            })
        })
}

fn an_allocation_reports_the_failed_free_that_leaves_it_no_room(_: &Env) -> Result<()> {
    SLAB_FREES
        .into_iter()
        .try_for_each(|(profile, space, call)| {
            on_profile(profile, |env| {
                let ([stream], sim) = (streams(env), env.expect_sim());
                let take = |len| Buffer::<u8>::new(&stream, space, len);
                env.device().pool(space).set_cap(Some(4 * MIB))?;
                take(2 * MIB)?;
                sim.inject(Failure::every(call));
                refused(take(4 * MIB), ErrorKind::Driver, &[call]);
                sim.clear_failures();
                take(4 * MIB)?;
                Ok(())
            })
        })
}

register! {
    both: [asking_for_more_than_the_device_has_says_what_is_free],
    alone: [usage_follows_buffers_and_trim_gives_memory_back, a_cap_limits_live_bytes_only],
    sim: [
        pools_work_without_the_drivers,
        trim_keeps_what_the_gpu_still_uses,
        trim_reports_a_failed_free_and_keeps_the_slab_for_the_next,
        an_allocation_reports_the_failed_free_that_leaves_it_no_room,
        memory_full_of_freed_blocks_still_gives_a_large_one,
        a_large_pinned_buffer_costs_about_its_size,
        retired_bytes_stay_within_their_budget,
    ],
    gpu: [pinned_memory_is_not_write_combined],
    huge: [a_device_full_of_freed_blocks_still_gives_a_large_one],
}
