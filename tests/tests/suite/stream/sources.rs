//! Where memory comes from: the driver's pools or slabs, and its pinned memory or our own pages.

use anyhow::Result;
use cuda_copy::{Buffer, ErrorKind, Space};
use cuda_copy_tests::{Env, register, simulate};
use cuda_sim::{Failure, Profile, Sim};

use super::support::*;

fn round_trip(env: &Env, space: Space) -> Result<()> {
    let ([stream], values) = (streams(env), words(5 * WORDS + 3, 1));
    holds(&stream, &upload(&stream, space, &values)?, &values)
}

fn a_device_works_with_pools_forbidden(env: &Env) -> Result<()> {
    env.platform().allow_memory_pools(false);
    assert!(!env.device().abilities().memory_pools);
    assert!((env.sim()).is_none_or(|sim| sim.calls_to("cuMemPoolCreate") == 0));
    round_trip(env, Space::Device)
}

fn a_device_works_whichever_pool_cannot_be_made(_: &Env) -> Result<()> {
    let sim = Sim::new();
    let before = sim.calls();
    drop(sim.device(0)?);
    let mut fallbacks = 0;
    for call in 0..sim.calls() - before {
        simulate(Sim::new(), |env| {
            env.expect_sim().inject(Failure::call(call).code(2));
            let opened = env.platform().device(0);
            env.expect_sim().clear_failures();
            if opened.is_ok_and(|device| !device.abilities().memory_pools) {
                fallbacks += 1;
            }
            round_trip(env, Space::Device)
        })?;
    }
    // After the first, one pool does for all.
    assert_eq!(fallbacks, 1);
    Ok(())
}

fn an_integrated_gpu_makes_no_pool(_: &Env) -> Result<()> {
    on_profile(Profile::Integrated, |env| {
        round_trip(env, Space::Device)?;
        assert_eq!(env.expect_sim().calls_to("cuMemPoolCreate"), 0);
        Ok(())
    })
}

fn pinned_memory_is_our_own_pages_where_the_device_can_use_them(_: &Env) -> Result<()> {
    on_every_profile(|env| {
        let sim = env.expect_sim();
        round_trip(env, Space::Pinned)?;
        let [registered, allocated] =
            ["cuMemHostRegister_v2", "cuMemHostAlloc"].map(|it| sim.calls_to(it) > 0);
        let can_register = sim.profile() == Profile::RegisteredMemory;
        assert_eq!([registered, allocated], [can_register, !can_register]);
        env.device().pool(Space::Pinned).trim()?;
        assert_eq!(sim.usage().live_bytes(Space::Pinned), 0);
        Ok(())
    })
}

fn a_large_pinned_buffer_holds_every_page(env: &Env) -> Result<()> {
    let [stream] = streams(env);
    let mut pinned = Buffer::<u32>::new(&stream, Space::Pinned, 41 * WORDS + 1)?;
    pinned.view_mut()?.fill(1);
    let mut on_device = Buffer::new(&stream, Space::Device, pinned.len())?;
    stream.copy(&mut on_device, &pinned)?;
    // Starting a process must not part the host's pages from the GPU's.
    std::process::Command::new(std::env::current_exe()?)
        .arg("--help")
        .output()?;
    stream.fill(&mut pinned, 2)?;
    assert!(pinned.view()?.iter().all(|&word| word == 2));
    holds_only(&stream, &on_device, 1)
}

fn pages_that_cannot_be_registered_are_allocated_instead(_: &Env) -> Result<()> {
    for code in [1, 2, 304, 801] {
        on_profile(Profile::RegisteredMemory, |env| {
            (env.expect_sim()).inject(Failure::every("cuMemHostRegister_v2").code(code));
            round_trip(env, Space::Pinned)
        })?;
    }
    Ok(())
}

fn every_status_of_a_pinning_limit_is_out_of_memory(env: &Env) -> Result<()> {
    let ([stream], sim) = (streams(env), env.expect_sim());
    for code in [1, 2, 208, 304] {
        sim.inject(Failure::every("cuMemHostAlloc").code(code));
        let outcome = Buffer::<u8>::new(&stream, Space::Pinned, MIB);
        let error = refused(outcome, ErrorKind::OutOfMemory, &["out of pinned host"]);
        assert_eq!(error.code(), Some(code));
        sim.clear_failures();
    }
    Ok(())
}

fn lost_memory_keeps_its_context(_: &Env) -> Result<()> {
    for space in SPACES {
        let sim = Sim::builder().profile(Profile::TwoGpus).build();
        let platform = sim.platform();
        platform.allow_memory_pools(false);
        let (near, far) = (
            cuda_copy::Stream::new(&platform.device(1)?)?,
            cuda_copy::Stream::new(&platform.device(0)?)?,
        );
        let (src, mut dst) = (filled(&far, space, 1)?, filled(&near, Space::Device, 0)?);
        let hold = sim.hold(&near);
        sim.inject(Failure::next("cuEventRecord"));
        assert!(near.copy(&mut dst, &src).is_err());
        // Closing device 0 waits for every stream if it has a slab of the host's to free.
        drop((hold, src, far));
        near.synchronize()?;
        let reports = sim.take_reports();
        assert!(reports.is_empty(), "{space}: {reports:?}");
    }
    Ok(())
}

register! {
    both: [a_large_pinned_buffer_holds_every_page],
    alone: [a_device_works_with_pools_forbidden],
    sim: [
        a_device_works_whichever_pool_cannot_be_made,
        an_integrated_gpu_makes_no_pool,
        pinned_memory_is_our_own_pages_where_the_device_can_use_them,
        pages_that_cannot_be_registered_are_allocated_instead,
        every_status_of_a_pinning_limit_is_out_of_memory,
        lost_memory_keeps_its_context,
    ],
}
