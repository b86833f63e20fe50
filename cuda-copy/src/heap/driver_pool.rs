//! Our own pools in the driver, one for each class of size: stream-ordered allocation and freeing of
//! device memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use cuda_rt::{CuMemPool, CuMemory};

use super::policy::{CLASSES, class_of};
use crate::fence::{Context, Event, Ledger, Mark, Marks, Mode, StreamCore};
use crate::support::{is_sanitized, quietly};
use crate::sys::driver::CUmemPool_attribute as Attribute;
use crate::{ErrorKind, Fence, Result};

pub(crate) struct DriverPool {
    /// By class, or only one for all.
    pools: Vec<CuMemPool>,
    /// For blocks that nothing uses any more and whose own stream is busy or not at hand.
    service: StreamCore,
    /// Only under compute-sanitizer, and never given any work: see [`DriverPool::introduce_stream`].
    witness: Option<StreamCore>,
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
            witness: is_sanitized()
                .then(|| StreamCore::create(context, 0))
                .transpose()?,
            frees: Ledger::after([]),
            prompt_frees: Ledger::after([]),
            earlier_peak: AtomicUsize::new(0),
            is_capped: AtomicBool::new(false),
        };
        for _ in 0..CLASSES {
            match CuMemPool::new(context) {
                Ok(pool) => this.pools.push(pool),
                Err(error) if error.call().is_some_and(|it| it != "cuMemPoolCreate") => {
                    return Err(error);
                }
                // If the context itself has failed, the next call says so.
                Err(error) if this.pools.is_empty() => return Ok(Err(error)),
                Err(_) => {
                    this.pools.truncate(1);
                    break;
                }
            }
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

    fn context(&self) -> &Context {
        self.service.context()
    }

    fn set(&self, pools: &[CuMemPool], attribute: Attribute, value: u64) -> Result<()> {
        let _scope = self.context().enter()?;
        (pools.iter()).try_for_each(|pool| pool.set_attribute(attribute, value))
    }

    /// Adds up one of the pools' byte counts.
    fn count(&self, attribute: Attribute) -> Result<usize> {
        let _scope = self.context().enter()?;
        (self.pools.iter()).try_fold(0_usize, |sum, pool| {
            Ok(sum.saturating_add(pool.attribute(attribute)? as usize))
        })
    }

    /// compute-sanitizer credits a wait by the host only to the streams that exist at the time, so it
    /// would report a newer stream's use of an older block. The witness has seen every such wait, and
    /// waiting for it, which takes no time, passes them all on.
    pub(crate) fn introduce_stream(&self) {
        if let Some(witness) = &self.witness {
            quietly(|| witness.inner().synchronize());
        }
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
        let now = self.count(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        let high = self.count(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?;
        let peak = now.max(high);
        let earlier = self.earlier_peak.fetch_max(peak, Ordering::Relaxed);
        Ok((now, peak.max(earlier)))
    }

    /// Enabling peer access for a context does not cover pools.
    pub(crate) fn grant(&self, peer: &Context, allow: bool) -> Result<()> {
        let _scope = self.context().enter()?;
        (self.pools.iter()).try_for_each(|pool| pool.set_access(peer.device(), allow))
    }

    /// Returns the address and the point in `stream` from which the memory exists. If memory is
    /// `short`, a pool of another class will do.
    pub(crate) fn allocate(
        &self,
        stream: &StreamCore,
        size: usize,
        short: bool,
    ) -> Result<(u64, Mark)> {
        let _scope = self.context().enter()?;
        let event = Event::take(&stream.track)?;
        let take = |pool| stream.enqueue(|it| it.malloc_from_pool_async(pool, size));
        let last = self.pools.len() - 1;
        let own = match self.is_capped.load(Ordering::Relaxed) {
            true => last,
            false => class_of(size).min(last),
        };
        let mut outcome = take(&self.pools[own]);
        for (_, pool) in self
            .pools
            .iter()
            .enumerate()
            .filter(|&(class, _)| short && class != own)
        {
            if outcome
                .as_ref()
                .is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
                && pool.attribute(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?
                    > pool.attribute(Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?
            {
                outcome = take(pool);
            }
        }
        let address = outcome.map(CuMemory::into_raw)?;
        let mark = stream.record(event).inspect_err(|_| {
            // SAFETY: nobody has seen the address.
            quietly(|| stream.enqueue(|it| unsafe { it.free_async(address) }));
        })?;
        Ok((address, mark))
    }

    /// # Safety
    ///
    /// As for [`Source::free`](super::policy::Source::free).
    pub(crate) unsafe fn free(
        &self,
        stream: Option<&StreamCore>,
        address: u64,
        marks: &[Mark],
        unused: bool,
    ) -> Result<()> {
        let _scope = self.context().enter()?;
        stream.map_or(Ok(()), StreamCore::refuse_capture)?;
        let (stream, is_prompt) = match stream {
            Some(stream) if !unused || stream.inner().query()? => (stream, unused),
            _ => (&self.service, true),
        };
        stream.wait_for(marks)?;
        // SAFETY: the stream is now ordered behind every use of the block.
        stream.enqueue(|it| unsafe { it.free_async(address) })?;
        // Without this mark, running out of memory is merely noticed sooner.
        if let Ok(mark) = Event::take(&stream.track).and_then(|event| stream.record(event)) {
            self.frees.stamp(&mark, Mode::Read, &[], Mark::look);
            if is_prompt {
                self.prompt_frees.stamp(&mark, Mode::Read, &[], Mark::look);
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
        let _scope = self.context().enter()?;
        // Each pool knows only its own peak, and from here on theirs may not coincide.
        self.reserved()?;
        self.pools.iter().try_for_each(|pool| pool.trim_to(0))?;
        self.set(&self.pools, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)
    }
}
