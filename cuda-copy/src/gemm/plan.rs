//! Choosing the routes for a batch: of those that can be had, the one with the least estimate. There are no
//! driver calls here.

use bytemuck::cast_slice;
use cuda_copy_kernels::gemm::{
    Geometry, Input, Kind, PanelGeometry, Product, Scaling, Shape, Tables, Uniform,
};
use smallvec::{SmallVec, smallvec};

use super::estimate::Card;
use super::group::{self, Description, Group, List, Places};
use super::repack::Repacking;
use super::survey::Survey;
use super::{element_bytes, fold, tables};
use crate::{ErrorKind, GemmElement, Output, Result};

/// Such products never load cuBLAS, which waits for the whole device.
#[inline]
pub(super) fn is_tiny(shape: &Shape) -> bool {
    shape.mnk.iter().all(|&side| side <= 32)
}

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
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Planner {
    pub(super) input: Input,
    pub(super) scaling: Scaling,
    pub(super) tf32: bool,
    pub(super) card: Card,
}

/// A kernel of ours that takes all products of a batch, or all but the small ones.
#[derive(Clone, Copy, Debug)]
#[expect(
    clippy::large_enum_variant,
    reason = "a box would cost each call an allocation"
)]
pub(super) enum Ours {
    Uniform(Geometry<Uniform>),
    Panels(PanelGeometry),
}

impl Ours {
    pub(super) fn kind(&self, input: Input) -> Kind {
        match self {
            Self::Uniform(_) => Kind::Uniform(input),
            Self::Panels(geometry) => Kind::Panels(input, geometry.tile),
        }
    }
}

/// Its table.
#[derive(Debug, Default)]
pub(super) enum Entries {
    #[default]
    None,
    Addresses(List),
    Products(Vec<Product>),
}

impl Entries {
    pub(super) fn words(&self) -> &[u64] {
        match self {
            Self::None => &[],
            Self::Addresses(list) => cast_slice(list),
            Self::Products(products) => cast_slice(products),
        }
    }
}

/// All the work of one operation. Its parts write different matrices.
#[derive(Debug, Default)]
pub(super) struct Plan {
    pub(super) ours: Option<Ours>,
    pub(super) entries: Entries,
    /// The mixed kernel's table, and the most threads that a product there has work for.
    pub(super) mixed: Vec<Product>,
    pub(super) mixed_threads: u32,
    pub(super) repacking: Repacking,
    /// The launch that writes the tables of a nested group.
    pub(super) listing: Option<Geometry<Tables>>,
    /// Each takes a strided cuBLAS call if it is even, and one over tables if not.
    pub(super) alone: SmallVec<[Group; 1]>,
    /// Listed groups that share cuBLAS's grouped call.
    pub(super) together: Vec<Group>,
}

/// The groups that are left to cuBLAS.
pub(super) type Groups = SmallVec<[Group; 1]>;

