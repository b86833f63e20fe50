//! A tensor as a checkpoint lists it.

use std::sync::Arc;

use super::{Dtype, Shape};

/// A tensor as a checkpoint lists it. No method blocks.
#[derive(Clone, Debug)]
pub struct Entry {
    pub(super) name: Arc<str>,
    pub(super) dtype: Dtype,
    pub(super) shape: Shape,
    /// Which of the checkpoint's files it is in, and where.
    pub(super) shard: usize,
    pub(super) position: u64,
    pub(super) bytes: usize,
}

impl Entry {
    /// Its name, which no other has.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its size along each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its size in the file.
    pub fn byte_len(&self) -> usize {
        self.bytes
    }
}
