//! A buffer as a tensor to save, and whether the two agree.

use std::any::type_name;

use super::dtype::bytes_of;
use super::{Brief, Dtype, Tensor};
use crate::{Pod, Slice};

/// A tensor to [`save`](super::save()). A `&`[`Tensor`] converts into one.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(super) name: &'a str,
    pub(super) dtype: Dtype,
    pub(super) shape: &'a [usize],
    pub(super) bytes: Slice<'a, u8>,
    /// The name of the buffer's Rust type.
    element: &'static str,
}

impl<'a> View<'a> {
    /// `elements`, in any space, as a dense and row-major tensor. Does not block.
    ///
    /// The save checks their number of bytes, and that numbers, or arrays of them, are of the type `dtype`.
    /// A `Complex<f32>` or a pair of `f32` may be `C64`, or two `F32`. The format has no `C128`, so save a `Complex<f64>` as two
    /// `F64`. Bytes (`u8`) and a program's own types may stand for any type, so
    /// [cast](Slice::cast) other elements to `u8` to save their bits as another type.
    pub fn new<T: Pod>(
        name: &'a str,
        dtype: Dtype,
        shape: &'a [usize],
        elements: impl Into<Slice<'a, T>>,
    ) -> Self {
        Self {
            name,
            dtype,
            shape,
            bytes: elements.into().into_bytes(),
            element: type_name::<T>(),
        }
    }

    /// Says what is wrong, if the buffer is not of this type and shape.
    pub(super) fn check(&self) -> Result<(), String> {
        let (name, dtype) = (Brief(self.name), self.dtype);
        if let Some(number) = other_number(self.element, dtype) {
            return Err(format!(
                "tensor `{name}` has elements of `{number}`, which would load as other values if saved as {dtype}: give their own type, convert them, or cast them to `u8` to save their bits"
            ));
        }
        if bytes_of(dtype, self.shape) != Some(self.bytes.len()) {
            let (found, shape) = (self.bytes.len(), Brief(self.shape));
            return Err(format!(
                "tensor `{name}` has {found} bytes, which is not {shape} of {dtype}"
            ));
        }
        Ok(())
    }
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::new(
            tensor.name(),
            tensor.dtype(),
            tensor.shape(),
            tensor.buffer(),
        )
    }
}

/// The number that the Rust type with this name is made of, if that does not keep the values of `dtype`.
pub(super) fn other_number(type_name: &str, dtype: Dtype) -> Option<&str> {
    Some(innermost(type_name)).filter(|it| dtypes_of(it).is_some_and(|it| !it.contains(&dtype)))
}

/// `bf16` for `[half::bfloat::bf16; 4]`. Unlike a `TypeId`, a name shows what an array holds, and matches
/// the same number from another crate.
fn innermost(type_name: &str) -> &str {
    let path = type_name.split_once(';').map_or(type_name, |it| it.0);
    path.rsplit_once(['[', ':']).map_or(path, |it| it.1)
}

/// The types that keep the values of the Rust type with this name, if it is a number other than a byte.
fn dtypes_of(number: &str) -> Option<&'static [Dtype]> {
    Some(match (number, usize::BITS) {
        ("i8", _) => &[Dtype::I8],
        ("i16", _) => &[Dtype::I16],
        ("i32", _) | ("isize", 32) => &[Dtype::I32],
        ("i64" | "isize", _) => &[Dtype::I64],
        ("u16", _) => &[Dtype::U16],
        ("u32", _) | ("usize", 32) => &[Dtype::U32],
        ("u64" | "usize", _) => &[Dtype::U64],
        ("i128" | "u128", _) => &[],
        ("F8E4M3", _) => &[Dtype::F8E4M3],
        ("F8E5M2", _) => &[Dtype::F8E5M2],
        ("f16", _) => &[Dtype::F16],
        ("bf16", _) => &[Dtype::Bf16],
        ("f32" | "Complex<f32>", _) => &[Dtype::F32, Dtype::C64],
        ("f64" | "Complex<f64>", _) => &[Dtype::F64, Dtype::C128],
        _ => return None,
    })
}
