//! Our own pools in the driver, one for each class of size: stream-ordered allocation and freeing of
//! device memory.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use cuda_sys::driver::{CUmemPool_attribute as Attribute, *};

use super::policy::{CLASSES, class_of};
use crate::fence::{Context, Event, Handle, Ledger, Mark, Marks, Mode, StreamCore, enqueue};
use crate::support::{call, quietly};
use crate::{ErrorKind, Fence, Result};

type RawPool = Handle<CUmemoryPool>;

pub(crate) struct DriverPool {
    /// By class, or only one for all.
    pools: Vec<RawPool>,
    /// For blocks that nothing uses any more and whose own stream is busy or not at hand.
    service: StreamCore,
    /// Never given any work: see [`DriverPool::introduce_stream`].
    witness: StreamCore,
    /// Each stream's newest free. Other streams can have that memory only once it has passed.
    frees: Ledger<Mark>,
    /// The same for the frees that had nothing ahead of them.
    prompt_frees: Ledger<Mark>,
    /// The most that the pools held together, up to the last trim.
    earlier_peak: AtomicUsize,
    /// Under a cap only the last pool is used, or each could grow to the cap in its turn.
    is_capped: AtomicBool,
}

fn ends(frees: &Ledger<Mark>) -> Marks {
    let mut marks = Marks::new();
    (frees.conflicts(Mode::Write, &mut marks)).expect("a ledger of frees is never lost");
    marks
}