impl Planner {
    /// Fails if an operand must be repacked and cannot be, or if the device fails to give scratch memory.
    pub(super) fn plan<I: GemmElement, O: Output<I>>(
        &self,
        description: Description,
        means: &mut impl Means,
    ) -> Result<Plan> {
        let (mut plan, sizes) = (Plan::default(), element_bytes::<I, O>());
        let large = match description {
            Description::Nothing => Groups::new(),
            Description::Uniform(group) => self.one_shape::<I, O>(group, &mut plan, means)?,
            Description::Mixed(products) => self.many_shapes::<I, O>(products, &mut plan, means)?,
        };
        if large.len() > 2 && self.can_group(means) {
            let earns_a_call = |group: &mut Group| {
                group.shape.mnk[2] == 0 || self.card.earns_a_call(&self.work(group))
            };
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
        plan.unnest::<I, O>(means)?;
        self.repack::<I, O>(&mut plan, means)?;
        plan.together.iter_mut().for_each(make_row_major);
        Ok(plan)
    }

    /// Products that share an operand are folded for every route but the uniform kernel, which keeps one copy
    /// of that operand anyway.
    fn one_shape<I: GemmElement, O: Output<I>>(
        &self,
        group: Group,
        plan: &mut Plan,
        means: &mut impl Means,
    ) -> Result<Groups> {
        let sizes = element_bytes::<I, O>();
        let mut routes = self.routes::<I, O>(&group)?;
        let mut uniform = routes.uniform.take();
        let mut take_uniform = |limit: f32, means: &mut _| {
            let (_, geometry) = uniform.take_if(|(time, _)| *time <= limit)?;
            Means::load(means, Kind::Uniform(self.input)).ok()?;
            Some(Ours::Uniform(geometry))
        };
        let is_tiny = is_tiny(&group.shape);
        let folded = match &group.places {
            Places::Even { .. } => fold::even(&group),
            Places::Nested { .. } => fold::nested(&group),
            Places::Listed(list) => match fold::runs(&group.shape, list, sizes) {
                Some(runs) if runs.iter().any(|it| it.shape != runs[0].shape) => {
                    let survey = if is_tiny { None } else { self.survey(&runs) };
                    let least = |it: Survey| self.card.least(&it.work) + tables::UPLOAD;
                    if let Some(ours) = take_uniform(survey.map_or(f32::MAX, least), means) {
                        return Ok(plan.take(ours, group));
                    }
                    let (count, unfolded) = (list.len(), || vec![group.clone()]);
                    return self.large_shapes(runs, count, unfolded, sizes, plan, means);
                }
                runs => runs.and_then(|runs| group::by_shape(&runs, sizes).pop()),
            },
        };
        if let Some(folded) = &folded {
            routes = self.routes::<I, O>(folded)?;
        }

        // Ours go first if they are faster than cuBLAS, and then in any case if there is none.
        for limit in [if is_tiny { f32::MAX } else { routes.cublas }, f32::MAX] {
            let panels = routes.panels.take_if(|(time, _)| *time <= limit);
            if let Some(ours) = take_uniform(panels.map_or(limit, |(time, _)| time), means) {
                return Ok(plan.take(ours, group));
            }
            let unsliced = || self.panels(folded.as_ref().unwrap_or(&group), false);
            if let Some((_, geometry)) = panels
                && let Some(ours) = self.supply(geometry, unsliced, means)?
            {
                return Ok(plan.take(ours, folded.unwrap_or(group)));
            }
            if let Some(ours) = take_uniform(limit, means) {
                return Ok(plan.take(ours, group));
            }
            if means.grouped_call().is_some() {
                break;
            }
        }
        Ok(smallvec![folded.unwrap_or(group)])
    }

    /// The grouped call has no complex types, and no `f32` result for 16-bit inputs. From Hopper on it may round a
    /// product to 16 bits before it adds C with a beta of 1, and it takes no scalars on the device to prevent that.
    pub(super) fn suits_grouped_call(&self) -> bool {
        let Scaling { beta, c_bytes, .. } = self.scaling;
        let rounds_early = c_bytes == 2 && beta == Scaling::ONE && self.card.gpu.major >= 9;
        self.input.bytes() == c_bytes && !self.input.is_complex() && !rounds_early
    }

    pub(super) fn can_group(&self, means: &mut impl Means) -> bool {
        self.suits_grouped_call() && means.grouped_call() == Some(true)
    }

    /// Gets the kernel and the scratch memory for `geometry`. With no room for that, it takes `unsliced`.
    pub(super) fn supply(
        &self,
        mut geometry: PanelGeometry,
        unsliced: impl FnOnce() -> Option<(f32, PanelGeometry)>,
        means: &mut impl Means,
    ) -> Result<Option<Ours>> {
        let kind = |geometry: &PanelGeometry| Kind::Panels(self.input, geometry.tile);
        if means.load(kind(&geometry)).is_err() {
            return Ok(None);
        }
        if let sums @ 1.. = geometry.partial_sums() {
            match means.scratch(sums.saturating_mul(self.input.sum_bytes().into())) {
                Ok(address) => geometry.parameter.partials = address,
                Err(error) if error.kind() != ErrorKind::OutOfMemory => return Err(error),
                Err(_) => {
                    let whole = unsliced().filter(|(_, it)| means.load(kind(it)).is_ok());
                    return Ok(whole.map(|(_, it)| Ours::Panels(it)));
                }
            }
        }
        Ok(Some(Ours::Panels(geometry)))
    }
}

impl Plan {
    /// Drops the groups that have given up their products as `singles`, each of which gets a call.
    pub(super) fn replace_emptied(&mut self, singles: Vec<Group>) {
        self.alone.retain(|group| group.places.count() > 0);
        self.together.retain(|group| group.places.count() > 0);
        self.alone.extend(singles);
    }

    /// Gives all of `group` to a kernel of ours, which leaves nothing.
    fn take(&mut self, ours: Ours, group: Group) -> Groups {
        self.ours = Some(ours);
        if let Places::Listed(list) = group.places {
            self.entries = Entries::Addresses(list);
        }
        Groups::new()
    }
}

/// One grouped call needs every C in the same order.
fn make_row_major(Group { shape, places }: &mut Group) {
    let [down, across] = shape.strides[2];
    if let (Places::Listed(list), true) = (places, across != 1 || down < shape.mnk[1]) {
        *shape = shape.transpose();
        list.iter_mut().for_each(|addresses| addresses.swap(0, 1));
    }
}
