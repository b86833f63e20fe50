//! The explorer's products: each family's draws, checked and timed against the card's limit and cuBLAS.

mod contest;
mod limit;
mod placement;

use anyhow::Result;
use cuda_copy::{Complex, Queue, QueueOptions, bf16, f16};
use cuda_copy_tests::draws::{Draw, FULL_BYTES, Family, NAMED, Type};

use self::contest::Arena;
use self::limit::Rates;
pub use self::limit::copy_rate;
use super::operands::Number;
use crate::KIB;
use crate::bench::Bench;
use crate::explorer::{self, Failures, Trial};

/// Whether a family gets the most draws, and no allowance for its lists.
fn is_main(family: Family) -> bool {
    use Family::*;
    matches!(
        family,
        Small | Medium | Long | Tall | Experts | Listed | Complex | Levels
    )
}

/// The calls that the command line gives, or else those that its seed draws.
fn draws(b: &Bench, family: Family) -> Vec<Draw> {
    let asked = b.exploration;
    if !asked.calls.is_empty() {
        return Vec::from_iter(asked.calls.iter().copied().filter(|it| it.family == family));
    }
    let count = match (family, asked.draws) {
        (Family::Named, _) => NAMED.len() as u32,
        (_, Some(count)) => count,
        _ if b.smoke => 8,
        (Family::Routed | Family::Skewed | Family::Indexed | Family::ComplexOthers, _) => 200,
        _ if is_main(family) => 400,
        _ => 100,
    };
    let bytes = b.scale(FULL_BYTES, 8 * KIB);
    Vec::from_iter((0..count).map(|index| family.draw(asked.seeds[0], index, bytes)))
}

pub fn explore(b: &Bench, family: Family) -> Result<()> {
    let draws = draws(b, family);
    if draws.is_empty() {
        return Ok(());
    }
    let mut run = Run {
        b,
        queue: b.queue(QueueOptions::default())?,
        rates: Rates::of_this_process(b)?,
        trials: Vec::new(),
        failures: Failures::default(),
    };
    let outcome = Type::ALL.into_iter().try_for_each(|element| {
        let draws = Vec::from_iter(draws.iter().copied().filter(|it| it.element == element));
        match element {
            _ if draws.is_empty() => Ok(()),
            Type::F16 => run.try_all::<f16>(&draws),
            Type::Bf16 => run.try_all::<bf16>(&draws),
            Type::F32 => run.try_all::<f32>(&draws),
            Type::F64 => run.try_all::<f64>(&draws),
            Type::C64 => run.try_all::<Complex<f32>>(&draws),
            Type::C128 => run.try_all::<Complex<f64>>(&draws),
        }
    });

    let trials = run.trials;
    let mut rows = match family == Family::Named || !b.exploration.calls.is_empty() {
        true => Vec::from_iter(trials.iter().map(Trial::own_row)),
        // A family that was cut short has no figures.
        false if outcome.is_err() => Vec::new(),
        false => explorer::quantiles(&b.case, &trials),
    };
    rows.extend(explorer::slower_than_cublas(&b.case, &trials));
    explorer::report(rows, trials);
    outcome
}

struct Run<'a> {
    b: &'a Bench<'a>,
    queue: Queue,
    rates: &'static Rates,
    trials: Vec<Trial>,
    failures: Failures,
}

impl Run<'_> {
    /// Tries draws of one type, on the same three buffers.
    fn try_all<T: Number>(&mut self, draws: &[Draw]) -> Result<()> {
        let (b, mut arena) = (self.b, Arena::<T>::new(self.b, draws)?);
        for draw in draws {
            // The supervisor sees that the worker lives, and quotes this if it dies.
            println!("{draw}");
            let timed = arena
                .contest(b, &self.queue, draw)
                .and_then(|(ours, peer)| match draw.spacing.has_levels() {
                    // Their limit is the flat batch.
                    true => Ok((arena.beside_flat(&self.queue, draw)?, peer)),
                    false => Ok(((ours, self.limit(draw)), peer)),
                });
            match timed {
                Ok(((ours, limit), peer)) => self.trials.push(Trial {
                    case: b.case.clone(),
                    line: draw.to_string(),
                    ours,
                    limit,
                    peer: peer.as_ref().ok().copied(),
                    no_peer: peer.err(),
                }),
                Err(error) => self.failures.add(&b.case, &self.queue, draw, error)?,
            }
        }
        Ok(())
    }

    /// Outside the main families and the named calls, the limit has 40 ns more for each listed product.
    fn limit(&self, draw: &Draw) -> f64 {
        let is_plain = draw.family == Family::Named || is_main(draw.family);
        let listed = if draw.spacing.is_listed() && !is_plain {
            draw.count
        } else {
            0
        };
        self.rates.limit(draw) + 40e-9 * listed as f64
    }
}
