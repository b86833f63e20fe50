//! A worker process as the runner sees it: nothing here waits without a time limit.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::worker::{FLAG, Verdict};

/// How long a process may take to go away. The driver unpins its memory meanwhile.
const EXIT_TIME_LIMIT: Duration = Duration::from_secs(30);

/// A running worker. Dropping it kills the process.
pub(super) struct Worker {
    child: Child,
    /// Its stdout and stderr, interleaved as they were written.
    lines: Receiver<String>,
}

/// How a test ended, and what it printed.
pub(super) struct Reply {
    pub verdict: Verdict,
    pub output: String,
}

impl Worker {
    pub fn start() -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let child = Command::new(std::env::current_exe()?)
            .arg(FLAG)
            // Streams that share a hardware queue block each other when one of them is held.
            .env("CUDA_DEVICE_MAX_CONNECTIONS", "32")
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()
            .context("cannot start a worker process")?;

        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(reader)
                .split(b'\n')
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self { child, lines })
    }

    /// Runs one test. Fails, with the test's output, if the process dies or takes too long.
    pub fn ask(&mut self, test: &str, limit: Duration) -> Result<Reply> {
        let stdin = self.child.stdin.as_mut().expect("open until `finish`");
        // If the worker is gone, the loop below finds that out and has its last words.
        let _ = writeln!(stdin, "{test}");

        let start = Instant::now();
        let mut output = String::new();
        loop {
            let trouble = match self
                .lines
                .recv_timeout(limit.saturating_sub(start.elapsed()))
            {
                Ok(line) => {
                    if let Some(verdict) = Verdict::parse(&line) {
                        let output = output.trim().to_owned();
                        return Ok(Reply { verdict, output });
                    }
                    output.extend([&line, "\n"]);
                    if start.elapsed() < limit {
                        continue;
                    }
                    overdue(limit)
                }
                Err(RecvTimeoutError::Timeout) => overdue(limit),
                Err(RecvTimeoutError::Disconnected) => {
                    format!("the test's process died ({})", describe(self.wait()))
                }
            };
            bail!("{output}{trouble}");
        }
    }

    /// Lets the worker return from `main`, and fails unless it exits cleanly.
    pub fn finish(mut self) -> Result<()> {
        drop(self.child.stdin.take());
        let status = self.wait();
        if status.is_some_and(|status| status.success()) {
            return Ok(());
        }
        let lines = std::iter::from_fn(|| self.lines.recv_timeout(Duration::from_secs(1)).ok());
        let output: String = lines.take(1000).map(|line| line + "\n").collect();
        bail!(
            "{output}a worker did not exit cleanly after its tests ({})",
            describe(status)
        )
    }

    fn wait(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if start.elapsed() < EXIT_TIME_LIMIT => {
                    thread::sleep(Duration::from_millis(5));
                }
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            self.wait();
        }
    }
}

fn overdue(limit: Duration) -> String {
    format!("the test was killed after {limit:?}; CUDA_TEST_TIMEOUT sets another limit, in seconds")
}

fn describe(status: Option<ExitStatus>) -> String {
    status.map_or_else(|| "it hangs".to_owned(), |status| status.to_string())
}
