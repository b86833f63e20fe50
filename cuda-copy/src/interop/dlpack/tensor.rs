//! An imported tensor with its type, and the views of it that calls take.

use std::any::type_name;

use bytemuck::Pod;
use half::{bf16, f16};

use super::Managed;
use super::geometry::Geometry;
use crate::support::invalid;
use crate::{
    Buffer, Dtype, Lender, Matrices, MatricesMut, Rejected, Result, Slice, SliceMut, Space, Stream,
};

mod sealed {
    pub trait Sealed {
        const DTYPES: &[crate::Dtype];
    }
}

/// An element of an imported tensor: an integer, a float or, with the feature `num-complex`, a complex number. `u8` also
/// stands for `Bool` and the 8-bit floats, `[f32; 2]` for `C64`, and `[f64; 2]` for `C128`.
pub trait Scalar: sealed::Sealed + Pod {}

macro_rules! scalars {
    ($($scalar:ty: $($dtype:ident)|+;)*) => {$(
        impl sealed::Sealed for $scalar {
            const DTYPES: &[Dtype] = &[$(Dtype::$dtype),+];
        }

        impl Scalar for $scalar {}
    )*};
}

scalars! {
    u8: U8 | Bool | F8E4M3 | F8E4M3Fnuz | F8E5M2 | F8E5M2Fnuz | F8E8M0;
    u16: U16;
    u32: U32;
    u64: U64;
    i8: I8;
    i16: I16;
    i32: I32;
    i64: I64;
    crate::F8E4M3: F8E4M3;
    crate::F8E5M2: F8E5M2;
    f16: F16;
    bf16: Bf16;
    f32: F32;
    f64: F64;
    [f32; 2]: C64;
    [f64; 2]: C128;
}
#[cfg(feature = "num-complex")]
scalars! {
    crate::Complex<f32>: C64;
    crate::Complex<f64>: C128;
}

/// From the first element to the last. What lies between them may be another tensor's.
#[derive(Debug)]
enum Span<'a, T> {
    Adopted(Buffer<T>),
    Borrowed(Slice<'a, T>),
}

/// Another library's tensor, whose work is fenced like that on a buffer. No method blocks.
#[derive(Debug)]
pub struct Tensor<'a, T> {
    span: Span<'a, T>,
    geometry: Geometry,
    is_read_only: bool,
}

impl Managed {
    /// Keeps the tensor, as [`Buffer::from_raw`] does. Its deleter is called once the result is dropped
    /// and our work on it has finished, or at once if this fails.
    ///
    /// Fails if `T` is not its type, if it is misaligned or on another device than `stream`, or as
    /// `from_raw` does.
    ///
    /// # Safety
    ///
    /// - The struct must describe valid memory, and earlier work on that must be finished, or ordered
    ///   before this point of `stream`.
    /// - Until the deleter is called, nobody else may write the elements, or read those that we write.
    pub unsafe fn adopt<T: Scalar>(self, stream: &Stream) -> Result<Tensor<'static, T>> {
        self.check::<T>(stream)?;
        let Self {
            owned,
            address,
            space,
            geometry,
            is_read_only,
            ..
        } = self;
        // SAFETY: the caller's terms. Only the tensor's own elements are ever handed out.
        let buffer = unsafe { Buffer::from_raw(stream, space, address, geometry.span, owned) }?;
        Ok(Tensor {
            span: Span::Adopted(buffer),
            geometry,
            is_read_only,
        })
    }

    /// Uses the tensor until the end of a [borrow](Stream::borrowing). Its deleter is called then, when the
    /// stream waits for our work. On a failure it is called at once.
    ///
    /// Does not block, and fails as [`adopt`](Self::adopt) does.
    ///
    /// # Safety
    ///
    /// As for [`Lender::slice`], and for [`Lender::slice_mut`] if it is written. So the producer must also
    /// free and reuse the memory in that stream's order: in PyTorch, the tensor must have been allocated on
    /// the stream, or given to `record_stream`.
    pub unsafe fn borrow<'a, T: Scalar>(self, lender: &'a Lender<'_>) -> Result<Tensor<'a, T>> {
        self.check::<T>(lender.stream())?;
        let Self {
            owned,
            address,
            space,
            geometry,
            is_read_only,
            ..
        } = self;
        // SAFETY: the caller's terms. Only the tensor's own elements are ever handed out.
        let slice = unsafe { lender.slice(space, address, geometry.span) }?;
        lender.keep(owned);
        Ok(Tensor {
            span: Span::Borrowed(slice),
            geometry,
            is_read_only,
        })
    }

    fn check<T: Scalar>(&self, stream: &Stream) -> Result<()> {
        let (dtype, there, here) = (self.dtype, self.ordinal, stream.device().ordinal());
        if !T::DTYPES.contains(&dtype) {
            Err(invalid!(
                "the tensor's elements are {dtype}, not {}",
                type_name::<T>()
            ))
        } else if there != here
            && (self.space == Space::Device || self.space == Space::Managed && there != 0)
        {
            Err(invalid!(
                "the tensor is on device {there}, but the stream is on device {here}"
            ))
        } else {
            Ok(())
        }
    }
}

