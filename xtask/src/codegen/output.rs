//! The one path that both writes and checks a generated file.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail};

use crate::tool::workspace_root;

/// Makes the file at `path`, relative to the checkout, hold `contents`. With `check`, fails if it
/// does not already.
pub fn write_or_check(path: impl AsRef<Path>, contents: &str, check: bool) -> Result<()> {
    let shown = path.as_ref().display();
    let full = workspace_root().join(&path);
    // A checkout made on Windows may have other line ends.
    let old = fs::read_to_string(&full).map(|text| text.replace("\r\n", "\n"));
    if old.as_ref().is_ok_and(|old| old == contents) {
        return Ok(());
    }
    if check {
        let problem = match old {
            Ok(old) => {
                let same = old.lines().zip(contents.lines());
                let line = same.take_while(|(old, new)| old == new).count() + 1;
                format!("differs from the generator's output at line {line}")
            }
            Err(error) => format!("cannot be read ({error})"),
        };
        bail!("{shown} {problem}: run `cargo xtask codegen` and commit the result");
    }
    if let Some(folder) = full.parent() {
        fs::create_dir_all(folder)?;
    }
    fs::write(&full, contents).with_context(|| format!("cannot write {shown}"))?;
    println!("wrote {shown}");
    Ok(())
}
