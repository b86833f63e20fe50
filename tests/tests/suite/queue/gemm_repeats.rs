//! Repeating a shape. Each thread remembers the routes of its latest ones, and no result may show that.

use anyhow::{Context, Result};
use cuda_copy::{Buffer, Output, Queue, f16};
use cuda_copy_tests::real::Real;
use cuda_copy_tests::routes::{Route, Routes};
use cuda_copy_tests::{Env, register};
use cuda_sim::Profile;
use fastrand::Rng;

use super::gemm_panels::{SLICED_SUM, with_panels};
use super::products::{Case, Placement, check};
use super::support::*;

/// A batch whose sums are rounded, so that their order shows.
struct Call<T> {
    count: usize,
    mnk: [usize; 3],
    is_listed: bool,
    /// A and B.
    values: [Vec<T>; 2],
}

/// Its operands, each so many elements into a buffer.
struct Operands<T>([Buffer<T>; 2], Buffer<f32>, usize);

impl<T: Real<Scalar = f32>> Call<T>
where
    f32: Output<T>,
{
    fn new(count: usize, mnk @ [m, n, k]: [usize; 3], is_listed: bool) -> Self {
        let mut rng = Rng::with_seed(k as u64);
        let mut noise = |len| Vec::from_iter((0..count * len).map(|_| T::of(rng.f64() - 0.5)));
        Self {
            count,
            mnk,
            is_listed,
            values: [noise(m * k), noise(k * n)],
        }
    }

    fn upload(&self, queue: &Queue, offset: usize) -> Result<Operands<T>> {
        let upload =
            |it: usize| queue.upload(&[&vec![T::of(0.0); offset], &self.values[it][..]].concat());
        let c = queue.zeros(offset + self.count * self.mnk[0] * self.mnk[1])?;
        Ok(Operands([upload(0)?, upload(1)?], c, offset))
    }

    fn multiply(
        &self,
        queue: &Queue,
        Operands([a, b], c, offset): &mut Operands<T>,
        beta: f32,
    ) -> Result<()> {
        let [m, n, k] = self.mnk;
        let (a, b) = (
            a.slice(*offset..)?.matrices(m, k)?,
            b.slice(*offset..)?.matrices(k, n)?,
        );
        let c = c.slice_mut(*offset..)?.matrices_mut(m, n)?;
        match self.is_listed {
            true => queue.gemm_batched(0.3, a.rev(), b, beta, c)?,
            false => queue.gemm_batched(0.3, a, b, beta, c)?,
        };
        Ok(())
    }

    fn result(&self, queue: &Queue, offset: usize, beta: f32) -> Result<Vec<f32>> {
        let mut operands = self.upload(queue, offset)?;
        self.multiply(queue, &mut operands, beta)?;
        Ok(queue.to_vec(operands.1.slice(offset..)?)?)
    }

    fn repeats_its_bits(&self, queue: &Queue, other: &Queue) -> Result<()> {
        let first = on_another_thread(|| self.result(queue, 0, 0.0))?;
        // This thread first plans the same shape with another alignment, and with a C that is read.
        self.result(queue, 1, 0.0)?;
        self.result(queue, 0, 1.0)?;
        same(&self.result(queue, 0, 0.0)?, &first);
        same(&self.result(other, 24, 0.0)?, &first);

        let mut operands = self.upload(queue, 0)?;
        let (graph, ()) = queue.capture(|q| self.multiply(q, &mut operands, 0.0))?;
        other.replay(&graph)?;
        same(&other.to_vec(&operands.1)?, &first);
        Ok(())
    }
}

fn repeat<T: Real<Scalar = f32>>(env: &Env) -> Result<()>
where
    f32: Output<T>,
{
    let (queue, other) = (Queue::new(&env.device())?, Queue::new(&env.device())?);
    let calls = [
        Call::<T>::new(9, [5, 7, 30], false),
        Call::new(1, [3, 3000, 9], false),
        Call::new(3, [20, 9, 700], true),
        Call::new(1, [2, 1, SLICED_SUM], false),
    ];
    for call in &calls {
        println!("{} of {:?}", call.count, call.mnk);
        call.repeats_its_bits(&queue, &other)?;
    }
    let results =
        || -> Result<Vec<_>> { calls.iter().map(|it| it.result(&queue, 0, 0.0)).collect() };
    let before = results()?;
    // More shapes than a thread remembers.
    let (ones, mut c) = (queue.zeros::<T>(400)?, queue.alloc::<f32>(1)?);
    for k in 1..=ones.len() {
        let row = ones.slice(..k)?.matrix(1, k)?;
        queue.gemm(1.0, row, row.transpose(), 0.0, c.matrix_mut(1, 1)?)?;
    }
    same(&results()?.concat(), &before.concat());
    Ok(())
}

