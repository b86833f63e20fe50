//! Checking staging out for the queue's calls, also where pinned memory is short.

use bytemuck::Pod;
use cuda_rt::{ErrorKind, Result, Stream};

use super::{Queue, SMALLEST_CHUNK};
use crate::staging::Slot;

impl Queue {
    pub(crate) fn stage<T: Pod>(&self, stream: &Stream, len: usize) -> Result<Slot<'_, T>> {
        self.0.staging.take(stream, len, self.options().staging_cap)
    }

    /// Staging for up to `len` elements, and at least one: fewer if pinned memory is short.
    pub(crate) fn stage_up_to<T: Pod>(
        &self,
        stream: &Stream,
        mut len: usize,
    ) -> Result<Slot<'_, T>> {
        loop {
            match self.stage(stream, len) {
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && len > 1
                        && len * size_of::<T>() > SMALLEST_CHUNK =>
                {
                    len /= 2
                }
                outcome => return outcome,
            }
        }
    }

    /// Staging for a transfer of `bytes`, if it skips the pipeline, whose set-up would show in its
    /// latency. Where pinned memory is short it does not, since the pipeline makes do with less.
    #[inline]
    pub(super) fn stage_one_piece(&self, bytes: usize) -> Result<Option<Slot<'_, u8>>> {
        if bytes == 0 || bytes > self.0.staging.kept_size() || bytes >= self.options().large_from {
            return Ok(None);
        }
        match self.stage(self.stream(), bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}
