//! Our own pool in the driver: stream-ordered allocation and freeing of device memory.

use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::driver::{CUmemPool_attribute as Attribute, *};

use crate::context::{Context, Handle};
use crate::error::{call, quietly};
use crate::fence::{Event, Mark, Marks};
use crate::ledger::{Ledger, Mode};
use crate::stream::StreamCore;
use crate::{Fence, Result};

pub(super) struct DriverPool {
    raw: Handle<CUmemoryPool>,
    /// For blocks that nothing uses any more and whose own stream is not at hand. It stays idle.
    pub(super) service: StreamCore,
    /// Never given any work: see [`DriverPool::introduce_stream`].
    witness: StreamCore,
    /// Each stream's newest free. Other streams can have that memory only once it has passed.
    frees: Ledger<Mark>,
}

pub(crate) fn location_of(context: &Context) -> CUmemLocation {
    CUmemLocation {
        type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: context.device,
    }
}

impl DriverPool {
    pub(super) fn create(context: &Arc<Context>) -> Result<Self> {
        let service = StreamCore::create(context, 0)?;
        let witness = StreamCore::create(context, 0)?;
        let scope = context.enter()?;
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: location_of(context),
            ..Default::default()
        };
        let mut raw = null_mut();
        // SAFETY: the pointers are to live locals.
        unsafe { call!(scope.driver, cuMemPoolCreate(&mut raw, &properties)) }?;
        let pool = Self {
            raw: Handle(raw),
            service,
            witness,
            frees: Ledger::after([]),
        };
        pool.keep_up_to(None)?;
        Ok(pool)
    }

    fn context(&self) -> &Context {
        self.service.context()
    }

    /// compute-sanitizer credits a wait by the host only to the streams that exist at the time, so it
    /// would report a newer stream's use of an older block. The witness has seen every such wait, and
    /// waiting for it, which takes no time, passes them all on.
    pub(super) fn introduce_stream(&self) {
        // SAFETY: the stream is alive.
        self.context()
            .clean_up(|driver| unsafe { call!(driver, cuStreamSynchronize(self.witness.raw())) });
    }

    /// Without this, the driver gives the memory back at every synchronize.
    pub(super) fn keep_up_to(&self, bytes: Option<usize>) -> Result<()> {
        let scope = self.context().enter()?;
        let mut value = bytes.map_or(u64::MAX, |bytes| bytes as u64);
        let attribute = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pool is alive, and this attribute is a 64-bit integer.
        unsafe {
            call!(
                scope.driver,
                cuMemPoolSetAttribute(self.raw.0, attribute, (&raw mut value).cast())
            )
        }
    }

    /// The bytes that the pool has taken from the device, now and at most.
    pub(super) fn reserved(&self) -> Result<(usize, usize)> {
        let scope = self.context().enter()?;
        let get = |attribute| {
            let mut value = 0_u64;
            // SAFETY: the pool is alive, and both attributes below are 64-bit integers.
            unsafe {
                call!(
                    scope.driver,
                    cuMemPoolGetAttribute(self.raw.0, attribute, (&raw mut value).cast())
                )
            }
            .map(|()| usize::try_from(value).unwrap_or(usize::MAX))
        };
        Ok((
            get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
            get(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
        ))
    }

    /// Enabling peer access for a context does not cover pools.
    pub(super) fn grant(&self, peer: &Context) -> Result<()> {
        let scope = self.context().enter()?;
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc {
            location: location_of(peer),
            flags,
        };
        // SAFETY: the pool is alive, and the array has the one entry stated.
        unsafe { call!(scope.driver, cuMemPoolSetAccess(self.raw.0, &access, 1)) }
    }

    /// Returns the address and the point in `stream` from which the memory exists.
    pub(super) fn allocate(&self, stream: &StreamCore, size: usize) -> Result<(u64, Mark)> {
        let scope = self.context().enter()?;
        stream.refuse_capture()?;
        let event = Event::take(&stream.track)?;
        let mut address = 0;
        // SAFETY: the pool and the stream are alive, and the pointer is to a live local.
        unsafe {
            call!(
                scope.driver,
                cuMemAllocFromPoolAsync(&mut address, size, self.raw.0, stream.raw())
            )
        }?;
        let mark = stream.record(event).inspect_err(|_| {
            // SAFETY: nobody has seen the address.
            quietly(|| unsafe { call!(scope.driver, cuMemFreeAsync(address, stream.raw())) });
        })?;
        Ok((address, mark))
    }

    /// Frees a block on `stream`, behind `marks`. On failure the block is not freed.
    ///
    /// # Safety
    ///
    /// The block must be this pool's, `marks` must cover all work on it, and `stream` must be alive.
    pub(super) unsafe fn free(
        &self,
        stream: &StreamCore,
        address: u64,
        marks: &[Mark],
    ) -> Result<()> {
        let scope = self.context().enter()?;
        stream.refuse_capture()?;
        stream.wait_for(marks)?;
        // SAFETY: the stream is now ordered behind every use of the block.
        unsafe { call!(scope.driver, cuMemFreeAsync(address, stream.raw())) }?;
        // Without this mark, running out of memory is merely noticed sooner.
        if let Ok(mark) = Event::take(&stream.track).and_then(|event| stream.record(event)) {
            self.frees
                .stamp(&mark, Mode::Read, &[])
                .iter()
                .for_each(|stale| drop(stale.poll()));
        }
        Ok(())
    }

    /// A fence for every free enqueued so far.
    pub(super) fn pending_frees(&self) -> Result<Fence> {
        let mut marks = Marks::new();
        self.frees.conflicts(Mode::Write, &mut marks)?;
        Ok(Fence(marks))
    }

    /// Gives unused memory back to the device.
    pub(super) fn trim(&self) -> Result<()> {
        let scope = self.context().enter()?;
        // The driver counts a free as done only once the host has waited for it, and the service
        // stream never has anything else to wait for.
        // SAFETY: the pool and the stream are alive.
        unsafe {
            call!(scope.driver, cuStreamSynchronize(self.service.raw()))?;
            call!(scope.driver, cuMemPoolTrimTo(self.raw.0, 0))
        }
    }
}

impl Drop for DriverPool {
    fn drop(&mut self) {
        // SAFETY: the pool is ours. The driver keeps it for as long as any block is outstanding.
        self.context()
            .clean_up(|driver| unsafe { call!(driver, cuMemPoolDestroy(self.raw.0)) });
    }
}
