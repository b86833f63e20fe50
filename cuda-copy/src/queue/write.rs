//! From the host to a buffer, through staging.

use std::sync::Mutex;

use bytemuck::Pod;
use cuda_rt::{Buffer, Error, Fence, Result, SliceMut, Space};

use super::{Direction, Queue};
use crate::options::tapered;
use crate::support::{BUFFER_ALIGNMENT, bytes_of, invalid, lock};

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
    /// Fails if the lengths differ.
    #[doc(alias = "cudaMemcpyAsync", alias = "memcpy_htod")]
    pub fn write<'a, T: Pod>(&self, dst: impl Into<SliceMut<'a, T>>, src: &[T]) -> Result<Fence> {
        let dst = dst.into();
        check_lengths(dst.len(), src.len())?;
        let src = bytes_of(src);
        if let Some(mut slot) = self.stage_one_piece(src.len())? {
            slot.slice_mut()?.view_mut()?.copy_from_slice(src);
            return self.stream().copy(dst.into_bytes(), slot.slice()?);
        }
        let crew = self.crew(src.len()).filling(src.len());
        self.write_chunks(dst.into_bytes(), |offset, chunk| {
            crew.copy(chunk, &src[offset..][..chunk.len()]);
            Ok(())
        })
    }

    /// Lets `fill` write a buffer of any space through staging, with no copy on the host in between:
    /// for file reads, conversions and initial values.
    ///
    /// `fill` gets an offset in elements and a chunk with unspecified contents, and must set all of
    /// it. The chunks cover `dst` once, in any order, and on several threads if it is large. `fill`
    /// may use the queue.
    ///
    /// Blocks only while it fills. Stops at an error of `fill` and returns it, or resumes its panic;
    /// `dst` is then still usable, with unspecified contents. Fails if `T` needs more than 256-byte
    /// alignment.
    ///
    /// ```no_run
    /// # let queue = cuda_copy::Queue::new(&cuda_copy::Device::open(0)?)?;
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
        let dst = dst.into();
        let crew = self.crew(dst.len() * size_of::<T>());
        self.write_chunks(dst, |start, chunk| {
            let failure = Mutex::new(None);
            crew.share_out(chunk, |offset, share| {
                let failed = lock(&failure).is_some();
                if !failed && let Err(error) = fill(start + offset, share) {
                    // Whichever error loses is dropped outside the lock.
                    let earlier = lock(&failure).replace(error);
                    drop(earlier);
                }
            });
            lock(&failure).take().map_or(Ok(()), Err)
        })
    }

    /// As [`write_with`](Self::write_with), into a new device buffer of `len` elements. It blocks
    /// and fails in the same ways, and after a failure there is no buffer.
    pub fn upload_with<T, E>(
        &self,
        len: usize,
        fill: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
    ) -> Result<Buffer<T>, E>
    where
        T: Pod + Send,
        E: From<Error> + Send,
    {
        let mut buffer = self.alloc_for_upload(len)?;
        self.write_with(&mut buffer, fill)?;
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

    /// Has `fill` write each chunk of `dst` into staging, in order, and sends it while the next is
    /// being filled. Only the calling thread talks to the driver.
    pub(crate) fn write_chunks<T: Pod, E: From<Error>>(
        &self,
        mut dst: SliceMut<'_, T>,
        mut fill: impl FnMut(usize, &mut [T]) -> Result<(), E>,
    ) -> Result<Fence, E> {
        let bytes = dst.len() * size_of::<T>();
        if bytes == 0 {
            return Ok(Fence::default());
        }
        if align_of::<T>() > BUFFER_ALIGNMENT {
            let align = align_of::<T>();
            return Err(invalid!(
                "the element needs {align}-byte alignment, but staging has {BUFFER_ALIGNMENT}: fill the buffer as bytes"
            )
            .into());
        }
        let stream = self.stream_for(Some(Direction::Up), bytes)?;
        let chunk = self.options().chunk_for(bytes);
        let (mut offset, mut fence) = (0, Fence::default());
        while offset < dst.len() {
            let len = (tapered(chunk, offset * size_of::<T>()) / size_of::<T>()).max(1);
            let mut slot = self.stage_up_to::<T>(stream, len.min(dst.len() - offset))?;
            let end = offset + slot.len();
            fill(offset, slot.slice_mut()?.view_mut()?)?;
            fence = stream.copy(dst.reborrow().slice(offset..end)?, slot.slice()?)?;
            offset = end;
        }
        Ok(fence)
    }
}
