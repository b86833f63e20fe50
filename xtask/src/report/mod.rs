//! `cargo xtask report`: puts a benchmark run's tables and plots into the manual and the README.

mod cases;
mod explorer;
mod plot;
mod targets;
#[cfg(test)]
mod tests;

use std::fs;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::tool::workspace_root;

const PAGE: &str = "docs/performance.md";
const README: &str = "README.md";
const CLOSE: &str = "<!-- /table -->";
const ABSENT: &str = "not measured";

/// What we need of the JSON that `cargo xtask bench` saves.
#[derive(Deserialize)]
struct Run {
    machine: String,
    /// Those of the random products and of the random transfers.
    seeds: [u32; 2],
    /// The cases that had not ended when the file was last saved.
    unfinished: Vec<String>,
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

impl Run {
    fn measured(&self) -> impl Iterator<Item = &Row> {
        self.rows.iter().filter(|row| row.ours.is_some())
    }

    fn find(&self, label: &str) -> Option<&Row> {
        self.measured().find(|row| row.label() == label)
    }

    fn cell(&self, label: &str, text: fn(&Row) -> String) -> String {
        self.find(label).map_or(ABSENT.into(), text)
    }
}

impl Row {
    /// The row's name in the benchmark's own table.
    fn label(&self) -> String {
        let parts = [&self.case, &self.setting, &self.point].map(String::as_str);
        Vec::from_iter(parts.into_iter().filter(|it| !it.is_empty())).join(" ")
    }

    fn our_text(&self) -> String {
        (self.ours.as_ref()).map_or_else(String::new, |it| it.text.clone())
    }

    fn ratio_text(&self) -> String {
        match self.ratio {
            None => String::new(),
            // Two decimals would show these as 0 or as 1.
            Some(ratio @ (..0.01 | 0.995..1.0)) => format!("{:.3}", ratio.min(0.999)),
            Some(ratio @ 10.0..) => format!("{ratio:.1}"),
            Some(ratio) => format!("{ratio:.2}"),
        }
    }
}

/// A Markdown table. The headings are separated by `|`.
fn table(headings: &str, lines: impl IntoIterator<Item = Vec<String>>) -> String {
    let rule = "---|".repeat(headings.split('|').count());
    let lines = lines
        .into_iter()
        .map(|cells| format!("| {} |\n", cells.join(" | ")));
    format!("| {headings} |\n|{rule}\n{}", String::from_iter(lines))
}

/// Writes nothing unless both pages and every plot can be made.
pub fn run(json: &str) -> Result<()> {
    let text = fs::read_to_string(json).with_context(|| format!("cannot read {json}"))?;
    let run: Run = serde_json::from_str(&text)
        .with_context(|| format!("{json} is not the output of `cargo xtask bench`"))?;
    let (root, mut files) = (workspace_root(), Vec::new());
    for (path, blocks) in [
        (PAGE, page_blocks(&run)),
        (README, vec![("table", readme_block(&run))]),
    ] {
        let page =
            fs::read_to_string(root.join(path)).with_context(|| format!("cannot read {path}"))?;
        files.push((
            path,
            fill(page, &blocks).with_context(|| format!("cannot update {path}"))?,
        ));
    }
    for plot in &plot::PLOTS {
        files.push((plot.path, plot.draw(&run)?));
    }
    for (path, contents) in files {
        fs::write(root.join(path), contents).with_context(|| format!("cannot write {path}"))?;
        println!("wrote {path}");
    }
    if let Some(gaps) = targets::gaps(&run) {
        eprintln!("warning: {gaps}");
    }
    Ok(())
}

/// The words in an opening marker, and the text that goes behind it.
type Block = (&'static str, String);

fn provenance(run: &Run) -> String {
    let ([products, transfers], machine) = (run.seeds, &run.machine);
    let gaps = targets::gaps(run).map_or_else(String::new, |it| format!(" {it}"));
    format!(
        "All figures are from one run on {machine}. The explorer's seeds were {products} for products and {transfers} for transfers.{gaps}\n"
    )
}

fn page_blocks(run: &Run) -> Vec<Block> {
    vec![
        ("table", [provenance(run), targets::list(run)].join("\n")),
        ("table: transfers", cases::section(run, cases::TRANSFERS)),
        ("table: random transfers", explorer::transfers(run)),
        ("table: swaps", cases::swaps(run)),
        (
            "table: small calls",
            cases::section(run, cases::SMALL_CALLS),
        ),
        ("table: products", cases::section(run, cases::PRODUCTS)),
        ("table: random products", explorer::products(run)),
        ("table: routed", cases::routed(run)),
        ("table: indices", cases::section(run, cases::INDICES)),
        ("table: mappings", cases::section(run, cases::MAPPINGS)),
        ("table: others", cases::others(run)),
    ]
}

fn readme_block(run: &Run) -> String {
    [
        provenance(run),
        cases::headlines(run),
        explorer::pooled(run),
        cases::losses(run),
    ]
    .join("\n")
}

/// Replaces what is between each block's markers.
fn fill(mut page: String, blocks: &[Block]) -> Result<String> {
    for (name, text) in blocks {
        let open = format!("<!-- {name} -->");
        let parts = page.split_once(&open).and_then(|(before, rest)| {
            let (old, after) = rest.split_once(CLOSE)?;
            // Otherwise the closing marker is the next block's, and prose would be lost.
            (!old.contains("<!-- table")).then_some((before, after))
        });
        let (before, after) = parts.with_context(|| {
            format!("it has no place for a table: add `{open}` and then `{CLOSE}`")
        })?;
        page = format!("{before}{open}\n\n{text}\n{CLOSE}{after}");
    }
    Ok(page)
}