impl<T: Scalar> Tensor<'_, T> {
    /// The size along each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.geometry.shape
    }

    /// The elements from one to the next along each dimension.
    pub fn strides(&self) -> &[usize] {
        &self.geometry.strides
    }

    /// Whether its producer forbids writing it.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// The elements, in row-major order. Fails unless they lie one after another in that order.
    pub fn as_slice(&self) -> Result<Slice<'_, T>> {
        let Geometry { shape, strides, .. } = &self.geometry;
        match self.geometry.is_dense() {
            true => Ok(self.span()),
            false => Err(invalid!(
                "a tensor of shape {shape:?} and strides {strides:?} is no slice: make it contiguous"
            )),
        }
    }

    /// As [`as_slice`](Self::as_slice), to write. It also fails if the tensor is read-only.
    pub fn as_slice_mut(&mut self) -> Result<SliceMut<'_, T>> {
        self.check_writable()?;
        self.as_slice().map(SliceMut::new)
    }

    /// The matrices in its last two dimensions, with any strides. A vector is one column. Fails as
    /// [`Matrices::with_strides`] does, as for a batch of more than two levels.
    pub fn matrices(&self) -> Result<Matrices<'_, T>> {
        Matrices::with_strides(self.span(), self.shape(), self.strides())
    }

    /// As [`matrices`](Self::matrices), to write. It also fails if the tensor is read-only, or if its
    /// elements [could overlap](MatricesMut::with_strides).
    pub fn matrices_mut(&mut self) -> Result<MatricesMut<'_, T>> {
        self.check_writable()?;
        // This hands out only the tensor's own elements.
        MatricesMut::with_strides(SliceMut::new(self.span()), self.shape(), self.strides())
    }

    fn span(&self) -> Slice<'_, T> {
        match &self.span {
            Span::Adopted(buffer) => buffer.as_slice(),
            Span::Borrowed(slice) => *slice,
        }
    }

    fn check_writable(&self) -> Result<()> {
        match self.is_read_only {
            true => Err(invalid!(
                "the tensor is read-only: copy it to a buffer of your own"
            )),
            false => Ok(()),
        }
    }
}

impl<T: Scalar> Tensor<'static, T> {
    /// An adopted tensor as a buffer. Fails, and hands it back, as [`as_slice_mut`](Self::as_slice_mut)
    /// does.
    pub fn into_buffer(mut self) -> Result<Buffer<T>, Rejected<Self>> {
        match (self.as_slice_mut().map(drop), self) {
            (
                Ok(()),
                Self {
                    span: Span::Adopted(buffer),
                    ..
                },
            ) => Ok(buffer),
            (Ok(()), _) => unreachable!("no borrow lasts for ever"),
            (Err(error), value) => Err(Rejected { value, error }),
        }
    }
}
