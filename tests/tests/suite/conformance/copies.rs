//! Copies and memsets.

use anyhow::Result;
use cuda_copy_tests::{Env, register, skip};
use cuda_sim::ReportKind;
use cuda_sys::driver::*;

use super::rig::*;

fn rig_with_batches(env: &Env) -> Result<Rig> {
    let rig = Rig::new(env)?;
    if rig.has(c"cuMemcpyBatchAsync") {
        Ok(rig)
    } else {
        skip("the driver has no batched copy")
    }
}

fn bytes_survive_every_pair_of_memory_kinds(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, makers) = (rig.stream(), [Rig::device::<u8>, Rig::pinned, Rig::managed]);
    for pair in 0..9 {
        let data = noise::<u8>(pair, 5001);
        let (dst, src) = (
            makers[pair / 3](&rig, &[0; 5001]),
            makers[pair % 3](&rig, &data),
        );
        ok!(rig, cuMemcpyAsync(dst + 1, src + 2, 4999, stream));
        assert_eq!(
            rig.read::<u8>(stream, dst, 5001),
            [&[0], &data[2..], &[0]].concat(),
            "{pair}"
        );
    }
    Ok(())
}

fn a_copy_of_no_bytes_succeeds(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    ok!(
        rig,
        cuMemcpyAsync(rig.alloc(1), rig.alloc(1), 0, rig.stream())
    );
    ok!(rig, cuMemsetD8Async(rig.alloc(1), 0, 0, rig.stream()));
    Ok(())
}

fn a_copy_past_the_end_of_an_allocation_is_refused(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (small, large) = (rig.alloc(4 * MIB), rig.alloc(8 * MIB));
    returns!(
        INVALID_VALUE,
        rig,
        cuMemcpyDtoDAsync_v2(small, large, 8 * MIB, rig.stream())
    );
    rig.expect_reports(&[ReportKind::OutOfBounds]);
    Ok(())
}

fn a_small_upload_reads_ordinary_memory_during_the_call(env: &Env) -> Result<()> {
    let (rig, mut data) = (Rig::new(env)?, [1_u32; 256]);
    let (stream, block) = (rig.stream(), rig.alloc(1024));
    let hold = env.hold_raw(stream);
    ok!(
        rig,
        cuMemcpyHtoDAsync_v2(block, data.as_ptr().cast(), 1024, stream)
    );
    std::hint::black_box(&mut data).fill(2);
    drop(hold);
    assert_eq!(rig.read::<u32>(stream, block, 256), [1; 256]);
    Ok(())
}

fn an_asynchronous_download_to_ordinary_memory_is_complete_on_return(env: &Env) -> Result<()> {
    let (rig, mut back) = (Rig::new(env)?, vec![0_u8; MIB]);
    let (stream, block) = (rig.stream(), rig.alloc(MIB));
    ok!(rig, cuMemsetD8Async(block, 9, MIB, stream));
    ok!(
        rig,
        cuMemcpyDtoHAsync_v2(back.as_mut_ptr().cast(), block, MIB, stream)
    );
    assert!(back == vec![9; MIB]);
    Ok(())
}

fn a_2d_copy_touches_only_its_rows(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (dst, src) = (
        rig.device(&[0_u8; 8]),
        rig.pinned(&[1_u8, 2, 9, 9, 3, 4, 9, 9, 5, 6]),
    );
    let stream = rig.stream();
    ok!(
        rig,
        cuMemcpy2DAsync_v2(&copy_2d((dst, 3), (src, 4), 2, 3), stream)
    );
    assert_eq!(rig.read::<u8>(stream, dst, 8), [1, 2, 0, 3, 4, 0, 5, 6]);
    Ok(())
}

fn a_pitch_below_the_width_is_refused(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let copy = copy_2d((rig.alloc(256), 8), (rig.alloc(256), 16), 16, 4);
    returns!(INVALID_VALUE, rig, cuMemcpy2DAsync_v2(&copy, rig.stream()));
    Ok(())
}

