//! What the heap's policy needs from the driver.

use std::time::Instant;

use crate::fence::{Point, Points};
use crate::{Result, Space};

/// The driver, or a model of it. A call that runs out of memory fails with that kind of error.
pub(crate) trait Source {
    type Point: Point;
    type Stream;

    /// The id of the stream's timeline, or for a foreign stream a number with
    /// [`FOREIGN_STREAM`](super::FOREIGN_STREAM) set.
    fn key_of(stream: &Self::Stream) -> u64;

    /// Whether `point` has passed.
    fn poll(point: &Self::Point) -> Result<bool>;

    fn wait(point: &Self::Point) -> Result<()>;

    /// Lets a little time go by between two polls of a wait that began at `start`.
    fn pause(start: Instant);

    /// Whether device memory comes in stream order. If not, it comes from slabs like the rest.
    fn has_pool(&self) -> bool;

    /// Whether the device's memory is the host's.
    fn is_integrated(&self) -> bool;

    /// No fewer bytes than there are in `space`, in all. It makes no driver call.
    fn total(&self, space: Space) -> usize;

    /// The bytes in `space` that are known to be free.
    fn free_bytes(&self, space: Space) -> Result<usize>;

    fn obtain_slab(&self, space: Space, size: usize) -> Result<u64>;

    /// It waits for every stream. On failure the slab is not freed.
    ///
    /// # Safety
    ///
    /// The slab must come from `obtain_slab` for this space, or have been admitted, and nothing may use it afterwards.
    unsafe fn free_slab(&self, space: Space, address: u64) -> Result<()>;

    /// A pool block, and the point in `stream` from which it exists. If memory is `short`, it may be
    /// put among blocks of quite another size.
    fn allocate(
        &self,
        stream: &Self::Stream,
        size: usize,
        short: bool,
    ) -> Result<(u64, Self::Point)>;

    /// Frees a pool block behind `marks`, on `stream` or else on an idle one. If it is `unused`, the
    /// free is not put behind other work. On failure the block is not freed.
    ///
    /// # Safety
    ///
    /// The block must come from `allocate`, `marks` must cover all work on it, and `stream` must be
    /// alive.
    unsafe fn free(
        &self,
        stream: Option<&Self::Stream>,
        address: u64,
        marks: &[Self::Point],
        unused: bool,
    ) -> Result<()>;

    /// The end of each stream's frees. Other streams can have that memory once it has passed.
    fn pending_frees(&self) -> Points<Self::Point>;

    /// Gives the pool's unused memory back to the device, without waiting.
    fn trim_pool(&self) -> Result<()>;

    /// How many modules are dropped and still loaded. It makes no driver call.
    fn dropped_modules(&self) -> usize;

    /// It waits for every stream. On failure the modules are kept.
    fn unload_modules(&self) -> Result<()>;

    /// Called for a block whose work may never be seen to end, which must therefore stay valid.
    fn keep_for_good(&self);
}
