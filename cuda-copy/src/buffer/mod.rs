//! Buffers, the slices and matrices that borrow them, and the memory of a capture.
//!
//! A *storage* owns a block of the heap, and an *allocation* is a ledger over all or part of one.
//! `split_off` shares the allocation, and `into_parts` makes one for each part, which starts from the open
//! entries of the whole. A dropped allocation leaves its open marks in the storage, and the storage's last
//! holder releases the block.
//!
//! A buffer or a slice is an offset into its allocation and not an address, because one that outlives the
//! capture that made it then moves to memory of its own.
//!
//! Every constructor here proves extent, alignment and disjointness with checked arithmetic, because the
//! calls below trust them.

mod allocation;
mod gates;
mod matrix;
mod owned;
mod recorder;
mod recording;
mod region;
mod scratch;
mod slabs;
mod slice;
mod slice_mut;
mod storage;
mod touches;

pub(crate) use self::allocation::{Allocation, AllocationId, BlankUse, Held};
pub(crate) use self::gates::{Gates, KeptOpen};
pub(crate) use self::matrix::{Layout, Lines, Spacing};
pub use self::matrix::{MatMut, MatRef, Matrices, MatricesMut};
pub use self::owned::Buffer;
pub(crate) use self::owned::{bytes_of, release_kept, staging};
pub(crate) use self::recorder::{Contents, Recorder, check_space, stream_beside};
pub(crate) use self::recording::{Recording, Survivor};
pub(crate) use self::region::{Reach, Region};
pub(crate) use self::slabs::Slab;
pub use self::slice::Slice;
pub(crate) use self::slice::{Start, resolve};
pub use self::slice_mut::SliceMut;
pub(crate) use self::touches::Runs;
