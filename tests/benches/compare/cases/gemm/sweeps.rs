//! Large even batches of square matrices, beside cuBLAS's strided call. The plot is drawn from these.

use anyhow::Result;
use cuda_copy_tests::product::Product;

use super::operands::{Inputs, Number, Results, scalars};
use crate::MIB;
use crate::bench::Bench;

/// A batch holds this much an operand, or that many matrices.
const BYTES: usize = 256 * MIB;
const COUNT: usize = 4 << 20;

const SIDES: [usize; 31] = [
    1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 16, 17, 20, 23, 24, 25, 28, 31, 32, 33, 39, 40, 43, 48, 52, 57,
    64, 96, 128, 256, 512,
];

pub fn cubes<T: Number>(b: &Bench) -> Result<()> {
    let len = b.scale(BYTES, 1 << 16) / size_of::<T>();
    let (inputs, [alpha, beta]) = (Inputs::<T>::new(b, [len; 2])?, scalars::<T>());
    for side in SIDES.into_iter().filter(|side| side * side <= len) {
        let (first, count) = (
            Product::new([side; 3], [0; 3]),
            COUNT.min(len / (side * side)),
        );
        let used = count * side * side;
        let [left, right] =
            (inputs.buffers.each_ref()).map(|it| it.slice(..used)?.matrices(side, side));
        let (left, right) = (left?, right?);
        let mut out = Results::new(b, &inputs, count, move |index| first.nth(index))?;
        let ours = b.ours(|queue| {
            let figure = b.time(&mut out, |out, _| {
                let c = out.buffer.matrices_mut(side, side)?;
                Ok(queue
                    .gemm_batched(alpha, left.clone(), right.clone(), beta, c)?
                    .wait()?)
            })?;
            Ok(figure.moving(3 * used * size_of::<T>()))
        })?;
        b.compare_at(&side.to_string(), &ours, out.strided(b));
    }
    Ok(())
}
