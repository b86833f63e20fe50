use serde_json::{Value, json};

use super::*;

fn row(case: &str, peer: &str, ratio: f64) -> Value {
    let figure = json!({ "value": 2e-6, "text": "2 µs" });
    json!({
        "case": case, "setting": "", "point": "", "peer_name": peer,
        "ours": figure, "peer": figure, "ratio": ratio, "target": "", "verdict": "",
    })
}

fn judged(mut row: Value, target: &str, verdict: &str) -> Value {
    (row["target"], row["verdict"]) = (target.into(), verdict.into());
    row
}

fn run_of(rows: &[Value]) -> Run {
    let run = json!({ "machine": "A card", "seeds": [1, 2], "unfinished": [], "rows": rows });
    serde_json::from_value(run).unwrap()
}

#[test]
fn only_the_text_between_the_markers_is_replaced() {
    let page = |first, second| {
        format!(
            "top\n<!-- table -->{first}{CLOSE}\nmiddle\n<!-- table: b -->{second}{CLOSE}\nend\n"
        )
    };
    let blocks = [("table", "one\n".into()), ("table: b", "two\n".into())];
    let filled = fill(page("\nold\n", ""), &blocks).unwrap();
    assert_eq!(filled, page("\n\none\n\n", "\n\ntwo\n\n"));
    assert_eq!(fill(filled.clone(), &blocks).unwrap(), filled);
}

#[test]
fn a_page_without_both_markers_is_refused() {
    let unclosed = format!("<!-- table --> prose <!-- table: b -->{CLOSE}");
    for page in ["", "<!-- /table --><!-- table -->", &unclosed] {
        let error = fill(page.into(), &[("table", String::new())]).unwrap_err();
        assert!(error.to_string().contains("add `<!-- table -->`"));
    }
}

#[test]
fn the_manual_has_a_place_for_every_table() {
    let page = fs::read_to_string(workspace_root().join(PAGE)).unwrap();
    fill(page, &page_blocks(&run_of(&[]))).unwrap();
}

#[test]
fn the_losses_are_the_lowest_ratios_to_competitors() {
    let run = run_of(&[
        row("upload-256M", "cudarc", 7.0),
        row("upload-256M", "pinned rate", 0.8),
        row("size-up-1K", "cudarc", 0.95),
        row("size-up-64B", "cudarc", 0.9),
        row("fused-layer", "raw cuBLASLt", 0.998),
        row("gemm-experts", "raw grouped", 0.5),
    ]);
    let losses = cases::losses(&run);
    assert_eq!(
        Vec::from_iter(losses.lines().skip(2)),
        [
            "| 64 `bf16` experts, as a list (`gemm-experts`) | 2 µs | 0.50 × cuBLAS's grouped call |",
            "| write, at our worst size (`size-up-64B`) | 2 µs | 0.90 × cudarc |",
            "| a `bf16` layer with bias and GELU (`fused-layer`) | 2 µs | 0.998 × cuBLASLt |",
        ]
    );
}

#[test]
fn a_family_is_one_target_and_must_meet_every_quantile() {
    let list = targets::list(&run_of(&[
        judged(row("explore-tall median", "the limit", 0.8), "≥ 0.75", "ok"),
        judged(
            row("explore-tall worst", "the limit", 0.1),
            "≥ 0.15",
            "MISS",
        ),
        judged(row("round-trip", "cudarc", 1.0), "≥ 0.92", "ok"),
        row("read-256M", "cudarc", 3.0),
    ]));
    assert!(list.contains("meets 1 of the 2 targets"), "{list}");
    assert!(list.contains("| 0.800, 0.100 | ≥ 0.75, ≥ 0.15 | met, **missed** |"));
}

#[test]
fn failed_and_unfinished_cases_are_named_on_both_pages() {
    let mut run = run_of(&[judged(row("wake-8G", "", 0.0), "", "ERROR")]);
    run.unfinished.push("attach-8G".into());
    for text in [&page_blocks(&run)[0].1, &readme_block(&run)] {
        assert!(text.contains("`wake-8G`, `attach-8G`."), "{text}");
    }
}

#[test]
fn a_run_without_the_size_sweep_is_not_plotted() {
    let error = plot::PLOTS[0].draw(&run_of(&[])).unwrap_err();
    assert!(error.to_string().contains("size-up-"));
}
