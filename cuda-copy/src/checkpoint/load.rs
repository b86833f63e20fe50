//! Bringing tensors to the device, many small ones in one transfer.

use std::cmp::Reverse;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::headroom::Headroom;
use super::pick::Part;
use super::{Checkpoint, Pick, Tensor, read};
use crate::launch::kernels;
use crate::transfer::{Conversion, Flow};
use crate::{Buffer, Error, Fence, Queue, Result, Slice, SliceMut, Space};

const ALIGNMENT: usize = 256;
/// Tensors share an allocation of up to this size, and a larger one has its own.
const GRANULE: usize = 32 << 20;
/// Those that share one differ in size by less than this factor, so that a small tensor keeps no large one alive.
const CLASS_FACTOR: usize = 4;
/// Elements that the device widens arrive in pieces of this size.
const PIECE: usize = 32 << 20;
/// About how much host memory a buffer takes, with its place in the lists of a load.
pub(super) const BOOKKEEPING: usize = 320;

/// The bytes that a part takes in its allocation.
fn room(part: &Part<'_>) -> usize {
    (part.sent() * part.growth()).next_multiple_of(ALIGNMENT)
}

/// One kernel widens a whole group, so that has one pair of types.
pub(super) fn widening(part: &Part<'_>) -> Option<(u8, u8)> {
    part.widening().map(|it| (it.from as u8, it.to as u8))
}

/// What the parts of one allocation have in common. Larger ones come first, so that most of a file is read in order.
fn kinship(part: &Part<'_>) -> impl Ord + use<> {
    (widening(part), Reverse(room(part).ilog(CLASS_FACTOR)))
}

/// The indices of the parts that are not empty: those of one `kind` together, and then as they lie in the files.
pub(super) fn reading_order<K: Ord>(
    parts: &[Part<'_>],
    kind: impl Fn(&Part<'_>) -> K,
) -> Vec<usize> {
    let mut order = Vec::from_iter((0..parts.len()).filter(|&index| parts[index].stored > 0));
    order.sort_by_cached_key(|&index| {
        let part = &parts[index];
        (kind(part), part.entry.shard, part.position)
    });
    order
}

/// Cuts `order` into the groups of parts that share an allocation. Also gives the most device memory that
/// loading them in turn needs at once.
fn plan<'a>(parts: &[Part<'_>], order: &'a [usize]) -> (Vec<&'a [usize]>, usize) {
    let (mut groups, mut held, mut peak) = (Vec::new(), 0_usize, 0);
    for mut rest in order.chunk_by(|&a, &b| kinship(&parts[a]) == kinship(&parts[b])) {
        while let Some(first) = rest.first().map(|&index| &parts[index]) {
            let (mut count, mut size) = (1, room(first));
            while let Some(next) = rest.get(count).map(|&index| room(&parts[index]))
                && size + next <= GRANULE
            {
                (count, size) = (count + 1, size + next);
            }
            groups.push(&rest[..count]);
            rest = &rest[count..];
            let scratch = widening(first).map_or(0, |_| PIECE.min(size / first.growth()));
            held = held.saturating_add(size);
            peak = held
                .saturating_add(scratch.next_multiple_of(ALIGNMENT))
                .max(peak);
        }
    }
    (groups, peak)
}

/// Where the kernel can never be loaded, the elements make a round trip through the host.
pub(super) fn widen(
    queue: &Queue,
    conversion: Conversion,
    mut dst: SliceMut<'_, u8>,
    src: Slice<'_, u8>,
) -> Result<Fence> {
    match queue.copy_converted(conversion, dst.reborrow(), src) {
        Err(error) if kernels::is_for_good(&error) => {
            queue.write_converted(conversion, dst, &queue.to_vec(src)?)
        }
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
    /// [`entries`](Self::entries) for all, or names, or [`Pick`]s. A graph keeps the buffers that it was
    /// captured with: change those with [`load_into`](Self::load_into).
    ///
    /// The files are read straight into staging, on the queue's workers. Every tensor has its own fences.
    /// Those within a factor of four in size share allocations of up to 32 MiB, each freed with its last tensor. Widening
    /// takes scratch on the device, in pieces of 32 MiB, as many as the
    /// [retire budget](crate::Pool::set_retire_budget) lets be in flight.
    ///
    /// Blocks while it reads, and not for the last transfers. Fails before anything is loaded for a name,
    /// range or conversion that does not exist, and with `OutOfMemory` if the tensors cannot fit beside the
    /// live buffers, on the device or under its pool's cap. Fails later if memory runs out all the same.
    ///
    /// Fails with `Io` if a file cannot be read, or has been written to since [`open`](Self::open), even
    /// during the load. A file that has been deleted, or replaced as by [`save`](super::save()), gives its
    /// earlier tensors if it is one that stays open, and otherwise fails too.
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
    /// let narrow: Buffer<bf16> = tensor.into_buffer().cast()?;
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
        let (mut parts, mut headroom) = (Vec::new(), Headroom::new());
        for pick in picks {
            let part = Part::new(self, pick, &mut headroom)?;
            headroom.push(&mut parts, part)?;
        }
        headroom.spend(parts.len() * BOOKKEEPING)?;
        let progress = Progress {
            done: AtomicU64::new(0),
            total: parts.iter().map(|part| part.stored as u64).sum(),
            report: report.map(Mutex::new),
        };
        let order = reading_order(&parts, kinship);
        let (groups, peak) = plan(&parts, &order);
        let heap = queue.device().heap();
        // A dropped adoption may still own buffers that count as live. An allocation waits for those.
        let fits =
            (heap.check_room(Space::Device, peak)).or_else(|_| queue.alloc::<u8>(peak).map(drop));
        fits.map_err(|error| {
            Error::new(error.kind(), format!("cannot load the tensors: {error}"))
        })?;
        read::check(self, &parts, &order)?;

        let mut buffers = Vec::from_iter(parts.iter().map(|_| None));
        for group in groups {
            let members = Vec::from_iter(group.iter().map(|&index| &parts[index]));
            let loaded = self.load_group(queue, &members, &progress)?;
            for (&index, buffer) in group.iter().zip(loaded) {
                buffers[index] = Some(buffer);
            }
        }
        read::check(self, &parts, &order)?;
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
        let whole = if let Some(conversion) = parts[0].widening() {
            let mut whole = queue.alloc::<u8>(sent * growth)?;
            for (index, dst) in whole.as_slice_mut().chunks(PIECE * growth)?.enumerate() {
                let narrow = upload(index * PIECE, dst.len() / growth)?;
                widen(queue, conversion, dst, narrow.as_slice())?;
            }
            whole
        } else {
            upload(0, sent)?
        };
        let mut buffers = whole.into_parts(&rooms)?;
        for (buffer, part) in buffers.iter_mut().zip(parts) {
            buffer.truncate(part.sent() * growth);
        }
        Ok(buffers)
    }
}
