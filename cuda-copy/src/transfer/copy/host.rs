//! Blocking copies to and from ordinary memory.
//!
//! They pass through pinned memory: the driver's own calls can return early, and after a failed
//! wait nothing would say that the driver had let go of the caller's memory.

use bytemuck::Pod;

use crate::buffer::staging;
use crate::support::check_lengths;
use crate::{Buffer, ErrorKind, Fence, Result, Slice, SliceMut, Stream};

/// Where pinned memory is short, chunks are halved from the first of these sizes down to the second.
const CHUNK: usize = 2 << 20;
const SMALLEST_CHUNK: usize = 4096;

impl Stream {
    /// Staging for the next chunk of `rest` bytes.
    fn stage_chunk(&self, rest: usize) -> Result<Buffer<u8>> {
        self.refuse_recording()?;
        let mut len = rest.min(CHUNK);
        loop {
            match staging(self, len, true) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && len > SMALLEST_CHUNK => {
                    len /= 2
                }
                outcome => return outcome,
            }
        }
    }

    /// Copies ordinary memory into a buffer of any space. `cuda-copy`'s queue does this faster, and
    /// without waiting.
    ///
    /// Blocks until the copy is complete. Fails as [`copy`](Self::copy) does, or if live buffers
    /// leave no pinned memory. Each byte of `dst` then has its old value or its new one.
    #[doc(alias = "cudaMemcpyHostToDevice")]
    pub fn write_blocking<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        src: &[T],
    ) -> Result<()> {
        let dst = dst.into();
        check_lengths(dst.len(), src.len())?;
        if size_of_val(src) == 0 {
            return Ok(());
        }
        let (mut dst, mut src) = (dst.into_bytes(), bytemuck::cast_slice::<T, u8>(src));
        let mut previous = Fence::default();
        while !src.is_empty() {
            let mut staging = self.stage_chunk(src.len())?;
            let (to, from);
            (to, dst) = dst.split_at(staging.len())?;
            (from, src) = src.split_at(staging.len());
            staging.view_mut()?.copy_from_slice(from);
            std::mem::replace(&mut previous, self.copy(to, &staging)?).wait()?;
        }
        previous.wait()
    }

    /// Copies a buffer of any space into ordinary memory. `cuda-copy`'s queue does this faster.
    ///
    /// Blocks until the copy is complete. Fails as [`write_blocking`](Self::write_blocking) does.
    #[doc(alias = "cudaMemcpyDeviceToHost")]
    pub fn read_blocking<'a, T: Pod>(
        &self,
        dst: &mut [T],
        src: impl Into<Slice<'a, T>>,
    ) -> Result<()> {
        let src = src.into();
        check_lengths(dst.len(), src.len())?;
        if size_of_val(dst) == 0 {
            return Ok(());
        }
        let (mut dst, mut src) = (bytemuck::cast_slice_mut::<T, u8>(dst), src.into_bytes());
        while !src.is_empty() {
            let mut staging = self.stage_chunk(src.len())?;
            let (to, from);
            (to, dst) = dst.split_at_mut(staging.len());
            (from, src) = src.split_at(staging.len())?;
            self.copy(&mut staging, from)?;
            to.copy_from_slice(staging.view()?);
        }
        Ok(())
    }
}
