//! Finding two ranges that overlap, in linear time where they are regular.

use std::ops::Range;

/// Sorting takes about as long for each range as this many words of a bitmap do.
const WORDS_PER_RANGE: usize = 8;

/// Two of the items' ranges that overlap, lower first. No range may be empty.
pub(super) fn find_overlap<T>(
    items: &[T],
    range: impl Fn(&T) -> Range<usize>,
) -> Option<[Range<usize>; 2]> {
    if are_plainly_disjoint(items, &range) {
        return None;
    }
    let mut sorted: Vec<_> = items.iter().map(range).collect();
    sorted.sort_unstable_by_key(|range| range.start);
    sorted
        .array_windows()
        .find(|[a, b]| a.end > b.start)
        .cloned()
}

/// Whether the ranges are in order, or else a small bitmap shows that they do not overlap.
fn are_plainly_disjoint<T>(items: &[T], range: impl Fn(&T) -> Range<usize>) -> bool {
    let (mut bounds, mut end, mut in_order) = (0, 0, true);
    for range in items.iter().map(&range) {
        in_order &= end <= range.start;
        (bounds, end) = (bounds | range.start | range.end, end.max(range.end));
    }
    if in_order {
        return true;
    }
    // One bit for the largest power of two that divides every bound.
    let shift = bounds.trailing_zeros();
    let words = (end >> shift).div_ceil(64);
    if words > WORDS_PER_RANGE * items.len() {
        return false;
    }
    let mut taken = vec![0_u64; words];
    items.iter().map(range).all(|range| {
        let (first, last) = (range.start >> shift, (range.end >> shift) - 1);
        (first / 64..last / 64 + 1).all(|word| {
            let from = if word == first / 64 { first % 64 } else { 0 };
            let to = if word == last / 64 { last % 64 } else { 63 };
            let bits = (u64::MAX << from) & (u64::MAX >> (63 - to));
            let clash = taken[word] & bits;
            taken[word] |= bits;
            clash == 0
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_comparing_every_pair() {
        let (mut random, mut overlapping) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..5000 {
            let (unit, room, longest) = (
                [1, 3, 256][random.usize(..3)],
                1 << random.u32(4..14),
                1 << random.u32(0..8),
            );
            let ranges: Vec<_> = (0..random.usize(..7))
                .map(|_| {
                    let start = random.usize(..room);
                    start * unit..(start + random.usize(1..=longest)) * unit
                })
                .collect();
            let clash = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
            let expected =
                (0..ranges.len()).any(|i| ranges[..i].iter().any(|other| clash(other, &ranges[i])));
            let found = find_overlap(&ranges, Range::clone);
            assert_eq!(found.is_some(), expected, "{ranges:?}");
            assert!(found.is_none_or(|[a, b]| clash(&a, &b)));
            overlapping += usize::from(expected);
        }
        assert!((1000..4000).contains(&overlapping));
    }
}
