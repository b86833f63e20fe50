//! From three iterators of matrices to checked shapes and addresses.

use cuda_copy_kernels::gemm::Shape;

use super::element_bytes;
use super::group::{Description, Group, Places, plain};
use super::operand::Operand;
use super::walk::walk;
use crate::buffer::{Reach, Region};
use crate::fence::Mode;
use crate::gemm::cublas::{GemmShape, batch_size};
use crate::support::invalid;
use crate::{Element, MatMut, MatRef, Operation, Output, Result, Space};

/// Checks every product, and names its matrices in `operation`. If all three operands are
/// `Matrices` or one matrix, it looks at three products, however many there are.
pub(super) fn describe<'o, 'a: 'o, 'b: 'o, 'c: 'o, I: Element, O: Output<I>>(
    operation: &mut Operation<'o>,
    a: impl Iterator<Item = MatRef<'a, I>>,
    b: impl Iterator<Item = MatRef<'b, I>>,
    c: impl Iterator<Item = MatMut<'c, O>>,
) -> Result<Description> {
    let (a, b, mut c) = (Operand::input(a), Operand::input(b), Operand::output(c));
    let (Some(in_a), Some(in_b), Some(in_c)) = (a.even, b.even, c.even) else {
        return walk(operation, a, b, c);
    };
    let count = batch_size(in_a, in_b, in_c, c.first_is_empty());
    let ([Some(left), next_left], [Some(right), next_right], [Some(output), next_output]) =
        (a.ahead, b.ahead, c.ahead)
    else {
        // With no product to look at, only the numbers can be wrong.
        return count.map(|_| Description::Nothing);
    };
    let shape = GemmShape::new(0, left, right, &output)?;
    let count = count?;
    if shape.is_empty() {
        return Ok(Description::Nothing);
    }
    // For fences, one matrix stands for its whole allocation. But a capture keeps only what is named as written.
    if let Some(last) = count.checked_sub(3).and_then(|between| c.rest.nth(between)) {
        operation.operand(
            "a matrix of C",
            output.0.span_through(last.0).region(),
            Mode::Write,
        )?;
    }
    let first = operation.product(left, right, output)?;
    let places = match next_output {
        None => Places::one(first),
        Some(output) => {
            let (left, right) = (next_left.unwrap_or(left), next_right.unwrap_or(right));
            let second = operation.product(left, right, output)?;
            Places::going_on(&[first, second], count, element_bytes::<I, O>())
        }
    };
    let shape = plain(shape);
    Ok(Description::Uniform(Group { shape, places }))
}

/// Gives each product a k of zero, which is what an alpha of zero comes to. That changes the alignment that
/// cuBLAS needs of a table, so it is done before the plan.
pub(super) fn drop_sums<I: Element, O: Output<I>>(description: &mut Description) -> Result<()> {
    let drop_from = |shape: &mut Shape| {
        let [m, n, _] = shape.mnk;
        GemmShape::<I, O>::from_strides([m, n, 0], shape.strides).map(|it| *shape = plain(it))
    };
    match description {
        Description::Nothing => Ok(()),
        Description::Uniform(group) => drop_from(&mut group.shape),
        Description::Mixed(products) => {
            (products.iter_mut()).try_for_each(|it| drop_from(&mut it.shape))
        }
    }
}

impl<'a> Operation<'a> {
    /// Notes that the work computes `c` from `a` and `b`, and returns their three addresses.
    /// Fails if one is in the memory of another device, even a peer.
    #[inline]
    pub(super) fn product<I: Element, O: Output<I>>(
        &mut self,
        a: MatRef<'a, I>,
        b: MatRef<'a, I>,
        c: MatMut<'a, O>,
    ) -> Result<[u64; 3]> {
        Ok([
            self.operand("a matrix of A", a.span().region(), Mode::Read)?,
            self.operand("a matrix of B", b.span().region(), Mode::Read)?,
            self.operand("a matrix of C", c.0.span().region(), Mode::Write)?,
        ])
    }

    #[inline]
    pub(super) fn operand(&mut self, name: &str, region: Region<'a>, mode: Mode) -> Result<u64> {
        let device = self.stream().device();
        if region.reach(device)? != Reach::Direct && region.space() == Space::Device {
            let (there, here) = (region.device().ordinal(), device.ordinal());
            return Err(invalid!(
                "{name} is on device {there}, but the product runs on device {here}: copy it over first"
            ));
        }
        self.address(region, mode)
    }
}
