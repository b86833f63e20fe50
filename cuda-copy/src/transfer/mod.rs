//! Copies and fills: between buffers, to and from pageable memory through staging, and in batches.

mod batch;
mod blocking;
mod buffers;
mod conversion;
mod converting;
pub(crate) mod copy;
mod detour;
mod download;
mod edit;
pub(crate) mod host;
mod landing;
mod pipeline;
mod pointers;
mod read;
mod slots;
mod small;
mod window;
mod write;

pub use self::download::{Download, DownloadFuture, Downloaded};
pub(crate) use self::host::convert::Conversion;
pub use self::host::convert::convert;
pub(crate) use self::pipeline::Flow;
pub use self::pointers::PointerArray;
pub(crate) use self::slots::Source;
pub use self::window::{Extent, Pitch};

/// Where pinned memory is short, chunks are halved down to this many bytes before a transfer fails.
pub(crate) const SMALLEST_CHUNK: usize = 4096;
