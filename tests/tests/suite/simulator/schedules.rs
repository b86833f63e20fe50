//! When work runs: the schedules, queries, holds, and the calls that wait.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use cuda_copy_tests::{Env, kernels, register, skip};
use cuda_sim::{ReportKind, Schedule, Sim};
use cuda_sys::driver::*;

use crate::conformance::rig::*;

fn late_work_runs_only_when_a_wait_needs_it(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (needed, other, event, flags) = (
        rig.stream(),
        rig.stream(),
        rig.event(),
        rig.pinned(&[0_u8; 3]),
    );
    ok!(rig, cuMemsetD8Async(flags, 1, 1, other));
    ok!(rig, cuMemsetD8Async(flags + 1, 1, 1, needed));
    ok!(rig, cuEventRecord(event, needed));
    ok!(rig, cuMemsetD8Async(flags + 2, 1, 1, needed));
    assert_eq!(load::<u8>(flags, 3), [0, 0, 0]);
    let refusals = (0..10)
        .take_while(|_| status!(rig, cuEventQuery(event)) == "NOT_READY")
        .count();
    assert!(refusals <= 3);
    assert_eq!(load::<u8>(flags, 3), [0, 1, 0]);
    Ok(())
}

fn early_work_has_run_by_the_next_call_unless_it_is_held(_: &Env) -> Result<()> {
    let rig = Rig::on(&Sim::builder().schedule(Schedule::Early).build())?;
    let (free, held, event) = (rig.stream(), rig.stream(), rig.event());
    let flags = rig.pinned(&[0_u8; 2]);
    let hold = rig.sim().hold_raw(held);
    ok!(rig, cuMemsetD8Async(flags + 1, 1, 1, held));
    for round in 1..=20 {
        ok!(rig, cuMemsetD8Async(flags, round, 1, free));
        ok!(rig, cuEventRecord(event, free));
        assert_eq!(load::<u8>(flags, 2), [round, 0]);
        ok!(rig, cuEventQuery(event));
    }
    drop(hold);
    ok!(rig, cuStreamQuery(free));
    assert_eq!(load::<u8>(flags, 2), [20, 1]);
    Ok(())
}

/// How far each of two streams had got after each of 100 rounds.
fn progress(seed: u64) -> Result<Vec<Vec<u8>>> {
    let rig = Rig::on(&Sim::builder().schedule(Schedule::Random).seed(seed).build())?;
    let (leader, follower, marks) = (rig.stream(), rig.stream(), rig.pinned(&[0_u8; 2]));
    let round = |round| {
        ok!(rig, cuMemsetD8Async(marks, round, 1, leader));
        rig.order(leader, follower);
        ok!(rig, cuMemsetD8Async(marks + 1, round, 1, follower));
        load::<u8>(marks, 2)
    };
    Ok((1..=100).map(round).collect())
}

fn a_random_schedule_is_legal_repeatable_and_differs_by_seed(_: &Env) -> Result<()> {
    if Sim::builder().seed(1).build().seed() != Sim::builder().seed(2).build().seed() {
        let runs = (0..8).map(progress).collect::<Result<Vec<_>>>()?;
        assert!(runs.iter().flatten().all(|marks| marks[0] >= marks[1]));
        assert_eq!(progress(3)?, runs[3]);
        assert_eq!(runs.iter().collect::<BTreeSet<_>>().len(), 8);
        return Ok(());
    }
    skip("CUDA_SIM_SEED overrides the seeds")
}

fn a_full_launch_queue_makes_the_host_wait_for_the_oldest(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, count) = (rig.stream(), rig.pinned(&[0_u32]));
    for launch in 1..=1025 {
        ok!(rig, cuMemsetD32Async(count, launch, 1, stream));
    }
    assert_eq!(load::<u32>(count, 1), [4]);
    Ok(())
}

