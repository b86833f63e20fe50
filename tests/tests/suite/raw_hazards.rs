//! The five mistakes that this project exists to prevent, made on purpose with raw calls. The
//! simulator must expose each.

use anyhow::Result;
use cuda_copy_tests::{Env, kernels, register};
use cuda_sim::{Profile, ReportKind, Sim};
use cuda_sys::driver::*;

use crate::conformance::rig::*;

/// Hazard 1: a function uploads a host array of pointers, launches and returns. The next call
/// reuses the array before the upload has run.
fn a_pointer_table_is_overwritten_while_its_upload_is_queued(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, bump) = (rig.stream(), rig.kernel(kernels::BUMP_EACH));
    let (counters, host, tables) = (
        rig.device(&[0_u32; 100]),
        rig.pinned(&[0_u64]),
        rig.alloc(800),
    );
    let hold = env.hold_raw(stream);
    for call in 0..100 {
        store(host, &[counters + 4 * call]);
        ok!(rig, cuMemcpyAsync(tables + 8 * call, host, 8, stream));
        rig.launch(bump, stream, &[tables + 8 * call, 1, 1, 1]);
    }
    drop(hold);
    assert_eq!(
        rig.read::<u32>(stream, counters, 100)[98..],
        [0, 100],
        "all bumped the last"
    );
    rig.expect_reports(&[ReportKind::SourceChanged]);
    Ok(())
}

/// Hazard 1: the same, trusting the batch call's promise to read ordinary memory before it returns.
fn an_ordinary_source_is_overwritten_after_a_batch_call(env: &Env) -> Result<()> {
    let (rig, mut data) = (Rig::new(env)?, vec![1_u8; MIB]);
    let (stream, block) = (rig.stream(), rig.alloc(MIB));
    let order = CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;
    assert_eq!(
        rig.batch(&[(block, data.as_mut_ptr() as u64, MIB)], order, stream),
        "SUCCESS"
    );
    data.fill(2);
    assert_eq!(rig.read::<u8>(stream, block, 1), [2]);
    rig.expect_reports(&[ReportKind::SourceChanged]);
    Ok(())
}

/// Hazard 2: a plain copy of ordinary memory goes by the legacy stream, so it waits for another
/// stream's long kernel.
fn a_plain_copy_waits_for_an_unrelated_kernel(env: &Env) -> Result<()> {
    let (rig, data) = (Rig::new(env)?, vec![1_u8; MIB]);
    let (busy, block, spin) = (
        rig.stream_with(0),
        rig.alloc(MIB),
        rig.kernel(kernels::SPIN),
    );
    let _long_kernel = env.hold_raw(busy);
    rig.launch(spin, busy, &[1]);
    ok!(rig, cuMemcpyHtoD_v2(block, data.as_ptr().cast(), MIB));
    assert!(
        rig.expect_reports(&[ReportKind::HeldWait])
            .contains("cuMemcpyHtoD_v2")
    );
    Ok(())
}

/// Hazard 3: one consumer of a result gives it up and frees it, while the GPU has yet to write it.
fn an_abandoned_result_is_freed_under_its_kernel(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (producer, consumer, sum) = (rig.stream(), rig.stream(), rig.kernel(kernels::SUM_U32));
    let (values, result) = (
        rig.device(&[1_u32; 8]),
        get!(rig, cuMemAllocAsync(4, consumer)),
    );
    rig.order(consumer, producer);
    rig.launch(sum, producer, &[result, values, 8]);
    ok!(rig, cuMemFreeAsync(result, consumer));
    ok!(rig, cuStreamSynchronize(consumer));
    let text = rig.expect_reports(&[ReportKind::UseAfterFree]);
    assert!(
        text.contains("kernel sum_u32") && text.contains("cuMemFreeAsync"),
        "{text}"
    );
    Ok(())
}

/// Hazard 3: results live in managed memory, and the host sets up the next while a kernel is
/// queued.
fn a_managed_result_is_touched_while_a_kernel_is_queued(_: &Env) -> Result<()> {
    let rig = Rig::on(
        &Sim::builder()
            .profile(Profile::NoConcurrentManagedAccess)
            .build(),
    )?;
    let (stream, sum) = (rig.stream(), rig.kernel(kernels::SUM_U32));
    let (first, second) = (rig.managed(&[0_u32]), rig.managed(&[7_u32]));
    rig.launch(sum, stream, &[first, rig.pinned(&[1_u32; 8]), 8]);
    store(second, &[0_u32]);
    rig.expect_reports(&[ReportKind::ManagedAccess]);
    Ok(())
}

