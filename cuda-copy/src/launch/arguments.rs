//! Turning Rust values into kernel parameters.

use std::ffi::c_void;

use bytemuck::Pod;
use half::{bf16, f16};
use smallvec::SmallVec;

use crate::operation::Targets;
use crate::{Buffer, MatMut, MatRef, Operation, Result, Slice, SliceMut};

/// Something that can be passed to a kernel.
///
/// | Argument | The kernel gets | Fenced as |
/// |---|---|---|
/// | an integer, `bool`, float, or [`ByValue`] | the value | |
/// | `&Buffer`, [`Slice`], [`MatRef`] | `const T*` | read |
/// | `&mut Buffer`, [`SliceMut`], [`MatMut`] | `T*` | written |
/// | an `Option` of one of those | the pointer, or null | the same |
/// | a tuple or `Vec` of arguments | each in turn | each its own way |
///
/// Implement it to pass your own tensor type, as any number of parameters:
///
/// ```
/// use cuda_copy::{Argument, Arguments, Buffer, ByValue, Dim3, Kernel, LaunchConfig, Queue, Result};
///
/// struct Image {
///     pixels: Buffer<f32>,
///     size: [u32; 2],
/// }
///
/// impl<'a> Argument<'a> for &'a mut Image {
///     fn append(self, arguments: &mut Arguments<'a>) -> Result<()> {
///         let address = arguments.write(&mut self.pixels)?;
///         arguments.push(address);
///         ByValue(self.size).append(arguments)
///     }
/// }
///
/// /// # Safety
/// ///
/// /// `kernel` must be `blur(float *pixels, Size size)`, and `image` must have as many pixels as its size says.
/// unsafe fn blur(queue: &Queue, kernel: &Kernel, image: &mut Image) -> Result<()> {
///     let grid = Dim3::from(image.size.map(|side| side.div_ceil(16)));
///     let config = LaunchConfig::new(grid, [16, 16]).shared_memory(18 * 18 * 4);
///     // SAFETY: the caller's terms.
///     unsafe { queue.launch(kernel, config, image) }.map(drop)
/// }
/// ```
pub trait Argument<'a> {
    /// Appends this argument's parameters. Fails if the device cannot address its memory.
    fn append(self, arguments: &mut Arguments<'a>) -> Result<()>;
}

/// The parameters of a launch, while they are being collected.
#[derive(Debug)]
pub struct Arguments<'a> {
    operation: Operation<'a>,
    /// Each value starts on a word of its own.
    words: SmallVec<[u128; 12]>,
    /// Each parameter's size in bytes.
    sizes: SmallVec<[usize; 12]>,
}

const WORD: usize = size_of::<u128>();

impl<'a> Arguments<'a> {
    #[inline]
    pub(super) fn new(operation: Operation<'a>) -> Self {
        Self {
            operation,
            words: SmallVec::new(),
            sizes: SmallVec::new(),
        }
    }

    /// Appends one parameter.
    #[inline]
    pub fn push<V: Pod>(&mut self, value: V) {
        self.sizes.push(size_of::<V>());
        for bytes in bytemuck::bytes_of(&value).chunks(WORD) {
            let mut word = [0; WORD];
            word[..bytes.len()].copy_from_slice(bytes);
            self.words.push(u128::from_ne_bytes(word));
        }
    }

    /// Fences memory that the kernel reads, and returns its address without appending it. Fails as
    /// [`Operation::read`] does.
    pub fn read<T: Pod>(&mut self, src: impl Into<Slice<'a, T>>) -> Result<u64> {
        self.operation.read(src)
    }

    /// As [`read`](Self::read), for memory that the kernel writes.
    pub fn write<T: Pod>(&mut self, dst: impl Into<SliceMut<'a, T>>) -> Result<u64> {
        self.operation.write(dst)
    }

    pub(super) fn sizes(&self) -> impl ExactSizeIterator<Item = usize> {
        self.sizes.iter().copied()
    }

    /// Calls `launch` with the operation, and the array of pointers that the driver wants.
    #[inline]
    pub(super) fn finish<R>(
        &mut self,
        launch: impl FnOnce(&mut Operation<'a>, &mut [*mut c_void]) -> R,
    ) -> R {
        let (mut next, mut pointers) = (self.words.as_mut_ptr(), SmallVec::<[_; 12]>::new());
        for size in &self.sizes {
            pointers.push(next.cast());
            next = next.wrapping_add(size.div_ceil(WORD));
        }
        launch(&mut self.operation, &mut pointers)
    }
}

/// Passes a `#[repr(C)]` struct or an array to a kernel by value.
#[derive(Clone, Copy, Debug)]
pub struct ByValue<V>(pub V);

impl<V: Pod> Argument<'_> for ByValue<V> {
    #[inline]
    fn append(self, arguments: &mut Arguments<'_>) -> Result<()> {
        arguments.push(self.0);
        Ok(())
    }
}

macro_rules! scalars {
    ($($scalar:ty),*) => {$(
        impl Argument<'_> for $scalar {
            #[inline]
            fn append(self, arguments: &mut Arguments<'_>) -> Result<()> {
                ByValue(self).append(arguments)
            }
        }
    )*};
}
scalars!(
    u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f16, bf16, f32, f64
);

impl Argument<'_> for bool {
    fn append(self, arguments: &mut Arguments<'_>) -> Result<()> {
        u8::from(self).append(arguments)
    }
}

macro_rules! pointers {
    ($($memory:ty => $borrow:ident, $access:ident;)*) => {$(
        impl<'a, 'b: 'a, T: Pod> Argument<'a> for $memory {
            #[inline]
            fn append(self, arguments: &mut Arguments<'a>) -> Result<()> {
                Some(self).append(arguments)
            }
        }

        impl<'a, 'b: 'a, T: Pod> Argument<'a> for Option<$memory> {
            #[inline]
            fn append(self, arguments: &mut Arguments<'a>) -> Result<()> {
                self.map_or(Ok(0), |memory| arguments.operation.$access($borrow::<T>::from(memory)))?.append(arguments)
            }
        }
    )*};
}
pointers! {
    &'b Buffer<T> => Slice, read;
    &'b mut Buffer<T> => SliceMut, write;
    Slice<'b, T> => Slice, read;
    &'_ Slice<'b, T> => Slice, read;
    SliceMut<'b, T> => SliceMut, write;
    &'b SliceMut<'_, T> => Slice, read;
    &'b mut SliceMut<'_, T> => SliceMut, write;
    MatRef<'b, T> => MatRef, read_matrix;
    MatMut<'b, T> => MatMut, write_matrix;
}

impl<'a, A: Argument<'a>> Argument<'a> for Vec<A> {
    fn append(self, arguments: &mut Arguments<'a>) -> Result<()> {
        self.into_iter()
            .try_for_each(|argument| argument.append(arguments))
    }
}

impl<'a, 'b: 'a> Argument<'a> for &Targets<'b> {
    fn append(self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.operation.include_targets(self)
    }
}

impl Argument<'_> for () {
    fn append(self, _: &mut Arguments<'_>) -> Result<()> {
        Ok(())
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<'a, $first: Argument<'a>, $($rest: Argument<'a>),*> Argument<'a> for ($first, $($rest,)*) {
            #[inline]
            #[allow(non_snake_case)]
            fn append(self, arguments: &mut Arguments<'a>) -> Result<()> {
                let ($first, $($rest,)*) = self;
                $first.append(arguments)?;
                ($($rest,)*).append(arguments)
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H I J K L);
