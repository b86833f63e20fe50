//! `cargo xtask codegen`: writes the checked-in generated files, or checks that they are current.

mod bindings;
mod cache;
mod header;
mod images;
mod layouts;
mod output;
mod ptx;

/// Regenerates every generated file. With `check`, changes nothing and fails on any difference.
pub fn run(check: bool) -> anyhow::Result<()> {
    ptx::run(check)?;
    bindings::run(check)
}
