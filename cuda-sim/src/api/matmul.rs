//! cuBLASLt's product, and the choice of its algorithm: the manual's rules for both.

use cuda_sys::cublas::{cublasMath_t, cublasOperation_t as Op, cublasStatus_t as Status};
use cuda_sys::cublas_lt::{
    cublasComputeType_t as Compute, cublasLtEpilogue_t as Epilogue, cublasLtMatmulAlgo_t,
    cublasLtMatmulDescAttributes_t as Product, cublasLtMatmulHeuristicResult_t,
    cublasLtMatmulMatrixScale_t as Scale, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as Layout, cudaDataType as Type,
};

use super::algorithms::Choice;
use super::args::{In, Out};
use super::cublas::{BlasOutcome, argument, check, execution};
use super::descriptors::{HANDLE, LAYOUT, PREFERENCE, PRODUCT};
use super::faults::{Algorithm, Library};
use super::gemm::{launch, require_card, scalar_at, types};
use crate::machine::Element::{self, Bf16, E4M3, E5M2, F16, F32, I8, I32};
use crate::machine::{Activation, Call, Fusion, Gemm, Matrices, Operand, Precision, Scalar};

/// The widest load of any kernel. A bias or a scale is always loaded so.
const VECTOR: u64 = 16;

fn supported(is: bool) -> BlasOutcome {
    is.then_some(()).ok_or(Status::CUBLAS_STATUS_NOT_SUPPORTED)
}

#[derive(Clone, Copy, PartialEq)]
struct Matrix {
    element: Type,
    shape: [u64; 2],
    leading: u64,
    count: u64,
    stride: u64,
    is_listed: bool,
}

