//! Workspace automation, behind the `cargo xtask` alias.

mod bundle;
mod codegen;
mod package;
mod report;
mod tool;

use anyhow::{Result, bail};

/// The package that holds the suite, the examples and the benchmarks.
const TESTS_PACKAGE: &str = "cuda-copy-tests";

const USAGE: &str = "usage: cargo xtask TASK

  codegen [--check]      write the bindings and the PTX, or check that they are current
  gpu-bundle [PART...]   build tests, examples and benches into target/gpu-bundle
  bench [ARG...]         compare our speed with other libraries', on a GPU
  report FILE.json       put a run's figures into README.md and docs/
  package-check          package the libraries and use them from an outside project";

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["codegen"] => codegen::run(false),
        ["codegen", "--check"] => codegen::run(true),
        ["gpu-bundle", ref parts @ ..] => bundle::run(parts),
        ["bench", ref args @ ..] => bench(args),
        ["report", json] => report::run(json),
        ["package-check"] => package::run(),
        _ => bail!(USAGE),
    }
}

fn bench(args: &[&str]) -> Result<()> {
    let target = ["--package", TESTS_PACKAGE, "--bench", "compare", "--"];
    tool::run_visibly(tool::cargo("bench").args(target).args(args))
}
