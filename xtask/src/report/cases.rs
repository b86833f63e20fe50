//! The tables of the fixed cases.

use super::{Row, Run, table};

/// A row's label, and its description. A label that ends in `*` stands for the lowest ratio among those
/// that start so.
type Entry = (&'static str, &'static str);

pub(super) const TRANSFERS: &[Entry] = &[
    ("upload-256M", "upload 256 MiB of pageable memory"),
    ("read-256M", "read 256 MiB into a slice"),
    ("to_vec-256M", "read 256 MiB into a new vector"),
    ("size-up-*", "write, at our worst size"),
    ("size-down-*", "read, at our worst size"),
    ("write_many-256B", "10,000 scattered writes of 256 B"),
    ("download_many-256B", "10,000 scattered reads of 256 B"),
    ("copy_blocks-device", "10,000 device copies of 4 KiB"),
    ("checkpoint-90", "load a checkpoint of 90 large tensors"),
    ("checkpoint-18000", "load a checkpoint of 18,000 tensors"),
    ("f32-as-bf16-256M", "upload 256 MiB of `f32` as `bf16`"),
    ("pipeline", "a step of upload, GEMM and download"),
];

pub(super) const SMALL_CALLS: &[Entry] = &[
    ("size-up-64B", "write 64 B"),
    ("size-down-64B", "read 64 B"),
    ("round-trip", "write 1 KiB, launch, and read 4 B"),
    ("threads-16-*", "16 threads' round trips, at our worst size"),
    ("chain-500", "500 times allocate, launch and drop"),
    ("chain-500-replayed", "500 launches, as a graph"),
    ("decode-eager-1", "a GPT-2 step, call by call"),
    ("decode-eager-16", "a GPT-2 step of 16 rows, call by call"),
    ("decode-replayed-1", "a GPT-2 step, as a graph"),
    ("decode-replayed-16", "a GPT-2 step of 16 rows, as a graph"),
];

pub(super) const PRODUCTS: &[Entry] = &[
    ("gemm-side-f32 4", "four million `f32` products of side 4"),
    ("gemm-side-bf16 16", "`bf16` products of side 16"),
    ("gemm-side-*", "square products, at our worst type and side"),
    ("gemm-scattered-8", "8 scattered products of side 32"),
    ("gemm-scattered-64", "64 scattered products of side 32"),
    ("gemm-separate-64", "64 products in separate buffers"),
    ("gemm-mixed-10000", "10,000 products of random sides to 32"),
    (
        "gemm-mixed-10000-replayed",
        "10,000 mixed products, as a graph",
    ),
    ("gemm-experts", "64 `bf16` experts, as a list"),
    (
        "gemm-long-mended *",
        "a long sum that cuBLAS gets wrong, at our worst shape",
    ),
    ("fused-layer", "a `bf16` layer with bias and GELU"),
    ("fused-fp8", "an 8-bit product of side 4,096"),
];

pub(super) const INDICES: &[Entry] = &[
    (
        "routed-128-experts 64 tokens nt",
        "64 tokens, each routed to 8 of 128 `bf16` experts",
    ),
    (
        "routed-128-experts *",
        "routing to 128 experts, at our worst batch",
    ),
    (
        "routed-8-experts *",
        "routing to 8 experts, at our worst batch",
    ),
    ("routed-adapters", "64 rows through 32 adapters of rank 16"),
    (
        "indexed-f64 side 5",
        "262,144 indexed `f64` terms of side 5",
    ),
    (
        "indexed-f64 side 13",
        "262,144 indexed `f64` terms of side 13",
    ),
    (
        "indexed-f64 side 23",
        "262,144 indexed `f64` terms of side 23",
    ),
];

pub(super) const MAPPINGS: &[Entry] = &[
    ("sleep-8G", "the first sleep of 8 GiB"),
    (
        "sleep-8G-kept",
        "device memory that the sleep does not free",
    ),
    ("wake-8G", "wake 8 GiB"),
    ("discard-8G", "discard 8 GiB, and wake it"),
    ("attach-8G", "attach 8 GiB from another process"),
    ("mapped-*", "a product or copy in a mapping, at our worst"),
];

const MAIN: [&[Entry]; 5] = [TRANSFERS, SMALL_CALLS, PRODUCTS, INDICES, MAPPINGS];

const PYTORCH: &str = "torch._grouped_mm";

/// The main rows that the README opens with, and their peers.
const HEADLINES: [(&str, &str); 9] = [
    ("upload-256M", "cudarc"),
    ("read-256M", "cudarc"),
    ("checkpoint-90", "pinned rate"),
    ("write_many-256B", "cudarc"),
    ("pipeline", "one raw stream"),
    ("gemm-side-f32 4", "raw strided"),
    ("gemm-mixed-10000-replayed", "raw grouped"),
    ("routed-128-experts 64 tokens nt", PYTORCH),
    ("chain-500-replayed", "cudarc"),
];

/// The peers that a program could use in our place, and their names for a reader. Any other peer is a limit
/// of the hardware, or a call of ours.
const COMPETITORS: [(&str, &str); 14] = [
    ("cudarc", "cudarc"),
    (PYTORCH, "`torch._grouped_mm`"),
    ("raw", "raw CUDA calls"),
    ("raw graph", "a raw CUDA graph"),
    ("one raw stream", "raw calls on one stream"),
    ("cuMemcpyHtoD", "`cuMemcpyHtoD`"),
    ("cuMemcpyDtoH", "`cuMemcpyDtoH`"),
    ("batch call", "`cuMemcpyBatchAsync`"),
    ("raw cuBLAS", "`cublasGemmEx`"),
    ("raw cuBLASLt", "cuBLASLt"),
    ("raw strided", "cuBLAS's strided call"),
    ("raw grouped", "cuBLAS's grouped call"),
    ("3 table copies", "cuBLAS, with its tables uploaded"),
    ("resident table", "cuBLAS, with its tables on the device"),
];

