//! Modules, and the kernels in them.

use std::ffi::{CString, c_void};
use std::fmt;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use cuda_sys::driver::*;

use super::text_before_nul;
use crate::context::{Context, Handle};
use crate::error::{call, invalid};
use crate::sync::lock;
use crate::{Device, Result};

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
        let mut values: [*mut c_void; 2] =
            [log.as_mut_ptr().cast(), without_provenance_mut(LOG_BYTES)];

        let context = device.context().clone();
        let scope = context.enter()?;
        let (mut raw, image_pointer) = (null_mut(), padded.as_ptr().cast());
        // SAFETY: the caller vouches for the image; the two options match their values.
        unsafe {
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
        }
        .map_err(|error| {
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
            raising: Mutex::default(),
        })))
    }

    /// Finds a kernel by its symbol name. The driver may load its code only now, and then blocks as
    /// in [`load`](Self::load). Fails if there is no such kernel, or if the name holds a NUL.
    #[doc(alias = "cuModuleGetFunction")]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let symbol = CString::new(name)
            .map_err(|_| invalid!("the kernel name {name:?} holds a NUL byte"))?;
        let scope = self.0.context.enter()?;
        let mut raw = null_mut();
        // SAFETY: the module is loaded, and the name is terminated.
        unsafe {
            call!(
                scope.driver,
                cuModuleGetFunction(&mut raw, self.0.raw.0, symbol.as_ptr())
            )
        }
        .map_err(|error| {
            let hint = if error.is(CUresult::CUDA_ERROR_NOT_FOUND) {
                " (is it declared extern \"C\"?)"
            } else {
                ""
            };
            error.context(format_args!("looking up the kernel {name:?}{hint}"))
        })?;
        let (name, shared_allowed) = (name.to_owned(), AtomicU32::new(0));
        Ok(Kernel(Arc::new(Function {
            raw: Handle(raw),
            name,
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

    /// More than 48 KiB must be asked for. Does nothing if `bytes` is allowed already.
    pub(super) fn allow_shared_memory(&self, bytes: u32) -> Result<()> {
        if bytes <= self.0.shared_allowed.load(Ordering::Acquire) {
            return Ok(());
        }
        let wanted = i32::try_from(bytes)
            .map_err(|_| invalid!("no device has {bytes} bytes of shared memory"))?;
        let scope = self.context().enter()?;
        let _raising = lock(&self.0.module.0.raising);
        let (attribute, mut allowed) = (
            CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            0,
        );
        // SAFETY: the function is loaded, and the pointer is to a live integer.
        unsafe {
            call!(
                scope.driver,
                cuFuncGetAttribute(&mut allowed, attribute, self.as_raw())
            )?;
            if allowed < wanted {
                call!(
                    scope.driver,
                    cuFuncSetAttribute(self.as_raw(), attribute, wanted)
                )?;
            }
        }
        self.0
            .shared_allowed
            .store(allowed.max(wanted).unsigned_abs(), Ordering::Release);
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
