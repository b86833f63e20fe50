//! Filling memory with a value.
//!
//! The driver's memsets take a value that repeats every 1, 2 or 4 bytes, and our kernel takes any other. In pinned
//! and managed memory, and without the kernel, the filled part is copied to double its length.
//!
//! A capture records our kernel in place of a memset too. A graph of kernels and copies takes one place in the
//! driver's queue, but each memset node takes more: of a graph with 500, the third replay waits for the stream.

use bytemuck::{Pod, pod_read_unaligned};
use cuda_copy_kernels::fill::{LONGEST, LONGEST_PERIOD, THREADS};
use cuda_rt::Memcpy;

use super::Route;
use crate::fence::Mode;
use crate::launch::{RawLaunch, kernels};
use crate::support::Bytes;
use crate::{Buffer, Fence, Kernel, LaunchConfig, Result, SliceMut, Space, Stream, Submission};

/// Up to the grid's limit, each thread of the kernel stores four words of 16 bytes.
const BLOCK_BYTES: usize = 64 * THREADS as usize;
const BLOCKS_PER_MULTIPROCESSOR: usize = 32;

impl<T: Pod> Buffer<T> {
    /// As [`new`](Self::new), and enqueues a fill with zeros on `stream`. Nothing that the memory held
    /// before can be read through the result. It also blocks and fails as [`Stream::fill`] does.
    pub fn zeros(stream: &Stream, space: Space, len: usize) -> Result<Self> {
        let mut buffer = Self::new(stream, space, len)?;
        stream.fill(buffer.as_slice_mut().into_bytes(), 0)?;
        Ok(buffer)
    }
}

impl Stream {
    /// Enqueues setting every element to `value`.
    ///
    /// Does not block, except to load a kernel if [`warm_up`](crate::Queue::warm_up) has not. That is for a fill
    /// in a capture, and for a value that does not repeat every 1, 2 or 4 bytes. Fails if the stream's device cannot
    /// address the memory.
    #[doc(alias = "cudaMemsetAsync", alias = "memset")]
    pub fn fill<'a, T: Pod>(&self, dst: impl Into<SliceMut<'a, T>>, value: T) -> Result<Fence> {
        let dst = dst.into().into_bytes();
        let (bytes, pattern) = (dst.len(), bytemuck::bytes_of(&value));
        let mut operation = self.operation();
        let address = operation.address(dst.region(), Mode::Write)?;
        let route = Route::between(dst.as_slice(), dst.as_slice(), self.device())?;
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
        let word = [4, 2, 1].into_iter().filter(fits).find(repeats);
        let kernel = match self.is_recording() || word.is_none() && route.is_local() {
            true => kernels::unless_refused(kernels::fill(self.device()))?,
            false => None,
        };
        let outcome = operation.submit_ours(|submission| {
            let period = word.unwrap_or(pattern.len());
            let most = match kernel {
                Some(_) => LONGEST,
                None => word.or([4, 2].into_iter().find(fits)).unwrap_or(1),
            };
            let set = |at, piece: &[u8], len| match &kernel {
                // SAFETY: both callers below stay within the slice, with a piece of at most `most` bytes.
                Some(kernel) => unsafe { submission.repeat(kernel, at, piece, len) },
                // SAFETY: as above, and each such piece is an aligned word.
                None => unsafe { submission.set_run(at, piece, len / piece.len()) },
            };
            if period <= most {
                return set(address, &pattern[..period], bytes);
            }
            for (at, piece) in (address..).step_by(most).zip(pattern.chunks(most)) {
                set(at, piece, piece.len())?;
            }
            let mut done = pattern.len();
            if let Some(kernel) = kernel
                .as_ref()
                .filter(|_| done <= LONGEST_PERIOD && done < bytes)
            {
                // SAFETY: the range is the rest of the slice, and the pattern lies just before it.
                return unsafe {
                    submission.repeat(kernel, address + done as u64, pattern, bytes - done)
                };
            }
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

    /// Loads the kernel and launches it once: some drivers load code only then.
    pub(crate) fn warm_up_fill(&self) -> Result<()> {
        let Some(kernel) = kernels::unless_refused(kernels::fill(self.device()))? else {
            return Ok(());
        };
        // SAFETY: the range is empty.
        let launch = |it: &Submission<'_>| unsafe { it.repeat(&kernel, 0, &[0], 0) };
        self.operation().submit_ours(launch)?.wait()
    }
}

impl Submission<'_> {
    /// Has the fill kernel repeat `piece`, which has from 1 to [`LONGEST_PERIOD`] bytes, over `len` bytes.
    ///
    /// # Safety
    ///
    /// The operation must write those bytes. A piece of more than [`LONGEST`] must lie just before them, in memory
    /// that the operation names.
    unsafe fn repeat(&self, kernel: &Kernel, first: u64, piece: &[u8], len: usize) -> Result<()> {
        let mut pattern = [0_u8; LONGEST];
        let passed = piece.len().min(LONGEST);
        pattern[..passed].copy_from_slice(&piece[..passed]);
        let most = self.stream.device().abilities().multiprocessors as usize;
        let blocks = (len.div_ceil(BLOCK_BYTES)).min(most * BLOCKS_PER_MULTIPROCESSOR);
        let blocks = blocks.max(piece.len().div_ceil(THREADS as usize));
        let launch = RawLaunch::new(kernel, LaunchConfig::new(blocks as u32, THREADS));
        let (len, period) = (len as u64, piece.len() as u32);
        let launch = launch.parameter(&first).parameter(&len);
        // SAFETY: these are the kernel's parameters, and it touches only that range and such a piece.
        unsafe { self.launch(&launch.parameter(&period).parameter(&pattern)) }
    }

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
