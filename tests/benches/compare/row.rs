//! The rows of the table, and their text.

use serde::{Deserialize, Serialize};

use crate::{KIB, MIB};

/// A measured quantity.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Figure {
    /// In seconds or bytes; the median, where there are samples.
    pub value: f64,
    pub text: String,
    pub samples: Vec<f64>,
    /// The bytes moved in that time, for a transfer.
    pub moved: Option<usize>,
}

impl Figure {
    pub fn seconds(samples: Vec<f64>) -> Self {
        let [_, value, _] = quartiles(samples.clone());
        let (unit, scale) = [("s", 1.0), ("ms", 1e3), ("µs", 1e6)]
            .into_iter()
            .find(|(_, scale)| value * scale >= 1.0)
            .unwrap_or(("ns", 1e9));
        let text = format!("{} {unit}", three_digits(value * scale));
        Self {
            value,
            text,
            samples,
            moved: None,
        }
    }

    pub fn memory(bytes: usize) -> Self {
        Self {
            value: bytes as f64,
            text: format!("{} MiB", three_digits(bytes as f64 / MIB as f64)),
            ..Self::default()
        }
    }

    /// The time for each of `count` things that took this time together.
    pub fn per(self, count: usize) -> Self {
        Self::seconds(
            self.samples
                .iter()
                .map(|time| time / count as f64)
                .collect(),
        )
    }

    /// Notes that `bytes` were moved in this time. Small transfers are still shown by their latency.
    pub fn moving(mut self, bytes: usize) -> Self {
        if bytes >= 256 * KIB {
            self.text = format!("{} GB/s", three_digits(bytes as f64 / self.value / 1e9));
        }
        self.moved = Some(bytes);
        self
    }
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    [1, 2, 3].map(|it| (values[it * last / 4] + values[(it * last).div_ceil(4)]) / 2.0)
}

fn three_digits(value: f64) -> String {
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}")
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Row {
    pub case: String,
    /// Empty for the default settings.
    pub setting: String,
    /// Empty unless the case is a sweep.
    pub point: String,
    pub ours: Option<Figure>,
    pub peer_name: String,
    pub peer: Option<Figure>,
    pub ratio: Option<f64>,
    /// Its lower and upper quartile, where the contenders took turns.
    pub spread: Option<[f64; 2]>,
    pub target: String,
    /// `ok`, `MISS`, `ERROR`, `ABSENT` for a target that was not measured, or empty where there is no target.
    pub verdict: String,
    pub error: Option<String>,
}

impl Row {
    pub fn failure(case: &str, error: String) -> Self {
        Self {
            case: case.into(),
            verdict: "ERROR".into(),
            error: Some(error),
            ..Self::default()
        }
    }

    /// A figure that is neither a time nor a size, and has no peer.
    pub fn plain(case: String, value: f64, text: String) -> Self {
        let ours = Figure {
            value,
            text,
            ..Figure::default()
        };
        Self {
            case,
            ours: Some(ours),
            ..Self::default()
        }
    }

    /// Sets the ratio to the median of those in each round of turns.
    pub fn compare_turns(&mut self, ours: &Figure, peer: &Figure) {
        let ratios = (ours.samples.iter().zip(&peer.samples)).map(|(ours, peer)| peer / ours);
        let [low, median, high] = quartiles(ratios.collect());
        (self.ratio, self.spread) = (Some(median), Some([low, high]));
    }

    pub fn conclude(&mut self, target: String, met: bool) {
        self.target = target;
        self.verdict = if met { "ok" } else { "MISS" }.into();
    }

    pub fn cells(&self) -> [String; 7] {
        let text =
            |figure: &Option<Figure>| figure.as_ref().map(|f| f.text.clone()).unwrap_or_default();
        let spread = (self.spread).map(|it| format!(" ({})", it.map(three_digits).join("–")));
        [
            Vec::from_iter(
                [&self.case, &self.setting, &self.point]
                    .map(String::as_str)
                    .into_iter()
                    .filter(|it| !it.is_empty()),
            )
            .join(" "),
            text(&self.ours),
            self.peer_name.clone(),
            text(&self.peer),
            self.ratio.map(three_digits).unwrap_or_default() + &spread.unwrap_or_default(),
            self.target.clone(),
            self.verdict.clone(),
        ]
    }
}

/// Rows with equal keys, in order of first appearance.
fn group_by<K: PartialEq>(rows: Vec<Row>, key: impl Fn(&Row) -> K) -> Vec<Vec<Row>> {
    let mut groups: Vec<(K, Vec<Row>)> = Vec::new();
    for row in rows {
        let key = key(&row);
        match groups.iter_mut().find(|(other, _)| *other == key) {
            Some((_, group)) => group.push(row),
            None => groups.push((key, vec![row])),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

/// What the table shows. Of a sweep's points with one peer and target, that is the one with
/// the lowest ratio.
pub fn summary(rows: &[Row]) -> Vec<Row> {
    let key = |row: &Row| {
        let names = [&row.case, &row.setting, &row.peer_name, &row.target];
        (names.map(String::clone), row.error.clone())
    };
    let shown = |mut group: Vec<Row>| {
        let points = group.iter().filter(|row| !row.point.is_empty()).count();
        if points > 1 {
            group.sort_by(|a, b| a.ratio.unwrap_or(0.0).total_cmp(&b.ratio.unwrap_or(0.0)));
            group.truncate(1);
            group[0].point = format!("(lowest of {points}: {})", group[0].point);
        }
        group
    };
    group_by(rows.to_vec(), key)
        .into_iter()
        .flat_map(shown)
        .collect()
}

/// Keeps one of each row that several rounds gave: the round with the median ratio, or any error.
pub fn medians(rows: Vec<Row>) -> Vec<Row> {
    let groups = group_by(rows, |row| {
        let names = [&row.case, &row.setting, &row.point, &row.peer_name];
        (names.map(String::clone), row.error.clone())
    });
    let rank = |row: &Row| {
        row.ratio
            .or(row.ours.as_ref().map(|ours| -ours.value))
            .unwrap_or(0.0)
    };
    let median = |mut group: Vec<Row>| {
        group.sort_by(|a, b| rank(a).total_cmp(&rank(b)));
        // An error can leave two rounds, of which the worse counts.
        group.swap_remove((group.len() - 1) / 2)
    };
    groups.into_iter().map(median).collect()
}

pub const HEADINGS: [&str; 7] = [
    "case",
    "ours",
    "peer",
    "its figure",
    "ratio",
    "target",
    "result",
];

/// The table in aligned columns, followed by the text of each error.
pub fn table(rows: &[Row]) -> String {
    let mut lines = vec![HEADINGS.map(String::from)];
    lines.extend(rows.iter().map(Row::cells));
    let widths: [usize; 7] = std::array::from_fn(|column| {
        lines
            .iter()
            .map(|line| line[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let mut text = String::new();
    for line in lines {
        let cells =
            line.iter()
                .zip(widths)
                .enumerate()
                .map(|(column, (cell, width))| match column {
                    1 | 3 | 4 => format!("{cell:>width$} "),
                    _ => format!("{cell:<width$} "),
                });
        text += cells.collect::<String>().trim_end();
        text.push('\n');
    }
    text += "A ratio is our speed over the peer's, or its memory over ours: more is better.\n";
    text += "Where the two took turns, it is the median, with its quartiles.\n";
    text + &errors(rows)
}

/// A line for each row that failed.
pub fn errors(rows: &[Row]) -> String {
    rows.iter()
        .filter_map(|row| Some(format!("{}: {:.300}\n", row.case, row.error.as_ref()?)))
        .collect()
}
