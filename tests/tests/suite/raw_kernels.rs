//! The checked-in kernels and their simulated twins give the same, right bytes, and a hold holds.
//!
//! The rest of the suite relies on these, so they are shown with raw driver calls alone.

use std::ffi::{CStr, CString, c_void};
use std::ptr;

use anyhow::{Result, ensure};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use cuda_copy_kernels::Segment;
use cuda_copy_tests::raw::{Primary, check};
use cuda_copy_tests::{Env, kernels, register};
use cuda_sys::driver::{CU_MEMHOSTALLOC_DEVICEMAP, CUmodule, CUresult, CUstream, Driver};

/// A module, a stream and the memory of one test, all given back on drop.
struct Rig<'a> {
    driver: &'a Driver,
    module: CUmodule,
    stream: CUstream,
    blocks: Vec<(u64, Place)>,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Device,
    Pinned,
}

fn with_rig(env: &Env, ptx: &CStr, body: impl FnOnce(&mut Rig) -> Result<()>) -> Result<()> {
    Primary::retain(env.libraries())?.with(|driver| {
        let (mut module, mut stream) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the image is our own PTX, and the other pointers are to locals.
        unsafe {
            check(driver.cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
            check(driver.cuStreamCreate(&mut stream, 1))?;
        }
        body(&mut Rig {
            driver,
            module,
            stream,
            blocks: Vec::new(),
        })
    })
}

impl Rig<'_> {
    /// A new block of exactly the size of `data`, holding it.
    fn put<T: Pod>(&mut self, place: Place, data: &[T]) -> Result<u64> {
        let (driver, bytes) = (self.driver, size_of_val(data));
        let (mut address, mut host) = (0, ptr::null_mut());
        // SAFETY: each copy is as long as `data` and the new block, and ends before this returns.
        unsafe {
            match place {
                Place::Device => {
                    check(driver.cuMemAlloc_v2(&mut address, bytes))?;
                    check(driver.cuMemcpyHtoD_v2(address, data.as_ptr().cast(), bytes))?;
                    check(driver.cuCtxSynchronize())?;
                }
                Place::Pinned => {
                    check(driver.cuMemHostAlloc(&mut host, bytes, CU_MEMHOSTALLOC_DEVICEMAP))?;
                    host.cast::<T>()
                        .copy_from_nonoverlapping(data.as_ptr(), data.len());
                    address = host as u64;
                }
            }
        }
        self.blocks.push((address, place));
        Ok(address)
    }

    /// Waits for the stream, and reads the start of a block.
    fn get<T: Pod>(&self, address: u64, len: usize) -> Result<Vec<T>> {
        let mut data = vec![T::zeroed(); len];
        let bytes: &mut [u8] = cast_slice_mut(&mut data);
        // SAFETY: the tests read within their blocks, and a copy to ordinary memory is complete
        // when the call returns.
        unsafe {
            check(self.driver.cuStreamSynchronize(self.stream))?;
            check(
                self.driver
                    .cuMemcpy(bytes.as_mut_ptr() as u64, address, bytes.len()),
            )?;
        }
        Ok(data)
    }

    /// Launches a kernel. A 32-bit parameter is read from the low half of its argument.
    fn launch(&self, name: &str, blocks: u32, shared_bytes: u32, args: &[u64]) -> Result<()> {
        let (name, mut function) = (CString::new(name)?, ptr::null_mut());
        let mut args: Vec<*mut c_void> = args
            .iter()
            .map(|arg| ptr::from_ref(arg).cast_mut().cast())
            .collect();
        // SAFETY: each test gives its kernel the arguments that it takes, over blocks of this rig.
        unsafe {
            check(
                self.driver
                    .cuModuleGetFunction(&mut function, self.module, name.as_ptr()),
            )?;
            check(self.driver.cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                cuda_copy_kernels::THREADS,
                1,
                1,
                shared_bytes,
                self.stream,
                args.as_mut_ptr(),
                ptr::null_mut(),
            ))
        }
    }
}

impl Drop for Rig<'_> {
    fn drop(&mut self) {
        let driver = self.driver;
        // SAFETY: all of these are the rig's own, and its stream is idle before any is freed.
        // Statuses are ignored because a test may have killed the context.
        unsafe {
            let _ = driver.cuStreamSynchronize(self.stream);
            for &(address, place) in &self.blocks {
                let _ = match place {
                    Place::Device => driver.cuMemFree_v2(address),
                    Place::Pinned => driver.cuMemFreeHost(address as *mut c_void),
                };
            }
            let _ = driver.cuStreamDestroy_v2(self.stream);
            let _ = driver.cuModuleUnload(self.module);
        }
    }
}

/// Copies of lengths around every boundary in the kernel, at every pair of offsets modulo 16, with
/// gaps between them. Each is `(dst, src, len)`.
fn awkward_copies() -> Vec<(usize, usize, usize)> {
    let mut copies = Vec::new();
    let mut base = 0;
    for len in [
        0usize, 1, 2, 7, 15, 16, 17, 31, 33, 257, 513, 4095, 4096, 4127, 9001,
    ] {
        for skews in 0..16 * 16 {
            copies.push((base + skews / 16, base + skews % 16, len));
            base += (len + 17).next_multiple_of(16);
        }
    }
    copies
}

