//! Checking a large result at some of its elements.

use anyhow::Result;
use cuda_copy::{Buffer, Complex};
use fastrand::Rng;

use super::operands::Number;
use crate::bench::Bench;

/// What C holds before a call that adds to it.
const OLD: f64 = 3.0;
/// The host adds up about so many terms to check a call.
const TERMS: usize = 1 << 16;

/// An element of C, with its exact sum.
pub struct Sample {
    pub product: usize,
    pub element: [usize; 2],
    pub place: usize,
    pub sum: Complex<f64>,
}

/// What C must be filled with before a call that is checked: what it adds to, or else NaN.
pub fn before<T: Number>(adds: bool) -> T {
    T::nearest(if adds { OLD } else { f64::NAN })
}

/// Of `count` results with sums of about `terms`: the corners of the first and the last, and random elements, many of
/// them on an edge.
pub fn choose(
    count: usize,
    extents: impl Fn(usize) -> [usize; 2],
    terms: usize,
) -> impl Iterator<Item = (usize, [usize; 2])> {
    let mut rng = Rng::with_seed(1);
    (0..(TERMS / terms).clamp(12, 256)).map(move |turn| {
        let mut choose = |len: usize, bit: usize| match (turn, rng.u8(..8)) {
            (..8, _) => (turn >> bit & 1) * (len - 1),
            (_, 0) => len - 1,
            _ => rng.usize(..len),
        };
        let index = choose(count, 2);
        let [rows, columns] = extents(index);
        (index, [choose(rows, 1), choose(columns, 0)])
    })
}

/// Describes the first sample that is wrong after one call, if any is.
pub fn fault<T: Number>(
    b: &Bench,
    out: &Buffer<T>,
    adds: bool,
    samples: &[Sample],
) -> Result<Option<String>> {
    let elements = samples.iter().map(|it| out.slice(it.place..=it.place));
    let found = b
        .setup
        .download_many(elements.collect::<Result<Vec<_>, _>>()?)?
        .wait()?;
    let old = if adds { OLD } else { 0.0 };
    Ok(samples
        .iter()
        .zip(found.iter())
        .find_map(|(sample, found)| {
            // cuBLAS may round the sum to C's type before it adds.
            let right =
                [sample.sum, T::nearest(sample.sum).exact()].map(|sum| T::nearest(sum + old));
            let Sample {
                product, element, ..
            } = sample;
            (!right.contains(found)).then(|| {
                format!(
                    "element {element:?} of product {product} is {found:?}, not {:?}",
                    right[0]
                )
            })
        }))
}
