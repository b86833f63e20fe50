//! Which of the queue's streams a transfer goes on.

use std::sync::OnceLock;

use super::Queue;
use crate::{Result, Space, Stream};

/// Which way a transfer crosses the link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Up,
    Down,
}

impl Direction {
    /// `None` if neither end is pinned memory.
    pub(crate) fn of(dst: Space, src: Space) -> Option<Self> {
        match (dst, src) {
            (Space::Pinned, _) => Some(Self::Down),
            (_, Space::Pinned) => Some(Self::Up),
            _ => None,
        }
    }
}

impl Queue {
    pub(super) fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.0
            .copy_streams
            .iter()
            .flatten()
            .filter_map(OnceLock::get)
            .chain([self.stream()])
    }

    /// Which way `stream` copies, if it is one of the two copy streams.
    pub(crate) fn direction_of(&self, stream: &Stream) -> Option<Direction> {
        let streams = self.0.copy_streams.as_ref()?;
        let is_it = |it: &Direction| {
            streams[*it as usize].get().map(Stream::as_raw) == Some(stream.as_raw())
        };
        [Direction::Up, Direction::Down].into_iter().find(is_it)
    }

    /// Whether a transfer of `bytes` goes on a copy stream.
    pub(crate) fn overlaps(&self, bytes: usize) -> bool {
        self.0.copy_streams.is_some() && bytes >= self.options().large_from.max(1)
    }

    pub(crate) fn stream_for(&self, direction: Option<Direction>, bytes: usize) -> Result<&Stream> {
        let (Some(direction), Some(streams), true) =
            (direction, &self.0.copy_streams, self.overlaps(bytes))
        else {
            return Ok(self.stream());
        };
        self.copy_stream(&streams[direction as usize])
    }

    /// The stream that is to bring bytes over the link for a kernel on `stream`. The upload stream has another for
    /// that, so that the link does not idle while the kernel runs, or waits for a multiprocessor.
    pub(crate) fn feeder_of<'a>(&'a self, stream: &'a Stream) -> Result<&'a Stream> {
        match (&self.0.copy_streams, self.direction_of(stream)) {
            (Some([.., feeder]), Some(Direction::Up)) => self.copy_stream(feeder),
            _ => Ok(stream),
        }
    }

    fn copy_stream<'a>(&self, slot: &'a OnceLock<Stream>) -> Result<&'a Stream> {
        if let Some(stream) = slot.get() {
            return Ok(stream);
        }
        // The highest priority, so that a small gather kernel is not stuck behind a large grid.
        let stream = Stream::with_priority(self.device(), i32::from(i8::MIN))?;
        Ok(slot.get_or_init(|| stream))
    }
}
