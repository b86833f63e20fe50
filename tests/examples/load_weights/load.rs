//! Two ways to bring a checkpoint's tensors to the device, and the check of what arrived.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use cuda_copy::{Buffer, Queue};
use memmap2::Mmap;

use crate::checkpoint::Checkpoint;

/// The size from which a checkpoint gets progress lines.
const PROGRESS_FROM: u64 = 256 << 20;

/// How much of a tensor is read back at a time.
const PIECE: usize = 32 << 20;

/// A device buffer for each tensor. `Buffer::cast` would give it its element type.
pub fn allocate(queue: &Queue, checkpoint: &Checkpoint) -> Result<Vec<Buffer<u8>>> {
    (checkpoint.tensors())
        .map(|(_, tensor)| {
            queue
                .alloc(tensor.len)
                .with_context(|| format!("cannot allocate tensor `{}`", tensor.name))
        })
        .collect()
}

/// The queue's workers read the files straight into pinned staging, while earlier chunks cross the
/// link. The last ones may still be crossing on return.
pub fn through_staging(
    queue: &Queue,
    checkpoint: &Checkpoint,
    buffers: &mut [Buffer<u8>],
) -> Result<()> {
    let progress = Progress::new("loading", checkpoint);
    for ((shard, tensor), buffer) in checkpoint.tensors().zip(buffers) {
        queue.write_with(buffer, |offset, chunk| {
            shard.read(chunk, tensor, offset)?;
            progress.advance(chunk.len());
            anyhow::Ok(())
        })?;
    }
    Ok(())
}

/// The usual way: map each file, and hand the driver each tensor's bytes. Returns the time to
/// completion, without that of unmapping.
pub fn through_memory_map(
    queue: &Queue,
    checkpoint: &Checkpoint,
    buffers: &mut [Buffer<u8>],
) -> Result<Duration> {
    let driver = queue.device().platform().libraries().driver()?;
    let mut buffers = buffers.iter_mut();
    let mut time = Duration::ZERO;
    for shard in &checkpoint.shards {
        let start = Instant::now();
        // SAFETY: as every loader that maps its files does, this relies on nobody changing them meanwhile.
        let map = unsafe { Mmap::map(&shard.file) }?;
        let mut operation = queue.stream().operation();
        let mut copies = Vec::new();
        for (tensor, buffer) in shard.tensors.iter().zip(&mut buffers) {
            ensure!(
                buffer.len() == tensor.len,
                "the buffer of `{}` has the wrong size",
                tensor.name
            );
            copies.push((
                operation.write(buffer)?,
                &map[usize::try_from(tensor.start)?..][..tensor.len],
            ));
        }
        let submitted = operation.submit(|submission| {
            for (dst, src) in copies.into_iter().filter(|(_, src)| !src.is_empty()) {
                // SAFETY: `dst` has room for `src`, and the map outlives the wait below.
                let status = unsafe {
                    driver.cuMemcpyHtoDAsync_v2(
                        dst,
                        src.as_ptr().cast(),
                        src.len(),
                        submission.as_raw(),
                    )
                }?;
                ensure!(status.0 == 0, "cuMemcpyHtoDAsync failed with {status:?}");
            }
            Ok(())
        });
        queue.synchronize()?;
        submitted?;
        time += start.elapsed();
    }
    Ok(time)
}

/// Reads each buffer back, and compares it with its file.
pub fn verify(queue: &Queue, checkpoint: &Checkpoint, buffers: &[Buffer<u8>]) -> Result<()> {
    let progress = Progress::new("checking", checkpoint);
    let (mut found, mut expected) = (vec![0; PIECE], vec![0; PIECE]);
    for ((shard, tensor), buffer) in checkpoint.tensors().zip(buffers) {
        for (index, piece) in buffer.as_slice().chunks(PIECE)?.enumerate() {
            let (found, expected) = (&mut found[..piece.len()], &mut expected[..piece.len()]);
            queue.read(found, piece)?;
            shard.read(expected, tensor, index * PIECE)?;
            ensure!(
                found == expected,
                "tensor `{}` differs from {}",
                tensor.name,
                shard.path.display()
            );
            progress.advance(piece.len());
        }
    }
    Ok(())
}

/// Prints a line at each fifth of a large checkpoint, from whichever thread gets there.
struct Progress {
    verb: &'static str,
    done: AtomicU64,
    total: u64,
}

impl Progress {
    fn new(verb: &'static str, checkpoint: &Checkpoint) -> Self {
        Self {
            verb,
            done: AtomicU64::new(0),
            total: checkpoint.bytes(),
        }
    }

    fn advance(&self, bytes: usize) {
        let before = self.done.fetch_add(bytes as u64, Ordering::Relaxed);
        let after = before + bytes as u64;
        if self.total >= PROGRESS_FROM && after * 5 / self.total > before * 5 / self.total {
            eprintln!("{}: {} of {} MiB", self.verb, after >> 20, self.total >> 20);
        }
    }
}
