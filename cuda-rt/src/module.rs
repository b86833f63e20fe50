//! Modules, the kernels in them, and launches.

use std::ffi::{CString, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use cuda_sys::driver::*;

use crate::context::Handle;
use crate::device::text_before_nul;
use crate::error::{call, invalid};
use crate::{CuContext, CuStream, ErrorKind, Result};

const LOG_BYTES: usize = 16 << 10;

/// Compiled kernels, loaded in one context. Clones share it, and so do its functions. It is unloaded with the
/// last of those, which may wait for the whole device.
#[derive(Clone, Debug)]
#[doc(alias = "CUmodule")]
pub struct CuModule(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    raw: Handle<CUmodule>,
    context: CuContext,
}

impl CuModule {
    /// Loads PTX text, a cubin or a fatbin. PTX need not end in a NUL.
    ///
    /// Blocks while the driver compiles, and may wait for every stream of the device. Fails, with the
    /// compiler's log in the message, if the image is not valid for this device.
    ///
    /// # Safety
    ///
    /// The driver trusts the sizes and offsets inside a cubin or fatbin, so such an image must be whole and
    /// well formed.
    #[doc(alias = "cuModuleLoadDataEx")]
    pub unsafe fn load(context: &CuContext, image: &[u8]) -> Result<Self> {
        // Words, because binary images must be aligned; the spare ones terminate text.
        let mut padded = vec![0_u64; image.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut padded)[..image.len()].copy_from_slice(image);
        let (mut raw, mut log) = (null_mut(), vec![0_u8; LOG_BYTES]);
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(LOG_BYTES)];
        let (start, options, values) = (
            padded.as_ptr().cast(),
            options.as_mut_ptr(),
            values.as_mut_ptr(),
        );
        // SAFETY: the caller vouches for the image, and the two options match their values.
        let outcome = context.run_checked(|driver| unsafe {
            call!(
                driver,
                cuModuleLoadDataEx(&mut raw, start, 2, options, values)
            )
        });
        outcome.map_err(|error| {
            let error = error.context(format_args!("loading a module of {} bytes", image.len()));
            match text_before_nul(&log) {
                log if log.is_empty() => error,
                log => error.note(log),
            }
        })?;
        Ok(Self(Arc::new(Loaded {
            raw: Handle(raw),
            context: context.clone(),
        })))
    }

    /// Finds a kernel by its symbol name. The driver may load its code only now, and then blocks as in
    /// [`load`](Self::load). Fails with [`ErrorKind::InvalidInput`] if there is no such kernel.
    #[doc(alias = "cuModuleGetFunction")]
    pub fn function(&self, name: &str) -> Result<CuFunction> {
        let symbol = CString::new(name)
            .map_err(|_| invalid!("the kernel name {name:?} holds a NUL byte"))?;
        let mut raw = null_mut();
        // SAFETY: the module is loaded, and the name is terminated.
        let outcome = self.0.context.run_checked(|driver| unsafe {
            call!(
                driver,
                cuModuleGetFunction(&mut raw, self.0.raw.0, symbol.as_ptr())
            )
        });
        outcome.map_err(|error| {
            let (error, hint) = match error.is(CUresult::CUDA_ERROR_NOT_FOUND) {
                true => (
                    error.with_kind(ErrorKind::InvalidInput),
                    " (is it declared extern \"C\"?)",
                ),
                false => (error, ""),
            };
            error.context(format_args!("looking up the kernel {name:?}{hint}"))
        })?;
        Ok(CuFunction {
            raw: Handle(raw),
            module: self.clone(),
        })
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: no handle to the module is left. Whoever launched its kernels has kept one until they ended.
        (self.context).clean_up(|driver| unsafe { call!(driver, cuModuleUnload(self.raw.0)) });
    }
}

/// A kernel, which keeps its module loaded. No method blocks.
#[derive(Clone, Debug)]
#[doc(alias = "CUfunction")]
pub struct CuFunction {
    raw: Handle<CUfunction>,
    module: CuModule,
}

impl CuFunction {
    /// The driver's handle, valid while this lives.
    #[inline]
    pub fn as_raw(&self) -> CUfunction {
        self.raw.0
    }

    /// One of the kernel's numbers or flags.
    #[doc(alias = "cuFuncGetAttribute")]
    pub fn attribute(&self, which: CUfunction_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the function is loaded, and the pointer is to a live integer.
        self.run(|driver, raw| unsafe {
            call!(driver, cuFuncGetAttribute(&mut value, which, raw))
        })?;
        Ok(value)
    }

    /// Changes a setting, such as the limit on dynamic shared memory, for every handle to the kernel.
    #[doc(alias = "cuFuncSetAttribute")]
    pub fn set_attribute(&self, which: CUfunction_attribute, value: i32) -> Result<()> {
        // SAFETY: the function is loaded.
        self.run(|driver, raw| unsafe { call!(driver, cuFuncSetAttribute(raw, which, value)) })
    }

