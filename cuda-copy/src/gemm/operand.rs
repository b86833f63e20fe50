//! One operand's iterator, and what its type says about its matrices.

use std::iter::{Fuse, RepeatN};

use crate::{Element, MatMut, MatRef, Matrices, MatricesMut};

/// An operand's matrices, of which the first two have been looked at.
pub(super) struct Operand<M: Iterator> {
    pub(super) ahead: [Option<M::Item>; 2],
    pub(super) rest: Fuse<M>,
    /// Their number, if they are known to be evenly spaced in one allocation, with one layout.
    pub(super) even: Option<usize>,
}

impl<M: Iterator> Operand<M> {
    /// `is_even` is a promise about `M`, which covers its `size_hint`.
    fn new(matrices: M, is_even: bool) -> Self {
        let (count, mut rest) = (matrices.size_hint().0, matrices.fuse());
        let ahead = [rest.next(), rest.next()];
        let even = match &ahead {
            [first, None] => Some(usize::from(first.is_some())),
            _ => is_even.then_some(count),
        };
        Self { ahead, rest, even }
    }
}

impl<'a, T: Element, M: Iterator<Item = MatRef<'a, T>>> Operand<M> {
    pub(super) fn input(matrices: M) -> Self {
        let even = [
            typeid::of::<Matrices<'a, T>>(),
            typeid::of::<RepeatN<MatRef<'a, T>>>(),
        ];
        Self::new(matrices, even.contains(&typeid::of::<M>()))
    }
}

impl<'a, T: Element, M: Iterator<Item = MatMut<'a, T>>> Operand<M> {
    /// A lone empty C stands for any number.
    pub(super) fn first_is_empty(&self) -> bool {
        (self.ahead[0].as_ref()).is_some_and(|c| c.rows() == 0 || c.cols() == 0)
    }

    pub(super) fn output(matrices: M) -> Self {
        Self::new(
            matrices,
            typeid::of::<M>() == typeid::of::<MatricesMut<'a, T>>(),
        )
    }
}
