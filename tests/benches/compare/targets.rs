//! Every target. Only the supervisor judges rows, so no case can measure differently because of a miss.

use crate::cases::Case;
use crate::row::Row;

const CUDARC: &str = "cudarc";
const PYTORCH: &str = "torch._grouped_mm";
const LINK: &str = "pinned rate";

/// A case with its point, a peer, and the least ratio.
const RATIOS: [(&str, &str, f64); 31] = [
    ("upload-256M", CUDARC, 7.0),
    ("read-256M", LINK, 0.9),
    ("to_vec-256M", CUDARC, 8.0),
    ("f32-as-bf16-256M", LINK, 1.1),
    ("size-up-64B", CUDARC, 0.93),
    ("size-down-64B", CUDARC, 0.93),
    ("round-trip", CUDARC, 0.92),
    ("chain-500", CUDARC, 1.0),
    ("decode-eager-1", "raw", 0.9),
    ("write_many-256B", CUDARC, 40.0),
    ("download_many-256B", "batch call", 8.0),
    ("copy_blocks-device", "batch call", 100.0),
    ("pipeline", "one raw stream", 2.3),
    ("kv-swap-out 64K", "the step alone", 1.0 / 1.1),
    ("kv-swap-in 64K", "the step alone", 1.0 / 1.1),
    ("checkpoint-90", LINK, 0.82),
    ("checkpoint-18000", LINK, 0.5),
    ("gemm-scattered-64", "3 table copies", 2.2),
    ("gemm-mixed-10000", "raw grouped", 1.0),
    ("gemm-mixed-10000-replayed", "raw grouped", 8.0),
    ("gemm-experts", "raw grouped", 0.75),
    ("routed-128-experts 64 tokens nt", PYTORCH, 1.15),
    ("routed-128-experts 8192 tokens nt", PYTORCH, 0.5),
    ("indexed-f64 side 5", "our even batch", 0.8),
    ("fused-layer", "raw cuBLASLt", 0.97),
    ("fused-fp8", "our bf16 gemm", 1.6),
    ("chain-500-replayed", CUDARC, 4.5),
    ("decode-replayed-1", "raw graph", 0.97),
    ("graphs-67-memory largest first", "the largest alone", 0.8),
    ("sleep-8G", LINK, 0.35),
    ("wake-8G", LINK, 0.75),
];

/// A case of the explorer, and the least shares of the limit for its median, 5th percentile and worst draw.
const SHARES: [(&str, [f64; 3]); 8] = [
    ("explore-transfers", [0.55, 0.22, 0.1]),
    ("explore-small", [0.85, 0.6, 0.15]),
    ("explore-medium", [0.7, 0.4, 0.15]),
    ("explore-long", [0.7, 0.4, 0.15]),
    ("explore-tall", [0.75, 0.5, 0.15]),
    ("explore-experts", [0.55, 0.25, 0.15]),
    ("explore-listed", [0.38, 0.22, 0.15]),
    ("explore-complex", [0.7, 0.4, 0.15]),
];

/// This row must count no draws.
const SLOWER: &str = "explore-products slower than cuBLAS";

struct Target {
    label: String,
    peer: &'static str,
    least: f64,
}

impl Target {
    fn all() -> impl Iterator<Item = Self> {
        let ratios = RATIOS.map(|(label, peer, least)| (label.into(), peer, least));
        let shares = SHARES.into_iter().flat_map(|(case, shares)| {
            let labels = crate::explorer::QUANTILES.map(|(name, _)| format!("{case} {name}"));
            labels
                .into_iter()
                .zip(shares)
                .map(|(label, least)| (label, "the limit", least))
        });
        ratios
            .into_iter()
            .chain(shares)
            .map(|(label, peer, least)| Self { label, peer, least })
    }

    fn belongs_to(&self, case: &str) -> bool {
        self.label.split(' ').next() == Some(case)
    }

    fn applies_to(&self, row: &Row) -> bool {
        row.peer_name == self.peer && format!("{} {}", row.case, row.point).trim_end() == self.label
    }

    fn text(&self) -> String {
        format!("≥ {}", (self.least * 1e3).round() / 1e3)
    }
}

pub fn exist_for(case: &str) -> bool {
    Target::all().any(|it| it.belongs_to(case))
}

/// Gives each row that has a target its verdict.
pub fn judge(rows: &mut [Row]) {
    let targets = Vec::from_iter(Target::all());
    for row in rows {
        if let Some((target, ratio)) = targets.iter().find(|it| it.applies_to(row)).zip(row.ratio) {
            row.conclude(target.text(), ratio >= target.least);
        } else if row.case == SLOWER {
            row.conclude(
                "0".into(),
                row.ours.as_ref().is_some_and(|it| it.value == 0.0),
            );
        }
    }
}

/// A row for each target of `cases` that has no ratio. On the simulator that is an error, which catches a
/// misspelt name, unless the peer needs a GPU.
pub fn absent(rows: &[Row], cases: &[Case], smoke: bool) -> Vec<Row> {
    let is_absent = |target: &Target| {
        cases.iter().any(|case| target.belongs_to(&case.name))
            && !rows
                .iter()
                .any(|row| target.applies_to(row) && row.ratio.is_some())
    };
    let row = |target: Target| match smoke && ![CUDARC, PYTORCH].contains(&target.peer) {
        true => Row::failure(
            &target.label,
            format!("no row against `{}` has this name", target.peer),
        ),
        false => Row {
            target: target.text(),
            case: target.label,
            peer_name: target.peer.into(),
            verdict: "ABSENT".into(),
            ..Row::default()
        },
    };
    Target::all().filter(is_absent).map(row).collect()
}
