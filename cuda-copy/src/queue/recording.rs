//! What differs on the queue of a capture.

use super::Queue;
use crate::buffer::stream_beside;
use crate::{Error, ErrorKind, Result};

impl Queue {
    /// If this queue is a capture's, one that runs its work at once.
    #[inline]
    pub(crate) fn beside_capture(&self) -> Result<Option<Queue>> {
        Ok(stream_beside(self.stream())?.map(|stream| self.options().clone().over(&stream)))
    }

    /// Fails if this queue is a capture's.
    #[inline]
    pub(crate) fn refuse_capture(&self, call: &str) -> Result<()> {
        match self.stream().is_recording() {
            false => Ok(()),
            true => Err(Error::new(
                ErrorKind::Capturing,
                format!(
                    "{call} cannot be captured, since a graph's work has yet to run: return the buffer from the closure, and make this call on the original queue"
                ),
            )),
        }
    }
}
