//! Each GEMM call, against sums on the host.

use anyhow::{Context, Result, ensure};
use cuda_copy_tests::expect::{invalid, same};
use cuda_copy_tests::real::Real;
use cuda_copy_tests::{Env, register};
use cuda_rt::cublas::{self, Batch, CublasHandle, Epilogue, Gemm, Matmul, Preference};
use cuda_rt::sys::cublas::{cublasComputeType_t as Compute, cudaDataType as Type};
use cuda_rt::sys::cublas_lt::cublasLtEpilogue_t;
use cuda_rt::{CuMemory, CuStream};
use fastrand::Rng;
use half::{bf16, f16};

use super::{download, stream, upload};

/// One GEMM of small integers on the device, and what its C must become.
struct Case<T> {
    gemm: Gemm,
    count: usize,
    operands: [CuMemory; 3],
    /// The elements from one matrix to the next, which keep each aligned to 16 bytes.
    strides: [usize; 3],
    expected: Vec<T>,
}

impl<T: Real> Case<T> {
    fn draw(stream: &CuStream, element: Type, random: &mut Rng) -> Result<Self> {
        let mut gemm = Gemm::new(element, [(); 3].map(|()| random.u32(1..10)));
        gemm.transposed = [random.bool(), random.bool()];
        gemm.leading = stored(&gemm).map(|[rows, _]| rows + random.u32(..3));
        (gemm.alpha, gemm.beta) = (
            [random.i8(1..3).into(), 0.0],
            [random.i8(-1..3).into(), 0.0],
        );
        let (count, leading) = (random.usize(1..4), gemm.leading.map(|it| it as usize));
        let strides =
            [0, 1, 2].map(|it| (leading[it] * stored(&gemm)[it][1] as usize).next_multiple_of(8));
        let [a, b, c] = strides
            .map(|stride| Vec::from_iter((0..count * stride).map(|_| f64::from(random.i8(-2..3)))));

        let ([m, n, k], mut expected) = (gemm.mnk.map(|it| it as usize), c.clone());
        for (index, row, column) in (0..count * m * n).map(|at| (at / (m * n), at % m, at / m % n))
        {
            let at = |operand: usize, row, column| {
                let is_transposed = operand < 2 && gemm.transposed[operand];
                let (row, column) = if is_transposed {
                    (column, row)
                } else {
                    (row, column)
                };
                index * strides[operand] + column * leading[operand] + row
            };
            let sum: f64 = (0..k).map(|l| a[at(0, row, l)] * b[at(1, l, column)]).sum();
            expected[at(2, row, column)] =
                gemm.alpha[0] * sum + gemm.beta[0] * c[at(2, row, column)];
        }
        let narrow = |values: &[f64]| Vec::from_iter(values.iter().map(|&it| T::of(it)));
        let [a, b, c] = [a, b, c].map(|values| upload(stream, &narrow(&values)));
        Ok(Self {
            gemm,
            count,
            operands: [a?, b?, c?],
            strides,
            expected: narrow(&expected),
        })
    }

    fn matrices(&self, index: usize) -> [u64; 3] {
        [0, 1, 2].map(|it| {
            self.operands[it].address() + (index * self.strides[it] * size_of::<T>()) as u64
        })
    }

    /// Compares numbers, since a zero may have either sign.
    fn check(&self) -> Result<()> {
        let found = download::<T>(&self.operands[2])?;
        let is_right = found
            .iter()
            .map(|it| it.wide())
            .eq(self.expected.iter().map(|it| it.wide()));
        ensure!(
            is_right,
            "{:?} gave {found:?}, not {:?}",
            self.gemm,
            self.expected
        );
        Ok(())
    }
}

/// The three pointer tables of `cases`, one after another.
fn tables<T: Real>(stream: &CuStream, cases: &[Case<T>]) -> Result<[CuMemory; 3]> {
    let all = || {
        cases
            .iter()
            .flat_map(|case| (0..case.count).map(|index| case.matrices(index)))
    };
    let [a, b, c] =
        [0, 1, 2].map(|operand| upload(stream, &Vec::from_iter(all().map(|it| it[operand]))));
    Ok([a?, b?, c?])
}

