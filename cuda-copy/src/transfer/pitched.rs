//! Transfers of a two- or three-dimensional box. Only its own bytes cross the link.

use bytemuck::Pod;

use super::Flow;
use super::window::Window;
use crate::fence::Mode;
use crate::queue::Direction;
use crate::support::bytes_of;
use crate::{Extent, Fence, Pitch, Queue, Result, Slice, SliceMut};

/// The box in the destination and in the source, unless it has no bytes.
fn windows<T>(
    dst: (Pitch, usize),
    src: (Pitch, usize),
    extent: Extent,
) -> Result<Option<(Window, Window)>> {
    let dst = Window::new::<T>("destination", dst.0, extent, dst.1)?;
    Ok(dst.zip(Window::new::<T>("source", src.0, extent, src.1)?))
}

impl Queue {
    /// Copies a box of ordinary memory into a box of a buffer of any space. Each starts where its slice
    /// does, which need only reach its last element, and what lies between its rows is left alone.
    ///
    /// Blocks and fails as [`write`](Self::write) does. It also fails, and changes nothing, if rows or
    /// layers would overlap, or if the box does not fit either slice.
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
        let Some((to, from)) =
            windows::<T>((dst_pitch, dst.len()), (src_pitch, src.len()), extent)?
        else {
            return Ok(Fence::default());
        };
        let (mut dst, src) = (dst.into_bytes(), bytes_of(src));
        let _step = self.stream().step([(dst.region(), Mode::Write)])?;
        let host_plan = self.host_plan(to.len());
        let pack = |start: usize, chunk: &mut [u8]| {
            host_plan.share_out(chunk, |offset, share| {
                let bytes = start + offset..start + offset + share.len();
                from.for_each_run(bytes, |to, from| {
                    host_plan.copy_here(&mut share[to], &src[from])
                });
            });
            Ok(())
        };
        self.send_chunks(Flow::of(to.len()), pack, |stream, bytes, chunk| {
            to.parts(bytes).try_fold(Fence::default(), |_, part| {
                let (dst, src) = (
                    dst.reborrow().slice(part.offset..)?,
                    chunk.slice(part.bytes)?,
                );
                stream.copy_pitched(dst, part.pitch, src, part.dense, part.extent)
            })
        })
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
        let Some((to, from)) =
            windows::<T>((dst_pitch, dst.len()), (src_pitch, src.len()), extent)?
        else {
            return Ok(());
        };
        let (dst, src) = (bytemuck::cast_slice_mut::<T, u8>(dst), src.into_bytes());
        self.fetch_chunks::<u8, _>(
            src.region(),
            Flow::of(to.len()),
            |stream, mut chunk, bytes| {
                from.parts(bytes).try_fold(Fence::default(), |_, part| {
                    let (dst, src) = (
                        chunk.reborrow().slice(part.bytes)?,
                        src.slice(part.offset..)?,
                    );
                    stream.copy_pitched(dst, part.dense, src, part.pitch, part.extent)
                })
            },
            |host_plan, bytes, chunk| {
                let (span, chunk) = (to.span(&bytes), chunk.view()?);
                host_plan.share_out(&mut dst[span.clone()], |offset, share| {
                    let start = span.start + offset;
                    let [first, end] = [start, start + share.len()].map(|it| to.bytes_before(it));
                    let chunk = &chunk[first - bytes.start..];
                    to.for_each_run(first..end, |from, to| {
                        host_plan
                            .copy_here(&mut share[to.start - start..to.end - start], &chunk[from]);
                    });
                });
                Ok(())
            },
        )
    }

    /// Enqueues a copy of a box between buffers of any spaces and devices. A slice need only reach the box's
    /// last element.
    ///
    /// Does not block. Fails if rows or layers would overlap, if the box does not fit either slice, or for the
    /// devices that [`Stream::copy`](crate::Stream::copy) refuses.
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
        let window = Window::new::<T>("source", src_pitch, extent, src.len())?;
        let direction = Direction::of(dst.space(), src.space());
        let stream = self.stream_for(direction, window.map_or(0, Window::len))?;
        stream.copy_pitched(dst, dst_pitch, src, src_pitch, extent)
    }
}
