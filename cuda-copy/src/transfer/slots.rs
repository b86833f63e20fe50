//! Checking staging out for the queue's calls, also where pinned memory is short.

use bytemuck::Pod;

use super::SMALLEST_CHUNK;
use crate::queue::{Slot, Staging, outwaiting};
use crate::transfer::host::pages;
use crate::{Buffer, Error, ErrorKind, Queue, Result, Slice, Stream};

fn is_smallest<T>(len: usize, row: usize) -> bool {
    len <= row || len.saturating_mul(size_of::<T>()) <= SMALLEST_CHUNK
}

/// Host data, where the work of one call can read it.
pub(crate) enum Source<'q, T> {
    Staged(Slot<'q, T>),
    OnDevice(Buffer<T>),
}

impl<T: Pod> Source<'_, T> {
    pub(crate) fn slice(&self) -> Result<Slice<'_, T>> {
        match self {
            Self::Staged(slot) => slot.slice(),
            Self::OnDevice(buffer) => Ok(buffer.as_slice()),
        }
    }
}

impl Queue {
    /// `len` elements that `fill` sets: in staging, or for a capture in a constant.
    #[inline]
    pub(crate) fn source<T: Pod>(
        &self,
        stream: &Stream,
        len: usize,
        fill: impl FnOnce(&mut [T]),
    ) -> Result<Source<'_, T>> {
        if let Some(eager) = self.beside_capture()? {
            let mut values = pages::zeroed_vec(len)?;
            fill(&mut values);
            return eager.upload(&values).map(Source::OnDevice);
        }
        let mut slot = self.stage(stream, len)?;
        fill(slot.slice_mut()?.view_mut()?);
        Ok(Source::Staged(slot))
    }

    /// A device copy of `values`, for work that only reads it. In a capture it is made at once, and
    /// nothing else ever has it.
    pub(crate) fn constant<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.beside_capture()?
            .as_ref()
            .unwrap_or(self)
            .upload(values)
    }

    /// Whether a call that failed with `error` may get by with less staging, or with none.
    pub(crate) fn is_short_of_staging(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::OutOfMemory && !self.stream().is_recording()
    }

    /// As [`source`](Self::source), for a caller that has another way if pinned memory is short.
    #[inline]
    pub(crate) fn source_if_room<T: Pod>(
        &self,
        stream: &Stream,
        len: usize,
        fill: impl FnOnce(&mut [T]),
    ) -> Result<Option<Source<'_, T>>> {
        match self.source(stream, len, fill) {
            Err(error) if self.is_short_of_staging(&error) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    #[inline]
    pub(crate) fn stage<T: Pod>(&self, stream: &Stream, len: usize) -> Result<Slot<'_, T>> {
        self.stage_rows(stream, len, 1)
    }

    /// A request that could not well be smaller also waits for the slots that other threads hold.
    #[inline]
    fn stage_rows<T: Pod>(&self, stream: &Stream, len: usize, row: usize) -> Result<Slot<'_, T>> {
        let take = || self.staging().take(stream, len, self.options().staging_cap);
        match take() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && is_smallest::<T>(len, row) => {
                let shared = self.device().local_ref::<Staging>();
                outwaiting(self.device(), &shared.holders, take)
            }
            outcome => outcome,
        }
    }

    /// Staging for up to `len` elements, which are whole rows: fewer if pinned memory is short, but at
    /// least one row.
    pub(crate) fn stage_up_to<T: Pod>(
        &self,
        stream: &Stream,
        mut len: usize,
        row: usize,
    ) -> Result<Slot<'_, T>> {
        loop {
            let could_be_less = !is_smallest::<T>(len, row);
            match self.stage_rows(stream, len, row) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && could_be_less => {
                    len = len / row / 2 * row;
                }
                outcome => return outcome,
            }
        }
    }
}
