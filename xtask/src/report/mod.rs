//! `cargo xtask report`: puts a benchmark run's table and plots into the docs.

mod plot;
mod table;

use std::fs;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::tool::workspace_root;

const PAGE: &str = "docs/performance.md";
const OPEN: &str = "<!-- table -->";
const CLOSE: &str = "<!-- /table -->";

/// What we need of the JSON that `cargo xtask bench` saves.
#[derive(Deserialize)]
struct Run {
    machine: String,
    rows: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    case: String,
    /// Empty for the default settings.
    setting: String,
    /// Empty unless the case is a sweep.
    point: String,
    peer_name: String,
    ours: Option<Figure>,
    peer: Option<Figure>,
    ratio: Option<f64>,
    /// Its quartiles, where the contenders took turns.
    spread: Option<[f64; 2]>,
    target: String,
    verdict: String,
}

#[derive(Deserialize)]
struct Figure {
    /// Seconds, for a transfer or a product.
    value: f64,
    text: String,
    moved: Option<u64>,
}

/// Writes nothing unless the page and every plot can be made.
pub fn run(json: &str) -> Result<()> {
    let text = fs::read_to_string(json).with_context(|| format!("cannot read {json}"))?;
    let run: Run = serde_json::from_str(&text)
        .with_context(|| format!("{json} is not the output of `cargo xtask bench`"))?;
    let root = workspace_root();
    let page =
        fs::read_to_string(root.join(PAGE)).with_context(|| format!("cannot read {PAGE}"))?;
    let mut files = vec![(PAGE, with_table(&page, &run)?)];
    for plot in &plot::PLOTS {
        files.push((plot.path, plot.draw(&run)?));
    }
    for (path, contents) in files {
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
    let table = table::markdown(run).context("the run has none of the manual's rows")?;
    let families = table::families(run);
    Ok(format!(
        "{before}{OPEN}\n\n{}\n\n{table}\n{families}{CLOSE}{after}",
        run.machine
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run() -> Run {
        let figure = serde_json::json!({ "value": 2e-6, "text": "2 µs" });
        let row = |ratio| {
            serde_json::json!({
                "case": "gemm-experts", "setting": "", "point": "", "peer_name": "raw grouped",
                "ours": figure, "peer": figure, "ratio": ratio, "target": "≥ 1", "verdict": "MISS",
                "spread": [0.4, 0.95],
            })
        };
        serde_json::from_value(
            serde_json::json!({ "machine": "A card", "rows": [row(0.9), row(0.5)] }),
        )
        .unwrap()
    }

    #[test]
    fn only_the_text_between_the_markers_is_replaced() {
        let page = with_table(&format!("top\n{OPEN}\nold\n{CLOSE}\nend\n"), &run()).unwrap();
        let table = "A card\n\n| What | Case | Ours | Peer | Its figure | Ratio | Target |\n|---|---|---|---|---|---|---|\n\
                     | 64 `bf16` experts | `gemm-experts` | 2 µs | raw grouped | 2 µs | 0.50 (0.40–0.95) | ≥ 1, missed |";
        assert_eq!(page, format!("top\n{OPEN}\n\n{table}\n\n{CLOSE}\nend\n"));
        assert_eq!(with_table(&page, &run()).unwrap(), page);
    }

    #[test]
    fn a_family_of_the_explorer_gets_a_line() {
        let mut run = run();
        for (what, ratio, target, verdict) in [
            ("median", 0.8, "≥ 0.75", "ok"),
            ("5th percentile", 0.4, "≥ 0.5", "MISS"),
            ("worst", 0.3, "", ""),
            ("slower than cuBLAS", 0.0, "0", "MISS"),
        ] {
            let row = serde_json::json!({
                "case": format!("explore-tall {what}"), "setting": "", "point": "", "peer_name": "",
                "ours": { "value": 2, "text": "2 of 9" }, "ratio": ratio, "target": target, "verdict": verdict,
            });
            run.rows.push(serde_json::from_value(row).unwrap());
        }
        let page = with_table(&format!("{OPEN}{CLOSE}"), &run).unwrap();
        let line = "`explore-tall` | 0.80 (≥ 0.75) | 0.40 (≥ 0.5, missed) | 0.30 | 2 of 9 |";
        assert!(page.ends_with(&format!("{line}\n\n{CLOSE}")), "{page}");

        (run.rows.iter_mut()).for_each(|row| row.case = row.case.replace("tall", "fill"));
        let page = with_table(&format!("{OPEN}{CLOSE}"), &run).unwrap();
        let line = "|---|\n| `fill` | 0.80 (≥ 0.75) | 0.40 (≥ 0.5, missed) | 0.30 |";
        assert!(page.ends_with(&format!("{line}\n\n{CLOSE}")), "{page}");
    }

    #[test]
    fn a_page_without_markers_is_refused() {
        let error = with_table(&format!("{CLOSE}\n{OPEN}"), &run()).unwrap_err();
        assert!(error.to_string().contains("no place for the table"));
    }

    #[test]
    fn a_run_without_the_size_sweep_is_not_plotted() {
        assert!(
            plot::PLOTS[0]
                .draw(&run())
                .unwrap_err()
                .to_string()
                .contains("size-up-")
        );
    }
}
