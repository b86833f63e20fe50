//! Products of matrices from anywhere: describe the batch, plan its routes, and run them.
//!
//! 1. Describe. `Matrices` is recognised by its type, and gives its spacing, in one level or two. Any other iterator
//!    is walked.
//! 2. Plan. That makes no driver call and times nothing, but goes by [estimates](estimate), so the same
//!    call gets the same plan. First it folds products that share an operand, with the others end to end, into one.
//!    A lone product whose shape is remembered to be one plain call of cuBLAS goes straight to that.
//! 3. Run, as one operation whatever the routes. A route changes the driver call and never the memory
//!    named, so a strided call may span several allocations.
//!
//! | Route | Takes | Usually wins for |
//! |---|---|---|
//! | the uniform kernel | one shape that fits in shared memory, with any strides | products of up to a few KiB |
//! | the mixed kernel | many shapes, with a block for each | sides up to 32 |
//! | the panel kernel | one shape or many, of any size, where each matrix has a stride of 1; from compute capability 8.0 | long sums, tall products, few rows times a large matrix, and odd sizes |
//! | cuBLAS | a strided call for an even batch, one over pointer tables for a list or for [two levels](nested), and the grouped call for many shapes. A shape with much work gets a call of its own, as each does before CUDA 12.5, for complex types, or for an `f32` result of 16-bit inputs | products that are large both ways |
//! | the same, with the repacking kernel | strides, a conjugate or an alignment that cuBLAS cannot take. They are copied to scratch memory, and C back again | what no kernel of ours takes |
//!
//! The uniform and the panel kernel copy matrices into shared memory as they are, up to 16 bytes at a time, and
//! sum there in tiles: on the tensor cores for 16-bit inputs, and in the panel kernel for `f64` too. Sizes and
//! strides are run-time values, and the host picks the tile, the block and the padding. A block of the uniform kernel
//! takes several whole products. One of the panel kernel takes a part of one C, and its terms in chunks. Where that
//! leaves too few threads or blocks, several share each sum, and their parts are added in a fixed order.
//!
//! Each kernel is a module of its own, loaded on first need. Where one does not load, the next route does its work.
//! Without the repacking kernel or its scratch memory, misaligned products take a call each, and strides
//! that cuBLAS cannot take are an error.
//!
//! Products whose factors are chosen on the device have no plan to make, and kernels of their own: see [`indices`].

mod blas;
mod cublas;
mod cut;
mod describe;
mod estimate;
mod fold;
mod group;
mod indices;
mod mixed;
mod nested;
mod obstacles;
mod operand;
mod plan;
mod repack;
mod respace;
mod routes;
mod run;
mod survey;
mod tables;
#[cfg(test)]
mod tests;
mod walk;

use bytemuck::Zeroable;
use cuda_copy_kernels::gemm::{
    Ends, Gpu, Indexed, Kind, Panels, Routed, Scaling, Sort, Table, Tables, Uniform,
};

pub use self::blas::Blas;
use self::cublas::Product;
pub(crate) use self::cublas::describe_faults;
pub use self::cublas::{Activation, Fusion};
use self::describe::{check_alignments, describe, describe_one, drop_sums};
use self::estimate::Card;
use self::group::{Description, ElementBytes};
use self::plan::Planner;
use self::run::Supplies;
use crate::element::{input_of, parts_of};
use crate::launch::{RawLaunch, kernels};
use crate::{
    Abilities, Fence, GemmElement, LaunchConfig, MatMut, MatRef, Operation, Output, Queue, Result,
    Stream,
};

fn element_bytes<I, O>() -> ElementBytes {
    [size_of::<I>(), size_of::<I>(), size_of::<O>()].map(|size| size as u64)
}

fn gpu_of(abilities: &Abilities) -> Gpu {
    Gpu {
        major: abilities.compute_capability.0,
        multiprocessors: abilities.multiprocessors,
        shared_bytes: abilities.launches.shared_memory,
    }
}

