//! The rows of a run that the manual shows, in plain words.

use super::{Row, Run};

/// The case or its point, its peer if it has several, and its name in the manual.
const SHOWN: [(&str, &str, &str); 35] = [
    ("upload-256M", "cudarc", "upload 256 MiB of ordinary memory"),
    ("upload-256M", "pinned rate", "the same"),
    ("read-256M", "cudarc", "read 256 MiB into a slice"),
    ("read-256M", "pinned rate", "the same"),
    ("to_vec-256M", "cudarc", "read 256 MiB into a new vector"),
    ("size-up-64B", "cudarc", "write 64 B"),
    (
        "write_many-256B",
        "cudarc",
        "10,000 scattered writes of 256 B",
    ),
    (
        "copy_blocks-device",
        "batch call",
        "10,000 blocks of 4 KiB, on the device",
    ),
    ("checkpoint-90", "", "load a checkpoint of 90 large tensors"),
    ("checkpoint-18000", "", "load one of 18,000 small tensors"),
    ("f32-as-bf16-256M", "", "upload 256 MiB of `f32` as `bf16`"),
    (
        "u8-as-f32-256M",
        "",
        "upload 256 MiB of `u8` as scaled `f32`",
    ),
    (
        "pipeline",
        "one raw stream",
        "a step of upload, product and download",
    ),
    (
        "kv-swap-out 64K",
        "",
        "a model's step, while 256 MiB swap out",
    ),
    ("kv-swap-in 64K", "", "the same, while they swap in"),
    (
        "gemm-side-f32 4",
        "raw strided",
        "four million `f32` products of side 4",
    ),
    (
        "gemm-side-bf16 16",
        "raw strided",
        "`bf16` products of side 16",
    ),
    (
        "gemm-mixed-10000",
        "raw grouped",
        "10,000 products of random sides up to 32",
    ),
    ("gemm-mixed-10000-replayed", "", "the same, as a graph"),
    ("gemm-experts", "raw grouped", "64 `bf16` experts"),
    (
        "routed-128-experts 64 tokens nt",
        "torch._grouped_mm",
        "64 tokens, each routed to 8 of 128 `bf16` experts",
    ),
    ("routed-128-experts 64 tokens nt", "device copy", "the same"),
    (
        "routed-128-experts 8192 tokens nt",
        "",
        "8,192 tokens to those experts",
    ),
    (
        "indexed-f64",
        "",
        "262,144 indexed `f64` terms, at the worst of three sides",
    ),
    (
        "explore-named c64 3x3x3 nn beta=0 even=4000000",
        "",
        "four million complex `f32` products of side 3",
    ),
    (
        "explore-named c64 3x3x3 nc beta=0 even=4000000",
        "",
        "the same, with an adjoint",
    ),
    (
        "explore-named c64 8x8x64 nc beta=0 gram=65536",
        "",
        "65,536 complex Gram matrices of 8 × 64",
    ),
    (
        "explore-named f32 3x3x3 nn beta=0 innermost=1000000",
        "",
        "a million `f32` products of side 3, batch innermost",
    ),
    ("fused-layer", "", "a `bf16` layer with bias and GELU"),
    ("fused-fp8", "", "an 8-bit product of side 4,096"),
    ("chain-500", "cudarc", "500 times allocate, launch and drop"),
    ("chain-500-replayed", "cudarc", "the same, as a graph"),
    ("decode-eager-1", "", "a GPT-2 step, call by call"),
    ("decode-replayed-1", "", "the same, as a graph"),
    ("round-trip", "cudarc", "write 1 KiB, launch, and read 4 B"),
];

/// The explorer's families, and their names in the manual.
const FAMILIES: [(&str, &str); 18] = [
    ("small", "even batches, sides 1 to 32"),
    ("medium", "even batches, sides 8 to 128"),
    ("long", "long sums: m and n to 16, k from 64 to 8,192"),
    ("tall", "one tall or wide product, other sides to 32"),
    ("experts", "4 to 256 listed products of 1 to 8 rows"),
    ("listed", "1,024 listed products, sides 8 to 128"),
    ("shared", "one A or B for a whole batch"),
    ("mixed", "lists of mixed shapes"),
    ("padded", "padded lines"),
    ("offset", "misaligned matrices"),
    ("few", "1 to 64 products, k to 65,536"),
    ("routed", "routed rows"),
    ("skewed", "routed rows, spread unevenly"),
    ("indexed", "indexed sums, sides 1 to 32"),
    ("complex", "complex even batches, sides 1 to 32"),
    ("others-complex", "the other families in complex types"),
    (
        "levels",
        "two levels, sides 1 to 32, against the flat batch",
    ),
    ("strided", "the batch innermost, or a stride of 2"),
];

