//! Buffers, the slices and matrices that borrow them, and the memory of a capture.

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
