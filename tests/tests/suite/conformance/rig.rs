//! Raw calls with little ceremony: a current context, and objects that are released on drop.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_void};
use std::ptr::{self, null_mut};

use anyhow::Result;
use bytemuck::Pod;
pub use cuda_copy_tests::data::{MIB, noise};
use cuda_copy_tests::raw::Primary;
use cuda_copy_tests::{Env, kernels};
use cuda_sim::{ReportKind, Sim};
use cuda_sys::Libraries;
use cuda_sys::cublas::{Cublas, cublasHandle_t, cublasOperation_t};
use cuda_sys::driver::*;

/// Makes a raw call, and gives the name of its status without the library's prefix.
macro_rules! status {
    ($table:expr, $name:ident($($arg:expr),* $(,)?)) => {{
        let table = &$table;
        #[allow(unused_unsafe, reason = "an argument may be another call")]
        // SAFETY: tests pass pointers to live locals or to blocks of their rig. What would be
        // undefined on a GPU is only ever done on the simulator, which checks it.
        let status = unsafe { table.$name($($arg),*) }.expect("the library has the function");
        let name = status.name().unwrap_or("an unknown status");
        ["CUDA_ERROR_", "CUDA_", "CUBLAS_STATUS_", "cudaError", "cuda"]
            .iter()
            .find_map(|prefix| name.strip_prefix(prefix))
            .unwrap_or(name)
    }};
}

/// Makes a raw call that must return the named status.
macro_rules! returns {
    ($wanted:ident, $table:expr, $name:ident($($arg:expr),* $(,)?)) => {{
        let found = status!($table, $name($($arg),*));
        let wanted = stringify!($wanted);
        let call = stringify!($name);
        assert!(found.eq_ignore_ascii_case(wanted), "{call} gave {found}, not {wanted}");
    }};
}

/// Makes a raw call that must succeed.
macro_rules! ok {
    ($($call:tt)*) => { returns!(SUCCESS, $($call)*) };
}

/// Makes a raw call that must succeed, and gives what it wrote through its first argument.
macro_rules! get {
    ($table:expr, $name:ident($($arg:expr),* $(,)?)) => {{
        let mut out = Default::default();
        ok!($table, $name(&mut out $(, $arg)*));
        out
    }};
}

pub(crate) use {get, ok, returns, status};

pub const LEGACY: CUstream = null_mut();
pub const PLAIN: cublasOperation_t = cublasOperation_t::CUBLAS_OP_N;

type CleanUp = Box<dyn FnOnce(&Libraries)>;

/// Keeps device 0's primary context current on this thread. It derefs to the driver.
pub struct Rig {
    libraries: Libraries,
    sim: Option<Sim>,
    clean_ups: RefCell<Vec<CleanUp>>,
    _primary: Primary,
}

impl std::ops::Deref for Rig {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.libraries.driver().expect("the rig loaded it")
    }
}

impl Rig {
    pub fn new(env: &Env) -> Result<Self> {
        Self::with(env.libraries(), env.sim().cloned())
    }

    /// A rig on a simulator of the test's own making.
    pub fn on(sim: &Sim) -> Result<Self> {
        kernels::register(sim);
        Self::with(sim.libraries(), Some(sim.clone()))
    }

    fn with(libraries: Libraries, sim: Option<Sim>) -> Result<Self> {
        let _primary = Primary::retain(libraries.clone())?;
        let rig = Self {
            libraries,
            sim,
            clean_ups: RefCell::default(),
            _primary,
        };
        let context = get!(rig, cuDevicePrimaryCtxRetain(0));
        ok!(rig, cuDevicePrimaryCtxRelease_v2(0));
        ok!(rig, cuCtxPushCurrent_v2(context));
        rig.on_drop(|driver| _ = status!(driver, cuCtxPopCurrent_v2(&mut null_mut())));
        Ok(rig)
    }

    /// Clean-ups run last first. They ignore statuses, since a test may have killed the context.
    pub fn on_drop(&self, step: impl FnOnce(&Driver) + 'static) {
        let step = |libraries: &Libraries| step(libraries.driver().expect("the rig loaded it"));
        self.clean_ups.borrow_mut().push(Box::new(step));
    }

