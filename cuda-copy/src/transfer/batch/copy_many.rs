//! Batches between slices of any number of buffers.

use bytemuck::Pod;

use super::plan::Copies;
use crate::buffer::AllocationId;
use crate::fence::Mode;
use crate::queue::Direction;
use crate::support::{MOST_EXPECTED, invalid};
use crate::transfer::copy::Route;
use crate::{Device, Fence, Queue, Result, Slice, SliceMut, Stream};

/// A destination, and a source as long.
type Pair<'a> = (SliceMut<'a, u8>, Slice<'a, u8>);

fn pairs_of<'a>(batch: &'a mut [Pair<'_>]) -> impl Iterator<Item = Pair<'a>> {
    batch.iter_mut().map(|(dst, src)| (dst.reborrow(), *src))
}

/// The copies of a batch that take one route.
struct Group {
    route: Route,
    direction: Option<Direction>,
    count: usize,
    bytes: usize,
}

/// Finds routes, and knows that neighbouring copies mostly share their allocations.
struct Router<'a> {
    device: &'a Device,
    last: Option<([AllocationId<'a>; 2], Route)>,
}

impl<'a> Router<'a> {
    fn new(device: &'a Device) -> Self {
        Self { device, last: None }
    }

    #[inline]
    fn route(&mut self, (dst, src): &Pair<'a>) -> Result<Route> {
        let allocations = [dst.allocation(), src.allocation()];
        let route = match self.last {
            Some((last, route)) if last == allocations => return Ok(route),
            _ => Route::between(dst.as_slice(), *src, self.device)?,
        };
        self.last = Some((allocations, route));
        Ok(route)
    }
}

impl Queue {
    /// Enqueues a copy for each `(destination, source)` pair, between buffers of any spaces and devices.
    ///
    /// Does not block. Fails, before anything moves, if the lengths of a pair differ.
    ///
    /// ```
    /// # use cuda_copy::*;
    /// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
    /// let (parts, mut all) = ([queue.upload(&[1, 2])?, queue.upload(&[3, 4])?], queue.alloc(4)?);
    /// queue.copy_many(all.as_slice_mut().chunks(2)?.zip(&parts))?;
    /// assert_eq!(queue.to_vec(&all)?, [1, 2, 3, 4]);
    /// # Ok::<(), Error>(())
    /// ```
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
        let mut checked = Vec::with_capacity(pairs.size_hint().0.min(MOST_EXPECTED));
        for pair in pairs {
            checked.push(pair?);
        }
        let uses = (checked.iter())
            .flat_map(|(dst, src)| [(dst.region(), Mode::Write), (src.region(), Mode::Read)]);
        let _step = self.stream().step(uses)?;
        self.copy_pairs(checked, None)
    }

    /// Enqueues the copies `on` a stream, or else on those that suit them. The caller has begun a
    /// [step](Stream::step) over them.
    pub(crate) fn copy_pairs(
        &self,
        mut batch: Vec<Pair<'_>>,
        on: Option<&Stream>,
    ) -> Result<Fence> {
        // This also checks every route before the first copy is enqueued.
        let (mut groups, mut router) = (Vec::<Group>::new(), Router::new(self.device()));
        for pair in pairs_of(&mut batch).filter(|(_, src)| !src.is_empty()) {
            let route = router.route(&pair)?;
            match groups.iter_mut().find(|group| group.route == route) {
                Some(group) => {
                    group.count += 1;
                    group.bytes = group.bytes.saturating_add(pair.1.len());
                }
                None => groups.push(Group {
                    route,
                    direction: Direction::of(pair.0.space(), pair.1.space()),
                    count: 1,
                    bytes: pair.1.len(),
                }),
            }
        }

        let (mut fences, is_one_group) = (Vec::new(), groups.len() == 1);
        for Group {
            route,
            direction,
            count,
            bytes,
        } in groups
        {
            let (stream, mut router) = (
                on.map_or_else(|| self.stream_for(direction, bytes), Ok)?,
                Router::new(self.device()),
            );
            let mut pairs = pairs_of(&mut batch).filter(|pair| {
                !pair.1.is_empty()
                    && (is_one_group || router.route(pair).is_ok_and(|it| it == route))
            });
            let (most, mut fence) = (self.window(), Fence::default());
            for done in (0..count).step_by(most) {
                fence = self.copy_next_pairs(stream, route, &mut pairs, most.min(count - done))?;
            }
            fences.push(fence);
        }
        Ok(fences.into_iter().collect())
    }

    /// Enqueues the next `count` pairs, which all take `route`.
    fn copy_next_pairs<'a>(
        &self,
        stream: &'a Stream,
        route: Route,
        pairs: impl Iterator<Item = Pair<'a>>,
        count: usize,
    ) -> Result<Fence> {
        let (mut operation, mut copies, mut previous) =
            (stream.operation(), Copies::default(), None);
        copies.reserve(count);
        for (dst, src) in pairs.take(count) {
            let allocations = Some((dst.allocation(), src.allocation()));
            copies.push(operation.transfer(dst, src)?.1, allocations == previous);
            previous = allocations;
        }
        // SAFETY: each copy came from `transfer`, and merges only within the same two allocations.
        // The destinations are exclusive borrows, so they overlap nothing.
        unsafe { self.run(stream, operation, route, copies) }
    }
}
