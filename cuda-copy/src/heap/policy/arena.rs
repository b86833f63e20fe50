//! Best-fit allocation within slabs, and the size of the next one. This is arithmetic only.

use std::collections::{BTreeMap, BTreeSet};

use super::block::class_of;

/// Slabs that blocks share double from the first of these sizes to the second.
const SMALLEST_SLAB: usize = 2 << 20;
const LARGEST_SHARED: usize = 32 << 20;
/// So many bytes of slabs take blocks of any class, so that a small pool is as small as can be.
const MIXED_BYTES: usize = 128 << 20;

/// Which blocks a hole is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Shelf {
    Class(usize),
    Any,
    /// Of a slab too large to share, which a small block would keep from being freed.
    Huge,
}

#[derive(Clone, Copy)]
struct Slab {
    address: u64,
    size: usize,
    shelf: Shelf,
}

impl Slab {
    /// An idle slab may change its class.
    fn shelf_of(self, hole: usize) -> Shelf {
        match self.shelf {
            Shelf::Class(_) if hole == self.size => Shelf::Any,
            shelf => shelf,
        }
    }
}

#[derive(Default)]
pub(super) struct Arena {
    slabs: BTreeMap<u64, Slab>,
    /// Each hole's size, by its address. A hole never spans two slabs.
    holes: BTreeMap<u64, usize>,
    by_size: BTreeSet<(Shelf, usize, u64)>,
    bytes: usize,
    mixed_bytes: usize,
    /// Blocks that are slabs of their own, and are never used again.
    guests: BTreeSet<u64>,
    /// The addresses and sizes of those that have been given back, and of slabs whose free has failed.
    spent: Vec<(u64, usize)>,
}

impl Arena {
    /// The slab to add for a block that no hole suits.
    ///
    /// Slabs are not freed in passing, since that stalls the process. So with `doubling`, a request
    /// that has outgrown an idle slab gets twice that one, and any series of requests, one at a time,
    /// leaves less than four times the largest.
    pub(super) fn next_slab(&self, size: usize, doubling: bool) -> usize {
        let least = if size <= LARGEST_SHARED {
            self.bytes.min(LARGEST_SHARED)
        } else if doubling {
            2 * self.outgrown(size)
        } else {
            0
        };
        size.max(least).next_multiple_of(SMALLEST_SLAB)
    }

    /// The size of the largest idle huge slab that is too small for `size` bytes, or zero.
    pub(super) fn outgrown(&self, size: usize) -> usize {
        let smaller = (self.by_size).range((Shelf::Huge, 0, 0)..(Shelf::Huge, size, 0));
        let is_idle = |&&(_, hole, at): &&(Shelf, usize, u64)| self.slab_at(at).size == hole;
        smaller.rev().find(is_idle).map_or(0, |&(_, hole, _)| hole)
    }

    /// Adds a slab whose first `taken` bytes are in use.
    pub(super) fn add_slab(&mut self, address: u64, size: usize, taken: usize) {
        let shelf = if size > LARGEST_SHARED {
            Shelf::Huge
        } else if self.mixed_bytes + size <= MIXED_BYTES {
            self.mixed_bytes += size;
            Shelf::Any
        } else {
            Shelf::Class(class_of(taken))
        };
        self.bytes += size;
        let slab = Slab {
            address,
            size,
            shelf,
        };
        self.slabs.insert(address, slab);
        self.add_hole(slab, address + taken as u64, size - taken);
    }

    /// Adds a block that is in use, and that is only to be freed once it is given back.
    pub(super) fn add_guest(&mut self, address: u64) {
        self.guests.insert(address);
    }

    /// Returns whether that was a guest in use.
    pub(super) fn remove_guest(&mut self, address: u64) -> bool {
        self.guests.remove(&address)
    }

    /// Takes back a slab that was removed and could not be freed. It is only to be freed again.
    pub(super) fn add_spent(&mut self, address: u64, size: usize) {
        self.spent.push((address, size));
    }

    /// Removes the slabs and guests that are only to be freed, if they have more than `bytes`.
    pub(super) fn remove_spent_beyond(&mut self, bytes: usize) -> Vec<(u64, usize)> {
        match self.spent.iter().map(|(_, size)| size).sum::<usize>() > bytes {
            true => std::mem::take(&mut self.spent),
            false => Vec::new(),
        }
    }

