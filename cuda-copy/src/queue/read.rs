//! From a buffer to ordinary memory, through staging.

use std::collections::VecDeque;

use bytemuck::Pod;
use cuda_rt::{ErrorKind, Result, Slice, Space};

use super::write::check_lengths;
use super::{Direction, Queue};
use crate::host::pages;
use crate::options::tapered;

/// How many chunks are on their way while one is copied out.
const AHEAD: usize = 6;

impl Queue {
    /// Copies a buffer of any space into ordinary memory. Blocks until that is complete, which takes
    /// the work that writes `src` and all that is ahead on its stream: the compute stream for a small
    /// read, and the download stream for a large one. Fails if the lengths differ.
    #[doc(alias = "cudaMemcpyDeviceToHost", alias = "memcpy_dtoh")]
    pub fn read<'a, T: Pod>(&self, dst: &mut [T], src: impl Into<Slice<'a, T>>) -> Result<()> {
        let src = src.into();
        check_lengths(src.len(), dst.len())?;
        self.read_chunks(dst, src, false)
    }

    /// As [`read`](Self::read), into a new vector.
    #[doc(alias = "clone_dtoh")]
    pub fn to_vec<'a, T: Pod>(&self, src: impl Into<Slice<'a, T>>) -> Result<Vec<T>> {
        let src = src.into();
        let mut vector = pages::zeroed_vec(src.len())?;
        self.read_chunks(&mut vector, src, true)?;
        Ok(vector)
    }

    fn read_chunks<T: Pod>(
        &self,
        dst: &mut [T],
        src: Slice<'_, T>,
        mut untouched: bool,
    ) -> Result<()> {
        let (src, bytes) = (src.into_bytes(), size_of_val(dst));
        if bytes == 0 {
            return Ok(());
        }
        let dst = bytemuck::cast_slice_mut(dst);
        if src.space() == Space::Pinned {
            self.crew(bytes).copy(dst, src.view()?);
            return Ok(());
        }
        if let Some(mut slot) = self.stage_one_piece(bytes)? {
            self.stream().copy_blocking(slot.slice_mut()?, src)?;
            dst.copy_from_slice(slot.slice()?.view()?);
            return Ok(());
        }

        let stream = self.stream_for(Some(Direction::Down), bytes)?;
        let chunk = self.options().chunk_for(bytes);
        let ahead = (self.options().staging_cap / chunk).clamp(1, AHEAD);
        let crew = self.crew(bytes).draining(bytes.min(chunk * ahead));
        let (mut asked, mut received, mut slots) = (0, 0, VecDeque::new());
        while received < bytes {
            while asked < bytes && slots.len() < ahead {
                let len = tapered(chunk, bytes - asked - 1).min(bytes - asked);
                let staged = if slots.is_empty() {
                    self.stage_up_to(stream, len)
                } else if self.0.staging.has_room(len, self.options().staging_cap) {
                    self.stage(stream, len)
                } else {
                    // Reading ahead is not worth a wait for somebody else's transfer.
                    break;
                };
                let mut slot = match staged {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory && !slots.is_empty() => {
                        break;
                    }
                    other => other?,
                };
                let end = asked + slot.len();
                stream.copy(slot.slice_mut()?, src.slice(asked..end)?)?;
                slots.push_back(slot);
                asked = end;
            }
            if std::mem::take(&mut untouched) {
                pages::fault_in(dst, crew);
            }
            if let Some(slot) = slots.pop_front() {
                crew.copy(&mut dst[received..][..slot.len()], slot.slice()?.view()?);
                received += slot.len();
            }
        }
        Ok(())
    }
}
