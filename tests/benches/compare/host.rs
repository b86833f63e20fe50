//! Ordinary memory that is too large for the CPU's cache, made and touched once.

use std::cell::{OnceCell, RefCell, RefMut};
use std::ops::Range;
use std::thread;

use crate::machine;

const PAGE: usize = 4096;
const LINE: usize = 64;

pub struct Host {
    bytes: usize,
    // Words, so that windows may be cast to `u32` and `f32`.
    source: OnceCell<Vec<u32>>,
    sink: OnceCell<RefCell<Vec<u32>>>,
}

impl Host {
    pub fn new(bytes: usize) -> Self {
        Self {
            bytes,
            source: OnceCell::new(),
            sink: OnceCell::new(),
        }
    }

    /// Where `len` bytes lie in this turn. Turns walk through all the memory, and shift a little, so
    /// that even the largest window holds other bytes than in the turn before.
    fn window(&self, len: usize, turn: usize) -> Range<usize> {
        let stride = len.next_multiple_of(PAGE);
        let start = turn % (self.bytes / stride) * stride + turn % 61 * LINE;
        start..start + len
    }

    /// Random bytes to send.
    pub fn source(&self, len: usize, turn: usize) -> &[u8] {
        &bytemuck::cast_slice(self.source.get_or_init(|| self.random(0)))[self.window(len, turn)]
    }

    /// Memory to receive into.
    pub fn sink(&self, len: usize, turn: usize) -> RefMut<'_, [u8]> {
        let sink = self.sink.get_or_init(|| RefCell::new(self.random(1 << 32)));
        RefMut::map(sink.borrow_mut(), |words| {
            &mut bytemuck::cast_slice_mut(words)[self.window(len, turn)]
        })
    }

    fn random(&self, seed: u64) -> Vec<u32> {
        let mut words = vec![0; (self.bytes + PAGE) / 4];
        let share = words.len().div_ceil(machine::cores());
        thread::scope(|scope| {
            for (part, seed) in words.chunks_mut(share).zip(seed..) {
                scope.spawn(move || {
                    fastrand::Rng::with_seed(seed).fill(bytemuck::cast_slice_mut(part))
                });
            }
        });
        words
    }
}
