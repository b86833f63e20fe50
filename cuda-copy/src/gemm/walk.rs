//! Describing a batch product by product. The host's time for a long list is all spent here.

use std::hint::black_box;

use cuda_copy_kernels::gemm::{Product, Shape};

use super::group::{Addresses, Description, Group, Places, plain};
use super::operand::Operand;
use super::{element_bytes, input_of};
use crate::gemm::cublas::{GemmShape, batch_size};
use crate::{GemmElement, MatMut, MatRef, Operation, Output, Result};

/// An iterator that is too long is counted only this far, since it may never end.
const MOST_SURPLUS: usize = 1 << 24;
/// An iterator's word on its length is believed only this far.
const MOST_EXPECTED: usize = 1 << 20;

/// The allocation and layout of an operand's latest matrix.
struct Like<'a, T>(MatRef<'a, T>);

impl<'a, T: GemmElement> Like<'a, T> {
    /// The offset of `matrix`, which becomes the latest. Sets `changed` if it is not like the one before.
    #[inline(always)]
    fn offset_of(&mut self, matrix: MatRef<'a, T>, changed: &mut bool) -> u64 {
        let ((x, offset), (y, _)) = (matrix.identify(), self.0.identify());
        let is_flipped = input_of::<T>().is_complex() && matrix.conjugated != self.0.conjugated;
        // `==` would store both sides and call `memcmp`.
        if x[0] != y[0]
            || x[1] != y[1]
            || x[2] != y[2]
            || x[3] != y[3]
            || x[4] != y[4]
            || is_flipped
        {
            (self.0, *changed) = (matrix, true);
            // Otherwise the compiler moves each word between registers and the stack, for every product.
            black_box(self);
        }
        offset
    }
}

/// A or B, from its third matrix on.
struct Input<'a, T, M> {
    /// `None` if there is one matrix for all products.
    rest: Option<M>,
    shared: MatRef<'a, T>,
}

impl<'a, T: GemmElement, M: Iterator<Item = MatRef<'a, T>>> Input<'a, T, M> {
    #[inline(always)]
    fn next(&mut self) -> Option<MatRef<'a, T>> {
        (self.rest.as_mut()).map_or(Some(self.shared), Iterator::next)
    }

    #[inline(always)]
    fn next_offset(&mut self, like: &mut Like<'a, T>, changed: &mut bool) -> Option<u64> {
        match &mut self.rest {
            Some(rest) => Some(like.offset_of(rest.next()?, changed)),
            None => Some(self.shared.identify().1),
        }
    }

    /// The number of matrices, if it has given one for each of `products`.
    fn total(self, products: usize) -> usize {
        (self.rest).map_or(1, |rest| products.max(2) + rest.take(MOST_SURPLUS).count())
    }
}

pub(super) fn walk<'o, 'a: 'o, 'b: 'o, 'c: 'o, I: GemmElement, O: Output<I>>(
    operation: &mut Operation<'o>,
    a: Operand<impl Iterator<Item = MatRef<'a, I>>>,
    b: Operand<impl Iterator<Item = MatRef<'b, I>>>,
    mut c: Operand<impl Iterator<Item = MatMut<'c, O>>>,
) -> Result<Description> {
    let mut found = Found::expecting(c.rest.size_hint().0.min(MOST_EXPECTED) + 2);
    let first_is_empty = c.first_is_empty();
    let ([Some(first_a), second_a], [Some(first_b), second_b]) = (a.ahead, b.ahead) else {
        // With no matrix in A or B, only the numbers matter.
        let count = c.ahead.iter().flatten().count() + c.rest.count();
        let in_a = a.ahead.iter().flatten().count() + a.rest.take(MOST_SURPLUS).count();
        let in_b = b.ahead.iter().flatten().count() + b.rest.take(MOST_SURPLUS).count();
        return batch_size(in_a, in_b, count, first_is_empty).map(|_| Description::Nothing);
    };
    let (left, right) = (second_a.unwrap_or(first_a), second_b.unwrap_or(first_b));
    let (mut count, mut like_c) = (0, None);
    for (output, (left, right)) in
        (c.ahead.into_iter().flatten()).zip([(first_a, first_b), (left, right)])
    {
        like_c = Some(Like(output.0));
        found.add_these(operation, count, left, right, output)?;
        count += 1;
    }

    let mut a = Input {
        rest: second_a.map(|_| a.rest),
        shared: left,
    };
    let mut b = Input {
        rest: second_b.map(|_| b.rest),
        shared: right,
    };
    let mut lacking = [false; 2];
    // While there is one shape, most products are like the one before.
    if let Some(mut like_c) = like_c {
        let (mut like_a, mut like_b) = (Like(left), Like(right));
        while !found.wants_each()
            && let Some(output) = c.rest.next()
        {
            let mut changed = false;
            let at_c = like_c.offset_of(output.0, &mut changed);
            let at_a = a.next_offset(&mut like_a, &mut changed);
            let at_b = b.next_offset(&mut like_b, &mut changed);
            count += 1;
            let (Some(at_a), Some(at_b)) = (at_a, at_b) else {
                lacking = [at_a.is_none(), at_b.is_none()];
                break;
            };
            if changed {
                // The iterator gave that matrix of C for writing.
                let likes = (like_a.0, like_b.0, MatMut(like_c.0));
                found.add(operation, count - 1, likes, [at_a, at_b, at_c])?;
            } else if !found.last_was_empty {
                found.uniform.push(found.addresses([at_a, at_b, at_c]));
            }
        }
    }
    while found.wants_each()
        && let Some(output) = c.rest.next()
    {
        count += 1;
        match (a.next(), b.next()) {
            (Some(left), Some(right)) => {
                found.add_these(operation, count - 1, left, right, output)?
            }
            (left, right) => {
                lacking = [left.is_none(), right.is_none()];
                break;
            }
        }
    }
    // An input that ran out early fails here.
    let [in_a, in_b] = lacking.map(|lacking| count - usize::from(lacking));
    batch_size(
        a.total(in_a),
        b.total(in_b),
        count + c.rest.count(),
        first_is_empty,
    )?;
    Ok(match found.uniform_shape {
        _ if !found.mixed.is_empty() => Description::Mixed(found.mixed),
        Some(shape) => {
            let places = Places::of(found.uniform.into(), element_bytes::<I, O>());
            Description::Uniform(Group { shape, places })
        }
        None => Description::Nothing,
    })
}