fn handle_on(stream: &CuStream) -> Result<CublasHandle> {
    let handle = CublasHandle::new(stream.context())?;
    handle.set_stream(stream)?;
    Ok(handle)
}

/// What the fault sweep runs: it allocates on a stream, uploads three tables and multiplies.
pub fn multiply_through_tables(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let (handle, cases) = (
        handle_on(&stream)?,
        [Case::<f32>::draw(
            &stream,
            Type::CUDA_R_32F,
            &mut Rng::with_seed(1),
        )?],
    );
    let tables = tables(&stream, &cases)?;
    // SAFETY: the tables list aligned, disjoint matrices, and all is used and freed in the order of the stream.
    unsafe {
        handle.gemm_batched(
            &cases[0].gemm,
            tables.each_ref().map(CuMemory::address),
            cases[0].count,
        )
    }?;
    drop(tables);
    cases[0].check()
}

fn each_call_matches<T: Real>(
    stream: &CuStream,
    handle: &CublasHandle,
    element: Type,
) -> Result<()> {
    let has_grouped = cublas::has_gemm_grouped_batched(stream.context().device().libraries())?;
    for seed in 0..24 {
        let (random, call) = (&mut Rng::with_seed(seed), seed % 4);
        let groups = if call == 3 && has_grouped {
            random.usize(1..6)
        } else {
            1
        };
        let cases = (0..groups)
            .map(|_| Case::<T>::draw(stream, element, random))
            .collect::<Result<Vec<_>>>()?;
        let (tables, first) = (tables(stream, &cases)?, &cases[0]);
        let (tables, gemm) = (tables.each_ref().map(CuMemory::address), &first.gemm);
        // SAFETY: as in `multiply_through_tables`.
        unsafe {
            match call {
                0 => {
                    (0..first.count).try_for_each(|index| handle.gemm(gemm, first.matrices(index)))
                }
                1 => handle.gemm_strided_batched(
                    gemm,
                    first.matrices(0),
                    first.strides.map(|it| it as i64),
                    first.count,
                ),
                3 if has_grouped => {
                    handle.gemm_grouped_batched(cases.iter().map(|it| (it.gemm, it.count)), tables)
                }
                _ => handle.gemm_batched(gemm, tables, first.count),
            }
        }?;
        (cases.iter().try_for_each(Case::check))
            .with_context(|| format!("call {call}, seed {seed}"))?;
    }
    Ok(())
}

fn each_call_matches_the_host_for_each_type(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let handle = handle_on(&stream)?;
    each_call_matches::<f16>(&stream, &handle, Type::CUDA_R_16F)?;
    each_call_matches::<bf16>(&stream, &handle, Type::CUDA_R_16BF)?;
    each_call_matches::<f32>(&stream, &handle, Type::CUDA_R_32F)?;
    each_call_matches::<f64>(&stream, &handle, Type::CUDA_R_64F)
}

fn a_beta_of_either_zero_does_not_read_c(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let (handle, ones) = (handle_on(&stream)?, upload(&stream, &[1.0_f32; 64])?);
    // The last is zero only as an `f32`.
    for beta in [0.0, -0.0, -1e-60] {
        let (c, gemm) = (
            upload(&stream, &[f32::NAN; 64])?,
            Gemm {
                beta: [beta, 0.0],
                ..Gemm::new(Type::CUDA_R_32F, [8; 3])
            },
        );
        // SAFETY: each is 8 × 8, and is used in the order of its stream.
        unsafe { handle.gemm(&gemm, [ones.address(), ones.address(), c.address()]) }?;
        same(&download(&c)?, &[8.0_f32; 64]);
    }
    Ok(())
}

