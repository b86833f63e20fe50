//! Compiles the CUDA C sources to the PTX that is checked in.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::{cache, output::write_or_check};
use crate::tool::{run_tool, workspace_root};

const SOURCES: [&str; 7] = [
    "kernels/src/sentry.cu",
    "kernels/src/convert.cu",
    "kernels/src/fill.cu",
    "tests/examples/decode/gpt2.cu",
    "tests/examples/custom_kernel/stack.cu",
    "kernels/src/segments.cu",
    "tests/kernels/suite.cu",
];

/// The oldest CUDA that we support. A driver refuses PTX from a compiler newer than itself.
const NVCC_VERSION: &str = "12.0.76";

/// The oldest GPUs that CUDA 12 supports. The driver compiles their PTX for any later one.
const OLDEST: u32 = 50;

/// The product kernels' sources are in `cuda` under this folder, and their images in `ptx`.
const GEMM: &str = "kernels/src/gemm";
const GEMM_TYPES: [&str; 4] = ["f16", "bf16", "f32", "f64"];
/// The kernels that get an image for each type, and their architectures. 8.0 adds asynchronous
/// copies and bf16 tensor cores.
const GEMM_KERNELS: [(&str, u32); 3] = [("uniform", OLDEST), ("uniform", 80), ("mixed", OLDEST)];
/// The tiles of the panel kernel for each type, as `Tile::of_panels` has them.
const PANEL_TILES: [&[[u32; 2]]; 4] = [
    &[[4, 2], [32, 8], [16, 16], [32, 16], [64, 32]],
    &[[4, 2], [32, 8], [16, 16], [32, 16], [64, 32]],
    &[[4, 2], [4, 4]],
    &[[4, 2], [32, 16]],
];

/// The host that conda-forge's nvcc is fetched for.
const HOST: &str = "x86_64-unknown-linux-gnu";

pub fn run(check: bool) -> Result<()> {
    let toolkit = cache::cached(&format!("nvcc-{NVCC_VERSION}"), fetch_nvcc)?.join("env");
    let generate = |source: &Path, architecture, flags: &[String], image: PathBuf| {
        let ptx = compile(&toolkit, source, architecture, flags)
            .with_context(|| format!("cannot compile {}", source.display()))?;
        write_or_check(image, &tidy(&ptx), check)
    };
    for source in SOURCES.map(Path::new) {
        generate(source, OLDEST, &[], source.with_extension("ptx"))?;
    }
    let gemm = Path::new(GEMM);
    let image = gemm.join(format!("ptx/repack_sm{OLDEST}.ptx"));
    generate(&gemm.join("cuda/repack.cu"), OLDEST, &[], image)?;
    for (element, tiles) in GEMM_TYPES.into_iter().zip(PANEL_TILES) {
        for &[height, width] in tiles {
            let name = format!("panels_{height}x{width}_{element}");
            let tile = if height < 16 {
                "ThreadTile"
            } else {
                "WarpTile"
            };
            let macros = [
                format!("-DENTRY=cuda_copy_{name}"),
                format!("-DELEMENT={element}"),
                format!("-DTILE={tile}"),
                format!("-DTILE_HEIGHT={height}"),
                format!("-DTILE_WIDTH={width}"),
            ];
            let image = gemm.join(format!("ptx/{name}_sm80.ptx"));
            generate(&gemm.join("cuda/panels.cu"), 80, &macros, image)?;
        }
        for (kernel, architecture) in GEMM_KERNELS {
            generate(
                &gemm.join(format!("cuda/{kernel}.cu")),
                architecture,
                &[format!("-DELEMENT={element}")],
                gemm.join(format!("ptx/{kernel}_{element}_sm{architecture}.ptx")),
            )?;
        }
    }
    Ok(())
}

fn fetch_nvcc(folder: &Path) -> Result<()> {
    run_tool(
        Command::new("micromamba")
            .args(["create", "--yes", "--quiet", "--prefix"])
            .arg(folder.join("env"))
            .args(["--override-channels", "--channel", "conda-forge"])
            .args([
                &format!("cuda-nvcc-impl={NVCC_VERSION}"),
                "cuda-version=12.0",
            ]),
    )
    .map(drop)
}

fn compile(toolkit: &Path, source: &Path, architecture: u32, flags: &[String]) -> Result<String> {
    let scratch = cache::folder("ptx")?;
    let output = scratch.join("output.ptx");
    // `Build::compile` would go on to make a library, so only the command is taken.
    let mut nvcc = cc::Build::new()
        .compiler(toolkit.join("bin/nvcc"))
        .host(HOST)
        .target(HOST)
        .opt_level(3)
        .debug(false)
        .out_dir(&scratch)
        .cargo_metadata(false)
        .cargo_warnings(false)
        .no_default_flags(true)
        .warnings(false)
        .include(toolkit.join("targets/x86_64-linux/include"))
        .try_get_compiler()?
        .to_command();
    run_tool(
        nvcc.args(["--ptx", "--std=c++17", "--Werror=all-warnings"])
            .args(["--gpu-architecture", &format!("compute_{architecture}")])
            .args(flags)
            .args(["--compiler-bindir", host_compiler()])
            .arg(source)
            .arg("--output-file")
            .arg(&output)
            .current_dir(workspace_root()),
    )?;
    Ok(std::fs::read_to_string(output)?)
}

/// This nvcc preprocesses with g++, and refuses one newer than 12.
fn host_compiler() -> &'static str {
    match run_tool(Command::new("g++-12").arg("--version")) {
        Ok(_) => "g++-12",
        Err(_) => "g++",
    }
}

/// Replaces the compiler's comments with ours.
fn tidy(ptx: &str) -> String {
    let is_code = |line: &&str| !line.is_empty() && !line.trim_start().starts_with("//");
    let code = ptx.lines().map(str::trim_end).filter(is_code);
    let banner = "// Generated by `cargo xtask codegen`. Do not edit.";
    [banner]
        .into_iter()
        .chain(code)
        .flat_map(|line| [line, "\n"])
        .collect()
}
