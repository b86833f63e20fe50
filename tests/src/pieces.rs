//! The pieces of a batch of copies: cutting them from a buffer, and copying them on the host.

use std::ops::Range;

use anyhow::Result;
use cuda_copy::{Extent, Pitch, Pod, SliceMut};

/// Splits `slice` into `ranges`, which are disjoint and in order.
pub fn carve<'a, T: Pod>(
    mut slice: SliceMut<'a, T>,
    ranges: impl IntoIterator<Item = Range<usize>>,
) -> Result<Vec<SliceMut<'a, T>>> {
    let (mut parts, mut done) = (Vec::new(), 0);
    for range in ranges {
        let part;
        (part, slice) = slice.slice(range.start - done..)?.split_at(range.len())?;
        parts.push(part);
        done = range.end;
    }
    Ok(parts)
}

/// What `dst` holds once each `(to, from)` pair has copied a block of `len` bytes from `src`.
pub fn blocks_copied(dst: &[u8], src: &[u8], len: usize, pairs: &[(usize, usize)]) -> Vec<u8> {
    let mut result = dst.to_vec();
    for (to, from) in pairs {
        result[to * len..][..len].copy_from_slice(&src[from * len..][..len]);
    }
    result
}

/// How a box lies in a slice, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Boxed {
    /// The width, rows and layers.
    sizes: [usize; 3],
    row: usize,
    layer: usize,
}

impl Boxed {
    /// A box of this width, rows and layers, none of them 0. Its rows and layers often touch.
    pub fn random(rng: &mut fastrand::Rng, sizes @ [width, rows, _]: [usize; 3]) -> Self {
        let row = width + [0, 0, 1, 8][rng.usize(..4)];
        let layer = [
            rows * row,
            rows * row,
            rows * row + 5,
            (rows - 1) * row + width,
        ];
        let layer = layer[rng.usize(..4)];
        Self { sizes, row, layer }
    }

    /// Its size.
    pub fn extent(&self) -> Extent {
        Extent::new(self.sizes[0], self.sizes[1]).layers(self.sizes[2])
    }

    /// Its spacing.
    pub fn pitch(&self) -> Pitch {
        Pitch::new(self.row).layer(self.layer)
    }

    /// The elements from its first to its last.
    pub fn span(&self) -> usize {
        self.starts().last().unwrap_or(0) + self.sizes[0]
    }

    fn starts(&self) -> impl Iterator<Item = usize> {
        let [_, rows, layers] = self.sizes;
        (0..layers * rows).map(move |index| index / rows * self.layer + index % rows * self.row)
    }

    /// `dst` after this box in it has got the box `from` of `src`.
    pub fn copied<T: Copy>(&self, dst: &[T], from: &Self, src: &[T]) -> Vec<T> {
        let (mut dst, width) = (dst.to_vec(), self.sizes[0]);
        for (to, from) in self.starts().zip(from.starts()) {
            dst[to..][..width].copy_from_slice(&src[from..][..width]);
        }
        dst
    }
}
