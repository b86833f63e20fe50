//! A process's first product, which waits for the driver to compile our kernel.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use cuda_copy::{Queue, bf16};

use crate::bench::Bench;
use crate::machine;
use crate::row::Figure;

/// The whole of a new process: prints the seconds that its first product takes. The kernel for
/// `bf16` is the largest.
pub fn first_product(smoke: bool) -> Result<()> {
    let (device, _sim) = machine::open(smoke)?;
    let queue = Queue::new(&device)?;
    let (a, mut c) = (queue.upload(&[bf16::ONE; 64])?, queue.zeros::<f32>(64)?);
    queue.synchronize()?;
    let (start, a) = (Instant::now(), a.matrices(4, 4)?);
    (queue.gemm_batched(1.0, a.clone(), a, 0.0, c.matrices_mut(4, 4)?)?).wait()?;
    println!("{}", start.elapsed().as_secs_f64());
    ensure!(queue.to_vec(&c)? == [4.0; 64], "wrong result");
    Ok(())
}

pub fn start(b: &Bench) -> Result<()> {
    let output = Command::new(std::env::current_exe()?)
        .arg("--first-product")
        .args(b.smoke.then_some("--smoke"))
        .env("CUDA_CACHE_DISABLE", "1")
        .output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}: {errors}", output.status);
    let seconds = String::from_utf8(output.stdout)?.trim().parse()?;
    b.record("", "", &Figure::seconds(vec![seconds]));
    Ok(())
}
