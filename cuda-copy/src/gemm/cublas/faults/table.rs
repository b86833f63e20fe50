//! The faults that NVIDIA has published, in the calls and the modes that we use, and those that we have seen.
//!
//! They are from the release notes of CUDA 12.0 to 13.4 update 2, and of cuBLAS's patches. Versions are
//! cuBLAS's own: CUDA 13.0 update 2 has cuBLAS 13.1.0.

use super::Fault::{self, *};

/// Major, minor and patch.
pub(super) type Version = [u32; 3];

/// Where the notes do not say when a fault began.
const ALWAYS: Version = [0; 3];
/// The first with algorithm 66.
const KERNELS_66: Version = [12, 6, 3];
/// The fixes of two faults in algorithm 66, which several releases got.
const PATCHES_66: &[Version] = &[[12, 8, 5], [12, 9, 2], [13, 1, 1], [13, 2, 2], [13, 3, 0]];

/// A compute capability, and whether the process may be a client of the Multi-Process Service.
#[derive(Clone, Copy)]
pub(super) struct Card {
    pub(super) major: u32,
    pub(super) minor: u32,
    pub(super) is_under_mps: bool,
}

pub(super) struct Published {
    /// NVIDIA's number for it, or else where it is known from.
    pub(super) id: &'static str,
    pub(super) what: &'static str,
    /// `None` where NVIDIA gives no way to tell the calls that it strikes. None of those gives wrong values.
    pub(super) fault: Option<Fault>,
    since: Version,
    /// In rising order. The last fixes every later version, and each other one its own minor release.
    fixes: &'static [Version],
    cards: fn(Card) -> bool,
}

impl Published {
    pub(super) fn strikes(&self, version: Version, card: Card) -> bool {
        let is_fixed = self.fix_for(version).is_some_and(|fix| version >= fix);
        version >= self.since && !is_fixed && (self.cards)(card)
    }

    /// The nearest version with a fix, if there is one.
    pub(super) fn fix_for(&self, version: Version) -> Option<Version> {
        let patch = self.fixes.iter().find(|fix| fix[..2] == version[..2]);
        patch.or(self.fixes.last()).copied()
    }
}

