//! The plan for a batch of copies: a pure function of the copies and the limits.

use cuda_copy_kernels::Segment;
use cuda_rt::Memcpy;

use crate::Operation;
use crate::buffer::Runs;
use crate::fence::Mode;

/// One warp copies a segment. Shorter ones would spend their time on the table.
const SHORTEST_CUT: usize = 4096;

/// Copies that share a route, with neighbours merged as they are added.
#[derive(Default)]
pub(super) struct Copies(Vec<Memcpy>);

impl Copies {
    /// `may_merge` says that both ends are in the same allocations as those of the copy before.
    #[inline]
    pub(super) fn push(&mut self, copy: Memcpy, may_merge: bool) {
        match self.0.last_mut() {
            _ if copy.len == 0 => {}
            Some(last)
                if may_merge
                    && last.dst + last.len as u64 == copy.dst
                    && last.src + last.len as u64 == copy.src =>
            {
                last.len += copy.len
            }
            _ => self.0.push(copy),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn bytes(&self) -> usize {
        (self.0.iter()).fold(0, |sum, copy| sum.saturating_add(copy.len))
    }

    /// [Narrows](Operation::narrow) the two slices that `base` starts to their bytes.
    pub(super) fn narrow(&self, operation: &mut Operation<'_>, base: Memcpy) {
        operation.narrow(base.dst, Mode::Write, || {
            self.0.iter().map(|it| Runs::dense(it.dst, it.len))
        });
        operation.narrow(base.src, Mode::Read, || {
            self.0.iter().map(|it| Runs::dense(it.src, it.len))
        });
    }

    pub(super) fn reserve(&mut self, more: usize) {
        self.0.reserve(more);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The kernel runs only for at least this many small copies.
    pub(super) kernel_from: usize,
    /// A copy is small below this many bytes.
    pub(super) kernel_below: usize,
    /// Cutting long copies adds at most this many segments.
    pub(super) extra_segments: usize,
}

pub(super) struct Plan {
    pub(super) for_driver: Vec<Memcpy>,
    for_kernel: Vec<Memcpy>,
    cut: usize,
}

impl Plan {
    pub(super) fn new(Copies(mut copies): Copies, limits: Limits) -> Self {
        let small = |copy: &Memcpy| copy.len < limits.kernel_below;
        let (count, bytes) = copies
            .iter()
            .filter(|copy| small(copy))
            .fold((0, 0_usize), |(count, bytes), copy| {
                (count + 1, bytes.saturating_add(copy.len))
            });
        if count < limits.kernel_from.max(1) {
            return Self {
                for_driver: copies,
                for_kernel: Vec::new(),
                cut: SHORTEST_CUT,
            };
        }
        let for_driver = if count < copies.len() {
            copies.extract_if(.., |copy| !small(copy)).collect()
        } else {
            Vec::new()
        };
        let cut = bytes
            .div_ceil(limits.extra_segments.max(1))
            .next_multiple_of(SHORTEST_CUT);
        Self {
            for_driver,
            for_kernel: copies,
            cut,
        }
    }

    pub(super) fn needs_kernel(&self) -> bool {
        !self.for_kernel.is_empty()
    }

    /// The plan for when the kernel is not to be had.
    pub(super) fn without_kernel(&mut self) {
        self.for_driver.append(&mut self.for_kernel);
    }

    pub(super) fn segment_count(&self) -> usize {
        self.for_kernel
            .iter()
            .map(|copy| {
                if copy.len <= self.cut {
                    1
                } else {
                    copy.len.div_ceil(self.cut)
                }
            })
            .sum()
    }

    /// Fills a table of [`segment_count`](Self::segment_count) entries.
    pub(super) fn write_segments(&self, table: &mut [Segment]) {
        let mut entries = table.iter_mut();
        for &Memcpy { dst, src, len } in &self.for_kernel {
            let mut done = 0;
            while done < len
                && let Some(entry) = entries.next()
            {
                *entry = Segment {
                    dst: dst + done as u64,
                    src: src + done as u64,
                    len: self.cut.min(len - done) as u64,
                };
                done += self.cut;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits {
        kernel_from: 4,
        kernel_below: 100_000,
        extra_segments: 1000,
    };

    fn plan(copies: impl IntoIterator<Item = (u64, u64, usize)>, may_merge: bool) -> Plan {
        let mut list = Copies::default();
        copies
            .into_iter()
            .for_each(|(dst, src, len)| list.push(Memcpy { dst, src, len }, may_merge));
        Plan::new(list, LIMITS)
    }

    #[test]
    fn neighbours_on_both_sides_become_one_copy() {
        let blocks = || (0..8192).map(|index| (index * 64, (1 << 30) + index * 64, 64));
        assert_eq!(
            plan(blocks(), true).for_driver,
            [Memcpy {
                dst: 0,
                src: 1 << 30,
                len: 8192 * 64
            }]
        );
        assert_eq!(plan(blocks(), false).segment_count(), 8192);
        assert_eq!(
            plan(blocks().map(|(dst, src, len)| (dst, src * 2, len)), true).segment_count(),
            8192
        );
    }

    #[test]
    fn few_or_large_copies_go_to_the_driver() {
        let spaced = |lengths: &[usize]| {
            plan(
                lengths
                    .iter()
                    .zip(0..)
                    .map(|(&len, index)| (index << 20, 0, len)),
                true,
            )
        };
        let few = spaced(&[8, 8, 0, 8, 100_000]);
        assert_eq!((few.for_driver.len(), few.segment_count()), (4, 0));
        let mixed = spaced(&[8, 8, 8, 8, 100_000]);
        assert_eq!((mixed.for_driver.len(), mixed.segment_count()), (1, 4));
    }

    #[test]
    fn segments_cover_each_copy_exactly_and_stay_few() {
        let plan = plan(
            (0..500).map(|index| (index << 20, (index << 20) + 7, 99_999)),
            true,
        );
        let mut table = vec![
            Segment {
                dst: 0,
                src: 0,
                len: 0
            };
            plan.segment_count()
        ];
        plan.write_segments(&mut table);
        assert!((501..=1500).contains(&table.len()));
        for (index, cuts) in (0..).zip(table.chunk_by(|a, b| a.dst + a.len == b.dst)) {
            assert_eq!(
                (cuts[0].dst, cuts.iter().map(|cut| cut.len).sum::<u64>()),
                (index << 20, 99_999)
            );
            assert!(cuts.iter().all(|cut| cut.src == cut.dst + 7));
        }
    }
}
