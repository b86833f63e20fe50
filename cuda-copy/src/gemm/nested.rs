//! A batch of two levels for cuBLAS, which has no call for one.
//!
//! A kernel writes its pointer tables, so the host's time does not grow with the batch. Where tables will not do, it takes
//! a strided call for each index of its shorter level.

use cuda_copy_kernels::gemm::{Kind, Levels, Tables};

use super::element_bytes;
use super::group::{ElementBytes, Group, Places, along};
use super::obstacles::Obstacles;
use super::plan::{Means, Plan};
use crate::{ErrorKind, GemmElement, Output, Result};

impl Group {
    /// Its products as groups of one level.
    pub(super) fn batches(
        &self,
        sizes: ElementBytes,
    ) -> impl ExactSizeIterator<Item = Self> + use<> {
        let (shape, (first, mut levels)) = (self.shape, self.places.levels());
        if levels.counts[0] > levels.counts[1] {
            levels = levels.turned();
        }
        let Levels {
            counts: [outer, inner],
            steps,
        } = levels;
        along(first, steps[0], outer as usize, sizes).map(move |first| Self {
            shape,
            places: Places::spaced(first, steps[1], inner as usize, sizes),
        })
    }
}

impl Plan {
    /// Gets what the tables of a nested group need, or else splits that. Such a group is the plan's only one.
    pub(super) fn unnest<I: GemmElement, O: Output<I>>(
        &mut self,
        means: &mut impl Means,
    ) -> Result<()> {
        let [
            group @ Group {
                places: Places::Nested { first, levels },
                ..
            },
        ] = &self.alone[..]
        else {
            return Ok(());
        };
        let element_bytes = element_bytes::<I, O>();
        if !Obstacles::of::<I, O>(group)?.any().contains(&true) && means.load(Kind::Tables).is_ok()
        {
            match means.scratch(levels.count() * size_of::<[u64; 3]>() as u64) {
                Ok(address) => {
                    self.listing = Tables {
                        address,
                        first: *first,
                        levels: *levels,
                        element_bytes,
                    }
                    .geometry()
                }
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                Err(_) => {}
            }
        }
        if self.listing.is_none() {
            self.alone = group.batches(element_bytes).collect();
        }
        Ok(())
    }
}
