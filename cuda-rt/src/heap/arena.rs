//! Best-fit allocation within slabs. This is arithmetic only: the caller gets and frees the slabs.

use std::collections::{BTreeMap, BTreeSet};

/// A larger slab takes no small block, which would keep all of it from being freed.
pub(super) const LARGEST_SHARED: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Arena {
    /// Each slab's size, by its address.
    slabs: BTreeMap<u64, usize>,
    /// Each hole's size, by its address. A hole never spans two slabs.
    holes: BTreeMap<u64, usize>,
    by_size: BTreeSet<(usize, u64)>,
}

impl Arena {
    /// Adds a slab whose first `taken` bytes are in use.
    pub(super) fn add_slab(&mut self, address: u64, size: usize, taken: usize) {
        self.slabs.insert(address, size);
        self.add_hole(address + taken as u64, size - taken);
    }

    pub(super) fn take(&mut self, size: usize) -> Option<u64> {
        let suits = |&&(_, address): &&(usize, u64)| {
            let slab = self.slabs.range(..=address).next_back();
            slab.is_some_and(|(_, &slab)| slab <= LARGEST_SHARED || size >= slab / 2)
        };
        let &(found, address) = self.by_size.range((size, 0)..).find(suits)?;
        self.remove_hole(address, found);
        self.add_hole(address + size as u64, found - size);
        Some(address)
    }

    pub(super) fn give_back(&mut self, mut address: u64, mut size: usize) {
        let end = address + size as u64;
        if let Some(&after) = self.holes.get(&end)
            && !self.slabs.contains_key(&end)
        {
            self.remove_hole(end, after);
            size += after;
        }
        if let Some((&start, &before)) = self.holes.range(..address).next_back()
            && start + before as u64 == address
            && !self.slabs.contains_key(&address)
        {
            self.remove_hole(start, before);
            (address, size) = (start, size + before);
        }
        self.add_hole(address, size);
    }

    /// Removes the slabs of which nothing is in use, and returns them.
    pub(super) fn remove_idle_slabs(&mut self) -> Vec<(u64, usize)> {
        let holes = &self.holes;
        let idle: Vec<_> = self
            .slabs
            .extract_if(.., |address, size| holes.get(address) == Some(size))
            .collect();
        idle.iter()
            .for_each(|&(address, size)| self.remove_hole(address, size));
        idle
    }

    fn add_hole(&mut self, address: u64, size: usize) {
        if size > 0 {
            self.holes.insert(address, size);
            self.by_size.insert((size, address));
        }
    }

    fn remove_hole(&mut self, address: u64, size: usize) {
        self.holes.remove(&address);
        self.by_size.remove(&(size, address));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_join_within_a_slab_but_not_across_two() {
        let mut arena = Arena::default();
        arena.add_slab(1000, 300, 0);
        arena.add_slab(1300, 300, 0);
        let blocks: Vec<_> = std::iter::from_fn(|| arena.take(100)).collect();
        assert_eq!(blocks, [1000, 1100, 1200, 1300, 1400, 1500]);
        for index in [0, 3, 2, 5, 1] {
            arena.give_back(blocks[index], 100);
        }
        assert_eq!(arena.take(400), None);
        assert_eq!(arena.remove_idle_slabs(), [(1000, 300)]);
        arena.give_back(blocks[4], 100);
        assert_eq!(arena.take(300), Some(1300));
    }
}
