//! Random jobs, over every call, type, layout and spacing.

use cuda_copy::Activation;
use cuda_copy_tests::data::{log_uniform, pick};
use fastrand::Rng;

use super::job::{Call, Job};
use super::store::{Spacing, Store};
use super::types::{ALL, C64, C128};

const FAR: usize = 1 << 31;

/// How large a job may be, and how many run at once.
#[derive(Clone, Copy)]
pub struct Limits {
    pub threads: usize,
    /// The elements of one shape's operands, and its multiplications, unless one sum has more.
    pub elements: usize,
    pub work: usize,
    pub longest_sum: usize,
    /// The bytes that the one operand with a far stride may span. With 0 there is none.
    pub span: usize,
    pub has_8_bit_floats: bool,
    pub has_integers: bool,
    pub has_scale_vectors: bool,
}

/// What is far in one operand.
#[derive(Clone, Copy, PartialEq)]
enum Far {
    /// The next line is 2 GiB or more away.
    Line,
    /// The last line is 2³⁰ or 2³¹ elements away, or a little more.
    End,
    Matrix,
}

/// A job, and whether one of its operands spans gigabytes.
pub fn draw(seed: u64, limits: Limits) -> (Job, bool) {
    let rng = &mut Rng::with_seed(seed);
    let call = pick(
        rng,
        [
            Call::Single,
            Call::Strided,
            Call::Even,
            Call::Listed,
            Call::Fused,
        ],
    );
    let types = match call {
        Call::Fused if limits.has_8_bit_floats && rng.bool() => ALL[rng.usize(6..ALL.len())],
        Call::Fused => ALL[rng.usize(..7)],
        _ if rng.u8(..4) == 0 => pick(rng, [C64, C128]),
        _ => ALL[rng.usize(..6)],
    };
    let types = if types.is_integer() && !limits.has_integers {
        ALL[0]
    } else {
        types
    };
    let is_fused = call == Call::Fused && !types.is_integer();
    let mut job = Job {
        seed,
        alpha: if types.is_integer() {
            1.0
        } else {
            pick(rng, [1.0, 1.0, 1.0, 1.0, -1.0, -1.0, 2.0, 2.0, 0.0])
        },
        beta: pick(
            rng,
            [0.0, 0.0, 1.0, if types.is_integer() { 1.0 } else { -2.0 }],
        ),
        bias: (is_fused && rng.bool()).then(|| pick(rng, [0, 0, 1, 8])),
        activation: (is_fused && rng.u8(..4) == 0).then_some(Activation::Relu),
        is_scaled: is_fused && types.is_narrow() && rng.bool(),
        conjugated: [(); 2].map(|()| types.is_complex() && rng.bool()),
        is_replayed: rng.u8(..8) == 0,
        tf32: types.formats[0].size == 4 && rng.bool(),
        ..Job::new(types, call, 1, [1; 3])
    };
    let shapes = if call == Call::Listed {
        pick(rng, [1, 1, 2, 5])
    } else {
        1
    };
    let far = (rng.u8(..16) == 0 && limits.span > 0).then(|| {
        (
            rng.usize(..3),
            pick(rng, [Far::Line, Far::End, Far::Matrix]),
        )
    });
    job.runs = (0..shapes)
        .map(|index| run(rng, &job, limits, far.filter(|_| index == 0)))
        .collect();
    if job.is_scaled && limits.has_scale_vectors {
        let lines = |it: usize| (job.runs[0][it].shape[it], job.runs[0][it].count);
        job.scales = [0, 1]
            .map(lines)
            .map(|(lines, count)| pick(rng, [1, lines, lines * count]));
    }
    (job, far.is_some())
}

