//! The routes for products of one shape, each with its estimate.
//!
//! Working them out takes longer than a launch, and programs repeat a few shapes. So each thread remembers its
//! latest. They depend on no address but for its alignment, so that changes no plan.

use std::cell::RefCell;
use std::hash::BuildHasher;

use cuda_copy_kernels::gemm::{
    Batch, Geometry, Levels, Listing, PanelBatch, PanelGeometry, Product, Scaling, Shape, Spacing,
    Uniform,
};
use rustc_hash::FxBuildHasher;

use super::cublas::{GemmShape, Sizes};
use super::estimate::Work;
use super::group::{Addresses, Group, Places};
use super::plan::{Planner, is_tiny};
use super::{cut, element_bytes, tables};
use crate::{GemmElement, Output, Result};

/// No route depends on more alignment.
const ALIGNMENT: u64 = 16;
/// The shapes that a thread remembers, in sets of `WAYS`.
const SETS: usize = 32;
const WAYS: usize = 4;

/// The microseconds of each route, and the launches of ours.
#[derive(Clone, Copy)]
pub(super) struct Routes {
    pub(super) uniform: Option<(f32, Geometry<Uniform>)>,
    pub(super) panels: Option<(f32, PanelGeometry)>,
    pub(super) cublas: f32,
    /// The sizes for cuBLAS, if that is the fastest and takes the strides as they are. A lone product needs no more.
    plain_call: Option<Sizes>,
}

/// All that the routes depend on.
#[derive(Clone, Copy, PartialEq)]
struct Question {
    /// With an alpha and a beta of 1, or a beta of 0.
    planner: Planner,
    shape: Shape,
    /// With its addresses modulo the alignment.
    spacing: Spacing,
    levels: Levels,
}

thread_local! {
    /// The newest of each set is its first.
    static REMEMBERED: RefCell<[Vec<(Question, Routes)>; SETS]> = const { RefCell::new([const { Vec::new() }; SETS]) };
}

/// Shows `look` the routes, which are too large to copy for nothing.
#[inline]
fn remembered<T>(
    question: &Question,
    answer: impl Fn() -> Result<Routes>,
    look: impl Fn(&Routes) -> T,
) -> Result<T> {
    let hash = FxBuildHasher.hash_one((question.shape.mnk, question.levels.counts[1]));
    let look_up = |sets: &RefCell<[Vec<(Question, Routes)>; SETS]>| {
        let set = &mut sets.borrow_mut()[hash as usize % SETS];
        if let Some((_, routes)) = set.iter().find(|(asked, _)| asked == question) {
            return Ok(look(routes));
        }
        let routes = answer()?;
        set.truncate(WAYS - 1);
        set.insert(0, (*question, routes));
        Ok(look(&routes))
    };
    // A thread that is ending remembers nothing.
    (REMEMBERED.try_with(look_up)).unwrap_or_else(|_| answer().map(|routes| look(&routes)))
}

impl Planner {
    pub(super) fn work(&self, group: &Group) -> Work {
        let (count, levels) = (group.places.count() as f32, group.places.levels().1);
        let matrices = match group.places {
            Places::Listed(_) => [count; 3],
            _ => [0, 1, 2].map(|it| levels.matrices(it) as f32),
        };
        Work::new(self.input, &group.shape, count, matrices, &self.scaling)
    }

    #[inline]
    fn look_at_routes<I: GemmElement, O: Output<I>, T>(
        &self,
        group: &Group,
        look: impl Fn(&Routes) -> T,
    ) -> Result<T> {
        let low = |addresses: Addresses| addresses.map(|it| it % ALIGNMENT);
        let (first, levels) = group.places.levels();
        let spacing = match group.places {
            Places::Listed(_) => Spacing::Listed {
                bits: low(group.places.bits(element_bytes::<I, O>())),
            },
            _ => Spacing::Even { first: low(first) },
        };
        let scaling = Scaling::real(1.0, self.scaling.reads_c.into(), self.scaling.c_bytes);
        let question = Question {
            planner: Self { scaling, ..*self },
            shape: group.shape,
            spacing,
            levels,
        };
        remembered(&question, || self.answer::<I, O>(&question, group), look)
    }

