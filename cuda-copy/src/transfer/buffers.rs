//! The queue's fills, and its copies from one buffer to another.

use bytemuck::Pod;

use crate::fence::Mode;
use crate::queue::Direction;
use crate::{Buffer, Fence, Queue, Result, Slice, SliceMut, Space};

impl Queue {
    /// As [`alloc`](Self::alloc), filled with zeros. It also blocks and fails as [`fill`](Self::fill) does.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::zeros(self.stream(), Space::Device, len)
    }

    /// Enqueues setting every element to `value`. Blocks and fails as [`Stream::fill`](crate::Stream::fill) does.
    pub fn fill<'a, T: Pod>(&self, dst: impl Into<SliceMut<'a, T>>, value: T) -> Result<Fence> {
        self.stream().fill(dst, value)
    }

    /// Enqueues a copy between buffers of any spaces and devices. Does not block; fails if the lengths
    /// differ.
    pub fn copy<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        src: impl Into<Slice<'a, T>>,
    ) -> Result<Fence> {
        let (dst, src) = (dst.into(), src.into());
        let direction = Direction::of(dst.space(), src.space());
        self.cross(
            self.stream_for(direction, src.into_bytes().len())?,
            dst,
            src,
        )
    }

    /// Enqueues a copy of `src` to a new buffer in `space`, of the queue's device. Does not block.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let pinned = queue.copy_to(Space::Pinned, &queue.upload(&[1, 2])?)?;
    /// assert_eq!(pinned.view()?, [1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn copy_to<'a, T: Pod>(
        &self,
        space: Space,
        src: impl Into<Slice<'a, T>>,
    ) -> Result<Buffer<T>> {
        let src = src.into();
        // What a graph forbids is refused before any memory is taken.
        drop(self.stream().step([(src.region(), Mode::Read)])?);
        let stream = self.stream_for(Direction::of(space, src.space()), src.into_bytes().len())?;
        let mut buffer = Buffer::new(stream, space, src.len())?;
        self.cross(stream, buffer.as_slice_mut(), src)?;
        Ok(buffer)
    }

    /// Replaces `buffer` by a copy in `space`, unless it is there already. Does not block. Fails if a
    /// [graph](crate::Graph) holds the buffer. On failure it is unchanged.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let mut buffer = queue.upload(&[1, 2])?;
    /// queue.move_to(Space::Pinned, &mut buffer)?;
    /// assert_eq!(buffer.view()?, [1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn move_to<T: Pod>(&self, space: Space, buffer: &mut Buffer<T>) -> Result<()> {
        if buffer.space() != space || buffer.device() != self.device() {
            (buffer.allocation).refuse_held("would go on using the old memory")?;
            *buffer = self.copy_to(space, &*buffer)?;
        }
        Ok(())
    }
}
