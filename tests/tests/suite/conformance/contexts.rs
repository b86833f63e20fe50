//! Devices, contexts, and libcudart's view of them.

use std::ptr::null_mut;

use anyhow::Result;
use cuda_copy_tests::threads::on_another_thread;
use cuda_copy_tests::{Env, register};
use cuda_sim::ReportKind;
use cuda_sys::driver::{CUdevice_attribute as Attribute, *};
use cuda_sys::runtime::cudaMemcpyKind;

use super::rig::*;

fn current(driver: &Driver) -> CUcontext {
    get!(driver, cuCtxGetCurrent())
}

fn an_ordinal_past_the_last_is_an_invalid_device(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let count = get!(rig, cuDeviceGetCount());
    returns!(INVALID_DEVICE, rig, cuDeviceGet(&mut 0, count));
    returns!(INVALID_DEVICE, rig, cuDeviceGet(&mut 0, -1));
    Ok(())
}

fn init_takes_no_flags(env: &Env) -> Result<()> {
    returns!(INVALID_VALUE, Rig::new(env)?, cuInit(1));
    Ok(())
}

fn the_limits_of_a_launch_and_a_pitch_are_the_usual_ones(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    for (attribute, value) in [
        (Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024),
        (Attribute::CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64),
        (Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, i32::MAX),
        (Attribute::CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65_535),
        (
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK,
            48 << 10,
        ),
        (Attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH, i32::MAX),
        (Attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1),
    ] {
        let found: i32 = get!(rig, cuDeviceGetAttribute(attribute, 0));
        assert_eq!(found, value, "{attribute:?}");
    }
    Ok(())
}

fn a_device_is_not_its_own_peer(env: &Env) -> Result<()> {
    let can: i32 = get!(Rig::new(env)?, cuDeviceCanAccessPeer(0, 0));
    assert_eq!(can, 0);
    Ok(())
}

fn a_new_thread_has_no_context(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let driver: &Driver = &rig;
    on_another_thread(|| {
        assert!(current(driver).is_null());
        returns!(INVALID_CONTEXT, driver, cuCtxGetDevice(&mut 0));
        returns!(INVALID_CONTEXT, driver, cuCtxPopCurrent_v2(&mut null_mut()));
        returns!(INVALID_CONTEXT, driver, cuMemAlloc_v2(&mut 0, 64));
        returns!(INVALID_CONTEXT, driver, cuStreamCreate(&mut null_mut(), 1));
    });
    rig.expect_reports(&[ReportKind::WrongContext]);
    Ok(())
}

fn waiting_for_an_event_or_a_stream_needs_no_context(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, event) = (rig.stream(), rig.event());
    ok!(rig, cuEventRecord(event, stream));
    let (driver, stream, event): (&Driver, _, _) = (&rig, stream as usize, event as usize);
    on_another_thread(|| {
        ok!(driver, cuEventSynchronize(event as CUevent));
        ok!(driver, cuEventQuery(event as CUevent));
        ok!(driver, cuStreamSynchronize(stream as CUstream));
    });
    Ok(())
}

fn a_created_context_is_pushed_and_its_destruction_pops_it(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let primary = current(&rig);
    let created = get!(rig, cuCtxCreate_v2(0, 0));
    assert_eq!(current(&rig), created);
    ok!(rig, cuCtxPushCurrent_v2(primary));
    let popped: CUcontext = get!(rig, cuCtxPopCurrent_v2());
    assert_eq!((popped, current(&rig)), (primary, created));
    ok!(rig, cuCtxDestroy_v2(created));
    assert_eq!(current(&rig), primary);
    Ok(())
}

fn setting_no_context_pops_the_stack(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let primary = current(&rig);
    ok!(rig, cuCtxPushCurrent_v2(primary));
    ok!(rig, cuCtxSetCurrent(null_mut()));
    assert_eq!(current(&rig), primary);
    Ok(())
}

fn an_event_is_refused_on_a_stream_of_another_context(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let event = rig.event();
    let created = get!(rig, cuCtxCreate_v2(0, 0));
    let stream = get!(rig, cuStreamCreate(1));
    returns!(INVALID_HANDLE, rig, cuEventRecord(event, stream));
    ok!(rig, cuStreamWaitEvent(stream, event, 0));
    ok!(rig, cuStreamDestroy_v2(stream));
    ok!(rig, cuCtxDestroy_v2(created));
    rig.expect_reports(&[ReportKind::WrongContext]);
    Ok(())
}

fn the_runtime_binds_the_primary_context_and_shares_its_memory(env: &Env) -> Result<()> {
    let (rig, libraries) = (Rig::new(env)?, env.libraries());
    let (driver, runtime): (&Driver, _) = (&rig, libraries.runtime()?);
    let (primary, data) = (current(driver) as usize, noise::<u8>(1, 1000));
    on_another_thread(|| {
        let (block, mut back) = (get!(runtime, cudaMalloc(1000)), vec![0_u8; 1000]);
        assert_eq!(current(driver) as usize, primary);
        ok!(
            runtime,
            cudaMemcpy(
                block,
                data.as_ptr().cast(),
                1000,
                cudaMemcpyKind::cudaMemcpyDefault
            )
        );
        ok!(
            driver,
            cuMemcpyDtoH_v2(back.as_mut_ptr().cast(), block as u64, 1000)
        );
        assert_eq!(back, data);
        ok!(runtime, cudaFree(block));
    });
    Ok(())
}

fn the_runtime_remembers_its_last_error_once(env: &Env) -> Result<()> {
    let libraries = env.libraries();
    let runtime = libraries.runtime()?;
    on_another_thread(|| {
        returns!(InvalidDevice, runtime, cudaSetDevice(1000));
        returns!(InvalidDevice, runtime, cudaGetLastError());
        ok!(runtime, cudaGetLastError());
    });
    Ok(())
}

register! {
    both: [
        an_ordinal_past_the_last_is_an_invalid_device,
        the_limits_of_a_launch_and_a_pitch_are_the_usual_ones,
        a_device_is_not_its_own_peer,
        a_new_thread_has_no_context,
        waiting_for_an_event_or_a_stream_needs_no_context,
        setting_no_context_pops_the_stack,
        the_runtime_binds_the_primary_context_and_shares_its_memory,
        the_runtime_remembers_its_last_error_once,
    ],
    alone: [
        init_takes_no_flags,
        a_created_context_is_pushed_and_its_destruction_pops_it,
        an_event_is_refused_on_a_stream_of_another_context,
    ],
}
