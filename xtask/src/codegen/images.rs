//! The images of the product kernels, as `IMAGES` of `cuda-copy-kernels` has them. That crate cannot be asked, since
//! it builds only once they exist.

/// One compilation of a source.
pub struct Image {
    pub source: &'static str,
    pub name: String,
    /// The architecture. 8.0 adds asynchronous copies and more tensor cores, and 9.0a adds `wgmma`.
    pub target: &'static str,
    pub macros: Vec<String>,
}

/// A sheet of the routed kernel: its name, and `Sheet::extents`.
type Sheet = (&'static str, [u32; 3]);
const THIN: Sheet = ("thin", [16, 32, 256]);
const DEEP: Sheet = ("deep", [16, 32, 512]);
const WIDE: Sheet = ("wide", [32, 128, 128]);
const SQUARE: Sheet = ("square", [128, 128, 128]);

/// The images that differ from type to type.
struct Variants {
    panel_tiles: &'static [[u32; 2]],
    sheets: &'static [(Sheet, &'static str)],
    indexed_sides: &'static [(u32, &'static str)],
}

const HALVES: Variants = Variants {
    panel_tiles: &[[4, 2], [32, 8], [16, 16], [32, 16], [64, 32]],
    sheets: &[
        (THIN, "50"),
        (DEEP, "80"),
        (WIDE, "80"),
        (SQUARE, "80"),
        (SQUARE, "90a"),
    ],
    indexed_sides: &[(2, "50"), (16, "80"), (32, "80")],
};
const SINGLES: Variants = Variants {
    panel_tiles: &[[4, 2], [4, 4]],
    sheets: &[(THIN, "50"), (THIN, "80"), (WIDE, "80")],
    indexed_sides: &[(2, "50"), (8, "50"), (16, "50"), (24, "50"), (32, "50")],
};
const DOUBLES: Variants = Variants {
    panel_tiles: &[[4, 2], [32, 16]],
    indexed_sides: &[(2, "50"), (8, "80"), (16, "80"), (24, "80")],
    ..SINGLES
};
const COMPLEX_SINGLES: Variants = Variants {
    panel_tiles: &[[4, 2]],
    sheets: &[],
    indexed_sides: &[(2, "50"), (8, "50"), (16, "50")],
};
const COMPLEX_DOUBLES: Variants = Variants {
    indexed_sides: &[(2, "50"), (8, "80"), (16, "80")],
    ..COMPLEX_SINGLES
};

pub fn all() -> Vec<Image> {
    let untyped = |source: &'static str| Image {
        source,
        name: source.into(),
        target: "50",
        macros: Vec::new(),
    };
    let mut images = Vec::from(["repack", "tables", "sort", "ends"].map(untyped));
    for (element, variants) in [
        ("f16", HALVES),
        ("bf16", HALVES),
        ("f32", SINGLES),
        ("f64", DOUBLES),
        ("c64", COMPLEX_SINGLES),
        ("c128", COMPLEX_DOUBLES),
    ] {
        let mut add = |source, variant: &str, target, settings: &[String]| {
            let name = format!("{source}{variant}_{element}");
            let common = [
                format!("ENTRY=cuda_copy_{name}"),
                format!("ELEMENT={element}"),
            ];
            let macros = common
                .iter()
                .chain(settings)
                .map(|it| format!("-D{it}"))
                .collect();
            images.push(Image {
                source,
                name,
                target,
                macros,
            });
        };
        for (source, target) in [("uniform", "50"), ("uniform", "80"), ("mixed", "50")] {
            add(source, "", target, &[]);
        }
        for &[height, width] in variants.panel_tiles {
            let tile = if height < 16 {
                "ThreadTile"
            } else {
                "WarpTile"
            };
            let settings = [
                format!("TILE={tile}"),
                format!("TILE_HEIGHT={height}"),
                format!("TILE_WIDTH={width}"),
            ];
            add("panels", &format!("_{height}x{width}"), "80", &settings);
        }
        for &((name, [rows, columns, line]), target) in variants.sheets {
            let settings = [
                format!("SHEET_ROWS={rows}"),
                format!("SHEET_COLUMNS={columns}"),
                format!("SHEET_LINE_BYTES={line}"),
            ];
            add("routed", &format!("_{name}"), target, &settings);
        }
        for &(side, target) in variants.indexed_sides {
            add(
                "indexed",
                &format!("_{side}x{side}"),
                target,
                &[format!("TILE_SIDE={side}")],
            );
        }
    }
    images
}
