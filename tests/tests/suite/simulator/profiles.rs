//! The machines that the simulator plays, and their memory.

use anyhow::Result;
use cuda_copy_tests::{Env, kernels, register};
use cuda_rt::Space;
use cuda_sim::{Profile, ReportKind, Sim};
use cuda_sys::driver::*;

use crate::conformance::rig::*;

fn rig(profile: Profile) -> Result<Rig> {
    Rig::on(&Sim::builder().profile(profile).build())
}

/// Gives GPU 1's context, and what `body` makes while it is current.
fn on_second_gpu<T>(rig: &Rig, body: impl FnOnce() -> T) -> (CUcontext, T) {
    let context = get!(rig, cuDevicePrimaryCtxRetain(1));
    rig.on_drop(|driver| _ = status!(driver, cuDevicePrimaryCtxRelease_v2(1)));
    ok!(rig, cuCtxPushCurrent_v2(context));
    let made = body();
    ok!(rig, cuCtxPopCurrent_v2(&mut std::ptr::null_mut()));
    (context, made)
}

fn each_driver_exports_the_calls_of_its_version(_: &Env) -> Result<()> {
    for (profile, version, exported) in [
        (Profile::Cuda12_0, 12_000, [false, false]),
        (Profile::Cuda12_8, 12_080, [true, false]),
        (Profile::Cuda13, 13_000, [true, true]),
    ] {
        let rig = rig(profile)?;
        let found: i32 = get!(rig, cuDriverGetVersion());
        let batches = [c"cuMemcpyBatchAsync", c"cuMemcpyBatchAsync_v2"].map(|name| rig.has(name));
        assert_eq!((found, batches), (version, exported));
    }
    Ok(())
}

fn a_gpu_without_pools_says_so_and_refuses_them(_: &Env) -> Result<()> {
    let rig = rig(Profile::NoMemoryPools)?;
    let which = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    let supported: i32 = get!(rig, cuDeviceGetAttribute(which, 0));
    assert_eq!(supported, 0);
    returns!(
        NOT_SUPPORTED,
        rig,
        cuMemAllocAsync(&mut 0, 64, rig.stream())
    );
    Ok(())
}

fn a_gpu_without_waits_for_values_refuses_both_calls(_: &Env) -> Result<()> {
    let rig = rig(Profile::NoValueWaits)?;
    let (stream, word) = (rig.stream(), rig.pinned(&[0_u32]));
    returns!(
        NOT_SUPPORTED,
        rig,
        cuStreamWriteValue32_v2(stream, word, 1, 0)
    );
    returns!(
        NOT_SUPPORTED,
        rig,
        cuStreamWaitValue32_v2(stream, word, 0, 0)
    );
    Ok(())
}

fn managed_memory_may_be_copied_but_not_as_host_memory_under_a_kernel(_: &Env) -> Result<()> {
    let rig = rig(Profile::NoConcurrentManagedAccess)?;
    let (busy, stream, managed) = (rig.stream(), rig.stream(), rig.managed(&[0_u32]));
    let (block, empty) = (rig.device(&[5_u32]), rig.kernel(kernels::EMPTY));
    rig.launch(empty, busy, &[]);
    ok!(rig, cuMemcpyAsync(managed, block, 4, stream));
    assert_eq!(rig.read::<u32>(stream, managed, 1), [5]);
    rig.expect_reports(&[]);
    rig.launch(empty, busy, &[]);
    ok!(rig, cuMemcpyHtoDAsync_v2(block, managed as _, 4, stream));
    rig.expect_reports(&[ReportKind::ManagedAccess]);
    Ok(())
}

fn a_kernel_reaches_a_peers_memory_only_once_it_is_enabled(_: &Env) -> Result<()> {
    for (enabled, reports) in [(true, &[][..]), (false, &[ReportKind::WrongContext])] {
        let rig = rig(Profile::TwoGpus)?;
        let (peer, block) = on_second_gpu(&rig, || rig.alloc(4));
        if enabled {
            ok!(rig, cuCtxEnablePeerAccess(peer, 0));
            returns!(
                PEER_ACCESS_ALREADY_ENABLED,
                rig,
                cuCtxEnablePeerAccess(peer, 0)
            );
        }
        rig.launch(
            rig.kernel(kernels::ADD_U32),
            rig.stream(),
            &[block, block, 1, 1],
        );
        rig.expect_reports(reports);
    }
    Ok(())
}

