//! Modules, and the kernels in them.

use std::ffi::{CString, c_void};
use std::fmt;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cuda_sys::driver::*;

use super::check::{Signature, attribute};
use crate::buffer::Recorder;
use crate::fence::{Context, Handle, text_before_nul};
use crate::heap::{Heap, Need};
use crate::support::{call, invalid, lock};
use crate::{Device, ErrorKind, Result};

const LOG_BYTES: usize = 16 << 10;

/// Compiled kernels, loaded on one device. Clones share it.
///
/// Dropping a module does not wait, and its queued launches still run. It is unloaded by the next
/// [`trim`](crate::Pool::trim) of device memory.
#[derive(Clone)]
pub struct Module(Arc<Loaded>);

struct Loaded {
    raw: Handle<CUmodule>,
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
    /// the compiler's log in the message, if the image is not valid for this device.
    ///
    /// # Safety
    ///
    /// The driver trusts the sizes and offsets inside a cubin or fatbin, so such an image must be
    /// whole and well formed.
    #[doc(alias = "cuModuleLoadData")]
    pub unsafe fn load(device: &Device, image: impl AsRef<[u8]>) -> Result<Self> {
        let image = image.as_ref();
        // Words, because binary images must be aligned; the spare ones terminate text.
        let mut padded = vec![0_u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut padded)[..image.len()].copy_from_slice(image);
        let mut log = vec![0_u8; LOG_BYTES];
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let log_pointer: *mut c_void = log.as_mut_ptr().cast();

        let context = device.context().clone();
        let scope = context.enter()?;
        let (mut raw, image_pointer) = (null_mut(), padded.as_ptr().cast());
        // SAFETY: the caller vouches for the image; the two options match their values.
        let load = || unsafe {
            // The driver overwrites the size with how much it has used.
            let mut values = [log_pointer, without_provenance_mut(LOG_BYTES)];
            call!(
                scope.driver,
                cuModuleLoadDataEx(
                    &mut raw,
                    image_pointer,
                    2,
                    options.as_mut_ptr(),
                    values.as_mut_ptr()
                )
            )
        };
        (device.heap().retrying(&Need::OBJECT, load)).map_err(|error| {
            let error = error.context(format_args!("loading a module of {} bytes", image.len()));
            match text_before_nul(&log) {
                log if log.is_empty() => error,
                log => error.note(log),
            }
        })?;
        drop(scope);
        Ok(Self(Arc::new(Loaded {
            raw: Handle(raw),
            context,
            heap: Arc::downgrade(device.heap()),
            raising: Mutex::default(),
        })))
    }

    /// Finds a kernel by its symbol name. The driver may load its code only now, and then blocks as
    /// in [`load`](Self::load). Fails with [`ErrorKind::InvalidInput`] if there is no such kernel.
    #[doc(alias = "cuModuleGetFunction")]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let symbol = CString::new(name)
            .map_err(|_| invalid!("the kernel name {name:?} holds a NUL byte"))?;
        let scope = self.0.context.enter()?;
        let mut raw = null_mut();
        // SAFETY: the module is loaded, and the name is terminated.
        let mut find = || unsafe {
            call!(
                scope.driver,
                cuModuleGetFunction(&mut raw, self.0.raw.0, symbol.as_ptr())
            )
        };
        match self.0.heap.upgrade() {
            Some(heap) => heap.retrying(&Need::OBJECT, find),
            None => find(),
        }
        .map_err(|error| {
            let (error, hint) = match error.is(CUresult::CUDA_ERROR_NOT_FOUND) {
                true => (
                    error.with_kind(ErrorKind::InvalidInput),
                    " (is it declared extern \"C\"?)",
                ),
                false => (error, ""),
            };
            error.context(format_args!("looking up the kernel {name:?}{hint}"))
        })?;
        // SAFETY: the function was just found, in the context that is current.
        let signature = unsafe { Signature::query(scope.driver, raw) }?;
        let (name, shared_allowed) = (name.to_owned(), AtomicU32::new(0));
        Ok(Kernel(Arc::new(Function {
            raw: Handle(raw),
            name,
            signature,
            shared_allowed,
            module: self.clone(),
        })))
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        self.context.retire_module(self.raw);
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
    raw: Handle<CUfunction>,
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
        self.0.raw.0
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
        let scope = self.context().enter()?;
        let _raising = lock(&self.0.module.0.raising);
        let which = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded, and its context is current.
        let allowed = unsafe { attribute(scope.driver, self.as_raw(), which) }?;
        if allowed < bytes {
            let wanted = bytes.cast_signed();
            // SAFETY: as above.
            unsafe {
                call!(
                    scope.driver,
                    cuFuncSetAttribute(self.as_raw(), which, wanted)
                )
            }?;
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
