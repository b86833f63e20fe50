//! cuBLASLt's descriptors of one product.

use std::ptr::null_mut;

use cuda_sys::cublas_lt::{
    cublasLtMatmulDescAttributes_t as Attribute, cublasLtMatrixLayoutAttribute_t as Matrix, *,
};

use crate::Result;
use crate::gemm::cublas::product::Product;
use crate::support::{call, quietly};

/// Sets an attribute to a value, which must be of the attribute's type.
macro_rules! set {
    ($lt:expr, $function:ident($target:expr, $attribute:expr, $value:expr)) => {{
        let value = $value;
        call!(
            $lt,
            $function(
                $target,
                $attribute,
                std::ptr::from_ref(&value).cast(),
                size_of_val(&value)
            )
        )
    }};
}
pub(super) use set;

/// They are the host's alone: enqueued work does not need them. Each is null until it is made.
pub(super) struct Descriptors<'a> {
    pub(super) lt: &'a CublasLt,
    pub(super) product: cublasLtMatmulDesc_t,
    pub(super) layouts: [cublasLtMatrixLayout_t; 3],
}

impl<'a> Descriptors<'a> {
    pub(super) fn new(lt: &'a CublasLt, piece: &Product) -> Result<Self> {
        let mut this = Self {
            lt,
            product: null_mut(),
            layouts: [null_mut(); 3],
        };
        this.describe_product(piece)?;
        (0..3).try_for_each(|operand| this.describe_operand(piece, operand))?;
        Ok(this)
    }

    fn describe_product(&mut self, piece: &Product) -> Result<()> {
        let (lt, [op_a, op_b]) = (self.lt, piece.operations());
        let (plain, output) = (
            cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
            piece.operands[2].element,
        );
        let (epilogue, bias_type, [bias, scale_a, scale_b]) =
            piece.fusion.map_or((plain, output, [0; 3]), |it| {
                (it.epilogue, it.bias, it.vectors.map(|(address, _)| address))
            });
        let [flip_a, flip_b] = piece.sizes.transposed;
        let words = [
            (Attribute::CUBLASLT_MATMUL_DESC_TRANSA, op_a.0, flip_a),
            (Attribute::CUBLASLT_MATMUL_DESC_TRANSB, op_b.0, flip_b),
            (
                Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE,
                epilogue.0,
                epilogue != plain,
            ),
            (
                Attribute::CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE,
                bias_type.0,
                bias != 0 && bias_type != output,
            ),
        ];
        let pointers = [
            (Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias),
            (Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scale_a),
            (Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scale_b),
        ];
        // SAFETY: each pointer is to a live field or local, or a descriptor just made, and each value has
        // the type that the header gives for its attribute. No address of the device is followed.
        unsafe {
            call!(
                lt,
                cublasLtMatmulDescCreate(&mut self.product, piece.compute, piece.scalar)
            )?;
            for (attribute, value, _) in words.into_iter().filter(|&(.., is_needed)| is_needed) {
                set!(
                    lt,
                    cublasLtMatmulDescSetAttribute(self.product, attribute, value)
                )?;
            }
            for (attribute, address) in pointers.into_iter().filter(|&(_, address)| address != 0) {
                set!(
                    lt,
                    cublasLtMatmulDescSetAttribute(self.product, attribute, address)
                )?;
            }
        }
        Ok(())
    }

    fn describe_operand(&mut self, piece: &Product, index: usize) -> Result<()> {
        let (lt, layout, operand) = (self.lt, &mut self.layouts[index], piece.operands[index]);
        let ([rows, cols], leading) = (piece.stored(index), piece.sizes.leading[index].into());
        let (count, mode, stride) = (
            Matrix::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
            Matrix::CUBLASLT_MATRIX_LAYOUT_BATCH_MODE,
            Matrix::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        );
        // SAFETY: as in `describe_product`.
        unsafe {
            call!(
                lt,
                cublasLtMatrixLayoutCreate(layout, operand.element, rows, cols, leading)
            )?;
            if piece.count > 1 {
                set!(
                    lt,
                    cublasLtMatrixLayoutSetAttribute(*layout, count, piece.count as i32)
                )?;
            }
            if piece.is_listed {
                let tables = cublasLtBatchMode_t::CUBLASLT_BATCH_MODE_POINTER_ARRAY;
                set!(
                    lt,
                    cublasLtMatrixLayoutSetAttribute(*layout, mode, tables.0)
                )?;
            } else if piece.count > 1 {
                set!(
                    lt,
                    cublasLtMatrixLayoutSetAttribute(*layout, stride, operand.stride as i64)
                )?;
            }
        }
        Ok(())
    }
}

impl Drop for Descriptors<'_> {
    fn drop(&mut self) {
        for layout in self.layouts.into_iter().filter(|it| !it.is_null()) {
            // SAFETY: the descriptor is ours, and not used again.
            quietly(|| unsafe { call!(self.lt, cublasLtMatrixLayoutDestroy(layout)) });
        }
        if !self.product.is_null() {
            // SAFETY: as above.
            quietly(|| unsafe { call!(self.lt, cublasLtMatmulDescDestroy(self.product)) });
        }
    }
}