fn the_same_call_gives_the_same_bits_wherever_and_whenever(env: &Env) -> Result<()> {
    let (env, routes) = (with_panels(env)?, Routes::of(env));
    repeat::<f16>(env)?;
    repeat::<f32>(env)?;
    if let Some(found) = routes.map(|it| it.take()) {
        let wanted = [Route::EvenPanels, Route::ListedPanels, Route::Slices];
        assert!(wanted.iter().all(|it| found.contains(it)), "{found:?}");
    }
    Ok(())
}

/// All are uploaded first, so that each has addresses of its own.
fn check_together<O: Real + Output<f16>>(queue: &Queue, cases: &[Case]) -> Result<()> {
    let batches = cases.iter().map(|case| case.upload::<f16, O>(queue));
    let mut batches = batches.collect::<Result<Vec<_>>>()?;
    for (batch, case) in batches.iter_mut().zip(cases) {
        println!("{}: {case:?}", std::any::type_name::<O>());
        batch.multiply(queue)?;
        batch.verify(queue)?;
    }
    Ok(())
}

fn a_remembered_shape_takes_other_addresses_factors_and_results(env: &Env) -> Result<()> {
    let queue = Queue::new(&with_panels(env)?.device())?;
    for (count, shape, placement) in [
        (20, [3, 5, 4], Placement::Even),
        (20, [5, 3, 4], Placement::Scattered),
        (3, [8, 8, 16], Placement::Even),
        (1, [600, 8, 8], Placement::Even),
        (1, [2, 1, 2000], Placement::Even),
        (2, [1, 2, 1000], Placement::Even),
        (3, [1, 2, 700], Placement::Scattered),
        (20, [3, 5, 0], Placement::Even),
        (1, [3000, 2, 0], Placement::Even),
    ] {
        let large = if shape[2] == 0 { f64::INFINITY } else { 4.0 };
        let variants = [
            (1.0, 0.0, 0),
            (large, 0.0, 0),
            (-2.0, 1.0, 0),
            (large, -0.5, 0),
            (0.0, 2.0, 0),
            (0.0, 0.0, 0),
            (1.0, 0.0, 1),
            (-1.0, 0.0, 9),
        ];
        let case = |(seed, (alpha, beta, skew))| Case {
            seed,
            alpha,
            beta,
            skew: [skew; 3],
            ..Case::new(count, shape, placement)
        };
        let cases = Vec::from_iter((0..).zip(variants).map(case));
        check_together::<f16>(&queue, &cases)?;
        check_together::<f32>(&queue, &cases)?;
    }
    Ok(())
}

fn a_shape_is_remembered_for_its_own_kind_of_card(_: &Env) -> Result<()> {
    let cases = [
        Case::new(20, [16; 3], Placement::Even),
        Case::new(1, [1, 1, SLICED_SUM], Placement::Even),
    ];
    for profile in [Profile::Pascal, Profile::Cuda13, Profile::Pascal] {
        on(profile, |env, _| {
            let routes = Routes::of(env).context("a simulator")?;
            let queue = Queue::new(&env.device())?;
            (cases.iter()).try_for_each(|case| check::<f16, f32>(&queue, case))?;
            let is_sliced = routes.take().contains(&Route::Slices);
            assert_eq!(is_sliced, profile == Profile::Cuda13);
            Ok(())
        })?;
    }
    Ok(())
}

register! {
    both: [
        the_same_call_gives_the_same_bits_wherever_and_whenever,
        a_remembered_shape_takes_other_addresses_factors_and_results,
    ],
    sim: [a_shape_is_remembered_for_its_own_kind_of_card],
}
