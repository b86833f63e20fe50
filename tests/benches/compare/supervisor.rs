//! Starts the workers, collects their rows, and prints and saves the table.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use crate::args::Args;
use crate::cases::{self, Case};
use crate::explorer::{self, Trial};
use crate::row::{self, Row};
use crate::worker::Message;
use crate::{machine, targets};

/// A worker that prints nothing for this long has hung. Criterion prints for every contender.
const PATIENCE: Duration = Duration::from_secs(60);

struct Results<'a> {
    args: &'a Args,
    cases: &'a [Case],
    /// Where they are saved. A smoke test saves them only if asked to.
    path: Option<PathBuf>,
    /// The card and its host, once a worker has opened the device.
    machine: Option<String>,
    no_gpu: Option<String>,
    /// Those of every round, with no verdicts but errors.
    rows: Vec<Row>,
    trials: Vec<Trial>,
    /// The seconds that each finished case took, with the start of its process if it was the first there.
    seconds: Vec<f64>,
    start: Instant,
}

impl Results<'_> {
    /// The rows so far: one for all rounds of each, judged against the targets.
    fn judged(&self) -> Vec<Row> {
        let mut rows = row::medians(self.rows.clone());
        // Calls that are given by name have no quantiles.
        let asked = &self.args.exploration;
        let is_drawn = asked.calls.is_empty() && asked.transfers.is_empty();
        if is_drawn {
            rows.extend(explorer::pooled_products(&self.trials));
        }
        targets::judge(&mut rows);
        if is_drawn {
            let absent = targets::absent(&rows, self.cases, self.args.smoke);
            rows.extend(absent);
        }
        rows
    }

    /// Notes that the next case has ended. Saving now lets the results outlive a run that is killed.
    fn finish_case(&mut self) -> Result<()> {
        let (name, total) = (
            &self.cases[self.seconds.len()].name,
            self.start.elapsed().as_secs_f64(),
        );
        let seconds = total - self.seconds.iter().sum::<f64>();
        eprintln!("{name:<28}{seconds:>6.1} s, {total:>4.0} s in all");
        self.seconds.push(seconds);
        self.save()
    }

    fn save(&self) -> Result<()> {
        let Some(path) = &self.path else {
            return Ok(());
        };
        let names = Vec::from_iter(self.cases.iter().map(|it| &it.name));
        let json = serde_json::json!({
            "machine": self.machine,
            "seeds": self.args.exploration.seeds,
            "seconds": Vec::from_iter(names.iter().zip(&self.seconds)),
            "unfinished": names[self.seconds.len()..],
            "rows": self.judged(),
            "draws": self.trials,
        });
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(path, format!("{json}\n")))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut cases = cases::all();
    let matches = |case: &Case, filter: &String| case.path().contains(filter);
    for filter in &args.filters {
        let known = cases.iter().any(|case| matches(case, filter));
        ensure!(known, "no case has `{filter}` in its name: see --list");
    }
    cases.retain(|case| {
        args.filters.is_empty() || args.filters.iter().any(|filter| matches(case, filter))
    });

    let path = match &args.json {
        Some(path) => Some(std::path::absolute(path)?),
        None if args.smoke => None,
        None => Some(env::current_exe()?.with_file_name("compare.json")),
    };
    let mut results = Results {
        args,
        cases: &cases,
        path,
        machine: None,
        no_gpu: None,
        rows: Vec::new(),
        trials: Vec::new(),
        seconds: Vec::new(),
        start: Instant::now(),
    };
    for group in cases.chunk_by(|a, b| a.process == b.process) {
        let mut pending: VecDeque<_> = group.iter().map(|case| case.name.as_str()).collect();
        while !pending.is_empty() {
            if let Some(failure) = run_worker(group[0].process, &mut pending, &mut results)? {
                ensure!(
                    results.machine.is_some(),
                    "cannot start on the GPU: {failure}"
                );
                if let Some(case) = pending.pop_front() {
                    results.rows.push(Row::failure(case, failure));
                    results.finish_case()?;
                }
            }
            if let Some(reason) = &results.no_gpu {
                println!("There is no GPU to time, so nothing was run: {reason}");
                return Ok(ExitCode::SUCCESS);
            }
        }
    }

    let rows = results.judged();
    let count = |verdict| rows.iter().filter(|row| row.verdict == verdict).count();
    let errors = count("ERROR");
    if args.smoke {
        print!("{}", row::errors(&rows));
        println!(
            "{} cases checked on the simulator, {errors} errors",
            cases.len()
        );
    } else {
        let machine = results
            .machine
            .as_ref()
            .context("no worker opened the GPU")?;
        println!("{}", explorer::findings(&results.trials)?);
        print!("{machine}\n{}", row::table(&row::summary(&rows)));
        println!(
            "\n{} ok, {} missed, {} not measured, {errors} errors, in {} s",
            count("ok"),
            count("MISS"),
            count("ABSENT"),
            results.start.elapsed().as_secs()
        );
    }
    if let Some(path) = &results.path {
        println!("saved as {}", path.display());
    }
    Ok(ExitCode::from(u8::from(errors > 0)))
}

/// Runs one worker, taking the cases that it finishes from `pending`. Says how it failed, if it did.
fn run_worker(
    process: cases::Process,
    pending: &mut VecDeque<&str>,
    results: &mut Results,
) -> Result<Option<String>> {
    let scratch = tempfile::tempdir()?;
    let (reader, writer) = std::io::pipe()?;
    let mut worker = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .args(["--run-cases", &pending.make_contiguous().join(",")])
        .env("CRITERION_HOME", scratch.path())
        .envs(
            (process == cases::Process::ManyConnections)
                .then_some(("CUDA_DEVICE_MAX_CONNECTIONS", "32")),
        )
        .stdin(Stdio::piped())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
    let mut answers = worker.stdin.take().context("no pipe")?;
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        BufReader::new(reader)
            .lines()
            .map_while(Result::ok)
            .try_for_each(|line| sender.send(line))
    });

    let mut last_words = VecDeque::new();
    loop {
        let line = match lines.recv_timeout(PATIENCE) {
            Ok(line) => line,
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {
                worker.kill()?;
                last_words.push_back(format!("hung for {PATIENCE:?}"));
                break;
            }
        };
        match Message::find(&line) {
            Some(Message::Opened { card, cuda }) => {
                results
                    .machine
                    .get_or_insert_with(|| machine::describe(&card, cuda));
            }
            Some(Message::NoGpu(reason)) => results.no_gpu = Some(reason),
            Some(Message::Row(row)) => results.rows.push(*row),
            Some(Message::Trials(trials)) => results.trials.extend(trials),
            Some(Message::Finished) => {
                pending.pop_front();
                last_words.clear();
                results.finish_case()?;
                // A worker that has died shows in its exit status.
                _ = answers.write_all(b"\n");
            }
            None if line.trim().is_empty() => {}
            None => {
                last_words.push_back(line);
                last_words.drain(..last_words.len().saturating_sub(3));
            }
        }
    }
    let status = worker.wait()?;
    let last_words = last_words.make_contiguous().join(" | ");
    Ok((!status.success()).then(|| format!("{status}: {last_words}")))
}
