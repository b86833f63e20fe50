//! Operands that cuBLAS cannot take as they are, and planning their copies.

use std::array::from_fn;

use cuda_copy_kernels::gemm::Kind;

use super::element_bytes;
use super::estimate::{NEXT_LAUNCH, Work};
use super::group::{Group, Places};
use super::plan::{Means, Plan, Planner};
use super::repack::Repacking;
use super::tables;
use crate::gemm::cublas::GemmShape;
use crate::launch::kernels;
use crate::{Error, ErrorKind, GemmElement, Output, Result};

/// Which operands of a group cuBLAS cannot take, and why.
pub(super) struct Obstacles {
    /// Or a conjugate.
    strides: [bool; 3],
    /// A pointer table needs more alignment than it has.
    alignment: [bool; 3],
}

impl Obstacles {
    pub(super) fn of<I: GemmElement, O: Output<I>>(group: &Group) -> Result<Self> {
        let shape = GemmShape::<I, O>::of(&group.shape)?;
        let mut alignment = [false; 3];
        if !matches!(group.places, Places::Even { .. }) {
            let (bits, needed) = (
                group.places.bits(element_bytes::<I, O>()),
                shape.table_alignment(),
            );
            let elements = group.shape.elements();
            alignment = from_fn(|it| elements[it] > 0 && bits[it] & (needed[it] - 1) != 0);
        }
        let [a, b, c] = shape.suits_cublas();
        // The lines of a copy of C may run the other way.
        for input in (0..2).filter(|&it| group.shape.is_conjugated(it)) {
            alignment[input] |= alignment[2];
        }
        Ok(Self {
            strides: [!a, !b, !c],
            alignment,
        })
    }

    pub(super) fn any(&self) -> [bool; 3] {
        from_fn(|it| self.strides[it] || self.alignment[it])
    }
}

impl Planner {
    /// The estimate for cuBLAS, with its tables and the copies that it needs.
    pub(super) fn cublas<I: GemmElement, O: Output<I>>(
        &self,
        group: &Group,
        work: &Work,
    ) -> Result<f32> {
        let (copied, sizes) = (Obstacles::of::<I, O>(group)?.any(), element_bytes::<I, O>());
        let (table, jobs) = match &group.places {
            Places::Listed(list) => (tables::time_for_cublas(list.len()), list.len()),
            Places::Even { .. } => (0.0, 1),
            Places::Nested { .. } if !copied.contains(&true) => (NEXT_LAUNCH, 1),
            Places::Nested { .. } => {
                let mut batches = group.batches(sizes);
                let (calls, first) = (
                    batches.len() as f32,
                    batches.next().expect("it has two levels"),
                );
                return Ok(calls * self.cublas::<I, O>(&first, &self.work(&first))?);
            }
        };
        let (bits, strides) = (group.places.bits(sizes), group.shape.strides);
        let starts =
            |it: usize| bits[it] | (u64::from(strides[it][0].max(strides[it][1])) * sizes[it]);
        let starts = (0..3)
            .filter(|&it| !copied[it])
            .fold(0, |all, it| all | starts(it));
        let call = self.card.cublas(work, starts as u32, self.tf32);
        Ok(table + self.card.repacking(work, copied, jobs) + call)
    }

    /// Leaves only operands that cuBLAS can take.
    pub(super) fn repack<I: GemmElement, O: Output<I>>(
        &self,
        plan: &mut Plan,
        means: &mut impl Means,
    ) -> Result<()> {
        let (sizes, reads_c) = (element_bytes::<I, O>(), self.scaling.reads_c != 0);
        let mut stuck = Vec::new();
        for group in plan.alone.iter_mut().chain(&mut plan.together) {
            let obstacles = Obstacles::of::<I, O>(group)?;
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
        "cuBLAS takes only matrices with a stride of 1 and lines that do not overlap, and conjugates only what it transposes, and the kernel that repacks others did not load: {error}"
    );
    Error::new(ErrorKind::Unsupported, message)
}
