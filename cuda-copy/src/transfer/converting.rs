//! The calls that convert on the way.

use bytemuck::{cast_slice, cast_slice_mut};

use super::Conversion;
use crate::queue::Direction;
use crate::support::check_lengths;
use crate::transfer::host::pages;
use crate::{Buffer, Convertible, Element, Fence, Queue, Result, Slice, SliceMut, Space};

impl Queue {
    /// As [`upload`](Self::upload), converted as by [`write_as`](Self::write_as). It may load the same kernel.
    ///
    /// ```
    /// # let queue = cuda_copy::Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let narrow = queue.upload_as::<cuda_copy::bf16>(&[1.0_f32, 2.5])?;
    /// let doubles: Vec<f64> = queue.to_vec_as(&narrow)?;
    /// assert_eq!(doubles, [1.0, 2.5]);
    /// # Ok::<(), cuda_copy::Error>(())
    /// ```
    pub fn upload_as<D: Element>(&self, src: &[impl Convertible]) -> Result<Buffer<D>> {
        let mut buffer = self.alloc_for_conversion(src)?;
        self.write_as(&mut buffer, src)?;
        Ok(buffer)
    }

    /// As [`write`](Self::write), converting to `f64`, `f32`, `f16` or `bf16` as
    /// [`convert`](crate::convert) does. The narrower format crosses the link.
    ///
    /// Blocks and fails as `write` does. The first conversion on the device also loads a kernel, unless
    /// [`warm_up`](Self::warm_up) has.
    pub fn write_as<'a, D: Element, S: Convertible>(
        &self,
        dst: impl Into<SliceMut<'a, D>>,
        src: &[S],
    ) -> Result<Fence> {
        let dst = dst.into();
        check_lengths(dst.len(), src.len())?;
        self.write_converted(Conversion::of::<D, S>(), dst.into_bytes(), cast_slice(src))
    }

    /// As [`upload`](Self::upload), converted as by [`write_scaled`](Self::write_scaled). It may load the same kernel.
    ///
    /// ```
    /// # let queue = cuda_copy::Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let pixels = queue.upload_scaled::<f32>(&[0_u8, 128, 192], 1.0 / 128.0, -1.0)?;
    /// assert_eq!(queue.to_vec(&pixels)?, [-1.0, 0.0, 0.5]);
    /// # Ok::<(), cuda_copy::Error>(())
    /// ```
    #[doc(alias = "normalize", alias = "dequantize")]
    pub fn upload_scaled<D: Element>(
        &self,
        src: &[impl Convertible],
        scale: D::Scalar,
        offset: D::Scalar,
    ) -> Result<Buffer<D>> {
        let mut buffer = self.alloc_for_conversion(src)?;
        self.write_scaled(&mut buffer, src, scale, offset)?;
        Ok(buffer)
    }

    /// As [`write_as`](Self::write_as), with each value times `scale` plus `offset`. Blocks and fails as that does.
    ///
    /// A value becomes the type of the two numbers, which is `f64` for an `f64` buffer and otherwise `f32`. It takes
    /// one fused multiply-add there, and is then rounded to the buffer's type.
    pub fn write_scaled<'a, D: Element, S: Convertible>(
        &self,
        dst: impl Into<SliceMut<'a, D>>,
        src: &[S],
        scale: D::Scalar,
        offset: D::Scalar,
    ) -> Result<Fence> {
        let (dst, conversion) = (dst.into(), Conversion::scaled::<D, S>([scale, offset]));
        check_lengths(dst.len(), src.len())?;
        self.write_converted(conversion, dst.into_bytes(), cast_slice(src))
    }

    /// As [`read`](Self::read), converted as by [`write_as`](Self::write_as). It may load the same kernel.
    pub fn read_as<'a, D: Element, S: Convertible>(
        &self,
        dst: &mut [D],
        src: impl Into<Slice<'a, S>>,
    ) -> Result<()> {
        let src = src.into();
        check_lengths(dst.len(), src.len())?;
        self.read_converted(
            Conversion::of::<D, S>(),
            cast_slice_mut(dst),
            src.into_bytes(),
        )
    }

    /// As [`read_as`](Self::read_as), into a new vector.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let narrow = queue.upload(&[bf16::from_f32(1.5)])?;
    /// let wide: Vec<f32> = queue.to_vec_as(&narrow)?;
    /// assert_eq!(wide, [1.5]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn to_vec_as<'a, D: Element, S: Convertible>(
        &self,
        src: impl Into<Slice<'a, S>>,
    ) -> Result<Vec<D>> {
        let src = src.into();
        let mut vector = pages::zeroed_vec(src.len())?;
        pages::fault_in(
            cast_slice_mut(&mut vector),
            self.host_plan(src.into_bytes().len()),
        );
        self.read_as(&mut vector, src)?;
        Ok(vector)
    }

    /// As [`copy`](Self::copy), converted on the device as [`convert`](crate::convert) does.
    ///
    /// Does not block, except to load its kernel if [`warm_up`](Self::warm_up) has not. Fails if the
    /// lengths differ, if the device cannot address a buffer, or if the kernel cannot be loaded.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (wide, mut narrow) = (queue.upload(&[0.25_f64])?, queue.alloc::<f16>(1)?);
    /// queue.copy_as(&mut narrow, &wide)?;
    /// assert_eq!(queue.to_vec(&narrow)?, [f16::from_f32(0.25)]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn copy_as<'a, D: Element, S: Convertible>(
        &self,
        dst: impl Into<SliceMut<'a, D>>,
        src: impl Into<Slice<'a, S>>,
    ) -> Result<Fence> {
        let (dst, src) = (dst.into(), src.into());
        check_lengths(dst.len(), src.len())?;
        self.copy_converted(Conversion::of::<D, S>(), dst.into_bytes(), src.into_bytes())
    }

    /// As [`copy_as`](Self::copy_as), scaled as by [`write_scaled`](Self::write_scaled). Blocks and fails as
    /// `copy_as` does.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (samples, mut audio) = (queue.upload(&[i16::MIN, 16_384])?, queue.alloc::<f32>(2)?);
    /// queue.copy_scaled(&mut audio, &samples, 1.0 / 32_768.0, 0.0)?;
    /// assert_eq!(queue.to_vec(&audio)?, [-1.0, 0.5]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn copy_scaled<'a, D: Element, S: Convertible>(
        &self,
        dst: impl Into<SliceMut<'a, D>>,
        src: impl Into<Slice<'a, S>>,
        scale: D::Scalar,
        offset: D::Scalar,
    ) -> Result<Fence> {
        let (dst, src) = (dst.into(), src.into());
        check_lengths(dst.len(), src.len())?;
        let conversion = Conversion::scaled::<D, S>([scale, offset]);
        self.copy_converted(conversion, dst.into_bytes(), src.into_bytes())
    }

    /// The buffer is allocated on the stream that the narrower format will cross on.
    fn alloc_for_conversion<D: Element, S>(&self, src: &[S]) -> Result<Buffer<D>> {
        let crossing = src.len() * size_of::<S>().min(size_of::<D>());
        let stream = self.stream_for(Some(Direction::Up), crossing)?;
        Buffer::new(stream, Space::Device, src.len())
    }
}
