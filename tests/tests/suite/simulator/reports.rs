//! Each kind of report is made when it should be, only then, and fails a test unasked.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use anyhow::Result;
use cuda_copy_tests::{Env, kernels, register};
use cuda_rt::Space;
use cuda_sim::{ReportKind, Sim};

use crate::conformance::rig::*;

fn panic_of(body: impl FnOnce()) -> String {
    let payload = catch_unwind(AssertUnwindSafe(body)).expect_err("it should panic");
    payload
        .downcast_ref::<String>()
        .expect("a formatted message")
        .clone()
}

fn a_race_names_both_operations_the_bytes_and_the_seed(_: &Env) -> Result<()> {
    let rig = Rig::on(&Sim::builder().seed(77).build())?;
    let (block, other) = (rig.alloc(1024), rig.alloc(1024));
    ok!(rig, cuMemsetD8Async(block, 0, 600, rig.stream()));
    ok!(rig, cuMemcpyAsync(other, block + 500, 500, rig.stream()));
    ok!(rig, cuCtxSynchronize());
    let [report] = &rig.sim().take_reports()[..] else {
        panic!("there should be one report")
    };
    assert_eq!(
        (report.kind(), report.bytes()),
        (ReportKind::Race, Some(block + 500..block + 600))
    );
    let (text, seed) = (
        report.to_string(),
        format!("CUDA_SIM_SEED={}", rig.sim().seed()),
    );
    for part in [
        "cuMemsetD8Async",
        "stream 1",
        "cuMemcpyAsync",
        "stream 2",
        "100 bytes",
        &seed,
    ] {
        assert!(text.contains(part), "{text}");
    }
    Ok(())
}

fn events_and_the_hosts_waits_order_accesses_but_luck_does_not(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (streams, block) = ([(); 3].map(|()| rig.stream()), rig.alloc(64));
    let write = |stream: usize| ok!(rig, cuMemsetD8Async(block, 0, 64, streams[stream]));
    write(0);
    rig.order(streams[0], streams[1]);
    rig.order(streams[1], streams[2]);
    write(2);
    while status!(rig, cuStreamQuery(streams[2])) == "NOT_READY" {}
    write(1);
    rig.expect_reports(&[]);
    write(0);
    rig.expect_reports(&[ReportKind::Race]);
    Ok(())
}

fn interleaved_rows_and_shared_reads_are_no_race(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (dst, src) = (rig.alloc(8000), rig.alloc(4000));
    let write = |offset| {
        ok!(
            rig,
            cuMemcpy2DAsync_v2(&copy_2d((dst + offset, 8), (src, 4), 4, 1000), rig.stream())
        )
    };
    write(0);
    write(4);
    rig.expect_reports(&[]);
    write(2);
    rig.expect_reports(&[ReportKind::Race]);
    Ok(())
}

fn an_old_access_is_remembered_until_the_host_has_seen_it(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (early, late, block) = (rig.stream(), rig.stream(), rig.alloc(5000));
    ok!(rig, cuMemsetD8Async(block + 7, 0, 1, late));
    for offset in 0..5000 {
        ok!(rig, cuMemsetD8Async(block + offset, 1, 1, early));
        if offset % 1000 == 0 {
            ok!(rig, cuStreamSynchronize(early));
        }
    }
    rig.expect_reports(&[ReportKind::Race]);
    Ok(())
}

fn the_entries_of_a_batch_must_not_depend_on_each_other(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, block) = (rig.stream(), rig.alloc(64));
    let chain = [(block + 8, block, 8), (block + 16, block + 8, 8)];
    assert_eq!(rig.batch(&chain, IN_STREAM_ORDER, stream), "SUCCESS");
    rig.expect_reports(&[ReportKind::Race]);
    Ok(())
}

fn two_streams_must_not_share_a_workspace(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (workspace, one) = (rig.alloc(MIB), rig.device(&[1.0_f32]) as _);
    for (cublas, handle) in [rig.blas(rig.stream())?, rig.blas(rig.stream())?] {
        ok!(cublas, cublasSetWorkspace_v2(handle, workspace as _, MIB));
        let c = rig.alloc(4) as _;
        ok!(
            cublas,
            cublasSgemm_v2(
                handle, PLAIN, PLAIN, 1, 1, 1, &1.0, one, 1, one, 1, &0.0, c, 1
            )
        );
    }
    rig.expect_reports(&[ReportKind::Race]);
    Ok(())
}

