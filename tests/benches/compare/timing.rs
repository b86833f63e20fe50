//! Has criterion sample a step, and keeps the samples.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;
use criterion::{Criterion, SamplingMode};

use crate::row::Figure;

const SAMPLES: usize = 10;
const WARM_UP: Duration = Duration::from_millis(20);
const MEASUREMENT: Duration = Duration::from_millis(60);

pub struct Timer {
    /// Whether one call is all that a step gets.
    once: bool,
    turns: Cell<usize>,
}

impl Timer {
    pub fn new(once: bool) -> Self {
        Self {
            once,
            turns: Cell::new(0),
        }
    }

    /// A number that no step has had, by which it rotates its inputs.
    pub fn next_turn(&self) -> usize {
        self.turns.replace(self.turns.get() + 1)
    }

    /// The time of one call of `step`. What it returns is dropped off the clock.
    pub fn sample<O>(&self, mut step: impl FnMut(usize) -> Result<O>) -> Result<Figure> {
        self.drive(&mut |calls| {
            (0..calls).try_fold(Duration::ZERO, |total, _| {
                let (turn, start) = (self.next_turn(), Instant::now());
                let _output = step(turn)?;
                Ok(total + start.elapsed())
            })
        })
    }

    fn drive(&self, run: &mut dyn FnMut(u64) -> Result<Duration>) -> Result<Figure> {
        // First-use costs would otherwise take up the whole warm-up.
        let first = run(1)?;
        if self.once {
            return Ok(Figure::seconds(vec![first.as_secs_f64()]));
        }
        let (mut samples, mut failure) = (Vec::new(), None);
        let mut criterion = Criterion::default()
            .without_plots()
            .sample_size(SAMPLES)
            .warm_up_time(WARM_UP)
            .measurement_time(MEASUREMENT)
            .nresamples(1001);
        let mut group = criterion.benchmark_group("turn");
        group.sampling_mode(SamplingMode::Flat);
        group.bench_function(self.next_turn().to_string(), |bencher| {
            bencher.iter_custom(|calls| {
                if failure.is_none() {
                    match run(calls) {
                        Ok(time) => {
                            samples.push(time.as_secs_f64() / calls as f64);
                            return time;
                        }
                        Err(error) => failure = Some(error),
                    }
                }
                // Criterion cannot be stopped. Its warm-up ends by the clock, and it skips the
                // analysis of a zero.
                std::thread::sleep(WARM_UP);
                Duration::ZERO
            });
        });
        group.finish();
        match failure {
            Some(error) => Err(error),
            // The earlier ones are the warm-up.
            None => Ok(Figure::seconds(samples.split_off(samples.len() - SAMPLES))),
        }
    }
}
