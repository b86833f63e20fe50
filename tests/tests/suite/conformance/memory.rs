//! Allocations, pools, and what the driver says about a pointer.

use std::ptr::{from_mut, null_mut};

use anyhow::Result;
use cuda_copy_tests::{Env, register};
use cuda_sys::driver::{CUmemPool_attribute as PoolAttribute, CUpointer_attribute as Attribute, *};

use super::rig::*;

/// The memory type, whether it is managed, and the device.
fn describe(rig: &Rig, address: u64) -> [i32; 3] {
    let mut which = [
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    ];
    let mut values = [0; 3];
    let mut outs = values.each_mut().map(|value| from_mut(value).cast());
    ok!(
        rig,
        cuPointerGetAttributes(3, which.as_mut_ptr(), outs.as_mut_ptr(), address)
    );
    values
}

fn statistic(rig: &Rig, pool: CUmemoryPool, which: PoolAttribute) -> usize {
    let mut value = 0_u64;
    ok!(
        rig,
        cuMemPoolGetAttribute(pool, which, from_mut(&mut value).cast())
    );
    value as usize
}

fn an_allocation_of_no_bytes_is_refused(env: &Env) -> Result<()> {
    returns!(INVALID_VALUE, Rig::new(env)?, cuMemAlloc_v2(&mut 0, 0));
    Ok(())
}

fn a_stream_ordered_allocation_of_no_bytes_is_null(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let address: u64 = get!(rig, cuMemAllocAsync(0, rig.stream()));
    assert_eq!(address, 0);
    Ok(())
}

fn an_allocation_larger_than_the_device_is_out_of_memory(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let total: usize = get!(rig, cuDeviceTotalMem_v2(0));
    returns!(OUT_OF_MEMORY, rig, cuMemAlloc_v2(&mut 0, 8 * total));
    returns!(
        OUT_OF_MEMORY,
        rig,
        cuMemAllocFromPoolAsync(&mut 0, 8 * total, rig.pool(0), rig.stream())
    );
    assert!(rig.alloc(1).is_multiple_of(256));
    Ok(())
}

fn only_the_start_of_an_allocation_can_be_freed(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    returns!(INVALID_VALUE, rig, cuMemFree_v2(rig.alloc(1024) + 16));
    Ok(())
}

fn ordinary_memory_cannot_be_freed_as_pinned(env: &Env) -> Result<()> {
    returns!(
        INVALID_VALUE,
        Rig::new(env)?,
        cuMemFreeHost(from_mut(&mut 0_u64).cast())
    );
    Ok(())
}

fn a_stream_ordered_free_takes_a_plain_allocation(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (stream, block) = (rig.stream(), get!(rig, cuMemAlloc_v2(MIB)));
    ok!(rig, cuMemFreeAsync(block, stream));
    ok!(rig, cuStreamSynchronize(stream));
    Ok(())
}

fn a_stream_ordered_free_refuses_managed_memory(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    returns!(
        NOT_SUPPORTED,
        rig,
        cuMemFreeAsync(rig.managed(&[0_u8]), rig.stream())
    );
    Ok(())
}

fn pointer_attributes_tell_the_kinds_of_memory_apart(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    assert_eq!(describe(&rig, rig.alloc(64) + 8), [2, 0, 0]);
    assert_eq!(describe(&rig, rig.pinned(&[0_u8])), [1, 0, 0]);
    assert_eq!(describe(&rig, rig.managed(&[0_u8])), [2, 1, 0]);
    Ok(())
}

fn ordinary_memory_has_no_pointer_attributes(env: &Env) -> Result<()> {
    let (rig, mut local) = (Rig::new(env)?, 0_u64);
    let (pointer, which) = (
        from_mut(&mut local),
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    );
    returns!(
        INVALID_VALUE,
        rig,
        cuPointerGetAttribute(pointer.cast(), which, pointer as u64)
    );
    returns!(
        INVALID_VALUE,
        rig,
        cuMemHostGetDevicePointer_v2(&mut 0, pointer.cast(), 0)
    );
    assert_eq!(describe(&rig, pointer as u64), [0, 0, CU_DEVICE_INVALID]);
    Ok(())
}

fn an_inner_pointer_gives_its_allocations_range(env: &Env) -> Result<()> {
    let (rig, mut len) = (Rig::new(env)?, 0);
    let block = rig.alloc(1000);
    let base: u64 = get!(rig, cuMemGetAddressRange_v2(&mut len, block + 999));
    assert_eq!((base, len), (block, 1000));
    Ok(())
}

fn pinned_memory_has_one_address_on_both_sides(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let host = rig.pinned(&[0_u8; 64]);
    let device: u64 = get!(rig, cuMemHostGetDevicePointer_v2(host as _, 0));
    assert_eq!(device, host);
    Ok(())
}