    /// The size of each parameter, or `None` before CUDA 12.4, where the driver does not say.
    #[doc(alias = "cuFuncGetParamInfo")]
    pub fn parameter_sizes(&self) -> Result<Option<Vec<usize>>> {
        let (mut sizes, mut offset, mut size) = (Vec::new(), 0, 0);
        self.run(|driver, raw| {
            loop {
                // SAFETY: the function is loaded, and the pointers are to live integers.
                match unsafe {
                    call!(
                        driver,
                        cuFuncGetParamInfo(raw, sizes.len(), &mut offset, &mut size)
                    )
                } {
                    Ok(()) => sizes.push(size),
                    // Nothing else gives their number.
                    Err(error) if error.is(CUresult::CUDA_ERROR_INVALID_VALUE) => {
                        return Ok(Some(sizes));
                    }
                    Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
                    Err(error) => return Err(error),
                }
            }
        })
    }

    /// How many blocks of `threads` threads, with so much dynamic shared memory, one multiprocessor holds.
    #[doc(alias = "cuOccupancyMaxActiveBlocksPerMultiprocessor")]
    pub fn blocks_per_multiprocessor(&self, threads: u32, shared_bytes: u32) -> Result<u32> {
        let (mut blocks, threads, bytes) = (0, threads.cast_signed(), shared_bytes as usize);
        // SAFETY: the function is loaded, and the pointer is to a live integer.
        self.run(|driver, raw| unsafe {
            call!(
                driver,
                cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, raw, threads, bytes)
            )
        })?;
        Ok(blocks.unsigned_abs())
    }

    fn run<T>(&self, call: impl FnOnce(&Driver, CUfunction) -> Result<T>) -> Result<T> {
        self.module
            .0
            .context
            .run(|driver| call(driver, self.as_raw()))
    }
}

/// What CUDA C puts between `<<<` and `>>>`, and the two launch attributes that change a kernel's meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CuLaunchConfig {
    /// The blocks along x, y and z.
    pub grid: [u32; 3],
    /// The threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Each block's dynamic shared memory. Above 48 KiB, the kernel's limit must have been raised.
    pub shared_bytes: u32,
    /// The blocks of a cluster along x, y and z. All ones means no clusters.
    pub cluster: [u32; 3],
    /// Whether all blocks run at once, so that the kernel may synchronize its grid.
    pub is_cooperative: bool,
}

impl CuLaunchConfig {
    /// A plain launch with no dynamic shared memory.
    #[inline]
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self {
            grid,
            block,
            shared_bytes: 0,
            cluster: [1; 3],
            is_cooperative: false,
        }
    }

    /// Whether blocks are grouped into clusters.
    #[inline]
    fn has_clusters(&self) -> bool {
        self.cluster != [1; 3]
    }
}

impl CuStream {
    /// Enqueues a kernel. `parameters` points to the value of each, which the driver copies before it returns.
    ///
    /// Does not block, though the driver may at a kernel's first launch. Fails for a kernel of another
    /// context, and for a shape that is empty or past a limit.
    ///
    /// # Safety
    ///
    /// - `parameters` must match the kernel's in number and type.
    /// - All memory that the kernel touches must meet the terms of [`memcpy_async`](Self::memcpy_async).
    /// - The kernel's module must stay loaded until the kernel has run, and while a graph has the launch.
    #[doc(
        alias = "cuLaunchKernel",
        alias = "cuLaunchKernelEx",
        alias = "cudaLaunchKernel"
    )]
    #[inline]
    pub unsafe fn launch(
        &self,
        function: &CuFunction,
        shape: &CuLaunchConfig,
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        (self.context().device()).check_same_driver(function.module.0.context.device())?;
        let (function, parameters) = (function.as_raw(), parameters.as_mut_ptr());
        let ([gx, gy, gz], [bx, by, bz], bytes) = (shape.grid, shape.block, shape.shared_bytes);
        if !shape.has_clusters() && !shape.is_cooperative {
            // SAFETY: the caller's terms.
            return self.run(|driver, raw| unsafe {
                call!(
                    driver,
                    cuLaunchKernel(
                        function,
                        gx,
                        gy,
                        gz,
                        bx,
                        by,
                        bz,
                        bytes,
                        raw,
                        parameters,
                        null_mut()
                    )
                )
            });
        }
        let mut attributes = attributes_of(shape);
        let mut config = CUlaunchConfig {
            sharedMemBytes: bytes,
            hStream: self.as_raw(),
            numAttrs: attributes.len() as u32,
            attrs: attributes.as_mut_ptr(),
            ..Default::default()
        };
        [config.gridDimX, config.gridDimY, config.gridDimZ] = shape.grid;
        [config.blockDimX, config.blockDimY, config.blockDimZ] = shape.block;
        // SAFETY: the caller's terms, and the driver reads the description before it returns.
        self.run(|driver, _| unsafe {
            call!(
                driver,
                cuLaunchKernelEx(&config, function, parameters, null_mut())
            )
        })
    }
}

fn attributes_of(shape: &CuLaunchConfig) -> Vec<CUlaunchAttribute> {
    let blank = |id| CUlaunchAttribute {
        id,
        ..Default::default()
    };
    let mut attributes = Vec::new();
    if shape.is_cooperative {
        let mut attribute = blank(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
        attribute.value.cooperative = 1;
        attributes.push(attribute);
    }
    if shape.has_clusters() {
        let mut attribute = blank(CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        let value = &mut attribute.value;
        [value.clusterDim.x, value.clusterDim.y, value.clusterDim.z] = shape.cluster;
        attributes.push(attribute);
    }
    attributes
}
