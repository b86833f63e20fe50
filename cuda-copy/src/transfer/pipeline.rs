//! The one staging pipeline, up and down: the CPU works on one chunk while the link moves another.
//!
//! Its users say what goes into a chunk and where it goes. Only the calling thread talks to the driver.
//!
//! The driver never sees pageable memory, since it may read that after the call has returned, or hold the
//! host until the stream is idle.
//!
//! | Transfer | A chunk is |
//! |---|---|
//! | a window or an array | packed or unpacked on the workers, in the order of the host's memory. On the device, the driver or the strided kernel takes it from there |
//! | a conversion, where the host has the wider type | converted on the workers, with vector instructions that are chosen at run time |
//! | any other conversion | converted by a kernel. If that cannot load, the host converts |
//! | a checkpoint | read from the files on the workers, near neighbours in one system call. Up to 32 MiB of tensors are one upload, which `into_parts` then cuts |

use std::collections::VecDeque;
use std::ops::Range;

use bytemuck::Pod;

use crate::buffer::Region;
use crate::fence::Mode;
use crate::queue::{Direction, Slot};
use crate::support::{BUFFER_ALIGNMENT, Failure, invalid};
use crate::transfer::host::HostPlan;
use crate::{Error, Fence, Queue, Result, Slice, SliceMut, Stream};

/// How many chunks are on their way down while one is emptied.
const AHEAD: usize = 6;

/// The elements that pass through staging.
#[derive(Clone, Copy)]
pub(crate) struct Flow {
    len: usize,
    /// Chunks are cut only at multiples of this.
    pub(super) row: usize,
    /// How many times a plain copy's work the host has with each byte.
    pub(super) effort: usize,
    /// Whether a user's closure gets the chunks.
    is_for_user: bool,
    /// The bytes that were sent just before these, as parts of one long upload.
    earlier: usize,
    /// Whether the chunks are read from files.
    is_from_files: bool,
}

impl Flow {
    /// For our own code, in chunks of any length.
    pub(crate) fn of(len: usize) -> Self {
        Self {
            len,
            row: 1,
            effort: 1,
            is_for_user: false,
            earlier: 0,
            is_from_files: false,
        }
    }

    /// For bytes that are elements of `size` bytes.
    pub(crate) fn of_elements(bytes: usize, size: usize) -> Self {
        Self {
            row: size,
            ..Self::of(bytes)
        }
    }

    /// For a download that is more work to drain than a plain one.
    pub(crate) fn with_effort(self, effort: usize) -> Self {
        Self { effort, ..self }
    }

    /// For a user's closure. Fails unless the elements are whole rows.
    pub(crate) fn for_user(len: usize, row: usize) -> Result<Self> {
        if !len.is_multiple_of(row) {
            return Err(invalid!(
                "{len} elements are not a whole number of rows of {row}"
            ));
        }
        Ok(Self {
            row,
            is_for_user: true,
            ..Self::of(len)
        })
    }

    /// For an upload from files. It goes on from `earlier` bytes, so its chunks are those of a long one.
    #[cfg(feature = "safetensors")]
    pub(crate) fn of_files_after(self, earlier: usize) -> Self {
        Self {
            earlier,
            is_from_files: true,
            ..self
        }
    }

    /// The bytes in all. Fails if there are some, and staging cannot hold such elements.
    fn bytes<T>(self) -> Result<usize> {
        let (bytes, align) = (self.len * size_of::<T>(), align_of::<T>());
        if bytes > 0 && align > BUFFER_ALIGNMENT {
            return Err(invalid!(
                "the element needs {align}-byte alignment, but staging has {BUFFER_ALIGNMENT}: use the buffer as bytes"
            ));
        }
        Ok(bytes)
    }

    /// The elements in the chunk at `offset`, of about `bytes`.
    fn chunk<T>(self, offset: usize, bytes: usize) -> usize {
        let rows = (bytes / size_of::<T>() / self.row).max(1);
        (rows * self.row).min(self.len - offset)
    }
}

impl Queue {
    /// What fills a chunk of `flow`, by having `fill` write its shares on the workers.
    pub(crate) fn in_shares<T: Send, E: Send>(
        &self,
        flow: Flow,
        fill: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
    ) -> impl FnMut(usize, &mut [T]) -> Result<(), E> {
        let mut host_plan = self.host_plan(flow.len * size_of::<T>()).for_user_code();
        if flow.is_from_files {
            host_plan = host_plan.with_longer_shares();
        }
        move |start, chunk| {
            let failure = Failure::default();
            host_plan.share_out_rows(chunk, flow.row, |offset, share| {
                failure.unless_failed(|| fill(start + offset, share));
            });
            failure.into_result()
        }
    }

