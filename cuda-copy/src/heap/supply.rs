//! Where a device's heap gets its memory: the driver's side of the [policy](super::policy).

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use cuda_rt::CuDevice;

use super::host::{Claim, HOST};
use super::pages::{self, Pages};
use super::{DriverPool, Heap, plain};
use crate::fence::{Context, Mark, Marks, StreamCore};
use crate::heap::policy::{FOREIGN_STREAM, Refusal, Source};
use crate::support::{Bytes, lock};
use crate::sys::driver::CUdevice_attribute as Attribute;
use crate::{Error, ErrorKind, Result, Space};

/// Where a device's heap gets its memory.
pub(crate) struct Supply {
    pub(crate) pool: Option<DriverPool>,
    integrated: bool,
    device_memory: usize,
    /// Whether ordinary memory can be pinned, and the owners of what is, by address: `Pages`, or a user's
    /// vector.
    pub(crate) registers: bool,
    registered: Mutex<BTreeMap<u64, Box<dyn Any + Send>>>,
    /// What each pinned slab and vector counts against the host's limit, by address.
    claims: Mutex<BTreeMap<u64, Claim<'static>>>,
    context: Arc<Context>,
}

/// Whether `device` and every other of its driver have a non-zero `attribute`.
fn all_devices_have(device: &CuDevice, attribute: Attribute) -> Result<bool> {
    let libraries = device.libraries();
    (0..CuDevice::count(libraries)?).try_fold(true, |all, ordinal| {
        Ok(all && CuDevice::get(libraries, ordinal)?.attribute(attribute)? != 0)
    })
}

impl Supply {
    pub(crate) fn new(context: &Arc<Context>, may_pool: bool) -> Result<Self> {
        let device = context.device();
        // There a pool's idle memory is the host's too, and the host cannot ask for it back.
        let integrated = device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        let registers = cfg!(target_os = "linux")
            && device.attribute(Attribute::CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED)? != 0
            && all_devices_have(device,
                Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
            )?
            // There registering only faults the pages in, and does not lock them.
            && device.attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
            )? == 0;
        Ok(Self {
            pool: match may_pool && !integrated {
                true => DriverPool::create(context)?.ok(),
                false => None,
            },
            integrated,
            device_memory: context.memory_info()?.1,
            registers,
            registered: Mutex::default(),
            claims: Mutex::default(),
            context: context.clone(),
        })
    }

    /// Pins ordinary memory, on a device that [`registers`](Self::registers). Fails as unsupported wherever
    /// an allocation of the driver's may still work.
    ///
    /// # Safety
    ///
    /// The range must be writable memory, whose owner goes to [`keep_registered`](Self::keep_registered)
    /// if this succeeds.
    pub(crate) unsafe fn register(&self, address: u64, size: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        let register = || match unsafe { pages::register(&self.context, address, size) }? {
            true => Ok(()),
            false => Err(Error::new(
                ErrorKind::Unsupported,
                "the memory cannot be registered",
            )),
        };
        let ((), claim) = HOST.pin(size, pages::absent(address, size), register)?;
        self.keep_claim(address, claim);
        Ok(())
    }

    /// An allocation of the driver's, for a caller who takes it over. We cannot see that one freed, so from
    /// now on only the kernel's figures count it.
    pub(crate) fn allocate_to_give_away(&self, space: Space, size: usize) -> Result<u64> {
        let allocate = || plain::allocate(&self.context, space, size);
        match space {
            Space::Pinned => Ok(HOST.pin(size, size, allocate)?.0),
            Space::Device | Space::Managed => allocate(),
        }
    }

    fn pin_slab(&self, size: usize) -> Result<u64> {
        if self.registers
            && let Some(pages) = Pages::register(&self.context, size)?
        {
            let address = pages.address();
            self.keep_registered(address, Box::new(pages));
            return Ok(address);
        }
        plain::allocate(&self.context, Space::Pinned, size)
    }

    fn keep_claim(&self, address: u64, claim: Claim<'static>) {
        lock(&self.claims).insert(address, claim);
    }

    /// It must be taken before the memory is freed, since another thread may then get the same address.
    fn take_claim(&self, address: u64) -> Option<Claim<'static>> {
        lock(&self.claims).remove(&address)
    }

    pub(crate) fn keep_registered(&self, address: u64, owner: Box<dyn Any + Send>) {
        lock(&self.registered).insert(address, owner);
    }

    /// Whether an `O` owns registered memory that starts at `address`.
    pub(crate) fn keeps<O: Any>(&self, address: u64) -> bool {
        (lock(&self.registered).get(&address)).is_some_and(|owner| owner.is::<O>())
    }

    /// Unpins memory whose owner this [keeps](Self::keeps), and gives that up. It waits for every stream.
    ///
    /// # Safety
    ///
    /// No work may use the memory any more.
    pub(crate) unsafe fn unregister<O: Any>(&self, address: u64) -> Result<O> {
        // SAFETY: the caller's terms.
        unsafe { self.context.host_unregister(address) }?;
        drop(self.take_claim(address));
        let owner = lock(&self.registered).remove(&address);
        Ok(*(owner.and_then(|it| it.downcast().ok())).expect("the caller has checked the owner"))
    }

    fn pool(&self) -> &DriverPool {
        (self.pool.as_ref()).expect("the policy uses a pool only where there is one")
    }
}

impl Drop for Supply {
    /// What is left was lost or could not be freed, and the GPU may still have it. From now on only the kernel's
    /// figures count it.
    fn drop(&mut self) {
        std::mem::forget(std::mem::take(&mut *lock(&self.registered)));
    }
}

impl Source for Supply {
    type Point = Mark;
    type Stream = StreamCore;

