//! Routed rows and indexed sums, at the sizes of real models. Each figure is one layer's share of a replay.

use anyhow::Result;
use cuda_copy::{Buffer, Graph, Queue, bf16};
use cuda_copy_tests::draws::Draw;

use super::chosen::Chosen;
use super::explore::copy_rate;
use super::operands::{Inputs, Number, scalars};
use super::pytorch::PyTorch;
use super::samples;
use crate::bench::{Bench, Peer};
use crate::row::Figure;

const TOKENS: [usize; 6] = [1, 8, 64, 256, 1024, 8192];

/// A layer of experts.
pub struct Experts {
    count: usize,
    /// The outputs and the inputs of each.
    sides: [usize; 2],
    top_k: usize,
}

pub const MANY_EXPERTS: Experts = Experts {
    count: 128,
    sides: [1536, 2048],
    top_k: 8,
};
pub const LARGE_EXPERTS: Experts = Experts {
    count: 8,
    sides: [14_336, 4096],
    top_k: 2,
};

/// Calls that share their inputs' buffers, each with a B, indices and a result of its own.
struct Layers<T> {
    calls: Vec<(Chosen, Buffer<T>)>,
}

impl<T: Number> Layers<T> {
    fn new(b: &Bench, draws: impl Iterator<Item = Draw>) -> Result<Self> {
        let (mut calls, mut start) = (Vec::new(), 0);
        for (mut draw, seed) in draws.zip(1..) {
            (draw.product.starts[1], draw.seed) = (start, seed);
            let [_, weights, results] =
                [0, 1, 2].map(|it| draw.matrices(it) * draw.product.lens()[it]);
            start += weights;
            calls.push((Chosen::new(b, draw)?, b.setup.alloc(results)?));
        }
        Ok(Self { calls })
    }

    /// The time of all the calls, as a graph. One more replay is checked.
    fn time(&mut self, b: &Bench, queue: &Queue, inputs: &Inputs<T>) -> Result<Figure> {
        let (graph, ()) = queue.capture(|q| {
            (self.calls.iter_mut()).try_for_each(|(it, out)| it.call(q, inputs, out).map(drop))
        })?;
        let figure = replayed(b, queue, &graph)?;
        for (chosen, out) in &mut self.calls {
            queue.fill(out, samples::before::<T>(chosen.draw.adds))?;
        }
        queue.replay(&graph)?;
        (self.calls.iter()).try_for_each(|(chosen, out)| chosen.check(b, inputs, out))?;
        Ok(figure)
    }
}

fn replayed(b: &Bench, queue: &Queue, graph: &Graph) -> Result<Figure> {
    b.timer.sample(|_| Ok(queue.replay(graph)?.wait()?))
}

pub fn routed(b: &Bench, experts: &Experts) -> Result<()> {
    let (&Experts { count, top_k, .. }, [n, k]) = (experts, experts.sides.map(|it| b.scale(it, 8)));
    let (layers, most_tokens) = (b.scale(8, 2), b.scale(8192, 8));
    let inputs = Inputs::<bf16>::new(b, [most_tokens * k, layers * count * n * k])?;
    let (copy_rate, mut pytorch) = (copy_rate(b)?, PyTorch::start(b)?);
    let points = TOKENS
        .iter()
        .filter(|&&it| it <= most_tokens)
        .flat_map(|it| [(it, "nt"), (it, "nn")]);
    for (tokens, layouts) in points {
        let draw: Draw =
            format!("routed bf16 {tokens}x{n}x{k} {layouts} beta=0 routed={count} each={top_k}")
                .parse()?;
        let (point, mut all) = (
            format!("{tokens} tokens {layouts}"),
            Layers::new(b, std::iter::repeat_n(draw, layers))?,
        );
        let ours = b.ours(|queue| Ok(all.time(b, queue, &inputs)?.per(layers)))?;
        if let Some(pytorch) = &mut pytorch {
            let theirs = pytorch
                .grouped_mm(all.calls.iter().map(|it| &it.0))
                .map(|it| it.per(layers));
            b.compare_at(&point, &ours, Peer::new("torch._grouped_mm", theirs));
        } else {
            ours.iter()
                .for_each(|(setting, figure)| b.record(&format!(" {point}"), setting, figure));
        }
        if count == MANY_EXPERTS.count && (8..=256).contains(tokens) {
            let chosen: usize = all.calls.iter().map(|it| it.0.draw.chosen_matrices()).sum();
            let floor = Figure::seconds(vec![
                (chosen * n * k * size_of::<bf16>()) as f64 / copy_rate,
            ]);
            b.compare_at(
                &point,
                &ours,
                Peer::new("device copy", Ok(floor.per(layers))),
            );
        }
    }
    Ok(())
}

/// 64 rows over 32 adapters: down to rank 16, and back up onto what is there.
pub fn adapters(b: &Bench) -> Result<()> {
    let (layers, width) = (b.scale(32, 1), b.scale(4096, 24));
    let down: Draw = format!("routed bf16 64x16x{width} nt beta=0 routed=32").parse()?;
    let up: Draw = format!("routed bf16 64x{width}x16 nt beta=1 routed=32").parse()?;
    let inputs = Inputs::<bf16>::new(b, [64 * width, 2 * layers * 32 * 16 * width])?;
    let mut all = Layers::new(b, [down, up].into_iter().cycle().take(2 * layers))?;
    for (setting, figure) in b.ours(|queue| Ok(all.time(b, queue, &inputs)?.per(layers)))? {
        b.record("", setting, &figure);
    }
    Ok(())
}

/// Sixteen `f64` terms to a block on average, against an even batch with as many products.
pub fn block_sparse(b: &Bench) -> Result<()> {
    let (pool, layers, [alpha, beta]) = (b.scale(16_384, 2), b.scale(4, 1), scalars::<f64>());
    for side in [5, 13, 23] {
        let (terms, len) = (16 * pool, 16 * pool * side * side);
        let draw: Draw = format!(
            "indexed f64 {side}x{side}x{side} nn beta=0 indexed={terms} each=16 pool={pool}"
        )
        .parse()?;
        let (inputs, mut out) = (Inputs::<f64>::new(b, [len; 2])?, b.setup.alloc::<f64>(len)?);
        let mut all = Layers::new(b, std::iter::repeat_n(draw, layers))?;
        let ours = b.ours(|queue| Ok(all.time(b, queue, &inputs)?.per(layers)))?;
        let (even, ()) = b.setup.capture(|q| {
            (0..layers).try_for_each(|_| {
                let [left, right] = inputs.buffers.each_ref().map(|it| it.matrices(side, side));
                q.gemm_batched(alpha, left?, right?, beta, out.matrices_mut(side, side)?)
                    .map(drop)
            })
        })?;
        let theirs = replayed(b, &b.setup, &even).map(|it| it.per(layers));
        b.compare_at(
            &format!("side {side}"),
            &ours,
            Peer::new("our even batch", theirs),
        );
    }
    Ok(())
}
