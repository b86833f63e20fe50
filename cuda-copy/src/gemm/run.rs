//! Carrying out a plan, as one operation.

use bytemuck::{Pod, cast_slice};
use cuda_copy_kernels::gemm::{Geometry, Kind, MOST_THREADS, Repack, Table};
use smallvec::SmallVec;

use super::group::{Group, Places};
use super::plan::{Means, Ours, Plan, Planner};
use super::tables;
use crate::gemm::cublas::{GemmBatch, GemmShape};
use crate::launch::{RawLaunch, kernels};
use crate::support::invalid;
use crate::transfer::Source;
use crate::{Buffer, Fence, GemmElement, Kernel, LaunchConfig, Operation, Output, Queue, Result};

/// The blocks that repack, for each multiprocessor.
const REPACK_BLOCKS: u32 = 16;

/// What a plan has been given.
pub(super) struct Supplies<'q> {
    queue: &'q Queue,
    kernels: SmallVec<[(Kind, Kernel); 2]>,
    scratch: Option<Buffer<u8>>,
}

impl<'q> Supplies<'q> {
    pub(super) fn new(queue: &'q Queue) -> Self {
        Self {
            queue,
            kernels: SmallVec::new(),
            scratch: None,
        }
    }
}

impl Means for Supplies<'_> {
    fn load(&mut self, kind: Kind) -> Result<()> {
        let kernel = kernels::product(self.queue.device(), kind)?;
        self.kernels.push((kind, kernel));
        Ok(())
    }

    fn grouped_call(&mut self) -> Option<bool> {
        // If the plan needs cuBLAS after all, running it reports why there is none.
        cuda_rt::cublas::has_gemm_grouped_batched(self.queue.device().platform().libraries()).ok()
    }

    fn scratch(&mut self, bytes: u64) -> Result<u64> {
        // More than any device has is out of memory, however much more.
        let bytes = bytes.min(1 << 60) as usize;
        let scratch = self.scratch.insert(self.queue.alloc(bytes)?);
        Ok(scratch.as_slice().region().address())
    }
}