fn prefetching_keeps_the_bytes_and_is_for_managed_memory(env: &Env) -> Result<()> {
    let (rig, data) = (Rig::new(env)?, noise::<u8>(1, 9000));
    let (stream, managed) = (rig.stream(), rig.managed(&data));
    ok!(rig, cuMemPrefetchAsync(managed, 9000, 0, stream));
    ok!(
        rig,
        cuMemPrefetchAsync(managed, 9000, CU_DEVICE_CPU, stream)
    );
    ok!(rig, cuStreamSynchronize(stream));
    assert_eq!(load::<u8>(managed, 9000), data);
    returns!(
        INVALID_VALUE,
        rig,
        cuMemPrefetchAsync(rig.alloc(64), 64, 0, stream)
    );
    Ok(())
}

fn a_pool_reuses_a_block_on_its_stream_without_waiting(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (pool, stream) = (rig.pool(0), rig.stream());
    let hold = env.hold_raw(stream);
    let addresses = [(); 2].map(|()| {
        let block = get!(rig, cuMemAllocFromPoolAsync(MIB, pool, stream));
        ok!(rig, cuMemsetD8Async(block, 1, MIB, stream));
        ok!(rig, cuMemFreeAsync(block, stream));
        block
    });
    drop(hold);
    ok!(rig, cuStreamSynchronize(stream));
    assert_eq!(addresses[0], addresses[1]);
    Ok(())
}

fn a_pool_keeps_freed_memory_only_under_its_threshold(env: &Env) -> Result<()> {
    let rig = Rig::new(env)?;
    let (pool, stream) = (rig.pool(0), rig.stream());
    let reserved = || {
        statistic(
            &rig,
            pool,
            PoolAttribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
        )
    };
    let used = || statistic(&rig, pool, PoolAttribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
    for (mut threshold, kept) in [(0, 0), (u64::MAX, 64 * MIB)] {
        let which = PoolAttribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        ok!(
            rig,
            cuMemPoolSetAttribute(pool, which, from_mut(&mut threshold).cast())
        );
        let block = get!(rig, cuMemAllocFromPoolAsync(64 * MIB, pool, stream));
        assert_eq!(used(), 64 * MIB);
        ok!(rig, cuMemFreeAsync(block, stream));
        ok!(rig, cuStreamSynchronize(stream));
        assert_eq!((used(), reserved()), (0, kept));
    }
    ok!(rig, cuMemPoolTrimTo(pool, 0));
    assert_eq!(reserved(), 0);
    Ok(())
}

fn a_pool_needs_an_allocation_type(env: &Env) -> Result<()> {
    let props = CUmemPoolProps {
        location: location(0),
        ..Default::default()
    };
    returns!(
        INVALID_VALUE,
        Rig::new(env)?,
        cuMemPoolCreate(&mut null_mut(), &props)
    );
    Ok(())
}

fn registered_memory_is_pinned_once_and_at_the_hosts_address(env: &Env) -> Result<()> {
    let sim = env.sim().map(|_| {
        cuda_sim::Sim::builder()
            .profile(cuda_sim::Profile::RegisteredMemory)
            .build()
    });
    let rig = sim.as_ref().map_or_else(|| Rig::new(env), Rig::on)?;
    let mut memory = vec![7_u8; 3 * 4096];
    let start = memory.as_ptr().align_offset(4096);
    let (page, mut address) = (memory[start..].as_mut_ptr().cast(), 0);
    returns!(HOST_MEMORY_NOT_REGISTERED, rig, cuMemHostUnregister(page));
    ok!(rig, cuMemHostRegister_v2(page, 4096, 3));
    returns!(
        HOST_MEMORY_ALREADY_REGISTERED,
        rig,
        cuMemHostRegister_v2(page, 4096, 3)
    );
    ok!(rig, cuMemHostGetDevicePointer_v2(&mut address, page, 0));
    assert_eq!(address, page.addr() as u64);
    assert_eq!(rig.read::<u8>(rig.stream(), address, 4096), [7; 4096]);
    ok!(rig, cuMemHostUnregister(page));
    Ok(())
}

register! {
    both: [
        an_allocation_of_no_bytes_is_refused,
        a_stream_ordered_allocation_of_no_bytes_is_null,
        only_the_start_of_an_allocation_can_be_freed,
        ordinary_memory_cannot_be_freed_as_pinned,
        a_stream_ordered_free_takes_a_plain_allocation,
        a_stream_ordered_free_refuses_managed_memory,
        pointer_attributes_tell_the_kinds_of_memory_apart,
        ordinary_memory_has_no_pointer_attributes,
        an_inner_pointer_gives_its_allocations_range,
        pinned_memory_has_one_address_on_both_sides,
        prefetching_keeps_the_bytes_and_is_for_managed_memory,
        a_pool_needs_an_allocation_type,
        registered_memory_is_pinned_once_and_at_the_hosts_address,
    ],
    held: [a_pool_reuses_a_block_on_its_stream_without_waiting],
    alone: [
        an_allocation_larger_than_the_device_is_out_of_memory,
        a_pool_keeps_freed_memory_only_under_its_threshold,
    ],
}
