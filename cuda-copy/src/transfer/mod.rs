//! Copies and fills: between buffers, to and from pageable memory through staging, and in batches.

#[cfg(feature = "ndarray")]
mod arrays;
mod batch;
mod blocking;
mod buffers;
mod converting;
pub(crate) mod copy;
mod detour;
mod download;
mod edit;
pub(crate) mod host;
mod pipeline;
mod pitched;
mod pointers;
mod read;
mod slots;
mod window;
mod write;

pub use self::copy::{Extent, Pitch};
pub use self::download::{Download, DownloadFuture, Downloaded};
pub use self::host::convert::convert;
pub(crate) use self::pipeline::Flow;
pub use self::pointers::PointerArray;
pub(crate) use self::slots::Source;

/// Where pinned memory is short, chunks are halved down to this many bytes before a transfer fails.
pub(crate) const SMALLEST_CHUNK: usize = 4096;
