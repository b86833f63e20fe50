//! Launching kernels: plain, cooperative and in clusters.

use std::sync::Arc;

use cuda_sys::driver::{CUlaunchAttribute, CUlaunchAttributeID as Id};

use super::args::{In, Out};
use super::device::{
    MAX_BLOCK, MAX_GRID, MAX_THREADS, MULTIPROCESSORS, OPT_IN_SHARED_BYTES, RESIDENT_THREADS,
};
use crate::ReportKind;
use crate::kernel::LaunchConfig;
use crate::machine::{Call, Outcome, Run, Step, ValueWait, code, require};

const PORTABLE_CLUSTER: u64 = 8;
const RESIDENT_BLOCKS: u32 = 32;
/// Of each block's shared memory, the driver takes this much for itself.
const RESERVED_SHARED_BYTES: u32 = 1 << 10;

/// A `CUlaunchConfig`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: usize,
    attributes: In<CUlaunchAttribute>,
    attribute_count: u32,
}

const _: () = assert!(size_of::<Config>() == size_of::<cuda_sys::driver::CUlaunchConfig>());

fn count(dims: [u32; 3]) -> u64 {
    (dims.iter()).fold(1, |all: u64, &dim| all.saturating_mul(dim.into()))
}

/// How many blocks one multiprocessor holds at a time.
fn resident_blocks(threads: u32, shared_bytes: u32) -> u32 {
    let shared = OPT_IN_SHARED_BYTES as u32 + RESERVED_SHARED_BYTES;
    (RESIDENT_THREADS / threads.next_multiple_of(32))
        .min(shared / shared_bytes.saturating_add(RESERVED_SHARED_BYTES))
        .min(RESIDENT_BLOCKS)
}

fn check_shape(config: &LaunchConfig, max_dynamic_shared: i32) -> Outcome {
    let &LaunchConfig {
        grid,
        block,
        cluster,
        shared_bytes,
        ..
    } = config;
    let fits = |dims: [u32; 3], most: [u32; 3]| (0..3).all(|i| (1..=most[i]).contains(&dims[i]));
    require(fits(grid, MAX_GRID) && fits(block, MAX_BLOCK))?;
    require(count(block) <= MAX_THREADS.into() && shared_bytes <= max_dynamic_shared as u32)?;
    if count(cluster) > PORTABLE_CLUSTER || !(0..3).all(|i| grid[i].is_multiple_of(cluster[i])) {
        return Err(code::INVALID_CLUSTER_SIZE);
    }
    let resident = MULTIPROCESSORS * resident_blocks(count(block) as u32, shared_bytes);
    if config.is_cooperative && count(grid) > resident.into() {
        return Err(code::COOPERATIVE_LAUNCH_TOO_LARGE);
    }
    Ok(())
}

/// `config` has no arguments yet.
fn launch(
    call: &mut Call,
    handle: usize,
    mut config: LaunchConfig,
    stream: usize,
    params: In<In<u8>>,
    extra: u64,
) -> Outcome {
    let lane = call.work_lane(stream)?;
    let index = call.find(|state| &state.functions, handle)?;
    let (owner, used_in) = (call.functions[index].context, call.lanes[lane].context);
    call.same_context("a function", owner, used_in)?;
    call.require_headroom(owner)?;
    let function = &call.functions[index];
    check_shape(&config, function.max_dynamic_shared)?;
    if extra != 0 {
        return Err(code::NOT_SUPPORTED);
    }
    if *function.name == *cuda_copy_kernels::sentry::ENTRY {
        let (address, value) = (params.at(0).get()?, params.at(1).get()?);
        let address = bytemuck::pod_read_unaligned(address.slice(8)?);
        let value = bytemuck::pod_read_unaligned(value.slice(4)?);
        return call.wait_for_value(lane, ValueWait::at_least(address, value));
    }
    let (Some(kernel), Some(sizes)) = (call.kernels.get(&function.name), &function.params) else {
        let name = function.name.clone();
        let what = format_args!(
            "launches {name}: give it a closure with `Sim::register_kernel`, or with \
             `register_kernel_with_params` if its image is not PTX"
        );
        call.report(ReportKind::UnknownKernel, None, what);
        return Err(code::NOT_SUPPORTED);
    };
    let args = params.slice(sizes.len())?.iter().zip(sizes);
    let args = args.map(|(arg, &size)| arg.slice(size).map(<[u8]>::to_vec));
    config.args = args.collect::<Outcome<_>>()?;
    let (kernel, loaded) = (kernel.clone(), Arc::downgrade(&function.loaded));
    call.caller.name = kernel.label;
    if let Some(capture) = &mut call.lanes[lane].capture {
        capture.graph.functions.push((kernel.label, loaded));
    }
    let work = move |run: &mut Run<'_>| kernel.run(run, &config);
    call.enqueue(lane, Step::Kernel(Box::new(work), Vec::new()))
}

// Braces keep rustfmt from giving each of the many parameters a line.
export! {
    fn cuLaunchKernel(
        call: &mut Call, handle: usize,
        grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: usize, params: In<In<u8>>, extra: u64,
    ) -> Outcome {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let config = LaunchConfig::new(grid, block, shared_bytes);
        launch(call, handle, config, stream, params, extra)
    }

    fn cuLaunchKernelEx(
        call: &mut Call, given: In<Config>, handle: usize, params: In<In<u8>>, extra: u64,
    ) -> Outcome {
        let given = given.get()?;
        let mut config = LaunchConfig::new(given.grid, given.block, given.shared_bytes);
        for attribute in given.attributes.slice(given.attribute_count as usize)? {
            match attribute.id {
                Id::CU_LAUNCH_ATTRIBUTE_IGNORE => {}
                Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE => {
                    // SAFETY: the id says which field the caller has set.
                    config.is_cooperative = unsafe { attribute.value.cooperative } != 0;
                }
                Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION => {
                    // SAFETY: as above.
                    let dims = unsafe { attribute.value.clusterDim };
                    config.cluster = [dims.x, dims.y, dims.z];
                }
                _ => return Err(code::NOT_SUPPORTED),
            }
        }
        launch(call, handle, config, given.stream, params, extra)
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        call: &mut Call, out: Out<i32>, handle: usize, threads: i32, shared_bytes: usize,
    ) -> Outcome {
        call.find(|state| &state.functions, handle)?;
        require(threads > 0)?;
        let shared_bytes = u32::try_from(shared_bytes).unwrap_or(u32::MAX);
        out.set(match threads as u32 {
            threads @ ..=MAX_THREADS => resident_blocks(threads, shared_bytes) as i32,
            _ => 0,
        })
    }
}
