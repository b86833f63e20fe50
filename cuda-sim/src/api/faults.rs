//! cuBLAS's algorithms, and what its published faults do to a product on [`Profile::FaultyCublas`].
//!
//! Where NVIDIA says that a product may go wrong, here it does.

use cuda_sys::cublas_lt::{cublasLtClusterShape_t as Cluster, cublasLtMatmulStages_t as Stages};

use crate::Profile;
use crate::machine::{Activation, Element, Flaw, Gemm, Matrices, Operand, Precision, Scalar};

const REACH: u64 = 1 << 31;

/// The settings of one of cuBLASLt's algorithms.
#[derive(Clone, Copy, Debug)]
pub struct Algorithm {
    pub id: u64,
    /// How many parts the sum is split into.
    pub parts: u64,
    pub stages: u64,
    pub cluster: u64,
}

impl Algorithm {
    /// One that takes any product.
    pub const PLAIN: Self = Self {
        id: 21,
        parts: 1,
        stages: 0,
        cluster: 0,
    };
    const FEW_COLUMNS: Self = Self {
        id: 11,
        ..Self::PLAIN
    };
}

/// A version of cuBLAS on a card.
#[derive(Clone, Copy)]
pub struct Library {
    version: [u8; 3],
    capability: (u8, u8),
    mps: bool,
}

/// The terms in a stage of algorithm 66, and the name of that.
fn stage(gemm: &Gemm) -> (usize, Stages) {
    match gemm.a.element.size() {
        1 => (128, Stages::CUBLASLT_MATMUL_STAGES_128xAUTO),
        2 => (64, Stages::CUBLASLT_MATMUL_STAGES_64xAUTO),
        _ => (32, Stages::CUBLASLT_MATMUL_STAGES_32xAUTO),
    }
}

fn lost_terms(gemm: &Gemm, parts: usize) -> usize {
    match (gemm.k / parts).is_multiple_of(stage(gemm).0) && gemm.k > parts {
        true => gemm.k % parts,
        false => 0,
    }
}

/// Each operand, and the elements from its first to its last.
fn spans(gemm: &Gemm) -> [(Operand, u64); 3] {
    let &Gemm {
        m, n, k, a, b, c, ..
    } = gemm;
    [(a, m, k), (b, k, n), (c, m, n)].map(|(operand, rows, cols)| {
        let (length, lines) = if operand.transposed {
            (cols, rows)
        } else {
            (rows, cols)
        };
        (
            operand,
            lines.saturating_sub(1) as u64 * operand.leading + length as u64,
        )
    })
}

impl Library {
    /// `None` on the profiles whose cuBLAS has no faults.
    pub fn of(profile: Profile) -> Option<Self> {
        match profile {
            Profile::FaultyCublas {
                version,
                compute_capability,
                mps,
            } => Some(Self {
                version,
                capability: compute_capability,
                mps,
            }),
            _ => None,
        }
    }

    fn is_within(self, first: [u8; 3], fix: [u8; 3]) -> bool {
        (first..fix).contains(&self.version)
    }

    /// Whether it lacks the patch that several releases got for algorithm 66.
    fn is_unpatched(self) -> bool {
        match self.version {
            [12, 8, patch] => patch < 5,
            [12, 9, patch] | [13, 2, patch] => patch < 2,
            [13, 1, patch] => patch < 1,
            version => version < [13, 3, 0],
        }
    }

    /// Whether cuBLAS's own batched calls refuse it. The real one takes an empty sum of doubles outside a capture.
    pub fn refuses_complex(self, gemm: &Gemm) -> bool {
        let refuses = |operand: Operand, [rows, cols]: [usize; 2]| match operand.matrices {
            Matrices::Strided(_, stride) => {
                let line = if operand.transposed { cols } else { rows };
                operand.element == Element::C64
                    && gemm.batch > 1
                    && (1..line as i64).contains(&stride)
            }
            Matrices::Table(_) => operand.element.part().is_some() && gemm.k == 0,
        };
        refuses(gemm.a, [gemm.m, gemm.k]) || refuses(gemm.b, [gemm.k, gemm.n])
    }

    /// The algorithms for a product whose operands are aligned for any, best first. The best splits the
    /// sum so that it loses terms, if any split does.
    pub fn algorithms(self, gemm: &Gemm, has_workspace: bool) -> Vec<Algorithm> {
        let is_narrow = gemm.a.element.size() < 4 || gemm.precision == Precision::Tf32;
        let is_aligned = |it: &Operand| (it.leading * it.element.size()).is_multiple_of(16);
        if gemm.precision != Precision::Tf32 && gemm.a.element == Element::F32 && gemm.n <= 16 {
            return vec![Algorithm::FEW_COLUMNS, Algorithm::PLAIN];
        }
        if self.version < [12, 6, 3]
            || !(9..=11).contains(&self.capability.0)
            || !is_narrow
            || gemm.k == 0
            || ![gemm.a, gemm.b].iter().all(is_aligned)
        {
            return vec![Algorithm::PLAIN];
        }
        let with = |parts, cluster: Cluster| Algorithm {
            id: 66,
            parts: if has_workspace { parts as u64 } else { 1 },
            stages: stage(gemm).1.0.into(),
            cluster: cluster.0.into(),
        };
        let parts = (2..=132)
            .find(|&parts| lost_terms(gemm, parts) > 0)
            .unwrap_or(1);
        let mut all = vec![
            with(parts, Cluster::CUBLASLT_CLUSTER_SHAPE_2x2x1),
            with(parts, Cluster::CUBLASLT_CLUSTER_SHAPE_2x1x1),
        ];
        // On Hopper no other takes 8-bit floats of two formats.
        if gemm.a.element == gemm.b.element || self.capability.0 != 9 {
            all.push(Algorithm::PLAIN);
        }
        all
    }