fn a_free_must_follow_every_use_even_one_that_has_run(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (user, block) = (rig.stream(), get!(rig, cuMemAlloc_v2(64)));
    ok!(rig, cuMemsetD8Async(block, 0, 64, user));
    rig.expect_reports(&[]);
    ok!(rig, cuMemFreeAsync(block, rig.stream()));
    rig.expect_reports(&[ReportKind::UseAfterFree]);
    Ok(())
}

fn a_plain_free_does_not_wait_for_work_on_pool_memory(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let stream = rig.stream();
    let block = get!(rig, cuMemAllocAsync(64, stream));
    ok!(rig, cuStreamSynchronize(stream));
    ok!(rig, cuMemsetD8Async(block, 0, 64, stream));
    ok!(rig, cuMemFree_v2(block));
    rig.expect_reports(&[ReportKind::UseAfterFree]);
    Ok(())
}

fn pool_memory_exists_only_from_its_place_in_the_stream(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let block = rig.freed_on_drop(get!(rig, cuMemAllocAsync(64, rig.stream())));
    rig.read::<u8>(rig.stream(), block, 64);
    rig.expect_reports(&[ReportKind::UseAfterFree, ReportKind::Race]);
    Ok(())
}

fn freed_memory_and_destroyed_handles_are_refused(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, block, event) = (
        rig.stream(),
        get!(rig, cuMemAlloc_v2(64)),
        get!(rig, cuEventCreate(0)),
    );
    ok!(rig, cuMemFree_v2(block));
    ok!(rig, cuEventDestroy_v2(event));
    returns!(INVALID_VALUE, rig, cuMemsetD8Async(block, 0, 64, stream));
    returns!(INVALID_VALUE, rig, cuMemFree_v2(block));
    returns!(INVALID_HANDLE, rig, cuEventQuery(event));
    assert_eq!(
        rig.expect_reports(&[ReportKind::UseAfterFree])
            .lines()
            .count(),
        3
    );
    Ok(())
}

fn a_kernel_that_overruns_by_one_element_faults(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, block) = (rig.stream(), rig.alloc(40));
    rig.launch(rig.kernel(kernels::ADD_U32), stream, &[block, block, 1, 11]);
    returns!(ILLEGAL_ADDRESS, rig, cuStreamSynchronize(stream));
    rig.expect_reports(&[ReportKind::OutOfBounds]);
    Ok(())
}

fn a_kernel_that_panics_or_calls_its_own_simulator_fails_the_launch(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (sim, stream, empty) = (rig.sim(), rig.stream(), rig.kernel(kernels::EMPTY));
    let inner = sim.clone();
    sim.register_kernel(kernels::EMPTY, move |_| _ = inner.calls());
    rig.launch(empty, stream, &[]);
    returns!(LAUNCH_FAILED, rig, cuStreamSynchronize(stream));
    assert!(
        rig.expect_reports(&[ReportKind::Crash])
            .contains("must not use its own")
    );
    sim.register_kernel(kernels::EMPTY, |_| {});
    Ok(())
}

fn a_kernel_needs_a_closure_and_then_sees_its_launch(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let ptx =
        c".version 7.0 .target sm_70 // .entry hidden(\n.entry shape(.param .align 8 .b8 p[8]) {}";
    let (stream, out) = (rig.stream(), rig.alloc(12));
    let function = |image| {
        get!(
            rig,
            cuModuleGetFunction(rig.module(image), c"shape".as_ptr())
        )
    };
    assert_eq!(
        rig.try_launch(function(ptx), [1, 1, 0], stream, &[out]),
        "NOT_SUPPORTED"
    );
    rig.expect_reports(&[ReportKind::UnknownKernel]);
    rig.sim()
        .register_kernel_with_params("shape", &[8], |launch| {
            launch.write(
                launch.arg(0),
                &[launch.grid()[0], launch.block()[0], launch.shared_bytes()],
            );
        });
    for (image, shape) in [(ptx, [3, 4, 5]), (c"\x7fELF", [6, 7, 8])] {
        assert_eq!(
            rig.try_launch(function(image), shape, stream, &[out]),
            "SUCCESS"
        );
        assert_eq!(rig.read::<u32>(stream, out, 3), shape);
    }
    Ok(())
}

