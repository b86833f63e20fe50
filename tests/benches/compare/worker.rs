//! Runs cases in this process, and tells the supervisor their rows.

use anyhow::Result;
use cuda_copy::ErrorKind;
use serde::{Deserialize, Serialize};

use crate::args::Args;
use crate::bench::Bench;
use crate::cases::{self, Process};
use crate::explorer::Trial;
use crate::row::Row;
use crate::{GIB, MIB, machine};

/// Sets messages apart from what criterion prints.
const MARK: &str = "@compare ";

#[derive(Serialize, Deserialize)]
pub enum Message {
    Opened {
        card: String,
        cuda: u32,
    },
    NoGpu(String),
    Row(Box<Row>),
    /// The draws of one of the explorer's families.
    Trials(Vec<Trial>),
    /// A case has ended, well or not.
    Finished,
}

impl Message {
    pub fn send(self) {
        println!("{MARK}{}", serde_json::json!(self));
    }

    pub fn find(line: &str) -> Option<Self> {
        serde_json::from_str(line.split_once(MARK)?.1).ok()
    }
}

/// Returns early if the device has faulted, so that a new process takes the remaining cases.
pub fn run(args: &Args, names: &[String]) -> Result<()> {
    let mut cases = cases::all();
    cases.retain(|case| names.contains(&case.name));
    let process = cases.first().map_or(Process::Shared, |case| case.process);
    if let Process::Cores(count) = process {
        machine::restrict_cores(count)?;
    }
    let (device, sim) = match machine::open(args.smoke) {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            Message::NoGpu(error.to_string()).send();
            return Ok(());
        }
        other => other?,
    };
    let (card, cuda) = (device.name()?, device.platform().driver_version()?);
    Message::Opened { card, cuda }.send();

    let host_bytes = match process {
        _ if args.smoke => 4 * MIB,
        Process::Shared => GIB,
        _ => 512 * MIB,
    };
    let mut bench = Bench::new(&device, args, host_bytes)?;
    for case in cases {
        let fail = |error| Message::Row(Box::new(Row::failure(&case.name, error))).send();
        bench.case.clone_from(&case.name);
        for _ in 0..if args.smoke { 1 } else { case.rounds } {
            if let Err(error) = (case.run)(&bench) {
                fail(format!("{error:#}"));
                break;
            }
        }
        let faulted = bench.setup.synchronize().is_err();
        if let Some(sim) = &sim {
            sim.run_queued();
            sim.take_reports()
                .iter()
                .take(1)
                .for_each(|report| fail(report.to_string()));
        }
        Message::Finished.send();
        // The supervisor answers when it has saved the results, so that it is idle while we time.
        std::io::stdin().read_line(&mut String::new())?;
        if faulted {
            break;
        }
    }
    Ok(())
}
