//! The time of our own kernels.

use cuda_copy_kernels::gemm::{
    Cut, Geometry, Listing, MOST_THREADS, PanelBatch, Product, STAGES, Tile, Uniform,
};

use super::{Card, LAUNCH, NEXT_LAUNCH, Work, overlapped};

/// Our kernels take so many times as long as the peak rate of memory would.
const OF_PEAK: f32 = 1.2;
/// The same for the bytes that blocks ask the L2 cache for.
const CACHE_OF_PEAK: f32 = 0.8;
/// The bytes that one multiprocessor draws in a clock.
const BYTES_A_CLOCK: f32 = 120.0;
/// The clocks from one instruction of a warp to its next.
const STALL: f32 = 3.1;
/// The least clocks of a step, which waits for shared memory.
const STEP: f32 = 24.0;
/// Blocks of many shapes end at different times.
const UNEVEN: f32 = 1.35;

/// A launch.
struct Load {
    blocks: f32,
    threads: u32,
    registers: u32,
    shared_bytes: u32,
    /// What each block asks the L2 cache for.
    cache_bytes: f32,
    /// What each warp issues.
    instructions: f32,
    /// The steps among those.
    steps: u32,
}

/// The steps of the mixed kernel that a block takes for this product, at about 0.1 µs each.
#[inline]
pub(in crate::gemm) fn mixed_steps(product: &Product) -> u64 {
    u64::from(product.threads().div_ceil(MOST_THREADS)) * (u64::from(product.shape.mnk[2]) + 4)
}

/// A warp's reads of A or B in one step.
#[derive(Clone, Copy)]
struct Reads {
    /// The lines that one of them touches, and a number with the alignment of the distances between those.
    lines: u32,
    apart: u32,
    is_aligned: bool,
}

impl Reads {
    /// The instructions that each is worth more, where lines meet in a bank of shared memory. No padding keeps
    /// lines of whole units apart by less than a unit, and a run has no padding.
    fn conflicts(self, tile: Tile) -> f32 {
        let ways = (self.lines << (self.apart | 128).trailing_zeros()).div_ceil(128);
        match tile.threads() {
            // The first few hide behind the sums.
            1 => 1.5 * ways.saturating_sub(1) as f32 + 2.5 * ways.saturating_sub(4) as f32,
            _ if self.is_aligned => 0.0,
            _ => 2.0 * ways.saturating_sub(1) as f32,
        }
    }
}

fn reads(batch: &Uniform, tile: Tile, input: usize) -> Reads {
    let (operand, across) = (&batch.operands[input], batch.tiles_across.value);
    let (line_pitch, [outer_pitch, matrix_pitch]) = (
        operand.row_pitch.max(operand.column_pitch),
        operand.level_pitches,
    );
    let starts = line_pitch
        | matrix_pitch
        | if batch.products[0] > batch.inner_products.value {
            outer_pitch
        } else {
            0
        };
    let is_aligned = (starts
        | if operand.unit_bytes == 0 {
            operand.address as u32
        } else {
            0
        })
    .is_multiple_of(16);
    if tile.threads() > 1 {
        return Reads {
            lines: 8,
            apart: line_pitch,
            is_aligned,
        };
    }
    let own = [
        (
            32_u32.div_ceil(across).min(batch.tiles_down),
            operand.row_pitch,
        ),
        (across.min(32), operand.column_pitch),
    ];
    let matrices = (32 / batch.tiles.value).min(batch.products[0]);
    let axes = [own[input], (matrices, matrix_pitch)].into_iter();
    let (lines, apart) = (axes.filter(|&(count, pitch)| count > 1 && pitch > 0))
        .fold((1, 0), |(lines, apart), (count, pitch)| {
            (lines * count, apart | pitch)
        });
    Reads {
        lines,
        apart,
        is_aligned,
    }
}

impl Card {
    /// No kernel of ours is faster.
    pub(in crate::gemm) fn least(&self, work: &Work) -> f32 {
        LAUNCH + OF_PEAK * self.moving(work.all_bytes())
    }

