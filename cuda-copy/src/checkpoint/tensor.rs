//! A tensor on the device.

use std::sync::Arc;

use super::{Dtype, Shape};
use crate::Buffer;

/// A tensor that has been loaded: dense, row-major, and aligned to 256 bytes. No method blocks.
///
/// To change its values, give it to [`load_into`](super::Checkpoint::load_into) as a destination.
#[derive(Debug)]
pub struct Tensor {
    pub(super) name: Arc<str>,
    pub(super) dtype: Dtype,
    pub(super) shape: Shape,
    pub(super) buffer: Buffer<u8>,
}

impl Tensor {
    /// Its name in the checkpoint.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements, after any conversion.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The size of what was loaded along each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its bytes.
    pub fn buffer(&self) -> &Buffer<u8> {
        &self.buffer
    }

    /// Its bytes, to keep. [`Buffer::cast`] gives them their type.
    pub fn into_buffer(self) -> Buffer<u8> {
        self.buffer
    }
}
