//! Prints what `cuda_copy::diagnose` finds on this machine, then tries a transfer, a product and cuBLAS.

#[path = "../../cuda-copy/examples/common/mod.rs"]
mod common;

use anyhow::{Context, Result, ensure};
use cuda_copy::{Diagnosis, Queue};

use common::Machine;

fn main() -> Result<()> {
    println!("{}\n", cuda_copy::diagnose());

    let machine = Machine::open()?;
    if let Some(sim) = &machine.sim {
        println!("\n{}\n", Diagnosis::of(&sim.platform()));
    }
    let queue = Queue::new(&machine.device)?;

    let values = [1.0_f32, 2.0, 3.0, 4.0];
    let buffer = queue.upload(&values)?;
    ensure!(
        queue.to_vec(&buffer)? == values,
        "a round trip changed the data"
    );
    println!("Transfers work.");

    let (matrix, mut square) = (buffer.matrix(2, 2)?, queue.alloc::<f32>(4)?);
    queue
        .gemm(1.0, matrix, matrix, 0.0, square.matrix_mut(2, 2)?)
        .context("matrix products do not work")?;
    ensure!(
        queue.to_vec(&square)? == [7.0, 10.0, 15.0, 22.0],
        "a matrix product is wrong"
    );
    println!("Small matrix products work.");

    // So small a product runs on a kernel of ours, and this one goes to cuBLAS.
    (queue.blas().warm_up()).context("cuBLAS does not work")?;
    println!("cuBLAS works.");
    Ok(())
}