    /// Whether cuBLASLt says that it has no kernel for a product that it should take.
    pub fn refuses(self, gemm: &Gemm) -> bool {
        let has_only_bias = gemm.fusion.bias.is_some() && gemm.fusion.activation.is_none();
        match gemm.a.element {
            Element::I8 => {
                self.is_within([13, 0, 2], [13, 2, 0]) && (gemm.batch > 1 || gemm.n > 65_536)
            }
            _ => {
                self.is_within([12, 5, 3], [12, 6, 0])
                    && self.capability.0 == 9
                    && has_only_bias
                    && gemm.batch > 1
            }
        }
    }

    /// Whether the call raises a floating-point exception on the host.
    pub fn crashes(self, gemm: &Gemm) -> bool {
        gemm.k == 0 && self.version < [12, 6, 0]
    }

    pub fn flaw(self, gemm: &Gemm, algorithm: Algorithm) -> Option<Flaw> {
        let of_66 = (algorithm.id == 66).then(|| self.flaw_of_66(gemm, algorithm));
        let of_vector = (gemm.m == 1 || gemm.n == 1).then(|| self.flaw_of_vector(gemm));
        let is_shared = |&(operand, span): &(Operand, u64)| {
            matches!(operand.matrices, Matrices::Strided(_, stride) if stride < span as i64)
                && span * operand.element.size() < 512 << 10
        };
        let reads_past = self.capability.0 == 12
            && self.is_within([13, 1, 0], [13, 6, 1])
            && gemm.batch > 1
            && spans(gemm)[..2].iter().any(is_shared);
        let spoils_gelu = self.is_within([12, 2, 5], [12, 3, 4])
            && matches!(gemm.a.element, Element::E4M3 | Element::E5M2)
            && gemm.fusion.activation == Some(Activation::Gelu)
            && matches!(gemm.beta, Scalar::Value([1.0, 0.0]))
            && gemm.fusion.to_addend == 0;
        let steps_far = algorithm.id == 11 && gemm.k > 8 && gemm.a.leading > 1 << 28;
        let is_large =
            |&(operand, span): &(Operand, u64)| span.next_multiple_of(operand.leading) >= REACH / 2;
        let loses_epilogue = algorithm.id == 11
            && (gemm.fusion.bias.is_some() || gemm.fusion.activation.is_some())
            && spans(gemm).iter().any(is_large);
        let spoils_integers = gemm.a.element == Element::I8 && self.version < [13, 0, 2];
        let is_wrong = spoils_gelu || steps_far || loses_epilogue || spoils_integers;
        (of_66.flatten().or(of_vector.flatten()))
            .or(reads_past.then_some(Flaw::IllegalAddress))
            .or(is_wrong.then_some(Flaw::WrongValues))
            .or(self.early_rounding(gemm))
    }

    /// The one flaw that the grouped call has too.
    pub fn early_rounding(self, gemm: &Gemm) -> Option<Flaw> {
        let strikes = self.version >= [12, 6, 3]
            && self.capability.0 >= 9
            && gemm.c.element.size() == 2
            && gemm.beta == Scalar::Value([1.0, 0.0])
            && gemm.fusion.to_addend == 0;
        strikes.then_some(Flaw::RoundsEarly)
    }

    fn flaw_of_66(self, gemm: &Gemm, algorithm: Algorithm) -> Option<Flaw> {
        let is_far = |it: &Operand| it.leading * it.element.size() >= REACH;
        let has_large_clusters =
            algorithm.cluster == u64::from(Cluster::CUBLASLT_CLUSTER_SHAPE_2x2x1.0);
        let shares_tensor_memory = self.capability.0 > 9 && self.version >= [12, 8, 0];
        let adds_far_matrices = gemm.batch > 1
            && gemm.fusion.activation.is_some()
            && !matches!(gemm.beta, Scalar::Value([0.0, 0.0]))
            && matches!(gemm.c.matrices, Matrices::Strided(_, stride) if stride as u64 * gemm.c.element.size() >= REACH);
        if adds_far_matrices || self.is_unpatched() && [gemm.a, gemm.b, gemm.c].iter().any(is_far) {
            Some(Flaw::IllegalAddress)
        } else if self.is_unpatched() && shares_tensor_memory
            || self.mps && self.capability.0 == 9 && has_large_clusters
        {
            Some(Flaw::WrongValues)
        } else {
            let lost = lost_terms(gemm, algorithm.parts.max(1) as usize);
            (self.version < [13, 8, 0] && lost > 0).then_some(Flaw::LostTerms(lost))
        }
    }

    fn flaw_of_vector(self, gemm: &Gemm) -> Option<Flaw> {
        let is_old = self.version < [12, 8, 4];
        let is_long =
            gemm.m.max(gemm.n) > 3_145_680 && !matches!(gemm.beta, Scalar::Value([0.0, 0.0]));
        if spans(gemm).iter().any(|&(_, span)| span > REACH) {
            Some(Flaw::IllegalAddress)
        } else {
            (is_old && gemm.fusion.bias.is_some()
                || self.version == [13, 6, 0] && self.capability.0 == 12 && is_long)
                .then_some(Flaw::WrongValues)
        }
    }
}
