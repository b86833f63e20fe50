//! `cuda-copy`'s kernels for indexed sums: the one that makes their ends ascend, and the product.

use cuda_copy_kernels::gemm::{Ends, Indexed, Input, Tile};

use super::Launch;
use super::products::{add_row, elements};
use crate::machine::Value;

pub(super) fn raise_ends(launch: &mut Launch<'_, '_>) {
    let ends = launch.arg::<Ends>(0);
    let (count, blocks) = (ends.count as usize, launch.grid()[0] as usize);
    let each = (launch.block()[0] * Ends::ITEMS) as usize;
    assert!(blocks * each >= count, "too few threads");
    let mut raised = launch.read::<u32>(
        if ends.carries == 0 {
            ends.given
        } else {
            ends.raised
        },
        count,
    );
    if ends.carries == 0 {
        let peaks = Vec::from_iter(raised.chunks_mut(each).map(|own| {
            own.iter_mut().fold(0, |peak, end| {
                *end = (*end).min(ends.terms).max(peak);
                *end
            })
        }));
        if blocks > 1 {
            launch.write(ends.peaks, &peaks);
        }
    } else {
        let mut floor = 0;
        for (own, peak) in raised
            .chunks_mut(each)
            .zip(launch.read::<u32>(ends.peaks, blocks))
        {
            own.iter_mut().for_each(|end| *end = floor.max(*end));
            floor = floor.max(peak);
        }
    }
    launch.write(ends.raised, &raised);
}

pub(super) fn multiply<V: Value>(launch: &mut Launch<'_, '_>, input: Input, tile: Tile) {
    let batch = launch.arg::<Indexed>(0);
    let Indexed {
        scaling,
        shape,
        counts,
        ..
    } = batch;
    if counts[2] == 0 {
        return;
    }
    let ([m, n, k], [input, output]) = (shape.mnk.map(|it| it as usize), elements(input, &scaling));
    let slots = u64::from(launch.grid()[0]) * u64::from(launch.block()[0] / tile.threads());
    assert!(batch.tiles == tile.counts(shape.mnk[0], shape.mnk[1]));
    assert!(
        slots >= u64::from(counts[2]) * u64::from(batch.tiles[0] * batch.tiles[1]),
        "too few threads"
    );
    // The kernel's offsets within a matrix have 32 bits.
    let start = |operand: usize, index: u32, size: u64| {
        let reach = |axis: usize| {
            u64::from(shape.extents()[operand][axis].saturating_sub(1))
                * u64::from(shape.strides[operand][axis])
        };
        assert!(reach(0) + reach(1) < 1 << 32, "an offset overflows");
        batch.addresses[operand] + u64::from(index) * batch.steps[operand] * size
    };

    let ends: Vec<u32> = match batch.ends {
        0 => (1..=counts[2]).collect(),
        address => launch.read(address, counts[2] as usize),
    };
    let used = ends.iter().max().map_or(0, |&it| it as usize);
    let [left, right] = batch.lists.map(|it| launch.read::<u32>(it, used));
    let mut first = 0;
    for (result, end) in (0..).zip(ends) {
        let mut sums = vec![None; m * n];
        for term in std::mem::replace(&mut first, end as usize)..end as usize {
            if left[term] >= counts[0] || right[term] >= counts[1] || k == 0 {
                continue;
            }
            let [a, b] = [(0, left[term]), (1, right[term])].map(|(operand, index)| {
                launch.factor::<V>(start(operand, index, input.size()), input, &shape, operand)
            });
            for (sums, row) in sums.chunks_exact_mut(n).zip(a.chunks_exact(k)) {
                add_row(sums, row, &b);
            }
        }
        let ([down, across], size) = (shape.strides[2], output.size());
        for (row, sums) in (0..).zip(sums.chunks_exact(n)) {
            launch.finish_row(
                &scaling,
                output,
                (
                    start(2, result, size) + row * u64::from(down) * size,
                    across,
                ),
                sums,
            );
        }
    }
}
