//! The table of kernels: the PTX of each, and the GPUs that it loads on.

use super::{MOST_INDEX_THREADS, MOST_THREADS, Sheet, Tile};

/// The type of A and B.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Input {
    F16,
    Bf16,
    F32,
    F64,
    C64,
    C128,
}

impl Input {
    /// Every type.
    pub const ALL: [Self; 6] = [
        Self::F16,
        Self::Bf16,
        Self::F32,
        Self::F64,
        Self::C64,
        Self::C128,
    ];

    /// Whether it is a pair of `f32` or of `f64`.
    #[inline]
    pub const fn is_complex(self) -> bool {
        matches!(self, Self::C64 | Self::C128)
    }

    /// The size of an element.
    #[inline]
    pub fn bytes(self) -> u32 {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 | Self::C64 => 8,
            Self::C128 => 16,
        }
    }

    /// Whether so many blocks should read an operand of so many elements through the L1 cache.
    pub(super) fn is_hot(self, elements: u64, blocks: u32) -> bool {
        /// What is left of that cache beside the most shared memory, with room to spare.
        const HOT_BYTES: u64 = 16 << 10;
        elements <= HOT_BYTES / u64::from(self.bytes()) && blocks > 1000
    }

    /// The size of a sum.
    #[inline]
    pub fn sum_bytes(self) -> u32 {
        self.bytes().max(4)
    }
}

/// What a kernel does: see the [module](super).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Uniform(Input),
    Panels(Input, Tile),
    Mixed(Input),
    Repack,
    Tables,
    Sort,
    Routed(Input, Sheet),
    Ends,
    Indexed(Input, Tile),
}

/// A module with one kernel, so that a first product waits for no other to be compiled.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    /// What the kernel does.
    pub kind: Kind,
    /// Its name.
    pub entry: &'static str,
    /// The compute capabilities that it loads on, as the least and the greatest major version.
    pub majors: (u32, u32),
    /// The text.
    pub ptx: &'static str,
}

macro_rules! majors {
    ("50") => {
        (5, u32::MAX)
    };
    ("80") => {
        (8, u32::MAX)
    };
    ("90a") => {
        (9, 9)
    };
}

macro_rules! image {
    ($kind:expr, $name:expr, $target:tt) => {
        Image {
            kind: $kind,
            entry: concat!("cuda_copy_", $name),
            majors: majors!($target),
            ptx: include_str!(concat!("ptx/", $name, "_sm", $target, ".ptx")),
        }
    };
}

macro_rules! images {
    ($(
        $input:ident $name:literal:
        panels $($tile:ident $sides:literal),*;
        routed $($sheet:ident $sheet_name:literal $sheet_target:tt),*;
        indexed $($own:ident $own_sides:literal $own_target:tt),*;
    )*) => {
        [
            $(
                image!(Kind::Uniform(Input::$input), concat!("uniform_", $name), "50"),
                image!(Kind::Uniform(Input::$input), concat!("uniform_", $name), "80"),
                $(image!(
                    Kind::Panels(Input::$input, Tile::$tile),
                    concat!("panels_", $sides, "_", $name),
                    "80"
                ),)*
                image!(Kind::Mixed(Input::$input), concat!("mixed_", $name), "50"),
                $(image!(
                    Kind::Routed(Input::$input, Sheet::$sheet),
                    concat!("routed_", $sheet_name, "_", $name),
                    $sheet_target
                ),)*
                $(image!(
                    Kind::Indexed(Input::$input, Tile::$own),
                    concat!("indexed_", $own_sides, "_", $name),
                    $own_target
                ),)*
            )*
            image!(Kind::Repack, "repack", "50"),
            image!(Kind::Tables, "tables", "50"),
            image!(Kind::Sort, "sort", "50"),
            image!(Kind::Ends, "ends", "50"),
        ]
    };
}

/// Every image. Those of one kind are neighbours, and the later ones are better.
pub static IMAGES: [Image; 75] = images! {
    F16 "f16":
        panels Thread4x2 "4x2", Warp32x8 "32x8", Warp16x16 "16x16", Warp32x16 "32x16", Warp64x32 "64x32";
        routed Thin "thin" "50", Deep "deep" "80", Wide "wide" "80", Square "square" "80", Square "square" "90a";
        indexed Thread2x2 "2x2" "50", Warp16x16 "16x16" "80", Warp32x32 "32x32" "80";
    Bf16 "bf16":
        panels Thread4x2 "4x2", Warp32x8 "32x8", Warp16x16 "16x16", Warp32x16 "32x16", Warp64x32 "64x32";
        routed Thin "thin" "50", Deep "deep" "80", Wide "wide" "80", Square "square" "80", Square "square" "90a";
        indexed Thread2x2 "2x2" "50", Warp16x16 "16x16" "80", Warp32x32 "32x32" "80";
    F32 "f32":
        panels Thread4x2 "4x2", Thread4x4 "4x4";
        routed Thin "thin" "50", Thin "thin" "80", Wide "wide" "80";
        indexed Thread2x2 "2x2" "50", Warp8x8 "8x8" "50", Warp16x16 "16x16" "50", Warp24x24 "24x24" "50",
            Warp32x32 "32x32" "50";
    F64 "f64":
        panels Thread4x2 "4x2", Warp32x16 "32x16";
        routed Thin "thin" "50", Thin "thin" "80", Wide "wide" "80";
        indexed Thread2x2 "2x2" "50", Warp8x8 "8x8" "80", Warp16x16 "16x16" "80", Warp24x24 "24x24" "80";
    C64 "c64":
        panels Thread4x2 "4x2";
        routed;
        indexed Thread2x2 "2x2" "50", Warp8x8 "8x8" "50", Warp16x16 "16x16" "50";
    C128 "c128":
        panels Thread4x2 "4x2";
        routed;
        indexed Thread2x2 "2x2" "50", Warp8x8 "8x8" "80", Warp16x16 "16x16" "80";
};

