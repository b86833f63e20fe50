//! Sets of block indices, in memory that follows their number.

/// Up to this many words for each index, a bitmap is quicker than sorting, and no larger than the
/// pairs that the indices come from.
const WORDS_PER_INDEX: usize = 2;

pub(super) enum IndexSet {
    Bits(Vec<u64>),
    Sorted(Vec<usize>),
}

impl Default for IndexSet {
    fn default() -> Self {
        Self::Sorted(Vec::new())
    }
}

impl IndexSet {
    /// Fails with an index that occurs twice.
    pub(super) fn of(indices: impl ExactSizeIterator<Item = usize> + Clone) -> Result<Self, usize> {
        let words = indices.clone().max().map_or(0, |largest| largest / 64 + 1);
        if words > WORDS_PER_INDEX * indices.len() {
            let mut sorted = Vec::from_iter(indices);
            sorted.sort_unstable();
            return match sorted.array_windows().find(|[a, b]| a == b) {
                Some(&[repeated, _]) => Err(repeated),
                None => Ok(Self::Sorted(sorted)),
            };
        }
        let mut bits = vec![0_u64; words];
        for index in indices {
            let (word, bit) = (&mut bits[index / 64], 1 << (index % 64));
            if *word & bit != 0 {
                return Err(index);
            }
            *word |= bit;
        }
        Ok(Self::Bits(bits))
    }

    #[inline]
    pub(super) fn contains(&self, index: usize) -> bool {
        match self {
            Self::Bits(bits) => {
                (bits.get(index / 64)).is_some_and(|it| it >> (index % 64) & 1 == 1)
            }
            Self::Sorted(sorted) => sorted.binary_search(&index).is_ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_searching_the_list() {
        let (mut random, mut repeats) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..2000 {
            let (room, step) = (1 << random.u32(3..10), [1, 1000][random.usize(..2)]);
            let list = Vec::from_iter((0..random.usize(..12)).map(|_| random.usize(..room) * step));
            let count = |index| list.iter().filter(|&&other| other == index).count();
            match IndexSet::of(list.iter().copied()) {
                Ok(set) => {
                    let mut indices = (0..room + 99).map(|index| index * step);
                    assert!(indices.all(|index| usize::from(set.contains(index)) == count(index)));
                }
                Err(index) => {
                    assert!(count(index) > 1, "{list:?}");
                    repeats += 1;
                }
            }
        }
        assert!((200..1800).contains(&repeats));
    }
}
