//! `cargo xtask package-check`: uses the library crates from outside, as their users will.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::tool::{cargo, run_tool, run_visibly, workspace_root};

const LIBRARIES: [&str; 5] = [
    "cuda-sys",
    "cuda-rt",
    "cuda-copy-kernels",
    "cuda-copy",
    "cuda-sim",
];

/// The version that the whole workspace shares.
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A whole program in the manual, and the one crate of ours that it needs.
struct Example {
    page: &'static str,
    library: &'static str,
    /// How it opens a GPU, and what it is given here, which keeps the import used.
    opening: [&'static str; 2],
    features: &'static [&'static str],
}

const EXAMPLES: [Example; 2] = [
    Example {
        page: "README.md",
        library: "cuda-copy",
        opening: [
            "Device::open(0)?",
            "Device::from(cuda_sim::Sim::new().device(0)?)",
        ],
        features: &FEATURES,
    },
    Example {
        page: "docs/cuda-rt.md",
        library: "cuda-rt",
        opening: [
            "CuContext::open(0)?",
            "CuContext::from(cuda_sim::Sim::new().context(0)?)",
        ],
        features: &[""],
    },
];

/// None, and then each alone. The outside program chooses cudarc's own features.
const FEATURES: [&str; 6] = [
    "",
    "cuda-copy/cudarc,cudarc",
    "cuda-copy/ndarray",
    "cuda-copy/num-complex",
    "cuda-copy/safetensors",
    "cuda-copy/tracing",
];
const CUDARC: &str = r#"cudarc = { version = "0.19", optional = true, default-features = false, features = ["cuda-13000"] }"#;

/// One folder for every build, so that dependencies are compiled once.
const TARGET: &str = "target";

pub fn run() -> Result<()> {
    for package in packages(&workspace_root())? {
        check_manifest(&package).with_context(|| format!("in package {}", package["name"]))?;
    }

    // Outside the checkout, and new each time: cargo would reuse an earlier run's packages.
    let scratch = tempfile::tempdir()?;
    let scratch = scratch.path();

    let patches = package(scratch)?;
    let by_version = format!("version = \"={VERSION}\"");
    let by_git = format!("git = \"file://{}\"", snapshot(scratch)?);
    for example in &EXAMPLES {
        run_outside(scratch, "packages", &by_version, &patches, example)?;
        run_outside(scratch, "git", &by_git, "", example)?;
    }
    Ok(())
}

impl Example {
    /// The first Rust block of the page's `text`, with its device taken from the simulator.
    fn program(&self, text: &str) -> Result<String> {
        let (page, [real, simulated]) = (self.page, self.opening);
        let lines = text.lines().skip_while(|line| !line.starts_with("```rust"));
        let block = lines.skip(1).take_while(|line| !line.starts_with("```"));
        let program = block.collect::<Vec<_>>().join("\n");
        ensure!(
            program.contains("fn main") && program.contains(real),
            "the first Rust block of {page} must be a whole program that calls `{real}`"
        );
        Ok(program.replace(real, simulated))
    }
}

/// Every package that the project in `folder` resolves to. Fails if one with a name of ours comes
/// from a registry, where some of those names are other people's.
fn packages(folder: &Path) -> Result<Vec<Value>> {
    let json = run_tool(
        cargo("metadata")
            .arg("--format-version=1")
            .current_dir(folder),
    )?;
    let mut metadata: Value = serde_json::from_str(&json)?;
    let packages: Vec<Value> = serde_json::from_value(metadata["packages"].take())?;
    for package in packages.iter().filter(|package| is_library(package)) {
        let source = package["source"].as_str();
        ensure!(
            source.is_none_or(|source| source.starts_with("git+file:")),
            "{} resolves to {}, which is not this checkout",
            folder.display(),
            package["id"]
        );
    }
    Ok(packages)
}

fn is_library(package: &Value) -> bool {
    LIBRARIES.iter().any(|name| package["name"] == *name)
}