/// The allocations of the last product that the operation was given, which the next is likely to
/// share. The default has none, since no allocation is at address 0.
#[derive(Default)]
struct LastNamed([usize; 3]);

impl LastNamed {
    /// Whether a product must be given to the operation, which the caller then does.
    #[inline(always)]
    fn lacks(&mut self, [a, b, c]: [usize; 3], shape: Shape) -> bool {
        let lacks = (a ^ self.0[0]) | (b ^ self.0[1]) | (c ^ self.0[2]) != 0;
        if lacks {
            // With k = 0, A and B are empty, and so do not speak for their allocations.
            self.0 = if shape.mnk[2] == 0 { [0; 3] } else { [a, b, c] };
        }
        lacks
    }
}

/// The products so far: in `uniform` while they all have one shape, and in `mixed` from then on.
struct Found {
    named: LastNamed,
    /// The bases of those allocations, as the operation gave them.
    bases: Addresses,
    last_was_empty: bool,
    /// Whether a matrix is in a buffer that an open capture has made. That must know which bytes are used, so each
    /// product is named from then on.
    names_each: bool,
    uniform_shape: Option<Shape>,
    uniform: Vec<Addresses>,
    mixed: Vec<Product>,
}

impl Found {
    fn expecting(count: usize) -> Self {
        Self {
            named: LastNamed::default(),
            bases: [0; 3],
            last_was_empty: false,
            names_each: false,
            uniform_shape: None,
            uniform: Vec::with_capacity(count),
            mixed: Vec::new(),
        }
    }

    /// Whether a product must be added even if it is like the one before.
    #[inline(always)]
    fn wants_each(&self) -> bool {
        self.names_each | !self.mixed.is_empty()
    }

    /// Where these offsets lie, in the allocations of the last product that was added.
    #[inline(always)]
    fn addresses(&self, offsets: [u64; 3]) -> Addresses {
        std::array::from_fn(|it| self.bases[it] + offsets[it])
    }

    #[inline(always)]
    fn add_these<'o, I: GemmElement, O: Output<I>>(
        &mut self,
        operation: &mut Operation<'o>,
        index: usize,
        a: MatRef<'o, I>,
        b: MatRef<'o, I>,
        c: MatMut<'o, O>,
    ) -> Result<()> {
        let offsets = [a.identify().1, b.identify().1, c.as_matrix().identify().1];
        self.add(operation, index, (a, b, c), offsets)
    }

    /// Adds the product at `offsets`, whose matrices have the allocations and layouts of these.
    #[inline(always)]
    fn add<'o, I: GemmElement, O: Output<I>>(
        &mut self,
        operation: &mut Operation<'o>,
        index: usize,
        (a, b, c): (MatRef<'o, I>, MatRef<'o, I>, MatMut<'o, O>),
        offsets: [u64; 3],
    ) -> Result<()> {
        let shape = plain(GemmShape::new(index, a, b, &c)?);
        self.last_was_empty = shape.mnk[0] == 0;
        let is_of_capture = || {
            let regions = [a.span().region(), b.span().region(), c.0.span().region()];
            regions.iter().any(|it| it.allocation.is_moving())
        };
        if self.last_was_empty {
            // Later products that are like this one would otherwise be named by its matrices.
            self.names_each |= is_of_capture();
            return Ok(());
        }
        let allocations = [
            a.identify().0[0],
            b.identify().0[0],
            c.as_matrix().identify().0[0],
        ];
        if self.named.lacks(allocations, shape) | self.names_each {
            self.names_each |= is_of_capture();
            let own = [a.identify().1, b.identify().1, c.as_matrix().identify().1];
            let named = operation.product(a, b, c)?;
            self.bases = std::array::from_fn(|it| named[it] - own[it]);
        }
        let addresses = self.addresses(offsets);
        if self.mixed.is_empty() {
            let first = *self.uniform_shape.get_or_insert(shape);
            if first == shape {
                self.uniform.push(addresses);
                return Ok(());
            }
            self.start_mixing(first);
        }
        self.mixed.push(Product::new(shape, addresses));
        Ok(())
    }

    #[cold]
    fn start_mixing(&mut self, shape: Shape) {
        let earlier = std::mem::take(&mut self.uniform);
        self.mixed.reserve(earlier.capacity());
        (self.mixed).extend(earlier.into_iter().map(|at| Product::new(shape, at)));
    }
}
