//! Sizes at which bookkeeping that grows with the square of the work would never finish.

use anyhow::Result;
use cuda_copy_tests::{Env, register};
use cuda_sim::Sim;

use crate::conformance::rig::*;

fn two_unordered_streams_make_many_small_uploads_from_one_slab(env: &Env) -> Result<()> {
    const COPIES: usize = 200_000;
    let (rig, data) = (Rig::new(env)?, noise::<u8>(1, 4 * COPIES));
    let (streams, dst, src) = (
        [rig.stream(), rig.stream()],
        rig.alloc(4 * COPIES),
        rig.pinned(&data),
    );
    for copy in 0..COPIES {
        ok!(
            rig,
            cuMemcpyAsync(
                dst + 4 * copy as u64,
                src + 4 * copy as u64,
                4,
                streams[copy % 2]
            )
        );
    }
    rig.order(streams[1], streams[0]);
    assert!(rig.read::<u8>(streams[0], dst, 4 * COPIES) == data);
    Ok(())
}

fn one_kernel_copies_a_million_segments(env: &Env) -> Result<()> {
    const COUNT: u64 = 1_000_000;
    let (rig, mut data) = (Rig::new(env)?, noise::<u8>(1, COUNT as usize));
    let (stream, dst, src) = (rig.stream(), rig.alloc(data.len()), rig.device(&data));
    let table: Vec<_> = (0..COUNT)
        .map(|at| [dst + at, src + COUNT - 1 - at, 1])
        .collect();
    let module = rig.module(cuda_copy_kernels::PTX);
    let entry = std::ffi::CString::new(cuda_copy_kernels::ENTRY)?;
    rig.launch(
        get!(rig, cuModuleGetFunction(module, entry.as_ptr())),
        stream,
        &[rig.pinned(&table), COUNT],
    );
    data.reverse();
    assert!(rig.read::<u8>(stream, dst, data.len()) == data);
    Ok(())
}

fn a_huge_allocation_costs_only_what_is_touched(_: &Env) -> Result<()> {
    const SIZE: usize = if cfg!(target_os = "linux") {
        200 << 30
    } else {
        1 << 30
    };
    let rig = Rig::on(&Sim::builder().device_memory(SIZE).build())?;
    let (stream, last) = (rig.stream(), rig.alloc(SIZE) + SIZE as u64 - 1);
    ok!(rig, cuMemsetD8Async(last, 3, 1, stream));
    assert_eq!(rig.read::<u8>(stream, last, 1), [3]);
    Ok(())
}

fn destroyed_streams_do_not_keep_their_work_for_good(env: &Env) -> Result<()> {
    const STREAMS: usize = 1000;
    let rig = Rig::new(env)?;
    let (ones, marks) = (rig.device(&[1_u8]), rig.pinned(&[0_u8; STREAMS]));
    for index in 0..STREAMS as u64 {
        let stream = get!(rig, cuStreamCreate(1));
        ok!(rig, cuMemcpyAsync(marks + index, ones, 1, stream));
        ok!(rig, cuStreamDestroy_v2(stream));
    }
    let marks = load::<u8>(marks, STREAMS);
    let queued = marks.iter().filter(|&&mark| mark == 0).count();
    assert!((1..=128).contains(&queued), "{queued}");
    ok!(rig, cuCtxSynchronize());
    Ok(())
}

register! {
    sim: [
        two_unordered_streams_make_many_small_uploads_from_one_slab,
        one_kernel_copies_a_million_segments,
        a_huge_allocation_costs_only_what_is_touched,
        destroyed_streams_do_not_keep_their_work_for_good,
    ],
}
