//! The arithmetic of a tensor's shape and strides.

use crate::Result;
use crate::support::invalid;

/// A shape and strides, in elements, whose bytes a slice could span.
#[derive(Clone, Debug)]
pub(super) struct Geometry {
    pub(super) shape: Vec<usize>,
    pub(super) strides: Vec<usize>,
    /// The elements from the first to the last.
    pub(super) span: usize,
}

impl Geometry {
    /// Without strides it is dense and row-major. Every number fits in an `i64`.
    pub(super) fn new(shape: &[usize], strides: Option<&[usize]>, element: usize) -> Result<Self> {
        let strides = strides.map_or_else(|| dense(shape), <[usize]>::to_vec);
        if strides.len() != shape.len() {
            return Err(invalid!(
                "the shape {shape:?} and the strides {strides:?} differ in length"
            ));
        }
        let reach = |span: usize, (&size, &stride): (&usize, &usize)| {
            span.checked_add((size - 1).checked_mul(stride)?)
        };
        let span = match shape.contains(&0) {
            true => Some(0),
            false => shape.iter().zip(&strides).try_fold(1, reach),
        };
        let fits = |number: usize| isize::try_from(number).is_ok();
        match span.filter(|span| span.checked_mul(element).is_some_and(fits)) {
            Some(span) if shape.iter().chain(&strides).all(|&it| fits(it)) => Ok(Self {
                shape: shape.to_vec(),
                strides,
                span,
            }),
            _ => Err(invalid!(
                "a tensor of shape {shape:?} and strides {strides:?} overflows the address space"
            )),
        }
    }

    /// Whether the elements lie one after another, in row-major order.
    pub(super) fn is_dense(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).zip(dense(&self.shape));
        self.span == 0 || axes.all(|((&size, &stride), dense)| size == 1 || stride == dense)
    }
}

/// A stride that is too large is cut to one that still makes the span overflow, unless that is empty.
fn dense(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1_usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] =
            (strides[axis].saturating_mul(shape[axis].max(1))).min(isize::MAX as usize);
    }
    strides
}
