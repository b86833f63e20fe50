//! Bringing tensors to the device, many small ones in one transfer.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::dtype::with_float;
use super::pick::Part;
use super::{Checkpoint, Pick, Tensor, read};
use crate::queue::Flow;
use crate::{Buffer, Element, Fence, Queue, Result, Slice, SliceMut, kernels};

const ALIGNMENT: usize = 256;
/// Tensors share an allocation of up to this size, and a larger one has its own.
const GRANULE: usize = 32 << 20;
/// Elements that the device widens arrive in pieces of this size.
const PIECE: usize = 32 << 20;

/// The bytes that a part takes in its allocation.
fn room(part: &Part<'_>) -> usize {
    (part.sent() * part.growth()).next_multiple_of(ALIGNMENT)
}

/// Where the kernel can never be loaded, the elements make a round trip through the host.
fn widen<D: Element, S: Element>(
    queue: &Queue,
    mut dst: SliceMut<'_, D>,
    src: Slice<'_, S>,
) -> Result<Fence> {
    match queue.copy_as(&mut dst, src) {
        Err(error) if kernels::is_for_good(&error) => queue.write_as(dst, &queue.to_vec(src)?),
        outcome => outcome,
    }
}

/// Tells a callback how many stored bytes have been read, from one thread at a time.
struct Progress<'a> {
    done: AtomicU64,
    total: u64,
    report: Option<Mutex<Report<'a>>>,
}

type Report<'a> = &'a mut (dyn FnMut(u64, u64) + Send);

impl Progress<'_> {
    fn advance(&self, bytes: usize) {
        self.done.fetch_add(bytes as u64, Ordering::Relaxed);
        if let Some(Ok(mut report)) = self.report.as_ref().map(Mutex::try_lock) {
            report(self.done.load(Ordering::Relaxed), self.total);
        }
    }
}

