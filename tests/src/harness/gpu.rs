//! Runs a test on the real GPU, and holds its streams there.
//!
//! Only raw driver calls are used, so that a fault in the libraries cannot hide itself.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{ptr, slice, thread};

use anyhow::{Context, Result, anyhow, ensure};
use cuda_copy::Platform;
use cuda_sys::Libraries;
use cuda_sys::driver::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUstream, CUstreamWaitValue_flags,
};

use super::worker::Verdict;
use super::{Env, Kind, Test};
use crate::raw::{Primary, check};

/// After this long a hold is released and its test fails.
const HOLD_TIME_LIMIT: Duration = Duration::from_secs(5);

/// How many holds one process can make. A word is never reused, since its stream may not have
/// looked at it yet.
const WORDS: usize = 1 << 16;

/// Device 0 as the harness uses it. It lasts as long as the process, because freeing pinned memory
/// waits for the whole device.
pub(super) struct Gpu {
    context: Primary,
    /// Pinned words for streams to wait on. Under unified addressing the GPU sees them at their
    /// host addresses.
    words: &'static [AtomicU32],
    next_word: AtomicUsize,
    timed_out: AtomicBool,
}

/// A stream's wait for a word, which dropping this ends.
#[derive(Debug)]
pub(super) struct Gate {
    word: &'static AtomicU32,
    /// Dropping it sends the watchdog home.
    _watchdog: Sender<()>,
}

pub(super) fn run(test: &Test) -> Result<Verdict> {
    let gpu = Gpu::get()?;
    let platform = if test.kind.needs_own_platform() {
        Platform::new(Libraries::system())
    } else {
        Platform::system()
    };
    let mut env = Env::on_gpu(gpu, platform.clone(), test.kind != Kind::Held);
    if test.kind == Kind::Held {
        println!("on the GPU, warming up with holds switched off");
        // It keeps what the first pass has warmed.
        let _device = platform.device(0)?;
        gpu.judge(test, (test.body)(&env))?;
        println!("on the GPU, with holds");
        env.start_holding();
        return gpu.judge(test, (test.body)(&env));
    }
    let result = (test.body)(&env);
    drop(env);
    gpu.judge(test, result)
}

/// Opens the GPU, and names it and its driver.
pub(super) fn describe() -> Result<String> {
    let context = &Gpu::get()?.context;
    let driver = context.driver();
    let (mut name, mut version) = ([0u8; 256], 0);
    // SAFETY: both pointers are to locals, and the name's length leaves its last byte zero.
    unsafe {
        check(driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, context.device()))?;
        check(driver.cuDriverGetVersion(&mut version))?;
    }
    let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy();
    Ok(format!(
        "on {name}, driver for CUDA {}.{}",
        version / 1000,
        version % 1000 / 10
    ))
}

impl Gpu {
    fn get() -> Result<&'static Self> {
        static GPU: OnceLock<Result<Gpu>> = OnceLock::new();
        GPU.get_or_init(Self::open)
            .as_ref()
            .map_err(|error| anyhow!("{error:#}"))
    }

    fn open() -> Result<Self> {
        let context = Primary::retain(Libraries::system())?;
        let words = context.with(|driver| {
            let (mut host, bytes) = (ptr::null_mut(), WORDS * size_of::<AtomicU32>());
            let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
            // SAFETY: on success the block is page-aligned, `bytes` long and never freed, and it
            // is zeroed before the slice is made.
            unsafe {
                check(driver.cuMemHostAlloc(&mut host, bytes, flags))?;
                host.cast::<u8>().write_bytes(0, bytes);
                Ok(slice::from_raw_parts(host.cast::<AtomicU32>(), WORDS))
            }
        })?;
        Ok(Self {
            context,
            words,
            next_word: AtomicUsize::new(0),
            timed_out: AtomicBool::new(false),
        })
    }

    /// Waits for the work of one pass of `test`, which gave `result`.
    fn judge(&self, test: &Test, result: Result<()>) -> Result<Verdict> {
        // SAFETY: the call takes no arguments.
        let drained = self
            .context
            .with(|driver| check(unsafe { driver.cuCtxSynchronize() }));
        ensure!(
            !self.timed_out.swap(false, Ordering::SeqCst),
            "a hold timed out; the test itself gave {result:?}"
        );
        result?;
        if test.kind == Kind::Alone && drained.is_err() {
            return Ok(Verdict::PassedAndSpent);
        }
        drained.context("the test left the context broken, which only an `alone` test may do")?;
        Ok(Verdict::Passed)
    }

    pub fn hold(&'static self, stream: CUstream) -> Result<Gate> {
        let word = self
            .words
            .get(self.next_word.fetch_add(1, Ordering::Relaxed));
        let word = word.with_context(|| format!("a process can make only {WORDS} holds"))?;
        let at_least = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ.0;
        self.context.with(|driver| {
            // SAFETY: the test names a live stream, and the word is pinned and mapped for good.
            check(unsafe {
                driver.cuStreamWaitValue32_v2(stream, word.as_ptr() as u64, 1, at_least)
            })
        })?;

        let (_watchdog, released) = mpsc::channel();
        let gate = Gate { word, _watchdog };
        thread::spawn(move || {
            if released.recv_timeout(HOLD_TIME_LIMIT) == Err(RecvTimeoutError::Timeout) {
                println!("a hold is released after {HOLD_TIME_LIMIT:?}: something waits for it");
                self.timed_out.store(true, Ordering::SeqCst);
                word.store(1, Ordering::SeqCst);
            }
        });
        Ok(gate)
    }
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Gpu")
            .field("holds", &self.next_word)
            .finish_non_exhaustive()
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.word.store(1, Ordering::SeqCst);
    }
}