impl Matrix {
    fn of(call: &mut Call, handle: usize) -> BlasOutcome<Self> {
        let layout = LAYOUT.get(call, handle)?;
        let get = |which: Layout| layout.attributes[&which.0];
        let this = Self {
            element: Type(get(Layout::CUBLASLT_MATRIX_LAYOUT_TYPE) as u32),
            shape: [
                Layout::CUBLASLT_MATRIX_LAYOUT_ROWS,
                Layout::CUBLASLT_MATRIX_LAYOUT_COLS,
            ]
            .map(get),
            leading: get(Layout::CUBLASLT_MATRIX_LAYOUT_LD),
            count: get(Layout::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT),
            stride: get(Layout::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
            is_listed: get(Layout::CUBLASLT_MATRIX_LAYOUT_BATCH_MODE) != 0,
        };
        supported(!this.is_listed || call.settings.profile.cublas_version() >= [12, 9, 0])?;
        let sizes = [this.shape[0], this.shape[1], this.leading, this.count];
        let is_size = |size: &u64| (1..=i32::MAX as u64).contains(size);
        check(sizes.iter().all(is_size) && this.leading >= this.shape[0]).map(|()| this)
    }
}

/// A checked product, with no addresses of matrices yet and no scalars.
struct Problem {
    gemm: Gemm,
    scalar: Element,
    scalars_are_on_device: bool,
    /// What the address of every matrix must be a multiple of.
    alignment: u64,
}

impl Problem {
    fn of(
        call: &mut Call,
        handle: usize,
        product: usize,
        layouts: [usize; 4],
    ) -> BlasOutcome<Self> {
        if call.blas.index(handle).is_none() {
            HANDLE
                .get(call, handle)
                .map_err(|_| Status::CUBLAS_STATUS_NOT_INITIALIZED)?;
        }
        let product = PRODUCT.get(call, product)?;
        let get = |which: Product| product.attributes[&which.0];
        let [a, b, c, d] = layouts.map(|it| Matrix::of(call, it));
        let matrices @ [a, b, c] = [a?, b?, c?];
        supported(c == d? && [a.is_listed, b.is_listed] == [c.is_listed; 2])?;
        let operations = [
            Product::CUBLASLT_MATMUL_DESC_TRANSA,
            Product::CUBLASLT_MATMUL_DESC_TRANSB,
        ]
        .map(|it| Op(get(it) as u32));
        let flips = operations.map(|it| it != Op::CUBLAS_OP_N);
        let seen = |[rows, cols]: [u64; 2], flip| if flip { [cols, rows] } else { [rows, cols] };
        let ([m, k], [depth, n]) = (seen(a.shape, flips[0]), seen(b.shape, flips[1]));
        check(k == depth && c.shape == [m, n] && [a.count, b.count] == [c.count; 2])?;

        let element = |data| Element::of(data).ok_or(Status::CUBLAS_STATUS_NOT_SUPPORTED);
        let elements = [
            element(a.element)?,
            element(b.element)?,
            element(c.element)?,
        ];
        let compute = Compute(get(Product::CUBLASLT_MATMUL_DESC_COMPUTE_TYPE) as u32);
        // Eight-bit inputs need lines, and distances, of whole units.
        let (scalar, precision, units, alignment) = match (compute, elements) {
            (Compute::CUBLAS_COMPUTE_32I, [I8, I8, I32]) => (I32, Precision::Full, [4; 3], 4),
            (
                Compute::CUBLAS_COMPUTE_32F,
                [E4M3, E4M3 | E5M2, out @ (F16 | Bf16 | F32)]
                | [E5M2, E4M3, out @ (F16 | Bf16 | F32)],
            ) => (
                F32,
                Precision::Full,
                [VECTOR, VECTOR, VECTOR / out.size()],
                VECTOR,
            ),
            _ => {
                let known = types(
                    matrices.map(|it| it.element),
                    compute,
                    cublasMath_t::CUBLAS_DEFAULT_MATH,
                );
                let ([.., scalar], precision) = known.ok_or(Status::CUBLAS_STATUS_NOT_SUPPORTED)?;
                (scalar, precision, [1; 3], 1)
            }
        };
        require_card(call, elements[0])?;
        supported(element(Type(get(Product::CUBLASLT_MATMUL_DESC_SCALE_TYPE) as u32))? == scalar)?;
        supported(alignment == 1 || flips == [true, false])?;
        for (it, unit) in matrices.iter().zip(units) {
            supported((it.shape[0] | it.leading | it.stride).is_multiple_of(unit))?;
        }

        let is_fp8 = alignment == VECTOR;
        let mut fusion = Fusion::default();
        let scales = [
            Product::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
            Product::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
        ];
        fusion
            .scales
            .extend(scales.map(get).into_iter().filter(|&it| it != 0));
        check(is_fp8 || fusion.scales.is_empty())?;
        let modes = [
            Product::CUBLASLT_MATMUL_DESC_A_SCALE_MODE,
            Product::CUBLASLT_MATMUL_DESC_B_SCALE_MODE,
        ]
        .map(|it| Scale(get(it) as u32));
        if modes != [Scale::CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F; 2] {
            let (profile, vectors) = (
                call.settings.profile,
                [Scale::CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F; 2],
            );
            check(
                modes == vectors
                    && fusion.scales.len() == 2
                    && profile.cublas_version() >= [12, 9, 0],
            )?;
            supported(c.count == 1 && profile.compute_capability().0 == 9)?;
            fusion.scales_are_vectors = true;
        }
        let (epilogue, with_bias) = (
            get(Product::CUBLASLT_MATMUL_DESC_EPILOGUE) as u32,
            Epilogue::CUBLASLT_EPILOGUE_BIAS.0,
        );
        supported(scalar != I32 || epilogue == Epilogue::CUBLASLT_EPILOGUE_DEFAULT.0)?;
        fusion.activation = match Epilogue(epilogue & !with_bias) {
            Epilogue::CUBLASLT_EPILOGUE_DEFAULT | Epilogue(0) => None,
            Epilogue::CUBLASLT_EPILOGUE_RELU => Some(Activation::Relu),
            Epilogue::CUBLASLT_EPILOGUE_GELU => Some(Activation::Gelu),
            _ => return Err(Status::CUBLAS_STATUS_NOT_SUPPORTED),
        };
        if epilogue & with_bias != 0 {
            let needed = if is_fp8 && elements[2] == F32 {
                Bf16
            } else {
                elements[2]
            };
            let stated = get(Product::CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE) as u32;
            supported(stated == u32::MAX || element(Type(stated))? == needed)?;
            fusion.bias = Some((get(Product::CUBLASLT_MATMUL_DESC_BIAS_POINTER), needed));
        }

        let [a, b, out] = std::array::from_fn(|it| Operand {
            matrices: match c.is_listed {
                true => Matrices::Table(0),
                false => Matrices::Strided(0, matrices[it].stride.cast_signed()),
            },
            element: elements[it],
            leading: matrices[it].leading,
            transposed: flips.get(it) == Some(&true),
            conjugated: operations.get(it) == Some(&Op::CUBLAS_OP_C),
        });
        let ([m, n, k, batch], unset) = (
            [m, n, k, c.count].map(|it| it as usize),
            Scalar::Value([0.0; 2]),
        );
        let gemm = Gemm {
            m,
            n,
            k,
            batch,
            alpha: unset,
            beta: unset,
            a,
            b,
            c: out,
            precision,
            fusion,
            flaw: None,
        };
        supported(!Library::of(call.settings.profile).is_some_and(|it| it.refuses(&gemm)))?;
        // The further modes are for vectors of alphas.
        let pointer_mode = get(Product::CUBLASLT_MATMUL_DESC_POINTER_MODE);
        supported(pointer_mode <= 1)?;
        Ok(Self {
            gemm,
            scalar,
            scalars_are_on_device: pointer_mode == 1,
            alignment,
        })
    }
}

fn result(choice: Choice) -> cublasLtMatmulHeuristicResult_t {
    cublasLtMatmulHeuristicResult_t {
        algo: choice.into(),
        workspaceSize: choice.workspace as usize,
        ..Default::default()
    }
}

export! {
    /// Each algorithm takes all the workspace offered, and the widest loads that the preference allows.
    fn cublasLtMatmulAlgoGetHeuristic(
        call: &mut Call, handle: usize, product: usize, a: usize, b: usize, c: usize, d: usize,
        preference: usize, wanted: i32, out: Out<cublasLtMatmulHeuristicResult_t>, found: Out<i32>,
    ) -> BlasOutcome {
        check(wanted > 0)?;
        let problem = Problem::of(call, handle, product, [a, b, c, d])?;
        let preference = PREFERENCE.get(call, preference)?;
        let get = |which: Preference| preference.attributes[&which.0];
        let [a, b, c, d] = [
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ]
        .map(|it| get(it).min(VECTOR));
        supported(a.min(b).min(c).min(d) >= problem.alignment)?;
        let workspace = get(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
        let algorithms = match Library::of(call.settings.profile) {
            Some(library) if a.min(b) == VECTOR => library.algorithms(&problem.gemm, workspace > 0),
            _ => vec![Algorithm::PLAIN],
        };
        let best = &algorithms[..algorithms.len().min(wanted as usize)];
        for (index, &algorithm) in best.iter().enumerate() {
            let choice = Choice { alignments: [a, b, c.min(d)], workspace, algorithm };
            argument(out.at(index).set(result(choice)))?;
        }
        argument(found.set(best.len() as i32))
    }

    fn cublasLtMatmulAlgoCheck(
        call: &mut Call, handle: usize, product: usize, a: usize, b: usize, c: usize, d: usize,
        algorithm: In<cublasLtMatmulAlgo_t>, out: Out<cublasLtMatmulHeuristicResult_t>,
    ) -> BlasOutcome {
        Problem::of(call, handle, product, [a, b, c, d])?;
        argument(out.set(result(argument(algorithm.get())?.into())))
    }

    fn cublasLtMatmul(
        call: &mut Call, handle: usize, product: usize,
        alpha: In<u8>, a: u64, a_layout: usize, b: u64, b_layout: usize,
        beta: In<u8>, c: u64, c_layout: usize, d: u64, d_layout: usize,
        algorithm: In<cublasLtMatmulAlgo_t>, workspace: u64, workspace_bytes: u64, stream: usize,
    ) -> BlasOutcome {
        let Problem { mut gemm, scalar, scalars_are_on_device, alignment } =
            Problem::of(call, handle, product, [a_layout, b_layout, c_layout, d_layout])?;
        let [alpha, beta] = [alpha, beta].map(|it| scalar_at(it, scalar, scalars_are_on_device));
        (gemm.alpha, gemm.beta) = (alpha?, beta?);
        let [zero, one] = [0.0, 1.0].map(|it| Scalar::Value([it, 0.0]));
        let is_listed = matches!(gemm.c.matrices, Matrices::Table(_));
        supported((c == d || gemm.beta == zero || !is_listed) && (a | b | d).is_multiple_of(alignment))?;
        let any = Choice { alignments: [1; 3], workspace: 0, algorithm: Algorithm::PLAIN };
        let choice = algorithm.get().map_or(any, Choice::from);
        check(workspace.is_multiple_of(256) && workspace_bytes >= choice.workspace)?;

        let fusion = &mut gemm.fusion;
        check(fusion.bias.is_none_or(|(address, _)| address != 0))?;
        let vectors = fusion.scales.iter().fold(fusion.bias.map_or(0, |it| it.0), |all, it| all | it);
        fusion.is_misaligned = !vectors.is_multiple_of(VECTOR);
        for (index, operand) in [&mut gemm.a, &mut gemm.b, &mut gemm.c].into_iter().enumerate() {
            let (Matrices::Strided(first, _) | Matrices::Table(first)) = &mut operand.matrices;
            *first = [a, b, d][index];
            fusion.is_misaligned |= !is_listed && !first.is_multiple_of(choice.alignments[index]);
        }
        fusion.to_addend = c.wrapping_sub(d);
        gemm.flaw = Library::of(call.settings.profile).and_then(|it| it.flaw(&gemm, choice.algorithm));
        // The real library takes this product to change nothing, whatever its epilogue.
        if [gemm.alpha, gemm.beta] == [zero, one] {
            (gemm.fusion.bias, gemm.fusion.activation) = (None, None);
        }
        let context = execution(call.runtime_context())?;
        launch(call, context, stream, (workspace_bytes > 0).then_some(workspace), vec![gemm])
    }
}
