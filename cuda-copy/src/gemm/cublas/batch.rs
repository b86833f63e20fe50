//! Products of one shape at raw addresses.

use super::GemmShape;
use super::product::{LONGEST_BATCH, Operand, Product, compute_type};
use super::scratch::is_ordinary;
use crate::element::Sealed;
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
    pub(super) fn product(
        &self,
        [alpha, beta]: [[f64; 2]; 2],
        tf32: bool,
    ) -> Result<Option<Product>> {
        if self.count == 0 || self.shape.is_empty() {
            return Ok(None);
        }
        let sizes = self.shape.sizes()?;
        let input = (I::TYPE, size_of::<I>());
        let elements = [input, input, (<O as Sealed>::TYPE, size_of::<O>())];
        Ok(Some(Product {
            sizes,
            operands: sizes.order().map(|it| Operand {
                element: elements[it].0,
                size: elements[it].1 as u64,
                address: self.addresses[it],
                stride: self.strides.map_or(0, |strides| strides[it] as u64),
            }),
            count: self.count,
            is_listed: self.strides.is_none(),
            may_group: self.may_group && sizes.mnk[2] > 0,
            compute: compute_type(I::TYPE, tf32),
            alpha,
            beta,
            fusion: None,
        }))
    }
}
