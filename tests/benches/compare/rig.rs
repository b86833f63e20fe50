//! Destinations that can tell whether a contender wrote the right bytes.

use anyhow::Result;
use cuda_copy::{Buffer, Pod, Space};

use crate::bench::Bench;

pub const POISON: u8 = 0xFF;

pub trait Rig {
    /// Spoils what the step of `turn` has to write.
    fn poison(&mut self, bench: &Bench, turn: usize) -> Result<()>;

    /// Whether the step of `turn` has written it.
    fn is_right(&self, bench: &Bench, turn: usize) -> Result<bool>;
}

type Check<'a, T> = Box<dyn Fn(&[T], usize) -> bool + 'a>;

/// A buffer that all contenders of a row write, so that none has better memory than another.
pub struct Target<'a, T> {
    pub buffer: Buffer<T>,
    pub address: u64,
    check: Check<'a, T>,
}

impl<'a, T: Pod> Target<'a, T> {
    /// `check` gets the contents and the turn.
    pub fn new(
        bench: &Bench,
        space: Space,
        len: usize,
        check: impl Fn(&[T], usize) -> bool + 'a,
    ) -> Result<Self> {
        let buffer = Buffer::new(bench.setup.stream(), space, len)?;
        let address = bench.address(&buffer)?;
        Ok(Self {
            buffer,
            address,
            check: Box::new(check),
        })
    }
}

impl<T: Pod> Rig for Target<'_, T> {
    fn poison(&mut self, bench: &Bench, _: usize) -> Result<()> {
        Ok(bench
            .setup
            .fill(self.buffer.as_slice_mut().into_bytes(), POISON)?
            .wait()?)
    }

    fn is_right(&self, bench: &Bench, turn: usize) -> Result<bool> {
        bench.inspect(&self.buffer, |contents| (self.check)(contents, turn))
    }
}

impl<R: Rig> Rig for Vec<R> {
    fn poison(&mut self, bench: &Bench, turn: usize) -> Result<()> {
        self.iter_mut().try_for_each(|rig| rig.poison(bench, turn))
    }

    fn is_right(&self, bench: &Bench, turn: usize) -> Result<bool> {
        self.iter()
            .try_fold(true, |right, rig| Ok(right && rig.is_right(bench, turn)?))
    }
}

/// The turn's window of the host's sink, which must come to hold these bytes.
pub struct Sink<'a>(pub &'a [u8]);

impl Rig for Sink<'_> {
    fn poison(&mut self, bench: &Bench, turn: usize) -> Result<()> {
        bench.host.sink(self.0.len(), turn).fill(POISON);
        Ok(())
    }

    fn is_right(&self, bench: &Bench, turn: usize) -> Result<bool> {
        Ok(*bench.host.sink(self.0.len(), turn) == *self.0)
    }
}

/// What a step has read back, and a function that says whether that is right for the turn.
pub struct Answer<F>(pub Vec<u32>, pub F);

impl<F: Fn(&[u32], usize) -> Result<bool>> Rig for Answer<F> {
    fn poison(&mut self, _: &Bench, _: usize) -> Result<()> {
        bytemuck::cast_slice_mut(&mut self.0).fill(POISON);
        Ok(())
    }

    fn is_right(&self, _: &Bench, turn: usize) -> Result<bool> {
        self.1(&self.0, turn)
    }
}
