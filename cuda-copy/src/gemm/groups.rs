//! From three iterators of matrices to checked addresses, grouped by shape, in one pass.

use std::collections::HashMap;
use std::iter::Fuse;

use cuda_rt::raw::{GemmShape, batch_size};
use cuda_rt::{Element, MatMut, MatRef, Operation, Output, Result};

/// An iterator that is too long is counted only this far, since it may never end.
const MOST_SURPLUS: usize = 1 << 24;

/// The addresses of A, B and C.
pub(super) type Product = [u64; 3];

/// Products by shape, in order of first appearance.
pub(super) struct Groups<I, O> {
    pub(super) list: Vec<(GemmShape<I, O>, Vec<Product>)>,
    /// The most elements in one matrix of C.
    pub(super) largest: usize,
    /// Filled only once there is a second shape.
    positions: Option<HashMap<GemmShape<I, O>, usize>>,
}

/// A or B: a matrix for each product, or one for all.
struct Input<M: Iterator> {
    rest: Fuse<M>,
    first: Option<M::Item>,
    count: usize,
}

impl<M: Iterator<Item: Copy>> Input<M> {
    fn new(matrices: M) -> Self {
        let mut rest = matrices.fuse();
        let first = rest.next();
        Self {
            rest,
            count: usize::from(first.is_some()),
            first,
        }
    }

    /// The matrix for product `index`. The indices must come in order.
    #[inline]
    fn get(&mut self, index: usize) -> Option<M::Item> {
        if index > 0
            && let Some(next) = self.rest.next()
        {
            self.count += 1;
            return Some(next);
        }
        self.first.filter(|_| self.count == 1)
    }

    fn total(self) -> usize {
        self.count + self.rest.take(MOST_SURPLUS).count()
    }
}

/// All that a product's shape depends on, for one of its matrices.
#[inline]
fn form<T: Element>(matrix: MatRef<'_, T>) -> [usize; 4] {
    [
        matrix.rows(),
        matrix.cols(),
        matrix.strides().0,
        matrix.strides().1,
    ]
}

/// `==` would store both sides and call `memcmp`, for every product.
#[inline]
fn is_same(a: &[[usize; 4]; 3], b: &[[usize; 4]; 3]) -> bool {
    a.as_flattened()
        .iter()
        .zip(b.as_flattened())
        .fold(0, |differences, (a, b)| differences | (a ^ b))
        == 0
}

impl<I: Element, O: Output<I>> Groups<I, O> {
    /// Checks every product, and names its matrices in `operation`.
    pub(super) fn collect<'o, 'a: 'o, 'b: 'o, 'c: 'o>(
        operation: &mut Operation<'o>,
        a: impl Iterator<Item = MatRef<'a, I>>,
        b: impl Iterator<Item = MatRef<'b, I>>,
        mut c: impl Iterator<Item = MatMut<'c, O>>,
    ) -> Result<Self> {
        let mut groups = Self {
            list: Vec::new(),
            largest: 0,
            positions: None,
        };
        let (mut a, mut b, expected) = (Input::new(a), Input::new(b), c.size_hint().0.min(1 << 16));
        // The forms of the last product, and its group unless it was empty.
        let mut last: Option<([[usize; 4]; 3], Option<usize>)> = None;
        let (mut count, mut first_is_empty) = (0, false);
        while let Some(output) = c.next() {
            let index = count;
            count += 1;
            first_is_empty |= index == 0 && (output.rows() == 0 || output.cols() == 0);
            let (Some(left), Some(right)) = (a.get(index), b.get(index)) else {
                count += c.count();
                break;
            };
            let forms = [form(left), form(right), form(output.as_matrix())];
            let group = match &last {
                Some((known, group)) if is_same(known, &forms) => *group,
                _ => {
                    let shape = GemmShape::new(index, left, right, &output)?;
                    groups.largest = groups.largest.max(output.rows() * output.cols());
                    last.insert((
                        forms,
                        (!shape.is_empty()).then(|| groups.position(shape, expected)),
                    ))
                    .1
                }
            };
            if let Some(group) = group {
                groups.list[group]
                    .1
                    .push(operation.product(left, right, output)?);
            }
        }
        // An input that ran out early fails here.
        batch_size(a.total(), b.total(), count, first_is_empty)?;
        Ok(groups)
    }

    /// Fills `entries` with the tables of A, B and C for each group in turn.
    pub(super) fn write_tables(&self, mut entries: &mut [u64]) {
        for (_, products) in &self.list {
            for operand in 0..3 {
                let table;
                (table, entries) = entries.split_at_mut(products.len());
                table
                    .iter_mut()
                    .zip(products)
                    .for_each(|(entry, product)| *entry = product[operand]);
            }
        }
    }

    fn position(&mut self, shape: GemmShape<I, O>, expected: usize) -> usize {
        let Some(&(first, _)) = self.list.first() else {
            self.list.push((shape, Vec::with_capacity(expected)));
            return 0;
        };
        let positions = self
            .positions
            .get_or_insert_with(|| HashMap::from([(first, 0)]));
        *positions.entry(shape).or_insert_with(|| {
            self.list.push((shape, Vec::new()));
            self.list.len() - 1
        })
    }
}
