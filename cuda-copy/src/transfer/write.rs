//! From the host to a buffer, through staging.

use bytemuck::Pod;

use super::Flow;
use crate::fence::Mode;
use crate::queue::Direction;
use crate::support::{bytes_of, invalid};
use crate::{Buffer, Error, Fence, Queue, Result, SliceMut, Space};

pub(super) fn check_lengths(buffer: usize, host: usize) -> Result<()> {
    if buffer == host {
        return Ok(());
    }
    Err(invalid!(
        "the buffer has {buffer} elements but the host slice has {host}: slice one to match"
    ))
}

impl Queue {
    /// Copies ordinary memory to a new device buffer. Blocks only while it copies the bytes out, so
    /// `src` may be changed or dropped as soon as it returns.
    #[doc(alias = "cudaMemcpyHostToDevice", alias = "clone_htod")]
    pub fn upload<T: Pod>(&self, src: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.alloc_for_upload(src.len())?;
        self.write(&mut buffer, src)?;
        Ok(buffer)
    }

    /// Copies ordinary memory into a buffer of any space. Blocks only while it copies the bytes out.
    /// Fails if the lengths differ, and then changes nothing. After any other failure, each byte of
    /// `dst` has its old value or its new one.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let mut buffer = queue.zeros::<i32>(3)?;
    /// queue.write(buffer.slice_mut(1..)?, &[7, 8])?;
    /// assert_eq!(queue.to_vec(&buffer)?, [0, 7, 8]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "cudaMemcpyAsync", alias = "memcpy_htod")]
    pub fn write<'a, T: Pod>(&self, dst: impl Into<SliceMut<'a, T>>, src: &[T]) -> Result<Fence> {
        let dst = dst.into();
        check_lengths(dst.len(), src.len())?;
        let (mut dst, src) = (dst.into_bytes(), bytes_of(src));
        if let Some(fence) = self.write_small(dst.reborrow(), src)? {
            return Ok(fence);
        }
        let host_plan = self.host_plan(src.len()).filling(src.len());
        self.write_chunks(dst, Flow::of(src.len()), |offset, chunk| {
            host_plan.copy(chunk, &src[offset..][..chunk.len()]);
            Ok(())
        })
    }

    /// Lets `fill` write a buffer of any space through staging, with no copy on the host in between:
    /// for file reads, conversions and initial values.
    ///
    /// `fill` gets an offset in elements and a chunk, and must set all of it: the chunk may hold bytes
    /// of this process's earlier transfers, and what is not set goes into `dst`.
    /// The chunks cover `dst` once, in any order, and on several threads if it is large, except inside
    /// a capture or a `submit` closure. `fill` may use the queue. A [replay](Self::replay) that uses `dst`
    /// waits for the whole call, so `fill` must not wait for a thread that makes one.
    ///
    /// Blocks only while it fills. Stops at an error of `fill` and returns it, or resumes its panic;
    /// `dst` is then still usable, with unspecified contents. Fails if `T` needs more than 256-byte
    /// alignment.
    ///
    /// ```
    /// # let queue = cuda_copy::Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let mut ramp = queue.alloc::<f32>(1 << 24)?;
    /// queue.write_with(&mut ramp, |offset, chunk| {
    ///     chunk.iter_mut().zip(offset..).for_each(|(value, index)| *value = index as f32);
    ///     cuda_copy::Result::<()>::Ok(())
    /// })?;
    /// # Ok::<(), cuda_copy::Error>(())
    /// ```
    pub fn write_with<'a, T, E>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        fill: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
    ) -> Result<Fence, E>
    where
        T: Pod + Send,
        E: From<Error> + Send,
    {
        self.write_rows_with(dst, 1, fill)
    }

    /// As [`write_with`](Self::write_with), with chunks that are whole rows of `row` elements. A row is
    /// staged whole, however long it is. It also fails if `dst` is not whole rows.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let mut pixels = queue.alloc::<u8>(6)?;
    /// queue.write_rows_with(&mut pixels, 3, |_, chunk| {
    ///     chunk.chunks_mut(3).for_each(|pixel| pixel.copy_from_slice(&[255, 128, 0]));
    ///     Result::<()>::Ok(())
    /// })?;
    /// assert_eq!(queue.to_vec(&pixels)?, [255, 128, 0, 255, 128, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn write_rows_with<'a, T, E>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        row: usize,
        fill: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
    ) -> Result<Fence, E>
    where
        T: Pod + Send,
        E: From<Error> + Send,
    {
        let dst = dst.into();
        let flow = Flow::for_user(dst.len(), row)?;
        self.write_shares(dst, flow, fill)
    }

    /// Has `fill` write the chunks of `dst`, in shares on the workers.
    pub(crate) fn write_shares<T: Pod + Send, E: From<Error> + Send>(
        &self,
        dst: SliceMut<'_, T>,
        flow: Flow,
        fill: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
    ) -> Result<Fence, E> {
        self.write_chunks(dst, flow, self.in_shares(flow, fill))
    }

    /// As [`write_with`](Self::write_with), into a new device buffer of `len` elements. It blocks
    /// and fails in the same ways, and after a failure there is no buffer.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let squares = queue.upload_with(4, |offset, chunk: &mut [usize]| {
    ///     chunk.iter_mut().zip(offset..).for_each(|(value, index)| *value = index * index);
    ///     Result::<()>::Ok(())
    /// })?;
    /// assert_eq!(queue.to_vec(&squares)?, [0, 1, 4, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn upload_with<T, E>(
        &self,
        len: usize,
        fill: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
    ) -> Result<Buffer<T>, E>
    where
        T: Pod + Send,
        E: From<Error> + Send,
    {
        self.upload_rows_with(len, 1, fill)
    }

    /// As [`upload_with`](Self::upload_with), with chunks that are whole rows of `row` elements, as for
    /// [`write_rows_with`](Self::write_rows_with). It blocks and fails as those do. `len` counts elements.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let images = [[1_u8; 3], [2; 3]];
    /// let batch = queue.upload_rows_with(2 * 3, 3, |offset, chunk: &mut [u8]| {
    ///     chunk.chunks_mut(3).zip(&images[offset / 3..]).for_each(|(row, it)| row.copy_from_slice(it));
    ///     Result::<()>::Ok(())
    /// })?;
    /// assert_eq!(queue.to_vec(&batch)?, [1, 1, 1, 2, 2, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn upload_rows_with<T, E>(
        &self,
        len: usize,
        row: usize,
        fill: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
    ) -> Result<Buffer<T>, E>
    where
        T: Pod + Send,
        E: From<Error> + Send,
    {
        let flow = Flow::for_user(len, row)?;
        let mut buffer = self.alloc_for_upload(len)?;
        self.write_shares(buffer.as_slice_mut(), flow, fill)?;
        Ok(buffer)
    }

    /// A large upload's buffer is allocated on the upload stream, so that it waits for no kernel.
    pub(crate) fn alloc_for_upload<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        Buffer::new(
            self.stream_for(Some(Direction::Up), len.saturating_mul(size_of::<T>()))?,
            Space::Device,
            len,
        )
    }

    /// Has `fill` write each chunk of `dst` into staging, in order.
    pub(crate) fn write_chunks<T: Pod, E: From<Error>>(
        &self,
        mut dst: SliceMut<'_, T>,
        flow: Flow,
        fill: impl FnMut(usize, &mut [T]) -> Result<(), E>,
    ) -> Result<Fence, E> {
        let _step = self.stream().step([(dst.region(), Mode::Write)])?;
        self.send_chunks(flow, fill, |stream, range, chunk| {
            stream.copy(dst.reborrow().slice(range)?, chunk)
        })
    }
}
