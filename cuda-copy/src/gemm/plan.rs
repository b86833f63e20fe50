//! Choosing the routes for a batch. There are no driver calls here.

use std::array::from_fn;

use cuda_copy_kernels::gemm::{Batch, Geometry, Gpu, Input, Kind, Product, Scaling, Spacing};
use smallvec::{SmallVec, smallvec};

use super::group::{self, Description, ElementBytes, Group, List, Places};
use super::repack::Repacking;
use super::{element_bytes, fold, limits};
use crate::gemm::cublas::GemmShape;
use crate::launch::kernels;
use crate::{Element, Error, ErrorKind, Output, Result};

/// What a plan may use. Each answer can cost a load or an allocation, so it is asked for only when
/// the plan depends on it.
pub(super) trait Means {
    /// Fails with the reason that the kernel does not load.
    fn load(&mut self, kind: Kind) -> Result<()>;
    /// Whether cuBLAS has the grouped call, or `None` if there is no cuBLAS.
    fn grouped_call(&mut self) -> Option<bool>;
    /// The address of so much device memory, which lasts for the operation.
    fn scratch(&mut self, bytes: u64) -> Result<u64>;
}

/// What a plan depends on besides its products.
#[derive(Clone, Copy)]
pub(super) struct Planner {
    pub(super) input: Input,
    pub(super) scaling: Scaling,
    pub(super) tf32: bool,
    pub(super) gpu: Gpu,
}

/// All the work of one operation. Its parts write different matrices.
#[derive(Debug, Default)]
pub(super) struct Plan {
    /// Launches of the uniform kernel, and its table unless the batch is evenly spaced.
    pub(super) uniform: SmallVec<[Geometry; 2]>,
    pub(super) listed: List,
    /// The mixed kernel's table, and the most threads that a product there has work for.
    pub(super) mixed: Vec<Product>,
    pub(super) mixed_threads: u32,
    pub(super) repacking: Repacking,
    /// Each takes a strided cuBLAS call if it is even, and one over tables if not.
    pub(super) alone: SmallVec<[Group; 1]>,
    /// Listed groups that share cuBLAS's grouped call.
    pub(super) together: Vec<Group>,
}

impl Planner {
    /// Fails if an operand must be repacked, and cannot be.
    pub(super) fn plan<I: Element, O: Output<I>>(
        &self,
        description: Description,
        means: &mut impl Means,
    ) -> Result<Plan> {
        let (mut plan, sizes) = (Plan::default(), element_bytes::<I, O>());
        // The grouped call has no `f32` result for 16-bit inputs.
        let can_group =
            |means: &mut _| sizes[0] == sizes[2] && Means::grouped_call(means) == Some(true);
        let mut large: SmallVec<[Group; 1]> = match description {
            Description::Nothing => return Ok(plan),
            Description::Uniform(group) => {
                let folded = fold::even(&group);
                if let Some(launch) = self.whole::<I, O>(&group, folded.is_some(), means) {
                    plan.take(smallvec![launch], group);
                    return Ok(plan);
                }
                let runs = match &group.places {
                    Places::Listed(list) => fold::runs(&group.shape, list, sizes),
                    Places::Even { .. } => None,
                };
                let (count, unfolded) = (group.places.count(), || vec![group.clone()]);
                match runs {
                    Some(runs) => {
                        fewer_calls(&runs, count, unfolded, sizes, || can_group(means)).into()
                    }
                    None => smallvec![folded.unwrap_or(group)],
                }
            }
            Description::Mixed(products) => {
                let large = self.keep_small(products, &mut plan, means);
                let (folded, unfolded) = (fold::neighbours(&large, sizes), || {
                    group::by_shape(&large, sizes)
                });
                fewer_calls(&folded, large.len(), unfolded, sizes, || can_group(means)).into()
            }
        };

        if let [group] = &large[..]
            && let Some(launches) = self.in_slabs(group, means)
        {
            plan.take(launches, large.remove(0));
            return Ok(plan);
        }
        let earns_a_call = |group: &mut Group| {
            let count = group.places.count();
            group.shape.mnk[2] == 0 || limits::earns_a_call(&group.shape, count, self.input)
        };
        if large.len() > 2 && can_group(means) {
            plan.together = large.into_vec();
            plan.alone = plan.together.extract_if(.., earns_a_call).collect();
            if plan.together.len() <= 2 {
                plan.alone.extend(plan.together.drain(..));
            }
            plan.together
                .iter_mut()
                .for_each(|group| _ = group.places.make_list(sizes));
        } else {
            plan.alone = large;
        }
        self.repack::<I, O>(&mut plan, means)?;
        plan.together.iter_mut().for_each(make_row_major);
        Ok(plan)
    }

