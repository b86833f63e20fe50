//! PyTorch as a peer, in a process of its own.

use std::io::{BufRead, BufReader, ErrorKind, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};

use super::chosen::Chosen;
use crate::bench::Bench;
use crate::row::Figure;

pub struct PyTorch {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl PyTorch {
    /// `None` on the simulator, and where `python3` has no PyTorch with this call.
    pub fn start(b: &Bench) -> Result<Option<Self>> {
        if b.smoke {
            return Ok(None);
        }
        let mut command = Command::new("python3");
        command
            .args(["-u", "-c", include_str!("grouped_mm.py")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = match command.spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            outcome => outcome?,
        };
        let answers = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        let mut pytorch = Self { child, answers };
        Ok(pytorch.answers.next().transpose()?.map(|_ready| pytorch))
    }

    /// The time of a graph with `torch._grouped_mm` for each of these routed calls, which differ only in their ids.
    pub fn grouped_mm<'a>(&mut self, calls: impl Iterator<Item = &'a Chosen>) -> Result<Figure> {
        let calls = Vec::from_iter(calls);
        let draw = calls.first().context("no calls")?.draw;
        let question = serde_json::json!({
            "experts": draw.count,
            "n": draw.product.mnk[1],
            "k": draw.product.mnk[2],
            "transposed": draw.product.transposed[1],
            "layers": Vec::from_iter(calls.iter().map(|it| &it.lists[0])),
        });
        let mut input = self.child.stdin.as_ref().context("no pipe")?;
        input.write_all(format!("{question}\n").as_bytes())?;
        let answer = self.answers.next().context("the script has failed")??;
        Ok(Figure::seconds(serde_json::from_str(&answer)?))
    }
}

impl Drop for PyTorch {
    fn drop(&mut self) {
        // This closes the script's input, which ends it.
        _ = self.child.wait();
    }
}
