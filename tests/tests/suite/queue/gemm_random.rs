//! Random batches over shapes, layouts, types and routes, against an `f64` reference.
//!
//! `CUDA_TEST_PRODUCTS` sets how many batches of each type are tried.

use anyhow::{Context, Result, ensure};
use cuda_copy::{Buffer, MatMut, MatRef, Matrices, MatricesMut, Output, Queue, QueueOptions};
use cuda_copy_tests::pieces::carve;
use cuda_copy_tests::real::Real;
use cuda_copy_tests::routes::{Route, Routes};
use cuda_copy_tests::{Env, register};
use cuda_sim::{Failure, Profile};
use fastrand::Rng;

use super::products::for_every_type;
use super::support::*;
use crate::model::setting;

/// Evenly spaced matrices: bands of one tall matrix, or their transposes.
#[derive(Clone, Copy, Debug)]
struct Bands {
    start: usize,
    count: usize,
    /// Of a band, before any transposing.
    rows: usize,
    cols: usize,
    /// The unused rows below each band.
    gap: usize,
    strides: [usize; 2],
    transposed: bool,
}

/// Calls the same methods on `MatRef` and on `MatMut`.
macro_rules! view {
    ($matrix:ident, $bands:expr, $slice:expr) => {{
        let (bands, [down, across]) = ($bands, $bands.strides);
        let whole = $matrix::with_strides(
            $slice,
            bands.count * bands.height(),
            bands.cols,
            down,
            across,
        )?;
        let all = whole
            .row_chunks(bands.height())?
            .submatrices(..bands.rows, ..)?;
        Ok(if bands.transposed {
            all.transpose()
        } else {
            all
        })
    }};
}

impl Bands {
    /// `tidy` ones are dense and aligned, and only `any_strides` ones may repeat elements.
    fn random(
        rng: &mut Rng,
        count: usize,
        extents: [usize; 2],
        [tidy, any_strides]: [bool; 2],
    ) -> Self {
        let transposed = rng.u8(..4) == 0;
        let [rows, cols] = if transposed {
            [extents[1], extents[0]]
        } else {
            extents
        };
        let mut slack = || {
            if tidy || rng.bool() {
                0
            } else {
                [1, 2, 3, 8][rng.usize(..4)]
            }
        };
        let (start, gap, padding) = (slack(), slack().max(usize::from(rows == 0)), slack());
        let strides = match rng.u8(..8) {
            0 if !tidy => [1, count * (rows + gap) + padding],
            1 if any_strides => [[0, 1], [1, 0], [0, 0], [1, 1], [2, 3]][rng.usize(..5)],
            2 if any_strides => [3 * cols + padding, 3],
            _ => [cols + padding, 1],
        };
        Self {
            start,
            count,
            rows,
            cols,
            gap,
            strides,
            transposed,
        }
    }

    fn height(&self) -> usize {
        self.rows + self.gap
    }

    fn end(&self) -> usize {
        let [down, across] = self.strides;
        self.start
            + (self.count * self.height() - 1) * down
            + self.cols.saturating_sub(1) * across
            + 1
    }

    /// Where an element is. One matrix stands for all.
    fn at(&self, index: usize, row: usize, col: usize) -> usize {
        let (row, col) = if self.transposed {
            (col, row)
        } else {
            (row, col)
        };
        let row = index % self.count * self.height() + row;
        self.start + row * self.strides[0] + col * self.strides[1]
    }

    fn view<'a, T: Real>(&self, buffer: &'a Buffer<T>) -> Result<Matrices<'a, T>> {
        view!(MatRef, self, buffer.slice(self.start..)?)
    }
}

/// Products of one shape.
#[derive(Debug)]
struct Run {
    mnk: [usize; 3],
    operands: [Bands; 3],
}

#[derive(Debug)]
struct Batch {
    runs: Vec<Run>,
    /// How the products are handed over: as they are, from vectors, or from shuffled ones.
    order: u8,
    alpha: f64,
    beta: f64,
    tf32: bool,
}

