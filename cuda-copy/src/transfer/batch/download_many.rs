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
use crate::{Buffer, Download, Queue, Result, Slice, SliceMut, Space, Stream};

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
        for &route in &routes {
            if !done.contains(&route) {
                done.push(route);
                let chosen = Vec::from_iter(routes.iter().map(|&other| other == route));
                self.gather(stream, dst.reborrow(), &sources, route, &chosen)?;
            }
        }
        Download::of(buffer)
    }

    /// Copies the pieces whose homes are `chosen`, which take `route`. `dst` holds all the pieces.
    fn gather(
        &self,
        stream: &Stream,
        mut dst: SliceMut<'_, u8>,
        sources: &Sources<'_>,
        route: Route,
        chosen: &[bool],
    ) -> Result<()> {
        let mut done = 0;
        for window in sources.pieces.chunks(self.window()) {
            let (mut operation, mut copies) = (stream.operation(), Copies::default());
            let start = operation.write(&mut dst)?;
            copies.reserve(window.len());
            let (mut previous, mut base) = (None, 0);
            for &Piece { offset, len, home } in window {
                if chosen[home as usize] {
                    let is_named = previous.replace(home) == Some(home);
                    if !is_named {
                        let home = sources.homes[home as usize];
                        base = operation.read(home)? - home.region().offset;
                    }
                    let (dst, src, len) = (start + done, base + offset, len as usize);
                    copies.push(Memcpy { dst, src, len }, is_named);
                }
                done += u64::from(len);
            }
            // SAFETY: each source is borrowed, in an allocation that the operation names, and takes
            // `route`, by which the device can address it. The destinations are disjoint parts of
            // `dst`, and copies merge only within one allocation.
            unsafe { self.run(stream, operation, route, copies) }?;
        }
        Ok(())
    }
}