    /// A block among its own class, or in a huge slab of at most `most_times` its size.
    pub(super) fn take(&mut self, size: usize, most_times: usize) -> Option<u64> {
        let largest = size.saturating_mul(most_times);
        let suits = |&(_, address): &(usize, u64)| self.slab_at(address).size <= largest;
        let hole = (self.fitting(Shelf::Class(class_of(size)), size).next())
            .or_else(|| self.fitting(Shelf::Any, size).next())
            .or_else(|| self.fitting(Shelf::Huge, size).find(suits))?;
        Some(self.take_from(hole, size))
    }

    /// A block wherever it fits: the last resort.
    pub(super) fn take_anywhere(&mut self, size: usize) -> Option<u64> {
        let fitting = self.by_size.iter().filter(|&&(_, hole, _)| hole >= size);
        let hole = fitting.map(|&(_, hole, address)| (hole, address)).min()?;
        Some(self.take_from(hole, size))
    }

    pub(super) fn give_back(&mut self, mut address: u64, mut size: usize) {
        if self.remove_guest(address) {
            return self.spent.push((address, size));
        }
        let (slab, end) = (self.slab_at(address), address + size as u64);
        if end < slab.address + slab.size as u64
            && let Some(&after) = self.holes.get(&end)
        {
            self.remove_hole(slab, end, after);
            size += after;
        }
        if address > slab.address
            && let Some((&start, &before)) = self.holes.range(..address).next_back()
            && start + before as u64 == address
        {
            self.remove_hole(slab, start, before);
            (address, size) = (start, size + before);
        }
        self.add_hole(slab, address, size);
    }

    /// Removes the slabs of which nothing is in use, and returns their addresses and sizes.
    pub(super) fn remove_idle_slabs(&mut self) -> Vec<(u64, usize)> {
        let slabs = self.slabs.iter().map(|(&at, slab)| (at, slab.size));
        let mut idle = Vec::from_iter(slabs.filter(|(at, size)| self.holes.get(at) == Some(size)));
        for &(address, size) in &idle {
            let slab = self.slab_at(address);
            self.remove_hole(slab, address, size);
            self.bytes -= size;
            if slab.shelf == Shelf::Any {
                self.mixed_bytes -= size;
            }
            self.slabs.remove(&address);
        }
        idle.append(&mut self.spent);
        idle
    }

    /// The sizes and addresses of the holes on `shelf` that hold `size` bytes, smallest first.
    fn fitting(&self, shelf: Shelf, size: usize) -> impl Iterator<Item = (usize, u64)> {
        let holes = self.by_size.range((shelf, size, 0)..);
        holes.map_while(move |&(its, hole, address)| (its == shelf).then_some((hole, address)))
    }

    fn take_from(&mut self, (hole, address): (usize, u64), size: usize) -> u64 {
        let mut slab = self.slab_at(address);
        self.remove_hole(slab, address, hole);
        if slab.size == hole && matches!(slab.shelf, Shelf::Class(_)) {
            slab.shelf = Shelf::Class(class_of(size));
            self.slabs.insert(address, slab);
        }
        self.add_hole(slab, address + size as u64, hole - size);
        address
    }

    fn slab_at(&self, address: u64) -> Slab {
        let found = self.slabs.range(..=address).next_back();
        *found.expect("every block and hole is in a slab").1
    }

    fn add_hole(&mut self, slab: Slab, address: u64, size: usize) {
        if size > 0 {
            self.holes.insert(address, size);
            self.by_size.insert((slab.shelf_of(size), size, address));
        }
    }

    fn remove_hole(&mut self, slab: Slab, address: u64, size: usize) {
        self.holes.remove(&address);
        self.by_size.remove(&(slab.shelf_of(size), size, address));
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
        let blocks: Vec<_> = std::iter::from_fn(|| arena.take(100, 4)).collect();
        assert_eq!(blocks, [1000, 1100, 1200, 1300, 1400, 1500]);
        for index in [0, 3, 2, 5, 1] {
            arena.give_back(blocks[index], 100);
        }
        assert_eq!(arena.take_anywhere(400), None);
        assert_eq!(arena.remove_idle_slabs(), [(1000, 300)]);
        arena.give_back(blocks[4], 100);
        assert_eq!(arena.take(300, 4), Some(1300));
    }
}
