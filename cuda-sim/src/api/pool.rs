//! Memory pools and stream-ordered allocation.

use cuda_sys::driver::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationType, CUmemLocation, CUmemLocationType,
    CUmemPool_attribute as Attribute, CUmemPoolProps,
};

use super::args::{In, Out};
use crate::machine::{Call, Outcome, Pool, code, require};

fn slot(call: &mut Call, handle: usize) -> Outcome<usize> {
    call.require_pools()?;
    call.find(|state| &state.pools, handle)
        .map_err(|_| code::INVALID_VALUE)
}

fn pool<'a>(call: &'a mut Call, handle: usize) -> Outcome<&'a mut Pool> {
    let slot = slot(call, handle)?;
    let index = call.pools[slot];
    Ok(&mut call.memory.pools[index])
}

fn device_at(call: &Call, location: CUmemLocation) -> Outcome<usize> {
    require(location.type_ == CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE)?;
    call.device(location.id)
}

fn reuse_switch(pool: &mut Pool, which: Attribute) -> Outcome<&mut i32> {
    let first = Attribute::CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES;
    pool.reuse
        .get_mut(which.0.wrapping_sub(first.0) as usize)
        .ok_or(code::INVALID_VALUE)
}

export!(
    fn cuMemPoolCreate(call: &mut Call, out: Out<usize>, props: In<CUmemPoolProps>) -> Outcome {
        call.require_pools()?;
        let (out, props) = (out.required()?, props.get()?);
        require(props.allocType == CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED)?;
        // Before 12.2 this field was reserved.
        require(props.maxSize == 0 || call.settings.profile.version() >= 12_020)?;
        let pool = Pool::new(device_at(call, props.location)?, props.maxSize as u64);
        let index = call.memory.pools.len();
        call.memory.pools.push(pool);
        out.set(call.pools.insert(index))
    }

    /// The pool's live allocations stay valid.
    fn cuMemPoolDestroy(call: &mut Call, handle: usize) -> Outcome {
        let slot = slot(call, handle)?;
        require(slot >= call.settings.profile.device_count())?;
        let pool = pool(call, handle)?;
        pool.release_threshold = 0;
        pool.trim_to(0);
        call.pools.remove(slot);
        Ok(())
    }

    fn cuDeviceGetDefaultMemPool(call: &mut Call, out: Out<usize>, device: i32) -> Outcome {
        call.require_pools()?;
        out.set(call.pools.handle(call.device(device)?))
    }

    fn cuMemPoolSetAttribute(
        call: &mut Call,
        handle: usize,
        which: Attribute,
        value: Out<u64>,
    ) -> Outcome {
        let pool = pool(call, handle)?;
        let reset = |now| require(value.input().get()? == 0).map(|()| now);
        match which {
            Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => {
                pool.release_threshold = value.input().get()?;
            }
            Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => {
                pool.reserved_high = reset(pool.reserved())?;
            }
            Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH => pool.used_high = reset(pool.used)?,
            _ => *reuse_switch(pool, which)? = value.cast().input().get()?,
        }
        Ok(())
    }

    fn cuMemPoolGetAttribute(
        call: &mut Call,
        handle: usize,
        which: Attribute,
        out: Out<u64>,
    ) -> Outcome {
        let pool = pool(call, handle)?;
        out.set(match which {
            Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => pool.release_threshold,
            Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => pool.reserved(),
            Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => pool.reserved_high,
            Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT => pool.used,
            Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH => pool.used_high,
            _ => return out.cast().set(*reuse_switch(pool, which)?),
        })
    }

    fn cuMemPoolTrimTo(call: &mut Call, handle: usize, keep: u64) -> Outcome {
        pool(call, handle)?.trim_to(keep);
        Ok(())
    }

    fn cuMemPoolSetAccess(
        call: &mut Call,
        handle: usize,
        grants: In<CUmemAccessDesc>,
        count: usize,
    ) -> Outcome {
        let &mut Pool {
            device: home,
            mut peers,
            ..
        } = pool(call, handle)?;
        for grant in grants.slice(count)? {
            let device = device_at(call, grant.location)?;
            match grant.flags {
                CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                    if device == home || call.settings.profile.has_peer_access() =>
                {
                    peers |= 1 << device;
                }
                CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE if device != home => {
                    peers &= !(1 << device);
                }
                CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ => {
                    return Err(code::NOT_SUPPORTED);
                }
                _ => return Err(code::INVALID_DEVICE),
            }
        }
        pool(call, handle)?.peers = peers;
        Ok(())
    }

    fn cuMemAllocAsync(call: &mut Call, out: Out<u64>, len: u64, stream: usize) -> Outcome {
        out.required()?.set(call.allocate_async(None, len, stream)?)
    }

    fn cuMemAllocFromPoolAsync(
        call: &mut Call,
        out: Out<u64>,
        len: u64,
        handle: usize,
        stream: usize,
    ) -> Outcome {
        let slot = slot(call, handle)?;
        let pool = call.pools[slot];
        out.required()?
            .set(call.allocate_async(Some(pool), len, stream)?)
    }

    fn cuMemFreeAsync(call: &mut Call, address: u64, stream: usize) -> Outcome {
        call.free_async(address, stream)
    }
);