/// Loads each product kernel and launches it once: some drivers load code only then. Products do without
/// one that can never load, and `diagnose` says why. Any other failure is returned, since the next product would try again.
pub(crate) fn warm_up(stream: &Stream) -> Result<()> {
    let (uniform, scaling, table) = (Uniform::zeroed(), Scaling::zeroed(), Table::at(0));
    let (panels, sort, routed) = (Panels::zeroed(), Sort::zeroed(), Routed::zeroed());
    let (ends, indexed, tables) = (Ends::zeroed(), Indexed::zeroed(), Tables::zeroed());
    let mut loaded = Vec::new();
    for (kind, outcome) in kernels::all_products(stream.device()) {
        loaded.extend(kernels::unless_refused(outcome)?.map(|kernel| (kind, kernel)));
    }
    let fence = stream.operation().submit(|submission| {
        loaded.iter().try_for_each(|(kind, kernel)| {
            let launch = RawLaunch::new(kernel, LaunchConfig::new(1, 32));
            let launch = match kind {
                Kind::Uniform(_) => launch.parameter(&uniform).parameter(&table),
                Kind::Panels(..) => launch.parameter(&panels).parameter(&table),
                Kind::Mixed(_) => launch.parameter(&scaling).parameter(&table),
                Kind::Repack => launch.parameter(&table),
                Kind::Tables => launch.parameter(&tables),
                Kind::Sort => launch.parameter(&sort),
                Kind::Routed(..) => launch.parameter(&routed),
                Kind::Ends => launch.parameter(&ends),
                Kind::Indexed(..) => launch.parameter(&indexed),
            };
            // SAFETY: these are the kernel's parameters, and with all sizes zero it touches nothing.
            unsafe { submission.launch(&launch) }
        })
    });
    fence?.wait()
}

impl Queue {
    /// Enqueues C = alpha × A × B + beta × C. It is [`gemm_batched`](Self::gemm_batched) with one product, and blocks
    /// and fails as that does.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (a, mut c) = (queue.upload(&[1.0_f32, 2.0, 3.0, 4.0])?, queue.alloc::<f32>(4)?);
    /// let a = a.matrix(2, 2)?;
    /// queue.gemm(1.0, a, a.transpose(), 0.0, c.matrix_mut(2, 2)?)?;
    /// assert_eq!(queue.to_vec(&c)?, [5.0, 11.0, 11.0, 25.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "cublasGemmEx", alias = "cublasSgemm", alias = "matmul")]
    pub fn gemm<I: GemmElement, O: Output<I>>(
        &self,
        alpha: I::Scalar,
        a: MatRef<'_, I>,
        b: MatRef<'_, I>,
        beta: I::Scalar,
        c: MatMut<'_, O>,
    ) -> Result<Fence> {
        let mut operation = self.stream().operation();
        let description = describe_one(&mut operation, a, b, c)?;
        // SAFETY: the operation names the three matrices, and C is an exclusive borrow.
        unsafe { self.multiply::<I, O>(operation, description, alpha, beta) }
    }

