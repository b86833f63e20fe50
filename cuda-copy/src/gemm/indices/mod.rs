//! Products whose factors are chosen by indices on the device, which the host never sees.
//!
//! An operation names the indices as read and each operand whole, so fences and graphs need not know which matrices
//! are chosen. Safety is the kernels' job: they check each index as they read it, and give each element of the result one
//! owner. A small kernel first turns the caller's ids or ends into a form that is valid whatever they hold, in scratch memory.

mod indexed;
mod routed;

use bytemuck::Pod;
use cuda_copy_kernels::gemm::{Geometry, Kind, Operands, Scaling, Shape};

use super::describe::check_alignment;
use super::run::launch_of;
use super::{input_of, parts_of};
use crate::buffer::{Layout, Spacing};
use crate::fence::Mode;
use crate::launch::kernels;
use crate::support::invalid;
use crate::{Fence, GemmElement, Matrices, MatricesMut, Operation, Output, Result};

/// The most rows of y, and the most matrices of C.
const MOST_RESULTS: usize = 1 << 28;
/// The most of any other count, size or stride.
const MOST: usize = i32::MAX as usize;

/// `count`, if it is at most `most`.
fn limited(count: usize, most: usize, what: &str) -> Result<u32> {
    match count <= most {
        true => Ok(count as u32),
        false => Err(invalid!("a call takes at most {most} {what}, not {count}")),
    }
}

/// Three operands, each with the name that errors give it.
struct Factors<'a, I, O> {
    names: [&'static str; 3],
    a: Matrices<'a, I>,
    b: Matrices<'a, I>,
    c: MatricesMut<'a, O>,
}

impl<'a, I: GemmElement, O: Output<I>> Factors<'a, I, O> {
    fn layouts(&self) -> [Layout; 3] {
        [self.a.layout, self.b.layout, self.c.0.layout]
    }

    /// Fails unless the columns of A and of C fit B.
    fn check_columns(&self) -> Result<()> {
        let ([a, b, c], [left, right, result]) = (self.layouts(), self.names);
        let (rows, cols) = (b.rows, b.cols);
        if a.cols != rows {
            let (m, k) = (a.rows, a.cols);
            return Err(invalid!(
                "{right} is {rows}×{cols}, but {left} is {m}×{k}: it needs {k} rows"
            ));
        }
        if c.cols != cols {
            let (m, n) = (c.rows, c.cols);
            return Err(invalid!(
                "{result} is {m}×{n}, but {right} is {rows}×{cols}: it needs {cols} columns"
            ));
        }
        Ok(())
    }

    /// Names the operands in `operation`. Their shapes must fit together, and C must not be empty.
    ///
    /// Fails if a size, a stride or a count is too large, if an operand has two levels, or if a matrix is misaligned or on
    /// another device.
    fn name_in(
        self,
        operation: &mut Operation<'a>,
        [alpha, beta]: [I::Scalar; 2],
    ) -> Result<Operands> {
        let (layouts, [alpha, beta]) = (self.layouts(), [parts_of(alpha), parts_of(beta)]);
        let Self {
            names,
            a,
            b,
            c: MatricesMut(c),
        } = self;
        let steps = [a.step()?, b.step()?, c.step()?].map(|step| step as u64);
        let conjugates = (a.conjugated | b.conjugated << 1) as u32;
        let (mut strides, mut counts) = ([[0; 2]; 3], [0; 3]);
        for (operand, count) in [a.len(), b.len(), c.len()].into_iter().enumerate() {
            let (name, Layout { rows, cols, .. }) = (names[operand], layouts[operand]);
            let (down, across) = layouts[operand].plain_strides();
            if rows | cols | down | across > MOST {
                return Err(invalid!(
                    "{name} is {rows}×{cols} with strides ({down}, {across}), but each can be at most {MOST}"
                ));
            }
            strides[operand] = [down as u32, across as u32];
            counts[operand] = limited(count, MOST, "matrices in an operand")?;
        }
        let addresses = [
            operation.pool(names[0], a, Mode::Read)?,
            operation.pool(names[1], b, Mode::Read)?,
            operation.pool(names[2], c, Mode::Write)?,
        ];
        check_alignment::<I>(addresses)?;
        if beta != Scaling::ZERO {
            operation.read_destinations();
        }
        // An infinite alpha times an empty sum is still nothing.
        let (k, alpha) = match (layouts[0].cols, alpha) {
            (0, _) | (_, Scaling::ZERO) => (0, Scaling::ZERO),
            both => both,
        };
        let mnk = [layouts[2].rows, layouts[2].cols, k].map(|size| size as u32);
        Ok(Operands {
            input: input_of::<I>(),
            shape: Shape {
                mnk,
                strides,
                conjugates,
            },
            addresses,
            steps,
            counts,
            scaling: Scaling::new(alpha, beta, size_of::<O>() as u32),
        })
    }
}

impl<'a> Operation<'a> {
    /// Names all of `matrices`, and returns the address of the first, or 0 if there is none.
    fn pool<T: Pod>(
        &mut self,
        name: &str,
        mut matrices: Matrices<'a, T>,
        mode: Mode,
    ) -> Result<u64> {
        let spacing = Spacing::flat(matrices.len(), matrices.step()?);
        (matrices.next()).map_or(Ok(0), |first| self.matrices(name, first, spacing, mode))
    }

    /// Enqueues the launches that prepare the indices, and then the one that multiplies, unless it has too many blocks.
    ///
    /// # Safety
    ///
    /// Each kind must come with launches of its own kernel. This must name all that they touch, and as written all that
    /// they write, which no other operand may overlap.
    unsafe fn submit_with_indices<P: Pod, Q: Pod>(
        self,
        preparation: Option<(Kind, impl Iterator<Item = Geometry<P>>)>,
        (kind, product): (Kind, Option<Geometry<Q>>),
    ) -> Result<Fence> {
        let product =
            product.ok_or_else(|| invalid!("the result is too large for one launch: split it"))?;
        crate::support::event!(DEBUG, kernel = ?kind, "route of products with indices");
        let load = |kind| kernels::product(self.stream().device(), kind);
        let preparation = preparation.map(|(kind, launches)| load(kind).map(|it| (it, launches)));
        let (preparation, kernel) = (preparation.transpose()?, load(kind)?);
        self.submit_ours(|submission| {
            if let Some((kernel, launches)) = preparation {
                for geometry in launches {
                    // SAFETY: the caller's terms.
                    unsafe { submission.launch(&launch_of(&kernel, &geometry)) }?;
                }
            }
            // SAFETY: the caller's terms. All that prepares the indices has been enqueued, so whatever they hold,
            // the kernel stays within the operands.
            unsafe { submission.launch(&launch_of(&kernel, &product)) }
        })
    }
}
