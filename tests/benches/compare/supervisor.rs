//! Starts the workers, collects their rows, and prints and saves the table.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};

use crate::args::Args;
use crate::cases::{self, Case};
use crate::explorer::{self, Trial};
use crate::machine;
use crate::row::{self, Row};
use crate::worker::Message;

/// A worker that prints nothing for this long has hung. Criterion prints for every contender.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Results {
    /// The card and the CUDA version, once a worker has opened the device.
    device: Option<(String, u32)>,
    no_gpu: Option<String>,
    rows: Vec<Row>,
    trials: Vec<Trial>,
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

    let (start, mut results) = (Instant::now(), Results::default());
    for group in cases.chunk_by(|a, b| a.process == b.process) {
        let mut pending: VecDeque<_> = group.iter().map(|case| case.name.as_str()).collect();
        while !pending.is_empty() {
            if let Some(failure) = run_worker(group[0].process, &mut pending, &mut results)? {
                ensure!(
                    results.device.is_some(),
                    "cannot start on the GPU: {failure}"
                );
                results
                    .rows
                    .extend(pending.pop_front().map(|case| Row::failure(case, failure)));
            }
            if let Some(reason) = &results.no_gpu {
                println!("There is no GPU to time, so nothing was run: {reason}");
                return Ok(ExitCode::SUCCESS);
            }
        }
    }

    results.rows = row::medians(results.rows);
    let count = |verdict| {
        results
            .rows
            .iter()
            .filter(|row| row.verdict == verdict)
            .count()
    };
    let errors = count("ERROR");
    if args.smoke {
        print!("{}", row::errors(&results.rows));
        println!(
            "{} cases checked on the simulator, {errors} errors",
            cases.len()
        );
    } else {
        let (card, cuda) = results
            .device
            .as_ref()
            .context("no worker opened the GPU")?;
        let machine = machine::describe(card, *cuda);
        print!("\n{machine}\n{}", row::table(&row::summary(&results.rows)));
        println!("{}", explorer::findings(&results.trials)?);
        let seconds = start.elapsed().as_secs();
        println!(
            "{} ok, {} missed, {errors} errors, in {seconds} s",
            count("ok"),
            count("MISS")
        );
        save(args, &machine, &results)?;
    }
    Ok(ExitCode::from(u8::from(errors > 0)))
}

fn save(args: &Args, machine: &str, Results { rows, trials, .. }: &Results) -> Result<()> {
    let path = match &args.json {
        Some(path) => std::path::absolute(path)?,
        None => env::current_exe()?.with_file_name("compare.json"),
    };
    let table: Vec<_> = row::summary(rows).iter().map(Row::cells).collect();
    let json = serde_json::json!({
        "machine": machine, "headings": row::HEADINGS, "table": table, "rows": rows,
        "draws": trials,
    });
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(&path, format!("{json}\n")))
        .with_context(|| format!("cannot write {}", path.display()))?;
    println!("saved as {}", path.display());
    Ok(())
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
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .spawn()?;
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
            Some(Message::Opened { card, cuda }) => results.device = Some((card, cuda)),
            Some(Message::NoGpu(reason)) => results.no_gpu = Some(reason),
            Some(Message::Row(row)) => results.rows.push(*row),
            Some(Message::Trials(trials)) => results.trials.extend(trials),
            Some(Message::Finished) => {
                pending.pop_front();
                last_words.clear();
                eprint!(".");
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
