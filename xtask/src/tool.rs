//! Starts other programs, and says which one failed.

use std::{
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// The root of the checkout.
pub fn workspace_root() -> PathBuf {
    let mut root = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
    root.pop();
    root
}

/// A call of the cargo that started us, in the root of the checkout.
pub fn cargo(subcommand: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.arg(subcommand).current_dir(workspace_root());
    command
}

/// Runs `command` and returns what it printed. An error names the program, never the whole
/// command, whose `Debug` form can hold the environment.
pub fn run_tool(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .with_context(|| format!("cannot start `{program}`: is it installed and on PATH?"))?;
    ensure!(
        output.status.success(),
        "`{program}` failed ({}):\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Like [`run_tool`], but the output goes to the terminal as it comes.
pub fn run_visibly(command: &mut Command) -> Result<()> {
    run_tool(command.stdout(Stdio::inherit()).stderr(Stdio::inherit())).map(drop)
}
