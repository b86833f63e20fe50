//! One operand's iterator, and what its type says about its matrices.

use std::iter::{Fuse, RepeatN};

use crate::buffer::Spacing;
use crate::{GemmElement, MatMut, MatRef, Matrices, MatricesMut};

/// An operand's matrices, of which the first two have been looked at.
pub(super) struct Operand<M: Iterator> {
    pub(super) ahead: [Option<M::Item>; 2],
    pub(super) rest: Fuse<M>,
    /// Where they are, if they are known to lie in one allocation, with one layout.
    pub(super) spacing: Option<Spacing>,
}

impl<M: Iterator> Operand<M> {
    fn new(matrices: M, spacing: Option<Spacing>) -> Self {
        let mut rest = matrices.fuse();
        let ahead = [rest.next(), rest.next()];
        let spacing = match &ahead {
            [first, None] => Some(Spacing::flat(first.is_some().into(), 0)),
            _ => spacing,
        };
        Self {
            ahead,
            rest,
            spacing,
        }
    }
}

/// `matrices`, if it is a `K`.
///
/// # Safety
///
/// Lifetimes are not compared, so `K` must be such that an `M` of its kind has `K`'s own.
unsafe fn downcast<K, M>(matrices: &M) -> Option<&K> {
    // SAFETY: the two are one type, by this test and the caller's terms.
    (typeid::of::<M>() == typeid::of::<K>())
        .then(|| unsafe { &*std::ptr::from_ref(matrices).cast() })
}

impl<'a, T: GemmElement, M: Iterator<Item = MatRef<'a, T>>> Operand<M> {
    pub(super) fn input(matrices: M) -> Self {
        let repeats = typeid::of::<M>() == typeid::of::<RepeatN<MatRef<'a, T>>>();
        // SAFETY: the one lifetime of `Matrices` is that of its items, and `T` has none.
        let spacing = match unsafe { downcast::<Matrices<'a, T>, M>(&matrices) } {
            Some(matrices) => matrices.spacing(),
            None => repeats.then(|| Spacing::flat(matrices.size_hint().0, 0)),
        };
        Self::new(matrices, spacing)
    }
}

impl<'a, T: GemmElement, M: Iterator<Item = MatMut<'a, T>>> Operand<M> {
    /// A lone empty C stands for any number.
    pub(super) fn first_is_empty(&self) -> bool {
        (self.ahead[0].as_ref()).is_some_and(|c| c.rows() == 0 || c.cols() == 0)
    }

    pub(super) fn output(matrices: M) -> Self {
        // SAFETY: as in `input`.
        let known = unsafe { downcast::<MatricesMut<'a, T>, M>(&matrices) };
        let spacing = known.and_then(|it| it.0.spacing());
        Self::new(matrices, spacing)
    }
}