fn a_very_long_batch_is_a_crash(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (dst, src) = (rig.alloc(60_000), rig.alloc(1));
    let copies: Vec<_> = (0..60_000).map(|at| (dst + at, src, 1)).collect();
    rig.batch(&copies, IN_STREAM_ORDER, rig.stream());
    rig.expect_reports(&[ReportKind::Crash]);
    Ok(())
}

fn an_unclaimed_report_panics_when_the_sim_or_its_machine_goes(_: &Env) -> Result<()> {
    for drop_sim_first in [false, true] {
        let mut sim = Some(Sim::new());
        let libraries = sim.as_ref().expect("just made").libraries();
        sim.take_if(|_| drop_sim_first);
        let driver = libraries.driver()?;
        ok!(driver, cuInit(0));
        returns!(INVALID_CONTEXT, driver, cuStreamCreate(&mut null_mut(), 0));
        let message = if drop_sim_first {
            panic_of(|| drop(libraries))
        } else {
            panic_of(|| drop(sim))
        };
        assert!(
            message.contains("wrong context: cuStreamCreate"),
            "{message}"
        );
    }
    Ok(())
}

fn a_leak_panics_unless_it_is_allowed(_: &Env) -> Result<()> {
    let leaky = || -> Result<Sim> {
        let rig = Rig::on(&Sim::new())?;
        ok!(rig, cuMemHostAlloc(&mut null_mut(), 1000, 0));
        ok!(rig, cuEventCreate(&mut null_mut(), 0));
        Ok(rig.sim().clone())
    };
    let sim = leaky()?;
    let message = panic_of(|| drop(sim));
    assert!(
        message.contains("1000-byte pinned") && message.contains("1 event"),
        "{message}"
    );
    let sim = leaky()?;
    sim.allow_leaks();
    assert_eq!(
        (sim.usage().live_bytes(Space::Pinned), sim.usage().events()),
        (1000, 1)
    );
    Ok(())
}

fn a_graph_is_checked_at_each_launch(_: &Env) -> Result<()> {
    use cuda_sys::driver::CUstreamCaptureMode;
    let rig = Rig::on(&Sim::new())?;
    let (stream, block, mut graph) = (rig.stream(), rig.device(&[0_u32]), null_mut());
    let module = get!(rig, cuModuleLoadData(kernels::PTX.as_ptr().cast()));
    let add = get!(rig, cuModuleGetFunction(module, c"add_u32".as_ptr()));
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    ok!(rig, cuStreamBeginCapture_v2(stream, mode));
    rig.launch(add, stream, &[block, block, 1, 1]);
    ok!(rig, cuStreamEndCapture(stream, &mut graph));
    let executable = get!(rig, cuGraphInstantiateWithFlags(graph, 0));

    ok!(rig, cuGraphLaunch(executable, stream));
    ok!(rig, cuMemsetD32Async(block, 0, 1, rig.stream()));
    ok!(rig, cuCtxSynchronize());
    assert!(
        rig.expect_reports(&[ReportKind::Race])
            .contains("kernel add_u32")
    );
    ok!(rig, cuModuleUnload(module));
    returns!(INVALID_HANDLE, rig, cuGraphLaunch(executable, stream));
    assert!(
        rig.expect_reports(&[ReportKind::UseAfterFree])
            .contains("unloaded")
    );
    ok!(rig, cuGraphExecDestroy(executable));
    ok!(rig, cuGraphDestroy(graph));
    Ok(())
}

register! {
    sim: [
        a_graph_is_checked_at_each_launch,
        a_race_names_both_operations_the_bytes_and_the_seed,
        events_and_the_hosts_waits_order_accesses_but_luck_does_not,
        interleaved_rows_and_shared_reads_are_no_race,
        an_old_access_is_remembered_until_the_host_has_seen_it,
        the_entries_of_a_batch_must_not_depend_on_each_other,
        two_streams_must_not_share_a_workspace,
        a_free_must_follow_every_use_even_one_that_has_run,
        pool_memory_exists_only_from_its_place_in_the_stream,
        a_plain_free_does_not_wait_for_work_on_pool_memory,
        freed_memory_and_destroyed_handles_are_refused,
        a_kernel_that_overruns_by_one_element_faults,
        a_kernel_that_panics_or_calls_its_own_simulator_fails_the_launch,
        a_kernel_needs_a_closure_and_then_sees_its_launch,
        a_very_long_batch_is_a_crash,
        an_unclaimed_report_panics_when_the_sim_or_its_machine_goes,
        a_leak_panics_unless_it_is_allowed,
    ],
}
