//! `cargo xtask gpu-bundle`: the suite, examples and benchmarks, ready for a machine without Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::TESTS_PACKAGE;
use crate::tool::{cargo, run_tool, workspace_root};

const MIB: u64 = 1 << 20;
const MAX_BYTES: u64 = 56 * MIB;

/// The folders of the bundle.
const PARTS: [&str; 3] = ["tests", "examples", "benches"];

/// Builds the bundle afresh with the given parts, or with all of them if none is given.
pub fn run(parts: &[&str]) -> Result<()> {
    if let Some(unknown) = parts.iter().find(|part| !PARTS.contains(part)) {
        bail!(
            "the bundle has no part `{unknown}`: choose from {}",
            PARTS.join(", ")
        );
    }
    let parts = if parts.is_empty() { &PARTS } else { parts };

    let bundle = workspace_root().join("target/gpu-bundle");
    if bundle.exists() {
        fs::remove_dir_all(&bundle)?;
    }
    let mut bytes = 0;
    for part in parts {
        let folder = bundle.join(part);
        fs::create_dir_all(&folder)?;
        for (name, built) in build(part)? {
            // What is in `examples` gets run.
            let is_library = built.extension().is_some_and(|it| it == "so");
            let mut stripped = if is_library { &bundle } else { &folder }.join(name);
            run_tool(Command::new("strip").arg("-o").args([&stripped, &built]))?;
            // Each program has a copy of the libraries, their kernels and the simulator.
            if !is_library {
                run_tool(Command::new("gzip").arg(&stripped))?;
                stripped.set_extension("gz");
            }
            bytes += stripped.metadata()?.len();
        }
    }
    // Copying keeps the script executable.
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/bundle/run");
    bytes += fs::copy(script, bundle.join("run"))?;

    let summary = format!(
        "{} holds {:.1} MiB",
        bundle.display(),
        bytes as f64 / MIB as f64
    );
    ensure!(
        bytes < MAX_BYTES,
        "{summary}, and must stay under {} MiB",
        MAX_BYTES / MIB
    );
    println!("{summary}");
    Ok(())
}

/// Builds one part, and gives the name and the file of each of its programs and C libraries.
fn build(part: &str) -> Result<Vec<(String, PathBuf)>> {
    let mut command = cargo(if part == "tests" { "rustc" } else { "build" });
    command
        .args(["--release", "--package", TESTS_PACKAGE])
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit());
    match part {
        // The suite is large and nobody times it. The libraries under it stay fully optimized.
        "tests" => command.args(["--test", "suite", "--", "-Copt-level=1"]),
        "examples" => command.args(["--package=cuda-copy", "--package=cuda-rt", "--examples"]),
        _ => command.arg(format!("--{part}")),
    };

    let mut programs = Vec::new();
    for line in run_tool(&mut command)?.lines() {
        let message: Value = serde_json::from_str(line).context("cargo printed bad JSON")?;
        let name = message["target"]["name"].as_str();
        if let Some((name, file)) = name.zip(message["executable"].as_str()) {
            programs.push((name.to_owned(), file.into()));
        } else if let Some((name, file)) = name.zip(message["filenames"][0].as_str())
            && message["target"]["kind"][0] == "example"
        {
            programs.push((format!("lib{name}.so"), file.into()));
        }
    }
    Ok(programs)
}
