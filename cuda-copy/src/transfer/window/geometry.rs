//! Where the bytes of a box lie at the two ends of a copy.

use std::ops::Range;

use smallvec::SmallVec;

use crate::Operation;
use crate::buffer::Runs;
use crate::fence::Mode;

/// The two ends, as indices.
pub(crate) const DST: usize = 0;
pub(crate) const SRC: usize = 1;

/// With this many layers, the cost of finding a stack does not show.
const ENOUGH_LAYERS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) len: usize,
    /// In bytes, at each end.
    pub(crate) strides: [isize; 2],
}

/// A run of the bytes of a box, which is not empty. They are counted as if the box were dense, and an *offset* is a
/// place in the memory at one end. No two have the same offset in the destination.
#[derive(Clone, Debug)]
pub(crate) struct Window {
    /// The bytes in a row, which are neighbours at both ends.
    pub(crate) width: usize,
    /// Innermost first. Each is longer than 1, and none goes on from the one before.
    pub(crate) axes: SmallVec<[Axis; 2]>,
    /// Those of the box's first byte.
    offsets: [isize; 2],
    pub(super) bytes: Range<usize>,
}

/// A box of at most two axes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stack {
    pub(crate) offsets: [isize; 2],
    pub(crate) width: usize,
    pub(crate) rows: Axis,
    pub(crate) layers: Axis,
}

impl Axis {
    const SINGLE: Self = Self {
        len: 1,
        strides: [0; 2],
    };

    /// The offsets that lie `steps` further along.
    pub(super) fn advance(self, offsets: [isize; 2], steps: usize) -> [isize; 2] {
        [DST, SRC].map(|end| offsets[end] + self.strides[end] * steps.cast_signed())
    }

    fn is_continued_by(self, outer: Self) -> bool {
        let after = |end: usize| self.strides[end].checked_mul(self.len.cast_signed());
        [DST, SRC].map(after) == outer.strides.map(Some)
    }
}