/// `scale` raises the work that is allowed, where a GPU does it.
fn random_shape(rng: &mut Rng, class: u8, scale: usize) -> [usize; 3] {
    let mut round = |sizes: &[usize]| sizes[rng.usize(..sizes.len())];
    let mut shape = match class {
        0 => [(); 3].map(|()| round(&[1, 2, 4, 8, 16, 32])),
        1 => [(); 3].map(|()| rng.usize(1..=32)),
        2 => [(); 3].map(|()| rng.usize(0..=5)),
        3 => [(); 3].map(|()| rng.usize(1..=70)),
        // Sums that are too long for the mixed kernel, and matrices that are too large for the uniform one.
        4 => [rng.usize(1..=9), rng.usize(1..=9), 128 + rng.usize(1..=8)],
        5 => [
            rng.usize(1..=3 * scale),
            160 + rng.usize(..=8),
            160 + rng.usize(..=8),
        ],
        6 => [
            round(&[1, 2, 8]) * scale,
            round(&[160, 192]),
            round(&[160, 192, 0]),
        ],
        // Long and thin.
        _ => [
            round(&[1, 1, 4, 9]),
            round(&[385, 391, 450, 513]),
            round(&[64, 72]),
        ],
    };
    if rng.u8(..3) == 0 {
        shape.swap(0, 1);
    }
    shape
}

impl Batch {
    fn random(rng: &mut Rng, scale: usize, any_strides: bool) -> Self {
        let (class, tidy, one_shape) = (rng.u8(..8), rng.u8(..3) == 0, rng.u8(..3) == 0);
        let (shared, first) = (rng.usize(..5), random_shape(rng, class, scale));
        let (count, mut ends) = ([1, 1, 2, 5][rng.usize(..4)], [0; 3]);
        let run = |_| {
            let class = if rng.u8(..4) == 0 { rng.u8(..5) } else { class };
            let mnk @ [m, n, k] = if one_shape {
                first
            } else {
                random_shape(rng, class, scale)
            };
            let most =
                (20_000 * scale / (m * n * (k + 2) + m * k + k * n + 1)).clamp(3, 300 * scale);
            let products = rng.usize(1..=most);
            let operands = [0, 1, 2].map(|operand| {
                let count = if operand == shared && operand < 2 {
                    1
                } else {
                    products
                };
                let extents = [[m, k], [k, n], [m, n]][operand];
                let mut bands = Bands::random(
                    rng,
                    count,
                    extents,
                    [tidy, any_strides && !tidy && operand < 2],
                );
                bands.start += ends[operand];
                ends[operand] = bands.end().next_multiple_of(8);
                bands
            });
            Run { mnk, operands }
        };
        Self {
            runs: (0..count).map(run).collect(),
            order: rng.u8(u8::from(count > 1)..3),
            alpha: [1.0, 1.0, -0.75, 2.5, 1.0, 0.0][rng.usize(..6)],
            beta: [0.0, -0.0, 1.0, -0.5][rng.usize(..4)],
            tf32: rng.u8(..3) == 0,
        }
    }

    fn len(&self, operand: usize) -> usize {
        self.runs[self.runs.len() - 1].operands[operand].end()
    }

    /// Each element of each C: its run, product, row and column.
    fn cells(&self) -> impl Iterator<Item = (&Run, usize, usize, usize)> {
        self.runs.iter().flat_map(|run| {
            let ([m, n, _], count) = (run.mnk, run.operands[2].count);
            (0..count * m * n).map(move |at| (run, at / (m * n), at / n % m, at % n))
        })
    }

