//! Batches between slices of any number of buffers.

use bytemuck::Pod;
use cuda_rt::raw::Route;
use cuda_rt::{Buffer, Fence, Result, Slice, SliceMut, Space, Stream};

use super::plan::Copies;
use crate::queue::Direction;
use crate::support::{invalid, total};
use crate::{Download, Queue};

type Pair<'a> = (SliceMut<'a, u8>, Slice<'a, u8>);

impl Queue {
    /// Enqueues a copy for each `(destination, source)` pair, between buffers of any spaces and devices.
    ///
    /// Does not block. Fails, before anything moves, if the lengths of a pair differ.
    #[doc(alias = "cudaMemcpyBatchAsync")]
    pub fn copy_many<'a, 'b, T: Pod, D, S>(
        &self,
        pairs: impl IntoIterator<Item = (D, S)>,
    ) -> Result<Fence>
    where
        D: Into<SliceMut<'a, T>>,
        S: Into<Slice<'b, T>>,
    {
        let pairs = pairs.into_iter().enumerate().map(|(index, (dst, src))| {
            let (dst, src) = (dst.into(), src.into());
            if dst.len() != src.len() {
                return Err(invalid!(
                    "copy {index} has a destination of {} elements but a source of {}",
                    dst.len(),
                    src.len()
                ));
            }
            Ok((dst.into_bytes(), src.into_bytes()))
        });
        self.copy_pairs(pairs.collect::<Result<_>>()?)
    }

    /// Starts copying many slices into one block of pinned memory, one after another in the order
    /// given. Does not block.
    pub fn download_many<'a, T: Pod>(
        &self,
        sources: impl IntoIterator<Item: Into<Slice<'a, T>>>,
    ) -> Result<Download<T>> {
        let sources: Vec<Slice<'a, T>> = sources.into_iter().map(Into::into).collect();
        let len = total(sources.iter().map(Slice::len))?;
        let stream = self.stream_for(Some(Direction::Down), len.saturating_mul(size_of::<T>()))?;
        let mut buffer = Buffer::<T>::new(stream, Space::Pinned, len)?;
        let (mut rest, mut pairs) = (buffer.as_slice_mut(), Vec::with_capacity(sources.len()));
        for src in sources {
            let dst;
            (dst, rest) = rest.split_at(src.len())?;
            pairs.push((dst.into_bytes(), src.into_bytes()));
        }
        self.copy_pairs(pairs)?;
        Download::of(buffer)
    }

    /// The two slices of each pair are equally long.
    fn copy_pairs(&self, pairs: Vec<Pair<'_>>) -> Result<Fence> {
        // Sorting by route also checks every route before the first copy is enqueued.
        let mut groups: Vec<(Route, Vec<Pair<'_>>)> = Vec::new();
        let (count, mut current) = (pairs.len(), 0);
        for mut pair in pairs.into_iter().filter(|(_, src)| !src.is_empty()) {
            let previous = groups.get(current).and_then(|(_, pairs)| pairs.last());
            if !previous.is_some_and(|previous| same_allocations(previous, &pair)) {
                let (route, _) = self.stream().operation().transfer(&mut pair.0, pair.1)?;
                current = groups
                    .iter()
                    .position(|(other, _)| *other == route)
                    .unwrap_or_else(|| {
                        groups.push((
                            route,
                            Vec::with_capacity(if groups.is_empty() { count } else { 0 }),
                        ));
                        groups.len() - 1
                    });
            }
            groups[current].1.push(pair);
        }

        let mut fences = Vec::new();
        for (route, mut pairs) in groups {
            let bytes = pairs
                .iter()
                .fold(0, |sum: usize, (_, src)| sum.saturating_add(src.len()));
            let stream =
                self.stream_for(Direction::of(pairs[0].0.space(), pairs[0].1.space()), bytes)?;
            for window in pairs.chunks_mut(self.window()) {
                fences.push(self.copy_window(stream, route, window)?);
            }
        }
        Ok(fences.into_iter().collect())
    }

    /// Every pair takes `route`.
    fn copy_window(&self, stream: &Stream, route: Route, pairs: &mut [Pair<'_>]) -> Result<Fence> {
        let (mut operation, mut copies, mut previous) =
            (stream.operation(), Copies::default(), None);
        copies.reserve(pairs.len());
        for (dst, src) in pairs {
            let allocations = Some((dst.allocation(), src.allocation()));
            copies.push(operation.transfer(dst, *src)?.1, allocations == previous);
            previous = allocations;
        }
        // SAFETY: each copy came from `transfer`, and merges only within the same two allocations.
        // The destinations are exclusive borrows, so they overlap nothing.
        unsafe { self.run(stream, operation, route, copies) }
    }
}

fn same_allocations(a: &Pair<'_>, b: &Pair<'_>) -> bool {
    (a.0.allocation(), a.1.allocation()) == (b.0.allocation(), b.1.allocation())
}
