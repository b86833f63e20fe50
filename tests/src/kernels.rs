//! The kernels of `tests/kernels/suite.cu`: their PTX, their names, and their simulated twins.
//!
//! Launches are one-dimensional. Any grid and block size is right, unless a kernel says otherwise.

use std::ffi::CStr;

use cuda_copy::{Device, Module};
use cuda_sim::{Launch, Report, ReportKind, Sim};

/// The module that holds every kernel named here.
pub const PTX: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("../kernels/suite.ptx"), "\0").as_bytes())
    {
        Ok(ptx) => ptx,
        Err(_) => panic!("suite.ptx holds a NUL byte"),
    };

/// `(u32 *dst, const u32 *src, u32 addend, u64 n)`: `dst[i] = src[i] + addend`, wrapping. `dst` may
/// equal `src`.
pub const ADD_U32: &str = "add_u32";

/// `(u64 nanoseconds)`: keeps the GPU busy. It takes no time on the simulator.
pub const SPIN: &str = "spin";

/// `(u32 *data, u64 n, u32 addend, u64 nanoseconds)`: [`SPIN`], then `data[i] += addend`.
pub const SPIN_THEN_ADD: &str = "spin_then_add";

/// `(u32 *out, const u32 *src, u64 n)`: overwrites `*out` with the wrapping sum. Only the first
/// block works.
pub const SUM_U32: &str = "sum_u32";

/// `(u32 *dst, const u32 *const *table, const u64 *dims)`: with `dims = [count, len]`, lays the
/// `count` arrays of `len` elements end to end in `dst`.
pub const STACK_U32: &str = "stack_u32";

/// `(u32 *const *table, u64 count, u64 len, u32 addend)`: adds to every element of `count`
/// distinct arrays of `len` elements.
pub const BUMP_EACH: &str = "bump_each";

/// `(u32 *data, u32 n)`: reverses `data` through `4 * n` bytes of dynamic shared memory. Only the
/// first block works.
pub const REVERSE_SHARED: &str = "reverse_shared";

/// `()`: does nothing.
pub const EMPTY: &str = "empty";

/// `()`: writes to an illegal address, which leaves the context with the sticky error 700.
pub const FAULT: &str = "fault";

const FAULT_ADDRESS: u64 = 256;

/// Loads [`PTX`]. That may wait for the device's streams, held ones too.
pub fn load(device: &Device) -> cuda_copy::Result<Module> {
    // SAFETY: the image is PTX text.
    unsafe { Module::load(device, PTX.to_bytes()) }
}

/// Gives `sim` a closure for each kernel. The harness does this for every simulator it makes.
pub fn register(sim: &Sim) {
    sim.register_kernel(ADD_U32, |launch| {
        let (dst, src, addend, n) = (
            launch.arg(0),
            launch.arg(1),
            launch.arg(2),
            count(launch, 3),
        );
        add(launch, dst, src, n, addend);
    });
    sim.register_kernel(SPIN, |_| {});
    sim.register_kernel(SPIN_THEN_ADD, |launch| {
        let (data, n, addend) = (launch.arg(0), count(launch, 1), launch.arg(2));
        add(launch, data, data, n, addend);
    });
    sim.register_kernel(SUM_U32, |launch| {
        let values = launch.read::<u32>(launch.arg(1), count(launch, 2));
        launch.write(
            launch.arg(0),
            &[values.into_iter().fold(0, u32::wrapping_add)],
        );
    });
    sim.register_kernel(STACK_U32, |launch| {
        let dims = launch.read::<u64>(launch.arg(2), 2);
        let mut stacked = Vec::new();
        for target in launch.read::<u64>(launch.arg(1), dims[0] as usize) {
            stacked.extend(launch.read::<u32>(target, dims[1] as usize));
        }
        launch.write(launch.arg(0), &stacked);
    });
    sim.register_kernel(BUMP_EACH, |launch| {
        let (len, addend) = (count(launch, 2), launch.arg(3));
        for target in launch.read::<u64>(launch.arg(0), count(launch, 1)) {
            add(launch, target, target, len, addend);
        }
    });
    sim.register_kernel(REVERSE_SHARED, |launch| {
        let (data, n) = (launch.arg(0), launch.arg::<u32>(1));
        assert!(
            launch.shared_bytes() / 4 >= n,
            "too little shared memory for {n} elements"
        );
        let mut values = launch.read::<u32>(data, n as usize);
        values.reverse();
        launch.write(data, &values);
    });
    sim.register_kernel(EMPTY, |_| {});
    sim.register_kernel(FAULT, |launch| launch.write(FAULT_ADDRESS, &[1u32]));
}

/// Whether `report` is just the simulator noticing what [`FAULT`] is there to do.
pub(crate) fn is_intended(report: &Report) -> bool {
    let stray_write = FAULT_ADDRESS..FAULT_ADDRESS + 4;
    report.kind() == ReportKind::OutOfBounds && report.bytes() == Some(stray_write)
}

/// The `u64` argument at `index`, as a length.
fn count(launch: &Launch<'_, '_>, index: usize) -> usize {
    launch.arg::<u64>(index) as usize
}

fn add(launch: &mut Launch<'_, '_>, dst: u64, src: u64, n: usize, addend: u32) {
    let mut values = launch.read::<u32>(src, n);
    for value in &mut values {
        *value = value.wrapping_add(addend);
    }
    launch.write(dst, &values);
}