fn calls_that_hold_the_host_on_a_gpu_wait_for_a_held_stream(env: &Env) -> Result<()> {
    let (rig, mut ordinary) = (Rig::new(env)?, vec![0_u8; 4 * MIB]);
    let (stream, block, pinned) = (rig.stream(), rig.alloc(4 * MIB), rig.pinned(&[0_u8; 2]));
    let ordinary = ordinary.as_mut_ptr() as u64;
    let calls: [&dyn Fn(); 10] = [
        &|| ok!(rig, cuStreamSynchronize(stream)),
        &|| ok!(rig, cuCtxSynchronize()),
        &|| ok!(rig, cuMemFree_v2(get!(rig, cuMemAlloc_v2(1)))),
        &|| ok!(rig, cuMemFreeHost(get!(rig, cuMemHostAlloc(1, 0)))),
        &|| _ = rig.module(kernels::PTX),
        &|| _ = rig.blas(stream),
        &|| ok!(rig, cuMemcpyAsync(ordinary, block, 1, stream)),
        &|| ok!(rig, cuMemcpyAsync(block, ordinary, 4 * MIB, stream)),
        &|| ok!(rig, cuMemcpyAsync(pinned, pinned + 1, 1, stream)),
        &|| _ = rig.batch(&[(block, ordinary, 1)], IN_STREAM_ORDER, stream),
    ];
    for call in calls {
        let _hold = env.hold_raw(stream);
        call();
        rig.expect_reports(&[ReportKind::HeldWait]);
    }
    assert_eq!(rig.sim().usage().pageable_async_copies(), 3);
    Ok(())
}

/// Waits for `stream` on another thread, does `meanwhile` once that is blocked, and gives its
/// status.
fn wait_on_another_thread(
    rig: &Rig,
    stream: CUstream,
    meanwhile: Option<&mut dyn FnMut()>,
) -> &'static str {
    let (driver, stream): (&Driver, _) = (rig, stream as usize);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| status!(driver, cuStreamSynchronize(stream as CUstream)));
        if let Some(meanwhile) = meanwhile {
            while rig.sim().usage().blocked_threads() == 0 {
                assert!(!waiter.is_finished(), "it did not wait");
                thread::yield_now();
            }
            meanwhile();
        }
        waiter.join().expect("no panic")
    })
}

fn another_thread_blocks_until_the_hold_is_dropped(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let stream = rig.stream();
    let mut hold = Some(env.hold_raw(stream));
    assert_eq!(
        wait_on_another_thread(&rig, stream, Some(&mut || drop(hold.take()))),
        "SUCCESS"
    );
    Ok(())
}

fn a_fault_ends_a_blocked_wait(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let stream = rig.stream();
    let _hold = env.hold_raw(stream);
    assert_eq!(
        wait_on_another_thread(&rig, stream, Some(&mut || rig.sim().fault())),
        "ILLEGAL_ADDRESS"
    );
    Ok(())
}

fn a_hold_that_is_never_dropped_ends_in_a_report(_: &Env) -> Result<()> {
    let rig = Rig::on(
        &Sim::builder()
            .wait_timeout(Duration::from_millis(5))
            .build(),
    )?;
    let stream = rig.stream();
    let _hold = rig.sim().hold_raw(stream);
    assert_eq!(wait_on_another_thread(&rig, stream, None), "SUCCESS");
    assert!(
        rig.expect_reports(&[ReportKind::HeldWait])
            .contains("not released in time")
    );
    Ok(())
}

fn the_holder_may_wait_if_it_says_so(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (sim, stream) = (rig.sim(), rig.stream());
    let hold = sim.hold_raw(stream).allow_waits();
    thread::scope(|scope| {
        scope.spawn(|| {
            while sim.usage().blocked_threads() == 0 {
                thread::yield_now();
            }
            drop(hold);
        });
        ok!(rig, cuStreamSynchronize(stream));
    });
    rig.expect_reports(&[]);
    Ok(())
}

register! {
    sim: [
        late_work_runs_only_when_a_wait_needs_it,
        early_work_has_run_by_the_next_call_unless_it_is_held,
        a_random_schedule_is_legal_repeatable_and_differs_by_seed,
        a_full_launch_queue_makes_the_host_wait_for_the_oldest,
        calls_that_hold_the_host_on_a_gpu_wait_for_a_held_stream,
        another_thread_blocks_until_the_hold_is_dropped,
        a_fault_ends_a_blocked_wait,
        a_hold_that_is_never_dropped_ends_in_a_report,
        the_holder_may_wait_if_it_says_so,
    ],
}
