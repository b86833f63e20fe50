//! Operands that cuBLAS cannot take as they are, and planning their copies.

use std::array::from_fn;

use cuda_copy_kernels::gemm::Kind;

use super::element_bytes;
use super::estimate::Work;
use super::group::{Group, Places};
use super::plan::{Means, Plan, Planner};
use super::repack::Repacking;
use super::tables;
use crate::gemm::cublas::GemmShape;
use crate::launch::kernels;
use crate::{Element, Error, ErrorKind, Output, Result};

/// cuBLAS's fastest kernels need lines that start at multiples of this.
const FAST_ALIGNMENT: u64 = 16;

/// Which operands of a group get copied for cuBLAS, and why.
pub(super) struct Obstacles {
    strides: [bool; 3],
    /// A pointer table needs more alignment than it has.
    alignment: [bool; 3],
    /// The estimate for cuBLAS, with the copies and the tables.
    pub(super) time: f32,
}

impl Obstacles {
    fn any(&self) -> [bool; 3] {
        from_fn(|it| self.strides[it] || self.alignment[it])
    }
}

impl Planner {
    /// `bits` has the alignment of each operand's matrices, as [`Places::bits`] gives it.
    pub(super) fn obstacles<I: Element, O: Output<I>>(
        &self,
        group: &Group,
        work: &Work,
        bits: [u64; 3],
    ) -> Result<Obstacles> {
        let shape = GemmShape::<I, O>::from_strides(group.shape.mnk, group.shape.strides)?;
        let (elements, sizes) = (group.shape.elements(), element_bytes::<I, O>());
        let (mut alignment, mut table, mut jobs) = ([false; 3], 0.0, 1);
        if let Places::Listed(list) = &group.places {
            let needed = shape.table_alignment();
            alignment = from_fn(|it| elements[it] > 0 && bits[it] & (needed[it] - 1) != 0);
            (table, jobs) = (tables::time_for_cublas(list.len()), list.len());
        }
        let strides = shape.suits_cublas().map(|suits| !suits);
        let chosen = from_fn(|it| strides[it] || alignment[it]);
        let is_aligned = (0..3).all(|it| {
            let pitch = u64::from(group.shape.strides[it][0].max(group.shape.strides[it][1]));
            chosen[it] || (bits[it] | (pitch * sizes[it])).is_multiple_of(FAST_ALIGNMENT)
        });
        let (card, tf32) = (&self.card, self.tf32);
        Ok(Obstacles {
            strides,
            alignment,
            time: table + card.repacking(work, chosen, jobs) + card.cublas(work, is_aligned, tf32),
        })
    }

    /// Leaves only operands that cuBLAS can take.
    pub(super) fn repack<I: Element, O: Output<I>>(
        &self,
        plan: &mut Plan,
        means: &mut impl Means,
    ) -> Result<()> {
        let (sizes, reads_c) = (element_bytes::<I, O>(), self.scaling.reads_c != 0);
        let mut stuck = Vec::new();
        for group in plan.alone.iter_mut().chain(&mut plan.together) {
            let obstacles =
                self.obstacles::<I, O>(group, &self.work(group), group.places.bits(sizes))?;
            if obstacles.any().contains(&true) {
                stuck.push((group, obstacles));
            }
        }
        if stuck.is_empty() {
            return Ok(());
        }
        let mut trial = Repacking::at(0);
        for (group, obstacles) in &stuck {
            trial.pack(group, obstacles.any(), sizes, reads_c);
        }
        let is_needed = stuck.iter().any(|(_, it)| it.strides.contains(&true));
        let base = match means.load(Kind::Repack).map(|()| means.scratch(trial.end)) {
            Ok(Ok(base)) => Some(base),
            Ok(Err(error)) if is_needed || error.kind() != ErrorKind::OutOfMemory => {
                return Err(error);
            }
            Err(error) if is_needed => return Err(cannot_repack(error)),
            Ok(Err(_)) | Err(_) => None,
        };
        match base {
            Some(base) => {
                plan.repacking = Repacking::at(base);
                for (group, obstacles) in stuck {
                    *group = plan.repacking.pack(group, obstacles.any(), sizes, reads_c);
                }
            }
            // The last resort needs neither a kernel nor memory: a call for each misaligned product.
            None => {
                let singles = stuck
                    .into_iter()
                    .flat_map(|(group, _)| group.take_singles(sizes));
                let singles = singles.collect();
                plan.replace_emptied(singles);
            }
        }
        Ok(())
    }
}

fn cannot_repack(error: Error) -> Error {
    if !kernels::is_for_good(&error) {
        return error;
    }
    let message = format!(
        "cuBLAS takes only matrices with a stride of 1 and lines that do not overlap, and the kernel that repacks others did not load: {error}"
    );
    Error::new(ErrorKind::Unsupported, message)
}
