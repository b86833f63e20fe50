//! What a whole process pays: to start, to sit idle, and to keep going.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cuda_copy::{Queue, Space};

use crate::bench::Bench;
use crate::peers::Cudarc;
use crate::row::Figure;
use crate::{KIB, MIB, machine};

/// The whole of a new process: uploads 1 MiB, prints a line when it has arrived, and checks it.
pub fn first_upload(library: &str, smoke: bool) -> Result<()> {
    let mut data = vec![0; MIB];
    fastrand::fill(&mut data);
    let found = if library == "cudarc" {
        let Cudarc { stream } = Cudarc::open()?;
        let slice = stream.clone_htod(&data)?;
        stream.synchronize()?;
        println!("arrived");
        stream.clone_dtoh(&slice)?
    } else {
        let (device, _sim) = machine::open(smoke)?;
        let queue = Queue::new(&device)?;
        let buffer = queue.upload(&data)?;
        queue.synchronize()?;
        println!("arrived");
        queue.to_vec(&buffer)?
    };
    ensure!(found == data, "wrong result");
    Ok(())
}

/// From starting a process to its first finished upload. Criterion's ten samples would take too long.
pub fn start(b: &Bench) -> Result<()> {
    let once = |library| {
        let start = Instant::now();
        let mut child = Command::new(std::env::current_exe()?)
            .args(["--first-upload", library])
            .args(b.smoke.then_some("--smoke"))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        BufReader::new(child.stdout.as_mut().context("no pipe")?).read_line(&mut String::new())?;
        let time = start.elapsed();
        let output = child.wait_with_output()?;
        ensure!(
            output.status.success(),
            "{}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(time.as_secs_f64())
    };
    let time = |library| {
        Ok(Figure::seconds(
            (0..b.scale(3, 1))
                .map(|_| once(library))
                .collect::<Result<_>>()?,
        ))
    };
    let ours = vec![("", time("ours")?)];
    b.compare(&ours, b.cudarc(|_| time("cudarc")));
    Ok(())
}

/// Sends `bytes` up, and brings them back both into ordinary and into pinned memory if `download`.
fn exchange(b: &Bench, queue: &Queue, bytes: usize, download: bool) -> Result<()> {
    let turn = b.timer.next_turn();
    let (data, mut found) = (b.host.source(bytes, turn), b.host.sink(bytes, turn));
    let buffer = queue.upload(data)?;
    queue.read(&mut found, &buffer)?;
    ensure!(*found == *data, "wrong result");
    ensure!(
        !download || *queue.download(&buffer)?.wait()? == *data,
        "wrong download"
    );
    Ok(())
}

fn pinned_bytes(queue: &Queue) -> Result<usize> {
    Ok(queue.device().pool(Space::Pinned).usage()?.reserved)
}

/// The pinned memory held, and the CPU time used in one second, after large transfers have ended.
pub fn idle(b: &Bench) -> Result<()> {
    let rest = Duration::from_millis(b.scale(1000, 10) as u64);
    let measured = b.ours(|queue| {
        queue.device().pool(Space::Pinned).trim()?;
        exchange(b, queue, b.scale(256 * MIB, 2 * MIB), false)?;
        std::thread::sleep(rest / 10);
        let before = machine::cpu_time()?;
        std::thread::sleep(rest);
        Ok((machine::cpu_time()? - before, pinned_bytes(queue)?))
    })?;
    for (setting, (cpu, pinned)) in measured {
        b.record("-pinned", setting, &Figure::memory(pinned));
        b.record(
            "-cpu-in-1s",
            setting,
            &Figure::seconds(vec![cpu.as_secs_f64()]),
        );
    }
    Ok(())
}

/// The bytes pinned or unpinned by a loop of mixed transfers, once it has warmed up.
pub fn steady(b: &Bench) -> Result<()> {
    let rounds = b.scale(10, 2);
    let measured = b.ours(|queue| {
        let (mut held, mut changed) = (0, 0);
        for round in 0..2 * rounds {
            for bytes in [KIB, MIB, b.scale(32 * MIB, 2 * MIB)] {
                exchange(b, queue, bytes, true)?;
                let before = std::mem::replace(&mut held, pinned_bytes(queue)?);
                if round >= rounds {
                    changed += held.abs_diff(before);
                }
            }
        }
        Ok(changed)
    })?;
    for (setting, changed) in measured {
        b.record("-pinning", setting, &Figure::memory(changed));
    }
    Ok(())
}
