//! Products through cuBLASLt, which lets us see and change the algorithm.

mod algorithms;
mod choice;

use cuda_rt::cublas::{self, Algorithm, Batch, Matmul, table_alignment};

use self::algorithms::Algorithms;
use self::choice::Chooser;
use super::caller::Caller;
use super::product::Product;
use super::shape::Sizes;
use crate::Result;
use crate::sys::cublas_lt::{
    cublasComputeType_t, cublasLtEpilogue_t as Epilogue, cudaDataType as Type,
};

/// cuBLASLt makes no use of a greater alignment.
const BEST_ALIGNMENT: u64 = 256;

/// All that the choice of an algorithm depends on, on one device. Arrays are in the order of cuBLASLt's
/// operands.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    types: [Type; 3],
    compute: cublasComputeType_t,
    sizes: Sizes,
    epilogue: Epilogue,
    is_scaled: bool,
    has_scale_vectors: bool,
    has_device_scalars: bool,
    is_listed: bool,
    count: usize,
    strides: [u64; 3],
    /// In bytes, for every matrix of the batch. The last is for the result and the vectors.
    alignments: [u32; 4],
    workspace: usize,
}

impl Problem {
    fn new(piece: &Product, workspace: usize) -> Self {
        let sum = piece.mnk()[2] * piece.operands[0].size;
        let [a, b, c] = [0, 1, 2].map(|it| match piece.is_listed {
            true => table_alignment(sum, piece.pitch(it)),
            false => piece.operands[it].address | piece.step(it),
        });
        let (epilogue, vectors, to_addend) = piece.fusion.map_or(
            (Epilogue::CUBLASLT_EPILOGUE_DEFAULT, [(0, 0); 3], 0),
            |it| (it.epilogue, it.vectors, it.to_addend),
        );
        let result = vectors.iter().fold(c, |all, (address, _)| all | address);
        let bits = [a, b, c | to_addend, result];
        Self {
            types: piece.operands.map(|it| it.element),
            compute: piece.compute,
            sizes: piece.sizes,
            epilogue,
            is_scaled: vectors[1].0 != 0,
            has_scale_vectors: piece.has_scale_vectors(),
            has_device_scalars: piece.scalars_at.is_some(),
            is_listed: piece.is_listed,
            count: piece.count,
            strides: piece.operands.map(|it| it.stride),
            alignments: bits.map(|bits| 1 << (bits | BEST_ALIGNMENT).trailing_zeros()),
            workspace,
        }
    }
}

impl Caller<'_> {
    /// The best algorithm for one of a product's pieces that none of the device's faults strikes. It is
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if there is none.
    pub(super) fn algorithm(&self, piece: &Product) -> Result<Algorithm> {
        let stream = self.submission.stream;
        let problem = Problem::new(piece, self.workspace.map_or(0, |(bytes, _)| bytes));
        stream
            .device()
            .local_ref::<Algorithms>()
            .get_or_choose(&problem, || {
                let chooser = Chooser {
                    caller: self,
                    matmul: self.describe(piece)?,
                    piece,
                    problem: &problem,
                };
                stream.with_room(|| chooser.choose())
            })
    }

    /// # Safety
    ///
    /// As for [`multiply`](Self::multiply), for one of a product's pieces. The operation must name its
    /// vectors too, and `algorithm` must be [the piece's](Self::algorithm).
    pub(super) unsafe fn matmul(&self, piece: &Product, algorithm: &Algorithm) -> Result<()> {
        let (matmul, [a, b, result]) = (self.describe(piece)?, piece.addresses());
        let (bytes, workspace) = self.workspace.unwrap_or_default();
        let addend = result.wrapping_add(piece.fusion.map_or(0, |it| it.to_addend));
        // SAFETY: the caller's terms, and the operation names the workspace.
        let call = |stream: &_| unsafe {
            matmul.enqueue(
                stream,
                algorithm,
                [a, b, addend, result],
                (workspace, bytes),
            )
        };
        self.retrying(piece, || self.submission.enqueue(call))
    }

    fn describe(&self, piece: &Product) -> Result<Matmul<'_>> {
        let batch = match piece.is_listed {
            true => Batch::Tables { count: piece.count },
            false => Batch::Strided {
                strides: piece.strides(),
                count: piece.count,
            },
        };
        let epilogue = piece.fusion.map_or(cublas::Epilogue::NONE, |it| {
            let [bias, scale_a, scale_b] = it.vectors.map(|(address, _)| address);
            cublas::Epilogue {
                kind: it.epilogue,
                bias: (bias != 0).then_some((bias, it.bias)),
                scales: (scale_a != 0).then_some([scale_a, scale_b]),
                scales_are_vectors: it.scale_steps.is_some(),
            }
        });
        Matmul::new(self.handle, &piece.gemm(), batch, &epilogue)
    }
}
