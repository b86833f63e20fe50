//! What to load of a tensor, and where those bytes lie in its file.

use std::ops::Range;

use super::dtype::bytes_of;
use super::headroom::Headroom;
use super::{Brief, Checkpoint, Dtype, Entry, Shape, invalid};
use crate::Result;

/// A tensor to [load](Checkpoint::load): all of it as it is stored, unless said otherwise. A name or an
/// [`Entry`] converts into one. No method blocks, and the load checks what they ask for.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pick<'a> {
    name: &'a str,
    /// Saves looking the name up, if it is of the checkpoint that loads it.
    entry: Option<&'a Entry>,
    ranges: Vec<(usize, Range<usize>)>,
    dtype: Option<Dtype>,
}

impl<'a> Pick<'a> {
    /// The tensor of this name.
    pub fn new(name: &'a str) -> Self {
        Self {
            name,
            entry: None,
            ranges: Vec::new(),
            dtype: None,
        }
    }

    /// Only `range` along `dimension`, such as a tensor-parallel shard. The load refuses a second range.
    pub fn range(mut self, dimension: usize, range: Range<usize>) -> Self {
        self.ranges.push((dimension, range));
        self
    }

    /// Converted to `dtype`, as by [`convert`](crate::convert). Unless it is of that type already, both
    /// must be [convertible](Dtype::is_convertible).
    pub fn convert(self, dtype: Dtype) -> Self {
        Self {
            dtype: Some(dtype),
            ..self
        }
    }
}

impl<'a> From<&'a str> for Pick<'a> {
    fn from(name: &'a str) -> Self {
        Self::new(name)
    }
}

impl<'a> From<&'a String> for Pick<'a> {
    fn from(name: &'a String) -> Self {
        Self::new(name)
    }
}

impl<'a> From<&'a Entry> for Pick<'a> {
    fn from(entry: &'a Entry) -> Self {
        Self {
            entry: Some(entry),
            ..Self::new(entry.name())
        }
    }
}

/// A pick that has been checked. Its `stored` bytes lie in runs of `run`, which start `pitch` apart.
pub(super) struct Part<'a> {
    pub(super) entry: &'a Entry,
    pub(super) shape: Shape,
    pub(super) dtype: Dtype,
    pub(super) position: u64,
    pub(super) stored: usize,
    pub(super) run: usize,
    pub(super) pitch: usize,
}

impl<'a> Part<'a> {
    pub(super) fn new(
        checkpoint: &'a Checkpoint,
        Pick {
            name,
            entry,
            mut ranges,
            dtype,
        }: Pick<'_>,
        headroom: &mut Headroom,
    ) -> Result<Self> {
        let entries = checkpoint.entries();
        let entry = match entry.and_then(|it| entries.element_offset(it)) {
            Some(index) => Some(&entries[index]),
            None => checkpoint.get(name),
        };
        let name = Brief(name);
        let entry =
            entry.ok_or_else(|| invalid(format!("the checkpoint has no tensor `{name}`")))?;
        let (from, dtype, shape) = (entry.dtype(), dtype.unwrap_or(entry.dtype()), entry.shape());
        if dtype != from && !(dtype.is_convertible() && from.is_convertible()) {
            return Err(invalid(format!(
                "tensor `{name}` is {from}, and cannot become {dtype}: only F16, BF16, F32 and F64 convert"
            )));
        }
        let mut part = Self {
            entry,
            shape: headroom.shape(shape)?,
            dtype,
            position: entry.position,
            stored: entry.byte_len(),
            run: entry.byte_len(),
            pitch: entry.byte_len(),
        };
        if ranges.len() > 1 {
            return Err(invalid(format!(
                "tensor `{name}` is given the ranges {ranges:?}, but only one can be loaded"
            )));
        }
        let Some((dimension, range)) = ranges.pop() else {
            return Ok(part);
        };
        let size = shape
            .get(dimension)
            .filter(|&&size| range.start <= range.end && range.end <= size);
        let &size = size.ok_or_else(|| {
            let shape = Brief(shape);
            invalid(format!("tensor `{name}` has the shape {shape}, and so no {range:?} along dimension {dimension}"))
        })?;
        part.shape[dimension] = range.len();
        if part.shape.contains(&0) {
            part.stored = 0;
        } else if range.len() < size {
            let inner: usize = shape[dimension + 1..].iter().product();
            let bytes = |count: usize| bytes_of(from, &[count, inner]);
            let (Some(skipped), Some(run), Some(pitch)) =
                (bytes(range.start), bytes(range.len()), bytes(size))
            else {
                return Err(invalid(format!(
                    "tensor `{name}` is {from}, and {range:?} along dimension {dimension} would cut a byte in two"
                )));
            };
            part.position += skipped as u64;
            (part.stored, part.run, part.pitch) = (entry.byte_len() / pitch * run, run, pitch);
        }
        Ok(part)
    }

    /// The type that crosses the link: the narrower.
    pub(super) fn crossing(&self) -> Dtype {
        match self.dtype.bits() > self.entry.dtype().bits() {
            true => self.entry.dtype(),
            false => self.dtype,
        }
    }

    /// How many stored bytes make one that crosses the link.
    pub(super) fn shrinking(&self) -> usize {
        self.entry.dtype().bits() / self.crossing().bits()
    }

    /// How many bytes of the result one of those makes.
    pub(super) fn growth(&self) -> usize {
        self.dtype.bits() / self.crossing().bits()
    }

    /// The bytes that cross the link.
    pub(super) fn sent(&self) -> usize {
        self.stored / self.shrinking()
    }
}
