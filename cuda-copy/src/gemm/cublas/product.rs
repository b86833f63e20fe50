//! Products of one shape in cuBLAS's column-major terms, and the pieces that one call can take.

use cuda_copy_kernels::gemm::Scaling;
use cuda_rt::cublas::Gemm;

use super::shape::Sizes;
use crate::element::Sealed;
use crate::sys::cublas::{cublasComputeType_t as Compute, cudaDataType as Type};
use crate::sys::cublas_lt::cublasLtEpilogue_t as Epilogue;
use crate::{GemmElement, Output};

/// A grid has at most 65,535 layers, so longer batches are split.
pub(super) const LONGEST_BATCH: usize = 65_528;

#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub(super) element: Type,
    /// The bytes in an element.
    pub(super) size: u64,
    /// Of the first matrix, or of the pointer table.
    pub(super) address: u64,
    /// The elements from one matrix to the next.
    pub(super) stride: u64,
}

/// What only cuBLASLt can do.
#[derive(Clone, Copy)]
pub(super) struct Fused {
    pub(super) epilogue: Epilogue,
    pub(super) bias: Type,
    /// The address and the bytes of the bias and of the two inputs' scales. Each is 0 if absent.
    pub(super) vectors: [(u64, u64); 3],
    /// If the scales are one for each row and column: the bytes from one product's to the next's.
    pub(super) scale_steps: Option<[u64; 2]>,
    /// The distance from the result to the C that is added to it, modulo 2⁶⁴.
    pub(super) to_addend: u64,
}

/// Products of one shape, whose C is not empty. Arrays are in the order of cuBLAS's operands.
#[derive(Clone, Copy)]
pub(in crate::gemm) struct Product {
    pub(super) sizes: Sizes,
    pub(super) operands: [Operand; 3],
    pub(super) count: usize,
    /// Whether the addresses are of pointer tables.
    pub(super) is_listed: bool,
    /// Whether it may share a grouped call with its neighbours.
    pub(super) may_group: bool,

    pub(super) compute: Compute,
    pub(super) alpha: [f64; 2],
    pub(super) beta: [f64; 2],
    /// The address of a copy of those two on the device, as `f32`s, if cuBLAS is to read that.
    pub(super) scalars_at: Option<u64>,
    pub(super) fusion: Option<Fused>,
}

/// The most products, and columns of C, in one call.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub(super) products: usize,
    pub(super) columns: usize,
}

impl Product {
    /// One product, whose A, B and C are at `addresses`.
    #[inline]
    pub(in crate::gemm) fn lone<I: GemmElement, O: Output<I>>(
        sizes: Sizes,
        addresses: [u64; 3],
        [alpha, beta]: [[f64; 2]; 2],
        tf32: bool,
    ) -> Self {
        let operand = |element, size: usize, index: usize| Operand {
            element,
            size: size as u64,
            address: addresses[index],
            stride: 0,
        };
        let ([first, second, _], size) = (sizes.order(), size_of::<I>());
        Self {
            sizes,
            operands: [
                operand(I::TYPE, size, first),
                operand(I::TYPE, size, second),
                operand(<O as Sealed>::TYPE, size_of::<O>(), 2),
            ],
            count: 1,
            is_listed: false,
            may_group: false,
            compute: compute_type(I::TYPE, tf32),
            alpha,
            beta,
            scalars_at: None,
            fusion: None,
        }
    }

    /// Whether it is one product of 16-bit floats, with something to sum.
    pub(super) fn is_lone_halves(&self) -> bool {
        self.count == 1 && !self.is_listed && self.operands[0].size == 2 && self.sizes.mnk[2] > 0
    }

    pub(super) fn reads_c(&self) -> bool {
        self.beta != Scaling::ZERO
    }

    pub(super) fn has_scale_vectors(&self) -> bool {
        self.fusion.is_some_and(|it| it.scale_steps.is_some())
    }

    pub(super) fn mnk(&self) -> [u64; 3] {
        self.sizes.mnk.map(|size| size as u64)
    }

