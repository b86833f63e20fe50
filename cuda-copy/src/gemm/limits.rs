//! Where one route is faster than another. The figures come from sweeps on an H200.

use cuda_copy_kernels::gemm::{Batch, Gpu, Input, Product, Shape, Spacing};

/// So few multiplications take less time than cuBLAS needs to start.
const NEXT_TO_NOTHING: u64 = 1 << 23;
/// A thread sums along the whole of k, so a longer one leaves too few of them.
const LONGEST_SUM: u32 = 128;

fn multiplications(shape: &Shape) -> f64 {
    shape.elements()[2] as f64 * f64::from(shape.mnk[2])
}

/// Whether the uniform kernel beats cuBLAS on a batch that fits it. With `folds`, cuBLAS would get
/// the batch as one product.
pub(super) fn uniform_wins(batch: &Batch, gpu: Gpu, tf32: bool, folds: bool) -> bool {
    let [m, n, k] = batch.shape.mnk;
    let work = multiplications(&batch.shape);
    if k <= LONGEST_SUM && work * batch.count as f64 <= NEXT_TO_NOTHING as f64 {
        return true;
    }
    let mut moved = batch.shape.elements();
    if let (true, Spacing::Even { steps, .. }) = (folds, batch.spacing) {
        moved[usize::from(steps[1] == 0)] = 0;
    }
    // The side of the cube with as many multiplications for each element moved.
    let side = 3.0 * work / moved.iter().sum::<u64>() as f64;
    let (longest_side, longest_sum) = match batch.input {
        Input::F32 if tf32 => (34.0, 64),
        Input::F32 => (43.0, 64),
        // Just past 32, cuBLAS leaves most of its tiles empty.
        Input::F64 if m.min(n) > 32 && m.max(n).max(k) < 40 => (39.0, 39),
        Input::F64 => (25.0, 36),
        input if !gpu.has_warp_tiles(input) => (24.0, 64),
        // cuBLAS has its fast kernels only for multiples of 16 bytes.
        _ if (m | n | k).is_multiple_of(8) => (33.0, 64),
        _ => (52.0, 64),
    };
    let is_tiny = m.saturating_mul(n) <= 32 && k <= 96;
    side <= longest_side + 0.01 && (k <= longest_sum || is_tiny)
}

/// Whether the uniform kernel should take a batch in slabs: a few rows of 16-bit floats against a long
/// operand that is read in wide units, as in attention over a key cache. cuBLAS runs at half speed
/// unless that length is a multiple of 8.
pub(super) fn slabs_win(batch: &Batch, gpu: Gpu) -> bool {
    let (long, shape) = match batch.shape.mnk {
        [m, n, _] if m > n => (0, batch.shape.transpose()),
        _ => (1, batch.shape),
    };
    let ([m, n, k], [along, between]) = (shape.mnk, shape.strides[1]);
    let starts = match batch.spacing {
        Spacing::Even { first, steps } => (first[long] / 2) | u64::from(steps[long]),
        Spacing::Listed { bits } => bits[long] / 2,
    };
    let is_wide = along == 1 && (starts | u64::from(between | k)).is_multiple_of(8);
    gpu.has_warp_tiles(batch.input) && m <= 16 && k <= 256 && !n.is_multiple_of(8) && is_wide
}

/// Whether the mixed kernel should take this one of many shapes.
#[inline]
pub(super) fn mixed_wins(product: &Product) -> bool {
    product.threads() <= cuda_copy_kernels::gemm::MOST_THREADS
        && product.shape.mnk[2] <= LONGEST_SUM
}

/// Whether one of many shapes has work enough for a cuBLAS call of its own: about 10 µs. Such a call
/// has better kernels than the grouped one.
pub(super) fn earns_a_call(shape: &Shape, count: usize, input: Input) -> bool {
    let bytes = shape.elements().iter().sum::<u64>() as f64 * f64::from(input.bytes());
    let (count, enough) = (count as f64, if input.bytes() == 2 { 2e9 } else { 2e8 });
    count * multiplications(shape) >= enough || count * bytes >= 32e6
}
