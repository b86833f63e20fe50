//! Spreads the tests over worker processes and prints the results.

use std::collections::HashSet;
use std::num::NonZero;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

use super::process::{Reply, Worker};
use super::settings::{Backend, Settings};
use super::worker::{PROBE, Verdict};
use super::{Kind, Test};

/// Processes take turns on a GPU, so more workers than this only slow each other down.
const MAX_GPU_WORKERS: usize = 3;

/// A test that takes longer is named, since time on a GPU is dear.
const SLOW: Duration = Duration::from_secs(3);

/// Covers the driver's start on a machine that has just booted.
const PROBE_TIME_LIMIT: Duration = Duration::from_secs(90);

struct Runner {
    settings: Settings,
    /// Whether to show the output of tests that pass, too.
    echo: bool,
    idle: Mutex<Vec<Worker>>,
    /// A huge test takes this exclusively and all the others share it: pinning many GiB stalls the
    /// driver for long enough to run out another worker's hold.
    turns: RwLock<()>,
}

pub(super) fn run(settings: Settings) -> Result<ExitCode> {
    let mut args = Arguments::from_args();
    let runner = Arc::new(Runner {
        settings,
        echo: args.nocapture || args.show_output,
        idle: Mutex::default(),
        turns: RwLock::default(),
    });

    if runner.settings.backend == Backend::Gpu && !args.list {
        runner
            .probe()
            .context("CUDA_TEST_BACKEND is `gpu`, but no GPU could be opened")?;
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        args.test_threads.get_or_insert(cores.min(MAX_GPU_WORKERS));
    }

    // Workers find a test by its name.
    let (tests, mut names) = (Test::all(), HashSet::new());
    if let Some(test) = tests.iter().find(|test| !names.insert(test.name())) {
        bail!("{} is registered twice", test.name());
    }

    let trials = tests.into_iter().map(|test| runner.trial(test));
    let conclusion = libtest_mimic::run(&args, trials.collect());

    let idle = std::mem::take(&mut *runner.idle.lock().unwrap());
    idle.into_iter().try_for_each(Worker::finish)?;
    Ok(conclusion.exit_code())
}

impl Runner {
    /// Opens the GPU in a first worker and prints its name.
    fn probe(&self) -> Result<()> {
        let mut worker = Worker::start()?;
        let Reply { verdict, output } = worker.ask(PROBE, PROBE_TIME_LIMIT)?;
        ensure!(verdict == Verdict::Passed, output);
        println!("{output}");
        self.idle.lock().unwrap().push(worker);
        Ok(())
    }

    fn trial(self: &Arc<Self>, test: &'static Test) -> Trial {
        let runs_here = test.kind.runs_on(self.settings.backend);
        let runner = Arc::clone(self);
        let body = move || {
            if !runs_here {
                return Ok(Completion::ignored_with("for the other back end"));
            }
            match runner.execute(test) {
                Ok(Reply { verdict, output }) => match verdict {
                    Verdict::Passed | Verdict::PassedAndSpent => Ok(Completion::Completed),
                    Verdict::Skipped(reason) => Ok(Completion::ignored_with(reason)),
                    Verdict::Failed => Err(Failed::from(output)),
                },
                Err(error) => Err(Failed::from(format!("{error:#}"))),
            }
        };
        Trial::ignorable_test(test.name(), body)
            .with_kind(test.kind.label())
            .with_ignored_flag(!runs_here)
    }

    fn execute(&self, test: &Test) -> Result<Reply> {
        let Settings { backend, timeout } = self.settings;
        let huge = test.kind == Kind::Huge;
        let _exclusive = huge.then(|| self.turns.write());
        let _shared = (!huge).then(|| self.turns.read());

        let warm = self.idle.lock().unwrap().pop();
        let mut worker = warm.map_or_else(Worker::start, Ok)?;
        let start = Instant::now();
        let reply = worker.ask(
            test.name(),
            timeout.unwrap_or(test.kind.time_limit(backend)),
        )?;
        if start.elapsed() > SLOW {
            println!("slow: {} took {:.1?}", test.name(), start.elapsed());
        }
        if self.echo && !reply.output.is_empty() {
            println!("---- {} ----\n{}", test.name(), reply.output);
        }

        // A worker whose test failed may be in any state, so it is dropped, which kills it.
        if !matches!(reply.verdict, Verdict::Failed | Verdict::PassedAndSpent) {
            self.idle.lock().unwrap().push(worker);
        }
        Ok(reply)
    }
}
