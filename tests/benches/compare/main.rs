//! Times this library beside cudarc and raw driver calls, and prints one table.
//!
//! The first process only supervises. Cases run in workers, so that one which crashes, hangs or
//! faults the device costs its own row and no other.

mod args;
mod bench;
mod cases;
mod explorer;
mod host;
mod machine;
mod peers;
mod race;
mod rig;
mod row;
mod supervisor;
mod targets;
mod timing;
mod worker;

use std::process::ExitCode;

use anyhow::Result;

use args::{Args, Role};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

#[global_allocator]
static ALLOCATOR: cuda_copy_tests::heap::Counting = cuda_copy_tests::heap::Counting;

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    let args = Args::parse(std::env::args().skip(1))?;
    match &args.role {
        Role::Supervisor => return supervisor::run(&args),
        Role::Help => println!("{}", args::USAGE),
        Role::List => cases::all()
            .iter()
            .for_each(|case| println!("{}", case.path())),
        Role::Worker(names) => worker::run(&args, names)?,
        Role::FirstUpload(library) => cases::first_upload(library, args.smoke)?,
        #[cfg(unix)]
        Role::Attach(bytes) => cases::attach_here(*bytes)?,
        Role::FirstProduct => cases::first_product(args.smoke)?,
    }
    Ok(ExitCode::SUCCESS)
}
