//! Modules, and the kernels in them.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cuda_rt::{CuFunction, CuModule};

use super::check::Signature;
use crate::buffer::Recorder;
use crate::fence::Context;
use crate::heap::{Heap, Need};
use crate::support::lock;
use crate::sys::driver::{CUfunction, CUfunction_attribute};
use crate::{Device, Result};

/// Unloading waits for the whole device, so a load does it only once so many modules have been dropped.
const UNLOAD_FROM: usize = 32;

/// Compiled kernels, loaded on one device. Clones share it.
///
/// Dropping a module does not wait, and its queued launches still run. It is unloaded by the next
/// [`trim`](crate::Pool::trim) of device memory, when the device runs out of memory, or by a [`load`](Self::load)
/// that finds 32 dropped modules.
#[derive(Clone)]
pub struct Module(Arc<Loaded>);

struct Loaded {
    /// Missing only during the drop.
    inner: Option<CuModule>,
    context: Arc<Context>,
    /// A module does not keep its device open.
    heap: Weak<Heap>,
    /// Held to read and raise a kernel's shared-memory limit, so that no thread lowers it.
    raising: Mutex<()>,
}

impl Module {
    /// Loads PTX text, a cubin or a fatbin. PTX need not end in a NUL.
    ///
    /// Blocks while the driver compiles, and may wait for every stream of the device. Fails, with
    /// the compiler's log in the message, if the image is not valid for this device. Also fails if the device
    /// has no room, or if the wait to unload dropped modules fails.
    ///
    /// # Safety
    ///
    /// The driver trusts the sizes and offsets inside a cubin or fatbin, so such an image must be
    /// whole and well formed.
    #[doc(alias = "cuModuleLoadData")]
    pub unsafe fn load(device: &Device, image: impl AsRef<[u8]>) -> Result<Self> {
        let (context, image) = (device.context().clone(), image.as_ref());
        let load = || {
            device.heap().unload_modules(UNLOAD_FROM)?;
            // SAFETY: the caller's terms.
            unsafe { CuModule::load(&context, image) }
        };
        Ok(Self(Arc::new(Loaded {
            inner: Some(device.heap().retrying(&Need::OBJECT, load)?),
            context,
            heap: Arc::downgrade(device.heap()),
            raising: Mutex::default(),
        })))
    }

    /// Finds a kernel by its symbol name. The driver may load its code only now, and then blocks as
    /// in [`load`](Self::load). Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such kernel.
    #[doc(alias = "cuModuleGetFunction")]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let module = self.0.inner.as_ref().expect("a module has its handle");
        let (_scope, find) = (self.0.context.enter()?, || module.function(name));
        let inner = match self.0.heap.upgrade() {
            Some(heap) => heap.retrying(&Need::OBJECT, find),
            None => find(),
        }?;
        let signature = Signature::query(&inner)?;
        let (name, shared_allowed) = (name.to_owned(), AtomicU32::new(0));
        Ok(Kernel(Arc::new(Function {
            inner,
            name,
            signature,
            shared_allowed,
            module: self.clone(),
        })))
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        if let Some(module) = self.inner.take() {
            self.context.retire_module(module);
        }
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("device", &self.0.context.ordinal)
            .finish_non_exhaustive()
    }
}

/// A kernel, ready for [`Stream::launch`](crate::Stream::launch). It keeps its module loaded.
#[derive(Clone)]
#[doc(alias = "CUfunction")]
pub struct Kernel(Arc<Function>);

struct Function {
    /// Dropped before the module, whose own handle is then the last.
    inner: CuFunction,
    name: String,
    signature: Signature,
    /// Dynamic shared memory that the driver is known to allow.
    shared_allowed: AtomicU32,
    module: Module,
}

impl Kernel {
    /// The kernel's symbol name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The driver's handle, valid while this kernel lives.
    pub fn as_raw(&self) -> CUfunction {
        self.0.inner.as_raw()
    }

    #[inline]
    pub(super) fn inner(&self) -> &CuFunction {
        &self.0.inner
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.module.0.context
    }

    pub(super) fn signature(&self) -> &Signature {
        &self.0.signature
    }

    pub(super) fn keep_loaded_for(&self, recorder: &Recorder) {
        recorder.keep(self.0.clone());
    }

    /// More than 48 KiB must be asked for. `bytes` is within the device's limit.
    pub(super) fn allow_shared_memory(&self, bytes: u32) -> Result<()> {
        if bytes <= self.0.shared_allowed.load(Ordering::Acquire) {
            return Ok(());
        }
        let _scope = self.context().enter()?;
        let _raising = lock(&self.0.module.0.raising);
        let which = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let allowed = self.inner().attribute(which)?.unsigned_abs();
        if allowed < bytes {
            self.inner().set_attribute(which, bytes.cast_signed())?;
        }
        (self.0.shared_allowed).store(allowed.max(bytes), Ordering::Release);
        Ok(())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("name", &self.name())
            .field("device", &self.context().ordinal)
            .finish()
    }
}