impl Checkpoint {
    /// Loads each pick into device memory of its own, and returns them in the same order. Give it
    /// [`entries`](Self::entries) for all, or names, or [`Pick`]s.
    ///
    /// The files are read straight into staging, on the queue's workers. Every tensor has its own fences.
    /// Neighbours share an allocation of up to 32 MiB, which is freed with the last of them. Widening
    /// takes scratch on the device, in pieces of 32 MiB, as many as the
    /// [retire budget](crate::Pool::set_retire_budget) lets be in flight.
    ///
    /// Blocks while it reads, and not for the last transfers. Fails before anything is loaded for a name,
    /// range or conversion that does not exist. Fails later if memory runs out, or if a file cannot be
    /// read or has shrunk.
    ///
    /// ```
    /// # use cuda_copy::{safetensors::*, *};
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// # let (folder, weights) = (tempfile::tempdir()?, queue.zeros::<f32>(6)?);
    /// # let path = folder.path().join("model.safetensors");
    /// # save(&queue, &path, [View::new("w", Dtype::F32, &[2, 3], &weights)], &Default::default())?;
    /// let first_row = Pick::new("w").range(0, 0..1).convert(Dtype::Bf16);
    /// let tensor = Checkpoint::open(&path)?.load(&queue, [first_row])?.remove(0);
    /// assert_eq!(tensor.shape(), [1, 3]);
    /// let halves: Buffer<bf16> = tensor.into_buffer().cast()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load<'a>(
        &self,
        queue: &Queue,
        picks: impl IntoIterator<Item: Into<Pick<'a>>>,
    ) -> Result<Vec<Tensor>> {
        self.load_picks(queue, picks.into_iter().map(Into::into), None)
    }

    /// As [`load`](Self::load), and calls `progress` often with the bytes read so far and those in all.
    /// The calls come one at a time, from any of the threads that read, and the last has the two equal.
    pub fn load_with_progress<'a>(
        &self,
        queue: &Queue,
        picks: impl IntoIterator<Item: Into<Pick<'a>>>,
        mut progress: impl FnMut(u64, u64) + Send,
    ) -> Result<Vec<Tensor>> {
        self.load_picks(
            queue,
            picks.into_iter().map(Into::into),
            Some(&mut progress),
        )
    }

    fn load_picks<'a>(
        &self,
        queue: &Queue,
        picks: impl Iterator<Item = Pick<'a>>,
        report: Option<Report<'_>>,
    ) -> Result<Vec<Tensor>> {
        let parts = picks.map(|pick| Part::new(self, pick));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let progress = Progress {
            done: AtomicU64::new(0),
            total: parts.iter().map(|part| part.stored as u64).sum(),
            report: report.map(Mutex::new),
        };
        // One kernel widens a whole group, so that has one pair of types.
        let widening = |part: &Part<'_>| {
            (part.growth() > 1).then(|| (part.crossing() as u8, part.dtype as u8))
        };
        let mut order = Vec::from_iter((0..parts.len()).filter(|&index| parts[index].stored > 0));
        order.sort_by_key(|&index| {
            (
                widening(&parts[index]),
                parts[index].entry.shard,
                parts[index].position,
            )
        });

        let mut buffers = Vec::from_iter(parts.iter().map(|_| None));
        for mut rest in order.chunk_by(|&a, &b| widening(&parts[a]) == widening(&parts[b])) {
            while !rest.is_empty() {
                let mut size = 0;
                let is_over = |&index: &usize| {
                    size += room(&parts[index]);
                    size > GRANULE
                };
                let count = rest.iter().position(is_over).unwrap_or(rest.len()).max(1);
                let group;
                (group, rest) = rest.split_at(count);
                let members = Vec::from_iter(group.iter().map(|&index| &parts[index]));
                for (&index, buffer) in group
                    .iter()
                    .zip(self.load_group(queue, &members, &progress)?)
                {
                    buffers[index] = Some(buffer);
                }
            }
        }
        progress.advance(0);

        let tensor = |(part, buffer): (Part<'_>, Option<Buffer<u8>>)| {
            Ok(Tensor {
                name: part.entry.name.clone(),
                dtype: part.dtype,
                shape: part.shape,
                buffer: buffer.map_or_else(|| queue.alloc(0), Ok)?,
            })
        };
        parts.into_iter().zip(buffers).map(tensor).collect()
    }

    /// Loads parts that are not empty, and are all widened alike or not at all, into one allocation.
    fn load_group(
        &self,
        queue: &Queue,
        parts: &[&Part<'_>],
        progress: &Progress<'_>,
    ) -> Result<Vec<Buffer<u8>>> {
        let (growth, rooms) = (
            parts[0].growth(),
            Vec::from_iter(parts.iter().map(|part| room(part))),
        );
        let (mut placed, mut sent) = (Vec::with_capacity(parts.len()), 0);
        for (&part, room) in parts.iter().zip(&rooms) {
            placed.push((sent, part));
            sent += room / growth;
        }
        // As words, so that no chunk ends inside an element.
        let upload = |start: usize, bytes: usize| -> Result<Buffer<u8>> {
            let mut words = queue.alloc_for_upload::<u64>(bytes / 8)?;
            let flow = match progress.report {
                Some(_) => Flow::for_user(words.len(), 1)?,
                None => Flow::of(words.len()),
            };
            let flow = flow.of_files_after(progress.done.load(Ordering::Relaxed) as usize);
            queue.write_shares(words.as_slice_mut(), flow, |offset, chunk| {
                let chunk = bytemuck::cast_slice_mut(chunk);
                read::fill(self, &placed, start + 8 * offset, chunk)
                    .map(|read| progress.advance(read))
            })?;
            Ok(words.cast()?)
        };
        let whole = if growth == 1 {
            upload(0, sent)?
        } else {
            let mut whole = queue.alloc::<u8>(sent * growth)?;
            for (index, dst) in whole.as_slice_mut().chunks(PIECE * growth)?.enumerate() {
                let narrow = upload(index * PIECE, dst.len() / growth)?;
                with_float!(D = parts[0].dtype => with_float!(S = parts[0].crossing() => {
                    widen(queue, dst.cast::<D>()?, narrow.as_slice().cast::<S>()?)
                }))?;
            }
            whole
        };
        let mut buffers = whole.into_parts(&rooms)?;
        for (buffer, part) in buffers.iter_mut().zip(parts) {
            buffer.truncate(part.sent() * growth);
        }
        Ok(buffers)
    }
}
