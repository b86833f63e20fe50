//! A device's bounded cache of the algorithms that cuBLASLt has chosen.

use std::sync::Mutex;

use cuda_rt::cublas::Algorithm;
use rustc_hash::FxHashMap;

use super::Problem;
use crate::Result;
use crate::support::lock;

/// The entries in a generation. One that is not used while two fill up is forgotten.
const GENERATION: usize = 1024;

/// The newer generation, and the older.
#[derive(Default)]
pub(super) struct Algorithms(Mutex<[FxHashMap<Problem, Algorithm>; 2]>);

impl Algorithms {
    pub(super) fn get_or_choose(
        &self,
        problem: &Problem,
        choose: impl FnOnce() -> Result<Algorithm>,
    ) -> Result<Algorithm> {
        let older = {
            let [newer, older] = &mut *lock(&self.0);
            if let Some(&known) = newer.get(problem) {
                return Ok(known);
            }
            older.remove(problem)
        };
        crate::support::event!(DEBUG, mnk = ?problem.sizes.mnk, alignments = ?problem.alignments, is_new = older.is_none(), "route of a product through cuBLASLt");
        let algorithm = older.map_or_else(choose, Ok)?;
        let [newer, older] = &mut *lock(&self.0);
        if newer.len() >= GENERATION {
            *older = std::mem::take(newer);
        }
        newer.insert(*problem, algorithm);
        Ok(algorithm)
    }
}
