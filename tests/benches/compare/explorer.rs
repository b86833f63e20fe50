//! The explorer's part that knows nothing of the calls: timing a draw beside its peer, and summing up a family.

use std::fmt::{Display, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cuda_copy::Queue;
use cuda_copy_tests::draws::Family;
use serde::{Deserialize, Serialize};

use crate::row::{Figure, Row};
use crate::worker::Message;

/// What any call may take, in seconds.
pub const LATENCY: f64 = 10e-6;

/// A family goes on after a draw that fails, up to this many.
const MOST_FAILURES: usize = 8;

/// The calls of each side that are timed for a draw, however long they take.
const TIMINGS: usize = 7;

/// The draws that stand for a family, with their percentiles.
pub const QUANTILES: [(&str, usize); 3] = [("median", 50), ("5th percentile", 5), ("worst", 0)];

/// The worst draws that are listed for a family, and the most that are listed as slower than their peer.
const WORST_LISTED: usize = 5;
const SLOWER_LISTED: usize = 10;

/// One draw, and its times in seconds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    pub case: String,
    /// What `--call` takes to run it again.
    pub line: String,
    pub ours: f64,
    pub limit: f64,
    pub peer: Option<f64>,
    /// Why the peer has no time.
    pub no_peer: Option<String>,
}

impl Trial {
    /// Our speed, as a share of the limit.
    fn share(&self) -> f64 {
        self.limit / self.ours
    }

    /// Our time over the most that the peer's allows.
    fn excess(&self) -> f64 {
        self.peer
            .map_or(0.0, |peer| self.ours / (1.15 * peer + 5e-6))
    }

    fn is_slower(&self) -> bool {
        self.excess() > 1.0
    }

    /// A row for a call that was asked for by name.
    pub fn own_row(&self) -> Row {
        let (_family, call) = self.line.split_once(' ').unwrap_or_default();
        self.row(format!("{} {call}", self.case))
    }

    /// A row that compares it with its limit.
    fn row(&self, case: String) -> Row {
        Row {
            case,
            ours: Some(Figure::seconds(vec![self.ours])),
            peer_name: "the limit".into(),
            peer: Some(Figure::seconds(vec![self.limit])),
            ratio: Some(self.share()),
            ..Row::default()
        }
    }
}

/// Who makes a call.
#[derive(Clone, Copy)]
pub enum Side {
    Ours,
    Peer,
}

/// Our median time and the peer's, if there is one. The sides take turns, and both must be warm.
pub fn alternate(
    has_peer: bool,
    mut time: impl FnMut(Side) -> Result<f64>,
) -> Result<(f64, Option<f64>)> {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..TIMINGS {
        ours.push(time(Side::Ours)?);
        if has_peer {
            theirs.push(time(Side::Peer)?);
        }
    }
    let median = |times| Figure::seconds(times).value;
    Ok((median(ours), has_peer.then(|| median(theirs))))
}

/// The median time of `step`, after a first call.
pub fn seconds(mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    step()?;
    let time = |_| {
        let start = Instant::now();
        step()?;
        Ok(start.elapsed().as_secs_f64())
    };
    Ok(alternate(false, time)?.0)
}

/// The draws of a case that have failed.
#[derive(Default)]
pub struct Failures(usize);

impl Failures {
    /// Reports one. Fails if the case cannot go on.
    pub fn add(
        &mut self,
        case: &str,
        queue: &Queue,
        draw: impl Display,
        error: anyhow::Error,
    ) -> Result<()> {
        let error = format!("--call '{draw}': {error:#}");
        Message::Row(Box::new(Row::failure(case, error))).send();
        queue.synchronize().context("the device has faulted")?;
        self.0 += 1;
        ensure!(self.0 < MOST_FAILURES, "too many draws failed");
        Ok(())
    }
}

/// Sends a case's rows, and its draws.
pub fn report(rows: Vec<Row>, trials: Vec<Trial>) {
    rows.into_iter()
        .for_each(|row| Message::Row(Box::new(row)).send());
    Message::Trials(trials).send();
}

fn worst_first(trials: &[Trial]) -> Vec<&Trial> {
    let mut sorted = Vec::from_iter(trials);
    sorted.sort_by(|a, b| a.share().total_cmp(&b.share()));
    sorted
}

/// The rows of a family's median, 5th percentile and worst draw, and of the number of its draws.
pub fn quantiles(case: &str, trials: &[Trial]) -> Vec<Row> {
    let sorted = worst_first(trials);
    let row = |(name, percent): (&str, usize)| {
        let rank = (sorted.len() * percent).div_ceil(100).saturating_sub(1);
        Some(sorted.get(rank)?.row(format!("{case} {name}")))
    };
    let count = trials.len();
    let draws = Row::plain(format!("{case} draws"), count as f64, count.to_string());
    QUANTILES
        .into_iter()
        .filter_map(row)
        .chain([draws])
        .collect()
}

/// The row that counts the draws which took longer than 1.15 times cuBLAS plus 5 µs, if it ran any of them.
pub fn slower_than_cublas(case: &str, trials: &[Trial]) -> Option<Row> {
    let slower = trials.iter().filter(|it| it.is_slower()).count();
    let compared = trials.iter().filter(|it| it.peer.is_some()).count();
    let (case, text) = (
        format!("{case} slower than cuBLAS"),
        format!("{slower} of {compared}"),
    );
    (compared > 0).then(|| Row::plain(case, slower as f64, text))
}

/// The rows for all random products whose limit is the card's, if several families have run.
pub fn pooled_products(trials: &[Trial]) -> Vec<Row> {
    const CASE: &str = "explore-products";
    let families = Family::ALL
        .into_iter()
        .filter(|it| !matches!(it, Family::Named | Family::Levels));
    let cases = Vec::from_iter(families.map(|it| format!("explore-{it}")));
    let pool = Vec::from_iter(trials.iter().filter(|it| cases.contains(&it.case)).cloned());
    if pool.iter().all(|it| it.case == pool[0].case) {
        return Vec::new();
    }
    let mut rows = quantiles(CASE, &pool);
    rows.extend(slower_than_cublas(CASE, &pool));
    rows
}

/// Each family's worst draws and those slower than their peer, with the options that rerun them.
pub fn findings(trials: &[Trial]) -> Result<String> {
    let mut text = String::new();
    for family in trials.chunk_by(|a, b| a.case == b.case) {
        let mut worst = worst_first(family);
        let mut slower = Vec::from_iter(family.iter().filter(|it| it.is_slower()));
        slower.sort_by(|a, b| b.excess().total_cmp(&a.excess()));
        worst.truncate(WORST_LISTED);
        slower.truncate(SLOWER_LISTED);
        writeln!(
            text,
            "\n{:<16} share   ours µs  limit µs   peer µs",
            family[0].case
        )?;
        for (label, list) in [("worst", worst), ("slower", slower)] {
            for trial in list {
                let micros = |seconds: f64| format!("{:.1}", seconds * 1e6);
                let (ours, limit) = (micros(trial.ours), micros(trial.limit));
                let peer = trial.peer.map_or("none".into(), micros);
                let (share, line) = (trial.share(), &trial.line);
                writeln!(
                    text,
                    "  {label:<14} {share:.3} {ours:>9} {limit:>9} {peer:>9}  --call '{line}'"
                )?;
            }
        }
    }
    Ok(text)
}
