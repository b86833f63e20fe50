//! Draws throughput by size as SVG: a panel for each direction.

use std::fmt::Write;

use anyhow::{Result, ensure};

use super::{Row, Run};

// The background is transparent, so every colour has to read on both white and black.
const INK: &str = "#788391";
const SERIES: [(&str, &str, &str); 2] = [
    ("cuda-copy", "#2f81f7", "none"),
    ("cudarc", "#d9730d", "6 4"),
];

const WIDTH: f64 = 880.0;
const HEIGHT: f64 = 390.0;
const PANEL_WIDTH: f64 = 360.0;
const TOP: f64 = 44.0;
const BOTTOM: f64 = 310.0;

/// One size, and the rate of each series in GB/s.
struct Point {
    bytes: u64,
    rates: [f64; 2],
}

impl Point {
    fn of(row: &Row) -> Option<Self> {
        let figures = [row.ours.as_ref()?, row.peer.as_ref()?];
        let bytes = figures[0].moved.filter(|&bytes| bytes > 0)?;
        let rates = figures.map(|figure| bytes as f64 / figure.value / 1e9);
        rates
            .iter()
            .all(|rate| rate.is_finite())
            .then_some(Self { bytes, rates })
    }
}

fn sweep(run: &Run, prefix: &str) -> Result<Vec<Point>> {
    let rows = run
        .rows
        .iter()
        .filter(|row| row.case.starts_with(prefix) && row.setting.is_empty());
    let mut points: Vec<_> = rows.filter_map(Point::of).collect();
    ensure!(
        points.len() > 1,
        "the run has too few `{prefix}` rows to plot: run the benchmark with no filter and no settings"
    );
    points.sort_by_key(|point| point.bytes);
    Ok(points)
}

pub(super) fn draw(run: &Run) -> Result<String> {
    let (up, down) = (sweep(run, "size-up-")?, sweep(run, "size-down-")?);
    let fastest = up
        .iter()
        .chain(&down)
        .flat_map(|point| point.rates)
        .fold(1.0, f64::max);
    // The distance between grid lines: the least round number that needs at most six of them.
    let step = (0..)
        .flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10_f64.powi(power)))
        .find(|step| fastest <= 6.0 * step)
        .expect("the search is endless");
    let lines = (fastest / step).ceil() as u32;

    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13" fill="{INK}" text-anchor="middle">
<title>Throughput by transfer size, from and to ordinary memory</title>
"#
    );
    panel(&mut svg, 50.0, "Host to device", &up, step, lines)?;
    panel(&mut svg, 490.0, "Device to host", &down, step, lines)?;
    let machine = run.machine.replace('&', "&amp;").replace('<', "&lt;");
    let (x, y) = (WIDTH / 2.0, HEIGHT - 10.0);
    writeln!(
        svg,
        r#"<text x="{x}" y="{y}" font-size="12">{machine}</text>"#
    )?;
    Ok(svg + "</svg>\n")
}

fn panel(
    svg: &mut String,
    left: f64,
    title: &str,
    points: &[Point],
    step: f64,
    lines: u32,
) -> Result<()> {
    let log = |point: &Point| (point.bytes as f64).log2();
    let (first, last) = (log(&points[0]), log(&points[points.len() - 1]));
    let x = |point: &Point| left + PANEL_WIDTH * (log(point) - first) / (last - first);
    let y = |rate: f64| BOTTOM - (BOTTOM - TOP) * rate / (step * f64::from(lines));
    let mut text = |x: f64, y: f64, style: &str, words: &str| {
        writeln!(svg, r#"<text x="{x:.1}" y="{y:.1}"{style}>{words}</text>"#)
    };

    let (middle, at_end) = (left + PANEL_WIDTH / 2.0, r#" text-anchor="end""#);
    text(
        middle,
        TOP - 20.0,
        r#" font-size="15" font-weight="bold""#,
        title,
    )?;
    text(middle, BOTTOM + 42.0, "", "transfer size (log scale)")?;
    text(left - 8.0, TOP - 20.0, at_end, "GB/s")?;
    for point in points.iter().step_by(2) {
        text(x(point), BOTTOM + 20.0, "", &size_label(point.bytes))?;
    }
    let rates = (0..=lines).map(|line| step * f64::from(line));
    for rate in rates.clone() {
        text(left - 8.0, y(rate) + 4.0, at_end, &rate.to_string())?;
    }
    let legend = |series: usize| TOP + 14.0 + 18.0 * series as f64;
    for (series, (name, colour, _)) in SERIES.into_iter().enumerate() {
        let style = format!(r#" text-anchor="start" fill="{colour}""#);
        text(left + 46.0, legend(series) + 4.0, &style, name)?;
    }

    let grid: String = rates
        .map(|rate| format!("M{left} {:.1}h{PANEL_WIDTH}", y(rate)))
        .collect();
    writeln!(
        svg,
        r#"<path d="{grid}" stroke="{INK}" stroke-opacity="0.3"/>"#
    )?;
    for (series, (_, colour, dashes)) in SERIES.into_iter().enumerate() {
        let mut curve = format!("M{} {}h28", left + 10.0, legend(series));
        for (index, point) in points.iter().enumerate() {
            let (x, y) = (x(point), y(point.rates[series]));
            write!(curve, "{}{x:.1} {y:.1}", if index == 0 { 'M' } else { 'L' })?;
            writeln!(
                svg,
                r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#
            )?;
        }
        writeln!(
            svg,
            r#"<path d="{curve}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>"#
        )?;
    }
    Ok(())
}

fn size_label(bytes: u64) -> String {
    let power = (bytes.ilog2() / 10).min(3);
    let unit = ["B", "KiB", "MiB", "GiB"][power as usize];
    format!("{} {unit}", bytes >> (10 * power))
}
