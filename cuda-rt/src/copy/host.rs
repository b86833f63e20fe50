//! Blocking copies to and from ordinary memory.
//!
//! They pass through pinned memory: the driver's own calls can return early, and after a failed
//! wait nothing would say that the driver had let go of the caller's memory.

use bytemuck::Pod;

use super::linear::check_lengths;
use crate::{Buffer, Result, Slice, SliceMut, Space, Stream};

const CHUNK: usize = 2 << 20;

impl Stream {
    /// Copies ordinary memory into a buffer of any space. `cuda-copy`'s queue does this faster, and
    /// without waiting.
    ///
    /// Blocks until the copy is complete. Fails as [`copy`](Self::copy) does, or if pinned memory
    /// has run out.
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
        let mut previous = crate::Fence::default();
        for (dst, src) in dst
            .into_bytes()
            .chunks(CHUNK)?
            .zip(bytemuck::cast_slice::<T, u8>(src).chunks(CHUNK))
        {
            let mut staging = Buffer::new(self, Space::Pinned, src.len())?;
            staging.view_mut()?.copy_from_slice(src);
            std::mem::replace(&mut previous, self.copy(dst, &staging)?).wait()?;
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
        for (dst, src) in bytemuck::cast_slice_mut::<T, u8>(dst)
            .chunks_mut(CHUNK)
            .zip(src.into_bytes().chunks(CHUNK)?)
        {
            let mut staging = Buffer::new(self, Space::Pinned, src.len())?;
            self.copy(&mut staging, src)?;
            dst.copy_from_slice(staging.view()?);
        }
        Ok(())
    }
}