    pub fn sim(&self) -> &Sim {
        self.sim.as_ref().expect("this test is for the simulator")
    }

    /// On the simulator, checks the kinds of what has been reported, and gives the reports' text.
    #[track_caller]
    pub fn expect_reports(&self, kinds: &[ReportKind]) -> String {
        let Some(sim) = &self.sim else {
            return String::new();
        };
        sim.run_queued();
        let reports = sim.take_reports();
        let mut found: Vec<_> = reports.iter().map(|report| report.kind()).collect();
        found.dedup();
        let text = reports.iter().map(|report| format!("{report}\n")).collect();
        assert_eq!(found, kinds, "{text}");
        text
    }

    /// A stream that does not take turns with the legacy stream.
    pub fn stream(&self) -> CUstream {
        self.stream_with(1)
    }

    pub fn stream_with(&self, flags: u32) -> CUstream {
        let stream = get!(self, cuStreamCreate(flags));
        self.on_drop(move |driver| _ = status!(driver, cuStreamDestroy_v2(stream)));
        stream
    }

    /// An event with timing.
    pub fn event(&self) -> CUevent {
        let event = get!(self, cuEventCreate(0));
        self.on_drop(move |driver| _ = status!(driver, cuEventDestroy_v2(event)));
        event
    }

    /// Makes `later` wait for what is on `earlier` now.
    pub fn order(&self, earlier: CUstream, later: CUstream) {
        let event = self.event();
        ok!(self, cuEventRecord(event, earlier));
        ok!(self, cuStreamWaitEvent(later, event, 0));
    }

    pub fn alloc(&self, bytes: usize) -> u64 {
        self.freed_on_drop(get!(self, cuMemAlloc_v2(bytes)))
    }

    pub fn freed_on_drop(&self, address: u64) -> u64 {
        self.on_drop(move |driver| _ = status!(driver, cuMemFree_v2(address)));
        address
    }

    /// Device memory that holds `data`, for any stream to use.
    pub fn device<T: Pod>(&self, data: &[T]) -> u64 {
        let address = self.alloc(size_of_val(data));
        ok!(
            self,
            cuMemcpyHtoD_v2(address, data.as_ptr().cast(), size_of_val(data))
        );
        ok!(self, cuStreamSynchronize(LEGACY));
        address
    }

    pub fn pinned<T: Pod>(&self, data: &[T]) -> u64 {
        let host: *mut c_void = get!(self, cuMemHostAlloc(size_of_val(data), 0));
        self.on_drop(move |driver| _ = status!(driver, cuMemFreeHost(host)));
        store(host as u64, data);
        host as u64
    }

    pub fn managed<T: Pod>(&self, data: &[T]) -> u64 {
        let address = self.freed_on_drop(get!(self, cuMemAllocManaged(size_of_val(data), 1)));
        store(address, data);
        address
    }

    pub fn pool(&self, device: i32) -> CUmemoryPool {
        let kind = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        let props = CUmemPoolProps {
            allocType: kind,
            location: location(device),
            ..Default::default()
        };
        let pool = get!(self, cuMemPoolCreate(&props));
        self.on_drop(move |driver| _ = status!(driver, cuMemPoolDestroy(pool)));
        pool
    }

    /// Reads memory of any kind, after the work on `stream`.
    pub fn read<T: Pod>(&self, stream: CUstream, address: u64, len: usize) -> Vec<T> {
        let mut data = vec![T::zeroed(); len];
        ok!(
            self,
            cuMemcpyAsync(
                data.as_mut_ptr() as u64,
                address,
                size_of_val(&*data),
                stream
            )
        );
        ok!(self, cuStreamSynchronize(stream));
        data
    }

    pub fn module(&self, image: &CStr) -> CUmodule {
        let module = get!(
            self,
            cuModuleLoadDataEx(image.as_ptr().cast(), 0, null_mut(), null_mut())
        );
        self.on_drop(move |driver| _ = status!(driver, cuModuleUnload(module)));
        module
    }