fn check_manifest(package: &Value) -> Result<()> {
    if !is_library(package) {
        return Ok(());
    }
    for field in ["description", "license", "readme", "rust_version"] {
        ensure!(package[field].is_string(), "the manifest has no `{field}`");
    }
    for field in ["keywords", "categories"] {
        ensure!(
            package[field][0].is_string(),
            "the manifest has no `{field}`"
        );
    }
    // A packaged manifest loses its paths, so only the exact version keeps a namesake out.
    // Development dependencies without a version are dropped from it altogether.
    for dependency in package["dependencies"].as_array().into_iter().flatten() {
        let (name, requirement) = (&dependency["name"], &dependency["req"]);
        let dropped = dependency["kind"] == "dev" && requirement == "*";
        ensure!(
            !is_library(dependency) || dropped || *requirement == format!("={VERSION}"),
            "{name} is required as {requirement}: require \"={VERSION}\""
        );
    }
    Ok(())
}

/// Packages, verifies and unpacks the libraries, and gives the manifest section that uses them.
fn package(scratch: &Path) -> Result<String> {
    let target = scratch.join(TARGET);
    run_visibly(
        cargo("package")
            .args(LIBRARIES.map(|name| format!("--package={name}")))
            .args(["--allow-dirty", "--target-dir"])
            .arg(&target),
    )?;

    let mut patches = String::from("[patch.crates-io]\n");
    for name in LIBRARIES {
        let archive = target.join(format!("package/{name}-{VERSION}.crate"));
        run_tool(
            Command::new("tar")
                .arg("-xzf")
                .arg(archive)
                .current_dir(scratch),
        )?;
        let folder = scratch.join(format!("{name}-{VERSION}"));

        let ptx = (name == "cuda-copy-kernels").then_some("src/segments.ptx");
        for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"]
            .into_iter()
            .chain(ptx)
        {
            // Where git cannot make links, it leaves a one-line file that names the target.
            let text = fs::read_to_string(folder.join(file)).unwrap_or_default();
            ensure!(
                text.lines().count() > 1,
                "the package of {name} lacks {file}"
            );
        }
        patches += &format!("{name} = {{ path = '{}' }}\n", folder.display());
    }
    Ok(patches)
}

/// Commits the working tree to a new repository, so that uncommitted changes are checked too, and
/// gives its path.
fn snapshot(scratch: &Path) -> Result<String> {
    let repository = scratch.join("repository.git");
    run_tool(
        Command::new("git")
            .args(["init", "--bare"])
            .arg(&repository),
    )?;
    for args in [
        &["add", "--all"][..],
        &["commit", "--no-gpg-sign", "--message=Snapshot"],
    ] {
        run_tool(
            Command::new("git")
                .args(["-c", "user.name=package-check", "-c", "user.email="])
                .args(args)
                .env("GIT_DIR", &repository)
                .env("GIT_WORK_TREE", workspace_root())
                .current_dir(workspace_root()),
        )?;
    }
    Ok(repository.display().to_string())
}

/// Builds and runs `example` in a new project whose dependencies come from `source`.
fn run_outside(
    scratch: &Path,
    origin: &str,
    source: &str,
    patches: &str,
    example: &Example,
) -> Result<()> {
    let Example { page, library, .. } = example;
    let program = example.program(&fs::read_to_string(workspace_root().join(page))?)?;
    let name = format!("{library}-from-{origin}");
    let project = scratch.join(&name);
    fs::create_dir_all(project.join("src"))?;
    fs::write(project.join("src/main.rs"), program)?;
    let manifest = format!(
        "[package]\nname = \"{name}\"\nedition = \"2024\"\n\n[workspace]\n\n\
         [dependencies]\n{library} = {{ {source} }}\ncuda-sim = {{ {source} }}\n{CUDARC}\n\n{patches}"
    );
    fs::write(project.join("Cargo.toml"), manifest)?;

    packages(&project)?;
    example.features.iter().try_for_each(|features| {
        run_visibly(
            cargo("run")
                .args(["--features", features, "--target-dir"])
                .arg(scratch.join(TARGET))
                .current_dir(&project),
        )
        .with_context(|| {
            format!(
                "the example of {page} fails in the project `{name}` with features `{features}`"
            )
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rust_block_is_moved_to_the_simulator() {
        let readme = "```sh\nls\n```\n```rust,no_run\nfn main() { Device::open(0)?; }\n```\n\
                      ```rust\nlater();\n```\n";
        let expected = format!("fn main() {{ {}; }}", EXAMPLES[0].opening[1]);
        assert_eq!(EXAMPLES[0].program(readme).unwrap(), expected);
    }

    #[test]
    fn a_fragment_is_refused() {
        assert!(
            EXAMPLES[0]
                .program("```rust\nDevice::open(0)?;\n```\n")
                .is_err()
        );
    }
}
