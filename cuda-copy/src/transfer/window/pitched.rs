//! The calls that copy a box of two or three dimensions.

use bytemuck::Pod;

use super::{DST, SRC, Window};
use crate::{Extent, Fence, Pitch, Queue, Result, Slice, SliceMut};

impl Queue {
    /// Copies a box of ordinary memory into a box of a buffer of any space. Each starts where its slice
    /// does, which need only reach its last element, and what lies between its rows is left alone.
    ///
    /// Blocks and fails as [`write`](Self::write) does. It also fails, and changes nothing, if rows or
    /// layers would overlap, or if the box does not fit either slice. The first box with many narrow rows or
    /// several layers loads a kernel, unless [`warm_up`](Self::warm_up) has.
    ///
    /// ```
    /// # use cuda_copy::{Extent, Pitch};
    /// # let queue = cuda_copy::Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// // Columns 2 and 3 of a 3 × 4 matrix.
    /// let (matrix, mut shard) = (Vec::from_iter(0..12), queue.alloc::<i32>(6)?);
    /// queue.write_pitched(&mut shard, Pitch::new(2), &matrix[2..], Pitch::new(4), Extent::new(2, 3))?;
    /// assert_eq!(queue.to_vec(&shard)?, [2, 3, 6, 7, 10, 11]);
    /// # Ok::<(), cuda_copy::Error>(())
    /// ```
    #[doc(alias = "cudaMemcpy2DAsync", alias = "cudaMemcpy3DAsync")]
    pub fn write_pitched<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        dst_pitch: Pitch,
        src: &[T],
        src_pitch: Pitch,
        extent: Extent,
    ) -> Result<Fence> {
        let dst = dst.into();
        let (to, from) = ((dst_pitch, dst.len()), (src_pitch, src.len()));
        let Some(window) = Window::pitched::<T>(to, from, extent)? else {
            return Ok(Fence::default());
        };
        let dst = dst.into_bytes();
        let kernel = self.kernel_for_window(&window.packed(SRC), &[dst.as_slice()])?;
        // SAFETY: the window lies within `src`, which is borrowed.
        unsafe { self.write_window(kernel, &window, dst, src.as_ptr().cast()) }
    }

    /// The reverse of [`write_pitched`](Self::write_pitched). Blocks as [`read`](Self::read) does, and
    /// fails for the same boxes.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (matrix, mut column) = (queue.upload(&[1, 2, 3, 4, 5, 6])?, [0; 2]);
    /// queue.read_pitched(&mut column, Pitch::new(1), matrix.slice(2..)?, Pitch::new(3), Extent::new(1, 2))?;
    /// assert_eq!(column, [3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "cudaMemcpy2D", alias = "cudaMemcpy3D")]
    pub fn read_pitched<'a, T: Pod>(
        &self,
        dst: &mut [T],
        dst_pitch: Pitch,
        src: impl Into<Slice<'a, T>>,
        src_pitch: Pitch,
        extent: Extent,
    ) -> Result<()> {
        let src = src.into();
        let (to, from) = ((dst_pitch, dst.len()), (src_pitch, src.len()));
        let Some(window) = Window::pitched::<T>(to, from, extent)? else {
            return Ok(());
        };
        let src = src.into_bytes();
        let kernel = self.kernel_for_window(&window.packed(DST), &[src])?;
        // SAFETY: the window lies within `dst`, which is exclusive, and any bytes are a `T`.
        unsafe { self.read_window(kernel, &window, dst.as_mut_ptr().cast(), src) }
    }

    /// Enqueues a copy of a box between buffers of any spaces and devices. A slice need only reach the box's
    /// last element.
    ///
    /// Does not block, except to load a kernel if [`warm_up`](Self::warm_up) has not. Fails if rows or layers would
    /// overlap, if the box does not fit either slice, or for the devices that [`Stream::copy`](crate::Stream::copy) refuses.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (dense, mut padded) = (queue.upload(&[1, 2, 3, 4])?, queue.zeros(6)?);
    /// queue.copy_pitched(&mut padded, Pitch::new(3), &dense, Pitch::new(2), Extent::new(2, 2))?;
    /// assert_eq!(queue.to_vec(&padded)?, [1, 2, 0, 3, 4, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "cudaMemcpy2DAsync", alias = "cudaMemcpy3DAsync")]
    pub fn copy_pitched<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        dst_pitch: Pitch,
        src: impl Into<Slice<'a, T>>,
        src_pitch: Pitch,
        extent: Extent,
    ) -> Result<Fence> {
        let (dst, src) = (dst.into(), src.into());
        let (to, from) = ((dst_pitch, dst.len()), (src_pitch, src.len()));
        match Window::pitched::<T>(to, from, extent)? {
            Some(window) => self.copy_box(&window, dst.into_bytes(), src.into_bytes()),
            None => Ok(Fence::default()),
        }
    }
}
