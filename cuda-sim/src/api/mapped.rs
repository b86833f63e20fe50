//! Virtual memory management, and sharing its memory within this process.

use std::ops::Range;

use cuda_rt::Space;
use cuda_sys::driver::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType as HandleType,
    CUmemAllocationProp, CUmemAllocationType, CUmemLocation, CUmemLocationType,
};

use super::args::{In, Out};
use crate::machine::{Call, Export, GRANULE, Origin, Outcome, code, require};

const DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const ON_DEVICE: CUmemLocationType = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
const PINNED: CUmemAllocationType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;

fn supported(is_supported: bool) -> Outcome {
    is_supported.then_some(()).ok_or(code::NOT_SUPPORTED)
}

fn device_of(call: &Call, location: CUmemLocation) -> Outcome<usize> {
    supported(call.settings.profile.maps_memory() && location.type_ == ON_DEVICE)?;
    call.device(location.id)
}

/// The device, and whether the memory can be exported.
fn read_properties(call: &Call, properties: In<CUmemAllocationProp>) -> Outcome<(usize, bool)> {
    let properties = properties.get()?;
    require(properties.type_ == PINNED)?;
    let types = properties.requestedHandleTypes;
    let is_exportable = types == DESCRIPTOR && call.settings.profile.exports_memory();
    supported(is_exportable || types == HandleType::CU_MEM_HANDLE_TYPE_NONE)?;
    Ok((device_of(call, properties.location)?, is_exportable))
}

fn range(address: u64, len: u64) -> Outcome<Range<u64>> {
    Ok(address..address.checked_add(len).ok_or(code::INVALID_VALUE)?)
}

export!(
    fn cuMemGetAllocationGranularity(
        call: &mut Call,
        out: Out<u64>,
        properties: In<CUmemAllocationProp>,
        which: u32,
    ) -> Outcome {
        require(which < 2)?;
        read_properties(call, properties)?;
        out.set(GRANULE)
    }

    fn cuMemAddressReserve(
        call: &mut Call,
        out: Out<u64>,
        len: u64,
        alignment: u64,
        _hint: u64,
        flags: u64,
    ) -> Outcome {
        require(flags == 0)?;
        supported(call.settings.profile.maps_memory() && alignment == 0)?;
        out.required()?.set(call.virtual_memory.reserve(len)?)
    }

    fn cuMemAddressFree(call: &mut Call, address: u64, len: u64) -> Outcome {
        call.virtual_memory.free(&range(address, len)?)
    }

    fn cuMemCreate(
        call: &mut Call,
        out: Out<usize>,
        len: u64,
        properties: In<CUmemAllocationProp>,
        flags: u64,
    ) -> Outcome {
        require(flags == 0)?;
        let (device, is_exportable) = read_properties(call, properties)?;
        let origin = Origin {
            kind: Space::Device,
            context: Origin::NO_CONTEXT,
            device,
            pool: None,
            actor: call.actor(),
        };
        (out.required()?).set(call.create_physical(origin, len, is_exportable)?)
    }

    fn cuMemRelease(call: &mut Call, handle: usize) -> Outcome {
        call.release_physical(handle)
    }

    fn cuMemMap(
        call: &mut Call,
        address: u64,
        len: u64,
        offset: u64,
        handle: usize,
        flags: u64,
    ) -> Outcome {
        require(offset == 0 && flags == 0)?;
        let (block, actor) = (call.physical_of(handle)?, call.actor());
        call.virtual_memory.map(&range(address, len)?, block, actor)
    }

    fn cuMemSetAccess(
        call: &mut Call,
        address: u64,
        len: u64,
        accesses: In<CUmemAccessDesc>,
        count: usize,
    ) -> Outcome {
        accesses.slice(count)?.iter().try_for_each(|access| {
            let allowed = match access.flags {
                CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE => [false, false],
                CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ => [true, false],
                CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE => [true, true],
                _ => return Err(code::INVALID_VALUE),
            };
            let device = device_of(call, access.location)?;
            call.set_access(&range(address, len)?, device, allowed)
        })
    }

    fn cuMemUnmap(call: &mut Call, address: u64, len: u64) -> Outcome {
        call.unmap(&range(address, len)?)
    }

    fn cuMemExportToShareableHandle(
        call: &mut Call,
        out: Out<i32>,
        handle: usize,
        kind: HandleType,
        flags: u64,
    ) -> Outcome {
        let (block, out) = (call.physical_of(handle)?, out.required()?);
        let physical = call.virtual_memory.physical_mut(block);
        require(flags == 0 && kind == DESCRIPTOR && physical.is_exportable)?;
        let (export, descriptor) = Export::new().map_err(|_| code::OPERATING_SYSTEM)?;
        physical.exports.retain(Export::is_open);
        physical.exports.push(export);
        out.set(descriptor)
    }

    fn cuMemImportFromShareableHandle(
        call: &mut Call,
        out: Out<usize>,
        descriptor: usize,
        kind: HandleType,
    ) -> Outcome {
        supported(kind == DESCRIPTOR && call.settings.profile.exports_memory())?;
        // Driver 580 takes it for a null pointer.
        require(descriptor != 0)?;
        // SAFETY: the caller of the C function vouches that the descriptor is open.
        let is_it = |export: &Export| unsafe { export.is(descriptor as i32) };
        let mut all = call.virtual_memory.physical.iter();
        let found = all.find(|(_, physical)| physical.exports.iter().any(is_it));
        // Driver 580 has no better word for a descriptor that is not its own.
        let block = *found.ok_or(code::UNKNOWN)?.0;
        out.required()?.set(call.virtual_memory.new_handle(block))
    }

    fn cuMemGetAllocationPropertiesFromHandle(
        call: &mut Call,
        out: Out<CUmemAllocationProp>,
        handle: usize,
    ) -> Outcome {
        let block = call.physical_of(handle)?;
        let id = call.virtual_memory.physical_mut(block).device as i32;
        out.set(CUmemAllocationProp {
            type_: PINNED,
            location: CUmemLocation {
                type_: ON_DEVICE,
                id,
            },
            ..Default::default()
        })
    }
);