fn pool_memory_needs_its_own_grant(_: &Env) -> Result<()> {
    let rig = rig(Profile::TwoGpus)?;
    let ((peer, pool), stream) = (on_second_gpu(&rig, || rig.pool(1)), rig.stream());
    let block = rig.freed_on_drop(get!(rig, cuMemAllocFromPoolAsync(4, pool, stream)));
    ok!(rig, cuCtxEnablePeerAccess(peer, 0));
    returns!(INVALID_VALUE, rig, cuMemsetD32Async(block, 7, 1, stream));
    rig.expect_reports(&[ReportKind::WrongContext]);
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    ok!(
        rig,
        cuMemPoolSetAccess(
            pool,
            &CUmemAccessDesc {
                location: location(0),
                flags
            },
            1
        )
    );
    ok!(rig, cuMemsetD32Async(block, 7, 1, stream));
    assert_eq!(rig.read::<u32>(stream, block, 1), [7]);
    Ok(())
}

fn gpus_without_peer_access_can_still_copy(_: &Env) -> Result<()> {
    let rig = rig(Profile::TwoGpusNoPeerAccess)?;
    let (peer, (theirs, their_stream)) =
        on_second_gpu(&rig, || (rig.device(&[7_u32]), rig.stream()));
    let (ours, stream) = (rig.alloc(4), rig.stream());
    returns!(PEER_ACCESS_UNSUPPORTED, rig, cuCtxEnablePeerAccess(peer, 0));
    ok!(
        rig,
        cuMemcpyPeerAsync(ours, get!(rig, cuCtxGetCurrent()), theirs, peer, 4, stream)
    );
    assert_eq!(rig.read::<u32>(stream, ours, 1), [7]);
    returns!(
        INVALID_HANDLE,
        rig,
        cuMemsetD8Async(theirs, 0, 4, their_stream)
    );
    rig.expect_reports(&[ReportKind::WrongContext]);
    Ok(())
}

fn a_queued_free_helps_only_its_own_stream_until_it_has_run(_: &Env) -> Result<()> {
    let rig = Rig::on(&Sim::builder().device_memory(MIB).pinned_limit(MIB).build())?;
    let (first, second) = (rig.stream(), rig.stream());
    for _ in 0..3 {
        ok!(
            rig,
            cuMemFreeAsync(get!(rig, cuMemAllocAsync(MIB, first)), first)
        );
    }
    returns!(OUT_OF_MEMORY, rig, cuMemAllocAsync(&mut 0, MIB, second));
    ok!(rig, cuStreamSynchronize(first));
    rig.freed_on_drop(get!(rig, cuMemAllocAsync(MIB, second)));
    assert_eq!(rig.sim().usage().peak_bytes(Space::Device), MIB);
    returns!(
        OUT_OF_MEMORY,
        rig,
        cuMemHostAlloc(&mut std::ptr::null_mut(), MIB + 1, 0)
    );
    Ok(())
}

fn handles_and_addresses_come_back_and_memory_holds_junk(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let rounds = [(); 2].map(|()| {
        let (stream, block) = (get!(rig, cuStreamCreate(1)), get!(rig, cuMemAlloc_v2(64)));
        assert!(!rig.read::<u64>(stream, block, 8).contains(&0));
        ok!(rig, cuMemsetD8Async(block, 0, 64, stream));
        ok!(rig, cuMemFree_v2(block));
        ok!(rig, cuStreamDestroy_v2(stream));
        (stream, block)
    });
    assert_eq!(rounds[0], rounds[1]);
    Ok(())
}

fn machines_on_one_thread_share_nothing(env: &Env) -> Result<()> {
    let (first, second) = (Rig::new(env)?, Sim::new().libraries());
    returns!(NOT_INITIALIZED, second.driver()?, cuDeviceGetCount(&mut 0));
    ok!(second.driver()?, cuInit(0));
    returns!(INVALID_CONTEXT, second.driver()?, cuCtxGetDevice(&mut 0));
    ok!(first, cuCtxGetDevice(&mut 0));
    Ok(())
}

fn a_function_that_it_lacks_is_blamed_on_the_simulator(_: &Env) -> Result<()> {
    let rig = rig(Profile::Cuda13)?;
    // SAFETY: the function is not there to be called.
    let missing = unsafe { rig.cuGraphCreate(&mut std::ptr::null_mut(), 0) }.unwrap_err();
    let text = cuda_copy::Error::from(missing).to_string();
    assert!(text.contains("the simulator has no `cuGraphCreate`") && !text.contains("install"));
    Ok(())
}

register! {
    sim: [
        a_function_that_it_lacks_is_blamed_on_the_simulator,
        each_driver_exports_the_calls_of_its_version,
        a_gpu_without_pools_says_so_and_refuses_them,
        a_gpu_without_waits_for_values_refuses_both_calls,
        managed_memory_may_be_copied_but_not_as_host_memory_under_a_kernel,
        a_kernel_reaches_a_peers_memory_only_once_it_is_enabled,
        pool_memory_needs_its_own_grant,
        gpus_without_peer_access_can_still_copy,
        a_queued_free_helps_only_its_own_stream_until_it_has_run,
        handles_and_addresses_come_back_and_memory_holds_junk,
        machines_on_one_thread_share_nothing,
    ],
}
