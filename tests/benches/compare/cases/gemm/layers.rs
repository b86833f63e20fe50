//! Batches as models make them: lists of many shapes.

use anyhow::{Result, ensure};
use cuda_copy::{MatMut, MatRef, Queue, bf16};
use cuda_copy_tests::product::Product;

use super::operands::{Inputs, Number, Results, listed_results, scalars};
use crate::bench::{Bench, Ours};
use crate::rig::Rig;

/// Inputs that are just long enough.
fn inputs_for<T: Number>(b: &Bench, products: &[Product]) -> Result<Inputs<T>> {
    let [left, right, _] = products[products.len() - 1].nth(1).starts;
    Inputs::new(b, [left, right])
}

/// Products of these shapes, one after another, each at a multiple of `alignment`.
fn lay_out(shapes: impl Iterator<Item = [usize; 3]>, alignment: usize) -> Vec<Product> {
    let mut ends = [0_usize; 3];
    let next = |mnk| {
        let product = Product::new(mnk, ends.map(|end| end.next_multiple_of(alignment)));
        ends = product.nth(1).starts;
        product
    };
    shapes.map(next).collect()
}

/// Times `gemm_batched` over lists of views.
/// The views are made off the clock, as the peers' arrays are.
fn listed<'a, T: Number>(
    b: &Bench<'a>,
    inputs: &Inputs<T>,
    products: &[Product],
    is_replayed: bool,
    out: &mut Results<'_, T>,
) -> Result<Ours<'a>> {
    let [left, right]: [Vec<MatRef<'_, T>>; 2] =
        [0, 1].map(|input| products.iter().map(|it| inputs.matrix(input, it)).collect());
    let [alpha, beta] = scalars::<T>();
    b.ours(|queue| {
        out.poison(b, 0)?;
        let mut results = listed_results(&mut out.buffer, products)?;
        let mut multiply = |queue: &Queue| {
            let (a, b) = (left.iter().copied(), right.iter().copied());
            let c = results.iter_mut().map(MatMut::reborrow);
            queue.gemm_batched(alpha, a, b, beta, c)
        };
        let figure = match is_replayed {
            true => {
                let (graph, _) = queue.capture(multiply)?;
                b.timer.sample(|_| Ok(queue.replay(&graph)?.wait()?))?
            }
            false => b.timer.sample(|_| Ok(multiply(queue)?.wait()?))?,
        };
        ensure!(out.is_right(b, 0)?, "wrong result");
        Ok(figure)
    })
}

fn against_grouped<T: Number>(b: &Bench, products: &[Product], is_replayed: bool) -> Result<()> {
    let inputs = inputs_for::<T>(b, products)?;
    let mut out = Results::new(b, &inputs, products.len(), |index| products[index])?;
    let ours = listed(b, &inputs, products, is_replayed, &mut out)?;
    b.compare(&ours, out.grouped(b));
    Ok(())
}

/// 10,000 products with random sides up to 32.
pub fn mixed(b: &Bench, is_replayed: bool) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(2);
    let shapes = (0..b.scale(10_000, 40)).map(|_| [(); 3].map(|()| random.usize(1..=32)));
    against_grouped::<f32>(b, &lay_out(shapes, 4), is_replayed)
}

/// 64 experts, each with its own weights and its own number of rows.
pub fn experts(b: &Bench) -> Result<()> {
    let (mut random, n, k) = (
        fastrand::Rng::with_seed(3),
        b.scale(2048, 16),
        b.scale(768, 136),
    );
    let shapes = (0..b.scale(64, 4)).map(|_| [random.usize(1..=128), n, k]);
    against_grouped::<bf16>(b, &lay_out(shapes, 8), false)
}