fn a_3d_copy_follows_its_offsets_and_heights(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, cube) = (rig.stream(), (0..27).collect::<Vec<u8>>());
    let copy = CUDA_MEMCPY3D {
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_HOST,
        srcHost: rig.pinned(&cube) as _,
        srcXInBytes: 1,
        srcY: 1,
        srcZ: 1,
        srcPitch: 3,
        srcHeight: 3,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstDevice: rig.alloc(8),
        dstPitch: 2,
        dstHeight: 2,
        WidthInBytes: 2,
        Height: 2,
        Depth: 2,
        ..Default::default()
    };
    ok!(rig, cuMemcpy3DAsync_v2(&copy, stream));
    assert_eq!(
        rig.read::<u8>(stream, copy.dstDevice, 8),
        [13, 14, 16, 17, 22, 23, 25, 26]
    );
    Ok(())
}

fn a_peer_copy_works_within_one_context(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, dst, context) = (rig.stream(), rig.alloc(4), get!(rig, cuCtxGetCurrent()));
    ok!(
        rig,
        cuMemcpyPeerAsync(dst, context, rig.device(&[6_u32]), context, 4, stream)
    );
    assert_eq!(rig.read::<u32>(stream, dst, 1), [6]);
    Ok(())
}

fn memsets_count_elements_and_skip_the_padding(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, block) = (rig.stream(), rig.alloc(16));
    ok!(rig, cuMemsetD32Async(block, 0x0101_0101, 4, stream));
    ok!(rig, cuMemsetD2D16Async(block, 8, 0x0302, 2, 2, stream));
    ok!(rig, cuMemsetD2D8Async(block + 7, 8, 4, 1, 2, stream));
    assert_eq!(
        rig.read::<u8>(stream, block, 16),
        [2, 3, 2, 3, 1, 1, 1, 4].repeat(2)
    );
    Ok(())
}

fn a_misaligned_memset_is_refused(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    returns!(
        INVALID_VALUE,
        rig,
        cuMemsetD32Async(rig.alloc(64) + 2, 0, 4, rig.stream())
    );
    Ok(())
}

fn a_batch_copies_each_entry_without_holding_the_host(env: &Env) -> Result<()> {
    let rig = rig_with_batches(env)?;
    let (stream, src) = (rig.stream(), rig.pinned(&[1_u32, 2, 3]));
    let (device, host) = (rig.alloc(8), rig.pinned(&[0_u32]));
    let hold = env.hold_raw(stream);
    let copies = [
        (device + 4, src, 4),
        (device, src + 4, 4),
        (host, src + 8, 4),
    ];
    assert_eq!(rig.batch(&copies, IN_STREAM_ORDER, stream), "SUCCESS");
    drop(hold);
    assert_eq!(rig.read::<u32>(stream, device, 2), [2, 1]);
    assert_eq!(load::<u32>(host, 1), [3]);
    Ok(())
}

fn a_batch_refuses_the_legacy_stream(env: &Env) -> Result<()> {
    let rig = rig_with_batches(env)?;
    let copies = [(rig.alloc(4), rig.alloc(4), 4)];
    assert_eq!(rig.batch(&copies, IN_STREAM_ORDER, LEGACY), "INVALID_VALUE");
    Ok(())
}

fn a_batch_refuses_a_zero_size_and_a_missing_order(env: &Env) -> Result<()> {
    let rig = rig_with_batches(env)?;
    let (stream, dst, src) = (rig.stream(), rig.alloc(4), rig.alloc(4));
    assert_eq!(
        rig.batch(&[(dst, src, 0)], IN_STREAM_ORDER, stream),
        "INVALID_VALUE"
    );
    assert_eq!(
        rig.batch(&[(dst, src, 4)], CUmemcpySrcAccessOrder(0), stream),
        "INVALID_VALUE"
    );
    Ok(())
}

register! {
    both: [
        bytes_survive_every_pair_of_memory_kinds,
        a_copy_of_no_bytes_succeeds,
        an_asynchronous_download_to_ordinary_memory_is_complete_on_return,
        a_2d_copy_touches_only_its_rows,
        a_pitch_below_the_width_is_refused,
        a_3d_copy_follows_its_offsets_and_heights,
        a_peer_copy_works_within_one_context,
        memsets_count_elements_and_skip_the_padding,
        a_batch_refuses_the_legacy_stream,
        a_batch_refuses_a_zero_size_and_a_missing_order,
    ],
    held: [
        a_small_upload_reads_ordinary_memory_during_the_call,
        a_batch_copies_each_entry_without_holding_the_host,
    ],
    alone: [a_copy_past_the_end_of_an_allocation_is_refused, a_misaligned_memset_is_refused],
}
