//! Kernels as Rust closures, and those of `cuda-copy`, which every machine has.

mod convert;
mod indexed;
mod panels;
mod products;
mod routed;
mod uniform;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use cuda_copy_kernels::{Segment, fill, strided};

use crate::ReportKind;
use crate::machine::{Access, Run, code, panic_text};

/// One launch of a kernel, as its closure sees it. The closure does the work of the whole grid.
///
/// Reads and writes are checked for bounds, lifetime, alignment and races with other streams. One
/// that a GPU would fault on ends the closure by unwinding, and faults the machine.
pub struct Launch<'a, 'm> {
    run: &'a mut Run<'m>,
    config: &'a LaunchConfig,
}

/// What `cuLaunchKernel` was given, copied at the call.
#[derive(Debug)]
pub(crate) struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub cluster: [u32; 3],
    pub is_cooperative: bool,
    pub args: Vec<Vec<u8>>,
}

impl LaunchConfig {
    pub fn new(grid: [u32; 3], block: [u32; 3], shared_bytes: u32) -> Self {
        Self {
            grid,
            block,
            shared_bytes,
            cluster: [1; 3],
            is_cooperative: false,
            args: Vec::new(),
        }
    }
}

/// Unwinds a closure whose access has faulted.
struct Faulted;

impl Launch<'_, '_> {
    /// The argument at `index`. A pointer is a `u64`.
    ///
    /// # Panics
    ///
    /// If there is no such argument, or its size is not that of `T`.
    pub fn arg<T: Pod>(&self, index: usize) -> T {
        let (args, size) = (&self.config.args, size_of::<T>());
        let bytes = args.get(index).unwrap_or_else(|| {
            panic!(
                "asked for argument {index}, but the kernel has {} parameters",
                args.len()
            )
        });
        assert!(
            bytes.len() == size,
            "argument {index} has {} bytes, not {size}",
            bytes.len()
        );
        bytemuck::pod_read_unaligned(bytes)
    }

    /// The number of blocks along x, y and z.
    pub fn grid(&self) -> [u32; 3] {
        self.config.grid
    }

    /// The number of threads in a block along x, y and z.
    pub fn block(&self) -> [u32; 3] {
        self.config.block
    }

    /// The number of blocks in a cluster along x, y and z: all 1 unless the launch asked for more.
    pub fn cluster(&self) -> [u32; 3] {
        self.config.cluster
    }

    /// Whether all the blocks run at once, so that they may wait for each other.
    pub fn is_cooperative(&self) -> bool {
        self.config.is_cooperative
    }

    /// The dynamic shared memory of each block, in bytes.
    pub fn shared_bytes(&self) -> u32 {
        self.config.shared_bytes
    }

    /// Reads `len` elements of device, pinned or managed memory.
    pub fn read<T: Pod>(&mut self, address: u64, len: usize) -> Vec<T> {
        self.run
            .read(address, len)
            .unwrap_or_else(|| resume_unwind(Box::new(Faulted)))
    }

    /// Writes `values` to device, pinned or managed memory.
    pub fn write<T: Pod>(&mut self, address: u64, values: &[T]) {
        if self.run.write(address, values).is_none() {
            resume_unwind(Box::new(Faulted));
        }
    }

    /// Checks an access to `len` bytes in units of `unit`. They stay valid until the launch ends.
    fn touch(&mut self, address: u64, len: u64, unit: u64, access: Access) -> *mut [u8] {
        let first = self.run.touch_aligned(address, len, unit, access);
        let first = first.unwrap_or_else(|| resume_unwind(Box::new(Faulted)));
        std::ptr::slice_from_raw_parts_mut(first, len as usize)
    }
}

impl fmt::Debug for Launch<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Launch").field(self.config).finish()
    }
}

type Body = dyn Fn(&mut Launch<'_, '_>) + Send + Sync;

/// A registered closure.
#[derive(Clone)]
pub(crate) struct Kernel {
    /// What reports call it.
    pub label: &'static str,
    /// The size of each parameter, for images that do not say.
    pub params: Option<Vec<usize>>,
    pub body: Arc<Body>,
}

