//! A step that multiplies tensors with any strides: two levels of real or complex matrices.

use anyhow::Result;
use bytemuck::cast_slice;
use cuda_copy::{Complex, Matrices, MatricesMut, Output, Slice, SliceMut, Space};
use cuda_copy_tests::real::Value;
use fastrand::Rng;

use super::compute::lay_out;
use super::turn::{Turn, pick};

/// The strides of a dense tensor whose axes are in some order, with none for the `shared` axis, and its elements.
fn dense(rng: &mut Rng, shape: [usize; 4], shared: usize) -> ([usize; 4], usize) {
    let order = pick(
        rng,
        [
            [3, 2, 1, 0],
            [3, 2, 1, 0],
            [2, 3, 1, 0],
            [3, 1, 2, 0],
            [1, 0, 3, 2],
        ],
    );
    let (mut strides, mut len) = ([0; 4], 1);
    for axis in order.into_iter().filter(|&axis| axis != shared) {
        (strides[axis], len) = (len, len * shape[axis]);
    }
    (strides, len)
}

/// The first buffer's matrices become the second's × the conjugates of the third's + beta × themselves.
pub fn gemm_strided(turn: &mut Turn<'_>) -> Result<()> {
    match turn.rng.bool() {
        true => multiply::<f32>(turn),
        false => multiply::<Complex<f32>>(turn),
    }
}

fn multiply<T: Value<Scalar = T> + Output<T>>(turn: &mut Turn<'_>) -> Result<()> {
    let Turn {
        rng,
        a: out,
        b: left,
        c: right,
        ..
    } = turn;
    let ([outer, inner], [m, n, k]) = (
        [(); 2].map(|()| rng.usize(2..4)),
        [(); 3].map(|()| rng.usize(1..4)),
    );
    let (shapes, beta) = (
        [[m, k], [k, n], [m, n]].map(|[x, y]| [outer, inner, x, y]),
        pick(rng, [0.0, 1.0]),
    );
    let shared = [pick(rng, [0, 1, 4]), pick(rng, [0, 1, 4]), 4];
    let tensors = [0, 1, 2].map(|it| dense(rng, shapes[it], shared[it]));
    let mut place = |it: usize, entry| {
        lay_out(
            rng,
            [tensors[it].1 * size_of::<T>() / 4].into_iter(),
            true,
            entry,
        )?
        .pop()
    };
    let (Some(lefts), Some(rights), Some(outs)) = (place(0, left), place(1, right), place(2, out))
    else {
        return Ok(());
    };
    left.make_exact(rng, &turn.other, &lefts)?;
    right.make_exact(rng, &turn.lane, &rights)?;
    if beta != 0.0 {
        out.make_exact(rng, &turn.other, &outs)?;
    }

    let queue = &turn.lane.queue;
    let call = |[a, b]: [Slice<'_, T>; 2], c: SliceMut<'_, T>| {
        let [a, b] = [(0, a), (1, b)]
            .map(|(it, slice)| Matrices::with_strides(slice, shapes[it], tensors[it].0));
        let c = MatricesMut::with_strides(c, shapes[2], tensors[2].0)?;
        queue.gemm_batched(T::nearest(1.0), a?, b?.conjugate(), T::nearest(beta), c)
    };
    let (a, b) = (left.words::<T>(&lefts)?, right.words::<T>(&rights)?);
    let c = out.buffer.slice_mut(outs.clone())?.cast::<T>()?;
    // The buffers are cut at any word, and a complex number must be aligned.
    if T::IS_COMPLEX {
        let [a, b, aligned] = [a, b, c.as_slice()].map(|it| queue.copy_to(Space::Device, it));
        let mut aligned = aligned?;
        call([a?.as_slice(), b?.as_slice()], aligned.as_slice_mut())?;
        queue.copy(c, &aligned)?;
    } else {
        call([a, b], c)?;
    }

    let (lhs, rhs, mut values) = (
        left.model::<T>(&lefts),
        right.model::<T>(&rights),
        out.model::<T>(&outs),
    );
    for at in 0..outer * inner * m * n {
        let place = |it: usize, row: usize, column: usize| {
            let [outer, next, down, across] = tensors[it].0;
            at / (m * n) / inner * outer
                + at / (m * n) % inner * next
                + row * down
                + column * across
        };
        let (row, column) = (at / n % m, at % n);
        let sum: Complex<f64> = (0..k)
            .map(|i| lhs[place(0, row, i)].exact() * rhs[place(1, i, column)].exact().conj())
            .sum();
        let cell = &mut values[place(2, row, column)];
        *cell = T::nearest(if beta == 0.0 { sum } else { sum + cell.exact() });
    }
    out.bytes[outs].copy_from_slice(cast_slice(&values));
    Ok(())
}
