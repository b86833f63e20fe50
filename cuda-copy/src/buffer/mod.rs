//! Buffers, the slices and matrices that borrow them, and the memory of a capture.
//!
//! A *storage* owns a block of the heap, and an *allocation* is a ledger over all or part of one.
//! `split_off` shares the allocation, and `into_parts` makes one for each part, which starts from the open
//! entries of the whole. A dropped allocation leaves its open marks in the storage, and the storage's last
//! holder releases the block.
//!
//! Every constructor here proves extent, alignment and disjointness with checked arithmetic, because the
//! calls below trust them.

mod allocation;
mod matrix;
mod owned;
mod recorder;
mod region;
mod scratch;
mod slice;
mod slice_mut;
mod storage;

pub(crate) use self::allocation::{Allocation, AllocationId, Held};
pub(crate) use self::matrix::{Layout, Lines};
pub use self::matrix::{MatMut, MatRef, Matrices, MatricesMut};
pub use self::owned::Buffer;
pub(crate) use self::owned::{bytes_of, staging};
pub(crate) use self::recorder::{
    Contents, Recorder, Recording, check_recordable, check_space, stream_beside,
};
pub(crate) use self::region::{Reach, Region};
pub use self::slice::Slice;
pub(crate) use self::slice::{Start, address_of, resolve};
pub use self::slice_mut::SliceMut;