impl Kernel {
    pub fn new(name: &str, params: Option<Vec<usize>>, body: Arc<Body>) -> Self {
        // Labels are copied into every recorded access, so each distinct one is leaked, once.
        static LABELS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
        let mut labels = LABELS.lock().unwrap_or_else(PoisonError::into_inner);
        let text = format!("kernel {name}");
        let label = labels
            .get(text.as_str())
            .copied()
            .unwrap_or_else(|| text.leak());
        labels.insert(label);
        Self {
            label,
            params,
            body,
        }
    }

    /// The kernels of `cuda-copy`, by name.
    pub fn built_in() -> BTreeMap<String, Self> {
        let twin = |name, sizes: &[usize], body: fn(&mut Launch<'_, '_>)| {
            (name, Self::new(name, Some(sizes.to_vec()), Arc::new(body)))
        };
        let all = products::all().chain([
            twin(cuda_copy_kernels::ENTRY, &[8, 8], copy_segments),
            twin(
                cuda_copy_kernels::convert::ENTRY,
                &[8, 8, 8, 4, 4, 4, 8, 8],
                convert::convert,
            ),
            twin(fill::ENTRY, &[8, 8, 4, fill::LONGEST], repeat_pattern),
            twin(strided::ENTRY, &[size_of::<strided::Walk>()], copy_strided),
        ]);
        all.map(|(name, kernel)| (name.to_owned(), kernel))
            .collect()
    }

    pub fn run(&self, run: &mut Run<'_>, config: &LaunchConfig) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            (self.body)(&mut Launch { run, config })
        }));
        if let Err(panic) = outcome
            && !panic.is::<Faulted>()
        {
            run.report(
                ReportKind::Crash,
                None,
                format_args!("panicked: {}", panic_text(&*panic)),
            );
            run.fault(code::LAUNCH_FAILED);
        }
    }
}

fn copy_segments(launch: &mut Launch<'_, '_>) {
    let (table, count) = (launch.arg::<u64>(0), launch.arg::<u64>(1));
    let run = &mut *launch.run;
    run.parts_are_unordered();
    for Segment { dst, src, len } in run.read(table, count as usize).unwrap_or_default() {
        let Some(from) = run.touch(src, len, Access::Read) else {
            return;
        };
        let Some(to) = run.touch(dst, len, Access::Write) else {
            return;
        };
        // SAFETY: `touch` vouches for `len` bytes at each.
        unsafe { std::ptr::copy(from, to, len as usize) };
    }
}

fn copy_strided(launch: &mut Launch<'_, '_>) {
    let walk: strided::Walk = launch.arg(0);
    let (word, count) = (u64::from(walk.word), walk.count as u32);
    assert!(walk.count <= strided::MOST_WORDS);
    launch.run.parts_are_unordered();
    let mut words = (0..count).map(|index| walk.addresses(index)).peekable();
    while let Some(first @ [dst, src]) = words.next() {
        let mut len = word;
        while words
            .next_if_eq(&first.map(|it| it.wrapping_add(len)))
            .is_some()
        {
            len += word;
        }
        let from = launch.touch(src, len, word, Access::Read);
        let to = launch.touch(dst, len, word, Access::Write);
        // SAFETY: `touch` vouches for `len` bytes at each.
        unsafe { std::ptr::copy(from.cast::<u8>(), to.cast(), len as usize) };
    }
}

fn repeat_pattern(launch: &mut Launch<'_, '_>) {
    let (dst, len) = (launch.arg::<u64>(0), launch.arg::<u64>(1) as usize);
    let period = launch.arg::<u32>(2) as usize;
    assert!(period <= (launch.grid()[0] * launch.block()[0]) as usize);
    let pattern = match launch.arg::<[u8; fill::LONGEST]>(3).get(..period) {
        Some(pattern) => pattern.to_vec(),
        None => launch.read(dst - period as u64, period),
    };
    launch.write(dst, &pattern.repeat(len.div_ceil(period))[..len]);
}