    #[inline]
    pub(super) fn gemm(&self) -> Gemm {
        Gemm {
            mnk: self.sizes.mnk.map(i32::cast_unsigned),
            transposed: self.sizes.transposed,
            conjugated: self.sizes.conjugated,
            leading: self.sizes.leading.map(i32::cast_unsigned),
            types: self.operands.map(|it| it.element),
            compute: self.compute,
            alpha: self.alpha,
            beta: self.beta,
            scalars_at: (self.scalars_at).map(|alpha| [alpha, alpha + size_of::<f32>() as u64]),
        }
    }

    #[inline]
    pub(super) fn addresses(&self) -> [u64; 3] {
        self.operands.map(|it| it.address)
    }

    #[inline]
    pub(super) fn strides(&self) -> [i64; 3] {
        self.operands.map(|it| it.stride as i64)
    }

    /// The length and the number of an operand's columns, as it is stored.
    pub(super) fn stored(&self, operand: usize) -> [u64; 2] {
        let [m, n, k] = self.mnk();
        match (operand, self.sizes.transposed) {
            (0, [false, _]) => [m, k],
            (0, [true, _]) => [k, m],
            (1, [_, false]) => [k, n],
            (1, [_, true]) => [n, k],
            _ => [m, n],
        }
    }

    /// How many different matrices a strided operand has.
    pub(super) fn matrices(&self, operand: usize) -> u64 {
        match self.operands[operand].stride {
            0 => 1,
            _ => self.count as u64,
        }
    }

    /// An operand's leading dimension in bytes.
    pub(super) fn pitch(&self, operand: usize) -> u64 {
        self.sizes.leading[operand] as u64 * self.operands[operand].size
    }

    /// The bytes from one of an operand's matrices to the next.
    pub(super) fn step(&self, operand: usize) -> u64 {
        let Operand { stride, size, .. } = self.operands[operand];
        stride.saturating_mul(size)
    }

    /// The elements from a matrix's first to its last.
    pub(super) fn span(&self, operand: usize) -> u64 {
        let [length, lines] = self.stored(operand);
        lines.saturating_sub(1) * self.sizes.leading[operand] as u64 + length
    }

    /// The same with the gap behind the last column, which a kernel's index may pass.
    pub(super) fn extent(&self, operand: usize) -> u64 {
        self.stored(operand)[1] * self.sizes.leading[operand] as u64
    }

    /// The calls that it takes, when none may have more than `cut`. Tables cannot be cut by columns.
    pub(super) fn pieces(&self, cut: Cut) -> impl Iterator<Item = Self> + Clone {
        let (n, b_is_transposed) = (self.sizes.mnk[1] as usize, self.sizes.transposed[1]);
        let steps = [0, 1, 2].map(|it| match self.is_listed {
            true => size_of::<u64>() as u64,
            false => self.step(it),
        });
        let across_b = match b_is_transposed {
            true => self.operands[1].size,
            false => self.pitch(1),
        };
        let across = [0, across_b, self.pitch(2)];
        let piece = move |done: usize, left: usize| {
            let mut piece = *self;
            piece.count = cut.products.min(self.count - done);
            piece.sizes.mnk[1] = cut.columns.min(n - left) as i32;
            for (it, operand) in piece.operands.iter_mut().enumerate() {
                operand.address += done as u64 * steps[it] + left as u64 * across[it];
                if piece.count == 1 {
                    operand.stride = 0;
                }
            }
            if let Some(Fused {
                vectors,
                scale_steps: Some(steps),
                ..
            }) = &mut piece.fusion
            {
                vectors[1].0 += done as u64 * steps[0];
                vectors[2].0 += done as u64 * steps[1] + (left * size_of::<f32>()) as u64;
            }
            piece
        };
        (0..self.count).step_by(cut.products).flat_map(move |done| {
            (0..n)
                .step_by(cut.columns)
                .map(move |left| piece(done, left))
        })
    }
}

#[inline]
pub(super) fn compute_type(input: Type, tf32: bool) -> Compute {
    match input {
        Type::CUDA_R_8I => Compute::CUBLAS_COMPUTE_32I,
        Type::CUDA_R_64F | Type::CUDA_C_64F => Compute::CUBLAS_COMPUTE_64F,
        Type::CUDA_R_32F if tf32 => Compute::CUBLAS_COMPUTE_32F_FAST_TF32,
        _ => Compute::CUBLAS_COMPUTE_32F,
    }
}