fn competitor(row: &Row) -> Option<&'static str> {
    let found = COMPETITORS.iter().find(|(peer, _)| *peer == row.peer_name);
    found.map(|(_, name)| *name)
}

pub(super) fn peer(row: &Row) -> String {
    competitor(row).unwrap_or(&row.peer_name).into()
}

fn matches(pattern: &str, row: &Row) -> bool {
    match pattern.strip_suffix('*') {
        Some(start) => row.label().starts_with(start),
        None => row.label() == pattern,
    }
}

/// The row of each entry for each of its peers, with its description. No row comes twice.
fn select<'a>(run: &'a Run, entries: &[Entry]) -> Vec<(&'static str, &'a Row)> {
    let mut chosen = Vec::<(_, &Row)>::new();
    for &(pattern, what) in entries {
        let rows = Vec::from_iter(run.measured().filter(|row| matches(pattern, row)));
        for row in &rows {
            let alike = rows.iter().filter(|it| it.peer_name == row.peer_name);
            let lowest =
                alike.min_by(|a, b| a.ratio.unwrap_or(0.0).total_cmp(&b.ratio.unwrap_or(0.0)));
            let is_new = |row: &&&Row| !chosen.iter().any(|(_, it)| std::ptr::eq(*it, **row));
            chosen.extend(lowest.filter(is_new).map(|row| (what, *row)));
        }
    }
    chosen
}

fn cells(row: &Row) -> Vec<String> {
    let spread = (row.spread).map(|[low, high]| format!(" ({low:.2}–{high:.2})"));
    vec![
        format!("`{}`", row.label()),
        row.our_text(),
        peer(row),
        (row.peer.as_ref()).map_or_else(String::new, |it| it.text.clone()),
        row.ratio_text() + &spread.unwrap_or_default(),
    ]
}

pub(super) fn section(run: &Run, entries: &[Entry]) -> String {
    let line = |(what, row): (&str, _)| [vec![what.into()], cells(row)].concat();
    table(
        "What | Case | Ours | Peer | Its figure | Ratio",
        select(run, entries).into_iter().map(line),
    )
}

/// Every row that no other table covers.
pub(super) fn others(run: &Run) -> String {
    let is_shown = |row: &Row| {
        let is_fixed = ["explore-named ", "explore-limit "]
            .iter()
            .any(|it| row.case.starts_with(it));
        row.case.starts_with("explore-") && !is_fixed
            || row.case.starts_with("kv-swap-")
            || MAIN
                .into_iter()
                .flatten()
                .any(|(pattern, _)| matches(pattern, row))
    };
    table(
        "Case | Ours | Peer | Its figure | Ratio",
        run.measured().filter(|row| !is_shown(row)).map(cells),
    )
}

pub(super) fn swaps(run: &Run) -> String {
    let line = |kib| {
        let mut cells = vec![format!("{kib} KiB")];
        for way in ["out", "in"] {
            let label = format!("kv-swap-{way} {kib}K");
            cells.push(run.cell(&label, Row::ratio_text));
            cells.push(run.cell(&format!("{label}, the host"), Row::our_text));
        }
        cells
    };
    table(
        "Blocks | Speed while they swap out | Host time | Speed while they swap in | Host time",
        [64, 16, 4].map(line),
    )
}

pub(super) fn routed(run: &Run) -> String {
    let line = |tokens| {
        let columns = [(128, "nt"), (128, "nn"), (8, "nt"), (8, "nn")];
        let ratios = columns.map(|(experts, layout)| {
            let label = format!("routed-{experts}-experts {tokens} tokens {layout}");
            let row = run
                .measured()
                .find(|row| row.label() == label && row.peer_name == PYTORCH);
            row.map_or(super::ABSENT.into(), Row::ratio_text)
        });
        [&[format!("{tokens}")], &ratios[..]].concat()
    };
    table(
        "Tokens | 128 experts, `nt` | 128 experts, `nn` | 8 experts, `nt` | 8 experts, `nn`",
        [1, 8, 64, 256, 1024, 8192].map(line),
    )
}

fn brief((what, row): (&str, &Row)) -> Vec<String> {
    vec![
        what.into(),
        row.our_text(),
        format!("{} × {}", row.ratio_text(), peer(row)),
    ]
}

pub(super) fn headlines(run: &Run) -> String {
    let is_headline = |(_, row): &(&str, &Row)| HEADLINES.contains(&(&row.label(), &row.peer_name));
    let rows = select(run, &MAIN.concat()).into_iter().filter(is_headline);
    table("Best cases | cuda-copy | Speed", rows.map(brief))
}

/// The main rows in which a competitor is faster, the worst first.
pub(super) fn losses(run: &Run) -> String {
    let mut rows = select(run, &MAIN.concat());
    rows.retain(|(_, row)| competitor(row).is_some() && row.ratio.is_some_and(|it| it < 1.0));
    rows.sort_by(|a, b| {
        a.1.ratio
            .unwrap_or(0.0)
            .total_cmp(&b.1.ratio.unwrap_or(0.0))
    });
    let line = |(what, row): (&str, &Row)| brief((&format!("{what} (`{}`)", row.label()), row));
    table(
        "Where we lose | cuda-copy | Speed",
        rows.into_iter().map(line),
    )
}