    /// Has `fill` write each chunk at its offset, in order, and `send` enqueue its use on the stream. For
    /// a capture the chunks go to a constant, and `send` gets all of that. The caller has begun a
    /// [step](Stream::step) over what that names.
    pub(crate) fn send_chunks<T: Pod, E: From<Error>>(
        &self,
        flow: Flow,
        fill: impl FnMut(usize, &mut [T]) -> Result<(), E>,
        mut send: impl FnMut(&Stream, Range<usize>, Slice<'_, T>) -> Result<Fence>,
    ) -> Result<Fence, E> {
        if flow.bytes::<T>()? == 0 {
            return Ok(Fence::default());
        }
        let Some(eager) = self.beside_capture()? else {
            return self.stage_chunks(flow, fill, send);
        };
        let mut constant = eager.alloc(flow.len)?;
        eager.stage_chunks(flow, fill, |stream, range, chunk| {
            stream.copy(constant.slice_mut(range)?, chunk)
        })?;
        Ok(send(self.stream(), 0..flow.len, constant.as_slice())?)
    }

    fn stage_chunks<T: Pod, E: From<Error>>(
        &self,
        flow: Flow,
        mut fill: impl FnMut(usize, &mut [T]) -> Result<(), E>,
        mut send: impl FnMut(&Stream, Range<usize>, Slice<'_, T>) -> Result<Fence>,
    ) -> Result<Fence, E> {
        let bytes = flow.len * size_of::<T>();
        let stream = self.stream_for(Some(Direction::Up), bytes)?;
        let chunk = self.options().chunk_for(flow.earlier + bytes);
        let (mut offset, mut fence) = (0, Fence::default());
        while offset < flow.len {
            let len = flow.chunk::<T>(offset, chunk);
            let mut slot = self.stage_up_to::<T>(stream, len, flow.row)?;
            if flow.is_for_user {
                slot.lend_to_user_code();
            }
            let end = offset + slot.len();
            fill(offset, slot.slice_mut()?.view_mut()?)?;
            fence = send(stream, offset..end, slot.slice()?)?;
            if bytes >= self.options().large_from {
                self.link().note(Direction::Up, stream, &fence);
            }
            offset = end;
        }
        Ok(fence)
    }

    /// Has `fetch` enqueue the writing of each chunk from `src`, and `drain` empty it, in order. That gets it while
    /// it may still be on its way, with the host's plan for the transfer.
    pub(crate) fn fetch_chunks<T: Pod, E: From<Error>>(
        &self,
        src: Region<'_>,
        flow: Flow,
        mut fetch: impl FnMut(&Stream, SliceMut<'_, T>, Range<usize>) -> Result<Fence>,
        mut drain: impl FnMut(HostPlan, Range<usize>, Slice<'_, T>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.refuse_capture("a read")?;
        let (bytes, cap) = (flow.bytes::<T>()?, self.options().staging_cap);
        if bytes == 0 {
            return Ok(());
        }
        let mut step = Some(self.stream().step([(src, Mode::Read)])?);
        let stream = self.stream_for(Some(Direction::Down), bytes)?;
        let chunk = self.options().chunk_for(bytes);
        let ahead = (cap / chunk.max(flow.row * size_of::<T>())).clamp(1, AHEAD);
        let host_plan =
            (self.host_plan_with_effort(bytes, flow.effort)).draining(bytes.min(chunk * ahead));
        let (mut asked, mut received, mut slots) = (0, 0, VecDeque::new());
        while received < flow.len {
            while asked < flow.len && slots.len() < ahead {
                let len = flow.chunk::<T>(asked, chunk);
                let staged = match slots.is_empty() {
                    true => Some(self.stage_up_to(stream, len, flow.row)?),
                    false => self.stage_ahead(stream, len, flow)?,
                };
                let Some(mut slot) = staged else { break };
                if flow.is_for_user {
                    slot.lend_to_user_code();
                }
                let end = asked + slot.len();
                let fence = fetch(stream, slot.slice_mut()?, asked..end)?;
                if bytes >= self.options().large_from {
                    self.link().note(Direction::Down, stream, &fence);
                }
                slots.push_back(slot);
                asked = end;
            }
            // A user's closure keeps it, so that what a replay does in there is the same for every size.
            step.take_if(|_| asked == flow.len && !flow.is_for_user);
            if let Some(slot) = slots.pop_front() {
                drain(host_plan, received..received + slot.len(), slot.slice()?)?;
                received += slot.len();
            }
        }
        Ok(())
    }

    /// Reading ahead is not worth a wait for somebody else's transfer. Nobody waits for the slots of a
    /// user's closure, which may make transfers of its own, so those leave room for one more.
    fn stage_ahead<T: Pod>(
        &self,
        stream: &Stream,
        len: usize,
        flow: Flow,
    ) -> Result<Option<Slot<'_, T>>> {
        let take = || (self.staging()).take_if_room(stream, len, self.options().staging_cap);
        match flow.is_for_user.then(take).transpose()? {
            Some(None) => Ok(None),
            _spare => take(),
        }
    }
}
