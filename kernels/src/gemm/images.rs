//! The table of kernels: the PTX of each, and the GPUs that it loads on.

use super::Tile;

/// The type of A and B.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Input {
    F16,
    Bf16,
    F32,
    F64,
}

impl Input {
    /// The size of an element.
    #[inline]
    pub fn bytes(self) -> u32 {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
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
}

/// A module with one kernel, so that a first product waits for no other to be compiled.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    /// What the kernel does.
    pub kind: Kind,
    /// Its name.
    pub entry: &'static str,
    /// The least compute capability that it loads on, as a major version.
    pub least: u32,
    /// The text.
    pub ptx: &'static str,
}

macro_rules! image {
    ($kind:expr, $name:expr, $least:literal) => {
        Image {
            kind: $kind,
            entry: concat!("cuda_copy_", $name),
            least: $least,
            ptx: include_str!(concat!("ptx/", $name, "_sm", $least, "0.ptx")),
        }
    };
}

macro_rules! images {
    ($($input:ident $name:literal: $($tile:ident $sides:literal),*;)*) => {
        [
            $(
                image!(Kind::Uniform(Input::$input), concat!("uniform_", $name), 5),
                image!(Kind::Uniform(Input::$input), concat!("uniform_", $name), 8),
                $(image!(
                    Kind::Panels(Input::$input, Tile::$tile),
                    concat!("panels_", $sides, "_", $name),
                    8
                ),)*
                image!(Kind::Mixed(Input::$input), concat!("mixed_", $name), 5),
            )*
            image!(Kind::Repack, "repack", 5),
        ]
    };
}

/// Every image. Those of one kind are neighbours, and the later ones are better.
pub static IMAGES: [Image; 27] = images! {
    F16 "f16": Thread4x2 "4x2", Warp32x8 "32x8", Warp16x16 "16x16", Warp32x16 "32x16", Warp64x32 "64x32";
    Bf16 "bf16": Thread4x2 "4x2", Warp32x8 "32x8", Warp16x16 "16x16", Warp32x16 "32x16", Warp64x32 "64x32";
    F32 "f32": Thread4x2 "4x2", Thread4x4 "4x4";
    F64 "f64": Thread4x2 "4x2", Warp32x16 "32x16";
};

impl Kind {
    /// The index in [`IMAGES`] of the best image for a GPU of this major compute capability.
    pub fn image_for(self, major: u32) -> Option<usize> {
        (IMAGES.iter()).rposition(|image| image.kind == self && image.least <= major)
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::format;

    use super::*;
    use crate::gemm::{MOST_THREADS, Panels, Scaling, Table, Uniform};

    #[test]
    fn the_table_describes_the_ptx() {
        for image in &IMAGES {
            let (entry, table) = (image.entry, size_of::<Table>());
            let parameters: &[usize] = match image.kind {
                Kind::Uniform(_) => &[size_of::<Uniform>(), table],
                Kind::Panels(..) => &[size_of::<Panels>(), table],
                Kind::Mixed(_) => &[size_of::<Scaling>(), table],
                Kind::Repack => &[table],
            };
            let sizes = parameters.iter().enumerate();
            let mut phrases = std::vec![
                ".version 8.0\n".into(),
                format!(".target sm_{}0\n", image.least),
                format!(".entry {entry}("),
                format!(".maxntid {MOST_THREADS}, 1, 1"),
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
        for input in [Input::F16, Input::Bf16, Input::F32, Input::F64] {
            for &tile in Tile::of_panels(input) {
                let image = IMAGES[Kind::Panels(input, tile).image_for(8).unwrap()];
                let [rows, columns] = tile.extents();
                assert!(image.entry.contains(&format!("_{rows}x{columns}_")));
                let blocks = 256 / tile.registers();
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
        let least = |major| Some(IMAGES[Kind::Uniform(Input::F16).image_for(major)?].least);
        let expected = [None, Some(5), Some(5), Some(8), Some(8)];
        assert_eq!([3, 5, 7, 8, 12].map(least), expected);
    }
}
