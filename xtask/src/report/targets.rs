//! The list of targets, and what a run lacks.

use super::{ABSENT, Row, Run, cases, table};

/// What the rows of one target share: the quantiles of one of the explorer's families count as one.
fn name(row: &Row) -> String {
    match row.case.split_once(' ') {
        Some((family, _)) if row.peer_name == "the limit" => family.into(),
        _ => row.label(),
    }
}

pub(super) fn list(run: &Run) -> String {
    let rows = Vec::from_iter(run.rows.iter().filter(|row| !row.target.is_empty()));
    let targets = Vec::from_iter(rows.chunk_by(|a, b| name(a) == name(b)));
    let met = targets
        .iter()
        .filter(|rows| rows.iter().all(|row| row.verdict == "ok"));
    let line = |rows: &&[&Row]| {
        let each =
            |cell: fn(&Row) -> String| Vec::from_iter(rows.iter().map(|row| cell(row))).join(", ");
        vec![
            format!("`{}`", name(rows[0])),
            cases::peer(rows[0]),
            // Two decimals could make a miss look equal to its target.
            each(|row| {
                row.ratio
                    .map_or_else(|| row.our_text(), |it| format!("{it:.3}"))
            }),
            each(|row| row.target.clone()),
            each(|row| match &*row.verdict {
                "ok" => "met".into(),
                "MISS" => "**missed**".into(),
                _ => ABSENT.into(),
            }),
        ]
    };
    format!(
        "This run meets {} of the {} targets.\n\n{}",
        met.count(),
        targets.len(),
        table(
            "Case | Peer | Ratio | Target | Result",
            targets.iter().map(line)
        )
    )
}

/// A sentence that names the cases which failed or never ended, if there are any.
pub(super) fn gaps(run: &Run) -> Option<String> {
    let failed = run.rows.iter().filter(|row| row.verdict == "ERROR");
    let cases = failed.map(|row| &row.case).chain(&run.unfinished);
    let mut cases = Vec::from_iter(cases.map(|case| format!("`{case}`")));
    cases.dedup();
    (!cases.is_empty()).then(|| {
        format!(
            "These cases failed or did not finish: {}.",
            cases.join(", ")
        )
    })
}