fn segment_kernel_copies_any_alignment_and_nothing_else(env: &Env) -> Result<()> {
    let copies = awkward_copies();
    // The last copy ends where both blocks do, so a memory checker sees any access past it.
    let size = copies.last().map_or(0, |&(dst, _, len)| dst + len);
    let (mut source, mut before) = (vec![0u8; size], vec![0u8; size]);
    fastrand::Rng::with_seed(1).fill(&mut source);
    fastrand::Rng::with_seed(2).fill(&mut before);
    let mut expected = before.clone();
    for &(dst, src, len) in &copies {
        expected[dst..][..len].copy_from_slice(&source[src..][..len]);
    }

    for (to, from, table_in, blocks) in [
        (Place::Device, Place::Device, Place::Device, 1),
        (Place::Device, Place::Device, Place::Pinned, 1000),
        (Place::Device, Place::Pinned, Place::Pinned, 7),
        (Place::Pinned, Place::Device, Place::Device, 7),
    ] {
        with_rig(env, cuda_copy_kernels::PTX, |rig| {
            let (to_base, from_base) = (rig.put(to, &before)?, rig.put(from, &source)?);
            let segment = |&(dst, src, len): &(usize, usize, usize)| Segment {
                dst: to_base + dst as u64,
                src: from_base + src as u64,
                len: len as u64,
            };
            let table = rig.put(table_in, &copies.iter().map(segment).collect::<Vec<_>>())?;
            rig.launch(
                cuda_copy_kernels::ENTRY,
                blocks,
                0,
                &[table, copies.len() as u64],
            )?;

            let found = rig.get::<u8>(to_base, size)?;
            ensure!(
                found == expected,
                "{from:?} to {to:?} with {blocks} blocks: byte {:?} is wrong",
                found.iter().zip(&expected).position(|(a, b)| a != b)
            );
            Ok(())
        })?;
    }
    Ok(())
}

fn array_kernels_compute_what_they_document(env: &Env) -> Result<()> {
    const N: usize = 3001;
    let values: Vec<u32> = (0..N as u32).map(|i| i.wrapping_mul(0x9e37_79b9)).collect();
    let expected: Vec<u32> = values.iter().rev().map(|v| v.wrapping_add(321)).collect();
    let total = expected.iter().fold(0u32, |sum, &v| sum.wrapping_add(v));

    with_rig(env, kernels::PTX, |rig| {
        let src = rig.put(Place::Device, &values)?;
        let data = rig.put(Place::Device, &[0u32; N])?;
        let sum = rig.put(Place::Device, &[7u32])?;
        let n = N as u64;
        rig.launch(kernels::ADD_U32, 3, 0, &[data, src, 1, n])?;
        rig.launch(kernels::ADD_U32, 40, 0, &[data, data, 20, n])?;
        rig.launch(kernels::EMPTY, 1, 0, &[])?;
        rig.launch(kernels::SPIN, 1, 0, &[1000])?;
        rig.launch(kernels::SPIN_THEN_ADD, 2, 0, &[data, n, 300, 1000])?;
        rig.launch(kernels::REVERSE_SHARED, 1, 4 * N as u32, &[data, n])?;
        rig.launch(kernels::SUM_U32, 1, 0, &[sum, data, n])?;
        assert_eq!(rig.get::<u32>(data, N)?, expected);
        assert_eq!(rig.get::<u32>(sum, 1)?, [total]);
        Ok(())
    })
}

fn table_kernels_reach_every_target(env: &Env) -> Result<()> {
    with_rig(env, kernels::PTX, |rig| {
        let rows = [[1u32, 2, 3], [10, 20, 30]];
        let targets = [
            rig.put(Place::Device, &rows[0])?,
            rig.put(Place::Pinned, &rows[1])?,
        ];
        let table = rig.put(Place::Device, &targets)?;
        let dims = rig.put(Place::Device, &[2u64, 3])?;
        let stacked = rig.put(Place::Device, &[0u32; 6])?;
        rig.launch(kernels::STACK_U32, 2, 0, &[stacked, table, dims])?;
        rig.launch(kernels::BUMP_EACH, 2, 0, &[table, 2, 3, 100])?;
        assert_eq!(rig.get::<u32>(stacked, 6)?, cast_slice::<_, u32>(&rows));
        assert_eq!(rig.get::<u32>(targets[0], 3)?, [101, 102, 103]);
        assert_eq!(rig.get::<u32>(targets[1], 3)?, [110, 120, 130]);
        Ok(())
    })
}

fn a_hold_stops_its_stream_until_dropped(env: &Env) -> Result<()> {
    with_rig(env, kernels::PTX, |rig| {
        let data = rig.put(Place::Device, &[1u32])?;
        // The driver loads a kernel at its first use, and that would wait for the hold.
        rig.launch(kernels::ADD_U32, 1, 0, &[data, data, 0, 1])?;
        let hold = env.hold_raw(rig.stream);
        rig.launch(kernels::ADD_U32, 1, 0, &[data, data, 1, 1])?;
        // Far more queries than the kernel would need to finish, were it free to start.
        for _ in 0..if env.is_holding() { 20_000 } else { 0 } {
            // SAFETY: the stream is the rig's.
            let status = unsafe { rig.driver.cuStreamQuery(rig.stream) }?;
            assert_eq!(status, CUresult::CUDA_ERROR_NOT_READY);
        }
        drop(hold);
        assert_eq!(rig.get::<u32>(data, 1)?, [2]);
        Ok(())
    })
}

fn the_fault_kernel_leaves_a_sticky_error(env: &Env) -> Result<()> {
    with_rig(env, kernels::PTX, |rig| {
        rig.launch(kernels::FAULT, 1, 0, &[])?;
        for _ in 0..2 {
            // SAFETY: the stream is the rig's.
            let status = unsafe { rig.driver.cuStreamSynchronize(rig.stream) }?;
            assert_eq!(status, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
        }
        Ok(())
    })
}

register! {
    both: [
        segment_kernel_copies_any_alignment_and_nothing_else,
        array_kernels_compute_what_they_document,
        table_kernels_reach_every_target,
    ],
    held: [a_hold_stops_its_stream_until_dropped],
    alone: [the_fault_kernel_leaves_a_sticky_error],
}
