//! Products that share an operand, as one: [A₀; A₁] × B = [C₀; C₁], and its transpose.

use cuda_copy_kernels::gemm::{Levels, Product, Shape};

use super::group::{
    Addresses, ElementBytes, Group, LONGEST_STEP, Places, distances, even_len, short, steps,
};

/// The shape of `rows` rows of products that share B, if they start with `top`, and if what follows
/// it is `steps` elements further on. It keeps A and C as cuBLAS can take them, and within the reach
/// of a 32-bit index.
fn stacked(top: &Shape, steps: [u32; 3], rows: u64) -> Option<Shape> {
    let [m, n, k] = top.mnk;
    if steps[1] != 0 || k == 0 || rows > LONGEST_STEP {
        return None;
    }
    let mut shape = *top;
    shape.mnk[0] = rows as u32;
    for (operand, columns) in [(0, k), (2, n)] {
        // A stride that `top` does not use is free to be whatever is needed.
        let [down, across] = top.strides[operand];
        let down = if m > 1 { down } else { steps[operand] };
        let across = if columns > 1 { across } else { 1 };
        let goes_on = u64::from(m) * u64::from(down) == u64::from(steps[operand]);
        let is_lines = across == 1 && down >= columns || down == 1 && u64::from(across) >= rows;
        let last = (rows - 1) * u64::from(down) + u64::from(columns - 1) * u64::from(across);
        if !goes_on || !is_lines || last > LONGEST_STEP {
            return None;
        }
        shape.strides[operand] = [down, across];
    }
    Some(shape)
}

/// The shape of `count` products of `shape` that are `steps` apart, as one.
fn joined(shape: &Shape, [a, b, c]: [u32; 3], count: usize) -> Option<Shape> {
    let stack =
        |top: &Shape, steps| stacked(top, steps, (count as u64).checked_mul(top.mnk[0].into())?);
    stack(shape, [a, b, c]).or_else(|| Some(stack(&shape.transpose(), [b, a, c])?.transpose()))
}

/// An evenly spaced group as one product.
pub(super) fn even(group: &Group) -> Option<Group> {
    match group.places {
        Places::Even {
            first,
            steps,
            count: count @ 2..,
        } => Some(Group {
            shape: joined(&group.shape, steps, count)?,
            places: Places::one(first),
        }),
        _ => None,
    }
}

/// A nested group with one of its levels as one product, or with both.
pub(super) fn nested(group: &Group) -> Option<Group> {
    let (first, levels) = group.places.levels();
    [levels, levels.turned()].into_iter().find_map(
        |Levels {
             counts,
             steps: [outer, inner],
         }| {
            let shape = joined(&group.shape, short(inner)?, counts[1] as usize)?;
            let steps = short(outer)?;
            let places = Places::Even {
                first,
                steps,
                count: counts[0] as usize,
            };
            let folded = Group { shape, places };
            even(&folded).or(Some(folded))
        },
    )
}

#[inline]
fn shares([x, y]: &[Addresses; 2]) -> bool {
    (x[0] == y[0]) | (x[1] == y[1])
}

/// Products of one shape, with each run of evenly spaced neighbours that can be one product as one.
/// `None` if no neighbours share an operand.
pub(super) fn runs(
    shape: &Shape,
    mut list: &[Addresses],
    sizes: ElementBytes,
) -> Option<Vec<Product>> {
    // With no early exit, this takes fewer instructions than `any`.
    let pairs = list.array_windows();
    if !pairs.fold(false, |any, pair| any | shares(pair)) {
        return None;
    }
    // The last run's distances and length, and what it became. The next is likely the same.
    let mut last = ([0; 3], 0, None);
    let mut folded = Vec::new();
    while let Some(pair) = list.first_chunk() {
        let (apart, len) = (
            distances(pair),
            if shares(pair) { even_len(list) } else { 2 },
        );
        if (apart, len) != (last.0, last.1) {
            last = (
                apart,
                len,
                steps(pair, sizes).and_then(|steps| joined(shape, steps, len)),
            );
        }
        // If the run is no one product, its last may still start another.
        let done = len - usize::from(last.2.is_none());
        match last.2 {
            Some(whole) => folded.push(Product::new(whole, list[0])),
            None => folded.extend(list[..done].iter().map(|&at| Product::new(*shape, at))),
        }
        list = &list[done..];
    }
    folded.extend(list.iter().map(|&at| Product::new(*shape, at)));
    Some(folded)
}

/// `top` with the rows of `next` below its own.
fn append(top: &Product, next: &Product, sizes: ElementBytes) -> Option<Product> {
    let ([m, n, k], [rows, next_n, next_k]) = (top.shape.mnk, next.shape.mnk);
    if (top.addresses[1], n, k, top.shape.conjugates)
        != (next.addresses[1], next_n, next_k, next.shape.conjugates)
    {
        return None;
    }
    let steps = steps(&[top.addresses, next.addresses], sizes)?;
    let shape = stacked(&top.shape, steps, u64::from(m) + u64::from(rows))?;
    // Each stride that `next` uses must be the same in the whole.
    let strides = next.shape.strides.as_flattened().iter();
    let mut axes =
        (strides.zip(shape.strides.as_flattened())).zip(next.shape.extents().into_iter().flatten());
    axes.all(|((its, whole), len)| len == 1 || its == whole)
        .then(|| Product::new(shape, top.addresses))
}

/// Products of many shapes, with each run of neighbours that can be one product as one. `None` if no
/// neighbours share an operand.
pub(super) fn neighbours(products: &[Product], sizes: ElementBytes) -> Option<Vec<Product>> {
    (products.array_windows()).position(|[x, y]| shares(&[x.addresses, y.addresses]))?;
    let mut folded: Vec<Product> = Vec::new();
    for next in products {
        let joined = |last: &Product| match [0, 1].map(|i| last.addresses[i] == next.addresses[i]) {
            [false, true] => append(last, next, sizes),
            [true, false] => Some(append(&last.transpose(), &next.transpose(), sizes)?.transpose()),
            _ => None,
        };
        match folded
            .last_mut()
            .and_then(|last| Some((joined(last)?, last)))
        {
            Some((joined, last)) => *last = joined,
            None => folded.push(*next),
        }
    }
    Some(folded)
}
