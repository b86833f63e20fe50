//! Running out of host memory with an error, where a file decides how much is needed.
//!
//! `BTreeMap`, `Arc` and the JSON parser abort the process if an allocation fails. So the memory is asked
//! for beforehand in a way that can fail, and given back for them to take.

use std::{fmt, hint};

use super::Shape;
use crate::{Error, ErrorKind};

/// One request to the allocator vouches for this many bytes, and leaves as many for reporting a failure.
const STEP: usize = 256 << 10;
/// An allocator that is short of address space may map a page for each allocation, however small.
const OVERHEAD: usize = 4 << 10;

#[derive(Debug)]
pub(super) struct Exhausted;

impl fmt::Display for Exhausted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("free some, or raise the process's limit (`ulimit -v`)")
    }
}

impl From<Exhausted> for Error {
    fn from(advice: Exhausted) -> Self {
        let message =
            format!("out of host memory for the list of a checkpoint's tensors: {advice}");
        Self::new(ErrorKind::OutOfMemory, message)
    }
}

pub(super) struct Headroom {
    /// The bytes that may still be allocated without asking.
    credit: usize,
    /// The bytes that must stay free for allocations that nobody announces.
    kept: usize,
    has_run_out: bool,
}

impl Headroom {
    pub(super) fn new() -> Self {
        Self {
            credit: STEP,
            kept: 0,
            has_run_out: false,
        }
    }

    pub(super) fn has_run_out(&self) -> bool {
        self.has_run_out
    }

    /// Announces an allocation of `bytes`.
    pub(super) fn spend(&mut self, bytes: usize) -> Result<(), Exhausted> {
        let cost = bytes.saturating_add(OVERHEAD);
        if let Some(left) = self.credit.checked_sub(cost) {
            self.credit = left;
            return Ok(());
        }
        let mut trial = Vec::<u8>::new();
        let outcome = trial.try_reserve_exact(cost.saturating_add(self.kept + 2 * STEP));
        // The compiler may remove an allocation that nothing uses, and take it to have succeeded.
        drop(hint::black_box(trial));
        (self.credit, self.has_run_out) = (STEP, outcome.is_err());
        outcome.map_err(|_| Exhausted)
    }

    /// Keeps `bytes` free from now on, in place of what was kept before.
    pub(super) fn keep(&mut self, bytes: usize) -> Result<(), Exhausted> {
        self.kept = 0;
        self.spend(bytes).map(|()| self.kept = bytes)
    }

    pub(super) fn push<T>(&mut self, list: &mut Vec<T>, item: T) -> Result<(), Exhausted> {
        if list.len() == list.capacity() {
            self.spend(2 * size_of_val(&list[..]))?;
        }
        list.push(item);
        Ok(())
    }

    pub(super) fn string(&mut self, text: &str) -> Result<String, Exhausted> {
        self.spend(text.len()).map(|()| text.to_owned())
    }

    pub(super) fn shape(&mut self, sizes: &[usize]) -> Result<Shape, Exhausted> {
        if sizes.len() > Shape::new().inline_size() {
            self.spend(size_of_val(sizes))?;
        }
        Ok(Shape::from_slice(sizes))
    }
}
