//! cuBLAS's matrix products: their argument checks. Each is a case of the general batched one.

use cuda_sys::cublas::{
    cublasComputeType_t as Compute, cublasMath_t, cublasOperation_t as Op, cublasPointerMode_t,
    cublasStatus_t as Status, cudaDataType_t as Type,
};

use super::args::In;
use super::cublas::{BlasOutcome, argument, blas, check, execution, headroom};
use super::faults::{Algorithm, Library};
use crate::ReportKind;
use crate::machine::Matrices::{self, Strided, Table};
use crate::machine::{
    BlasHandle, Call, Element, Flaw, Fusion, Gemm, Operand, Precision, Run, Scalar, Step,
};

const F32: Type = Type::CUDA_R_32F;
const SGEMM: Compute = Compute::CUBLAS_COMPUTE_32F;

/// The element types of the inputs, the output and the scalars, and how sums are made.
pub fn types(
    [a, b, c]: [Type; 3],
    compute: Compute,
    math: cublasMath_t,
) -> Option<([Element; 3], Precision)> {
    use Element::{Bf16, C64, C128, F16, F32, F64};
    let (input, output) = (Element::of(a).filter(|_| a == b)?, Element::of(c)?);
    let flag = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    let tf32 = math.0 & !flag.0 == cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH.0;
    let (scalar, precision) = match (compute, input, output) {
        (Compute::CUBLAS_COMPUTE_16F | Compute::CUBLAS_COMPUTE_16F_PEDANTIC, F16, F16) => {
            (F16, Precision::Half)
        }
        (Compute::CUBLAS_COMPUTE_64F | Compute::CUBLAS_COMPUTE_64F_PEDANTIC, F64, F64) => {
            (F64, Precision::Full)
        }
        (Compute::CUBLAS_COMPUTE_64F | Compute::CUBLAS_COMPUTE_64F_PEDANTIC, C128, C128) => {
            (C128, Precision::Full)
        }
        (Compute::CUBLAS_COMPUTE_32F | Compute::CUBLAS_COMPUTE_32F_PEDANTIC, C64, C64) => {
            (C64, Precision::Full)
        }
        (Compute::CUBLAS_COMPUTE_32F_FAST_TF32, C64, C64) => (C64, Precision::Tf32),
        (Compute::CUBLAS_COMPUTE_32F, F32, F32) if tf32 => (F32, Precision::Tf32),
        (
            Compute::CUBLAS_COMPUTE_32F_FAST_TF32
            | Compute::CUBLAS_COMPUTE_32F_FAST_16F
            | Compute::CUBLAS_COMPUTE_32F_FAST_16BF,
            F32,
            F32,
        ) => (F32, Precision::Tf32),
        (Compute::CUBLAS_COMPUTE_32F | Compute::CUBLAS_COMPUTE_32F_PEDANTIC, _, _)
            if matches!(
                (input, output),
                (F16, F16) | (Bf16, Bf16) | (F16 | Bf16 | F32, F32)
            ) =>
        {
            (F32, Precision::Full)
        }
        _ => return None,
    };
    Some(([input, output, scalar], precision))
}

/// An alpha or a beta. One on the host is read now.
pub fn scalar_at(pointer: In<u8>, element: Element, on_device: bool) -> BlasOutcome<Scalar> {
    check(pointer.address() != 0)?;
    Ok(match on_device {
        true => Scalar::At(pointer.address(), element),
        false => {
            Scalar::Value(element.decode_parts(argument(pointer.slice(element.size() as usize))?))
        }
    })
}

