//! Ending a capture, and settling the buffers that outlive it.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::recorder::key;
use super::scratch::Lease;
use super::{Allocation, Contents, Recorder, Region};
use crate::fence::Mode;
use crate::support::invalid;
use crate::{Buffer, Result, Slice, SliceMut, Stream};

/// Keeps a recorder open on this thread. Dropping it unfinished loses the buffers made in it.
pub(crate) struct Recording(Rc<Recorder>);

/// An allocation that a capture made, and that has outlived its closure.
pub(crate) struct Survivor {
    allocation: Arc<Allocation>,
    /// The memory that it is to move to, which must have its size. With none, it stays in its slab.
    pub(crate) home: Option<Buffer<u8>>,
}

impl Survivor {
    fn lease(&self) -> &Lease {
        (self.allocation.lease.as_ref()).expect("a capture made it")
    }

    pub(crate) fn size(&self) -> usize {
        self.lease().span.size
    }

    /// For each piece that a recorded call writes, its place in the home and among the temporaries. Fails if a call
    /// reads any other piece, which it would not find there.
    pub(crate) fn copies(&mut self) -> Result<Vec<(SliceMut<'_, u8>, Slice<'_, u8>)>> {
        let Some(home) = &self.home else {
            return Ok(Vec::new());
        };
        let pair = |range: Range<u64>| {
            let (offset, bytes) = (
                range.start - self.lease().address,
                (range.end - range.start) as usize,
            );
            let [to, from] = [&home.allocation, &self.allocation].map(|allocation| Region {
                allocation,
                offset,
                bytes,
            });
            (
                SliceMut::new(Slice::new(to, bytes)),
                Slice::new(from, bytes),
            )
        };
        Ok(self.lease().written()?.into_iter().map(pair).collect())
    }
}

impl Recording {
    /// No other may be open on this thread.
    pub(crate) fn open(origin: &Stream, stream: &Stream) -> Self {
        Self(Recorder::open(origin, stream))
    }

    /// Makes the capture take no more calls.
    pub(crate) fn close(&self) {
        self.0.close();
    }

    /// The buffers that were made here and have not been dropped.
    pub(crate) fn survivors(&self) -> Vec<Survivor> {
        let made = self.0.made.borrow();
        let alive = made.iter().filter_map(|it| it.upgrade());
        Vec::from_iter(alive.map(|allocation| Survivor {
            allocation,
            home: None,
        }))
    }

    /// All of each slab that the capture uses, as a buffer that aliases its temporaries.
    pub(crate) fn slabs(&self) -> Vec<Buffer<u8>> {
        let contents = self.0.contents.borrow();
        let all = contents.slabs.values().map(|slab| &slab.allocation);
        Vec::from_iter(all.map(|it| Buffer::whole(it.clone(), it.storage().block.size)))
    }

    /// Lets the survivors be used, and gives all that the graph must keep.
    pub(crate) fn finish(self, survivors: Vec<Survivor>) -> Result<Contents> {
        let mut contents = self.0.contents.take();
        let mut places = Vec::with_capacity(survivors.len());
        for survivor in &survivors {
            let lease = survivor.lease();
            let (place, address) = match &survivor.home {
                Some(home) => (&home.allocation, home.allocation.base()),
                None => (&contents.slabs[&lease.span.slab].allocation, lease.address),
            };
            let home = (place.shared_storage().clone(), address);
            places.push((key(place), home, place.fence(Mode::Write)?));
        }
        // Nothing fails from here on.
        self.0.made.take();
        for (survivor, (place, home, made)) in survivors.iter().zip(places) {
            // It takes its home's place in the graph. It is held before another thread can use it.
            if contents.named.remove(&place).is_some() || survivor.home.is_none() {
                contents.name(&survivor.allocation, Mode::Write);
            }
            survivor.lease().home.get_or_init(|| home);
            survivor.allocation.ledger.open_after(made.0);
        }
        if !contents.slabs.is_empty() {
            contents.name(&self.0.family.order, Mode::Write);
        }
        Ok(contents)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.close();
        for Survivor { allocation, .. } in self.survivors() {
            (allocation.ledger).withhold(&invalid!(
                "the buffer is lost, since the capture that made it has failed"
            ));
        }
    }
}
