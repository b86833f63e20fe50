//! Filling memory with a value.

use bytemuck::{Pod, pod_read_unaligned};

use crate::error::{Bytes, call};
use crate::{Fence, Result, SliceMut, Stream, Submission};

impl Stream {
    /// Enqueues setting every element to `value`. A value that repeats every 1, 2 or 4 bytes takes
    /// one driver call, and any other takes one for each word of it.
    ///
    /// Does not block. Fails if the stream's device cannot address the memory.
    #[doc(alias = "cudaMemsetAsync", alias = "memset")]
    pub fn fill<'a, T: Pod>(&self, dst: impl Into<SliceMut<'a, T>>, value: T) -> Result<Fence> {
        let dst = dst.into().into_bytes();
        let (bytes, pattern) = (dst.len(), bytemuck::bytes_of(&value));
        let mut operation = self.operation();
        let address = operation.write(dst)?;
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
        let outcome =
            operation.submit(
                |submission| match [4, 2, 1].into_iter().filter(fits).find(repeats) {
                    // SAFETY: the words are aligned, and make up exactly the slice.
                    Some(width) => unsafe {
                        submission.set_run(address, &pattern[..width], bytes / width)
                    },
                    None => {
                        let width = [4, 2].into_iter().find(fits).unwrap_or(1);
                        (address..)
                            .step_by(width)
                            .zip(pattern.chunks(width))
                            .try_for_each(|(first, word)| {
                                // SAFETY: this is one aligned word of each element of the slice.
                                unsafe {
                                    submission.set_column(
                                        first,
                                        word,
                                        pattern.len(),
                                        bytes / pattern.len(),
                                    )
                                }
                            })
                    }
                },
            );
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
        unsafe {
            match word.len() {
                1 => call!(
                    self.driver,
                    cuMemsetD8Async(first, word[0], count, self.as_raw())
                ),
                2 => call!(
                    self.driver,
                    cuMemsetD16Async(first, pod_read_unaligned(word), count, self.as_raw())
                ),
                _ => call!(
                    self.driver,
                    cuMemsetD32Async(first, pod_read_unaligned(word), count, self.as_raw())
                ),
            }
        }
    }

    /// Sets `count` words that are `pitch` bytes apart.
    ///
    /// # Safety
    ///
    /// As for [`set_run`](Self::set_run).
    unsafe fn set_column(&self, first: u64, word: &[u8], pitch: usize, count: usize) -> Result<()> {
        let stream = self.as_raw();
        // SAFETY: the caller's terms.
        unsafe {
            match word.len() {
                1 => call!(
                    self.driver,
                    cuMemsetD2D8Async(first, pitch, word[0], 1, count, stream)
                ),
                2 => call!(
                    self.driver,
                    cuMemsetD2D16Async(first, pitch, pod_read_unaligned(word), 1, count, stream)
                ),
                _ => call!(
                    self.driver,
                    cuMemsetD2D32Async(first, pitch, pod_read_unaligned(word), 1, count, stream)
                ),
            }
        }
    }
}