/// Checks the arguments for products of one shape, and gives them unless there are none. Each operand
/// is where its matrices are, their type and their leading dimension.
fn checked(
    blas: &BlasHandle,
    [op_a, op_b]: [Op; 2],
    sizes: [i32; 4],
    [alpha, beta]: [In<u8>; 2],
    [a, b, c]: [(Matrices, Type, i32); 3],
    compute: Compute,
) -> BlasOutcome<Option<Gemm>> {
    let on_device = blas.pointer_mode == cublasPointerMode_t::CUBLAS_POINTER_MODE_DEVICE;

    check(sizes.iter().all(|&size| size >= 0))?;
    check(op_a.0 <= Op::CUBLAS_OP_C.0 && op_b.0 <= Op::CUBLAS_OP_C.0)?;
    let ([m, n, k, _], [flip_a, flip_b]) = (sizes, [op_a, op_b].map(|op| op != Op::CUBLAS_OP_N));
    let rows = [if flip_a { k } else { m }, if flip_b { n } else { k }, m];
    check(
        [a.2, b.2, c.2]
            .iter()
            .zip(rows)
            .all(|(&leading, rows)| leading >= rows.max(1)),
    )?;
    let [m, n, k, batch] = sizes.map(|size| size as usize);
    if m == 0 || n == 0 || batch == 0 {
        return Ok(None);
    }
    let ([input, output, scalar], precision) =
        types([a.1, b.1, c.1], compute, blas.math).ok_or(Status::CUBLAS_STATUS_NOT_SUPPORTED)?;
    let operand = |(matrices, _, leading): (Matrices, Type, i32), element, op| Operand {
        matrices,
        element,
        leading: leading as u64,
        transposed: op != Op::CUBLAS_OP_N,
        conjugated: op == Op::CUBLAS_OP_C,
    };
    Ok(Some(Gemm {
        m,
        n,
        k,
        batch,
        alpha: scalar_at(alpha, scalar, on_device)?,
        beta: scalar_at(beta, scalar, on_device)?,
        a: operand(a, input, op_a),
        b: operand(b, input, op_b),
        c: operand(c, output, Op::CUBLAS_OP_N),
        precision,
        fusion: Fusion::default(),
        flaw: None,
    }))
}

/// Enqueues `gemms` as one kernel.
fn enqueue(call: &mut Call, handle: usize, mut gemms: Vec<Gemm>) -> BlasOutcome {
    if Library::of(call.settings.profile).is_some() {
        (gemms.iter_mut()).for_each(|it| _ = it.flaw.get_or_insert(Flaw::ReadsInputs));
    }
    let blas = blas(call, handle)?;
    let (owner, stream, workspace) = (blas.context, blas.stream, blas.workspace.clone());
    if gemms.is_empty() {
        return Ok(());
    }
    let current = execution(call.runtime_context())?;
    execution(call.same_context("a cuBLAS handle", owner, current))?;
    let workspace = workspace.filter(|it| !it.is_empty()).map(|it| it.start);
    launch(call, owner, stream, workspace, gemms)
}

/// Fails unless the card has instructions for these inputs.
pub fn require_card(call: &Call, input: Element) -> BlasOutcome {
    let least = match input {
        Element::E4M3 | Element::E5M2 => (8, 9),
        Element::Bf16 => (7, 0),
        Element::I8 => (6, 1),
        _ => (5, 0),
    };
    let is_able = call.settings.profile.compute_capability() >= least;
    is_able
        .then_some(())
        .ok_or(Status::CUBLAS_STATUS_NOT_SUPPORTED)
}

/// The same in context `owner`, for any of the two libraries.
pub fn launch(
    call: &mut Call,
    owner: usize,
    stream: usize,
    workspace: Option<u64>,
    gemms: Vec<Gemm>,
) -> BlasOutcome {
    (gemms.iter()).try_for_each(|gemm| require_card(call, gemm.a.element))?;
    let lane = execution(call.work_lane(stream))?;
    headroom(call, owner)?;
    if !std::mem::replace(&mut call.contexts[owner].has_multiplied, true) {
        // The first product loads cuBLAS's kernels, which waits as loading any module does.
        execution(call.stall(Some(call.contexts[owner].device)))?;
    }
    let operands =
        (gemms.iter()).flat_map(|gemm| [gemm.a, gemm.b, gemm.c].map(|it| (it, gemm.batch)));
    let watch = |(operand, batch): (Operand, usize)| match operand.matrices {
        Table(table) => call.watch_source(table, 8 * batch as u64),
        Strided(..) => None,
    };
    let watches = operands.filter_map(watch).collect();
    let work = move |run: &mut Run<'_>| {
        run.parts_are_unordered();
        // One byte is enough to clash with any other user of the same workspace.
        if workspace.is_none_or(|it| run.write(it, &[0xa5_u8]).is_some()) {
            _ = gemms.iter().try_for_each(|gemm| gemm.run(run));
        }
    };
    execution(call.enqueue(lane, Step::Kernel(Box::new(work), watches)))
}

