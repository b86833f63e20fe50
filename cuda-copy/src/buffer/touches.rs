//! Which bytes of a capture's buffer its calls read and write.
//!
//! Recorded calls use the buffer's place among the temporaries. If it outlives the capture, each replay must copy out
//! the bytes that they write and no others, and they must read no byte that only its own memory has.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Result;
use crate::support::invalid;

/// The most separate runs that one operand of an output may have. Each is an entry in a table of the graph.
const MOST_RUNS: usize = 1 << 20;

/// Runs of bytes that are evenly spaced along any number of axes.
#[derive(Clone, Debug)]
pub(crate) struct Runs {
    start: u64,
    width: u64,
    /// The length and the stride of each. Every stride is more than `width`.
    axes: Box<[(usize, u64)]>,
}

impl Runs {
    /// `width` bytes at `address`, repeated along `axes`. Those are lengths other than 0, and strides in bytes.
    pub(crate) fn new(
        address: u64,
        width: usize,
        axes: impl IntoIterator<Item = (usize, isize)>,
    ) -> Self {
        let (mut start, mut width) = (address, width as u64);
        let ascending = |(len, stride): (usize, isize)| {
            let step = stride.unsigned_abs() as u64;
            start -= u64::from(stride < 0) * step * (len as u64 - 1);
            (len, step)
        };
        let mut axes = Vec::from_iter(axes.into_iter().filter(|it| it.0 > 1).map(ascending));
        axes.sort_unstable_by_key(|&(_, step)| step);
        axes.retain(|&(len, step)| {
            let has_gaps = step > width;
            width += u64::from(!has_gaps) * step * (len as u64 - 1);
            has_gaps
        });
        let axes = axes.into();
        Self { start, width, axes }
    }

    /// One run.
    pub(crate) fn dense(address: u64, width: usize) -> Self {
        Self::new(address, width, [])
    }

    pub(crate) fn start(&self) -> u64 {
        self.start
    }

    fn span(&self) -> Range<u64> {
        let reach = self.axes.iter().map(|&(len, step)| step * (len as u64 - 1));
        self.start..self.start + self.width + reach.sum::<u64>()
    }

    fn each(&self) -> Result<impl Iterator<Item = Range<u64>>> {
        let count = (self.axes.iter()).fold(1, |all: usize, it| all.saturating_mul(it.0));
        if count > MOST_RUNS {
            return Err(invalid!(
                "a recorded call uses {count} separate runs of a buffer that outlives the capture, and a replay can keep the gaps of {MOST_RUNS}: make the buffer outside the capture, or start it with `zeros`"
            ));
        }
        Ok((0..count).map(|index| {
            let advance = |(at, rest): (u64, usize), &(len, step): &(usize, u64)| {
                (at + (rest % len) as u64 * step, rest / len)
            };
            let (start, _) = self.axes.iter().fold((self.start, index), advance);
            start..start + self.width
        }))
    }
}

/// A recorded call's use of some bytes. If it does both, it reads first.
pub(super) struct Touch {
    pub(super) bytes: Runs,
    pub(super) reads: bool,
    pub(super) writes: bool,
}

/// The ends of ranges that do not touch, by their starts.
#[derive(Default)]
struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    fn covers(&self, range: &Range<u64>) -> bool {
        (self.0.range(..=range.start).next_back()).is_some_and(|(_, &end)| end >= range.end)
    }

    fn insert(&mut self, mut range: Range<u64>) {
        while let Some((&start, &end)) = self.0.range(..=range.end).next_back()
            && end >= range.start
        {
            self.0.remove(&start);
            range = range.start.min(start)..range.end.max(end);
        }
        self.0.insert(range.start, range.end);
    }
}

/// The addresses that `touches` write, as ascending ranges. Fails if one reads what no earlier one has written.
pub(super) fn written(touches: &[Touch]) -> Result<Vec<Range<u64>>> {
    let mut written = Ranges::default();
    for touch in touches {
        if written.covers(&touch.bytes.span()) {
            continue;
        }
        if touch.reads && !touch.bytes.each()?.all(|run| written.covers(&run)) {
            return Err(invalid!(
                "a recorded call reads a part of a buffer that this capture allocated, and that no earlier recorded call has written: make inputs outside the capture, or start the buffer with `zeros`"
            ));
        }
        if touch.writes {
            touch.bytes.each()?.for_each(|run| written.insert(run));
        }
    }
    Ok(Vec::from_iter(
        written.0.into_iter().map(|(start, end)| start..end),
    ))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn written_bytes_and_refusals_agree_with_counting_every_byte() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..3000 {
            let (mut touches, mut bytes, mut is_refused) = (Vec::new(), BTreeSet::new(), false);
            for _ in 0..rng.usize(1..6) {
                let (start, width) = (rng.u64(200..220), rng.usize(1..12));
                let axes = Vec::from_iter(
                    (0..rng.usize(..4)).map(|_| (rng.usize(1..4), rng.isize(-20..20))),
                );
                let mut all = Vec::from_iter(start..start + width as u64);
                for &(len, stride) in &axes {
                    let moved = |steps: usize| {
                        all.iter()
                            .map(move |it| it.wrapping_add_signed((stride * steps as isize) as i64))
                    };
                    all = (0..len).flat_map(moved).collect();
                }
                let (reads, writes) = (rng.u8(..4) == 0, rng.u8(..4) > 0);
                is_refused |= reads && !all.iter().all(|it| bytes.contains(it));
                bytes.extend(all.into_iter().filter(|_| writes));
                touches.push(Touch {
                    bytes: Runs::new(start, width, axes),
                    reads,
                    writes,
                });
            }
            let found = written(&touches).map(|all| Vec::from_iter(all.into_iter().flatten()));
            assert_eq!(found.ok(), (!is_refused).then(|| Vec::from_iter(bytes)));
        }
    }

    #[test]
    fn the_runs_of_one_operand_are_limited_unless_all_was_written_before() {
        let write = |bytes| Touch {
            bytes,
            reads: false,
            writes: true,
        };
        let gaps = |count| Runs::new(0, 1, [(count, 2)]);
        assert!(gaps(MOST_RUNS).each().is_ok());
        assert!(written(&[write(gaps(MOST_RUNS + 1))]).is_err());
        let after_all = [
            write(Runs::dense(0, 4 * MOST_RUNS)),
            write(gaps(MOST_RUNS + 1)),
        ];
        assert_eq!(written(&after_all).unwrap().len(), 1);
    }
}