impl Kind {
    /// The index in [`IMAGES`] of the best image for a GPU of this major compute capability.
    pub fn image_for(self, major: u32) -> Option<usize> {
        let loads = |image: &Image| (image.majors.0..=image.majors.1).contains(&major);
        (IMAGES.iter()).rposition(|image| image.kind == self && loads(image))
    }

    /// Whether products on a GPU of this major compute capability can come to use it.
    pub fn is_used_on(self, major: u32) -> bool {
        match self {
            Self::Routed(input, sheet) => Sheet::all(input, major).contains(&sheet),
            Self::Indexed(input, tile) => Tile::of_indexed(input, major).contains(&tile),
            _ => true,
        }
    }

    /// The type of its A and B, if it multiplies.
    pub fn input(self) -> Option<Input> {
        match self {
            Self::Uniform(input)
            | Self::Panels(input, _)
            | Self::Mixed(input)
            | Self::Routed(input, _)
            | Self::Indexed(input, _) => Some(input),
            Self::Repack | Self::Tables | Self::Sort | Self::Ends => None,
        }
    }

    /// The most threads in a block.
    pub fn most_threads(self) -> u32 {
        match self {
            Self::Sort | Self::Ends => MOST_INDEX_THREADS,
            Self::Routed(..) => Sheet::THREADS,
            _ => MOST_THREADS,
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::format;

    use super::*;
    use crate::gemm::{Ends, Indexed, Panels, Routed, Scaling, Sort, Table, Tables, Uniform};

    #[test]
    fn the_table_describes_the_ptx() {
        for image in &IMAGES {
            let (entry, table) = (image.entry, size_of::<Table>());
            let parameters: &[usize] = match image.kind {
                Kind::Uniform(_) => &[size_of::<Uniform>(), table],
                Kind::Panels(..) => &[size_of::<Panels>(), table],
                Kind::Mixed(_) => &[size_of::<Scaling>(), table],
                Kind::Repack => &[table],
                Kind::Tables => &[size_of::<Tables>()],
                Kind::Sort => &[size_of::<Sort>()],
                Kind::Routed(..) => &[size_of::<Routed>()],
                Kind::Ends => &[size_of::<Ends>()],
                Kind::Indexed(..) => &[size_of::<Indexed>()],
            };
            let (least, suffix) = (
                image.majors.0,
                if image.majors.0 == image.majors.1 {
                    "a"
                } else {
                    ""
                },
            );
            let sizes = parameters.iter().enumerate();
            let mut phrases = std::vec![
                ".version 8.0\n".into(),
                format!(".target sm_{least}0{suffix}\n"),
                format!(".entry {entry}("),
                format!(".maxntid {}, 1, 1", image.kind.most_threads()),
            ];
            phrases.extend(sizes.map(|(index, size)| format!("{entry}_param_{index}[{size}]")));
            let ptx = image.ptx.replace("\r\n", "\n");
            for phrase in phrases {
                assert!(ptx.contains(&phrase), "{entry} lacks {phrase}");
            }
        }
    }

    #[test]
    fn each_tile_of_the_panel_kernel_has_an_image_with_its_registers() {
        for input in Input::ALL {
            for &tile in Tile::of_panels(input) {
                let image = IMAGES[Kind::Panels(input, tile).image_for(8).unwrap()];
                let [rows, columns] = tile.extents();
                assert!(image.entry.contains(&format!("_{rows}x{columns}_")));
                let blocks = 256 / tile.registers(input);
                assert!(image.ptx.contains(&format!(".minnctapersm {blocks}")));
            }
        }
    }

    #[test]
    fn all_the_ptx_is_under_4_mb() {
        let bytes: usize = IMAGES.iter().map(|image| image.ptx.len()).sum();
        assert!(bytes + crate::PTX.count_bytes() < 4_000_000);
    }

    #[test]
    fn each_gpu_gets_the_newest_image_that_it_can_load() {
        let least = |kind: Kind| {
            [3, 5, 7, 8, 9, 10, 12]
                .map(|major| kind.image_for(major).map_or(0, |it| IMAGES[it].majors.0))
        };
        assert_eq!(least(Kind::Uniform(Input::F16)), [0, 5, 5, 8, 8, 8, 8]);
        assert_eq!(
            least(Kind::Routed(Input::F16, Sheet::Square)),
            [0, 0, 0, 8, 9, 8, 8]
        );
    }

    #[test]
    fn each_sheet_and_each_indexed_tile_has_an_image() {
        for input in Input::ALL {
            for major in 5..=12 {
                let sheets = Sheet::all(input, major)
                    .iter()
                    .filter(|_| !input.is_complex())
                    .map(|&it| Kind::Routed(input, it));
                let tiles = Tile::of_indexed(input, major)
                    .iter()
                    .map(|&it| Kind::Indexed(input, it));
                for kind in sheets.chain(tiles) {
                    assert!(kind.image_for(major).is_some(), "{kind:?} on {major}");
                }
            }
        }
    }
}
