//! Many slices, end to end into one block of pinned memory.

use bytemuck::Pod;
use cuda_rt::Memcpy;
use rustc_hash::FxHashMap;

use super::plan::Copies;
use crate::buffer::AllocationId;
use crate::fence::Mode;
use crate::queue::Direction;
use crate::support::{MOST_EXPECTED, invalid, total};
use crate::transfer::copy::Route;
use crate::{Buffer, Download, Operation, Queue, Result, Slice, SliceMut, Space, Stream};

/// A longer source is listed in parts, so that a length fits in 32 bits.
const LONGEST_PIECE: usize = 1 << 31;

/// Borrowed bytes. There may be many millions, so it is half the size of a slice.
struct Piece {
    /// From the base of its allocation.
    offset: u64,
    len: u32,
    /// The index of a slice of the same allocation.
    home: u32,
}

/// The sources of a batch, in order and without the empty ones.
struct Sources<'a> {
    pieces: Vec<Piece>,
    /// A slice of each allocation.
    homes: Vec<Slice<'a, u8>>,
    elements: usize,
}

impl<'a> Sources<'a> {
    fn list<T: Pod>(slices: impl Iterator<Item = Slice<'a, T>>) -> Result<Self> {
        let mut pieces = Vec::with_capacity(slices.size_hint().0.min(MOST_EXPECTED));
        let (mut homes, mut elements, mut last) = (Vec::new(), 0, None);
        let mut known = FxHashMap::<AllocationId<'a>, usize>::default();
        for slice in slices {
            elements = total([elements, slice.len()])?;
            let (bytes, allocation) = (slice.into_bytes(), slice.allocation());
            if bytes.is_empty() {
                continue;
            }
            let home = match last {
                Some((same, home)) if same == allocation => home,
                _ => {
                    let index = *known.entry(allocation).or_insert_with(|| {
                        homes.push(bytes);
                        homes.len() - 1
                    });
                    u32::try_from(index)
                        .map_err(|_| invalid!("a batch has too many buffers: split it"))?
                }
            };
            last = Some((allocation, home));
            for done in (0..bytes.len()).step_by(LONGEST_PIECE) {
                let (offset, len) = (
                    bytes.region().offset + done as u64,
                    LONGEST_PIECE.min(bytes.len() - done) as u32,
                );
                pieces.push(Piece { offset, len, home });
            }
        }
        Ok(Self {
            pieces,
            homes,
            elements,
        })
    }

    /// Has `operation` name the chosen of some pieces, and `dst`, which holds those end to end. Gives their copies.
    fn name(
        &self,
        operation: &mut Operation<'a>,
        dst: SliceMut<'a, u8>,
        pieces: &[Piece],
        chosen: &[bool],
    ) -> Result<Copies> {
        let (mut dst, mut copies) = (operation.write(dst)?, Copies::default());
        copies.reserve(pieces.len());
        let (mut previous, mut base) = (None, 0);
        for &Piece { offset, len, home } in pieces {
            if chosen[home as usize] {
                let is_named = previous.replace(home) == Some(home);
                if !is_named {
                    let home = self.homes[home as usize];
                    base = operation.read(home)? - home.region().offset;
                }
                let (src, len) = (base + offset, len as usize);
                copies.push(Memcpy { dst, src, len }, is_named);
            }
            dst += u64::from(len);
        }
        Ok(copies)
    }
}

impl Queue {
    /// Starts copying many slices into one block of pinned memory, one after another in the order
    /// given. Does not block.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (first, second) = (queue.upload(&[1, 2])?, queue.upload(&[3, 4])?);
    /// let both = queue.download_many([second.slice(..)?, first.slice(1..)?])?;
    /// assert_eq!(*both.wait()?, [3, 4, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn download_many<'a, T: Pod>(
        &self,
        sources: impl IntoIterator<Item: Into<Slice<'a, T>>>,
    ) -> Result<Download<T>> {
        self.refuse_capture("a download")?;
        let sources = Sources::list(sources.into_iter().map(Into::into))?;
        let uses = sources.homes.iter().map(|it| (it.region(), Mode::Read));
        let _step = self.stream().step(uses)?;
        let bytes = sources.elements.saturating_mul(size_of::<T>());
        let stream = self.stream_for(Some(Direction::Down), bytes)?;
        let mut buffer = Buffer::<T>::new(stream, Space::Pinned, sources.elements)?;
        let mut dst = buffer.as_slice_mut().into_bytes();

        let route_of = |&src| Route::between(dst.as_slice(), src, self.device());
        let routes: Vec<Route> = sources.homes.iter().map(route_of).collect::<Result<_>>()?;
        let mut done = Vec::new();
        for (&route, &home) in routes.iter().zip(&sources.homes) {
            if !done.contains(&route) {
                done.push(route);
                let chosen = Vec::from_iter(routes.iter().map(|&other| other == route));
                self.gather(stream, dst.reborrow(), &sources, home, &chosen)?;
            }
        }
        Download::of(buffer)
    }

    /// Copies the pieces whose homes are `chosen`, which take the same route as `example`. `dst` holds all the pieces.
    fn gather(
        &self,
        stream: &Stream,
        mut dst: SliceMut<'_, u8>,
        sources: &Sources<'_>,
        example: Slice<'_, u8>,
        chosen: &[bool],
    ) -> Result<()> {
        // The route to pinned memory is the same from a peer, but the route to scratch is not.
        let is_here = |home: &Slice<'_, u8>| home.device() == self.device();
        let is_one_run = chosen.iter().all(|&it| it) && sources.homes.iter().all(is_here);
        let (mut rest, total) = (&sources.pieces[..], dst.len());
        while !rest.is_empty() {
            // A window ends once it has a chunk, since a much longer one would get no scratch.
            let (most, chunk) = (
                rest.len().min(self.window()),
                self.options().largest_chunk(),
            );
            let (mut count, mut bytes) = (0, 0);
            while count < most && bytes < chunk {
                (count, bytes) = (count + 1, bytes + rest[count].len as usize);
            }
            let (window, part);
            (window, rest) = rest.split_at(count);
            (part, dst) = dst.split_at(bytes)?;
            let gather = |dst: SliceMut<'_, u8>, example: Slice<'_, u8>| {
                let route = Route::between(dst.as_slice(), example, self.device())?;
                let mut operation = stream.operation();
                let copies = sources.name(&mut operation, dst, window, chosen)?;
                // SAFETY: each source is borrowed, in an allocation that the operation names, and takes
                // `route`, by which the device can address it. The destinations are disjoint parts of
                // `dst`, and copies merge only within one allocation.
                unsafe { self.run(stream, operation, route, copies) }
            };
            match is_one_run && self.takes_two_legs(stream, count, bytes, total) {
                true => self.through_device(stream, part, example, gather)?,
                false => gather(part, example)?,
            };
        }
        Ok(())
    }
}
