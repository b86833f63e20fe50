//! The other contenders: raw driver and cuBLAS calls, and cudarc.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{self, null_mut};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use cuda_copy::{Device, Kernel, Stream};
use cuda_copy_tests::kernels;
use cuda_copy_tests::raw::check;
use cuda_sys::MissingSymbol;
use cuda_sys::cublas::{Cublas, cublasHandle_t, cublasStatus_t};
use cuda_sys::driver::{
    CUgraphExec, CUmemPool_attribute, CUmemcpyAttributes, CUmemcpySrcAccessOrder, CUstream,
    CUstreamCaptureMode, Driver,
};
use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, CudaStream};
use cudarc::nvrtc::Ptx;

pub struct Raw<'a> {
    pub driver: &'a Driver,
    device: &'a Device,
    stream: Stream,
    blas: Cell<cublasHandle_t>,
}

impl<'a> Raw<'a> {
    pub fn new(device: &'a Device, stream: Stream) -> Result<Self> {
        let driver = device.platform().libraries().driver()?;
        let raw = Self {
            driver,
            device,
            stream,
            blas: Cell::new(null_mut()),
        };
        // Both peers allocate from the default pool. Left alone, it gives its memory back at every
        // synchronize, which would make them look far slower than they need be.
        let (mut ordinal, mut pool, mut keep) = (0, null_mut(), u64::MAX);
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the pointers are to locals, and the attribute is a 64-bit integer.
        raw.with_context(|| unsafe {
            check(driver.cuDeviceGet(&mut ordinal, 0))?;
            check(driver.cuDeviceGetDefaultMemPool(&mut pool, ordinal))?;
            check(driver.cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast::<c_void>()))
        })?;
        Ok(raw)
    }

    /// Peers run with the context current. Our side runs with none, as in a program that uses only
    /// this library, and so pays for entering it.
    pub fn with_context<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the device keeps its context alive.
        check(unsafe { self.driver.cuCtxSetCurrent(self.device.as_raw()) })?;
        let outcome = body();
        // SAFETY: null unbinds the context.
        check(unsafe { self.driver.cuCtxSetCurrent(null_mut()) })?;
        outcome
    }

    pub fn stream(&self) -> CUstream {
        self.stream.as_raw()
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` keeps the stream alive.
        check(unsafe { self.driver.cuStreamSynchronize(self.stream()) })
    }

    /// Enqueues one copy.
    ///
    /// # Safety
    ///
    /// Both ranges must be valid, and otherwise unused, until the stream is synchronized.
    pub unsafe fn copy(&self, dst: u64, src: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        check(unsafe { self.driver.cuMemcpyAsync(dst, src, len, self.stream()) })
    }

    /// Copies `len` bytes for each `(destination, source)` in one batch call, and waits.
    ///
    /// # Safety
    ///
    /// All ranges must be valid and otherwise unused, and no destination may overlap another range.
    pub unsafe fn copy_batch(
        &self,
        pairs: impl Iterator<Item = (u64, u64)>,
        len: usize,
    ) -> Result<()> {
        let (mut dsts, mut srcs): (Vec<_>, Vec<_>) = pairs.unzip();
        let (count, mut sizes) = (dsts.len(), vec![len; dsts.len()]);
        let (dsts, srcs, sizes) = (dsts.as_mut_ptr(), srcs.as_mut_ptr(), sizes.as_mut_ptr());
        let order = &mut CUmemcpyAttributes {
            srcAccessOrder: CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            ..Default::default()
        };
        let (driver, stream) = (self.driver, self.stream());
        // SAFETY: the caller's terms. The arrays have `count` entries, and one attribute covers all.
        check(unsafe {
            driver
                .cuMemcpyBatchAsync_v2(dsts, srcs, sizes, count, order, &mut 0, 1, stream)
                .or_else(|_| {
                    driver.cuMemcpyBatchAsync(
                        dsts, srcs, sizes, count, order, &mut 0, 1, &mut 0, stream,
                    )
                })
        })?;
        self.synchronize()
    }

    /// Enqueues a kernel of up to eight parameters. One of 32 bits is read from the low half of its argument.
    ///
    /// # Safety
    ///
    /// The arguments must be the kernel's, with their memory valid and otherwise unused while it runs.
    #[inline]
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        [x, y, threads, shared]: [u64; 4],
        arguments: &[u64],
    ) -> Result<()> {
        let mut pointers = [null_mut::<c_void>(); 8];
        for (pointer, argument) in pointers.iter_mut().zip(arguments) {
            *pointer = ptr::from_ref(argument).cast_mut().cast();
        }
        let [x, y, threads, shared] = [x, y, threads, shared].map(|it| it as u32);
        let (function, stream, pointers) = (kernel.as_raw(), self.stream(), pointers.as_mut_ptr());
        // SAFETY: the caller's terms.
        check(unsafe {
            (self.driver).cuLaunchKernel(
                function,
                x,
                y,
                1,
                threads,
                1,
                1,
                shared,
                stream,
                pointers,
                null_mut(),
            )
        })
    }

    /// A graph of what `enqueue` puts on the stream.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<RawGraph<'_>> {
        let (driver, stream) = (self.driver, self.stream());
        let (mut graph, mut executable) = (null_mut(), null_mut());
        let relaxed = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive, the graph is ours, and the pointers are to locals.
        unsafe {
            check(driver.cuStreamBeginCapture_v2(stream, relaxed))?;
            let enqueued = enqueue();
            check(driver.cuStreamEndCapture(stream, &mut graph)).and(enqueued)?;
            check(driver.cuGraphInstantiateWithFlags(&mut executable, graph, 0))?;
            check(driver.cuGraphDestroy(graph))?;
        }
        Ok(RawGraph(self, executable))
    }

    /// cuBLAS and the peers' own handle, which is bound to the legacy stream or to theirs.
    pub fn blas(&self, legacy: bool) -> Result<(&'a Cublas, cublasHandle_t)> {
        let cublas = self.device.platform().libraries().cublas()?;
        let stream = if legacy { null_mut() } else { self.stream() };
        // SAFETY: the cell takes the new handle, which is never destroyed, and the stream is alive.
        unsafe {
            if self.blas.get().is_null() {
                check_blas(cublas.cublasCreate_v2(self.blas.as_ptr()))?;
            }
            check_blas(cublas.cublasSetStream_v2(self.blas.get(), stream.cast()))?;
        }
        Ok((cublas, self.blas.get()))
    }
}

pub struct RawGraph<'a>(&'a Raw<'a>, CUgraphExec);

impl RawGraph<'_> {
    /// # Safety
    ///
    /// All that the captured calls used must be valid, and otherwise unused, until the stream is synchronized.
    pub unsafe fn launch(&self) -> Result<()> {
        // SAFETY: the caller's terms.
        check(unsafe { self.0.driver.cuGraphLaunch(self.1, self.0.stream()) })
    }
}

impl Drop for RawGraph<'_> {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        _ = unsafe { self.0.driver.cuGraphExecDestroy(self.1) };
    }
}

pub fn check_blas(returned: Result<cublasStatus_t, MissingSymbol>) -> Result<()> {
    let status = returned?;
    ensure!(
        status == cublasStatus_t::CUBLAS_STATUS_SUCCESS,
        "cuBLAS returned {status:?}"
    );
    Ok(())
}

pub struct Cudarc {
    pub stream: Arc<CudaStream>,
}

impl Cudarc {
    /// By default cudarc makes two events for each allocation and, once there is a second stream,
    /// waits for and records them at each use. That is turned off here, which is its fastest mode.
    pub fn open() -> Result<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: every slice is used on one stream, and outlives its work.
        unsafe { context.disable_event_tracking() };
        Ok(Self {
            stream: context.new_stream()?,
        })
    }

    pub fn shared() -> Result<&'static Self> {
        static SHARED: OnceLock<Cudarc> = OnceLock::new();
        if let Some(cudarc) = SHARED.get() {
            return Ok(cudarc);
        }
        let cudarc = Self::open()?;
        Ok(SHARED.get_or_init(|| cudarc))
    }

    pub fn kernel(&self, name: &str) -> Result<CudaFunction> {
        let module = self
            .stream
            .context()
            .load_module(Ptx::from_src(kernels::PTX.to_str()?))?;
        Ok(module.load_function(name)?)
    }

    /// Device memory of ours as a slice of cudarc's, which it will not free.
    ///
    /// # Safety
    ///
    /// `address` must hold `len` elements, with no other work on them, while the slice is used.
    pub unsafe fn borrow<T>(&self, address: u64, len: usize) -> ManuallyDrop<CudaSlice<T>> {
        // SAFETY: the caller's terms.
        ManuallyDrop::new(unsafe { self.stream.upgrade_device_ptr(address, len) })
    }
}
