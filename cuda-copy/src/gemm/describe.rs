//! From three iterators of matrices to checked shapes and addresses.

use cuda_copy_kernels::gemm::{Levels, Shape};

use super::group::{Addresses, Description, Group, Places, plain};
use super::operand::Operand;
use super::walk::walk;
use super::{element_bytes, input_of};
use crate::buffer::{Reach, Region, Spacing};
use crate::fence::Mode;
use crate::gemm::cublas::{GemmShape, batch_size};
use crate::support::invalid;
use crate::{Device, GemmElement, MatMut, MatRef, Operation, Output, Pod, Result, Space};

/// Checks every product, and names its matrices in `operation`. If all three operands are
/// `Matrices` or one matrix, it looks at one product, however many there are.
pub(super) fn describe<'o, 'a: 'o, 'b: 'o, 'c: 'o, I: GemmElement, O: Output<I>>(
    operation: &mut Operation<'o>,
    a: impl Iterator<Item = MatRef<'a, I>>,
    b: impl Iterator<Item = MatRef<'b, I>>,
    c: impl Iterator<Item = MatMut<'c, O>>,
) -> Result<Description> {
    let (a, b, c) = (Operand::input(a), Operand::input(b), Operand::output(c));
    let (Some(of_a), Some(of_b), Some(of_c)) = (a.spacing, b.spacing, c.spacing) else {
        return walk(operation, a, b, c);
    };
    let spacings = [of_a, of_b, of_c];
    let inner = of_a.inner.min(of_b.inner).min(of_c.inner);
    if spacings.iter().any(|it| !it.is_flat() && it.inner != inner) {
        return walk(operation, a, b, c);
    }
    let count = batch_size(of_a.count, of_b.count, of_c.count, c.first_is_empty());
    let ([Some(left), _], [Some(right), _], [Some(output), _]) = (a.ahead, b.ahead, c.ahead) else {
        // With no product to look at, only the numbers can be wrong.
        return count.map(|_| Description::Nothing);
    };
    let shape = GemmShape::new(0, left, right, &output)?;
    let count = count?;
    if shape.is_empty() {
        return Ok(Description::Nothing);
    }
    let first = operation.products((left, right, output), spacings)?;
    let places = match count {
        1 => Places::one(first),
        _ => Places::of_levels(
            first,
            levels(&spacings, inner.min(count), count),
            element_bytes::<I, O>(),
        ),
    };
    let shape = plain(shape);
    Ok(Description::Uniform(Group { shape, places }))
}

/// As [`describe`], for one product.
#[inline]
pub(super) fn describe_one<'o, I: GemmElement, O: Output<I>>(
    operation: &mut Operation<'o>,
    a: MatRef<'o, I>,
    b: MatRef<'o, I>,
    c: MatMut<'o, O>,
) -> Result<Description> {
    let shape = GemmShape::new(0, a, b, &c)?;
    if shape.is_empty() {
        return Ok(Description::Nothing);
    }
    let (shape, places) = (plain(shape), Places::one(operation.product(a, b, c)?));
    Ok(Description::Uniform(Group { shape, places }))
}

/// `count` products in batches of `inner`, which is also that of each of `spacings` that has two levels.
fn levels(spacings: &[Spacing; 3], inner: usize, count: usize) -> Levels {
    let outer_step = |it: &Spacing| {
        if it.is_flat() {
            inner * it.step
        } else {
            it.outer_step
        }
    };
    Levels {
        counts: [(count / inner) as u64, inner as u64],
        steps: [
            spacings.each_ref().map(|it| outer_step(it) as u64),
            spacings.map(|it| it.step as u64),
        ],
    }
}

/// Fails unless `addresses`, or-ed together, are those of whole elements. Rust aligns a complex number only as one
/// of its parts, and the GPU loads both at once.
#[inline]
pub(super) fn check_alignment<I: GemmElement>(addresses: Addresses) -> Result<()> {
    let is_off =
        |&it: &u64| input_of::<I>().is_complex() && !it.is_multiple_of(size_of::<I>() as u64);
    match addresses.iter().position(is_off) {
        None => Ok(()),
        Some(operand) => Err(invalid!(
            "a complex matrix of {} must start at a multiple of {} bytes, but one is half an element off: copy it to a buffer of its own",
            ["A", "B", "C"][operand],
            size_of::<I>()
        )),
    }
}

/// The same for every product.
#[inline]
pub(super) fn check_alignments<I: GemmElement>(description: &Description) -> Result<()> {
    match description {
        _ if !input_of::<I>().is_complex() => Ok(()),
        Description::Nothing => Ok(()),
        Description::Uniform(group) => check_alignment::<I>(group.places.bits([0; 3])),
        Description::Mixed(products) => {
            (products.iter()).try_for_each(|it| check_alignment::<I>(it.addresses))
        }
    }
}

/// Gives each product a k of zero, which is what an alpha of zero comes to. That changes the alignment that
/// cuBLAS needs of a table, so it is done before the plan.
pub(super) fn drop_sums<I: GemmElement, O: Output<I>>(description: &mut Description) -> Result<()> {
    let drop_from = |shape: &mut Shape| {
        let [m, n, _] = shape.mnk;
        GemmShape::<I, O>::of(&Shape::new([m, n, 0], shape.strides)).map(|it| *shape = plain(it))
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
    pub(super) fn product<I: GemmElement, O: Output<I>>(
        &mut self,
        a: MatRef<'a, I>,
        b: MatRef<'a, I>,
        c: MatMut<'a, O>,
    ) -> Result<[u64; 3]> {
        self.products((a, b, c), [Spacing::ONE; 3])
    }

    /// As [`product`](Self::product), for the batch that starts with these matrices.
    #[inline]
    pub(super) fn products<A: Pod, B: Pod, O: Pod>(
        &mut self,
        (a, b, c): (MatRef<'a, A>, MatRef<'a, B>, MatMut<'a, O>),
        [of_a, of_b, of_c]: [Spacing; 3],
    ) -> Result<[u64; 3]> {
        Ok([
            self.matrices("a matrix of A", a, of_a, Mode::Read)?,
            self.matrices("a matrix of B", b, of_b, Mode::Read)?,
            self.matrices("a matrix of C", c.0, of_c, Mode::Write)?,
        ])
    }

    /// Names the matrices that start with `first`, and returns its address. It stands for their whole allocation.
    #[inline]
    pub(super) fn matrices<T: Pod>(
        &mut self,
        name: &str,
        first: MatRef<'a, T>,
        spacing: Spacing,
        mode: Mode,
    ) -> Result<u64> {
        let address = self.operand(name, first.span().region(), mode)?;
        self.narrow_to_matrices(address, mode, first, spacing);
        Ok(address)
    }

    #[inline]
    pub(super) fn operand(&mut self, name: &str, region: Region<'a>, mode: Mode) -> Result<u64> {
        if region.device() != self.stream().device() {
            check_operand(name, region, self.stream().device())?;
        }
        Ok(self.track(region, mode))
    }
}

/// For memory of another device than the product's.
fn check_operand(name: &str, region: Region<'_>, device: &Device) -> Result<()> {
    if region.reach(device)? != Reach::Direct && region.space() == Space::Device {
        let (there, here) = (region.device().ordinal(), device.ordinal());
        return Err(invalid!(
            "{name} is on device {there}, but the product runs on device {here}: copy it over first"
        ));
    }
    region.check_addressable(device)
}
