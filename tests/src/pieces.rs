//! The pieces of a batch of copies: cutting them from a buffer, and copying them on the host.

use std::ops::Range;

use anyhow::Result;
use cuda_rt::SliceMut;

/// Splits `slice` into `ranges`, which are disjoint and in order.
pub fn carve<'a>(
    mut slice: SliceMut<'a, u8>,
    ranges: impl IntoIterator<Item = Range<usize>>,
) -> Result<Vec<SliceMut<'a, u8>>> {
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
