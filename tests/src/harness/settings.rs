//! What the environment variables ask of a run.

use std::time::Duration;

use anyhow::{Context, Result, bail};

/// What the tests run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Backend {
    Sim,
    Gpu,
}

#[derive(Debug)]
pub(super) struct Settings {
    pub backend: Backend,
    /// Replaces the time limit of every test.
    pub timeout: Option<Duration>,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let backend = match variable("CUDA_TEST_BACKEND").as_deref() {
            None | Some("sim") => Backend::Sim,
            Some("gpu") => Backend::Gpu,
            Some(other) => bail!("CUDA_TEST_BACKEND is `{other}`: set it to `sim` or `gpu`"),
        };
        Ok(Self {
            backend,
            timeout: number("CUDA_TEST_TIMEOUT")?.map(Duration::from_secs),
        })
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

fn number(name: &str) -> Result<Option<u64>> {
    let parse = |text: String| {
        text.parse()
            .with_context(|| format!("{name} is `{text}`: set it to a whole number"))
    };
    variable(name).map(parse).transpose()
}