    fn batch(&self, group: &Group) -> Batch {
        Batch {
            input: self.input,
            shape: group.shape,
            spacing: match group.places {
                Places::Even { first, steps, .. } => Spacing::Even { first, steps },
                Places::Listed(ref list) => Spacing::Listed {
                    bits: group::bits(list),
                },
            },
            count: group.places.count() as u64,
            scaling: self.scaling,
        }
    }

    /// A launch of the uniform kernel, if it is the fastest route or the only direct one.
    fn whole<I: Element, O: Output<I>>(
        &self,
        group: &Group,
        folds: bool,
        means: &mut impl Means,
    ) -> Option<Geometry> {
        let batch = self.batch(group);
        if !batch.may_fit() {
            return None;
        }
        let is_best = limits::uniform_wins(&batch, self.gpu, self.tf32, folds)
            || Obstacles::of::<I, O>(group).is_ok_and(|it| it.any().contains(&true))
            || means.grouped_call().is_none();
        let geometry = is_best.then(|| batch.geometry(self.gpu))??;
        means
            .load(Kind::Uniform(self.input))
            .ok()
            .map(|()| geometry)
    }

    /// Gives the mixed kernel those of `products` that suit it, and returns the others.
    fn keep_small(
        &self,
        mut products: Vec<Product>,
        plan: &mut Plan,
        means: &mut impl Means,
    ) -> Vec<Product> {
        if !products.iter().any(limits::mixed_wins) || means.load(Kind::Mixed(self.input)).is_err()
        {
            return products;
        }
        let mut large = Vec::new();
        products.retain_mut(|product| {
            if !limits::mixed_wins(product) {
                large.push(*product);
                return false;
            }
            // Neighbouring threads should write neighbouring elements.
            if product.shape.strides[2][1] != 1 {
                *product = product.transpose();
            }
            plan.mixed_threads = plan.mixed_threads.max(product.threads());
            true
        });
        plan.mixed = products;
        large
    }

    fn in_slabs(&self, group: &Group, means: &mut impl Means) -> Option<SmallVec<[Geometry; 2]>> {
        let batch = Some(self.batch(group)).filter(|batch| limits::slabs_win(batch, self.gpu))?;
        let (whole, rest) = batch.slabs(self.gpu)?;
        means.load(Kind::Uniform(self.input)).ok()?;
        Some([whole].into_iter().chain(rest).collect())
    }

    /// Leaves only operands that cuBLAS can take.
    fn repack<I: Element, O: Output<I>>(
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

impl Plan {
    /// Drops the groups that have given up their products as `singles`, each of which gets a call.
    pub(super) fn replace_emptied(&mut self, singles: Vec<Group>) {
        self.alone.retain(|group| group.places.count() > 0);
        self.together.retain(|group| group.places.count() > 0);
        self.alone.extend(singles);
    }

    /// Gives `group` to the uniform kernel.
    fn take(&mut self, launches: SmallVec<[Geometry; 2]>, group: Group) {
        self.uniform = launches;
        if let Places::Listed(list) = group.places {
            self.listed = list;
        }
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

/// Which operands of a group cuBLAS cannot take, and why.
struct Obstacles {
    strides: [bool; 3],
    alignment: [bool; 3],
}

impl Obstacles {
    fn of<I: Element, O: Output<I>>(group: &Group) -> Result<Self> {
        let shape = GemmShape::<I, O>::from_strides(group.shape.mnk, group.shape.strides)?;
        let mut alignment = [false; 3];
        if let Places::Listed(list) = &group.places {
            let (bits, needed) = (group::bits(list), shape.table_alignment());
            let elements = group.shape.elements();
            alignment = from_fn(|i| elements[i] > 0 && bits[i] & (needed[i] - 1) != 0);
        }
        let [a, b, c] = shape.suits_cublas();
        Ok(Self {
            strides: [!a, !b, !c],
            alignment,
        })
    }

    fn any(&self) -> [bool; 3] {
        from_fn(|operand| self.strides[operand] || self.alignment[operand])
    }
}

/// The `folded` form of `count` products by shape, unless that would take more calls.
fn fewer_calls(
    folded: &[Product],
    count: usize,
    unfolded: impl FnOnce() -> Vec<Group>,
    sizes: ElementBytes,
    can_group: impl FnOnce() -> bool,
) -> Vec<Group> {
    let groups = group::by_shape(folded, sizes);
    if folded.len() == count || groups.len() == 1 || folded.len() <= count / 2 && can_group() {
        return groups;
    }
    std::cmp::min_by_key(groups, unfolded(), Vec::len)
}

/// One grouped call needs every C in the same order.
fn make_row_major(Group { shape, places }: &mut Group) {
    let [down, across] = shape.strides[2];
    if let (Places::Listed(list), true) = (places, across != 1 || down < shape.mnk[1]) {
        *shape = shape.transpose();
        list.iter_mut().for_each(|addresses| addresses.swap(0, 1));
    }
}