    #[cold]
    fn answer<I: GemmElement, O: Output<I>>(
        &self,
        question: &Question,
        group: &Group,
    ) -> Result<Routes> {
        let work = self.work(group);
        let (uniform, cublas) = (
            self.uniform(question, &work),
            self.cublas::<I, O>(group, &work)?,
        );
        // No other kernel could gain enough to pay for its estimate.
        let is_settled = uniform.is_some_and(|(time, _)| time <= 1.1 * self.card.least(&work));
        let panels = (!is_settled).then(|| self.panels(group, true)).flatten();
        let shape = GemmShape::<I, O>::of(&group.shape)?;
        let is_plain_call = uniform.is_none_or(|(time, _)| time > cublas)
            && panels.is_none_or(|(time, _)| time > cublas)
            && shape.suits_cublas() == [true; 3];
        Ok(Routes {
            uniform,
            panels,
            cublas,
            plain_call: is_plain_call.then(|| shape.sizes()).transpose()?,
        })
    }

    /// The sizes and addresses of a lone product, if its plan would be one call of cuBLAS and nothing else.
    #[inline]
    pub(super) fn plain_call<I: GemmElement, O: Output<I>>(
        &self,
        group: &Group,
    ) -> Result<Option<(Sizes, Addresses)>> {
        match group.places {
            Places::Even {
                first, count: 1, ..
            } if !is_tiny(&group.shape) => {
                let sizes = self.look_at_routes::<I, O, _>(group, |it| it.plain_call)?;
                Ok(sizes.map(|sizes| (sizes, first)))
            }
            _ => Ok(None),
        }
    }

    pub(super) fn routes<I: GemmElement, O: Output<I>>(&self, group: &Group) -> Result<Routes> {
        let mut routes = self.look_at_routes::<I, O, _>(group, |it| *it)?;
        let first = group.places.levels().0;
        if let Some((_, Geometry { parameter, .. })) = &mut routes.uniform {
            parameter.scaling = self.scaling;
            // An infinite alpha times an empty sum is still nothing.
            if parameter.mnk[2] == 0 {
                parameter.scaling.alpha = Scaling::ZERO;
            }
            for operand in &mut parameter.operands {
                operand.address = first[usize::from(operand.entry)];
            }
        }
        if let Some((_, PanelGeometry { parameter, .. })) = &mut routes.panels {
            parameter.scaling = self.scaling;
            parameter.first.addresses = upright(Product::new(group.shape, first)).addresses;
        }
        Ok(routes)
    }

    fn uniform(&self, question: &Question, work: &Work) -> Option<(f32, Geometry<Uniform>)> {
        let batch = Batch {
            input: self.input,
            shape: question.shape,
            spacing: question.spacing,
            levels: question.levels,
            scaling: question.planner.scaling,
        };
        let geometry = batch.geometry(self.card.gpu)?;
        let words = 3 * question.levels.count() as usize * geometry.parameter.listed as usize;
        let time = self.card.uniform(work, &geometry) + tables::time(words, true);
        Some((time, geometry))
    }

    /// The panel kernel's fastest launch, if the card has that kernel and each operand has lines. With
    /// `may_slice`, it may need scratch memory.
    pub(super) fn panels(&self, group: &Group, may_slice: bool) -> Option<(f32, PanelGeometry)> {
        let is_transposed = group.shape.mnk[0] < group.shape.mnk[1];
        let (first, levels) = group.places.levels();
        let (first, listing) = match &group.places {
            // The kernel takes the addresses from its table, and the estimate wants only their alignment.
            listed @ Places::Listed(_) if is_transposed => {
                (listed.bits([0; 3]), Listing::SwappedAddresses)
            }
            listed @ Places::Listed(_) => (listed.bits([0; 3]), Listing::Addresses),
            _ => (first, Listing::Even),
        };
        let first = upright(Product::new(group.shape, first));
        let [a, b, c] = [0, 1, 2].map(|operand| first.shape.line_axis(operand));
        let batch = PanelBatch {
            input: self.input,
            scaling: self.scaling,
            first,
            inner: [a?, b?, c?],
            listing,
            levels: if is_transposed {
                levels.transpose()
            } else {
                levels
            },
        };
        let work = Work {
            mnk: first.shape.mnk,
            ..self.work(group)
        };
        cut::fastest(&self.card, &work, &batch, may_slice)
    }
}

/// `product` or its transpose, whichever has m as the longer side. The panel kernel's tiles are tall.
fn upright(product: Product) -> Product {
    match product.shape.mnk[0] < product.shape.mnk[1] {
        true => product.transpose(),
        false => product,
    }
}