fn run(rng: &mut Rng, job: &Job, limits: Limits, far: Option<(usize, Far)>) -> [Store; 3] {
    let (types, sizes) = (job.types, job.types.formats.map(|it| it.size));
    // cuBLAS's fastest kernels need multiples of 16 bytes.
    let is_tidy = types.is_narrow() || rng.u8(..3) > 0;
    let units = sizes.map(|size| match is_tidy {
        true if types.is_integer() && rng.bool() => 4,
        true => 16 / size,
        false => 1,
    });
    let row_major = [
        types.is_narrow() || rng.bool(),
        !types.is_narrow() && rng.bool(),
        job.bias.is_some() || rng.bool(),
    ];
    // Of m, n and k, the one that counts each operand's lines, and the one along them.
    let axes =
        [(0, [0, 2]), (1, [2, 1]), (2, [0, 1])].map(|(it, [rows, cols])| match row_major[it] {
            true => [rows, cols],
            false => [cols, rows],
        });

    let k = log_uniform(rng, 1, limits.longest_sum);
    let k = match rng.u8(..40) {
        0 => 0,
        // A few terms past whole stages are what a split sum loses.
        1..20 => (k / (8 * units[0]) * 8 + 1) * units[0],
        _ => k,
    };
    let most = if job.call == Call::Single {
        1
    } else {
        pick(rng, [1, 8, 300])
    };
    let mut counts = [
        log_uniform(rng, 1, 2048),
        log_uniform(rng, 1, 2048),
        k,
        log_uniform(rng, 1, most),
    ];
    loop {
        let [m, n, k, count] = counts;
        let fits =
            count * ((m + n) * k + m * n) <= limits.elements && count * m * n * k <= limits.work;
        if fits || m * n * count == 1 {
            break;
        }
        let axis = pick(rng, [0, 1, 3]);
        counts[axis] = counts[axis].div_ceil(2);
    }
    for it in (0..3).filter(|_| types.is_narrow() || is_tidy && rng.u8(..4) > 0) {
        counts[axes[it][1]] = counts[axes[it][1]].next_multiple_of(units[it]);
    }
    let far = far.map(|(it, kind)| {
        let (size, axis) = (sizes[it], if kind == Far::Matrix { 3 } else { axes[it][0] });
        let least = match kind {
            Far::End => pick(rng, [FAR / 2, FAR]).div_ceil(counts[axis].max(3) - 1),
            Far::Matrix if size <= 2 && rng.bool() => FAR,
            // A leading dimension has 31 bits.
            _ => (FAR / size).min(FAR - 4096),
        };
        let distance = least.next_multiple_of(units[it]) + rng.usize(..64) * units[it];
        let most = limits.span / (distance * size);
        // With 8-bit inputs the same size may be the length of other lines, and must stay whole.
        if !types.is_narrow() || axes.iter().all(|other| other[1] != axis) {
            counts[axis] = counts[axis].min(most);
        }
        (
            it,
            kind,
            if counts[axis].max(1) <= most {
                distance
            } else {
                0
            },
        )
    });

    let ([m, n, k, count], shared) = (counts, rng.usize(..5));
    std::array::from_fn(|it| {
        let count = if it == shared && it < 2 { 1 } else { count };
        let dense = Store::dense(count, [[m, k], [k, n], [m, n]][it], row_major[it]);
        let takes_any_strides =
            it < 2 && !is_tidy && !matches!(job.call, Call::Strided | Call::Fused);
        let far = far.and_then(|(which, kind, distance)| (which == it).then_some((kind, distance)));
        space(rng, dense, units[it], takes_any_strides, far)
    })
}

/// Gives `store` gaps that are multiples of `unit`.
fn space(
    rng: &mut Rng,
    store: Store,
    unit: usize,
    takes_any_strides: bool,
    far: Option<(Far, usize)>,
) -> Store {
    let [lines, length] = store.lines();
    let is_interleaved = far.map_or(rng.u8(..4) == 0, |(kind, _)| kind != Far::Matrix);
    let across = if takes_any_strides && !is_interleaved {
        pick(rng, [1, 1, 2, 3])
    } else {
        1
    };
    let mut gap = || unit * pick(rng, [0, 0, 0, 1, 3, 8]);
    let (offset, width) = (
        gap(),
        (length * across).max(1).next_multiple_of(unit) + gap(),
    );
    let distance = far.map_or(0, |(_, distance)| distance);
    let spacing = match is_interleaved {
        true => Spacing::Interleaved {
            pitch: (store.count * width + gap()).max(distance),
            width,
        },
        false => Spacing::Stacked {
            pitch: width,
            gap: (distance.div_ceil(width).saturating_sub(lines)).max(rng.usize(..2)),
        },
    };
    Store {
        offset,
        across,
        spacing,
        ..store
    }
}
