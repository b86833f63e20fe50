//! Seeded data, and the sizes and spaces to try it in.

use cuda_copy::{Pod, Space};

/// The bytes in a mebibyte.
pub const MIB: usize = 1 << 20;

/// Every space.
pub const SPACES: [Space; 3] = [Space::Device, Space::Pinned, Space::Managed];

/// Each destination space with each source space.
pub fn pairs_of_spaces() -> impl Iterator<Item = (Space, Space)> {
    SPACES
        .into_iter()
        .flat_map(|to| SPACES.map(|from| (to, from)))
}

/// `len` elements of random bits that depend on `seed` alone.
pub fn noise<T: Pod>(seed: usize, len: usize) -> Vec<T> {
    let mut elements = vec![T::zeroed(); len];
    fastrand::Rng::with_seed(seed as u64).fill(bytemuck::cast_slice_mut(&mut elements));
    elements
}

/// `0..len` in an order that depends on `seed` alone.
pub fn shuffled(seed: usize, len: usize) -> Vec<usize> {
    let mut indices: Vec<_> = (0..len).collect();
    fastrand::Rng::with_seed(seed as u64).shuffle(&mut indices);
    indices
}

/// One of `choices`.
pub fn pick<T: Copy, const N: usize>(rng: &mut fastrand::Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

/// A number from `least` to `most`, whose logarithm is uniform.
pub fn log_uniform(rng: &mut fastrand::Rng, least: usize, most: usize) -> usize {
    let ratio = (most + 1) as f64 / least as f64;
    ((least as f64 * ratio.powf(rng.f64())) as usize).min(most)
}