impl Window {
    /// A whole box, with no length of 0. Neighbours are joined, so that rows and axes are as long as they can be.
    pub(super) fn new(
        width: usize,
        offsets: [isize; 2],
        axes: impl IntoIterator<Item = Axis>,
    ) -> Self {
        let (len, strides) = (width, [1; 2]);
        let (mut row, mut joined) = (Axis { len, strides }, SmallVec::<[Axis; 2]>::new());
        for axis in axes.into_iter().filter(|it| it.len > 1) {
            match joined.last_mut().unwrap_or(&mut row) {
                inner if inner.is_continued_by(axis) => inner.len *= axis.len,
                _ => joined.push(axis),
            }
        }
        Self {
            width: row.len,
            bytes: 0..joined.iter().fold(row.len, |all, it| all * it.len),
            axes: joined,
            offsets,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    /// The number of rows, which may be out by one if they are cut.
    pub(crate) fn rows(&self) -> usize {
        self.len().div_ceil(self.width)
    }

    /// Whether its bytes are neighbours at both ends.
    pub(crate) fn is_dense(&self) -> bool {
        self.axes.is_empty()
    }

    /// The same whole box, with its bytes in order from offset 0 at one end.
    pub(super) fn packed(&self, end: usize) -> Self {
        let (mut offsets, mut stride) = (self.offsets, self.width);
        offsets[end] = 0;
        let pack = |&(mut axis): &Axis| {
            axis.strides[end] = stride.cast_signed();
            stride *= axis.len;
            axis
        };
        Self::new(self.width, offsets, self.axes.iter().map(pack))
    }

    /// These of its bytes, counted from its first.
    pub(crate) fn part(&self, bytes: Range<usize>) -> Self {
        Self {
            bytes: self.bytes.start + bytes.start..self.bytes.start + bytes.end,
            ..self.clone()
        }
    }

    /// The same bytes, where the memory at one end starts at what is now `offset`.
    pub(super) fn starting_at(mut self, end: usize, offset: usize) -> Self {
        self.offsets[end] -= offset.cast_signed();
        self
    }

    /// A part of a [packed](Self::packed) box, where the memory at that end holds only the part.
    pub(super) fn chunk(&self, end: usize, bytes: Range<usize>) -> Self {
        self.part(bytes.clone()).starting_at(end, bytes.start)
    }

    /// The bytes of a row, and then the axes.
    pub(super) fn levels(&self) -> impl Iterator<Item = Axis> {
        let (len, strides) = (self.width, [1; 2]);
        [Axis { len, strides }]
            .into_iter()
            .chain(self.axes.iter().copied())
    }

    /// Each level, with the place of a byte of the box along it.
    pub(super) fn places(&self, mut byte: usize) -> impl Iterator<Item = (Axis, usize)> {
        self.levels().map(move |level| {
            let place = byte % level.len;
            byte /= level.len;
            (level, place)
        })
    }

    pub(crate) fn first_offsets(&self) -> [isize; 2] {
        self.offsets_of(self.bytes.start)
    }

    fn offsets_of(&self, byte: usize) -> [isize; 2] {
        (self.places(byte)).fold(self.offsets, |sum, (level, place)| {
            level.advance(sum, place)
        })
    }

    /// The whole boxes that its bytes make up, in order: at most two for each level.
    fn boxes(&self) -> impl Iterator<Item = Self> {
        let Range { mut start, end } = self.bytes;
        std::iter::from_fn(move || {
            let rest = Some(end - start).filter(|&rest| rest > 0)?;
            // It is whole on the innermost levels, for as long as it can be.
            let (mut levels, mut len) = (SmallVec::<[Axis; 4]>::new(), 1);
            for (level, place) in self.places(start) {
                let steps = (rest / len).clamp(1, level.len - place);
                levels.push(Axis {
                    len: steps,
                    ..level
                });
                len *= steps;
                if steps < level.len {
                    break;
                }
            }
            let offsets = self.offsets_of(start);
            start += len;
            Some(Self::new(
                levels[0].len,
                offsets,
                levels[1..].iter().copied(),
            ))
        })
    }

    /// From the lowest of its offsets at one end, to just past the highest.
    ///
    /// # Panics
    ///
    /// If one is negative.
    pub(super) fn span(&self, end: usize) -> Range<usize> {
        let (mut low, mut high) = (isize::MAX, isize::MIN);
        for whole in self.boxes() {
            let reaches = || whole.levels().map(|it| it.advance([0; 2], it.len - 1)[end]);
            low = low.min(whole.offsets[end] + reaches().filter(|&it| it < 0).sum::<isize>());
            high = high.max(whole.offsets[end] + reaches().filter(|&it| it > 0).sum::<isize>());
        }
        usize::try_from(low).expect("a window starts within its memory")..high.cast_unsigned() + 1
    }

    /// # Panics
    ///
    /// Unless it lies within so many bytes at each end.
    pub(super) fn assert_within(&self, lens: [usize; 2]) {
        let fits = |end: usize| self.span(end).end <= lens[end];
        assert!(fits(DST) && fits(SRC), "a window ends within its memory");
    }

    /// [Narrows](Operation::narrow) the two slices at `bases` to its bytes.
    pub(super) fn narrow(&self, operation: &mut Operation<'_>, bases: [u64; 2]) {
        for (end, mode) in [(DST, Mode::Write), (SRC, Mode::Read)] {
            let runs = |whole: Self| {
                let address = bases[end].wrapping_add_signed(whole.offsets[end] as i64);
                Runs::new(
                    address,
                    whole.width,
                    whole.axes.iter().map(|it| (it.len, it.strides[end])),
                )
            };
            operation.narrow(bases[end], mode, || self.boxes().map(runs));
        }
    }

    /// The index of the innermost axis that is `enough` long, or else of the longest.
    pub(super) fn long_axis(&self, enough: usize) -> Option<usize> {
        (0..self.axes.len())
            .rev()
            .max_by_key(|&at| self.axes[at].len.min(enough))
    }

    /// Its bytes as stacks, whose rows lie along the [axis that is long](Self::long_axis) `enough`.
    pub(crate) fn stacks(&self, enough: usize) -> impl Iterator<Item = Stack> {
        self.boxes().flat_map(move |mut whole| {
            let [rows, layers] = [enough, ENOUGH_LAYERS].map(|enough| {
                (whole.long_axis(enough)).map_or(Axis::SINGLE, |at| whole.axes.remove(at))
            });
            let width = whole.width;
            (0..whole.len() / rows.len / layers.len)
                .step_by(width)
                .map(move |byte| Stack {
                    offsets: whole.offsets_of(byte),
                    width,
                    rows,
                    layers,
                })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacks_and_spans_agree_with_counting_every_byte() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..3000 {
            let width = rng.usize(1..4);
            let mut after = [width.cast_signed(); 2];
            let axes = Vec::from_iter((0..rng.usize(..5)).map(|_| {
                let (len, strides) = (
                    rng.usize(1..5),
                    after.map(|it| [it, it, rng.isize(-50..50)][rng.usize(..3)]),
                );
                after = strides.map(|it| it * len.cast_signed());
                Axis { len, strides }
            }));
            let mut all = Vec::from_iter((0..width.cast_signed()).map(|it| [it + 99_999; 2]));
            for axis in &axes {
                let moved = |steps| all.iter().map(move |&it| axis.advance(it, steps));
                all = (0..axis.len).flat_map(moved).collect();
            }
            let whole = Window::new(width, [99_999; 2], axes);
            let start = rng.usize(..all.len());
            let bytes = start..rng.usize(start + 1..=all.len());
            let (mut part, mut expected) = (whole.part(bytes.clone()), all[bytes.clone()].to_vec());
            if rng.bool() {
                part = whole.packed(SRC).chunk(SRC, bytes);
                expected
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(it, at)| it[SRC] = at);
            }
            assert_eq!(part.first_offsets(), expected[0]);
            for end in [DST, SRC] {
                let offsets = || expected.iter().map(|it| it[end] as usize);
                assert_eq!(
                    part.span(end),
                    offsets().min().unwrap()..offsets().max().unwrap() + 1
                );
            }
            let mut found = Vec::new();
            for Stack {
                offsets,
                width,
                rows,
                layers,
            } in part.stacks(rng.usize(1..6))
            {
                for (layer, row) in
                    (0..layers.len * rows.len).map(|at| (at / rows.len, at % rows.len))
                {
                    let start = rows.advance(layers.advance(offsets, layer), row);
                    found.extend((0..width as isize).map(|at| start.map(|it| it + at)));
                }
            }
            found.sort_unstable();
            expected.sort_unstable();
            assert_eq!(found, expected, "{part:?}");
        }
    }
}
