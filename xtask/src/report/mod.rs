//! `cargo xtask report`: puts a benchmark run's table and plot into the docs.

mod plot;

use std::fs;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::tool::workspace_root;

const PAGE: &str = "docs/performance.md";
const PLOT: &str = "docs/throughput.svg";
const OPEN: &str = "<!-- table -->";
const CLOSE: &str = "<!-- /table -->";

/// What we need of the JSON that `cargo xtask bench` saves.
#[derive(Deserialize)]
struct Run {
    machine: String,
    headings: Vec<String>,
    /// The rows as they were printed.
    table: Vec<Vec<String>>,
    rows: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    case: String,
    /// Empty for the default settings.
    setting: String,
    ours: Option<Figure>,
    peer: Option<Figure>,
}

#[derive(Deserialize)]
struct Figure {
    /// Seconds, for a transfer.
    value: f64,
    moved: Option<u64>,
}

/// Writes nothing unless both the page and the plot can be made.
pub fn run(json: &str) -> Result<()> {
    let text = fs::read_to_string(json).with_context(|| format!("cannot read {json}"))?;
    let run: Run = serde_json::from_str(&text)
        .with_context(|| format!("{json} is not the output of `cargo xtask bench`"))?;
    let root = workspace_root();
    let page =
        fs::read_to_string(root.join(PAGE)).with_context(|| format!("cannot read {PAGE}"))?;
    let (page, plot) = (with_table(&page, &run)?, plot::draw(&run)?);
    for (path, contents) in [(PAGE, page), (PLOT, plot)] {
        fs::write(root.join(path), contents).with_context(|| format!("cannot write {path}"))?;
        println!("wrote {path}");
    }
    Ok(())
}

fn with_table(page: &str, run: &Run) -> Result<String> {
    let (before, after) = page
        .split_once(OPEN)
        .and_then(|(before, rest)| Some((before, rest.split_once(CLOSE)?.1)))
        .with_context(|| {
            format!("{PAGE} has no place for the table: add `{OPEN}` and `{CLOSE}`")
        })?;
    ensure!(!run.table.is_empty(), "the run has no rows");
    let line = |cells: &Vec<String>| format!("| {} |\n", cells.join(" | "));
    let (headings, rule) = (line(&run.headings), "|---".repeat(run.headings.len()));
    let (machine, rows): (_, String) = (&run.machine, run.table.iter().map(line).collect());
    Ok(format!(
        "{before}{OPEN}\n\n{machine}\n\n{headings}{rule}|\n{rows}\n{CLOSE}{after}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run() -> Run {
        Run {
            machine: "A card".into(),
            headings: vec!["case".into(), "result".into()],
            table: vec![vec!["up".into(), "MISS".into()]],
            rows: Vec::new(),
        }
    }

    #[test]
    fn only_the_text_between_the_markers_is_replaced() {
        let page = with_table(&format!("top\n{OPEN}\nold\n{CLOSE}\nend\n"), &run()).unwrap();
        let table = "A card\n\n| case | result |\n|---|---|\n| up | MISS |";
        assert_eq!(page, format!("top\n{OPEN}\n\n{table}\n\n{CLOSE}\nend\n"));
        assert_eq!(with_table(&page, &run()).unwrap(), page);
    }

    #[test]
    fn a_page_without_markers_is_refused() {
        let error = with_table(&format!("{CLOSE}\n{OPEN}"), &run()).unwrap_err();
        assert!(error.to_string().contains("no place for the table"));
    }

    #[test]
    fn a_run_without_the_size_sweep_is_not_plotted() {
        assert!(
            plot::draw(&run())
                .unwrap_err()
                .to_string()
                .contains("size-up-")
        );
    }
}
