//! Batches as models make them: of many shapes, with a shared operand, or misaligned.

use std::convert::identity;

use anyhow::{Result, ensure};
use cuda_copy::{MatMut, MatRef, Queue, bf16, f16};
use cuda_copy_tests::product::Product;

use super::operands::{Inputs, Number, Results, listed_results, scalars};
use crate::bench::{Bench, Ours, Peer};
use crate::rig::Rig;
use crate::row::Goal;

/// Inputs that are just long enough.
fn inputs_for<T: Number>(b: &Bench, products: &[Product]) -> Result<Inputs<T>> {
    let [left, right, _] = products[products.len() - 1].nth(1).starts;
    Inputs::new(b, [left, right])
}

/// Products of these shapes, one after another, each `gap` elements past a multiple of `alignment`.
fn lay_out(shapes: impl Iterator<Item = [usize; 3]>, alignment: usize, gap: usize) -> Vec<Product> {
    let mut ends = [0_usize; 3];
    let next = |mnk| {
        let product = Product::new(mnk, ends.map(|end| end.next_multiple_of(alignment) + gap));
        ends = product.nth(1).starts;
        product
    };
    shapes.map(next).collect()
}

/// Times `gemm_batched` over lists of views, in the given order of `products`.
/// The views are made off the clock, as the peers' arrays are.
fn listed<'a, T: Number>(
    b: &Bench<'a>,
    inputs: &Inputs<T>,
    products: &[Product],
    order: impl Fn(usize) -> usize,
    is_replayed: bool,
    out: &mut Results<'_, T>,
) -> Result<Ours<'a>> {
    let products = Vec::from_iter((0..products.len()).map(|index| products[order(index)]));
    let [left, right]: [Vec<MatRef<'_, T>>; 2] =
        [0, 1].map(|input| products.iter().map(|it| inputs.matrix(input, it)).collect());
    let [alpha, beta] = scalars::<T>();
    b.ours(|queue| {
        out.poison(b, 0)?;
        let mut results = listed_results(&mut out.buffer, &products)?;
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

fn against_grouped<T: Number>(
    b: &Bench,
    products: &[Product],
    is_replayed: bool,
    goal: Goal,
) -> Result<()> {
    let inputs = inputs_for::<T>(b, products)?;
    let mut out = Results::new(b, &inputs, products.len(), |index| products[index])?;
    let ours = listed(b, &inputs, products, identity, is_replayed, &mut out)?;
    b.compare(&ours, out.grouped(b), goal);
    Ok(())
}

/// 10,000 products with random sides up to 32.
pub fn mixed(b: &Bench, is_replayed: bool) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(2);
    let shapes = (0..b.scale(10_000, 40)).map(|_| [(); 3].map(|()| random.usize(1..=32)));
    let goal = Goal::Speed(if is_replayed { 8.0 } else { 1.0 });
    against_grouped::<f32>(b, &lay_out(shapes, 4, 0), is_replayed, goal)
}

/// 64 experts, each with its own weights and its own number of rows.
pub fn experts(b: &Bench) -> Result<()> {
    let (mut random, n, k) = (
        fastrand::Rng::with_seed(3),
        b.scale(2048, 16),
        b.scale(768, 136),
    );
    let shapes = (0..b.scale(64, 4)).map(|_| [random.usize(1..=128), n, k]);
    against_grouped::<bf16>(b, &lay_out(shapes, 8, 0), false, Goal::Speed(0.75))
}

/// A few unevenly spaced products with sums of 4,096 terms, whose tables go to cuBLASLt.
pub fn listed_long_sums(b: &Bench) -> Result<()> {
    for (count, [m, n]) in [(3, [64, 64]), (8, [16, 2048]), (8, [1024, 1024])] {
        let shape = [b.scale(m, 8), b.scale(n, 8), b.scale(4096, 136)];
        let mut products = lay_out((0..=count).map(|_| shape), 8, 0);
        products.remove(1);
        let inputs = inputs_for::<bf16>(b, &products)?;
        let mut out = Results::new(b, &inputs, count, |index| products[index])?;
        let ours = listed(b, &inputs, &products, identity, false, &mut out)?;
        b.compare_at(
            &format!("{count} of {m}×{n}"),
            &ours,
            out.listed(b),
            Goal::Speed(0.7),
        );
    }
    Ok(())
}

/// 384 pairs of rows times one large matrix.
pub fn shared_weights(b: &Bench) -> Result<()> {
    let (count, n, k) = (b.scale(384, 4), b.scale(15_360, 24), b.scale(5120, 136));
    let inputs = Inputs::<bf16>::new(b, [2 * count * k, k * n])?;
    let product = |index| Product::new([2, n, k], [2 * index * k, 0, 2 * index * n]);
    let mut out = Results::new(b, &inputs, count, product)?;
    let (left, weights) = (&inputs.buffers[0], inputs.buffers[1].matrix(k, n)?);
    let ours = b.ours(|queue| {
        b.time(&mut out, |out, _| {
            let (a, c) = (left.matrices(2, k)?, out.buffer.matrices_mut(2, n)?);
            Ok(queue.gemm_batched(1.0, a, [weights], 0.0, c)?.wait()?)
        })
    })?;
    let whole = b.time(&mut out, |out, _| {
        let (a, c) = (
            left.matrix(2 * count, k)?,
            out.buffer.matrix_mut(2 * count, n)?,
        );
        Ok(b.setup.gemm(1.0, a, weights, 0.0, c)?.wait()?)
    });
    b.compare(&ours, Peer::new("one gemm", whole), Goal::Speed(0.85));
    Ok(())
}

/// Attention's scores for one new token: four heads share each key matrix, which has a row for each
/// earlier token if it is `transposed`.
pub fn heads(b: &Bench, transposed: bool) -> Result<()> {
    let (count, even) = (b.scale(512, 8), b.scale(1024, 200));
    let time = |len: usize| -> Result<_> {
        let head = |index| Product {
            transposed: [false, transposed],
            ..Product::new(
                [1, len, 128],
                [index * 128, index / 4 * 128 * len, index * len],
            )
        };
        let products = Vec::from_iter((0..count).map(head));
        let inputs = inputs_for::<f16>(b, &products)?;
        let mut out = Results::new(b, &inputs, count, head)?;
        let ours = listed(b, &inputs, &products, identity, false, &mut out)?;
        if len == even {
            // With no neighbours that share their keys, the batch goes through a table.
            let apart = |index| index % (count / 4) * 4 + index / (count / 4);
            let unfolded = listed(b, &inputs, &products, apart, false, &mut out)?
                .swap_remove(0)
                .1;
            b.compare(
                &ours,
                Peer::new("not folded", Ok(unfolded)),
                Goal::Speed(1.0),
            );
            b.compare(&ours, out.listed(b), Goal::Record);
        }
        Ok(ours)
    };
    let (aligned, ours) = (time(even)?.swap_remove(0).1, time(even + 1)?);
    b.compare(&ours, Peer::new("L = 1,024", Ok(aligned)), Goal::Speed(0.5));
    Ok(())
}

/// 256 unevenly spaced products of side 256, each one element off its alignment.
pub fn repacked(b: &Bench) -> Result<()> {
    let (count, side) = (b.scale(256, 3), b.scale(256, 96));
    let time = |gap| -> Result<_> {
        let mut products = lay_out((0..=count).map(|_| [side; 3]), 8, gap);
        products.remove(1);
        let inputs = inputs_for::<bf16>(b, &products)?;
        let mut out = Results::new(b, &inputs, count, |index| products[index])?;
        listed(b, &inputs, &products, identity, false, &mut out)
    };
    let (aligned, ours) = (time(0)?.swap_remove(0).1, time(1)?);
    b.compare(&ours, Peer::new("aligned", Ok(aligned)), Goal::Record);
    Ok(())
}
