//! A bare stream's copies to and from pageable memory, which are a queue's that it waits for.

use bytemuck::Pod;

use crate::{Queue, Result, Slice, SliceMut, Space, Stream};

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

    /// [`Queue::read`] on this stream, with staging of its own.
    ///
    /// Blocks until the copy, and all that is ahead of it on the stream, is complete. Fails as that does.
    pub fn read_blocking<'a, T: Pod>(
        &self,
        dst: &mut [T],
        src: impl Into<Slice<'a, T>>,
    ) -> Result<()> {
        let src = src.into();
        // A queue reads pinned memory where it is, with nothing on the stream.
        if src.space() == Space::Pinned && size_of_val(dst) > 0 && dst.len() == src.len() {
            self.fence()?.wait()?;
        }
        Queue::for_one_call(self).read(dst, src)
    }
}
