//! cuBLASLt's handles, descriptors, layouts and preferences. Each is a list of attributes.

use cuda_sys::cublas::cublasStatus_t as Status;
use cuda_sys::cublas_lt::{
    cublasLtMatmulDescAttributes_t as Product, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as Layout,
};

use super::args::{In, Out};
use super::cublas::{BlasOutcome, argument, check, cublasGetProperty};
use crate::ReportKind;
use crate::machine::{Call, Descriptor};

/// A kind of object, with the number, the size and the default of each attribute that is simulated.
pub struct Kind(&'static str, &'static [(u32, usize, u64)]);

pub const HANDLE: Kind = Kind("handle", &[]);
pub const PRODUCT: Kind = Kind(
    "descriptor of a product",
    &[
        (Product::CUBLASLT_MATMUL_DESC_COMPUTE_TYPE.0, 4, 0),
        (Product::CUBLASLT_MATMUL_DESC_SCALE_TYPE.0, 4, 0),
        (Product::CUBLASLT_MATMUL_DESC_POINTER_MODE.0, 4, 0),
        (Product::CUBLASLT_MATMUL_DESC_TRANSA.0, 4, 0),
        (Product::CUBLASLT_MATMUL_DESC_TRANSB.0, 4, 0),
        (Product::CUBLASLT_MATMUL_DESC_EPILOGUE.0, 4, 1),
        (Product::CUBLASLT_MATMUL_DESC_BIAS_POINTER.0, 8, 0),
        (
            Product::CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE.0,
            4,
            u32::MAX as u64,
        ),
        (Product::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER.0, 8, 0),
        (Product::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER.0, 8, 0),
        (Product::CUBLASLT_MATMUL_DESC_A_SCALE_MODE.0, 4, 0),
        (Product::CUBLASLT_MATMUL_DESC_B_SCALE_MODE.0, 4, 0),
    ],
);
pub const LAYOUT: Kind = Kind(
    "layout",
    &[
        (Layout::CUBLASLT_MATRIX_LAYOUT_TYPE.0, 4, 0),
        (Layout::CUBLASLT_MATRIX_LAYOUT_ROWS.0, 8, 0),
        (Layout::CUBLASLT_MATRIX_LAYOUT_COLS.0, 8, 0),
        (Layout::CUBLASLT_MATRIX_LAYOUT_LD.0, 8, 0),
        (Layout::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT.0, 4, 1),
        (Layout::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET.0, 8, 0),
        (Layout::CUBLASLT_MATRIX_LAYOUT_BATCH_MODE.0, 4, 0),
    ],
);
pub const PREFERENCE: Kind = Kind(
    "preference",
    &[
        (Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES.0, 8, 0),
        (
            Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK.0,
            4,
            7,
        ),
        (
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES.0,
            4,
            256,
        ),
        (
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES.0,
            4,
            256,
        ),
        (
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES.0,
            4,
            256,
        ),
        (
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES.0,
            4,
            256,
        ),
    ],
);

impl Kind {
    /// The first attributes get `values`.
    fn create(&self, call: &mut Call, out: Out<usize>, values: &[u64]) -> BlasOutcome {
        let (out, kind) = (argument(out.required())?, self.0);
        let attributes = (self.1.iter().enumerate())
            .map(|(index, &(number, _, default))| (number, *values.get(index).unwrap_or(&default)))
            .collect();
        argument(out.set(call.descriptors.insert(Descriptor { kind, attributes })))
    }

    fn slot(&self, call: &mut Call, handle: usize) -> BlasOutcome<usize> {
        let slot = argument(call.find(|state| &state.descriptors, handle))?;
        let (found, wanted) = (call.descriptors[slot].kind, self.0);
        if found != wanted {
            call.report(
                ReportKind::Crash,
                None,
                format_args!("was given a {found} for a {wanted}"),
            );
        }
        check(found == wanted).map(|()| slot)
    }

    pub fn get(&self, call: &mut Call, handle: usize) -> BlasOutcome<Descriptor> {
        let slot = self.slot(call, handle)?;
        Ok(call.descriptors[slot].clone())
    }

    fn set(
        &self,
        call: &mut Call,
        handle: usize,
        number: u32,
        value: In<u8>,
        size: usize,
    ) -> BlasOutcome {
        let (slot, known) = (
            self.slot(call, handle)?,
            self.1.iter().find(|it| it.0 == number),
        );
        check(known.ok_or(Status::CUBLAS_STATUS_NOT_SUPPORTED)?.1 == size)?;
        let mut bytes = [0; 8];
        bytes[..size].copy_from_slice(argument(value.slice(size))?);
        (call.descriptors[slot].attributes).insert(number, u64::from_le_bytes(bytes));
        Ok(())
    }

    fn destroy(&self, call: &mut Call, handle: usize) -> BlasOutcome {
        let slot = self.slot(call, handle)?;
        call.descriptors.remove(slot);
        Ok(())
    }
}

export! {
    fn cublasLtGetProperty(call: &mut Call, which: u32, out: Out<i32>) -> BlasOutcome {
        cublasGetProperty(call, which, out)
    }

    fn cublasLtCreate(call: &mut Call, out: Out<usize>) -> BlasOutcome {
        HANDLE.create(call, out, &[])
    }

    fn cublasLtDestroy(call: &mut Call, handle: usize) -> BlasOutcome {
        HANDLE.destroy(call, handle)
    }

    fn cublasLtMatmulDescCreate(call: &mut Call, out: Out<usize>, compute: u32, scalar: u32) -> BlasOutcome {
        PRODUCT.create(call, out, &[compute.into(), scalar.into()])
    }

    fn cublasLtMatmulDescSetAttribute(
        call: &mut Call, handle: usize, number: u32, value: In<u8>, size: usize,
    ) -> BlasOutcome {
        PRODUCT.set(call, handle, number, value, size)
    }

    fn cublasLtMatmulDescDestroy(call: &mut Call, handle: usize) -> BlasOutcome {
        PRODUCT.destroy(call, handle)
    }

    fn cublasLtMatrixLayoutCreate(
        call: &mut Call, out: Out<usize>, element: u32, rows: u64, cols: u64, leading: u64,
    ) -> BlasOutcome {
        LAYOUT.create(call, out, &[element.into(), rows, cols, leading])
    }

    fn cublasLtMatrixLayoutSetAttribute(
        call: &mut Call, handle: usize, number: u32, value: In<u8>, size: usize,
    ) -> BlasOutcome {
        LAYOUT.set(call, handle, number, value, size)
    }

    fn cublasLtMatrixLayoutDestroy(call: &mut Call, handle: usize) -> BlasOutcome {
        LAYOUT.destroy(call, handle)
    }

    fn cublasLtMatmulPreferenceCreate(call: &mut Call, out: Out<usize>) -> BlasOutcome {
        PREFERENCE.create(call, out, &[])
    }

    fn cublasLtMatmulPreferenceSetAttribute(
        call: &mut Call, handle: usize, number: u32, value: In<u8>, size: usize,
    ) -> BlasOutcome {
        PREFERENCE.set(call, handle, number, value, size)
    }

    fn cublasLtMatmulPreferenceDestroy(call: &mut Call, handle: usize) -> BlasOutcome {
        PREFERENCE.destroy(call, handle)
    }
}