impl DriverPool {
    /// Each pool takes up addresses, more than the device has bytes. If the driver cannot make them all,
    /// one does for every class, and if it cannot make one that is the inner error.
    pub(crate) fn create(context: &Arc<Context>) -> Result<Result<Self>> {
        let mut this = Self {
            pools: Vec::new(),
            service: StreamCore::create(context, 0)?,
            witness: StreamCore::create(context, 0)?,
            frees: Ledger::after([]),
            prompt_frees: Ledger::after([]),
            earlier_peak: AtomicUsize::new(0),
            is_capped: AtomicBool::new(false),
        };
        let scope = context.enter()?;
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: context.location(),
            ..Default::default()
        };
        for _ in 0..CLASSES {
            let mut raw = null_mut();
            // SAFETY: the pointers are to live locals.
            let made = unsafe { call!(scope.driver, cuMemPoolCreate(&mut raw, &properties)) };
            if let Err(error) = made {
                // If the context itself has failed, the next call says so.
                if this.pools.is_empty() {
                    return Ok(Err(error));
                }
                this.destroy_from(1);
                break;
            }
            this.pools.push(Handle(raw));
        }
        // Otherwise the driver may make one stream wait for another's free, where the heap could
        // have found memory that needs no wait.
        this.set(
            &this.pools,
            Attribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES,
            0,
        )?;
        this.keep_up_to(None)?;
        Ok(Ok(this))
    }

    fn destroy_from(&mut self, first: usize) {
        for pool in self.pools.split_off(first) {
            // SAFETY: the pool is ours. The driver keeps it while any block is outstanding.
            self.context()
                .clean_up(|driver| unsafe { call!(driver, cuMemPoolDestroy(pool.0)) });
        }
    }

    fn context(&self) -> &Context {
        self.service.context()
    }

    /// Sets an attribute of some pools. One of 32 bits may only be set to zero.
    fn set(&self, pools: &[RawPool], attribute: Attribute, mut value: u64) -> Result<()> {
        let scope = self.context().enter()?;
        // SAFETY: the pools are alive, and no attribute has more than 64 bits.
        pools.iter().try_for_each(|pool| unsafe {
            call!(
                scope.driver,
                cuMemPoolSetAttribute(pool.0, attribute, (&raw mut value).cast())
            )
        })
    }

    /// Adds up one of the byte counts of some pools.
    fn count(&self, pools: &[RawPool], attribute: Attribute) -> Result<usize> {
        let scope = self.context().enter()?;
        pools.iter().try_fold(0_usize, |sum, pool| {
            let mut value = 0_u64;
            // SAFETY: the pool is alive, and no attribute has more than 64 bits.
            unsafe {
                call!(
                    scope.driver,
                    cuMemPoolGetAttribute(pool.0, attribute, (&raw mut value).cast())
                )
            }?;
            Ok(sum.saturating_add(value as usize))
        })
    }

    /// compute-sanitizer credits a wait by the host only to the streams that exist at the time, so it
    /// would report a newer stream's use of an older block. The witness has seen every such wait, and
    /// waiting for it, which takes no time, passes them all on.
    pub(crate) fn introduce_stream(&self) {
        // SAFETY: the stream is alive.
        self.context()
            .clean_up(|driver| unsafe { call!(driver, cuStreamSynchronize(self.witness.raw())) });
    }

    /// Without this, the driver gives the memory back at every synchronize.
    pub(crate) fn keep_up_to(&self, bytes: Option<usize>) -> Result<()> {
        let threshold = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let (others, last) = self.pools.split_at(self.pools.len() - 1);
        self.set(last, threshold, bytes.map_or(u64::MAX, |cap| cap as u64))?;
        self.set(others, threshold, bytes.map_or(u64::MAX, |_| 0))?;
        self.is_capped.store(bytes.is_some(), Ordering::Relaxed);
        Ok(())
    }

    /// The bytes that the pools have taken from the device, now and at most.
    pub(super) fn reserved(&self) -> Result<(usize, usize)> {
        let now = self.count(&self.pools, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        let high = self.count(&self.pools, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?;
        let peak = now.max(high);
        let earlier = self.earlier_peak.fetch_max(peak, Ordering::Relaxed);
        Ok((now, peak.max(earlier)))
    }

    /// Enabling peer access for a context does not cover pools.
    pub(crate) fn grant(&self, peer: &Context, allow: bool) -> Result<()> {
        let scope = self.context().enter()?;
        let access = CUmemAccessDesc {
            location: peer.location(),
            flags: match allow {
                true => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
                false => CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE,
            },
        };
        // SAFETY: the pools are alive, and the array has the one entry stated.
        (self.pools.iter()).try_for_each(|pool| unsafe {
            call!(scope.driver, cuMemPoolSetAccess(pool.0, &access, 1))
        })
    }

    /// Returns the address and the point in `stream` from which the memory exists. If memory is
    /// `short`, a pool of another class will do.
    pub(crate) fn allocate(
        &self,
        stream: &StreamCore,
        size: usize,
        short: bool,
    ) -> Result<(u64, Mark)> {
        let scope = self.context().enter()?;
        stream.refuse_capture()?;
        let event = Event::take(&stream.track)?;
        let mut address = 0;
        // SAFETY: the pool and the stream are alive, and the pointer is to a live local.
        let mut take = |pool: RawPool| unsafe {
            enqueue!(
                stream,
                scope.driver,
                cuMemAllocFromPoolAsync(&mut address, size, pool.0, stream.raw())
            )
        };
        let (last, is_capped) = (self.pools.len() - 1, self.is_capped.load(Ordering::Relaxed));
        let own = self.pools[if is_capped {
            last
        } else {
            class_of(size).min(last)
        }];
        let mut outcome = take(own);
        for &pool in self.pools.iter().filter(|&&pool| short && pool != own) {
            if outcome
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
            {
                let reserved =
                    self.count(&[pool], Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
                if reserved > self.count(&[pool], Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)? {
                    outcome = take(pool);
                }
            }
        }
        outcome?;
        let mark = stream.record(event).inspect_err(|_| {
            // SAFETY: nobody has seen the address.
            quietly(|| unsafe {
                enqueue!(stream, scope.driver, cuMemFreeAsync(address, stream.raw()))
            });
        })?;
        Ok((address, mark))
    }

    /// # Safety
    ///
    /// As for [`Source::free`](crate::heap::Source::free).
    pub(crate) unsafe fn free(
        &self,
        stream: Option<&StreamCore>,
        address: u64,
        marks: &[Mark],
        unused: bool,
    ) -> Result<()> {
        let scope = self.context().enter()?;
        stream.map_or(Ok(()), StreamCore::refuse_capture)?;
        let (stream, is_prompt) = match stream {
            Some(stream) if !unused || stream.is_idle()? => (stream, unused),
            _ => (&self.service, true),
        };
        stream.wait_for(marks)?;
        // SAFETY: the stream is now ordered behind every use of the block.
        unsafe { enqueue!(stream, scope.driver, cuMemFreeAsync(address, stream.raw())) }?;
        // Without this mark, running out of memory is merely noticed sooner.
        if let Ok(mark) = Event::take(&stream.track).and_then(|event| stream.record(event)) {
            for frees in [Some(&self.frees), is_prompt.then_some(&self.prompt_frees)] {
                let stale = frees.map(|frees| frees.stamp(&mark, Mode::Read, &[]));
                stale.iter().flatten().for_each(|stale| drop(stale.poll()));
            }
        }
        Ok(())
    }

    pub(super) fn pending_frees(&self) -> Marks {
        ends(&self.frees)
    }

    /// Waits for the frees of unused blocks, which are behind no work. The driver counts a free as
    /// done only once the host has seen it pass.
    pub(crate) fn settle(&self) -> Result<()> {
        Fence(ends(&self.prompt_frees)).wait()?;
        Fence(self.pending_frees()).is_ready().map(drop)
    }

    /// Gives unused memory back to the device.
    pub(crate) fn trim(&self) -> Result<()> {
        let scope = self.context().enter()?;
        // Each pool knows only its own peak, and from here on theirs may not coincide.
        self.reserved()?;
        for pool in &self.pools {
            // SAFETY: the pool is alive.
            unsafe { call!(scope.driver, cuMemPoolTrimTo(pool.0, 0)) }?;
        }
        self.set(&self.pools, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)
    }
}

impl Drop for DriverPool {
    fn drop(&mut self) {
        self.destroy_from(0);
    }
}