impl Queue {
    /// Enqueues `plan`.
    ///
    /// # Safety
    ///
    /// `planner` must have made the plan with `supplies`, for products of these types whose matrices
    /// `operation` names, and none of whose results overlaps another matrix.
    pub(super) unsafe fn run_plan<I: GemmElement, O: Output<I>>(
        &self,
        operation: Operation<'_>,
        (planner, plan, mut supplies): (&Planner, &Plan, Supplies<'_>),
        scalars: [[f64; 2]; 2],
    ) -> Result<Fence> {
        let mut holders: [Option<Source<'_, u64>>; 5] = Default::default();
        let [for_listed, for_mixed, for_before, for_after, for_cublas] = &mut holders;
        // Declared again after the holders, which it borrows.
        let mut operation = operation;
        if let Some(scratch) = &mut supplies.scratch {
            operation.write(scratch)?;
        }
        let kernel = |wanted| {
            let found = supplies.kernels.iter().find(|(kind, _)| *kind == wanted);
            &found.expect("a plan loads the kernels that it uses").1
        };
        let mut table = |words: &[u64], is_read_once, holder| match Table::holding(words) {
            Some(table) => Ok(table),
            None => (self.place(words, is_read_once, holder, &mut operation)).map(Table::at),
        };

        let (listed, collection, mixed, packing, unpacking);
        let mut before: SmallVec<[RawLaunch<'_>; 2]> = SmallVec::new();
        match &plan.ours {
            None => {}
            Some(ours @ Ours::Uniform(geometry)) => {
                listed = table(plan.entries.words(), true, for_listed)?;
                let launch = launch_of(kernel(ours.kind(planner.input)), geometry);
                before.push(launch.parameter(&listed));
            }
            Some(ours @ Ours::Panels(first)) => {
                let ([down, across], [blocks, slices]) = (first.parameter.panels, first.grid);
                let reads = u64::from(blocks) * u64::from(slices);
                let is_read_once = tables::is_read_once((blocks / (down * across)).into(), reads);
                listed = table(plan.entries.words(), is_read_once, for_listed)?;
                collection = first.collection();
                for geometry in [first].into_iter().chain(&collection) {
                    let config = LaunchConfig::new(geometry.grid, geometry.threads);
                    let config = config.shared_memory(geometry.shared_bytes);
                    let launch = RawLaunch::new(kernel(ours.kind(planner.input)), config);
                    before.push(launch.parameter(&geometry.parameter).parameter(&listed));
                }
            }
        }
        if !plan.mixed.is_empty() {
            let threads = plan.mixed_threads;
            let config = LaunchConfig::new(columns(&plan.mixed)?, threads.next_multiple_of(32));
            mixed = table(cast_slice(&plan.mixed), true, for_mixed)?;
            let launch = RawLaunch::new(kernel(Kind::Mixed(planner.input)), config);
            before.push(launch.parameter(&planner.scaling).parameter(&mixed));
        }
        before.extend((plan.listing.as_ref()).map(|it| launch_of(kernel(Kind::Tables), it)));
        let repack = |jobs| -> Result<_> {
            let config = repack_config(jobs, planner.card.gpu.multiprocessors)?;
            Ok(RawLaunch::new(kernel(Kind::Repack), config))
        };
        if let jobs @ [_, ..] = &plan.repacking.before[..] {
            packing = table(cast_slice(jobs), false, for_before)?;
            before.push(repack(jobs)?.parameter(&packing));
        }
        let mut after = None;
        if let jobs @ [_, ..] = &plan.repacking.after[..] {
            unpacking = table(cast_slice(jobs), false, for_after)?;
            after = Some(repack(jobs)?.parameter(&unpacking));
        }
        let batches = cublas_batches::<I, O>(plan, |words| {
            // Each of cuBLAS's blocks reads its table, and in some kernels each thread.
            self.place(words, false, for_cublas, &mut operation)
        })?;

        // SAFETY: the operation names every matrix, the scratch and the tables. Each launch has the
        // parameters that its kernel documents, and the plan gives cuBLAS only operands with the
        // strides and the alignment that it needs.
        unsafe {
            let launches = [&before, after.as_slice()];
            self.submit_products(operation, launches, scalars, &batches)
        }
    }
}

/// The launch that `geometry` describes, with its first parameter.
#[inline]
pub(super) fn launch_of<'a, P: Pod>(
    kernel: &'a Kernel,
    geometry: &'a Geometry<P>,
) -> RawLaunch<'a> {
    let config = LaunchConfig::new(geometry.blocks, geometry.threads);
    RawLaunch::new(kernel, config.shared_memory(geometry.shared_bytes))
        .parameter(&geometry.parameter)
}

/// The columns of a grid that has one for each entry of `table`.
fn columns<T>(table: &[T]) -> Result<u32> {
    let (len, most) = (table.len(), i32::MAX);
    i32::try_from(len)
        .map(i32::cast_unsigned)
        .map_err(|_| invalid!("a batch can list at most {most} matrices, not {len}: split it"))
}

/// Enough blocks for the largest job, but not many more in all than the GPU holds.
pub(super) fn repack_config(jobs: &[Repack], multiprocessors: u32) -> Result<LaunchConfig> {
    let (columns, warps) = (columns(jobs)?, jobs.iter().map(Repack::warps).max());
    let wanted = warps.unwrap_or(1).div_ceil((MOST_THREADS / 32).into());
    let most = (multiprocessors * REPACK_BLOCKS).div_ceil(columns).max(8);
    let rows = wanted.min(most.into()) as u32;
    Ok(LaunchConfig::new([columns, rows], MOST_THREADS))
}

/// The plan's cuBLAS calls. `place` gets their tables.
fn cublas_batches<I: GemmElement, O: Output<I>>(
    plan: &Plan,
    place: impl FnOnce(&[u64]) -> Result<u64>,
) -> Result<SmallVec<[GemmBatch<I, O>; 2]>> {
    let alone = plan.alone.iter().map(|group| (group, false));
    let groups = alone.chain(plan.together.iter().map(|group| (group, true)));
    let lists = groups.clone().filter_map(|(group, _)| match &group.places {
        Places::Listed(list) => Some(list),
        _ => None,
    });
    // All the addresses of A, then those of B, then those of C.
    let mut words = Vec::with_capacity(3 * lists.clone().map(|list| list.len()).sum::<usize>());
    for operand in 0..3 {
        for list in lists.clone() {
            words.extend(list.iter().map(|addresses| addresses[operand]));
        }
    }
    let listed = words.len() / 3;
    let mut next = if listed == 0 { 0 } else { place(&words)? };

    let batch = |(Group { shape, places }, is_grouped): (&Group, bool)| -> Result<_> {
        let (shape, count) = (GemmShape::of(shape)?, places.count());
        if let &Places::Even { first, steps, .. } = places {
            return Ok(GemmBatch::strided(
                shape,
                first,
                steps.map(|it| it as usize),
                count,
            ));
        }
        if let Some(Geometry { parameter, .. }) = &plan.listing {
            let tables =
                [0, 1, 2].map(|it| parameter.address + (it * count * size_of::<u64>()) as u64);
            return Ok(GemmBatch::tables(shape, tables, count));
        }
        let table_bytes = (listed * size_of::<u64>()) as u64;
        let tables = [next, next + table_bytes, next + 2 * table_bytes];
        next += (count * size_of::<u64>()) as u64;
        Ok(match is_grouped {
            true => GemmBatch::grouped(shape, tables, count),
            false => GemmBatch::tables(shape, tables, count),
        })
    };
    let mut batches = SmallVec::with_capacity(plan.alone.len() + plan.together.len());
    for batch in groups.map(batch) {
        batches.push(batch?);
    }
    Ok(batches)
}
