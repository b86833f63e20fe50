//! Opening devices, and what they say about themselves.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use cuda_copy::{Buffer, Device, Queue, Space};
use cuda_copy_tests::{Env, register};
use cuda_sim::{Profile, Sim};

use super::support::*;

fn a_device_describes_itself(env: &Env) -> Result<()> {
    let device = env.device();
    let (name, abilities) = (device.name()?, device.abilities());
    assert!(!name.is_empty() && !name.contains('\0'), "{name:?}");
    assert!((1..=device.total_memory()?).contains(&device.free_memory()?));
    assert!(abilities.compute_capability >= (5, 0) && abilities.multiprocessors > 0);
    assert_eq!(
        abilities.batch_copy,
        env.platform().driver_version()? >= 12_080
    );
    assert_eq!(device.ordinal(), 0);
    assert!(device.can_access_peer(&device)?);
    Ok(())
}

fn opening_twice_gives_the_same_device(env: &Env) -> Result<()> {
    assert_eq!(env.platform().device(0)?, env.device());
    assert_eq!(
        env.device().platform().device(0)?.as_raw(),
        env.device().as_raw()
    );
    Ok(())
}

fn the_system_platform_is_the_default(env: &Env) -> Result<()> {
    assert_eq!(Device::open(0)?, env.device());
    assert_eq!(Device::count()?, env.platform().device_count()?);
    Ok(())
}

fn a_missing_ordinal_is_named_beside_the_count(env: &Env) -> Result<()> {
    let count = env.platform().device_count()?;
    for ordinal in [count, 1 << 32, usize::MAX] {
        invalid(
            env.platform().device(ordinal),
            &[&format!("no device {ordinal}"), &format!("sees {count}")],
        );
    }
    Ok(())
}

fn abilities_follow_the_machine(_: &Env) -> Result<()> {
    on_every_profile(|env| {
        let (profile, abilities) = (env.expect_sim().profile(), *env.device().abilities());
        assert_eq!(env.platform().device_count()?, profile.device_count());
        let has_no_pools = matches!(profile, Profile::NoMemoryPools | Profile::Integrated);
        assert_eq!(abilities.memory_pools, !has_no_pools);
        assert_eq!(abilities.batch_copy, profile != Profile::Cuda12_0);
        assert_eq!(
            abilities.concurrent_managed_access,
            profile != Profile::NoConcurrentManagedAccess
        );
        Ok(())
    })
}

fn after_warm_up_small_work_takes_nothing_from_the_driver(_: &Env) -> Result<()> {
    on_every_profile(|env| {
        Queue::new(&env.device())?.warm_up()?;
        let costly = || {
            ["cuMemHostAlloc", "cuMemHostRegister_v2", "cuMemAlloc_v2"]
                .map(|call| env.expect_sim().calls_to(call))
        };
        let (before, [stream]) = (costly(), streams(env));
        let buffer = upload(&stream, Space::Device, &words(1000, 1))?;
        holds(&stream, &buffer, &words(1000, 1))?;
        assert_eq!(costly(), before);
        assert!(!env.expect_sim().is_loaded(cuda_sys::Library::Cublas));
        Ok(())
    })
}

fn warm_up_keeps_memory_but_no_buffer(env: &Env) -> Result<()> {
    Queue::new(&env.device())?.warm_up()?;
    for space in [Space::Device, Space::Pinned] {
        let usage = env.device().pool(space).usage()?;
        assert!(usage.live == 0 && usage.reserved > 0, "{space}: {usage:?}");
    }
    Ok(())
}

fn a_device_has_one_local_of_each_type(_: &Env) -> Result<()> {
    let (first, second) = (Sim::new().device(0)?, Sim::new().device(0)?);
    first.local::<AtomicU32>().store(7, Ordering::Relaxed);
    assert!(Arc::ptr_eq(
        &first.local::<AtomicU32>(),
        &first.clone().local()
    ));
    assert_eq!(*first.local::<u32>(), 0);
    assert_eq!(second.local::<AtomicU32>().load(Ordering::Relaxed), 0);
    Ok(())
}

fn things_of_another_platform_are_refused(env: &Env) -> Result<()> {
    let [ours] = streams(env);
    let theirs = cuda_copy::Stream::new(&Sim::new().device(0)?)?;
    let phrases = &["different platforms"];
    for space in SPACES {
        let mut here = Buffer::<u8>::new(&ours, space, 8)?;
        let mut there = Buffer::<u8>::new(&theirs, space, 8)?;
        invalid(ours.copy(&mut here, &there), phrases);
        invalid(ours.copy(&mut there, &here), phrases);
        invalid(ours.fill(&mut there, 0), phrases);
    }
    invalid(ours.wait_for(&theirs.fence()?), phrases);
    invalid(ours.device().enable_peer_access(theirs.device()), phrases);
    Ok(())
}

register! {
    both: [
        a_device_describes_itself,
        opening_twice_gives_the_same_device,
        a_missing_ordinal_is_named_beside_the_count,
        things_of_another_platform_are_refused,
    ],
    alone: [warm_up_keeps_memory_but_no_buffer],
    gpu: [the_system_platform_is_the_default],
    sim: [
        abilities_follow_the_machine,
        after_warm_up_small_work_takes_nothing_from_the_driver,
        a_device_has_one_local_of_each_type,
    ],
}
