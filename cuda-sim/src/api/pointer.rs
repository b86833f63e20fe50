//! What the driver knows about an address.

use cuda_rt::Space;
use cuda_sys::driver::{CUmemorytype, CUpointer_attribute as Attribute};

use super::args::{In, Out};
use crate::machine::{Block, Call, Origin, Outcome, code, require};

/// The device ordinal of an address that the driver does not know.
const NO_DEVICE: i32 = -2;

fn block_of<'a>(call: &'a Call, address: u64) -> Option<&'a Block> {
    (call.memory).allocation_at(call.virtual_memory.behind(address))
}

/// Writes one attribute, or its null value if the driver does not know the address.
fn describe(call: &Call, out: Out<u64>, which: Attribute, address: u64) -> Outcome {
    let block = block_of(call, address);
    let start = |block: &Block| address - (call.virtual_memory.behind(address) - block.base);
    let origin = block.map(|block| block.origin);
    let kind = origin.map(|origin| origin.kind);
    let wide = match which {
        Attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE => {
            return out.cast().set(match kind {
                None => CUmemorytype(0),
                Some(Space::Pinned) => CUmemorytype::CU_MEMORYTYPE_HOST,
                Some(_) => CUmemorytype::CU_MEMORYTYPE_DEVICE,
            });
        }
        Attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED => {
            return out.cast().set(u32::from(kind == Some(Space::Managed)));
        }
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
            return out
                .cast()
                .set(origin.map_or(NO_DEVICE, |origin| origin.device as i32));
        }
        // Pool memory and mapped memory belong to no context.
        Attribute::CU_POINTER_ATTRIBUTE_CONTEXT => origin
            .filter(|origin| origin.pool.is_none() && origin.context != Origin::NO_CONTEXT)
            .map(|origin| call.contexts.handle(origin.context) as u64),
        Attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => origin
            .and_then(|origin| {
                call.pools
                    .iter()
                    .find(|(_, pool)| Some(**pool) == origin.pool)
            })
            .map(|(slot, _)| call.pools.handle(slot) as u64),
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER => block.map(|_| address),
        Attribute::CU_POINTER_ATTRIBUTE_HOST_POINTER => {
            (kind != Some(Space::Device)).then_some(address)
        }
        Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID => block.map(|block| block.id),
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => block.map(start),
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE => block.map(|block| block.len),
        _ => return Err(code::NOT_SUPPORTED),
    };
    out.set(wide.unwrap_or(0))
}

export!(
    fn cuPointerGetAttribute(
        call: &mut Call,
        out: Out<u64>,
        which: Attribute,
        address: u64,
    ) -> Outcome {
        let block = block_of(call, address).ok_or(code::INVALID_VALUE)?;
        require(which != Attribute::CU_POINTER_ATTRIBUTE_HOST_POINTER || block.is_host_visible())?;
        describe(call, out, which, address)
    }

    fn cuPointerGetAttributes(
        call: &mut Call,
        count: u32,
        which: In<Attribute>,
        outs: In<Out<u64>>,
        address: u64,
    ) -> Outcome {
        let mut pairs = which
            .slice(count as usize)?
            .iter()
            .zip(outs.slice(count as usize)?);
        pairs.try_for_each(|(&which, &out)| describe(call, out, which, address))
    }

    fn cuMemGetAddressRange_v2(
        call: &mut Call,
        base: Out<u64>,
        len: Out<u64>,
        address: u64,
    ) -> Outcome {
        call.context()?;
        let block = call.memory.allocation_at(address).ok_or(code::NOT_FOUND)?;
        base.offer(block.base);
        len.offer(block.len);
        Ok(())
    }

    fn cuMemHostGetDevicePointer_v2(
        call: &mut Call,
        out: Out<u64>,
        address: u64,
        flags: u32,
    ) -> Outcome {
        call.context()?;
        let kind = call
            .memory
            .allocation_at(address)
            .map(|block| block.origin.kind);
        require(flags == 0 && kind == Some(Space::Pinned))?;
        out.set(address)
    }
);