fn a_bad_description_is_refused_before_cublas_sees_it(env: &Env) -> Result<()> {
    let (stream, good) = (stream(env)?, Gemm::new(Type::CUDA_R_32F, [2, 3, 4]));
    let (handle, sim) = (handle_on(&stream)?, env.expect_sim());
    let before = sim.calls();
    for (gemm, phrase) in [
        (
            Gemm {
                leading: [2, 3, 2],
                ..good
            },
            "at least [2, 4, 2]",
        ),
        (
            Gemm {
                transposed: [true, false],
                ..good
            },
            "at least [4, 4, 2]",
        ),
        (
            Gemm::new(Type::CUDA_R_32F, [2, 1 << 31, 4]),
            "past 2147483647",
        ),
        (
            Gemm {
                compute: Compute::CUBLAS_COMPUTE_16F,
                ..good
            },
            "sums in 16 bits",
        ),
        (Gemm::new(Type::CUDA_C_16F, [2, 3, 4]), "real types"),
        (
            Gemm {
                alpha: [0.0, 1.0],
                ..good
            },
            "real scalars",
        ),
        (
            Gemm {
                types: [Type::CUDA_R_32F, Type::CUDA_R_32F, Type::CUDA_C_32F],
                ..good
            },
            "one complex type",
        ),
        (
            Gemm {
                conjugated: [false, true],
                ..Gemm::new(Type::CUDA_C_32F, [2, 3, 4])
            },
            "only what it transposes",
        ),
    ] {
        // SAFETY: the call is refused before it looks at the addresses.
        invalid(unsafe { handle.gemm(&gemm, [0; 3]) }, &[phrase]);
    }
    let mixed = [(good, 1), (Gemm::new(Type::CUDA_R_64F, [2, 3, 4]), 1)];
    // SAFETY: as above.
    unsafe {
        invalid(
            handle.gemm_batched(&good, [0; 3], 1 << 31),
            &["at most 2147483647"],
        );
        invalid(
            handle.gemm_grouped_batched(mixed.into_iter(), [0; 3]),
            &["group 1"],
        );
    }
    assert_eq!(sim.calls(), before);
    Ok(())
}

fn cublas_lt_adds_a_bias_by_the_algorithm_that_it_has_chosen(env: &Env) -> Result<()> {
    let stream = stream(env)?;
    let (handle, ones) = (handle_on(&stream)?, upload(&stream, &[1.0_f32; 128])?);
    let (bias, c) = (
        upload(&stream, &[1.0_f32, -9.0].repeat(4))?,
        stream.malloc_async(512)?,
    );
    let epilogue = Epilogue {
        scales_are_vectors: false,
        kind: cublasLtEpilogue_t::CUBLASLT_EPILOGUE_RELU_BIAS,
        bias: Some((bias.address(), Type::CUDA_R_32F)),
        scales: None,
    };
    let matmul = Matmul::new(
        &handle,
        &Gemm::new(Type::CUDA_R_32F, [8; 3]),
        Batch::Strided {
            strides: [64; 3],
            count: 2,
        },
        &epilogue,
    )?;
    let found = matmul.heuristic(
        &Preference {
            workspace: 0,
            alignments: [256; 4],
        },
        1,
    )?;
    let algorithm = found.first().context("no algorithm")?;
    assert_eq!(matmul.workspace_for(algorithm)?, 0);
    // SAFETY: each operand holds two aligned matrices, and all is used in the order of its stream.
    unsafe {
        matmul.enqueue(
            &stream,
            algorithm,
            [&ones, &ones, &c, &c].map(CuMemory::address),
            (0, 0),
        )
    }?;
    same(&download(&c)?, &[9.0_f32, 0.0].repeat(64));
    Ok(())
}

/// The rows and columns of A, B and C in memory.
fn stored(gemm: &Gemm) -> [[u32; 2]; 3] {
    let ([m, n, k], [a, b]) = (gemm.mnk, gemm.transposed);
    [([m, k], a), ([k, n], b), ([m, n], false)]
        .map(|([x, y], flips)| if flips { [y, x] } else { [x, y] })
}

register! {
    both: [
        each_call_matches_the_host_for_each_type,
        a_beta_of_either_zero_does_not_read_c,
        cublas_lt_adds_a_bias_by_the_algorithm_that_it_has_chosen,
    ],
    sim: [a_bad_description_is_refused_before_cublas_sees_it],
}
