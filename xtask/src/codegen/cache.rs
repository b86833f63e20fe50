//! Keeps fetched headers and tools under `target/`, so that only the first run needs a network.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::tool::{run_tool, workspace_root};

/// The folder `name` under `target/codegen`, created if need be.
pub fn folder(name: &str) -> Result<PathBuf> {
    let folder = workspace_root().join("target/codegen").join(name);
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// The folder `name` under `target/codegen`, filled by `fetch` unless an earlier run finished
/// doing so. `name` must change with the pinned version. `fetch` is given an empty folder.
pub fn cached(name: &str, fetch: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = folder(name)?;
    let complete = folder.join(".complete");
    if !complete.exists() {
        println!("fetching {name}");
        fs::remove_dir_all(&folder)?;
        fs::create_dir(&folder)?;
        fetch(&folder).with_context(|| format!("cannot fetch {name}"))?;
        fs::write(complete, "")?;
    }
    Ok(folder)
}

/// The `include` folder of one of NVIDIA's pip wheels, given as `name==version`.
pub fn wheel_headers(requirement: &str) -> Result<PathBuf> {
    // Only the headers are unpacked: the libraries beside them run to hundreds of MiB.
    const UNPACK: &str = "
import glob, zipfile
with zipfile.ZipFile(glob.glob('wheel/*.whl')[0]) as wheel:
    for entry in wheel.infolist():
        _, found, rest = entry.filename.partition('/include/')
        if found and rest:
            entry.filename = rest
            wheel.extract(entry, 'include')
";
    let folder = cached(&requirement.replace("==", "-"), |folder| {
        run_tool(
            Command::new("python3")
                .args(["-m", "pip", "download", "--no-deps", "--only-binary=:all:"])
                .args(["--dest=wheel", requirement])
                .current_dir(folder),
        )?;
        run_tool(
            Command::new("python3")
                .args(["-c", UNPACK])
                .current_dir(folder),
        )?;
        Ok(fs::remove_dir_all(folder.join("wheel"))?)
    })?;
    Ok(folder.join("include"))
}
