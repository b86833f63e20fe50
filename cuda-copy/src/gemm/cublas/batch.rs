//! Products of one shape at raw addresses.

use super::GemmShape;
use super::product::{LONGEST_BATCH, Product};
use super::scratch::is_ordinary;
use crate::{GemmElement, Output, Result};

/// Products of one shape at raw addresses. Arrays are in the order A, B, C.
#[derive(Clone, Copy, Debug)]
pub(in crate::gemm) struct GemmBatch<I, O> {
    shape: GemmShape<I, O>,
    addresses: [u64; 3],
    /// `None` where the addresses are of pointer tables.
    strides: Option<[usize; 3]>,
    count: usize,
    may_group: bool,
}

impl<I: GemmElement, O: Output<I>> GemmBatch<I, O> {
    /// `count` products whose first matrices are at `addresses`, with each next one `strides`
    /// elements further on.
    pub(in crate::gemm) fn strided(
        shape: GemmShape<I, O>,
        addresses: [u64; 3],
        strides: [usize; 3],
        count: usize,
    ) -> Self {
        Self {
            shape,
            addresses,
            strides: Some(strides),
            count,
            may_group: false,
        }
    }

    /// `count` products whose matrices' addresses are listed at `tables`, as `u64`s.
    pub(in crate::gemm) fn tables(shape: GemmShape<I, O>, tables: [u64; 3], count: usize) -> Self {
        Self {
            shape,
            addresses: tables,
            strides: None,
            count,
            may_group: false,
        }
    }

    /// As [`tables`](Self::tables), for one of many shapes with little work each. Neighbouring
    /// batches of this kind, whose three tables each go on where the last one's end, share a grouped
    /// call if cuBLAS has one for their types, and if C is row-major in all or in none.
    pub(in crate::gemm) fn grouped(shape: GemmShape<I, O>, tables: [u64; 3], count: usize) -> Self {
        Self {
            may_group: (1..=LONGEST_BATCH).contains(&count),
            ..Self::tables(shape, tables, count)
        }
    }

    pub(super) fn is_ordinary_table(&self) -> bool {
        self.strides.is_none() && is_ordinary(self.shape.mnk(), self.shape.strides().as_flattened())
    }

    /// The batch in cuBLAS's terms, unless it is empty. Fails unless every operand
    /// [suits cuBLAS](GemmShape::suits_cublas).
    pub(super) fn product(&self, scalars: [[f64; 2]; 2], tf32: bool) -> Result<Option<Product>> {
        if self.count == 0 || self.shape.is_empty() {
            return Ok(None);
        }
        let mut product = Product::lone::<I, O>(self.shape.sizes()?, self.addresses, scalars, tf32);
        let (order, strides) = (product.sizes.order(), self.strides.unwrap_or_default());
        for (operand, it) in product.operands.iter_mut().zip(order) {
            operand.stride = strides[it] as u64;
        }
        (product.count, product.is_listed) = (self.count, self.strides.is_none());
        product.may_group = self.may_group && product.sizes.mnk[2] > 0;
        Ok(Some(product))
    }
}
