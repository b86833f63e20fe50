//! Filling memory with a value.

use bytemuck::{Pod, pod_read_unaligned};
use cuda_rt::Memcpy;

use crate::support::Bytes;
use crate::{Buffer, Fence, Result, SliceMut, Space, Stream, Submission};

impl<T: Pod> Buffer<T> {
    /// As [`new`](Self::new), and enqueues a fill with zeros on `stream`. Nothing that the memory held
    /// before can be read through the result.
    pub fn zeros(stream: &Stream, space: Space, len: usize) -> Result<Self> {
        let mut buffer = Self::new(stream, space, len)?;
        stream.fill(buffer.as_slice_mut().into_bytes(), 0)?;
        Ok(buffer)
    }
}

impl Stream {
    /// Enqueues setting every element to `value`. A value that repeats every 1, 2 or 4 bytes takes
    /// one driver call. Any other takes one for each word of it, and one for each doubling of the
    /// length.
    ///
    /// Does not block. Fails if the stream's device cannot address the memory.
    #[doc(alias = "cudaMemsetAsync", alias = "memset")]
    pub fn fill<'a, T: Pod>(&self, dst: impl Into<SliceMut<'a, T>>, value: T) -> Result<Fence> {
        let dst = dst.into().into_bytes();
        let (bytes, pattern) = (dst.len(), bytemuck::bytes_of(&value));
        // A copy engine could reach more than a memset can.
        let address = dst.region().address_on(self.device())?;
        let mut operation = self.operation();
        let (route, _) = operation.transfer_within(dst)?;
        if bytes == 0 {
            return Ok(Fence::default());
        }
        let fits = |width: &usize| {
            pattern.len().is_multiple_of(*width) && address.is_multiple_of(*width as u64)
        };
        let repeats = |width: &usize| {
            pattern
                .chunks(*width)
                .all(|word| word == &pattern[..*width])
        };
        let outcome = operation.submit_ours(|submission| {
            if let Some(width) = [4, 2, 1].into_iter().filter(fits).find(repeats) {
                // SAFETY: the words are aligned, and make up exactly the slice.
                return unsafe { submission.set_run(address, &pattern[..width], bytes / width) };
            }
            let width = [4, 2].into_iter().find(fits).unwrap_or(1);
            for (at, word) in (address..).step_by(width).zip(pattern.chunks(width)) {
                // SAFETY: this is an aligned word of the first element.
                unsafe { submission.set_run(at, word, 1) }?;
            }
            let mut done = pattern.len();
            while done < bytes {
                let copy = Memcpy {
                    dst: address + done as u64,
                    src: address,
                    len: done.min(bytes - done),
                };
                // SAFETY: the copy takes the filled part of the slice to the part just after it.
                unsafe { submission.copy(route, &[copy]) }?;
                done += copy.len;
            }
            Ok(())
        });
        outcome.map_err(|error| error.context(format_args!("filling {}", Bytes(bytes))))
    }
}

impl Submission<'_> {
    /// Sets `count` neighbouring words.
    ///
    /// # Safety
    ///
    /// `word` must have 1, 2 or 4 bytes, and the operation must write all of the aligned words set.
    unsafe fn set_run(&self, first: u64, word: &[u8], count: usize) -> Result<()> {
        // SAFETY: the caller's terms.
        self.enqueue(|stream| unsafe {
            match word.len() {
                1 => stream.memset_d8_async(first, word[0], count),
                2 => stream.memset_d16_async(first, pod_read_unaligned(word), count),
                _ => stream.memset_d32_async(first, pod_read_unaligned(word), count),
            }
        })
    }
}