    /// A foreign stream may be adopted anew for each call, so it goes by its handle. That is no
    /// identity, but a retire list needs none.
    fn key_of(stream: &StreamCore) -> u64 {
        if stream.owned {
            stream.id()
        } else {
            FOREIGN_STREAM | stream.raw().addr() as u64
        }
    }

    fn poll(mark: &Mark) -> Result<bool> {
        mark.poll()
    }

    fn wait(mark: &Mark) -> Result<()> {
        mark.wait()
    }

    fn pause(start: Instant) {
        crate::fence::pause(start);
    }

    fn has_pool(&self) -> bool {
        self.pool.is_some()
    }

    fn is_integrated(&self) -> bool {
        self.integrated
    }

    fn total(&self, space: Space) -> usize {
        match space {
            Space::Device => self.device_memory,
            Space::Pinned => HOST.total(),
            Space::Managed => self.device_memory + HOST.total(),
        }
    }

    fn free_bytes(&self, space: Space) -> Result<usize> {
        match space {
            Space::Device => Ok(self.context.memory_info()?.0),
            Space::Pinned | Space::Managed => Ok(0),
        }
    }

    fn obtain_slab(&self, space: Space, size: usize) -> Result<u64> {
        if space != Space::Pinned {
            return plain::allocate(&self.context, space, size);
        }
        let (address, claim) = HOST.pin(size, size, || self.pin_slab(size))?;
        self.keep_claim(address, claim);
        Ok(address)
    }

    unsafe fn free_slab(&self, space: Space, address: u64) -> Result<()> {
        let claim = self.take_claim(address);
        let owner = lock(&self.registered).remove(&address);
        // SAFETY: the caller's terms. A slab with no owner came from `plain::allocate`.
        let outcome = unsafe {
            match owner {
                Some(_) => self.context.host_unregister(address),
                None => plain::free(&self.context, space, address),
            }
        };
        // After a failure the driver still has the pages.
        if outcome.is_err() {
            if let Some(owner) = owner {
                self.keep_registered(address, owner);
            }
            if let Some(claim) = claim {
                self.keep_claim(address, claim);
            }
        }
        outcome
    }

    fn allocate(&self, stream: &StreamCore, size: usize, short: bool) -> Result<(u64, Mark)> {
        self.pool().allocate(stream, size, short)
    }

    unsafe fn free(
        &self,
        stream: Option<&StreamCore>,
        address: u64,
        marks: &[Mark],
        unused: bool,
    ) -> Result<()> {
        // SAFETY: the caller's terms.
        unsafe { self.pool().free(stream, address, marks, unused) }
    }

    fn pending_frees(&self) -> Marks {
        self.pool().pending_frees()
    }

    fn trim_pool(&self) -> Result<()> {
        self.pool().trim()
    }

    fn dropped_modules(&self) -> usize {
        self.context.dropped_modules()
    }

    fn unload_modules(&self) -> Result<()> {
        let wait = || plain::wait_for_device(&self.context);
        // SAFETY: that waits for all work on the device.
        unsafe { self.context.unload_modules(wait) }
    }

    fn keep_for_good(&self) {
        self.context.never_release();
    }
}

impl Heap {
    /// The driver's pool, if that is where blocks in `space` come from.
    pub(crate) fn pool_for(&self, space: Space) -> Option<&DriverPool> {
        self.source.pool.as_ref().filter(|_| self.is_pooled(space))
    }

    /// The bytes taken from the driver, now and at most.
    pub(crate) fn reserved(&self, space: Space) -> Result<(usize, usize)> {
        let counts = self.counts(space);
        (self.pool_for(space)).map_or(Ok((counts.held, counts.peak_held)), DriverPool::reserved)
    }

    /// Fails with `OutOfMemory` if `bytes` more cannot fit beside the live buffers, under the cap or in all of
    /// the memory. It is for a caller that allocates in many steps.
    #[cfg(feature = "safetensors")]
    pub(crate) fn check_room(&self, space: Space, bytes: usize) -> Result<()> {
        let needed = self.counts(space).live.saturating_add(bytes);
        let refusal = match self.cap(space) {
            _ if bytes == 0 => return Ok(()),
            Some(cap) if needed > cap => Refusal::Cap,
            _ if needed > self.source.total(space) => {
                Error::new(ErrorKind::OutOfMemory, "drop buffers or ask for less").into()
            }
            _ => return Ok(()),
        };
        Err(self.explain(refusal, space, bytes))
    }

    /// The error of a request for `bytes`.
    #[cold]
    pub(crate) fn explain(&self, refusal: Refusal, space: Space, bytes: usize) -> Error {
        let (error, asked) = (Error::from(refusal), Bytes(bytes));
        if error.kind() != ErrorKind::OutOfMemory {
            return error.context(format_args!("allocating {asked} of {space} memory"));
        }
        let live = self.counts(space).live;
        let mut message = format!(
            "out of {space} memory: asked for {asked} with {} in use",
            Bytes(live)
        );
        // A figure that the driver will not give is left out.
        if let Ok((reserved, _)) = self.reserved(space)
            && reserved > live
        {
            message += &format!(
                ", and the pool holds {} beyond that",
                Bytes(reserved - live)
            );
        }
        let context = &self.source.context;
        if space != Space::Pinned
            && let Ok((free, total)) = context.memory_info()
        {
            let (ordinal, free, total) = (context.ordinal, Bytes(free), Bytes(total));
            message += &format!(", and device {ordinal} has {free} free of {total}");
        }
        if let Some(cap) = self.cap(space) {
            message += &format!(", and the pool's cap is {}", Bytes(cap));
        }
        error.context(message)
    }
}