    fn multiply<I: Real<Scalar: Real>, O: Real + Output<I>>(
        &self,
        queue: &Queue,
        [a, b]: &[Buffer<I>; 2],
        c: &mut Buffer<O>,
    ) -> Result<()> {
        let (alpha, beta) = (Real::of(self.alpha), Real::of(self.beta));
        let spans = self
            .runs
            .iter()
            .map(|run| run.operands[2].start..run.operands[2].end());
        let mut products = Vec::new();
        for (run, part) in self.runs.iter().zip(carve(c.as_slice_mut(), spans)?) {
            let [left, right, out] = &run.operands;
            let out: Result<MatricesMut<'_, O>> = view!(MatMut, out, part);
            let (left, right, out) = (left.view(a)?, right.view(b)?, out?);
            if self.order == 0 {
                return Ok(queue
                    .gemm_batched(alpha, left, right, beta, out)
                    .map(drop)?);
            }
            products.extend(left.cycle().zip(right.cycle()).zip(out));
        }
        if self.order == 2 {
            Rng::with_seed(1).shuffle(&mut products);
        }
        let ((left, right), out): ((Vec<_>, Vec<_>), Vec<_>) = products.into_iter().unzip();
        Ok(queue
            .gemm_batched(alpha, left, right, beta, out)
            .map(drop)?)
    }

    fn check<I: Real<Scalar: Real>, O: Real + Output<I>>(
        &self,
        rng: &mut Rng,
        queues: &[Queue; 2],
    ) -> Result<()> {
        let mut noise = |len| Vec::from_iter((0..len).map(|_| 2.0 * rng.f64() - 1.0));
        let inputs =
            [0, 1].map(|operand| Vec::from_iter(noise(self.len(operand)).into_iter().map(I::of)));
        let mut before = Vec::from_iter(noise(self.len(2)).into_iter().map(O::of));
        if self.beta == 0.0 {
            for (run, index, row, col) in self.cells() {
                before[run.operands[2].at(index, row, col)] = O::of(f64::NAN);
            }
        }
        let uploaded = [queues[0].upload(&inputs[0])?, queues[0].upload(&inputs[1])?];
        let [found, again] = queues.each_ref().map(|queue| -> Result<_> {
            let mut c = queue.upload(&before)?;
            self.multiply(queue, &uploaded, &mut c)?;
            Ok(queue.to_vec(&c)?)
        });
        let found = found?;
        same(&again?, &found);
        // The products in between leave other sizes and tables behind, on the host and in cuBLAS.
        let mut c = queues[0].upload(&before)?;
        let (graph, ()) = queues[0].capture(|q| self.multiply(q, &uploaded, &mut c))?;
        let (square, mut other) = (
            queues[0].zeros::<I>(LONG_SUM * 3)?,
            queues[0].alloc::<O>(6)?,
        );
        let rows = [1, 2, 3].map(|m| square.slice(..m * LONG_SUM)?.matrix(m, LONG_SUM));
        let results = carve(other.as_slice_mut(), [0..1, 1..3, 3..6])?
            .into_iter()
            .zip(1..);
        let results: Result<Vec<_>, _> = results.map(|(it, m)| it.matrix_mut(m, 1)).collect();
        let (rows, column) = (
            rows.into_iter().collect::<Result<Vec<_>, _>>()?,
            square.slice(..LONG_SUM)?,
        );
        let one = Real::of(1.0);
        queues[0].gemm_batched(one, rows, column.matrices(LONG_SUM, 1)?, one, results?)?;
        queues[1].replay(&graph)?;
        same(&queues[1].to_vec(&c)?, &found);

        // Inputs rounded to TF32 lose this much, and each addition of a sum at most that much.
        let rounding = if self.tf32 && size_of::<I>() == 4 {
            2e-3
        } else {
            0.0
        };
        let addition = 2.0 * I::Scalar::EPSILON;
        let [a, b] = inputs.map(|values| Vec::from_iter(values.into_iter().map(Real::wide)));
        let mut untouched = found.clone();
        for (run, index, row, col) in self.cells() {
            let ([left, right, out], k) = (&run.operands, run.mnk[2]);
            let (x, y, at) = (
                left.at(index, row, 0),
                right.at(index, 0, col),
                out.at(index, row, col),
            );
            let (dx, dy) = (left.at(index, row, 1) - x, right.at(index, 1, col) - y);
            let old = if self.beta == 0.0 {
                0.0
            } else {
                self.beta * before[at].wide()
            };
            let (mut expected, mut size, mut i) = (old, old.abs(), 0);
            while i < k {
                let term = self.alpha * a[x + i * dx] * b[y + i * dy];
                (expected, size, i) = (expected + term, size + term.abs(), i + 1);
            }
            // The last part is for results that are subnormal in `f16`.
            let allowed = (rounding + (k + 2) as f64 * addition) * size
                + O::EPSILON * (expected.abs() + 1e-4);
            let found = std::mem::replace(&mut untouched[at], before[at]).wide();
            ensure!(
                (found - expected).abs() <= allowed,
                "({row}, {col}) of product {index} of {:?} is {found}, not {expected}",
                run.mnk
            );
        }
        same(&untouched, &before);
        Ok(())
    }
}

