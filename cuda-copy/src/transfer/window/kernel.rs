//! Launching the strided kernel.

use cuda_copy_kernels::strided::{BLOCK_WORDS, MOST_WORDS, Side, THREADS, WIDEST, Walk};

use super::{DST, SRC, Window};
use crate::launch::{RawLaunch, kernels};
use crate::transfer::landing::grid;
use crate::{ByValue, Fence, Kernel, LaunchConfig, Queue, Result, Slice, SliceMut, Stream};

impl Window {
    /// The widest word in which the kernel can copy it, where the two ends have these addresses.
    pub(super) fn word(&self, bases: [u64; 2]) -> usize {
        let strides = self
            .axes
            .iter()
            .flat_map(|it| it.strides)
            .map(|it| it as u64);
        let counts = [self.width, self.bytes.start, self.bytes.end].map(|it| it as u64);
        let numbers = strides.chain(counts).chain(self.addresses(bases));
        1 << numbers.fold(WIDEST, |all, it| all | it).trailing_zeros()
    }

    /// Those of its first byte.
    fn addresses(&self, bases: [u64; 2]) -> [u64; 2] {
        let offsets = self.first_offsets();
        [DST, SRC].map(|end| bases[end].wrapping_add_signed(offsets[end] as i64))
    }

    /// It has at most [`MOST_WORDS`] of `word` bytes.
    fn walk(&self, bases: [u64; 2], word: usize) -> Walk {
        let side = |(at, (level, start)): (usize, (super::Axis, usize))| {
            let unit = if at == 0 { word } else { 1 };
            Side {
                len: (level.len / unit) as u64,
                start: (start / unit) as u64,
                strides: level.strides.map(|it| it as i64 * unit as i64),
            }
        };
        let sides = self.places(self.bytes.start).enumerate().map(side);
        let count = (self.len() / word) as u64;
        Walk::new(
            self.addresses(bases),
            count,
            word as u32,
            sides.filter(|it| it.len > 1),
        )
    }

    /// Enqueues the kernel. The window has fewer axes than [the kernel's](cuda_copy_kernels::strided::AXES).
    pub(super) fn launch(
        &self,
        kernel: &Kernel,
        stream: &Stream,
        dst: SliceMut<'_, u8>,
        src: Slice<'_, u8>,
    ) -> Result<Fence> {
        self.assert_within([dst.len(), src.len()]);
        let (spaces, mut operation) = ([dst.space(), src.space()], stream.operation());
        let bases = [operation.write(dst)?, operation.read(src)?];
        self.narrow(&mut operation, bases);
        let word = self.word(bases);
        crate::support::event!(
            DEBUG,
            bytes = self.len(),
            word,
            "route of a window: the kernel"
        );
        let most = word.saturating_mul(MOST_WORDS as usize);
        operation.submit_ours(|submission| {
            (0..self.len()).step_by(most).try_for_each(|start| {
                let walk = self
                    .part(start..start + most.min(self.len() - start))
                    .walk(bases, word);
                let config = grid(spaces, walk.count.div_ceil(BLOCK_WORDS), THREADS);
                // SAFETY: this is the kernel's parameter. The window lies within both slices, `dst` is exclusive, and
                // no two of its bytes have one place there.
                unsafe { submission.launch(&RawLaunch::new(kernel, config).parameter(&walk)) }
            })
        })
    }
}

impl Queue {
    /// Loads the kernel and launches it once: some drivers load code only then.
    pub(crate) fn warm_up_windows(&self) -> Result<()> {
        let Some(kernel) = kernels::unless_refused(kernels::strided(self.device()))? else {
            return Ok(());
        };
        let config = LaunchConfig::new(1, THREADS);
        // SAFETY: this is the kernel's parameter, and it has no words.
        unsafe { self.launch(&kernel, config, ByValue(Walk::default())) }?.wait()
    }
}