/// Hazard 4: the driver's "synchronous" copies return early, and another stream reads the target at
/// once.
fn another_stream_reads_straight_after_a_synchronous_copy(env: &Env) -> Result<()> {
    let (rig, data) = (Rig::new(env)?, vec![1_u8; MIB]);
    let reader = rig.stream();
    for source in [data.as_ptr() as u64, rig.device(&data)] {
        let target = rig.device(&vec![0_u8; MIB]);
        ok!(rig, cuMemcpy(target, source, MIB));
        assert_eq!(rig.read::<u8>(reader, target, 1), [0], "stale");
        rig.expect_reports(&[ReportKind::Race]);
    }
    Ok(())
}

/// Hazard 4: a host-to-host copy is made by the CPU at once, though a download precedes it on the
/// stream.
fn a_host_copy_overtakes_a_download(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, first, second) = (rig.stream(), rig.pinned(&[0_u32]), rig.pinned(&[9_u32]));
    ok!(rig, cuMemcpyAsync(first, rig.device(&[1_u32]), 4, stream));
    store(second, &load::<u32>(first, 1));
    ok!(rig, cuStreamSynchronize(stream));
    assert_eq!(
        (load::<u32>(first, 1), load::<u32>(second, 1)),
        (vec![1], vec![0]),
        "stale"
    );
    Ok(())
}

/// Runs two one-element batched products on two streams. `next_table` gives the second its table,
/// from the first one's and its own stream.
fn two_products(rig: &Rig, next_table: impl FnOnce(u64, CUstream) -> u64) -> Result<()> {
    let (streams, one) = ([rig.stream(), rig.stream()], rig.device(&[1.0_f32]));
    let staged = [(); 2].map(|()| rig.pinned(&[one, rig.alloc(4)]));
    let (cublas, handle) = rig.blas(streams[0])?;
    let multiply = |call: usize, table: u64| {
        let (inputs, output) = (table as _, (table + 8) as _);
        ok!(rig, cuMemcpyAsync(table, staged[call], 16, streams[call]));
        ok!(cublas, cublasSetStream_v2(handle, streams[call]));
        ok!(
            cublas,
            cublasSgemmBatched(
                handle, PLAIN, PLAIN, 1, 1, 1, &1.0, inputs, 1, inputs, 1, &0.0, output, 1, 1
            )
        );
    };
    let table = get!(rig, cuMemAllocAsync(16, streams[0]));
    multiply(0, table);
    ok!(rig, cuCtxSynchronize());
    multiply(0, table);
    multiply(1, rig.freed_on_drop(next_table(table, streams[1])));
    ok!(rig, cuStreamSynchronize(streams[1]));
    Ok(())
}

/// Hazard 5: batched products on two streams share one table.
fn products_on_two_streams_share_a_table(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    two_products(&rig, |table, _| table)?;
    assert!(
        rig.expect_reports(&[ReportKind::Race])
            .contains("cublasSgemmBatched")
    );
    Ok(())
}

/// Hazard 5: a larger batch on the second stream grows the table that the first is still using.
fn a_table_grows_under_a_product_in_flight(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    two_products(&rig, |table, stream| {
        ok!(rig, cuMemFreeAsync(table, stream));
        get!(rig, cuMemAllocAsync(4096, stream))
    })?;
    assert!(
        rig.expect_reports(&[ReportKind::UseAfterFree])
            .contains("cublasSgemmBatched")
    );
    Ok(())
}

register! {
    sim: [
        a_pointer_table_is_overwritten_while_its_upload_is_queued,
        an_ordinary_source_is_overwritten_after_a_batch_call,
        a_plain_copy_waits_for_an_unrelated_kernel,
        an_abandoned_result_is_freed_under_its_kernel,
        a_managed_result_is_touched_while_a_kernel_is_queued,
        another_stream_reads_straight_after_a_synchronous_copy,
        a_host_copy_overtakes_a_download,
        products_on_two_streams_share_a_table,
        a_table_grows_under_a_product_in_flight,
    ],
}
