//! Objects behind handles, which are reused at once as the real driver's are.

use std::ops::{Index, IndexMut};
use std::sync::atomic::{AtomicUsize, Ordering};

pub struct Table<T> {
    /// What reports call an entry.
    pub noun: &'static str,
    /// The handle of the first slot. No two tables share any, so a handle of another kind or of
    /// another machine is never mistaken for one of these.
    first: usize,
    slots: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Table<T> {
    const SPACING: usize = 16;

    pub fn new(noun: &'static str) -> Self {
        static TABLES: AtomicUsize = AtomicUsize::new(1);
        let first = TABLES.fetch_add(1, Ordering::Relaxed) << 32;
        Self {
            noun,
            first,
            slots: Vec::new(),
            vacant: Vec::new(),
        }
    }

    /// Adds an object and returns its handle.
    pub fn insert(&mut self, value: T) -> usize {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[index] = Some(value);
        self.handle(index)
    }

    pub fn remove(&mut self, index: usize) -> Option<T> {
        self.slots[index]
            .take()
            .inspect(|_| self.vacant.push(index))
    }

    pub fn handle(&self, index: usize) -> usize {
        self.first + index * Self::SPACING
    }

    /// The index of the live object that has this handle.
    pub fn index(&self, handle: usize) -> Option<usize> {
        let index = handle.checked_sub(self.first)? / Self::SPACING;
        self.slots.get(index)?.as_ref().map(|_| index)
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.slots
            .iter()
            .enumerate()
            .filter_map(|(index, slot)| Some((index, slot.as_ref()?)))
    }
}

impl<T> Index<usize> for Table<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        self.slots[index]
            .as_ref()
            .expect("the object was destroyed during the call")
    }
}

impl<T> IndexMut<usize> for Table<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        self.slots[index]
            .as_mut()
            .expect("the object was destroyed during the call")
    }
}
