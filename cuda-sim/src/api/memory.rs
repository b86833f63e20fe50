//! Allocating and freeing outside stream order, and prefetching.

use cuda_rt::Space;
use cuda_sys::driver::{CU_DEVICE_CPU, CUmemLocation, CUmemLocationType};

use super::args::Out;
use crate::machine::{Call, Expect, Extent, Origin, Outcome, Place, Step, code, require};

fn origin(call: &mut Call, kind: Space) -> Outcome<Origin> {
    let context = call.context()?;
    call.refuse_during_capture()?;
    Ok(Origin {
        kind,
        context,
        device: call.contexts[context].device,
        pool: None,
        actor: call.actor(),
    })
}

fn allocate(call: &mut Call, out: Out<u64>, kind: Space, len: u64) -> Outcome {
    let (origin, out) = (origin(call, kind)?, out.required()?);
    let block = call.memory.allocate(origin, len)?;
    block.map(len);
    out.set(block.base)
}

/// Waits for the whole GPU, or for every GPU if the memory is the host's, and then frees.
fn free(call: &mut Call, address: u64, pinned: bool, registered: bool) -> Outcome {
    call.context()?;
    call.refuse_during_capture()?;
    if address == 0 {
        return Ok(());
    }
    let block = call.block_to_free(address)?;
    let (id, origin) = (block.id, block.origin);
    require((origin.kind == Space::Pinned, block.backing.is_borrowed()) == (pinned, registered))?;
    // By the manual, freeing stream-ordered memory this way waits for nothing.
    if origin.pool.is_none() {
        call.stall((origin.kind == Space::Device).then_some(origin.device))?;
    }
    // Another thread may have freed it during the wait.
    require(call.block_to_free(address)?.id == id)?;
    let actor = call.actor();
    call.memory.disown(address, actor);
    call.memory.release(address, id);
    Ok(())
}

export!(
    fn cuMemGetInfo_v2(call: &mut Call, free: Out<u64>, total: Out<u64>) -> Outcome {
        let context = call.context()?;
        free.offer(call.memory.free_on(call.contexts[context].device));
        total.offer(call.settings.device_memory);
        Ok(())
    }

    fn cuMemAlloc_v2(call: &mut Call, out: Out<u64>, len: u64) -> Outcome {
        allocate(call, out, Space::Device, len)
    }

    fn cuMemAllocManaged(call: &mut Call, out: Out<u64>, len: u64, flags: u32) -> Outcome {
        require(matches!(flags, 1 | 2))?;
        allocate(call, out, Space::Managed, len)
    }

    fn cuMemHostAlloc(call: &mut Call, out: Out<u64>, len: u64, flags: u32) -> Outcome {
        require(flags < 8)?;
        if len == 0 {
            return out.set(0);
        }
        allocate(call, out, Space::Pinned, len)
    }

    fn cuMemAllocHost_v2(call: &mut Call, out: Out<u64>, len: u64) -> Outcome {
        cuMemHostAlloc(call, out, len, 0)
    }

    fn cuMemFree_v2(call: &mut Call, address: u64) -> Outcome {
        free(call, address, false, false)
    }

    fn cuMemFreeHost(call: &mut Call, address: u64) -> Outcome {
        free(call, address, true, false)
    }

    fn cuMemHostRegister_v2(call: &mut Call, address: u64, len: u64, flags: u32) -> Outcome {
        let origin = origin(call, Space::Pinned)?;
        require(address != 0 && len > 0 && flags < 16)?;
        // Device memory and read-only pages are not simulated.
        if !call.settings.profile.registers_memory() || flags >= 4 {
            return Err(code::NOT_SUPPORTED);
        }
        call.memory.register(origin, address, len)
    }

    fn cuMemHostUnregister(call: &mut Call, address: u64) -> Outcome {
        if call.memory.block_at(address).is_none() {
            return Err(code::HOST_MEMORY_NOT_REGISTERED);
        }
        free(call, address, true, true)
    }

    fn cuMemPrefetchAsync(
        call: &mut Call,
        address: u64,
        len: usize,
        device: i32,
        stream: usize,
    ) -> Outcome {
        call.forget_waits_meanwhile(stream)?;
        let lane = call.work_lane(stream)?;
        if device != CU_DEVICE_CPU {
            call.device(device)?;
        }
        if !call.settings.profile.has_concurrent_managed_access() {
            return Err(code::INVALID_DEVICE);
        }
        require(len > 0)?;
        let place = Place::linear(address, Expect::Anything);
        require(call.check_place(lane, place, Extent::linear(len))? == Some(Space::Managed))?;
        // Moving pages changes no byte, so it races with nothing.
        call.enqueue(lane, Step::Copy(Box::new(|_| {}), Vec::new()))
    }

    fn cuMemPrefetchAsync_v2(
        call: &mut Call,
        address: u64,
        len: usize,
        to: CUmemLocation,
        flags: u32,
        stream: usize,
    ) -> Outcome {
        require(flags == 0)?;
        let device = match to.type_ {
            CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE => call.device(to.id)? as i32,
            CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST
            | CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA
            | CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT => CU_DEVICE_CPU,
            _ => return Err(code::INVALID_VALUE),
        };
        cuMemPrefetchAsync(call, address, len, device, stream)
    }
);
