//! `cuda-copy`'s kernels for routed rows: the sort, and the product.

use cuda_copy_kernels::gemm::{Input, Phase, Routed, Sheet, Sort};

use super::Launch;
use super::products::{add_row, elements};

/// Ranks each row among those of its id. Atomics decide that on a GPU, and here the last row comes first.
fn count(launch: &mut Launch<'_, '_>, sort: &Sort, counts: &mut [u32]) -> Vec<[u32; 2]> {
    let ids = launch.read::<u32>(sort.ids, sort.rows as usize);
    let mut ranks = Vec::from_iter(ids.iter().rev().map(|&id| {
        let id = id.min(sort.matrices);
        counts[id as usize] += 1;
        [id, counts[id as usize] - 1]
    }));
    ranks.reverse();
    ranks
}

/// The first tile of each id. They start at `total`, which is then written.
fn reserve(launch: &mut Launch<'_, '_>, sort: &Sort, counts: &[u32], mut total: u32) -> Vec<u32> {
    let starts = Vec::from_iter(counts.iter().map(|count| {
        let start = total;
        total += count.div_ceil(1 << sort.tile_shift);
        start
    }));
    launch.write(sort.total, &[total]);
    starts
}

fn place(
    launch: &mut Launch<'_, '_>,
    sort: &Sort,
    ranks: &[[u32; 2]],
    counts: &[u32],
    starts: &[u32],
) {
    let height = 1 << sort.tile_shift;
    let mut tiles = vec![(0, Vec::new()); sort.most_tiles() as usize];
    for (row, &[id, rank]) in (0..).zip(ranks) {
        let (own, rows) = &mut tiles[(starts[id as usize] + rank / height) as usize];
        *own = id;
        rows.resize(
            (counts[id as usize] - rank / height * height).min(height) as usize,
            0_u32,
        );
        rows[(rank % height) as usize] = row;
    }
    for (tile, (id, rows)) in (0..).zip(tiles).filter(|(_, (_, rows))| !rows.is_empty()) {
        launch.write(
            sort.tiles + 8 * tile,
            &[u64::from(id) | (rows.len() as u64) << 32],
        );
        launch.write(sort.order + 4 * tile * u64::from(height), &rows);
    }
}

pub(super) fn sort(launch: &mut Launch<'_, '_>) {
    let sort = launch.arg::<Sort>(0);
    if sort.rows == 0 {
        return;
    }
    let phase = [
        Phase::All,
        Phase::Clear,
        Phase::Count,
        Phase::Reserve,
        Phase::Place,
    ][sort.phase as usize];
    let (ids, threads) = (
        sort.matrices as usize + 1,
        launch.grid()[0] * launch.block()[0],
    );
    let is_covered = match phase {
        Phase::Clear | Phase::Reserve => threads > sort.matrices,
        _ => threads * Sort::ITEMS >= sort.rows,
    };
    assert!(is_covered, "too few threads");
    match phase {
        Phase::All => {
            assert!(
                launch.grid()[0] == 1 && sort.matrices < Sort::NEAR_COUNTS,
                "too much for one block"
            );
            let mut counts = vec![0; ids];
            let ranks = count(launch, &sort, &mut counts);
            let starts = reserve(launch, &sort, &counts, 0);
            place(launch, &sort, &ranks, &counts, &starts);
        }
        Phase::Clear => {
            launch.write(sort.total, &[0_u32]);
            launch.write(sort.counts, &vec![0_u32; ids]);
        }
        Phase::Count => {
            let mut counts = launch.read(sort.counts, ids);
            let ranks = count(launch, &sort, &mut counts);
            launch.write(sort.counts, &counts);
            launch.write(sort.ranks, &ranks);
        }
        Phase::Reserve => {
            let (counts, total) = (launch.read(sort.counts, ids), launch.read(sort.total, 1)[0]);
            let starts = reserve(launch, &sort, &counts, total);
            launch.write(sort.starts, &starts);
        }
        Phase::Place => {
            let [counts, starts] = [sort.counts, sort.starts].map(|it| launch.read(it, ids));
            let ranks = launch.read(sort.ranks, sort.rows as usize);
            place(launch, &sort, &ranks, &counts, &starts);
        }
    }
}

pub(super) fn multiply(launch: &mut Launch<'_, '_>, input: Input, sheet: Sheet) {
    let batch = launch.arg::<Routed>(0);
    if batch.bands == 0 {
        return;
    }
    let (
        [height, width, _],
        Routed {
            n,
            addresses,
            strides,
            scaling,
            ..
        },
    ) = (sheet.extents(), batch);
    assert!(
        launch.block()[0] == Sheet::THREADS
            && launch.shared_bytes() >= sheet.shared_bytes(input, batch.k)
    );
    assert!(batch.bands == n.div_ceil(width) && launch.grid()[0] == batch.most_tiles * batch.bands);
    let units = [16, 16, u64::from(16 / input.sum_bytes() * scaling.c_bytes)];
    let [input, output] = elements(input, &scaling);
    let sizes = [input.size(), input.size(), output.size()];
    // A line starts so many elements into an operand, and runs along `axis`.
    let line = |operand: usize, elements: u64, axis: usize| {
        let address = addresses[operand] + elements * sizes[operand];
        let is_wide = address.is_multiple_of(units[operand]) && strides[operand][axis] == 1;
        assert!(
            is_wide || batch.is_wide[operand] == 0,
            "a misaligned wide access"
        );
        address
    };

    // Every block reads these, whether or not its tile exists.
    let total = launch.read::<u32>(batch.sorted[0], 1)[0] as usize;
    let tiles = launch.read::<[u32; 2]>(batch.sorted[1], batch.most_tiles as usize);
    let order = launch.read::<u32>(batch.sorted[2], (batch.most_tiles * height) as usize);
    let mut weights = (None, Vec::new());
    for (&[id, rows], order) in tiles[..total]
        .iter()
        .zip(order.chunks_exact(height as usize))
    {
        let k = if id < batch.matrices { batch.k } else { 0 };
        if k > 0 && weights.0 != Some(id) {
            let (first, axis) = (
                u64::from(id) * batch.matrix_step,
                usize::from(batch.has_columns == 0),
            );
            // A row past k becomes zeros, by a copy that still has its address.
            if n > 1 || axis == 1 {
                line(1, first + u64::from(strides[1][1 - axis]), axis);
            }
            weights = (
                Some(id),
                launch.matrix::<f64>(line(1, first, axis), input, [k, n], strides[1]),
            );
        }
        for &row in &order[..rows as usize] {
            let mut sums = vec![None; n as usize];
            if k > 0 {
                let start = line(
                    0,
                    u64::from(row / batch.fan_out) * u64::from(strides[0][0]),
                    1,
                );
                add_row(
                    &mut sums,
                    &launch.matrix(start, input, [1, k], [0, strides[0][1]]),
                    &weights.1,
                );
            }
            let start = line(2, u64::from(row) * u64::from(strides[2][0]), 1);
            launch.finish_row(&scaling, output, (start, strides[2][1]), &sums);
        }
    }
}
