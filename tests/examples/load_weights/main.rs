//! Loads a safetensors checkpoint by reading its files straight into staging, then reads it back and
//! compares. On a GPU it prints the rate beside that of a memory map with plain driver copies.

mod checkpoint;
#[path = "../common/mod.rs"]
mod common;
mod generate;
mod load;
#[cfg(test)]
mod tests;

use std::{env, path::PathBuf, time::Instant};

use anyhow::{Context, Result, bail};
use cuda_copy::Queue;

use checkpoint::Checkpoint;
use common::Machine;

const USAGE: &str = "\
usage: load_weights FILE...              .safetensors files, or the .index.json that lists them
       load_weights --generate FILE MIB  writes a checkpoint of that size, to try it on";

fn main() -> Result<()> {
    let arguments: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    match arguments.as_slice() {
        [flag, file, mib] if flag == "--generate" => {
            let mib = mib.to_str().and_then(|mib| mib.parse::<u32>().ok());
            let mib = mib.with_context(|| format!("MIB must be a whole number\n{USAGE}"))?;
            generate::write(file, u64::from(mib) << 20)
        }
        [first, ..] if !first.to_string_lossy().starts_with('-') => {
            run(&Checkpoint::open(&arguments)?)
        }
        _ => bail!(USAGE),
    }
}

fn run(checkpoint: &Checkpoint) -> Result<()> {
    let machine = Machine::open()?;
    let timed = machine.sim.is_none();
    let queue = Queue::new(&machine.device)?;
    let mut buffers = load::allocate(&queue, checkpoint)?;

    // Both ways of loading start from allocated memory, a warm queue and a warm page cache.
    if timed {
        queue.warm_up()?;
        checkpoint.warm_page_cache()?;
        queue.synchronize()?;
    }

    let start = Instant::now();
    load::through_staging(&queue, checkpoint, &mut buffers)?;
    queue.synchronize()?;
    let staged = start.elapsed();

    load::verify(&queue, checkpoint, &buffers)?;
    let bytes = checkpoint.bytes() as f64;
    println!(
        "Loaded {} tensors, {:.1} MiB, from {} file(s). Every byte read back matches.",
        buffers.len(),
        bytes / f64::from(1 << 20),
        checkpoint.shards.len(),
    );

    if timed {
        let mapped = load::through_memory_map(&queue, checkpoint, &mut buffers)?;
        println!("From the page cache, as far as the files fit in it:");
        for (name, time) in [
            ("write_with", staged),
            ("memory map and driver copies", mapped),
        ] {
            let rate = bytes / time.as_secs_f64() / 1e9;
            println!("  {name:<30}{time:>10.2?}{rate:>8.1} GB/s");
        }
    }
    Ok(())
}
