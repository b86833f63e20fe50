//! Random calls with indices: any layout, any skew, and indices that are out of range.

use cuda_copy_tests::data::{log_uniform, pick};
use fastrand::Rng;

use super::case::{Case, Indices};
use crate::queue::exact::store::{Spacing, Store};

/// `len` indices into `count` matrices.
pub fn indices(rng: &mut Rng, len: usize, count: usize) -> Vec<u32> {
    let count = count as u32;
    let (busy, invalid_percent) = (
        pick(rng, [count, count, count / 8, 1]).max(1),
        pick(rng, [0, 0, 5, 50]),
    );
    let (first, is_noise) = (rng.u32(..=count.saturating_sub(busy)), rng.u8(..16) == 0);
    let mut index = || match rng.u8(..100) {
        _ if is_noise => rng.u32(..),
        it if it < invalid_percent => {
            pick(rng, [count, count + 1, 1 << 31, u32::MAX - 1, u32::MAX])
        }
        _ => first + rng.u32(..busy),
    };
    Vec::from_iter((0..len).map(|_| index()))
}

/// The ends of `sums` sums. Some go back, and some past the `terms`.
pub fn ends(rng: &mut Rng, sums: usize, terms: usize) -> Vec<u32> {
    let (terms, is_sorted) = (terms as u32, rng.u8(..8) > 0);
    let mut ends = Vec::from_iter((0..sums).map(|_| rng.u32(..=terms + terms / 8)));
    if is_sorted {
        ends.sort_unstable();
    }
    for _ in 0..pick(rng, [0, 0, 1, 1 + sums / 4]).min(sums) {
        let (at, any) = (rng.usize(..sums), rng.u32(..=terms));
        ends[at] = pick(
            rng,
            [0, ends[at] / 2, ends[at] / 2, any, terms + 1, u32::MAX],
        );
    }
    ends
}

/// A size up to `most`. Many are next to a multiple of the kernels' tiles, or on one.
fn size(rng: &mut Rng, most: usize) -> usize {
    let size = log_uniform(rng, 1, most.max(1));
    let near = size.next_multiple_of(pick(rng, [8, 8, 16, 32, 64, 128]));
    match rng.u8(..4) {
        _ if near > 2 * most => size,
        0 => size,
        1 => pick(rng, [near - 1, near + 1]),
        _ => near,
    }
}

/// Half of the operands have every line at a multiple of 16 bytes.
fn lay_out(rng: &mut Rng, store: &mut Store, is_input: bool) {
    let grain = pick(rng, [1, 8]);
    (store.row_major, store.offset) = (rng.bool(), grain * rng.usize(..4));
    store.across = if is_input && rng.u8(..12) == 0 { 3 } else { 1 };
    let length = store.lines()[1] * store.across;
    let pitch = (length + pick(rng, [0, 0, 0, 1, 9]))
        .max(1)
        .next_multiple_of(grain);
    store.spacing = match rng.u8(..4) {
        0 if store.across == 1 => Spacing::Interleaved {
            pitch: store.count.max(1) * pitch,
            width: pitch,
        },
        _ => Spacing::Stacked {
            pitch,
            gap: pick(rng, [0, 0, 1]),
        },
    };
}

fn vary(rng: &mut Rng, mut case: Case) -> Case {
    for (operand, store) in case.stores.iter_mut().enumerate() {
        let dense = *store;
        lay_out(rng, store, operand < 2);
        // Routed rows are mostly rows.
        if matches!(case.indices, Indices::Routed { .. })
            && operand != 1
            && !store.row_major
            && rng.u8(..4) > 0
        {
            *store = dense;
        }
    }
    case.alpha = pick(rng, [1.0, 1.0, 1.0, -2.0, 0.5, 1.0, -1.0, 0.0]);
    case.beta = pick(rng, [0.0, 0.0, 1.0, -0.5]);
    case
}

/// The length of a sum, which is now and then empty.
fn depth(rng: &mut Rng, most: usize) -> usize {
    if rng.u8(..24) == 0 {
        0
    } else {
        size(rng, most)
    }
}

/// Routed rows that take about `budget` multiplications at most.
pub fn routed(rng: &mut Rng, budget: usize) -> Case {
    let (k, fan_out) = (
        depth(rng, (budget / 64).min(2500)),
        pick(rng, [1, 1, 2, 3, 8]),
    );
    let n = size(rng, (budget / k.max(1) / 8).min(600));
    let room = budget / (k.max(8) * n.max(4));
    let (inputs, matrices) = (
        size(rng, (room / fan_out).min(6000)),
        log_uniform(rng, 1, (room / 8).clamp(2, 6000)),
    );
    let matrices = if rng.u8(..24) == 0 { 0 } else { matrices };
    let case = Case::routed(
        [inputs, n, k],
        matrices,
        indices(rng, inputs * fan_out, matrices),
    );
    vary(rng, case)
}

/// As [`routed`], for indexed sums.
pub fn indexed(rng: &mut Rng, budget: usize) -> Case {
    let most = pick(rng, [4, 16, 32, 32, 70]);
    let [m, n] = [(); 2].map(|()| rng.usize(1..=most));
    let k = depth(rng, (budget / (m * n)).min(2 * most));
    let terms = log_uniform(rng, 1, (budget / (m * n * k).max(64)).clamp(2, 20_000));
    let pools = [(); 2].map(|()| {
        rng.usize(..=terms.min(40))
            .max(usize::from(rng.u8(..8) > 0))
    });
    let sums = log_uniform(rng, 1, 2 * terms);
    let ends = (rng.u8(..4) > 0).then(|| ends(rng, sums, terms));
    let mut case = Case::indexed([m, n, k], 0, pools.map(|it| indices(rng, terms, it)), ends);
    [case.stores[0].count, case.stores[1].count] = pools;
    vary(rng, case)
}
