//! Loading tensors into slices that exist.
//!
//! The tensors cross the link end to end, as one upload, and each chunk is scattered as it arrives. One of many
//! pieces crosses whole, and is scattered within the device: the link idles between copies.

use std::ops::Range;

use super::headroom::Headroom;
use super::load::{BOOKKEEPING, reading_order, widen, widening};
use super::pick::Part;
use super::{Checkpoint, Destination, Pick, read};
use crate::fence::Mode;
use crate::transfer::Flow;
use crate::{Fence, Queue, Result, Slice, SliceMut, Space, Stream};

/// Each tensor starts at a multiple of this in the upload, which is the gather kernel's widest access.
const ALIGNMENT: usize = 16;

/// Up to this many pieces of a chunk cross the link each by itself.
const FEW: usize = 4;

impl Checkpoint {
    /// Loads the pick of each `(destination, pick)` pair into its destination, which may be in any space.
    /// This changes the weights that a [graph](crate::Graph) uses, and joins several tensors into one matrix.
    ///
    /// A [`Destination`] is a buffer, a slice or a [`Tensor`](super::Tensor). A tensor must have the pick's type and
    /// shape. Numbers in a buffer or slice must be of the pick's type, and bytes may stand for any. A
    /// [replay](Queue::replay) on another thread sees all the old tensors or all the new, and waits for the whole
    /// call.
    ///
    /// Blocks while it reads, and not for the last transfers. Fails before anything is written for a name, range
    /// or conversion that does not exist, for a destination of another type, size or shape or that the queue cannot
    /// reach, and for a file that has changed since [`open`](Self::open).
    ///
    /// Fails later, with `Io`, if a file cannot be read or changes meanwhile, and if memory runs out. The
    /// destinations then hold a mix of their old bytes and bytes that were read, which later replays would use:
    /// load them again first. To keep the old values whatever happens, [`load`](Self::load) and then copy.
    ///
    /// ```
    /// # use cuda_copy::{safetensors::*, *};
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// # let (folder, ones) = (tempfile::tempdir()?, queue.upload(&[1.0_f32; 4])?);
    /// # let path = folder.path().join("model.safetensors");
    /// # let views = ["q", "k", "v"].map(|name| View::new(name, Dtype::F32, &[2, 2], &ones));
    /// # save(&queue, &path, views, &Default::default())?;
    /// let mut qkv = queue.alloc::<f32>(3 * 4)?;
    /// let thirds = qkv.as_slice_mut().chunks(4)?;
    /// Checkpoint::open(&path)?.load_into(&queue, thirds.zip(["q", "k", "v"]))?;
    /// assert_eq!(queue.to_vec(&qkv)?, [1.0; 12]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn load_into<'a, 'b, D, P>(
        &self,
        queue: &Queue,
        pairs: impl IntoIterator<Item = (D, P)>,
    ) -> Result<Fence>
    where
        D: Into<Destination<'a>>,
        P: Into<Pick<'b>>,
    {
        let (mut parts, mut all, mut headroom) = (Vec::new(), Vec::new(), Headroom::new());
        for (dst, pick) in pairs {
            let (dst, part) = (dst.into(), Part::new(self, pick.into(), &mut headroom)?);
            let dst = dst.bytes_for(&part)?;
            dst.region().check_addressable(queue.device())?;
            headroom.push(&mut parts, part)?;
            headroom.push(&mut all, Some(dst))?;
        }
        headroom.spend(parts.len() * BOOKKEEPING)?;
        let order = reading_order(&parts, widening);
        read::check(self, &parts, &order)?;

        let uses = all.iter().flatten().map(|dst| (dst.region(), Mode::Write));
        let _step = queue.stream().step(uses)?;
        let mut fences = Vec::new();
        for alike in order.chunk_by(|&a, &b| widening(&parts[a]) == widening(&parts[b])) {
            let members = alike.iter().map(|&index| &parts[index]);
            let mut dsts = Vec::from_iter(alike.iter().filter_map(|&index| all[index].take()));
            fences.push(self.send(queue, members, &mut dsts)?);
        }
        read::check(self, &parts, &order)?;
        Ok(fences.into_iter().collect())
    }

    /// Loads parts that are not empty, and are all widened alike or not at all, each into its slice.
    fn send<'a>(
        &self,
        queue: &Queue,
        parts: impl Iterator<Item = &'a Part<'a>>,
        dsts: &mut [SliceMut<'_, u8>],
    ) -> Result<Fence> {
        let (mut placed, mut sent) = (Vec::with_capacity(dsts.len()), 0);
        for part in parts {
            placed.push((sent, part));
            sent += part.sent().next_multiple_of(ALIGNMENT);
        }
        // As words, so that no chunk ends inside an element.
        let flow = Flow::of(sent / 8).of_files_after(0);
        let fill = queue.in_shares(flow, |offset, words: &mut [u64]| {
            read::fill(self, &placed, 8 * offset, bytemuck::cast_slice_mut(words)).map(drop)
        });
        // A chunk of nothing but padding has no fence.
        let (first, mut last) = (placed[0].1, Fence::default());
        let is_for_device = dsts.iter().all(|it| it.space() == Space::Device);
        queue.send_chunks(flow, fill, |stream, words, chunk| {
            let (bytes, chunk) = (8 * words.start..8 * words.end, chunk.into_bytes());
            let within = placed.partition_point(|(at, part)| at + part.sent() <= bytes.start)
                ..placed.partition_point(|(at, _)| *at < bytes.end);
            let pieces = (&placed[within.clone()], &mut dsts[within.clone()]);
            let fence = if let Some(conversion) = first.widening() {
                let here = Queue::from_stream(stream);
                let mut wide = here.alloc::<u8>(chunk.len() * first.growth())?;
                widen(&here, conversion, wide.as_slice_mut(), chunk)?;
                scatter(queue, stream, pieces, &bytes, wide.as_slice())?
            } else if is_for_device
                && within.len() > FEW
                && !stream.is_recording()
                && let Some(mut near) = queue.scratch(stream, chunk.len())?
            {
                stream.copy(&mut near, chunk)?;
                scatter(queue, stream, pieces, &bytes, near.as_slice())?
            } else {
                scatter(queue, stream, pieces, &bytes, chunk)?
            };
            last = Fence::from_iter([std::mem::take(&mut last), fence]);
            Ok(last.clone())
        })
    }
}

/// Copies `src`, which is these `bytes` of the upload after any widening, to the slices of the parts in it.
fn scatter(
    queue: &Queue,
    stream: &Stream,
    (placed, dsts): (&[(usize, &Part<'_>)], &mut [SliceMut<'_, u8>]),
    bytes: &Range<usize>,
    src: Slice<'_, u8>,
) -> Result<Fence> {
    let mut pairs = Vec::new();
    for (&(at, part), dst) in placed.iter().zip(dsts) {
        let (start, end) = (at.max(bytes.start), bytes.end.min(at + part.sent()));
        let past = |origin| (start - origin) * part.growth()..(end - origin) * part.growth();
        pairs.push((
            dst.reborrow().slice(past(at))?,
            src.slice(past(bytes.start))?,
        ));
    }
    queue.copy_pairs(pairs, Some(stream))
}
