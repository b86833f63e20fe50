//! Choosing the best of cuBLASLt's algorithms that gives the right result.

use bytemuck::Pod;
use cuda_rt::cublas::{Algorithm, Matmul, Preference};

use super::Problem;
use crate::gemm::cublas::caller::Caller;
use crate::gemm::cublas::faults::Fault;
use crate::gemm::cublas::product::Product;
use crate::sys::cublas_lt::{
    cublasLtClusterShape_t as Cluster, cublasLtMatmulAlgoConfigAttributes_t as Config,
    cublasLtMatmulStages_t as Stages, cublasStatus_t as Status,
};
use crate::{Error, ErrorKind, Result};

const NONE: &str = "cuBLASLt has no kernel for these types, sizes and alignments: pad each line to a multiple of 16 bytes, or multiply without fusing";
const ONLY_FAULTY: &str = "each of cuBLASLt's kernels for this product has a known fault: install the cuBLAS that `diagnose` names, or multiply in another type";

/// How many candidates to ask for, and the most alignment to admit to, until one will do. Algorithm 66
/// needs 16 bytes, so the last question leaves it out.
const QUESTIONS: [(u8, u32); 3] = [(1, u32::MAX), (32, u32::MAX), (32, 8)];

pub(super) struct Chooser<'a> {
    pub(super) caller: &'a Caller<'a>,
    pub(super) matmul: Matmul<'a>,
    pub(super) piece: &'a Product,
    pub(super) problem: &'a Problem,
}

/// Whether cuBLASLt has said that it has no kernel. It also calls some such shapes invalid.
fn is_refusal(error: &Error) -> bool {
    error.kind() == ErrorKind::Unsupported
        || error.code() == Some(Status::CUBLAS_STATUS_INVALID_VALUE.0)
}

impl Chooser<'_> {
    pub(super) fn choose(&self) -> Result<Algorithm> {
        for (index, (wanted, alignment)) in QUESTIONS.into_iter().enumerate() {
            let candidates = match self.ask(wanted, alignment) {
                Ok(none) if none.is_empty() && index == 0 => {
                    return Err(Error::new(ErrorKind::Unsupported, NONE));
                }
                Err(error) if is_refusal(&error) && index == 0 => {
                    return Err(error.context(NONE).with_kind(ErrorKind::Unsupported));
                }
                Err(error) if is_refusal(&error) => continue,
                outcome => outcome?,
            };
            for candidate in candidates {
                if let Some(sound) = self.vet(candidate)? {
                    return Ok(sound);
                }
            }
        }
        Err(Error::new(ErrorKind::Unsupported, ONLY_FAULTY))
    }

    /// The best algorithms, best first.
    fn ask(&self, wanted: u8, most_alignment: u32) -> Result<Vec<Algorithm>> {
        let preference = Preference {
            workspace: self.problem.workspace,
            alignments: self.problem.alignments.map(|it| it.min(most_alignment)),
        };
        self.matmul.heuristic(&preference, wanted)
    }

    /// `algorithm`, mended if need be, unless it would still meet a fault.
    fn vet(&self, algorithm: Algorithm) -> Result<Option<Algorithm>> {
        let threaten = |faults: &[Fault]| self.caller.faults.threaten(faults, self.piece);
        if !threaten(&Fault::OF_ALGORITHM_66) && !threaten(&Fault::OF_ALGORITHM_11) {
            return Ok(Some(algorithm));
        }
        let unless = |faults: &[Fault]| (!threaten(faults)).then_some(algorithm);
        match self
            .matmul
            .attribute::<i32>(&algorithm, Config::CUBLASLT_ALGO_CONFIG_ID)?
        {
            11 => return Ok(unless(&Fault::OF_ALGORITHM_11)),
            35 => return Ok(unless(&[Fault::FarStep])),
            66 => {}
            _ => return Ok(Some(algorithm)),
        }
        let mut sound = unless(&[Fault::FarLines, Fault::TensorMemory]);
        if let Some(algorithm) = sound.filter(|_| threaten(&[Fault::LargeCluster])) {
            sound = self.with_small_clusters(algorithm)?;
        }
        if let Some(algorithm) = sound.filter(|_| threaten(&[Fault::SplitSum])) {
            sound = self.with_whole_sum(algorithm)?;
        }
        Ok(sound)
    }

    fn with_small_clusters(&self, algorithm: Algorithm) -> Result<Option<Algorithm>> {
        let attribute = Config::CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID;
        let small = [
            Cluster::CUBLASLT_CLUSTER_SHAPE_2x1x1,
            Cluster::CUBLASLT_CLUSTER_SHAPE_1x2x1,
            Cluster::CUBLASLT_CLUSTER_SHAPE_1x1x1,
        ]
        .map(|it| it.0 as u16);
        match small.contains(&self.matmul.attribute(&algorithm, attribute)?) {
            true => Ok(Some(algorithm)),
            false => self.mend(algorithm, attribute, small),
        }
    }

    /// The terms left over from a split are lost if each part is a whole number of stages. Fewer parts
    /// come first, since more may not fit the device at once.
    fn with_whole_sum(&self, algorithm: Algorithm) -> Result<Option<Algorithm>> {
        let (k, attribute) = (
            self.piece.sizes.mnk[2],
            Config::CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
        );
        let (parts, stage) = (
            self.matmul.attribute::<i32>(&algorithm, attribute)?,
            self.stage(&algorithm)?,
        );
        let is_whole = |&parts: &i32| parts <= 1 || k % parts == 0 || k / parts % stage != 0;
        if is_whole(&parts) {
            return Ok(Some(algorithm));
        }
        let fewer = (2..parts).rev().find(is_whole);
        let more = (parts + 1..=k).find(is_whole);
        self.mend(algorithm, attribute, fewer.into_iter().chain(more))
    }

    /// `algorithm` with the first of `values` that cuBLASLt accepts for a setting, whose type is `T`.
    fn mend<T: Pod>(
        &self,
        mut algorithm: Algorithm,
        which: Config,
        values: impl IntoIterator<Item = T>,
    ) -> Result<Option<Algorithm>> {
        for value in values {
            self.matmul.set_attribute(&mut algorithm, which, value)?;
            if self.accepts(&algorithm)? {
                return Ok(Some(algorithm));
            }
        }
        Ok(None)
    }

    /// The terms that `algorithm` takes at a time, or a number that divides that.
    fn stage(&self, algorithm: &Algorithm) -> Result<i32> {
        Ok(
            match Stages(
                self.matmul
                    .attribute(algorithm, Config::CUBLASLT_ALGO_CONFIG_STAGES_ID)?,
            ) {
                Stages::CUBLASLT_MATMUL_STAGES_32xAUTO => 32,
                Stages::CUBLASLT_MATMUL_STAGES_64xAUTO => 64,
                Stages::CUBLASLT_MATMUL_STAGES_128xAUTO
                | Stages::CUBLASLT_MATMUL_STAGES_256xAUTO => 128,
                _ => 8,
            },
        )
    }

    /// Whether cuBLASLt can run `algorithm` in the workspace that there is.
    fn accepts(&self, algorithm: &Algorithm) -> Result<bool> {
        match self.matmul.workspace_for(algorithm) {
            Ok(bytes) => Ok(bytes <= self.problem.workspace),
            Err(error) if is_refusal(&error) => Ok(false),
            Err(error) => Err(error),
        }
    }
}