    fn time(&self, bytes: f32, load: Load) -> f32 {
        let multiprocessors = self.gpu.multiprocessors as f32;
        let each = (load.blocks / multiprocessors).ceil();
        let resident = ((self.gpu.shared_bytes + 1024) / (load.shared_bytes + 1088))
            .min((64 << 10) / (load.registers * load.threads))
            .clamp(1, 32);
        let memory =
            (OF_PEAK * bytes).max(CACHE_OF_PEAK * each * multiprocessors * load.cache_bytes);
        // A multiprocessor issues for four warps in a clock.
        let issue = each * (load.threads / 32) as f32 * load.instructions / 4.0;
        let alone = load.cache_bytes / BYTES_A_CLOCK
            + (STALL * load.instructions).max(STEP * load.steps as f32);
        let waits = (each / resident as f32).max(1.0) * alone;
        LAUNCH
            + overlapped([
                self.moving(memory),
                self.lasting(issue),
                self.lasting(waits),
            ])
    }

    /// The instructions of a warp that sums `rounds` tiles, in `steps` steps each.
    fn summing(
        &self,
        work: &Work,
        tile: Tile,
        [rounds, steps]: [u32; 2],
        [a, b]: [Reads; 2],
    ) -> f32 {
        let [step, fixed] =
            (tile.instructions(work.input, [a.is_aligned, b.is_aligned])).map(|it| it as f32);
        let ([rows, columns], slowdown) = (tile.extents(), self.slowdown(work.input));
        let terms = (rows * columns * tile.terms(work.input) / tile.threads()) as f32;
        let terms = if work.input.is_complex() {
            4.0 * terms
        } else {
            terms
        };
        let step = step + rows as f32 * a.conflicts(tile) + columns as f32 * b.conflicts(tile);
        let step = step.max(2.0 * terms * (slowdown - 1.0));
        rounds as f32 * (steps as f32 * step + if work.reads_c { 1.5 } else { 1.0 } * fixed)
    }

    pub(in crate::gemm) fn uniform(&self, work: &Work, geometry: &Geometry<Uniform>) -> f32 {
        let (batch, threads) = (&geometry.parameter, geometry.threads);
        let tile = Tile::UNIFORM[batch.tile as usize];
        let rounds = (batch.products[0] * batch.tiles.value * tile.threads()).div_ceil(threads);
        let (mut copying, mut cache_bytes) = (0.0, work.all_bytes() / geometry.blocks as f32);
        for (role, operand) in batch.operands.iter().enumerate() {
            let size = u32::from(operand.element_bytes);
            let units = operand.divisions[0].units as f32;
            if operand.level_pitches[1] == 0 {
                cache_bytes += units * operand.unit_bytes.max(size) as f32;
            }
            let each = match operand.unit_bytes {
                0 => 20.0 * size as f32 / 16.0,
                _ => 65.0,
            };
            copying += units * each * if role == 2 && work.reads_c { 2.0 } else { 1.0 };
        }
        let steps = batch.mnk[2].div_ceil(tile.terms(work.input));
        let summing = self.summing(
            work,
            tile,
            [rounds, steps],
            [0, 1].map(|it| reads(batch, tile, it)),
        );
        let load = Load {
            blocks: geometry.blocks as f32,
            threads,
            registers: Uniform::registers(work.input),
            shared_bytes: geometry.shared_bytes,
            cache_bytes,
            steps: rounds * steps,
            instructions: 30.0 + summing + copying / threads as f32,
        };
        self.time(work.all_bytes(), load)
    }

