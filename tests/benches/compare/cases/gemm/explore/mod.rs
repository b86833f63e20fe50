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
use crate::row::Row;

/// The least shares of the limit for a family's median, 5th percentile and worst draw.
fn targets(family: Family) -> Option<[Option<f64>; 3]> {
    let [median, low] = match family {
        Family::Small => [0.85, 0.6],
        Family::Medium | Family::Long | Family::Complex => [0.7, 0.4],
        Family::Tall => [0.75, 0.5],
        Family::Experts => [0.55, 0.25],
        Family::Listed => [0.38, 0.22],
        Family::Levels => return Some([Some(0.85), None, None]),
        _ => return None,
    };
    Some([median, low, 0.15].map(Some))
}

/// The same for each of [`NAMED`].
const NAMED_TARGETS: [Option<f64>; NAMED.len()] = [
    None,
    None,
    None,
    None,
    None,
    None,
    Some(0.8),
    Some(0.8),
    Some(0.4),
    Some(0.6),
];

fn own_row(trial: &Trial) -> Row {
    let named = NAMED.iter().position(|&line| line == trial.line);
    trial.own_row(named.and_then(|it| NAMED_TARGETS[it]))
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
        _ if targets(family).is_some() => 400,
        _ => 100,
    };
    let bytes = b.scale(FULL_BYTES, 8 * KIB);
    Vec::from_iter((0..count).map(|index| family.draw(asked.seed, index, bytes)))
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
        true => Vec::from_iter(trials.iter().map(own_row)),
        // A family that was cut short has no figures.
        false if outcome.is_err() => Vec::new(),
        false => explorer::quantiles(&b.case, &trials, targets(family).unwrap_or_default()),
    };
    rows.extend(explorer::slower_than("cuBLAS", &trials));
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

    /// A family with no targets of its own gets 40 ns more for each listed product.
    fn limit(&self, draw: &Draw) -> f64 {
        let is_plain = draw.family == Family::Named || targets(draw.family).is_some();
        let listed = if draw.spacing.is_listed() && !is_plain {
            draw.count
        } else {
            0
        };
        self.rates.limit(draw) + 40e-9 * listed as f64
    }
}
