//! A bare stream's copies to and from pageable memory, which are a queue's that it waits for.

use bytemuck::Pod;

use crate::{Queue, Result, Slice, SliceMut, Stream};

impl Stream {
    /// [`Queue::write`] on this stream, with staging of its own.
    ///
    /// Blocks until the copy is complete. Fails as that does, and inside a capture.
    pub fn write_blocking<'a, T: Pod>(
        &self,
        dst: impl Into<SliceMut<'a, T>>,
        src: &[T],
    ) -> Result<()> {
        self.refuse_recording()?;
        Queue::for_one_call(self).write(dst, src)?.wait()
    }

    /// [`Queue::read`] on this stream, with staging of its own. Blocks and fails as that does.
    pub fn read_blocking<'a, T: Pod>(
        &self,
        dst: &mut [T],
        src: impl Into<Slice<'a, T>>,
    ) -> Result<()> {
        Queue::for_one_call(self).read(dst, src)
    }
}
