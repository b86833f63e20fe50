//! The shape of the code: modules form layers, and each crate keeps to its job.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const FEATURES: [&str; 4] = ["cudarc", "ndarray", "safetensors", "tracing"];

fn source_of(package: &str) -> PathBuf {
    (Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("..")
        .join(package))
    .join("src")
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let between = |letter: char| !letter.is_alphanumeric() && letter != '_';
    text.split(between).filter(|word| !word.is_empty())
}

/// The text of a file, or of all the Rust files under a folder, without comments.
fn code_of(path: &Path) -> Result<String> {
    if path.is_dir() {
        return fs::read_dir(path)?
            .map(|file| code_of(&file?.path()))
            .collect();
    }
    let text = fs::read_to_string(path)?;
    let lines = text.lines().filter_map(|line| line.split("//").next());
    Ok(lines.flat_map(|line| [line, "\n"]).collect())
}

/// The top of a crate's `lib.rs`: its modules, lowest first, and its re-exports.
struct Root {
    /// Each one's name, and a declaration that finds its file from anywhere.
    modules: Vec<(String, String)>,
    /// The first name in each one's path, and its text.
    exports: Vec<(String, String)>,
}

impl Root {
    fn of(package: &str) -> Result<Self> {
        let (source, mut modules, mut exports) = (source_of(package), Vec::new(), Vec::new());
        let code = code_of(&source.join("lib.rs"))?;
        // An item with a body, such as a module written in place, ends the list.
        for item in code
            .split_inclusive(';')
            .take_while(|item| !item.contains("mod raw") && !item.contains("const _"))
        {
            let after = |keyword| words(item).skip_while(move |&word| word != keyword).nth(1);
            match (
                after("use"),
                item.contains("mod ").then(|| words(item).last()).flatten(),
            ) {
                (Some(first), _) => exports.push((first.to_owned(), item.to_owned())),
                (None, Some(name)) => {
                    let named = item
                        .split("path = \"")
                        .nth(1)
                        .and_then(|rest| rest.split('"').next());
                    let files = [
                        named.unwrap_or("-").into(),
                        format!("{name}.rs"),
                        format!("{name}/mod.rs"),
                    ];
                    let file = (files
                        .map(|it| source.join(it))
                        .into_iter()
                        .find(|it| it.exists()))
                    .context("no file")?;
                    modules.push((
                        name.to_owned(),
                        format!("#[path = {file:?}] pub mod {name};"),
                    ));
                }
                (None, None) => anyhow::bail!("{package} has an item that is neither: {item}"),
            }
        }
        Ok(Self { modules, exports })
    }

    /// A root with only the lowest `count` modules.
    fn lowest(&self, count: usize) -> String {
        let (kept, dropped) = self.modules.split_at(count);
        let is_kept =
            |(first, _): &&(String, String)| dropped.iter().all(|(name, _)| name != first);
        let items = kept.iter().chain(self.exports.iter().filter(is_kept));
        items.map(|(_, text)| text.as_str()).collect()
    }
}

/// Type-checks variants of a crate against the dependencies that cargo has for it.
struct Compiler {
    /// `--extern` and `-L` arguments.
    arguments: Vec<String>,
}

impl Compiler {
    fn new() -> Result<Self> {
        let output = Command::new(env!("CARGO"))
            .args(["check", "--package=cuda-copy", "--message-format=json"])
            .arg(format!(
                "--features=cudarc/cuda-13000,{}",
                FEATURES.join(",")
            ))
            .output()?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        let manifest =
            fs::read_to_string(source_of("cuda-copy").join("../Cargo.toml"))?.replace('-', "_");
        let mut arguments =
            BTreeSet::from_iter(FEATURES.map(|it| format!("--cfg=feature=\"{it}\"")));
        for line in String::from_utf8(output.stdout)?.lines() {
            let message: Value = serde_json::from_str(line)?;
            let (Some(name), Some(file)) = (
                message["target"]["name"].as_str(),
                message["filenames"][0].as_str(),
            ) else {
                continue;
            };
            // What build scripts and macros depend on is built, and not only checked.
            let is_wanted = name == "cuda_sys" || words(&manifest).any(|word| word == name);
            if is_wanted && name != "cuda_copy" && file.ends_with(".rmeta") {
                arguments.insert(format!("--extern={name}={file}"));
                arguments.insert(format!(
                    "-Ldependency={}",
                    Path::new(file).with_file_name("").display()
                ));
            }
        }
        Ok(Self {
            arguments: Vec::from_iter(arguments),
        })
    }

