//! What to load of a tensor, and where those bytes lie in its file.

use std::ops::Range;

use smallvec::SmallVec;

use super::dtype::bytes_of;
use super::headroom::Headroom;
use super::{Brief, Checkpoint, Dtype, Entry, Shape, invalid};
use crate::Result;
use crate::element::format_named;
use crate::transfer::Conversion;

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

    /// Only `range` along `dimension`, such as a tensor-parallel shard. Each dimension may have one, and the load
    /// refuses a second.
    pub fn range(mut self, dimension: usize, range: Range<usize>) -> Self {
        self.ranges.push((dimension, range));
        self
    }

    /// Converted to `dtype`, as by [`convert`](crate::convert). Unless it is of that type already, `dtype`
    /// must be `F16`, `Bf16`, `F32` or `F64`, and the tensor's type [`Convertible`](crate::Convertible).
    /// An 8-bit tensor's scales are tensors of their own, and are not applied.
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

/// A pick that has been checked. Its `stored` bytes lie in runs of `run`.
pub(super) struct Part<'a> {
    pub(super) entry: &'a Entry,
    pub(super) shape: Shape,
    pub(super) dtype: Dtype,
    pub(super) position: u64,
    pub(super) stored: usize,
    pub(super) run: usize,
    /// The axes along which the runs lie, innermost first: the length of each, and its stride in the file.
    axes: SmallVec<[(usize, usize); 1]>,
}

impl<'a> Part<'a> {
    pub(super) fn new(
        checkpoint: &'a Checkpoint,
        Pick {
            name,
            entry,
            ranges,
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
        if dtype != from && !(dtype.is_element() && format_named(from).is_some()) {
            return Err(invalid(format!(
                "tensor `{name}` is {from}, and cannot become {dtype}: F16, BF16, F32 and F64 convert to each other, and F8_E4M3, F8_E5M2, U8, I8, U16 and I16 to those"
            )));
        }
        let mut part = Self {
            entry,
            shape: headroom.shape(shape)?,
            dtype,
            position: entry.position,
            stored: entry.byte_len(),
            run: entry.byte_len(),
            axes: SmallVec::new(),
        };
        part.cut(ranges, headroom)?;
        Ok(part)
    }

    /// Narrows a whole tensor to these ranges.
    fn cut(
        &mut self,
        mut ranges: Vec<(usize, Range<usize>)>,
        headroom: &mut Headroom,
    ) -> Result<()> {
        let (name, dtype, shape) = (
            Brief(self.entry.name()),
            self.entry.dtype(),
            self.entry.shape(),
        );
        ranges.sort_by_key(|it| it.0);
        if let Some([(dimension, a), (_, b)]) = ranges.array_windows().find(|[a, b]| a.0 == b.0) {
            return Err(invalid(format!(
                "tensor `{name}` is given both {a:?} and {b:?} along dimension {dimension}: give each dimension one range"
            )));
        }
        for (dimension, range) in &ranges {
            if (shape.get(*dimension))
                .is_none_or(|&size| range.start > range.end || range.end > size)
            {
                let shape = Brief(shape);
                return Err(invalid(format!(
                    "tensor `{name}` has the shape {shape}, and so no {range:?} along dimension {dimension}"
                )));
            }
            self.shape[*dimension] = range.len();
        }
        ranges.retain(|(dimension, range)| range.len() < shape[*dimension]);
        let Some((last, range)) = ranges.last().cloned() else {
            return Ok(());
        };
        if self.shape.contains(&0) {
            self.stored = 0;
            return Ok(());
        }

        let bytes = |elements: usize| {
            bytes_of(dtype, &[elements]).ok_or_else(|| {
                invalid(format!(
                    "tensor `{name}` is {dtype}, and {range:?} along dimension {last} would cut a byte in two"
                ))
            })
        };
        // All in elements. No product is larger than the tensor, whose bits fit.
        let (mut stride, mut skipped) = (shape[last + 1..].iter().product::<usize>(), 0);
        self.run = bytes(range.len() * stride)?;
        self.stored = self.run;
        for dimension in (0..=last).rev() {
            skipped += ranges
                .pop_if(|it| it.0 == dimension)
                .map_or(0, |it| it.1.start * stride);
            let (len, is_outer) = (self.shape[dimension], dimension < last);
            if is_outer && len > 1 {
                let pitch = bytes(stride)?;
                self.stored *= len;
                match self.axes.last_mut() {
                    Some(inner) if inner.0 * inner.1 == pitch => inner.0 *= len,
                    _ => self.axes.push((len, pitch)),
                }
            }
            stride *= shape[dimension];
        }
        if self.axes.spilled() {
            headroom.spend(2 * size_of_val(&self.axes[..]))?;
        }
        self.position += bytes(skipped)? as u64;
        Ok(())
    }

    /// Where in the file one of its runs starts.
    pub(super) fn position_of(&self, mut run: usize) -> u64 {
        let offsets = self.axes.iter().map(|&(len, stride)| {
            let place = run % len;
            run /= len;
            (place * stride) as u64
        });
        self.position + offsets.sum::<u64>()
    }

    /// What the host does to the stored elements, if anything.
    pub(super) fn narrowing(&self) -> Option<Conversion> {
        conversion(self.crossing(), self.entry.dtype())
    }

    /// What the device does to those that have crossed, if anything.
    pub(super) fn widening(&self) -> Option<Conversion> {
        conversion(self.dtype, self.crossing())
    }

    /// The type that crosses the link: the narrower.
    fn crossing(&self) -> Dtype {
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

fn conversion(to: Dtype, from: Dtype) -> Option<Conversion> {
    (to != from).then_some(Conversion {
        to: format_named(to)?,
        from: format_named(from)?,
        scaling: None,
    })
}