fn sweep<I: Real<Scalar: Real>, O: Real + Output<I>>(
    env: &Env,
    seed: u64,
    count: u32,
    any_strides: bool,
) -> Result<()> {
    let (name, scale) = (
        std::any::type_name::<(I, O)>(),
        if env.sim().is_some() { 1 } else { 8 },
    );
    let open = |tf32| -> Result<_> {
        let options = QueueOptions::new().tf32(tf32);
        Ok([
            options.clone().open(&env.device())?,
            options.open(&env.device())?,
        ])
    };
    let queues = [open(false)?, open(true)?];
    let of_type = name
        .bytes()
        .fold(seed, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte));
    (0..count).try_for_each(|case| {
        let mut rng = Rng::with_seed(of_type.wrapping_add(case.into()));
        let batch = Batch::random(&mut rng, scale, any_strides);
        println!("{name}, case {case}");
        (batch.check::<I, O>(&mut rng, &queues[usize::from(batch.tf32)]))
            .with_context(|| format!("{name}: {batch:?}"))
    })
}

fn random_batches_match_the_reference_and_repeat_their_bits(env: &Env) -> Result<()> {
    let count = setting(
        "CUDA_TEST_PRODUCTS",
        if env.sim().is_some() { 60 } else { 200 },
    )?;
    let routes = Routes::of(env);
    for_every_type!(sweep(env, 0, count, true));
    if let (Some(routes), 60..) = (routes, count) {
        let mut reached = routes.take();
        // Few of these sums are long enough.
        reached.retain(|&it| it != Route::Slices);
        assert_eq!(reached, Route::ALL[..6]);
    }
    Ok(())
}

fn random_batches_do_so_through_cublas_too(env: &Env) -> Result<()> {
    let count = setting(
        "CUDA_TEST_PRODUCTS",
        if env.sim().is_some() { 20 } else { 100 },
    )?;
    for_every_type!(sweep(env.through_cublas(), 3, count, true));
    if let (Some(sim), 20..) = (env.sim(), count) {
        for route in [
            "cuLaunchKernel",
            "cublasGemmEx",
            "cublasGemmStridedBatchedEx",
            "cublasGemmBatchedEx",
            "cublasGemmGroupedBatchedEx",
        ] {
            ensure!(sim.calls_to(route) > 0, "no batch went by {route}");
        }
    }
    Ok(())
}

fn random_batches_are_right_without_the_grouped_call(_: &Env) -> Result<()> {
    on(Profile::Cuda12_0, |env, _| {
        for_every_type!(sweep(env.through_cublas(), 1, 15, true));
        Ok(())
    })
}

fn random_batches_are_right_without_our_kernels(env: &Env) -> Result<()> {
    env.expect_sim()
        .inject(Failure::every("cuModuleLoadDataEx"));
    for_every_type!(sweep(env, 2, 15, false));
    assert_eq!(env.expect_sim().calls_to("cuLaunchKernel"), 0);
    Ok(())
}

register! {
    both: [
        random_batches_match_the_reference_and_repeat_their_bits,
        random_batches_do_so_through_cublas_too,
    ],
    sim: [
        random_batches_are_right_without_the_grouped_call,
        random_batches_are_right_without_our_kernels,
    ],
}
