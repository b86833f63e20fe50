//! The inside of a worker process: it reads test names and answers each with a verdict.

use std::process::ExitCode;
use std::{fmt, thread};

use anyhow::{Context, Result};

use super::settings::{Backend, Settings};
use super::{Test, gpu, sim};

/// The first argument of a worker.
pub(super) const FLAG: &str = "--worker";

/// In place of a test's name, asks the worker to open the GPU and say what it is.
pub(super) const PROBE: &str = "<probe>";

/// Opens the line that ends a test's output.
const MARK: &str = "#worker verdict: ";

/// As much as a main thread usually has.
const STACK_BYTES: usize = 8 << 20;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Passed,
    /// The test passed, and killed the context on purpose.
    PassedAndSpent,
    Failed,
    Skipped(String),
}

impl Verdict {
    /// Reads back a line that `Display` wrote.
    pub fn parse(line: &str) -> Option<Self> {
        Some(match line.strip_prefix(MARK)? {
            "passed" => Self::Passed,
            "spent" => Self::PassedAndSpent,
            other => match other.strip_prefix("skipped: ") {
                Some(reason) => Self::Skipped(reason.to_owned()),
                None => Self::Failed,
            },
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Passed => write!(f, "{MARK}passed"),
            Self::PassedAndSpent => write!(f, "{MARK}spent"),
            Self::Failed => write!(f, "{MARK}failed"),
            Self::Skipped(reason) => write!(f, "{MARK}skipped: {}", reason.replace('\n', " ")),
        }
    }
}

#[derive(Debug)]
struct Skip(String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a test returns when this machine cannot run it, so that it is reported as ignored:
/// `return skip("needs two devices")`.
pub fn skip<T>(reason: impl Into<String>) -> Result<T> {
    Err(anyhow::Error::msg(Skip(reason.into())))
}

/// Runs the test called `only`, or else each test named on stdin.
pub(super) fn serve(settings: &Settings, only: Option<String>) -> Result<ExitCode> {
    if let Some(name) = only {
        let failed = answer(settings, &name)? == Verdict::Failed;
        return Ok(ExitCode::from(u8::from(failed)));
    }
    for name in std::io::stdin().lines() {
        answer(settings, &name?)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn answer(settings: &Settings, name: &str) -> Result<Verdict> {
    // A new thread has no current context, whatever the test before left behind.
    let builder = thread::Builder::new()
        .name(name.to_owned())
        .stack_size(STACK_BYTES);
    let joined = thread::scope(|scope| {
        let thread = builder.spawn_scoped(scope, || run(settings, name));
        thread.map(|thread| thread.join())
    })?;
    let verdict = match joined {
        Ok(Ok(verdict)) => verdict,
        Ok(Err(error)) => match error.downcast::<Skip>() {
            Ok(Skip(reason)) => Verdict::Skipped(reason),
            Err(error) => {
                println!("{error:?}");
                Verdict::Failed
            }
        },
        // The panic hook has printed the message.
        Err(_) => Verdict::Failed,
    };
    println!("\n{verdict}");
    Ok(verdict)
}

fn run(settings: &Settings, name: &str) -> Result<Verdict> {
    if name == PROBE {
        println!("{}", gpu::describe()?);
        return Ok(Verdict::Passed);
    }
    let test = Test::all().into_iter().find(|test| test.name() == name);
    let test = test.with_context(|| format!("no test is called `{name}`: see --list"))?;
    match settings.backend {
        backend if !test.kind.runs_on(backend) => skip("for the other back end"),
        Backend::Sim => sim::run(test).map(|()| Verdict::Passed),
        Backend::Gpu => gpu::run(test),
    }
}
