//! Giving cuBLAS a batch by tables in place of strides, or the reverse, to keep clear of its faults.

use super::element_bytes;
use super::group::{Group, List, Places};
use super::plan::Plan;
use crate::gemm::cublas::{GemmBatch, GemmShape};
use crate::{GemmElement, Output, Queue, Result};

impl Plan {
    /// Lists an even group where its tables would be aligned, and gives each product of a listed one, or each batch
    /// of a nested one, a call of its own, wherever a fault of cuBLAS calls for that.
    pub(super) fn respace<I: GemmElement, O: Output<I>>(
        &mut self,
        queue: &Queue,
        beta: [f64; 2],
    ) -> Result<()> {
        let (mut singles, sizes) = (Vec::new(), element_bytes::<I, O>());
        for group in self.alone.iter_mut().chain(&mut self.together) {
            let Group { shape, places } = group;
            let checked = GemmShape::<I, O>::of(shape)?;
            let batch = match *places {
                Places::Even { count: 1, .. } => continue,
                Places::Even {
                    first,
                    steps,
                    count,
                } => GemmBatch::strided(checked, first, steps.map(|it| it as usize), count),
                _ => GemmBatch::tables(checked, [0; 3], places.count()),
            };
            if !queue.wants_other_spacing(beta, &batch)? {
                continue;
            }
            if let Places::Listed(_) = places {
                singles.extend(group.take_singles(sizes));
                continue;
            }
            if let Places::Nested { .. } = places {
                for mut batch in group.batches(sizes) {
                    match batch.places {
                        Places::Listed(_) => singles.extend(batch.take_singles(sizes)),
                        _ => singles.push(batch),
                    }
                }
                (group.places, self.listing) = (Places::Listed(List::new()), None);
                continue;
            }
            let found = places.bits(sizes);
            if (0..3).all(|it| found[it].is_multiple_of(checked.table_alignment()[it])) {
                places.make_list(sizes);
            }
        }
        self.replace_emptied(singles);
        Ok(())
    }
}
