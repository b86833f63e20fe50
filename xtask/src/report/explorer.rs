//! The tables of the explorer's random calls.

use super::{Row, Run, table};

/// A family, and its description. The first pools the others, except for the last.
const FAMILIES: [(&str, &str); 19] = [
    ("products", "**all products**"),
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
    ("strided", "the batch innermost, or a stride of 2"),
    ("levels", "two levels, against our flat batch"),
];

/// The same for transfers. The first pools all the others.
const TRANSFERS: [(&str, &str); 21] = [
    ("transfers", "**all transfers**"),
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

const HEADINGS: &str = "Draws | Median | 5th percentile | Worst";

/// The description, the number of draws, and their speed as a share of the limit.
fn shares(run: &Run, (family, what): (&str, &str)) -> Vec<String> {
    let cell = |name, text| run.cell(&format!("explore-{family} {name}"), text);
    let mut cells = vec![
        what.into(),
        cell("draws", Row::our_text as fn(&Row) -> String),
    ];
    cells.extend(["median", "5th percentile", "worst"].map(|name| cell(name, Row::ratio_text)));
    cells
}

fn beside_cublas(run: &Run, entry @ (family, _): (&str, &str)) -> Vec<String> {
    let slower = run.find(&format!("explore-{family} slower than cuBLAS"));
    let mut cells = shares(run, entry);
    cells.push(slower.map_or("not compared".into(), Row::our_text));
    cells
}

pub(super) fn transfers(run: &Run) -> String {
    table(
        &format!("Random transfers | {HEADINGS}"),
        TRANSFERS.map(|entry| shares(run, entry)),
    )
}

pub(super) fn products(run: &Run) -> String {
    let line = |entry @ (family, _)| {
        let mut cells = beside_cublas(run, entry);
        if entry != FAMILIES[0] {
            cells[0] += &format!(" (`explore-{family}`)");
        }
        cells
    };
    table(
        &format!("Random products | {HEADINGS} | Slower than cuBLAS"),
        FAMILIES.map(line),
    )
}

/// All products, and all transfers.
pub(super) fn pooled(run: &Run) -> String {
    table(
        &format!(
            "Random calls, as a share of the hardware's limit | {HEADINGS} | Slower than cuBLAS by over 15% + 5 µs"
        ),
        [FAMILIES[0], TRANSFERS[0]].map(|entry| beside_cublas(run, entry)),
    )
}