/// The same for its transfers.
const TRANSFERS: [(&str, &str); 21] = [
    ("transfers", "all of these"),
    ("write", "`write`"),
    ("read", "`read`"),
    ("write-pitched", "`write_pitched`"),
    ("read-pitched", "`read_pitched`"),
    ("pitched-device", "`copy_pitched` on the device"),
    ("pitched-up", "the same, from pinned memory"),
    ("pitched-down", "the same, to pinned memory"),
    ("pitched-host", "the same, within pinned memory"),
    ("write-many", "`write_many`"),
    ("download-many", "`download_many`"),
    ("blocks-device", "`copy_blocks` on the device"),
    ("blocks-up", "the same, from pinned memory"),
    ("blocks-down", "the same, to pinned memory"),
    ("blocks-host", "the same, within pinned memory"),
    ("upload-array", "`upload_array`"),
    ("read-array", "`read_array`"),
    ("write-as", "`write_as` and `write_scaled`"),
    ("read-as", "`read_as`"),
    ("copy-as", "`copy_as` and `copy_scaled`"),
    ("fill", "`fill`"),
];

fn miss(row: &Row) -> &'static str {
    if row.verdict == "MISS" {
        ", missed"
    } else {
        ""
    }
}

fn explored<'a>(run: &'a Run, family: &str, what: &str) -> Option<&'a Row> {
    (run.rows.iter()).find(|row| row.case == format!("explore-{family} {what}"))
}

/// The cells of a family's speed as a share of the limit, if the run has it.
fn shares(run: &Run, family: &str) -> Option<String> {
    let cell = |what| {
        let row = explored(run, family, what)?;
        Some(match (row.ratio?, row.target.as_str()) {
            (share, "") => format!(" {share:.2} |"),
            (share, target) => format!(" {share:.2} ({target}{}) |", miss(row)),
        })
    };
    ["median", "5th percentile", "worst"]
        .into_iter()
        .map(cell)
        .collect()
}

/// The explorer's tables, each with an empty line after it. A family that the run lacks is left out.
pub(super) fn families(run: &Run) -> String {
    let transfer = |(family, name)| Some(format!("| {name} |{}\n", shares(run, family)?));
    let product = |(family, name)| {
        let slower = explored(run, family, "slower than cuBLAS").and_then(|row| row.ours.as_ref());
        let slower = slower.map_or("it has no such call", |it| &it.text);
        Some(format!(
            "| {name} | `explore-{family}` |{} {slower} |\n",
            shares(run, family)?
        ))
    };
    let tables: [(&str, String); 2] = [
        (
            "| Random transfers (`explore-transfers`), as a share of the limit | Median | 5th percentile | Worst |\n|---|---|---|---|\n",
            TRANSFERS.into_iter().filter_map(transfer).collect(),
        ),
        (
            "| Random products, as a share of the limit | Case | Median | 5th percentile | Worst | Slower than cuBLAS |\n|---|---|---|---|---|---|\n",
            FAMILIES.into_iter().filter_map(product).collect(),
        ),
    ];
    let filled = tables.into_iter().filter(|(_, lines)| !lines.is_empty());
    filled
        .map(|(head, lines)| format!("{head}{lines}\n"))
        .collect()
}

/// A case that the run lacks is left out. Of a sweep, the point with the lowest ratio is shown.
pub(super) fn markdown(run: &Run) -> Option<String> {
    let line = |(case, peer, name): (&str, &str, &str)| {
        let is_it = |row: &&Row| {
            (row.case == case || format!("{} {}", row.case, row.point) == case)
                && row.setting.is_empty()
                && (peer.is_empty() || row.peer_name == peer)
        };
        let rows = run
            .rows
            .iter()
            .filter(is_it)
            .filter_map(|row| Some((row, row.ratio?)));
        let (row, ratio) = rows.min_by(|a, b| a.1.total_cmp(&b.1))?;
        let (ours, theirs) = (&row.ours.as_ref()?.text, &row.peer.as_ref()?.text);
        let (peer, target) = (&row.peer_name, &row.target);
        let spread = (row.spread).map(|[low, high]| format!(" ({low:.2}–{high:.2})"));
        let (spread, miss) = (spread.unwrap_or_default(), miss(row));
        Some(format!(
            "| {name} | `{case}` | {ours} | {peer} | {theirs} | {ratio:.2}{spread} | {target}{miss} |\n"
        ))
    };
    let lines: String = SHOWN.into_iter().filter_map(line).collect();
    let head = "| What | Case | Ours | Peer | Its figure | Ratio | Target |\n|---|---|---|---|---|---|---|\n";
    (!lines.is_empty()).then(|| format!("{head}{lines}"))
}