pub(super) const PUBLISHED: &[Published] = &[
    Published {
        id: "6580689",
        what: "a sum that is split over k can lose its last terms",
        fault: Some(SplitSum),
        since: KERNELS_66,
        fixes: &[[13, 8, 0]],
        cards: |it| matches!(it.major, 9..=11),
    },
    Published {
        id: "CUB-9572",
        what: "a leading dimension of 2 GiB or more gives wrong values or an illegal address",
        fault: Some(FarLines),
        since: KERNELS_66,
        fixes: PATCHES_66,
        cards: |it| matches!(it.major, 9..=11),
    },
    Published {
        id: "5807900",
        what: "a product can be wrong beside another kernel that uses Tensor Memory",
        fault: Some(TensorMemory),
        since: [12, 8, 0],
        fixes: PATCHES_66,
        cards: |it| matches!(it.major, 10 | 11),
    },
    Published {
        id: "6862950",
        what: "with a share of the GPU under MPS, large thread block clusters give wrong values",
        fault: Some(LargeCluster),
        since: KERNELS_66,
        fixes: &[],
        cards: |it| it.major == 9 && it.is_under_mps,
    },
    Published {
        id: "5113092",
        what: "a matrix-vector product that spans over 2³¹ elements can be wrong, or reach an illegal address",
        fault: Some(FarVector),
        since: ALWAYS,
        // NVIDIA names 12.8.4, but 13.1.0 still has it.
        fixes: &[],
        cards: |_| true,
    },
    // NVIDIA names `gemv`, whose kernels also serve a GEMM with one row.
    Published {
        id: "6207926",
        what: "a vector result that spans over 2³¹ elements can reach an illegal address",
        fault: Some(FarVector),
        since: ALWAYS,
        fixes: &[[13, 7, 0]],
        cards: |_| true,
    },
    Published {
        id: "seen with cuBLAS 13.1.0",
        what: "a matrix that spans over 2³¹ elements, in lines of millions, can give wrong values",
        fault: Some(FarStep),
        since: ALWAYS,
        fixes: &[],
        cards: |_| true,
    },
    Published {
        id: "seen with cuBLAS 13.1.0",
        what: "a product with a matrix that spans 2³⁰ elements or more can lose its bias and activation",
        fault: Some(LostEpilogue),
        since: ALWAYS,
        fixes: &[],
        cards: |_| true,
    },
    Published {
        id: "seen with cuBLAS 13.1.0",
        what: "a batch whose matrices are 2 GiB or more apart can give wrong values or an illegal address",
        fault: Some(FarMatrices),
        since: ALWAYS,
        fixes: &[],
        cards: |_| true,
    },
    Published {
        id: "seen with cuBLAS 13.1.0",
        what: "a strided batch of complex f32 is refused if an input's matrices are less than a line apart",
        fault: Some(SlidingInput),
        since: ALWAYS,
        fixes: &[],
        cards: |_| true,
    },
    Published {
        id: "seen with cuBLAS 13.1.0",
        what: "a complex batch by pointer tables with k = 0 is refused, or fails in a capture",
        fault: Some(EmptyComplexSum),
        since: ALWAYS,
        fixes: &[],
        cards: |_| true,
    },
    Published {
        id: "seen with cuBLAS 13.1.0",
        what: "with a beta of 1, a product is rounded to 16 bits, and can overflow, before C is added",
        fault: Some(EarlyRounding),
        since: KERNELS_66,
        fixes: &[],
        cards: |it| it.major >= 9,
    },
    Published {
        id: "CUB-10445",
        what: "adding to a vector of over 3,145,680 elements can give wrong values",
        fault: Some(LongVector),
        since: [13, 6, 0],
        fixes: &[[13, 6, 1]],
        cards: |it| it.major == 12,
    },
    Published {
        id: "5104822",
        what: "a matrix-vector product with a bias can be wrong",
        fault: Some(VectorBias),
        since: ALWAYS,
        fixes: &[[12, 8, 4]],
        cards: |_| true,
    },
    Published {
        id: "4614629",
        what: "k = 0 can raise a floating-point exception",
        fault: Some(EmptySum),
        since: ALWAYS,
        fixes: &[[12, 6, 0]],
        cards: |_| true,
    },
    Published {
        id: "CUDA 12.2 update 2",
        what: "8-bit floats with GELU and a beta of 1 can be wrong in place",
        fault: Some(GeluInPlace),
        since: [12, 2, 5],
        fixes: &[[12, 3, 4]],
        cards: |it| (it.major, it.minor) >= (8, 9),
    },
    Published {
        id: "6040940",
        what: "a small input that a strided batch shares is read out of bounds",
        fault: Some(SharedInput),
        since: [13, 1, 0],
        fixes: &[[13, 6, 1]],
        cards: |it| it.major == 12,
    },
    Published {
        id: "5541380",
        what: "a product of i8 can be refused in a batch, or with over 65,536 columns",
        fault: Some(Refusal),
        since: [13, 0, 2],
        fixes: &[[13, 2, 0]],
        cards: |_| true,
    },
    // Later notes no longer have it.
    Published {
        id: "CUDA 12.5 update 1",
        what: "a batch with a bias can be refused",
        fault: Some(Refusal),
        since: [12, 5, 3],
        fixes: &[[12, 6, 0]],
        cards: |it| it.major == 9,
    },
    Published {
        id: "CUB-8874",
        what: "a product of i8 into i32 can be wrong",
        fault: Some(Integers),
        since: ALWAYS,
        fixes: &[[13, 0, 2]],
        cards: |_| true,
    },
    Published {
        id: "5124406",
        what: "a product of 16-bit or 8-bit floats can, rarely, fail to launch",
        fault: None,
        since: [12, 8, 0],
        fixes: &[[12, 8, 4]],
        cards: |it| it.major >= 10,
    },
    Published {
        id: "5846563",
        what: "a product of 16-bit or 8-bit floats can reach an illegal address",
        fault: None,
        since: ALWAYS,
        fixes: &[[13, 3, 0]],
        cards: |it| it.major == 12,
    },
    Published {
        id: "CUB-9487",
        what: "a product of 8-bit floats can fail to launch in a process with several GPUs",
        fault: None,
        since: ALWAYS,
        fixes: &[[13, 2, 0]],
        cards: |it| (it.major, it.minor) == (12, 0),
    },
    Published {
        id: "6435705",
        what: "a matrix-vector product can be refused",
        fault: None,
        since: [13, 5, 1],
        fixes: &[[13, 6, 1]],
        cards: |_| true,
    },
    Published {
        id: "6288786",
        what: "a product can fail while a blocking stream is being captured",
        fault: None,
        since: [13, 5, 1],
        fixes: &[[13, 6, 1]],
        cards: |_| true,
    },
    Published {
        id: "CUDA 12.4 update 1",
        what: "choosing a kernel can raise a floating-point exception on some cards and MIG instances",
        fault: None,
        since: ALWAYS,
        fixes: &[[12, 4, 5]],
        cards: |it| it.major == 9,
    },
    Published {
        id: "CUDA 12.2",
        what: "making a handle fails with a share of the GPU under MPS",
        fault: None,
        since: [12, 2, 0],
        fixes: &[[12, 3, 4]],
        cards: |it| it.major == 9 && it.is_under_mps,
    },
];
