//! Batches with any strides, and the proof that an output's elements do not meet.

use bytemuck::Pod;
use smallvec::SmallVec;

use super::{Layout, Matrices, MatricesMut, Spacing};
use crate::support::invalid;
use crate::{Result, Slice, SliceMut};

impl<'a, T: Pod> Matrices<'a, T> {
    /// The matrices of a tensor that starts where `slice` does. The last two axes are the rows and the columns, and those
    /// before them are the batch, in row-major order. A lone axis is one column. Strides count elements, and any will do: with 0
    /// an axis shares its matrix.
    ///
    /// A batch has one level or two, as `[batch, heads]` has. Neighbouring axes that are evenly spaced together, as in a
    /// dense tensor, count as one level. Only [`gemm_batched`](crate::Queue::gemm_batched) takes two.
    ///
    /// Fails if `shape` is empty or `strides` has another length, if the batch has more levels, or if the slice is too short.
    /// It may be longer.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let stream = Stream::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let buffer = Buffer::<f32>::new(&stream, Space::Device, 9 * 100)?;
    /// let batch_innermost = Matrices::with_strides(&buffer, [100, 3, 3], [1, 300, 100])?;
    /// let each_five_times = Matrices::with_strides(&buffer, [100, 5, 3, 3], [9, 0, 3, 1])?;
    /// assert_eq!((batch_innermost.len(), each_five_times.len()), (100, 500));
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "as_strided")]
    pub fn with_strides(
        slice: impl Into<Slice<'a, T>>,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let slice = slice.into();
        let (layout, spacing) = arrange(shape.as_ref(), strides.as_ref(), slice.len())?;
        Ok(Self::new(slice.start(), layout, spacing))
    }
}

impl<'a, T: Pod> MatricesMut<'a, T> {
    /// As [`Matrices::with_strides`], for writing. So that no two elements meet, it also fails unless each stride is
    /// longer than all the shorter ones reach together. That holds for any slice of a dense tensor, with any steps and any order of axes.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let stream = Stream::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let mut buffer = Buffer::<f32>::new(&stream, Space::Device, 180)?;
    /// let every_other = MatricesMut::with_strides(&mut buffer, [10, 3, 3], [18, 6, 2])?;
    /// assert!(MatricesMut::with_strides(&mut buffer, [10, 3, 3], [8, 3, 1]).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn with_strides(
        slice: impl Into<SliceMut<'a, T>>,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
    ) -> Result<Self> {
        let (shape, strides) = (shape.as_ref(), strides.as_ref());
        let matrices = Matrices::with_strides(slice.into().into_slice(), shape, strides)?;
        check_disjoint(shape, strides).map(|()| Self(matrices))
    }
}

/// Each matrix of a tensor, and where they are. Proves that they lie within `len` elements.
fn arrange(shape: &[usize], strides: &[usize], len: usize) -> Result<(Layout, Spacing)> {
    let bad = |why: &str| invalid!("a tensor of shape {shape:?} and strides {strides:?} {why}");
    let (batch, [rows, cols], [down, across]) = match (shape, strides) {
        _ if shape.len() != strides.len() => return Err(bad("needs a stride for each axis")),
        ([batch @ .., rows, cols], [.., down, across]) => (batch, [*rows, *cols], [*down, *across]),
        (&[rows], &[down]) => (&[][..], [rows, 1], [down, 1]),
        _ => return Err(bad("is not matrices: give it an axis")),
    };
    let count = match batch.contains(&0) {
        true => Some(0),
        false => (batch.iter()).try_fold(1_usize, |all, &size| all.checked_mul(size)),
    };
    let count = count.ok_or_else(|| bad("has too many matrices to count"))?;
    if shape.contains(&0) {
        return Ok((Layout::dense(rows, cols), Spacing::flat(count, 0)));
    }
    let axes = || shape.iter().copied().zip(strides.iter().copied());
    let span = axes().fold(1_u128, |span, (size, stride)| {
        span.saturating_add((size - 1) as u128 * stride as u128)
    });
    if span > len as u128 {
        return Err(bad(&format!(
            "spans {span} elements, but the slice has {len}"
        )));
    }

    let mut levels = SmallVec::<[(usize, usize); 2]>::new();
    for (size, stride) in axes().take(batch.len()).filter(|&(size, _)| size > 1) {
        match levels.last_mut() {
            Some(outer) if size.checked_mul(stride) == Some(outer.1) => {
                *outer = (outer.0 * size, stride)
            }
            _ => levels.push((size, stride)),
        }
    }
    let spacing = match levels[..] {
        [] => Spacing::flat(1, 0),
        [(_, step)] => Spacing::flat(count, step),
        [(_, outer_step), (inner, step)] => Spacing {
            count,
            step,
            inner,
            outer_step,
        },
        _ => {
            return Err(bad(
                "is a batch of more than two levels: make a call for each index of its first axis",
            ));
        }
    };
    Ok((Layout::strided(rows, cols, down, across), spacing))
}

/// Proves that no two elements of a tensor, which fits in a slice, have one place. Two that differ first along some axis,
/// from the longest stride down, are at least that stride apart there, which the shorter ones cannot make up.
pub(super) fn check_disjoint(shape: &[usize], strides: &[usize]) -> Result<()> {
    if shape.contains(&0) {
        return Ok(());
    }
    let axes = strides.iter().copied().zip(shape.iter().copied());
    let mut axes = SmallVec::<[_; 4]>::from_iter(axes.filter(|&(_, size)| size > 1));
    axes.sort_unstable();
    let mut reach = 0;
    for (stride, size) in axes {
        if stride <= reach {
            return Err(invalid!(
                "an output of shape {shape:?} cannot have strides {strides:?}, since its elements could overlap: the stride {stride} must be over {reach}, which the shorter ones reach"
            ));
        }
        reach += (size - 1) * stride;
    }
    Ok(())
}
