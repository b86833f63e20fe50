//! The indices of a draw of routed rows or indexed sums.

use std::ops::Range;

use fastrand::Rng;

use super::{Draw, Spacing};

/// How routed rows are spread over their matrices, or terms over their sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Skew {
    /// Each is as likely. One row of x goes to a matrix at most once, if there are enough.
    Uniform,
    /// The one of rank r is 1/r times as likely as the first.
    Zipf,
    /// Seven in eight get nothing.
    Few,
    /// One gets everything.
    One,
}

impl Skew {
    /// Every skew.
    pub const ALL: [Self; 4] = [Self::Uniform, Self::Zipf, Self::Few, Self::One];

    fn choose(self, rng: &mut Rng, among: usize) -> usize {
        match self {
            Self::Uniform => rng.usize(..among),
            Self::Zipf => crate::data::log_uniform(rng, 1, among) - 1,
            Self::Few => 8 * rng.usize(..among.div_ceil(8)),
            Self::One => among / 2,
        }
    }
}

/// What a draw's indices are like.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// The products of an inner batch, the fan-out, or the mean number of terms in a sum. Sums of one term have no ends.
    pub each: usize,
    /// The matrices of A, and of B, that the terms of indexed sums choose from.
    pub pool: usize,
    /// How evenly they are spread.
    pub skew: Skew,
}

impl Default for Choice {
    fn default() -> Self {
        Self {
            each: 1,
            pool: 1,
            skew: Skew::Uniform,
        }
    }
}

impl Draw {
    /// The ids of routed rows; or the left and the right indices of sums, and their ends if they have any.
    pub fn lists(&self) -> Vec<Vec<u32>> {
        let (Choice { each, pool, skew }, rng) =
            (self.choice, &mut Rng::with_seed(self.seed.into()));
        if self.spacing == Spacing::Routed {
            let (mut ids, is_top_k) = (Vec::new(), skew == Skew::Uniform && each <= self.count);
            while ids.len() < self.product.mnk[0] * each {
                let id = skew.choose(rng, self.count) as u32;
                if !is_top_k || !ids[ids.len() / each * each..].contains(&id) {
                    ids.push(id);
                }
            }
            return vec![ids];
        }
        let mut lists = Vec::from(
            [(); 2].map(|()| Vec::from_iter((0..self.count).map(|_| rng.u32(..pool as u32)))),
        );
        if each > 1 {
            let mut ends = vec![0; self.matrices(2)];
            (0..self.count).for_each(|_| ends[skew.choose(rng, self.matrices(2))] += 1);
            (1..ends.len()).for_each(|sum| ends[sum] += ends[sum - 1]);
            lists.push(ends);
        }
        lists
    }

    /// The number of matrices that get a routed row.
    pub fn chosen_matrices(&self) -> usize {
        let mut is_chosen = vec![false; self.count];
        self.lists()[0]
            .iter()
            .for_each(|&id| is_chosen[id as usize] = true);
        is_chosen.into_iter().filter(|&it| it).count()
    }
}

/// The terms of a sum, in such [`lists`](Draw::lists) of indices.
pub fn terms_of(lists: &[Vec<u32>], sum: usize) -> Range<usize> {
    let start = |sum: usize| match lists.get(2) {
        Some(ends) if sum > 0 => ends[sum - 1] as usize,
        _ => sum,
    };
    start(sum)..start(sum + 1)
}