    /// `work` has the shape that `cut` was made for. A batch of many shapes has more blocks than that needs.
    pub(in crate::gemm) fn panels(&self, work: &Work, batch: &PanelBatch, cut: &Cut) -> f32 {
        let ([m, n, k], [rows, columns], tile) = (work.mnk, cut.panel, cut.tile);
        let panels = [m.div_ceil(rows), n.div_ceil(columns)].map(|it| it as f32);
        let chunks = k.div_ceil(cut.slices).div_ceil(cut.chunk).max(1);
        let (terms, depth) = (k.min(cut.chunk), k.min(chunks * cut.chunk));
        let [down, across] = tile.counts(rows, columns);
        let rounds = (down * across * tile.threads() * cut.parts).div_ceil(cut.threads);
        let steps = depth.div_ceil(cut.parts * tile.terms(work.input));

        let threads = [32_u32.div_ceil(across).min(down), across.min(32)];
        let reads = [0, 1].map(|input| {
            let pitch =
                (batch.line_step(input)).map_or(0, |it| it.wrapping_mul(work.input.bytes()));
            let has_lines_at_once = batch.inner[input] != input && cut.parts == 1;
            Reads {
                lines: if has_lines_at_once && tile.threads() == 1 {
                    threads[input]
                } else {
                    1
                },
                apart: pitch | 16,
                is_aligned: (pitch | batch.first.addresses[input] as u32).is_multiple_of(16),
            }
        });

        let of_inputs = depth as f32 / terms.max(1) as f32;
        let [a, b, c] = [[rows, terms], [terms, columns], cut.panel];
        let [a, b, c] =
            [(0, a), (1, b), (2, c)].map(|(it, extents)| Window::new(batch, it, extents));
        let of_c = if work.reads_c { 2.0 } else { 1.0 };
        let copying = of_inputs * (a.instructions + b.instructions) + of_c * c.instructions;
        let cache_bytes = of_inputs * (a.cache_bytes + b.cache_bytes) + of_c * c.cache_bytes;

        let (ring, cells) = ((a.room + b.room) * chunks.min(STAGES), rows * columns);
        let (shared_bytes, adding) = if cut.parts > 1 || cut.slices > 1 {
            let adding = 4.9 * (cells.div_ceil(cut.threads) * (cut.parts + 6)) as f32;
            (ring.max(cut.parts * cells * work.input.sum_bytes()), adding)
        } else if work.reads_c || rounds > 1 {
            (ring + c.room, 0.0)
        } else {
            (ring.max(c.room), 0.0)
        };
        let blocks = work.count * panels[0] * panels[1] * cut.slices as f32;
        let load = Load {
            blocks,
            threads: cut.threads,
            registers: tile.registers(work.input),
            shared_bytes,
            cache_bytes: cache_bytes * m as f32 / (panels[0] * rows as f32),
            steps: rounds * steps,
            instructions: 145.0
                + 220.0 * chunks as f32
                + self.summing(work, tile, [rounds, steps], reads)
                + copying / (cut.threads / 32) as f32
                + adding,
        };
        let time = match cut.slices {
            1 => self.time(work.all_bytes(), load),
            slices => {
                let partials = 8.0 * blocks * cells as f32;
                self.time(work.all_bytes() + partials, load) + NEXT_LAUNCH + 0.03 * slices as f32
            }
        };
        match batch.listing {
            Listing::Products => LAUNCH + UNEVEN * (time - LAUNCH),
            _ => time,
        }
    }

    /// The time of blocks that do little but start.
    pub(in crate::gemm) fn idling(&self, blocks: f32, threads: u32) -> f32 {
        self.lasting(blocks / self.gpu.multiprocessors as f32 * (150 + threads) as f32)
    }
}

/// One copy of a window between global and shared memory.
struct Window {
    /// Of all warps together.
    instructions: f32,
    cache_bytes: f32,
    room: u32,
}

impl Window {
    #[inline]
    fn new(batch: &PanelBatch, operand: usize, extents: [u32; 2]) -> Self {
        let (inner, size) = (batch.inner[operand], batch.element_bytes(operand));
        let (lines, line) = (extents[1 - inner], extents[inner] * size);
        let known = (batch.line_step(operand)).map(|step| step.saturating_mul(size));
        let pitch = known.unwrap_or(u32::MAX);
        let is_near = pitch < line + 32;
        let starts = known.unwrap_or(0) | batch.first.addresses[operand] as u32;
        let is_skewed = !starts.is_multiple_of(16);
        // The ends of each line of C are stored apart.
        let has_ends = operand == 2 && is_skewed && pitch != line;
        let ends = if has_ends { 12.0 * lines as f32 } else { 0.0 };
        if lines <= 1 || is_near && (pitch <= 32 || !pitch.is_multiple_of(16)) {
            let bytes = lines.saturating_sub(1) * pitch + line;
            return Self {
                instructions: 13.0 * (bytes / 512 + 1) as f32 + ends,
                cache_bytes: bytes as f32 + 1.5 * ends,
                room: bytes + 16,
            };
        }
        let units = lines * (line.div_ceil(16) + u32::from(is_skewed));
        Self {
            instructions: if is_skewed { 40.0 } else { 26.0 } * units.div_ceil(32) as f32 + ends,
            cache_bytes: (16 * units + if is_near { 0 } else { 35 * lines }) as f32 + 1.5 * ends,
            room: lines * (line + 24),
        }
    }
}
