//! What the simulator runs in place of `experts.cu`. The check on the host uses the same two functions.

use cuda_copy::bf16;
use cuda_sim::{Launch, Sim};

/// One token's experts from the best down, each with its share.
pub fn choose(logits: &[f32], top_k: usize) -> Vec<(u32, bf16)> {
    let mut best = Vec::from_iter(
        (0..)
            .zip(logits.iter().copied())
            .filter(|it| it.1 > f32::NEG_INFINITY),
    );
    best.sort_by(|a, b| b.1.total_cmp(&a.1));
    best.truncate(top_k);
    let weights = best.iter().map(|it| (it.0, (it.1 - best[0].1).exp()));
    let total: f32 = weights.clone().map(|it| it.1).sum();
    let mut chosen =
        Vec::from_iter(weights.map(|(id, weight)| (id, bf16::from_f32(weight / total))));
    chosen.resize(top_k, (u32::MAX, bf16::ZERO));
    chosen
}

/// SiLU of the first half of a row, times its second half.
pub fn activate(both: &[bf16]) -> Vec<bf16> {
    let (gates, ups) = both.split_at(both.len() / 2);
    let value = |gate: f32, up: f32| bf16::from_f32(gate / (1.0 + (-gate).exp()) * up);
    Vec::from_iter(
        gates
            .iter()
            .zip(ups)
            .map(|(gate, up)| value(gate.to_f32(), up.to_f32())),
    )
}

pub fn register(sim: &Sim) {
    let size = |launch: &Launch<'_, '_>, argument| launch.arg::<u32>(argument) as usize;
    sim.register_kernel("choose", move |launch| {
        let (experts, top_k) = (size(launch, 3), size(launch, 4));
        let logits = launch.read::<f32>(launch.arg(2), launch.grid()[0] as usize * experts);
        let (ids, shares): (Vec<_>, Vec<_>) = logits
            .chunks(experts)
            .flat_map(|it| choose(it, top_k))
            .unzip();
        launch.write(launch.arg(0), &ids);
        launch.write(launch.arg(1), &shares);
    });
    sim.register_kernel("activate", move |launch| {
        let row = 2 * size(launch, 2);
        let both = launch.read::<bf16>(launch.arg(1), launch.grid()[0] as usize * row);
        launch.write(
            launch.arg(0),
            &Vec::from_iter(both.chunks(row).flat_map(activate)),
        );
    });
}
