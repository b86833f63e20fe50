//! Cutting products up for the panel kernel: a few ways for each tile, of which the estimate picks one.

use cuda_copy_kernels::gemm::{Cut, Listing, PanelBatch, PanelGeometry, Tile};
use smallvec::SmallVec;

use super::estimate::{Card, Work};
use super::tables;

/// Every product of many shapes gets the scratch memory of the largest, so that needs a cap.
const MOST_PARTIAL_SUMS: u64 = 1 << 24;

/// A kind of block.
#[derive(Clone, Copy)]
struct Block {
    warps: u32,
    /// Of a stage, for each warp.
    stage_bytes: u32,
    /// The warps that a multiprocessor should get.
    busy_warps: u32,
}

/// The five that together did best, out of 24 in a sweep on an H200, from the most useful.
const BLOCKS: [Block; 5] = [
    Block::new(4, 4096, 16),
    Block::new(1, 7168, 8),
    Block::new(8, 4096, 16),
    Block::new(2, 7168, 8),
    Block::new(4, 7168, 8),
];

impl Block {
    const fn new(warps: u32, stage_bytes: u32, busy_warps: u32) -> Self {
        Self {
            warps,
            stage_bytes,
            busy_warps,
        }
    }
}

/// The size of the pieces, if `all` is cut into as few equal ones as have at most `most` each.
fn evenly(all: u32, most: u32) -> u32 {
    all.div_ceil(all.div_ceil(most.max(1)).max(1))
}

/// Whether one of `tiles` is worth an estimate: it is not mostly empty, and a result is not many of them wide
/// where a larger one fits.
fn suits(tile: Tile, tiles: &[Tile], [m, n, _]: [u32; 3]) -> bool {
    let fits = |tile: &&Tile| {
        let [rows, columns] = tile.extents();
        tiles.iter().take(2).any(|it| it == *tile)
            || m <= rows && rows <= 16
            || rows / 2 < m && columns / 2 < n
    };
    let is_narrow = n > 4 * tile.extents()[1].max(4);
    fits(&&tile) && (!is_narrow || tiles.iter().rfind(fits) == Some(&tile))
}

/// Fills blocks of this kind with `tile`. A block takes fewer rows where that gives the GPU enough blocks or a
/// stage enough terms, and its spare threads share the sums. If blocks are still too few, several share each sum.
fn cut(card: &Card, work: &Work, batch: &PanelBatch, tile: Tile, block: Block) -> Cut {
    let ([m, n, k], [height, width], size) = (work.mnk, tile.extents(), work.input.bytes());
    let (slots, step) = (32 * block.warps / tile.threads(), tile.terms(work.input));
    let stage = block.warps * block.stage_bytes / size;
    let wanted = (card.gpu.multiprocessors * block.busy_warps / block.warps).max(1);

    // A panel near a square reads the least.
    let [all_down, all_across] = tile.counts(m, n);
    let across = evenly(all_across, (2 * slots * height / width).isqrt().min(slots));
    let (columns, filling) = (n.min(across * width), slots / across);
    let bands = batch
        .levels
        .count()
        .saturating_mul(all_across.div_ceil(across).into());
    let bands = u32::try_from(bands).unwrap_or(u32::MAX);
    let spread = all_down.div_ceil((wanted / bands).max(1));
    // The rows of tiles whose whole sums and results fit in two stages' room.
    let row = |operand: usize, length: u32| match (batch.inner[operand], batch.line_step(operand)) {
        (1, Some(step)) => step.clamp(length, length + 24 / size),
        _ => length,
    };
    let room = (2 * stage).saturating_sub(columns.saturating_mul(k));
    let whole = room / row(0, k).saturating_add(row(2, columns)) / height;
    let most = if whole >= filling {
        (whole / filling * filling).min(spread)
    } else {
        // Memory is fast only for a few sectors in a row.
        let (terms, rows) = match batch.inner[0] {
            0 => (16, 128 / size),
            _ => (256 / size, 0),
        };
        let least = rows.max(2 * columns).div_ceil(height);
        (stage / terms / height).min(spread).max(least).min(filling)
    };
    let down = evenly(all_down, most);
    let (rows, tiles) = (m.min(down * height), down * across);
    let parts = (slots / tiles).min(k / (2 * step).max(8)).max(1);

    // A chunk is whole steps, and a multiple of 16 bytes.
    let stride = parts * step;
    let grain = stride << (16 / size).ilog2().saturating_sub(stride.trailing_zeros());
    let grains = (stage / (rows + columns) / grain).max(1);
    let blocks = bands.saturating_mul(all_down.div_ceil(down));
    let slices = match tiles <= slots && blocks < card.gpu.multiprocessors * 3 / 4 {
        true => (wanted / blocks).min(k / (2 * grains * grain)).max(1),
        false => 1,
    };
    let all = k.div_ceil(slices).div_ceil(grain).max(1);
    let is_one_chunk = tiles > slots || all <= 2 * grains;
    Cut {
        tile,
        panel: [rows, columns],
        threads: (slots.min(tiles * parts) * tile.threads()).next_multiple_of(32),
        parts,
        chunk: grain
            * if is_one_chunk {
                all
            } else {
                evenly(all, grains)
            },
        slices,
    }
}

/// The launch with the least estimate, if one fits the card. `work` has the shape to cut for, with m at least n.
/// With `may_slice`, it may need scratch memory.
pub(super) fn fastest(
    card: &Card,
    work: &Work,
    batch: &PanelBatch,
    may_slice: bool,
) -> Option<(f32, PanelGeometry)> {
    let tiles = card.gpu.has_panels().then(|| Tile::of_panels(work.input))?;
    // Many shapes are cut anew in each call, so they try fewer.
    let blocks = match batch.listing {
        Listing::Products => &BLOCKS[..3],
        _ => &BLOCKS,
    };
    let mut cuts = SmallVec::<[(f32, Cut); 20]>::new();
    for &tile in tiles.iter().filter(|&&it| suits(it, tiles, work.mnk)) {
        for &block in blocks {
            let mut cut = cut(card, work, batch, tile, block);
            cut.slices = if may_slice { cut.slices } else { 1 };
            if cuts.iter().all(|(_, other)| *other != cut) {
                let time = card.panels(work, batch, &cut) + finding(card, work, batch, &cut);
                cuts.push((time, cut));
            }
        }
    }
    cuts.sort_by(|a, b| a.0.total_cmp(&b.0));
    cuts.into_iter().find_map(|(time, cut)| {
        let fits = |it: &PanelGeometry| {
            it.shared_bytes + 1024 <= card.gpu.shared_bytes
                && it.partial_sums() <= MOST_PARTIAL_SUMS
        };
        Some((time, batch.geometry(cut).filter(fits)?))
    })
}

/// The time that blocks take to find their products in a table, and that those take which find no work.
fn finding(card: &Card, work: &Work, batch: &PanelBatch, cut: &Cut) -> f32 {
    let panels = |[m, n, _]: [u32; 3]| {
        m.div_ceil(cut.panel[0]) as f32 * n.div_ceil(cut.panel[1]) as f32 * cut.slices as f32
    };
    let words = match batch.listing {
        Listing::Even => return 0.0,
        Listing::Addresses | Listing::SwappedAddresses => 3,
        Listing::Products => 8,
    };
    let blocks = batch.levels.count() as f32 * panels(batch.first.shape.mnk);
    let idle = (blocks - work.count * panels(work.mnk)).max(0.0);
    let is_read_once = tables::is_read_once(batch.levels.count(), blocks as u64);
    tables::time(words * batch.levels.count() as usize, is_read_once)
        + card.idling(idle, cut.threads)
}
