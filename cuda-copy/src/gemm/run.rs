//! Carrying out a plan, as one operation.

use bytemuck::cast_slice;
use cuda_copy_kernels::gemm::{Kind, MOST_THREADS, Repack, Table};
use smallvec::SmallVec;

use super::group::{Group, Places};
use super::plan::{Means, Plan, Planner};
use crate::gemm::cublas::{GemmBatch, GemmShape};
use crate::launch::{RawLaunch, kernels};
use crate::support::invalid;
use crate::transfer::Source;
use crate::{Buffer, Element, Fence, Kernel, LaunchConfig, Operation, Output, Queue, Result};

/// A table that is read once is left in pinned memory up to this size, which saves a copy.
const PINNED_TABLE_BYTES: usize = 64 << 10;
/// Each of cuBLAS's blocks reads its pointers over the link, so that suits only so many products,
/// of a few blocks each.
const PINNED_TABLE_PRODUCTS: usize = 256;
const PINNED_TABLE_ELEMENTS: u64 = 128 * 128;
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
        cuda_rt::cublas::has_grouped_gemm(self.queue.device().platform().libraries()).ok()
    }

    fn scratch(&mut self, bytes: u64) -> Result<u64> {
        // More than any device has is out of memory, however much more.
        let bytes = bytes.min(1 << 60) as usize;
        let scratch = self.scratch.insert(self.queue.alloc(bytes)?);
        Ok(scratch.as_slice().region().address())
    }
}

impl Queue {
    /// Puts `words` where the device can read them, names that in `operation`, and returns the address.
    fn place<'q: 'o, 'o>(
        &'q self,
        words: &[u64],
        may_be_pinned: bool,
        holder: &'o mut Option<Source<'q, u64>>,
        operation: &mut Operation<'o>,
    ) -> Result<u64> {
        let is_short = size_of_val(words) <= PINNED_TABLE_BYTES;
        let fill = |table: &mut [u64]| table.copy_from_slice(words);
        let staged = match may_be_pinned && is_short {
            true => self.source_if_room(self.stream(), words.len(), fill)?,
            false => None,
        };
        let held = match staged {
            Some(held) => held,
            // An upload makes do with less staging.
            None => Source::OnDevice(self.constant(words)?),
        };
        operation.read(holder.insert(held).slice()?)
    }

    /// Enqueues `plan`.
    ///
    /// # Safety
    ///
    /// `planner` must have made the plan with `supplies`, for products of these types whose matrices
    /// `operation` names, and none of whose results overlaps another matrix.
    pub(super) unsafe fn run_plan<I: Element, O: Output<I>>(
        &self,
        operation: Operation<'_>,
        (planner, plan, mut supplies): (&Planner, &Plan, Supplies<'_>),
        scalars: [f64; 2],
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

        let (listed, mixed, packing, unpacking);
        let mut before: SmallVec<[RawLaunch<'_>; 2]> = SmallVec::new();
        if let Some(first) = plan.uniform.first() {
            listed = table(cast_slice(&plan.listed), first.grid[1] == 1, for_listed)?;
            for geometry in &plan.uniform {
                let config = LaunchConfig::new(geometry.grid, geometry.threads);
                let config = config.shared_memory(geometry.shared_bytes);
                let launch = RawLaunch::new(kernel(Kind::Uniform(planner.input)), config);
                before.push(launch.parameter(&geometry.parameter).parameter(&listed));
            }
        }
        if !plan.mixed.is_empty() {
            let threads = plan.mixed_threads;
            let config = LaunchConfig::new(columns(&plan.mixed)?, threads.next_multiple_of(32));
            mixed = table(cast_slice(&plan.mixed), true, for_mixed)?;
            let launch = RawLaunch::new(kernel(Kind::Mixed(planner.input)), config);
            before.push(launch.parameter(&planner.scaling).parameter(&mixed));
        }
        let repack = |jobs| -> Result<_> {
            let config = repack_config(jobs, planner.gpu.multiprocessors)?;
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
        let batches = cublas_batches::<I, O>(plan, |words, may_be_pinned| {
            self.place(words, may_be_pinned, for_cublas, &mut operation)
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

/// The columns of a grid that has one for each entry of `table`.
fn columns<T>(table: &[T]) -> Result<u32> {
    let (len, most) = (table.len(), i32::MAX);
    i32::try_from(len)
        .map(i32::cast_unsigned)
        .map_err(|_| invalid!("a batch can list at most {most} matrices, not {len}: split it"))
}

/// Enough blocks for the largest job, but not many more in all than the GPU holds.
fn repack_config(jobs: &[Repack], multiprocessors: u32) -> Result<LaunchConfig> {
    let (columns, warps) = (columns(jobs)?, jobs.iter().map(Repack::warps).max());
    let wanted = warps.unwrap_or(1).div_ceil((MOST_THREADS / 32).into());
    let most = (multiprocessors * REPACK_BLOCKS).div_ceil(columns).max(8);
    let rows = wanted.min(most.into()) as u32;
    Ok(LaunchConfig::new([columns, rows], MOST_THREADS))
}

/// The plan's cuBLAS calls. `place` gets their tables, and whether those may be in pinned memory.
fn cublas_batches<I: Element, O: Output<I>>(
    plan: &Plan,
    place: impl FnOnce(&[u64], bool) -> Result<u64>,
) -> Result<SmallVec<[GemmBatch<I, O>; 2]>> {
    let alone = plan.alone.iter().map(|group| (group, false));
    let groups = alone.chain(plan.together.iter().map(|group| (group, true)));
    let lists = groups.clone().filter_map(|(group, _)| match &group.places {
        Places::Listed(list) => Some((group.shape, list)),
        Places::Even { .. } => None,
    });
    // All the addresses of A, then those of B, then those of C.
    let mut words =
        Vec::with_capacity(3 * lists.clone().map(|(_, list)| list.len()).sum::<usize>());
    for operand in 0..3 {
        for (_, list) in lists.clone() {
            words.extend(list.iter().map(|addresses| addresses[operand]));
        }
    }
    let (listed, mut shapes) = (words.len() / 3, lists.map(|(shape, _)| shape));
    let mut next = match listed {
        0 => 0,
        1..=PINNED_TABLE_PRODUCTS if plan.together.is_empty() => place(
            &words,
            shapes.all(|it| it.elements()[2] <= PINNED_TABLE_ELEMENTS),
        )?,
        _ => place(&words, false)?,
    };

    let batch = |(Group { shape, places }, is_grouped): (&Group, bool)| -> Result<_> {
        let (shape, count) = (
            GemmShape::from_strides(shape.mnk, shape.strides)?,
            places.count(),
        );
        if let &Places::Even { first, steps, .. } = places {
            return Ok(GemmBatch::strided(
                shape,
                first,
                steps.map(|it| it as usize),
                count,
            ));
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
