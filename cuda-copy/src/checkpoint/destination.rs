//! Memory to load a tensor into, and whether the two agree.

use std::any::type_name;

use super::pick::Part;
use super::view::other_number;
use super::{Brief, Dtype, Tensor, invalid};
use crate::{Buffer, Pod, Result, SliceMut};

/// Where [`load_into`](super::Checkpoint::load_into) puts one tensor. A `&mut` [`Buffer`], a [`SliceMut`] and a
/// `&mut` [`Tensor`] convert into one, which neither blocks nor fails.
#[derive(Debug)]
pub struct Destination<'a> {
    bytes: SliceMut<'a, u8>,
    contents: Contents<'a>,
}

/// What the bytes are taken for after the load.
#[derive(Debug)]
enum Contents<'a> {
    /// Elements of the Rust type with this name.
    Elements(&'static str),
    Tensor {
        name: &'a str,
        dtype: Dtype,
        shape: &'a [usize],
    },
}

impl<'a> Destination<'a> {
    /// Fails unless this has the type and the size of `part`, and also its shape if this is a tensor.
    pub(super) fn bytes_for(self, part: &Part<'_>) -> Result<SliceMut<'a, u8>> {
        let (name, dtype, shape) = (Brief(part.entry.name()), part.dtype, Brief(&part.shape[..]));
        match self.contents {
            Contents::Elements(element) => {
                if let Some(number) = other_number(element, dtype) {
                    return Err(invalid(format!(
                        "tensor `{name}` loads as {dtype}, but its destination has elements of `{number}`: convert the pick, or give the destination as bytes"
                    )));
                }
            }
            Contents::Tensor {
                name: other,
                dtype: its_dtype,
                shape: its_shape,
            } => {
                if (its_dtype, its_shape) != (dtype, &part.shape[..]) {
                    let (other, its_shape) = (Brief(other), Brief(its_shape));
                    return Err(invalid(format!(
                        "tensor `{name}` loads as {shape} of {dtype}, but its destination `{other}` is {its_shape} of {its_dtype}: convert or cut the pick to match, or load it as a new tensor"
                    )));
                }
            }
        }
        let (needed, found) = (part.sent() * part.growth(), self.bytes.len());
        if needed != found {
            return Err(invalid(format!(
                "tensor `{name}` loads as {shape} of {dtype}, which is {needed} bytes, but its destination has {found}"
            )));
        }
        Ok(self.bytes)
    }
}

impl<'a, T: Pod> From<SliceMut<'a, T>> for Destination<'a> {
    fn from(slice: SliceMut<'a, T>) -> Self {
        Self {
            bytes: slice.into_bytes(),
            contents: Contents::Elements(type_name::<T>()),
        }
    }
}

impl<'a, T: Pod> From<&'a mut SliceMut<'_, T>> for Destination<'a> {
    fn from(slice: &'a mut SliceMut<'_, T>) -> Self {
        slice.reborrow().into()
    }
}

impl<'a, T: Pod> From<&'a mut Buffer<T>> for Destination<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        buffer.as_slice_mut().into()
    }
}

impl<'a> From<&'a mut Tensor> for Destination<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        Self {
            bytes: tensor.buffer.as_slice_mut(),
            contents: Contents::Tensor {
                name: &tensor.name,
                dtype: tensor.dtype,
                shape: &tensor.shape,
            },
        }
    }
}
