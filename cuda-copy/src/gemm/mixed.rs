//! Choosing the routes for products of many shapes.

use cuda_copy_kernels::gemm::{Kind, MOST_THREADS, Product};

use super::estimate::mixed_steps;
use super::group::{self, ElementBytes, Group};
use super::plan::{Entries, Groups, Means, Plan, Planner};
use super::{cut, element_bytes, fold, tables};
use crate::{GemmElement, Output, Result};

/// A block of the mixed kernel with so many steps takes no longer than a launch of another kernel.
const LAUNCH_STEPS: u64 = 36;
/// The same for cuBLAS's grouped call.
const CALL_STEPS: u64 = 132;
/// So many small products cost the panel kernel less than a second launch and its table would.
const FEW_SMALL: usize = 2048;

impl Planner {
    /// Returns the groups that are left to cuBLAS.
    pub(super) fn many_shapes<I: GemmElement, O: Output<I>>(
        &self,
        mut products: Vec<Product>,
        plan: &mut Plan,
        means: &mut impl Means,
    ) -> Result<Groups> {
        let (sizes, has_panels) = (element_bytes::<I, O>(), self.card.gpu.has_panels());
        let most = if has_panels { LAUNCH_STEPS } else { CALL_STEPS };
        let small = products.iter().filter(|it| mixed_steps(it) <= most).count();
        if !has_panels || small == products.len() || small > FEW_SMALL {
            self.keep_small(&mut products, most, plan, means);
        }
        if products.is_empty() {
            return Ok(Groups::new());
        }
        let count = products.len();
        match fold::neighbours(&products, sizes) {
            Some(folded) => {
                let unfolded = || group::by_shape(&products, sizes);
                self.large_shapes(folded, count, unfolded, sizes, plan, means)
            }
            None => self.large_shapes(products, count, Vec::new, sizes, plan, means),
        }
    }

    /// Gives `products` to the panel kernel, or else the small ones to the mixed kernel and the others to cuBLAS.
    /// If `count` products were folded into these, `unfolded` gives those by shape.
    pub(super) fn large_shapes(
        &self,
        mut products: Vec<Product>,
        count: usize,
        unfolded: impl FnOnce() -> Vec<Group>,
        sizes: ElementBytes,
        plan: &mut Plan,
        means: &mut impl Means,
    ) -> Result<Groups> {
        if let Some(survey) = self.survey(&products)
            && let Some((time, geometry)) =
                cut::fastest(&self.card, &survey.work, &survey.batch, true)
        {
            let (shapes, may_group) = (products.len(), self.suits_grouped_call());
            let theirs =
                (self.card).many_shapes(&survey.work, shapes, survey.starts, self.tf32, may_group);
            if time <= theirs + tables::UPLOAD || means.grouped_call().is_none() {
                let unsliced = || cut::fastest(&self.card, &survey.work, &survey.batch, false);
                plan.ours = self.supply(geometry, unsliced, means)?;
            }
            if plan.ours.is_some() {
                if survey.is_transposed {
                    products.iter_mut().for_each(|it| *it = it.transpose());
                }
                plan.entries = Entries::Products(products);
                return Ok(Groups::new());
            }
        }
        let folded = products.len();
        self.keep_small(&mut products, CALL_STEPS, plan, means);
        let groups = group::by_shape(&products, sizes);
        // Folding is no gain if it makes more calls.
        let can_unfold = folded < count && products.len() == folded;
        if !can_unfold || groups.len() == 1 || folded <= count / 2 && self.can_group(means) {
            return Ok(groups.into());
        }
        Ok(std::cmp::min_by_key(groups, unfolded(), Vec::len).into())
    }

    /// Moves to the mixed kernel those of `products` that take it at most so many steps.
    fn keep_small(
        &self,
        products: &mut Vec<Product>,
        most_steps: u64,
        plan: &mut Plan,
        means: &mut impl Means,
    ) {
        let is_small = |product: &Product| mixed_steps(product) <= most_steps;
        if !products.iter().any(is_small) || means.load(Kind::Mixed(self.input)).is_err() {
            return;
        }
        let mut small = std::mem::take(products);
        small.retain_mut(|product| {
            if !is_small(product) {
                products.push(*product);
                return false;
            }
            // Neighbouring threads should write neighbouring elements.
            if product.shape.strides[2][1] != 1 {
                *product = product.transpose();
            }
            plan.mixed_threads = product.threads().clamp(plan.mixed_threads, MOST_THREADS);
            true
        });
        small.append(&mut plan.mixed);
        plan.mixed = small;
    }
}
