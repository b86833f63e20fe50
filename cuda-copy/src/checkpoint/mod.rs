//! Loading and saving checkpoints in the safetensors format. It needs the feature `safetensors`.
//!
//! ```no_run
//! use cuda_copy::Dtype;
//! use cuda_copy::safetensors::{self, Checkpoint, Pick};
//!
//! let queue = cuda_copy::Queue::new(&cuda_copy::Device::open(0)?)?;
//! let checkpoint = Checkpoint::open("gpt2")?;
//! let all = checkpoint.load(&queue, checkpoint.entries())?;
//!
//! // The first of two tensor-parallel shards, as `bf16`.
//! let pick = Pick::new("h.0.mlp.c_fc.weight").range(1, 0..1536).convert(Dtype::Bf16);
//! let shard = checkpoint.load(&queue, [pick])?;
//! safetensors::save(&queue, "shard.safetensors", &shard, checkpoint.metadata())?;
//! # Ok::<(), cuda_copy::Error>(())
//! ```

mod brief;
mod checkpoint;
mod destination;
mod draft;
mod dtype;
mod entry;
mod file;
mod folder;
mod header;
mod headroom;
mod index;
mod json;
mod load;
mod load_into;
mod naming;
mod pick;
mod read;
mod save;
mod shard;
mod source;
mod tensor;
mod view;

pub use checkpoint::Checkpoint;
pub use destination::Destination;
pub use entry::Entry;
pub use pick::Pick;
pub use save::save;
pub use tensor::Tensor;
pub use view::View;

use self::brief::Brief;
use crate::{Dtype, Error, ErrorKind};

/// A checkpoint may have a million tensors, so the usual shapes take no allocation.
type Shape = smallvec::SmallVec<[usize; 2]>;

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}