    /// The errors of a crate whose root is `text`.
    fn errors(&self, text: &str) -> Result<String> {
        let (folder, beside_cargo) = (
            tempfile::tempdir()?,
            Path::new(env!("CARGO")).with_file_name("rustc"),
        );
        let root = folder.path().join("lib.rs");
        fs::write(&root, text)?;
        let output = Command::new(env::var_os("RUSTC").unwrap_or(beside_cargo.into()))
            .args([
                "--edition=2024",
                "--crate-type=lib",
                "--emit=metadata",
                "--error-format=short",
                "--cap-lints=allow",
            ])
            .args(&self.arguments)
            .args(["--out-dir".as_ref(), folder.path(), &root])
            .output()?;
        let errors = String::from_utf8(output.stderr)?;
        ensure!(output.status.success() == errors.is_empty(), "{errors}");
        Ok(errors)
    }
}

/// The compiler judges, so this also sees a method that a higher module adds to a lower one's type.
#[test]
fn each_module_compiles_with_only_those_below_it() -> Result<()> {
    let compiler = Compiler::new()?;
    for (package, layers) in [("cuda-rt", 10), ("cuda-copy", 12)] {
        let root = Root::of(package)?;
        ensure!(root.modules.len() >= layers, "{package} has lost its list");
        for (index, (name, _)) in root.modules.iter().enumerate() {
            let errors = compiler.errors(&root.lowest(index + 1))?;
            ensure!(
                errors.is_empty(),
                "`{name}` of {package} uses a module above it:\n{errors}"
            );
        }
    }

    // `transfer` adds `upload` to the queue, which no import would show.
    let root = Root::of("cuda-copy")?;
    let queue = (root.modules.iter().position(|(name, _)| name == "queue")).context("no queue")?;
    let probe = root.lowest(queue + 1) + "fn probe(queue: &Queue) { queue.upload(&[0_u8]); }";
    ensure!(
        compiler
            .errors(&probe)?
            .contains("no method named `upload`")
    );
    Ok(())
}

/// How often each function of NVIDIA's libraries is called in `code`.
fn raw_calls(code: &str) -> BTreeMap<&str, usize> {
    let is_raw = |name: &&str| {
        let rest = ["cublas", "cuda", "cu"]
            .into_iter()
            .find_map(|prefix| name.strip_prefix(prefix));
        rest.is_some_and(|rest| rest.starts_with(char::is_uppercase))
    };
    let mut calls = BTreeMap::new();
    for before in code
        .split('(')
        .filter(|it| it.ends_with(char::is_alphanumeric))
    {
        if let Some(name) = words(before).last().filter(is_raw) {
            *calls.entry(name).or_default() += 1;
        }
    }
    calls
}

#[test]
fn each_raw_call_is_made_in_one_place_of_cuda_rt() -> Result<()> {
    let (thin, fenced) = (
        code_of(&source_of("cuda-rt"))?,
        code_of(&source_of("cuda-copy"))?,
    );
    let mut calls = raw_calls(&thin);
    assert!(calls.contains_key("cuMemcpyAsync") && calls.contains_key("cublasGemmBatchedEx"));
    calls.retain(|_, count| *count > 1);
    assert_eq!(calls, BTreeMap::new());
    assert_eq!(raw_calls(&fenced), BTreeMap::new());
    assert!(!fenced.contains("cuda_sys"));
    Ok(())
}

#[test]
fn no_public_item_is_hidden() -> Result<()> {
    for package in ["cuda-rt", "cuda-copy"] {
        assert!(
            !code_of(&source_of(package))?.contains("doc(hidden)"),
            "in {package}"
        );
    }
    Ok(())
}

/// `use cuda_rt::Stream` must not compile, and come to mean a stream without fences.
#[test]
fn a_name_in_both_crates_is_one_item() -> Result<()> {
    let names = |package| -> Result<BTreeSet<String>> {
        let exports = Root::of(package)?.exports;
        let own = exports.iter().filter(|(first, _)| first != "cuda_rt");
        let names = own
            .flat_map(|(_, text)| words(text))
            .filter(|word| word.starts_with(char::is_uppercase));
        Ok(names.map(str::to_owned).collect())
    };
    let (thin, fenced) = (names("cuda-rt")?, names("cuda-copy")?);
    assert!(thin.contains("CuStream") && fenced.contains("Stream"));
    assert_eq!(thin.intersection(&fenced).next(), None);
    Ok(())
}