fn gemm(
    call: &mut Call,
    handle: usize,
    ops: [Op; 2],
    sizes: [i32; 4],
    scalars: [In<u8>; 2],
    operands: [(Matrices, Type, i32); 3],
    compute: Compute,
) -> BlasOutcome {
    let blas = blas(call, handle)?;
    let mut gemm = checked(blas, ops, sizes, scalars, operands, compute)?;
    let has_workspace = !blas.workspace.as_ref().is_some_and(|it| it.is_empty());
    if let (Some(gemm), Some(library)) = (&mut gemm, Library::of(call.settings.profile)) {
        if library.crashes(gemm) {
            let message = format_args!("raises a floating-point exception, since k is 0");
            call.report(ReportKind::Crash, None, message);
        }
        if library.refuses_complex(gemm) {
            return Err(Status::CUBLAS_STATUS_NOT_SUPPORTED);
        }
        let algorithm = match compute {
            Compute::CUBLAS_COMPUTE_32F_PEDANTIC => Algorithm::PLAIN,
            _ => library.algorithms(gemm, has_workspace)[0],
        };
        gemm.flaw = library.flaw(gemm, algorithm);
    }
    enqueue(call, handle, Vec::from_iter(gemm))
}

// Braces keep rustfmt from giving each of the many parameters a line.
export! {
    fn cublasGemmEx(
        call: &mut Call, handle: usize, op_a: Op, op_b: Op, m: i32, n: i32, k: i32,
        alpha: In<u8>, a: u64, a_type: Type, lda: i32,
        b: u64, b_type: Type, ldb: i32,
        beta: In<u8>, c: u64, c_type: Type, ldc: i32,
        compute: Compute, _algorithm: i32,
    ) -> BlasOutcome {
        let operands = [
            (Strided(a, 0), a_type, lda),
            (Strided(b, 0), b_type, ldb),
            (Strided(c, 0), c_type, ldc),
        ];
        gemm(
            call,
            handle,
            [op_a, op_b],
            [m, n, k, 1],
            [alpha, beta],
            operands,
            compute,
        )
    }

    fn cublasGemmStridedBatchedEx(
        call: &mut Call, handle: usize, op_a: Op, op_b: Op, m: i32, n: i32, k: i32,
        alpha: In<u8>, a: u64, a_type: Type, lda: i32, a_stride: i64,
        b: u64, b_type: Type, ldb: i32, b_stride: i64,
        beta: In<u8>, c: u64, c_type: Type, ldc: i32, c_stride: i64,
        batch: i32, compute: Compute, _algorithm: i32,
    ) -> BlasOutcome {
        let operands = [
            (Strided(a, a_stride), a_type, lda),
            (Strided(b, b_stride), b_type, ldb),
            (Strided(c, c_stride), c_type, ldc),
        ];
        gemm(
            call,
            handle,
            [op_a, op_b],
            [m, n, k, batch],
            [alpha, beta],
            operands,
            compute,
        )
    }

    fn cublasGemmBatchedEx(
        call: &mut Call, handle: usize, op_a: Op, op_b: Op, m: i32, n: i32, k: i32,
        alpha: In<u8>, a: u64, a_type: Type, lda: i32,
        b: u64, b_type: Type, ldb: i32,
        beta: In<u8>, c: u64, c_type: Type, ldc: i32,
        batch: i32, compute: Compute, _algorithm: i32,
    ) -> BlasOutcome {
        let operands = [
            (Table(a), a_type, lda),
            (Table(b), b_type, ldb),
            (Table(c), c_type, ldc),
        ];
        gemm(
            call,
            handle,
            [op_a, op_b],
            [m, n, k, batch],
            [alpha, beta],
            operands,
            compute,
        )
    }

    fn cublasGemmGroupedBatchedEx(
        call: &mut Call, handle: usize, op_a: In<Op>, op_b: In<Op>,
        m: In<i32>, n: In<i32>, k: In<i32>,
        alpha: In<u8>, a: u64, a_type: Type, lda: In<i32>,
        b: u64, b_type: Type, ldb: In<i32>,
        beta: In<u8>, c: u64, c_type: Type, ldc: In<i32>,
        groups: i32, batches: In<i32>, compute: Compute,
    ) -> BlasOutcome {
        let blas = blas(call, handle)?;
        check(groups >= 0)?;
        // It has neither device scalars, nor sums in 16 bits, nor complex types, nor a result of another type.
        let on_host = blas.pointer_mode == cublasPointerMode_t::CUBLAS_POINTER_MODE_HOST;
        let scalar = types([a_type, b_type, c_type], compute, blas.math)
            .filter(|([input, ..], _)| input.part().is_none())
            .map(|([.., scalar], _)| scalar.size() as usize)
            .filter(|&scalar| on_host && scalar > 2 && a_type == c_type)
            .ok_or(Status::CUBLAS_STATUS_NOT_SUPPORTED)?;
        let (mut gemms, mut done) = (Vec::new(), 0);
        for group in 0..groups as usize {
            let entry = |array: In<i32>| argument(array.at(group).get());
            let ops = [argument(op_a.at(group).get())?, argument(op_b.at(group).get())?];
            let sizes = [entry(m)?, entry(n)?, entry(k)?, entry(batches)?];
            let operands = [
                (Table(a + done), a_type, entry(lda)?),
                (Table(b + done), b_type, entry(ldb)?),
                (Table(c + done), c_type, entry(ldc)?),
            ];
            let scalars = [alpha, beta].map(|array| array.at(group * scalar));
            gemms.extend(checked(blas, ops, sizes, scalars, operands, compute)?);
            done += 8 * sizes[3] as u64;
        }
        if let Some(library) = Library::of(call.settings.profile) {
            gemms.iter_mut().for_each(|it| it.flaw = library.early_rounding(it));
        }
        enqueue(call, handle, gemms)
    }

    fn cublasSgemm_v2(
        call: &mut Call, handle: usize, op_a: Op, op_b: Op, m: i32, n: i32, k: i32,
        alpha: In<u8>, a: u64, lda: i32,
        b: u64, ldb: i32,
        beta: In<u8>, c: u64, ldc: i32,
    ) -> BlasOutcome {
        let operands = [(a, lda), (b, ldb), (c, ldc)].map(|(at, ld)| (Strided(at, 0), F32, ld));
        gemm(
            call,
            handle,
            [op_a, op_b],
            [m, n, k, 1],
            [alpha, beta],
            operands,
            SGEMM,
        )
    }

    fn cublasSgemmStridedBatched(
        call: &mut Call, handle: usize, op_a: Op, op_b: Op, m: i32, n: i32, k: i32,
        alpha: In<u8>, a: u64, lda: i32, a_stride: i64,
        b: u64, ldb: i32, b_stride: i64,
        beta: In<u8>, c: u64, ldc: i32, c_stride: i64,
        batch: i32,
    ) -> BlasOutcome {
        let operands = [
            (Strided(a, a_stride), F32, lda),
            (Strided(b, b_stride), F32, ldb),
            (Strided(c, c_stride), F32, ldc),
        ];
        gemm(
            call,
            handle,
            [op_a, op_b],
            [m, n, k, batch],
            [alpha, beta],
            operands,
            SGEMM,
        )
    }

    fn cublasSgemmBatched(
        call: &mut Call, handle: usize, op_a: Op, op_b: Op, m: i32, n: i32, k: i32,
        alpha: In<u8>, a: u64, lda: i32,
        b: u64, ldb: i32,
        beta: In<u8>, c: u64, ldc: i32,
        batch: i32,
    ) -> BlasOutcome {
        let operands = [(a, lda), (b, ldb), (c, ldc)].map(|(at, ld)| (Table(at), F32, ld));
        gemm(
            call,
            handle,
            [op_a, op_b],
            [m, n, k, batch],
            [alpha, beta],
            operands,
            SGEMM,
        )
    }
}