    /// Enqueues C = alpha × A × B + beta × C for each matrix of C. A and B each give that many
    /// matrices, or exactly one for all to share.
    ///
    /// The matrices may come from any buffers, with any strides and alignments, and shapes may differ
    /// from one product to the next. A batch runs on this crate's own kernels or on cuBLAS, whichever is
    /// estimated to be faster, and as one product where it shares an operand and its layout allows. Sides of
    /// up to 32 need no cuBLAS, or 31 for `Complex<f64>` before compute capability 7.0. A large input with no stride of 1, or whose lines overlap, is copied to scratch
    /// memory, with every repeated row and column written out. So is such a large C, and a large conjugate
    /// whose lines run as those of C do, since cuBLAS conjugates only what it transposes.
    ///
    /// If each operand is a [`Matrices`](crate::Matrices) or one matrix, the host's time does not
    /// grow with the batch. Those of [two levels](crate::Matrices::with_strides) must then have equally long inner
    /// batches, and if they are large and cuBLAS cannot take them by pointer tables, they take a call for each index of the
    /// shorter level. Anything else is walked.
    ///
    /// 16-bit floats are summed in `f32`, and complex numbers never as TF32. With a beta of zero C is not read, with an alpha of zero A and B do not
    /// count, and what lies between the lines of C is never written. The same
    /// call, with the same options, spacing and alignment, gives the same bits every time and on any
    /// queue. With another cuBLAS, or if its usual route lacks memory or a kernel, it may add in another order.
    ///
    /// Does not block, apart from the first use of each of our kernels, which
    /// [`warm_up`](Self::warm_up) pays for, and cuBLAS's [first-use costs](crate::Blas). Fails,
    /// before any product is enqueued, if the counts or shapes do not fit together, if a size or stride
    /// is past `i32::MAX`, if a matrix is on another device, if a complex one does not start at a multiple of its element's size, if the batch needs cuBLAS or a kernel
    /// that cannot be loaded, or if there is no room for the scratch that its strides or a fault of cuBLAS need.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (rows, ones) = (queue.upload(&[1.0_f32, 2.0, 3.0, 4.0])?, queue.upload(&[1.0_f32; 2])?);
    /// let mut sums = queue.alloc::<f32>(2)?;
    /// queue.gemm_batched(1.0, rows.matrices(1, 2)?, [ones.matrix(2, 1)?], 0.0, sums.matrices_mut(1, 1)?)?;
    /// assert_eq!(queue.to_vec(&sums)?, [3.0, 7.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(
        alias = "cublasGemmBatchedEx",
        alias = "cublasGemmGroupedBatchedEx",
        alias = "cublasGemmStridedBatchedEx",
        alias = "cublasSgemmBatched",
        alias = "bmm"
    )]
    pub fn gemm_batched<'a, 'b, 'c, I: GemmElement, O: Output<I>>(
        &self,
        alpha: I::Scalar,
        a: impl IntoIterator<Item = MatRef<'a, I>>,
        b: impl IntoIterator<Item = MatRef<'b, I>>,
        beta: I::Scalar,
        c: impl IntoIterator<Item = MatMut<'c, O>>,
    ) -> Result<Fence> {
        let mut operation = self.stream().operation();
        let description = describe(&mut operation, a.into_iter(), b.into_iter(), c.into_iter())?;
        // SAFETY: the operation names the matrices that were described, and those of C are exclusive borrows.
        unsafe { self.multiply::<I, O>(operation, description, alpha, beta) }
    }

    /// # Safety
    ///
    /// `operation` must name the matrices that are described, and no matrix of C may overlap another.
    unsafe fn multiply<I: GemmElement, O: Output<I>>(
        &self,
        mut operation: Operation<'_>,
        mut description: Description,
        alpha: I::Scalar,
        beta: I::Scalar,
    ) -> Result<Fence> {
        check_alignments::<I>(&description)?;
        let (mut alpha, beta) = (parts_of(alpha), parts_of(beta));
        if beta != Scaling::ZERO {
            operation.read_destinations();
        }
        // Several of cuBLAS's kernels read the inputs even with an alpha of zero, and a NaN there would reach C.
        if alpha == Scaling::ZERO {
            drop_sums::<I, O>(&mut description)?;
            alpha = Scaling::ONE;
        }
        let abilities = self.device().abilities();
        let planner = Planner {
            input: input_of::<I>(),
            scaling: Scaling::new(alpha, beta, size_of::<O>() as u32),
            tf32: self.options().tf32,
            card: Card {
                gpu: gpu_of(abilities),
                speeds: abilities.speeds,
            },
        };
        // A model's layers come here, and planning would take as long as the call.
        if let Description::Uniform(group) = &description
            && let Some((sizes, addresses)) = planner.plain_call::<I, O>(group)?
        {
            let mut product = Product::lone::<I, O>(sizes, addresses, [alpha, beta], planner.tf32);
            if let Some(faults) = product.faults_if_one_call(self.device())? {
                crate::support::event!(DEBUG, cublas_calls = 1, "route of a batch of products");
                // SAFETY: the caller's terms.
                return unsafe { product.submit(self, operation, faults) };
            }
        }
        // SAFETY: the caller's terms.
        unsafe { self.plan_and_run::<I, O>(operation, &planner, description, [alpha, beta]) }
    }

    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply).
    #[inline(never)]
    unsafe fn plan_and_run<I: GemmElement, O: Output<I>>(
        &self,
        operation: Operation<'_>,
        planner: &Planner,
        description: Description,
        scalars @ [_, beta]: [[f64; 2]; 2],
    ) -> Result<Fence> {
        let mut supplies = Supplies::new(self);
        let mut plan = planner.plan::<I, O>(description, &mut supplies)?;
        plan.respace::<I, O>(self, beta)?;
        crate::support::event!(
            DEBUG,
            kernel = ?plan.ours.map(|it| it.kind(planner.input)),
            mixed_products = plan.mixed.len(),
            cublas_calls = plan.alone.len(),
            grouped_shapes = plan.together.len(),
            "route of a batch of products"
        );
        // SAFETY: the caller's terms, and the plan is of those products.
        unsafe { self.run_plan::<I, O>(operation, (planner, &plan, supplies), scalars) }
    }
}
