//! Injected failures, faults, and counting calls.

use std::ffi::c_void;

use anyhow::Result;
use cuda_copy_tests::{Env, kernels, register};
use cuda_rt::Space;
use cuda_sim::{Failure, Sim};
use cuda_sys::Library;
use cuda_sys::cublas::cublasMath_t;

use crate::conformance::rig::*;

fn the_nth_call_fails_once_counting_every_library(env: &Env) -> Result<()> {
    let (rig, libraries) = (Rig::new(env)?, env.libraries());
    let sim = rig.sim();
    assert!(sim.is_loaded(Library::Driver) && !sim.is_loaded(Library::Runtime));
    sim.inject(Failure::call(sim.calls() + 1));
    ok!(libraries.runtime()?, cudaGetDevice(&mut 0));
    returns!(UNKNOWN, rig, cuCtxGetDevice(&mut 0));
    ok!(rig, cuCtxGetDevice(&mut 0));
    assert!(sim.is_loaded(Library::Runtime) && !sim.is_loaded(Library::Cublas));
    assert_eq!(
        (sim.failures_injected(), sim.calls_to("cuCtxGetDevice")),
        (1, 2)
    );
    Ok(())
}

fn a_named_call_fails_next_time_or_every_time(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let three_calls = || [(); 3].map(|()| status!(rig, cuCtxSynchronize()));
    rig.sim().inject(Failure::next("cuCtxSynchronize").code(2));
    assert_eq!(three_calls(), ["OUT_OF_MEMORY", "SUCCESS", "SUCCESS"]);
    rig.sim().inject(Failure::every("cuCtxSynchronize"));
    assert_eq!(three_calls(), ["UNKNOWN"; 3]);
    rig.sim().clear_failures();
    assert_eq!(three_calls(), ["SUCCESS"; 3]);
    Ok(())
}

fn a_sticky_failure_loses_queued_work_and_fails_every_library(env: &Env) -> Result<()> {
    unsafe extern "C" fn raise(flag: *mut c_void) {
        store(flag as u64, &[1_u8]);
    }
    let rig = Rig::new(env)?;
    let (stream, flag) = (rig.stream(), rig.pinned(&[0_u8]));
    let (cublas, handle) = rig.blas(stream)?;
    ok!(rig, cuLaunchHostFunc(stream, Some(raise), flag as _));
    rig.sim()
        .inject(Failure::next("cuStreamQuery").code(719).sticky());
    returns!(LAUNCH_FAILED, rig, cuStreamQuery(stream));
    returns!(ILLEGAL_ADDRESS, rig, cuStreamSynchronize(stream));
    returns!(EXECUTION_FAILED, cublas, cublasSetStream_v2(handle, stream));
    rig.expect_reports(&[]);
    assert_eq!(load::<u8>(flag, 1), [0]);
    Ok(())
}

fn what_a_failed_free_leaves_is_no_leak(_: &Env) -> Result<()> {
    let sim = Sim::new();
    Rig::on(&sim).map(|rig| {
        rig.alloc(100);
        sim.inject(Failure::next("cuMemFree_v2"));
    })?;
    assert_eq!(sim.usage().live_bytes(Space::Device), 100);
    Ok(())
}

fn a_misspelt_function_is_not_taken_for_an_unused_one(_: &Env) -> Result<()> {
    assert!(std::panic::catch_unwind(|| Sim::new().calls_to("cuMemAlloc")).is_err());
    assert!(std::panic::catch_unwind(|| Sim::new().inject(Failure::next("cuMemAlloc"))).is_err());
    Ok(())
}

fn tf32_faults_on_a_table_of_misaligned_matrices(_: &Env) -> Result<()> {
    let (plain, tf32) = (
        cublasMath_t::CUBLAS_DEFAULT_MATH,
        cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH,
    );
    // The inputs are 4 bytes off. Either k or a stride of 16 bytes asks for more.
    for (math, k, leading, status) in [
        (plain, 4, 4, "SUCCESS"),
        (tf32, 1, 1, "SUCCESS"),
        (tf32, 3, 5, "SUCCESS"),
        (tf32, 4, 5, "MISALIGNED_ADDRESS"),
        (tf32, 3, 4, "MISALIGNED_ADDRESS"),
    ] {
        let rig = Rig::on(&Sim::new())?;
        let (stream, input) = (rig.stream(), rig.device(&[1.0_f32; 32]) + 4);
        let (a, c) = (rig.device(&[input]) as _, rig.device(&[rig.alloc(4)]) as _);
        let (cublas, handle) = rig.blas(stream)?;
        ok!(cublas, cublasSetMathMode(handle, math));
        ok!(
            cublas,
            cublasSgemmBatched(
                handle, PLAIN, PLAIN, 1, 1, k, &1.0, a, leading, a, leading, &0.0, c, 1, 1
            )
        );
        assert_eq!(
            [(); 2].map(|()| status!(rig, cuStreamSynchronize(stream))),
            [status; 2]
        );
    }
    Ok(())
}

fn a_machine_that_is_powered_off_only_fails(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, block) = (rig.stream(), rig.alloc(64));
    ok!(rig, cuMemsetD8Async(block, 0, 64, stream));
    // SAFETY: the machine has no pinned or managed memory.
    unsafe { rig.sim().power_off() };
    returns!(ILLEGAL_ADDRESS, rig, cuStreamSynchronize(stream));
    assert_eq!(rig.sim().usage().live_bytes(Space::Device), 64);
    Ok(())
}

fn a_refused_kernel_does_not_load_and_others_do(env: &Env) -> Result<()> {
    env.expect_sim().refuse_kernel("of_another_module");
    kernels::load(&env.device())?;
    env.expect_sim().refuse_kernel(kernels::EMPTY);
    let error = kernels::load(&env.device()).unwrap_err();
    assert!(error.to_string().contains("NO_BINARY_FOR_GPU"), "{error}");
    Ok(())
}

fn an_uninstalled_library_does_not_load_and_others_do(env: &Env) -> Result<()> {
    let (sim, libraries) = (env.expect_sim(), env.libraries());
    sim.uninstall(Library::Cublas);
    assert!(libraries.cublas().is_err() && !sim.is_loaded(Library::Cublas));
    assert!(libraries.driver().is_ok());
    Ok(())
}

register! {
    sim: [
        the_nth_call_fails_once_counting_every_library,
        a_named_call_fails_next_time_or_every_time,
        a_sticky_failure_loses_queued_work_and_fails_every_library,
        what_a_failed_free_leaves_is_no_leak,
        a_misspelt_function_is_not_taken_for_an_unused_one,
        tf32_faults_on_a_table_of_misaligned_matrices,
        a_machine_that_is_powered_off_only_fails,
        a_refused_kernel_does_not_load_and_others_do,
        an_uninstalled_library_does_not_load_and_others_do,
    ],
}