    /// One of the suite's kernels.
    pub fn kernel(&self, name: &str) -> CUfunction {
        let name = CString::new(name).expect("a name has no NUL");
        get!(
            self,
            cuModuleGetFunction(self.module(kernels::PTX), name.as_ptr())
        )
    }

    /// Launches with `[blocks, threads, shared bytes]`, and gives the status. A 32-bit parameter is
    /// read from the low half of its argument.
    pub fn try_launch(
        &self,
        kernel: CUfunction,
        shape: [u32; 3],
        on: CUstream,
        args: &[u64],
    ) -> &'static str {
        let mut args: Vec<*mut c_void> = args.iter().map(|arg| ptr::from_ref(arg) as _).collect();
        let ([x, threads, shared], args) = (shape, args.as_mut_ptr());
        status!(
            self,
            cuLaunchKernel(kernel, x, 1, 1, threads, 1, 1, shared, on, args, null_mut())
        )
    }

    #[track_caller]
    pub fn launch(&self, kernel: CUfunction, on: CUstream, args: &[u64]) {
        assert_eq!(self.try_launch(kernel, [4, 64, 0], on, args), "SUCCESS");
    }

    /// Makes a batch of `(dst, src, bytes)` copies by the newest call there is, and gives the
    /// status.
    pub fn batch(
        &self,
        copies: &[(u64, u64, usize)],
        order: CUmemcpySrcAccessOrder,
        on: CUstream,
    ) -> &'static str {
        let (mut dsts, mut srcs, mut lens): (Vec<_>, Vec<_>, Vec<_>) =
            copies.iter().copied().collect();
        let (dsts, srcs, lens, n) = (
            dsts.as_mut_ptr(),
            srcs.as_mut_ptr(),
            lens.as_mut_ptr(),
            copies.len(),
        );
        let how = &mut CUmemcpyAttributes {
            srcAccessOrder: order,
            ..Default::default()
        };
        if self.has(c"cuMemcpyBatchAsync_v2") {
            status!(
                self,
                cuMemcpyBatchAsync_v2(dsts, srcs, lens, n, how, &mut 0, 1, on)
            )
        } else {
            status!(
                self,
                cuMemcpyBatchAsync(dsts, srcs, lens, n, how, &mut 0, 1, &mut 0, on)
            )
        }
    }

    /// cuBLAS, and a handle that is bound to `stream`.
    pub fn blas(&self, stream: CUstream) -> Result<(&Cublas, cublasHandle_t)> {
        let cublas = self.libraries.cublas()?;
        let handle = get!(cublas, cublasCreate_v2());
        self.clean_ups.borrow_mut().push(Box::new(move |libraries| {
            _ = status!(
                libraries.cublas().expect("it is loaded"),
                cublasDestroy_v2(handle)
            );
        }));
        ok!(cublas, cublasSetStream_v2(handle, stream));
        Ok((cublas, handle))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.clean_ups
            .take()
            .into_iter()
            .rev()
            .for_each(|step| step(&self.libraries));
    }
}

pub const IN_STREAM_ORDER: CUmemcpySrcAccessOrder =
    CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;

pub fn location(id: i32) -> CUmemLocation {
    CUmemLocation {
        type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id,
    }
}

/// A 2D copy between unified addresses, each given with its pitch.
pub fn copy_2d(dst: (u64, usize), src: (u64, usize), width: usize, height: usize) -> CUDA_MEMCPY2D {
    CUDA_MEMCPY2D {
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstDevice: dst.0,
        dstPitch: dst.1,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcDevice: src.0,
        srcPitch: src.1,
        WidthInBytes: width,
        Height: height,
        ..Default::default()
    }
}

/// Writes pinned or managed memory from the host.
pub fn store<T: Pod>(address: u64, data: &[T]) {
    // SAFETY: tests give the address of a live, aligned host block that is long enough.
    unsafe { (address as *mut T).copy_from(data.as_ptr(), data.len()) }
}

/// Reads pinned or managed memory from the host.
pub fn load<T: Pod>(address: u64, len: usize) -> Vec<T> {
    // SAFETY: as for `store`.
    unsafe { std::slice::from_raw_parts(address as *const T, len) }.to_vec()
}
