//! A whole layer of experts in bf16, with its router: captured once, and replayed on new tokens.
//!
//! `experts FILE` also saves the weights, the tokens and the results there, for `compare.py`.

#[path = "../../../cuda-copy/examples/common/mod.rs"]
mod common;
mod layer;
mod simulated;

use std::{env, time::Instant};

use anyhow::{Result, ensure};
use cuda_copy::safetensors::{View, save};
use cuda_copy::{Dtype, Queue, bf16};
use fastrand::Rng;

use common::Machine;
use layer::{Layer, Sizes, Weights};

const ON_A_GPU: Sizes = Sizes {
    width: 2048,
    hidden: 768,
    experts: 64,
    top_k: 8,
};
const ON_THE_SIMULATOR: Sizes = Sizes {
    width: 48,
    hidden: 16,
    experts: 12,
    top_k: 3,
};
const TOKENS: usize = 16;
const STEPS: usize = 4;

/// Four roundings to bf16, each by at most 2⁻⁸, as a share of the largest result.
const TOLERANCE: f32 = 1.0 / 64.0;

fn main() -> Result<()> {
    let machine = Machine::open()?;
    machine.sim.iter().for_each(simulated::register);
    let sizes = if machine.sim.is_some() {
        ON_THE_SIMULATOR
    } else {
        ON_A_GPU
    };
    let (
        Sizes {
            width,
            hidden,
            experts,
            ..
        },
        rng,
    ) = (sizes, &mut Rng::with_seed(0));
    let weights = Weights {
        router: random(rng, experts, width),
        up: random(rng, experts * 2 * hidden, width),
        down: random(rng, experts * width, hidden),
    };
    let queue = Queue::new(&machine.device)?;
    let layer = Layer::new(&queue, sizes, &weights)?;

    let mut x = queue.zeros::<bf16>(TOKENS * width)?;
    let (graph, y) = queue.capture(|q| layer.forward(q, &x))?;
    let (inputs, mut outputs) = (random(rng, STEPS * TOKENS * width, 1), Vec::new());
    for tokens in inputs.chunks(TOKENS * width) {
        queue.write(&mut x, tokens)?;
        queue.replay(&graph)?;
        outputs.extend(queue.to_vec(&y)?);
    }

    let expected = Vec::from_iter(
        inputs
            .chunks(width)
            .flat_map(|token| on_the_host(sizes, &weights, token)),
    );
    let largest = expected.iter().fold(0.0, |most, it| it.abs().max(most));
    let is_close =
        |(found, wanted): (&bf16, &f32)| (found.to_f32() - wanted).abs() <= TOLERANCE * largest;
    ensure!(
        outputs.iter().zip(&expected).all(is_close),
        "the result differs from the CPU's"
    );
    println!("{STEPS} replays on {TOKENS} new tokens each match the CPU.");

    if machine.sim.is_none() {
        let start = Instant::now();
        (0..100).try_for_each(|_| queue.replay(&graph).map(drop))?;
        queue.synchronize()?;
        println!("A replay takes {:.0?}.", start.elapsed() / 100);
    }
    if let Some(file) = env::args_os().nth(1) {
        let (inputs, outputs) = (queue.upload(&inputs)?, queue.upload(&outputs)?);
        let tensors = [
            ("router", vec![experts, width], &layer.weights.router),
            ("up", vec![experts, 2 * hidden, width], &layer.weights.up),
            ("down", vec![experts, width, hidden], &layer.weights.down),
            ("x", vec![STEPS * TOKENS, width], &inputs),
            ("y", vec![STEPS * TOKENS, width], &outputs),
        ];
        let views = tensors
            .iter()
            .map(|(name, shape, buffer)| View::new(name, Dtype::Bf16, shape, *buffer));
        save(
            &queue,
            file,
            views,
            &[("top_k".into(), sizes.top_k.to_string())].into(),
        )?;
    }
    Ok(())
}

/// Rows whose product with values of variance one has variance one.
fn random(rng: &mut Rng, rows: usize, length: usize) -> Vec<bf16> {
    let reach = (3.0 / length as f32).sqrt();
    Vec::from_iter((0..rows * length).map(|_| bf16::from_f32(reach * (2.0 * rng.f32() - 1.0))))
}

/// The layer for one token.
fn on_the_host(
    Sizes {
        width,
        hidden,
        top_k,
        ..
    }: Sizes,
    weights: &Weights<Vec<bf16>>,
    token: &[bf16],
) -> Vec<f32> {
    let times = |matrix: &[bf16], vector: &[bf16]| {
        let vector = Vec::from_iter(vector.iter().map(|it| it.to_f32()));
        let dot = |row: &[bf16]| {
            row.iter()
                .zip(&vector)
                .map(|(a, b)| a.to_f32() * b)
                .sum::<f32>()
        };
        Vec::from_iter(matrix.chunks(vector.len()).map(dot))
    };
    let (mut result, len) = (vec![0.0; width], hidden * width);
    for (id, share) in simulated::choose(&times(&weights.router, token), top_k) {
        let both = times(&weights.up[id as usize * 2 * len..][..2 * len], token);
        let active = simulated::activate(&Vec::from_iter(both.into_iter().map(bf16::from_f32)));
        let row = times(&weights.down[id as usize * len..][..len], &active);
        result
            .iter_mut()
            .zip(row)
            .for_each(|(sum, it)| *sum += share.to_f32() * it);
    }
    result
}
