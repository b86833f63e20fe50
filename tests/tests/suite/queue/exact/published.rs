//! Each published fault of cuBLAS: right where it strikes, and no detour where it does not.

use anyhow::{Context, Result, ensure};
use cuda_copy::{Activation, Buffer, Device, ErrorKind, F8E4M3, Fusion, Queue, QueueOptions, f16};
use cuda_copy_tests::expect::refused;
use cuda_copy_tests::{Env, register, simulate, skip};
use cuda_sim::{Profile, Sim};

use super::job::{Call, Job};
use super::store::{Spacing, Store};
use super::types::*;
use crate::queue::support::{on, same};

/// A version of cuBLAS, a compute capability, and whether it runs under MPS.
#[derive(Clone, Copy, Debug)]
pub struct Release(pub [u8; 3], pub (u8, u8), pub bool);

const fn release(version: [u8; 3], major: u8) -> Release {
    Release(version, (major, 0), false)
}

impl Release {
    pub fn profile(self) -> Profile {
        Profile::FaultyCublas {
            version: self.0,
            compute_capability: self.1,
            mps: self.2,
        }
    }
}

/// Between them they have each fault that has a detour.
pub const RELEASES: [Release; 8] = [
    release([12, 2, 5], 9),
    release([12, 5, 3], 9),
    release([12, 8, 3], 9),
    release([12, 8, 4], 10),
    Release([13, 1, 0], (9, 0), true),
    release([13, 1, 0], 10),
    release([13, 1, 0], 12),
    release([13, 6, 0], 12),
];
const OF_CUDA_13_0: Release = release([13, 1, 0], 9);
const PLAIN_CALLS: [Call; 4] = [Call::Single, Call::Strided, Call::Even, Call::Listed];

pub fn check(device: &Device, job: &Job) -> Result<()> {
    job.check(&QueueOptions::new().tf32(job.tf32).open(device)?)
}

fn simulator(release: Release) -> Sim {
    let builder = Sim::builder().profile(release.profile());
    builder.device_memory(64 << 30).build()
}

/// Checks `job` through the cuBLAS of `release`, and returns the simulator for its counts of calls.
fn check_on(release: Release, job: &Job) -> Result<Sim> {
    let sim = simulator(release);
    if job.call == Call::Strided {
        sim.inject(cuda_sim::Failure::every("cuModuleLoadDataEx").code(221));
    }
    simulate(sim.clone(), |env| {
        check(&env.through_cublas().device(), job)
    })
    .with_context(|| format!("through the cuBLAS of {release:?}"))?;
    Ok(sim)
}

/// Checks `job`, and counts the calls that tell one route from another.
fn route(release: Release, job: &Job) -> Result<[u64; 8]> {
    let sim = check_on(release, job)?;
    Ok([
        "cublasGemmEx",
        "cublasGemmStridedBatchedEx",
        "cublasGemmBatchedEx",
        "cublasSetWorkspace_v2",
        "cublasLtMatmul",
        "cublasLtMatmulAlgoGetHeuristic",
        "cublasLtMatmulAlgoConfigGetAttribute",
        "cuMemAllocFromPoolAsync",
    ]
    .map(|name| sim.calls_to(name)))
}

/// Each job is right on all of these releases, and cuBLAS takes no detour on those that are spared.
fn straddle(jobs: Vec<Job>, struck: &[Release], spared: &[Release]) -> Result<()> {
    for job in &jobs {
        for &it in struck {
            check_on(it, job)?;
            if job.call != Call::Fused {
                simulate(simulator(it), |env| check(&env.device(), job))
                    .with_context(|| format!("as planned on {it:?}"))?;
            }
        }
        for &it in spared {
            let flawless = Release([99, 0, 0], it.1, false);
            // Every release from 12.6.3 on has a detour for these, the flawless one too.
            if it.0 < [12, 6, 3] && job.beta == 1.0 && job.types.formats[2].size == 2 {
                check_on(it, job)?;
                continue;
            }
            ensure!(
                route(it, job)? == route(flawless, job)?,
                "a detour on {it:?}: {job:?}"
            );
        }
    }
    Ok(())
}

/// The same products through each of `calls`, with a beta of 0 and of 1.
fn through(calls: &[Call], job: Job) -> Vec<Job> {
    let with = |&call| {
        [0.0, 1.0].map(|beta| Job {
            call,
            beta,
            ..job.clone()
        })
    };
    calls.iter().flat_map(with).collect()
}

/// The same with the lines of `operand` that many elements apart.
fn spread(mut job: Job, operand: usize, pitch: usize) -> Job {
    let store = &mut job.runs[0][operand];
    let width = store.lines()[1].next_multiple_of(8);
    store.spacing = Spacing::Interleaved { pitch, width };
    job
}

fn long_sums() -> Vec<Job> {
    let mut jobs = through(
        &PLAIN_CALLS,
        Job::new(F16_F32, Call::Single, 3, [2, 8, 11_528]),
    );
    jobs.extend([
        Job::new(BF16, Call::Fused, 2, [8, 8, 4_104]),
        Job::new(E4_F32, Call::Fused, 1, [16, 16, 4_112]),
        Job {
            tf32: true,
            ..Job::new(F32, Call::Single, 1, [8, 8, 2_052])
        },
    ]);
    jobs
}

fn a_split_sum_keeps_its_last_terms(_: &Env) -> Result<()> {
    let struck = [
        release([12, 6, 3], 9),
        OF_CUDA_13_0,
        release([13, 7, 9], 11),
    ];
    let spared = [
        release([12, 6, 2], 9),
        release([13, 8, 0], 9),
        release([13, 1, 0], 12),
    ];
    straddle(long_sums(), &struck, &spared)
}

/// The simulator splits a sum so that it loses terms, if any split does.
fn no_length_of_a_sum_loses_terms(_: &Env) -> Result<()> {
    on(OF_CUDA_13_0.profile(), |env, _| {
        let queue = Queue::new(&env.through_cublas().device())?;
        (1..1200).try_for_each(|k| {
            let mut job = Job::new(F16_F32, Call::Single, 1, [2, 8, k]);
            job.runs[0][0].spacing = Spacing::Stacked {
                pitch: 1200,
                gap: 0,
            };
            job.check(&queue)
        })
    })
}

fn sum_11_528_ones(queue: &Queue) -> Result<()> {
    const K: usize = 11_528;
    let (ones, mut c) = (
        queue.upload(&vec![f16::ONE; K * 8])?,
        queue.alloc::<f32>(3 * 8)?,
    );
    let (a, b) = (ones.slice(..K)?.matrix(1, K)?, ones.matrix(K, 8)?);
    let mut rows = c.matrices_mut(1, 8)?;
    let mut row = || rows.next().context("three rows");
    queue.gemm(1.0, a, b, 0.0, row()?)?;
    queue.gemm_fused(1.0, a, b, 0.0, row()?, Fusion::new())?;
    queue.gemm_batched(1.0, [a], [b], 0.0, [row()?])?;
    same(&queue.to_vec(&c)?, &[K as f32; 3 * 8]);
    Ok(())
}

fn a_sum_of_11_528_ones_is_11_528(env: &Env) -> Result<()> {
    let sum = |env: &Env| sum_11_528_ones(&Queue::new(&env.device())?);
    match env.sim() {
        Some(_) => on(OF_CUDA_13_0.profile(), |env, _| {
            env.also_through_cublas(sum)
        }),
        None => env.also_through_cublas(sum),
    }
}

/// Each product is past the range of `f16`, and C brings it back. No two of `sides` are alike.
fn add_to_overflowing_products(queue: &Queue, sides: &[[usize; 3]]) -> Result<()> {
    let half = f16::from_f32;
    let operands = |[m, n, k]: [usize; 3], count: usize| -> Result<_> {
        let rows = |lines: usize, first| {
            let mut line = vec![f16::ZERO; k];
            line[0] = half(first);
            queue.upload(&line.repeat(count * lines))
        };
        Ok((
            rows(m, 700.0)?,
            rows(n, 50.0)?,
            queue.upload(&vec![half(-60_000.0); count * m * n])?,
        ))
    };
    let is_right = |c: &Buffer<f16>, sum, call| -> Result<()> {
        let found = queue.to_vec(c)?;
        ensure!(
            found.iter().all(|&it| it == half(sum)),
            "{call} gave {}",
            found[0]
        );
        Ok(())
    };
    for (&mnk @ [m, n, k], count) in sides.iter().flat_map(|it| [(it, 1), (it, 3)]) {
        for call in ["even", "listed", "fused", "with a bias", "replayed"] {
            let (a, b, mut c) = operands(mnk, count)?;
            let (a, b) = (a.matrices(m, k)?, b.matrices(n, k)?.transpose());
            let (bias, all) = (queue.zeros(n)?, c.matrices_mut(m, n)?);
            match call {
                "even" => queue.gemm_batched(2.0, a, b, 1.0, all)?,
                "listed" => {
                    let mut all = Vec::from_iter(all);
                    all.rotate_left(1);
                    queue.gemm_batched(2.0, a, b, 1.0, all)?
                }
                "fused" => queue.gemm_fused(2.0, a, b, 1.0, all, Fusion::new())?,
                "with a bias" => {
                    queue.gemm_fused(2.0, a, b, 1.0, all, Fusion::new().bias(&bias))?
                }
                _ => queue.replay(&queue.capture(|q| q.gemm_batched(2.0, a, b, 1.0, all))?.0)?,
            };
            is_right(&c, 10_000.0, call)?;
        }
    }
    // More alphas than a stream keeps, and each twice.
    for alpha in (0..24).map(|it| 2.0 + (it % 12) as f32 / 8.0) {
        let ([m, n, k], (a, b, mut c)) = (sides[0], operands(sides[0], 1)?);
        queue.gemm(
            alpha,
            a.matrix(m, k)?,
            b.matrix(n, k)?.transpose(),
            1.0,
            c.matrix_mut(m, n)?,
        )?;
        is_right(&c, alpha * 35_000.0 - 60_000.0, "one of many alphas")?;
    }
    let shapes = Vec::from_iter((0..16).map(|it| [8 + 8 * it, 160, 192]));
    let mut all = shapes
        .iter()
        .map(|&it| operands(it, 1))
        .collect::<Result<Vec<_>>>()?;
    let (mut left, mut right, mut results) = (Vec::new(), Vec::new(), Vec::new());
    for (&[m, n, k], (a, b, c)) in shapes.iter().zip(&mut all) {
        left.push(a.matrix(m, k)?);
        right.push(b.matrix(n, k)?.transpose());
        results.push(c.matrix_mut(m, n)?);
    }
    queue.gemm_batched(2.0, left, right, 1.0, results)?;
    all.iter()
        .try_for_each(|it| is_right(&it.2, 10_000.0, "mixed shapes"))?;

    let ones = queue.upload(&[F8E4M3::ONE; 256 * 16])?;
    let (ones, mut c) = (
        ones.matrix(256, 16)?,
        queue.upload(&[half(-60_000.0); 256 * 256])?,
    );
    queue.gemm_fused(
        4_375.0,
        ones,
        ones.transpose(),
        1.0,
        c.matrix_mut(256, 256)?,
        Fusion::new(),
    )?;
    is_right(&c, 10_000.0, "8-bit floats")
}

fn a_product_is_not_rounded_before_c_is_added(env: &Env) -> Result<()> {
    let check = |env: &Env, sides: &[_]| {
        env.also_through_cublas(|env| {
            add_to_overflowing_products(&Queue::new(&env.device())?, sides)
        })
    };
    match env.sim() {
        Some(_) => on(OF_CUDA_13_0.profile(), |env, _| check(env, &[[40, 48, 16]])),
        None if env.device().abilities().compute_capability < (8, 9) => {
            skip("needs compute capability 8.9")
        }
        None => check(
            env,
            &[
                [256, 256, 256],
                [1, 1024, 512],
                [64, 64, 4096],
                [2048, 2048, 512],
            ],
        ),
    }
}

fn only_a_release_that_rounds_early_gets_scalars_on_the_device(_: &Env) -> Result<()> {
    let changes_of_mode = |release, types, beta| -> Result<_> {
        let job = Job {
            beta,
            ..Job::new(types, Call::Even, 2, [40, 40, 16])
        };
        Ok(check_on(release, &job)?.calls_to("cublasSetPointerMode_v2"))
    };
    let plain = changes_of_mode(OF_CUDA_13_0, BF16, 0.0)?;
    assert_eq!(
        changes_of_mode(release([12, 6, 3], 9), BF16, 1.0)?,
        plain + 2
    );
    assert_eq!(changes_of_mode(release([12, 6, 2], 9), BF16, 1.0)?, plain);
    assert_eq!(changes_of_mode(release([13, 1, 0], 8), BF16, 1.0)?, plain);
    assert_eq!(changes_of_mode(OF_CUDA_13_0, F16_F32, 1.0)?, plain);
    Ok(())
}

fn integers_are_refused_where_cublas_can_get_them_wrong(_: &Env) -> Result<()> {
    check_on(
        release([13, 0, 2], 9),
        &Job::new(I8, Call::Fused, 1, [8, 8, 16]),
    )?;
    for version in [[12, 0, 0], [12, 9, 2], [13, 0, 1]] {
        on(release(version, 8).profile(), |env, _| {
            let queue = Queue::new(&env.device())?;
            let (a, mut c) = (queue.upload(&[1_i8; 16])?, queue.upload(&[7_i32; 16])?);
            let a = a.matrix(4, 4)?;
            let outcome =
                queue.gemm_fused(1, a, a.transpose(), 0, c.matrix_mut(4, 4)?, Fusion::new());
            refused(outcome, ErrorKind::Unsupported, &["i8", "13.0.2"]);
            same(&queue.to_vec(&c)?, &[7; 16]);
            Ok(())
        })?;
    }
    Ok(())
}

fn far_lines(pitch: usize) -> Vec<Job> {
    let of =
        |count, shape, operand| spread(Job::new(BF16, Call::Single, count, shape), operand, pitch);
    let mut jobs = through(
        &[Call::Single, Call::Fused, Call::Even],
        of(1, [8, 256, 256], 0),
    );
    jobs.extend(through(&PLAIN_CALLS[1..], of(3, [4, 160, 256], 0)));
    jobs.extend([of(1, [64, 64, 8], 1), of(1, [8, 256, 256], 2)]);
    jobs
}

/// Only algorithm 66 takes two formats.
fn far_result_of_8_bit_floats() -> Vec<Job> {
    through(
        &[Call::Fused],
        spread(
            Job::new(E5_E4_F16, Call::Fused, 2, [8, 8, 16]),
            2,
            (1 << 30) + 64,
        ),
    )
}

/// These lines are too long to be copied together.
fn long_far_lines() -> Vec<Job> {
    let with = |types, k, pitch| {
        spread(
            Job::new(types, Call::Single, 1, [2, (1 << 20) + 8, k]),
            1,
            pitch,
        )
    };
    vec![with(BF16, 8, (1 << 30) + 64), with(F32, 17, 5 << 26)]
}

fn long_lines_that_are_far_apart_get_another_algorithm(_: &Env) -> Result<()> {
    straddle(long_far_lines(), &[OF_CUDA_13_0], &[])
}

fn lines_may_be_2_gib_apart(_: &Env) -> Result<()> {
    let struck = [
        release([12, 6, 3], 9),
        release([12, 9, 1], 9),
        OF_CUDA_13_0,
        release([13, 2, 1], 9),
    ];
    let spared = [
        release([12, 8, 5], 9),
        release([13, 1, 1], 10),
        release([13, 3, 0], 9),
    ];
    let jobs = [far_lines((1 << 30) + 64), far_result_of_8_bit_floats()];
    straddle(jobs.concat(), &struck, &[])?;
    // These span under 2³¹ elements, so no other fault is near.
    let rounded = |pitch| {
        let job = Job {
            tf32: true,
            ..Job::new(F32, Call::Single, 1, [3, 64, 64])
        };
        vec![spread(job, 0, pitch)]
    };
    straddle(rounded(1 << 29), &struck, &spared)?;
    straddle(rounded((1 << 29) - 4), &[], &[OF_CUDA_13_0])
}

/// Three products that add to an `f32` C and apply ReLU. C's matrices are `lines` of 2 KiB apart.
fn far_results(shape: [usize; 3], lines: usize) -> Job {
    let mut job = Job {
        beta: 1.0,
        activation: Some(Activation::Relu),
        ..Job::new(BF16_F32, Call::Fused, 3, shape)
    };
    job.runs[0][2].spacing = Spacing::Stacked {
        pitch: 512,
        gap: lines - shape[0],
    };
    job
}

fn the_matrices_of_a_batch_may_be_2_gib_apart(_: &Env) -> Result<()> {
    let calls = |lines| {
        check_on(OF_CUDA_13_0, &far_results([8, 16, 16], lines))
            .map(|sim| sim.calls_to("cublasLtMatmul"))
    };
    assert_eq!([calls((1 << 20) - 1)?, calls(1 << 20)?], [1, 3]);
    Ok(())
}

fn common_products() -> Vec<Job> {
    let mut jobs = through(&PLAIN_CALLS, Job::new(F16, Call::Single, 3, [8, 160, 256]));
    jobs.push(Job::new(E4_BF16, Call::Fused, 1, [16, 16, 256]));
    jobs
}

fn no_kernel_that_spoils_tensor_memory_is_taken(_: &Env) -> Result<()> {
    let struck = [release([12, 8, 0], 10), release([13, 1, 0], 11)];
    let spared = [
        release([12, 7, 9], 10),
        release([13, 1, 1], 10),
        OF_CUDA_13_0,
    ];
    straddle(common_products(), &struck, &spared)
}

fn no_large_cluster_is_taken_under_mps(_: &Env) -> Result<()> {
    let struck = [[12, 6, 3], [13, 8, 0]].map(|version| Release(version, (9, 0), true));
    let spared = [
        Release([12, 6, 2], (9, 0), true),
        Release([13, 8, 0], (10, 0), true),
    ];
    straddle(common_products(), &struck, &spared)
}

/// Matrix-vector products in which `operand` spans over 2³¹ elements.
fn far_vectors(operand: usize) -> Vec<Job> {
    let shape = [[3, 1, 160], [1, 160, 3], [3, 1, 160]][operand];
    let job = spread(
        Job::new(F16, Call::Single, 3, shape),
        operand,
        (1 << 30) + 64,
    );
    through(
        &[Call::Single, Call::Strided, Call::Listed, Call::Fused],
        job,
    )
}

fn a_matrix_times_a_vector_may_span_over_31_bits(_: &Env) -> Result<()> {
    let struck = [release([12, 8, 3], 8), OF_CUDA_13_0, release([13, 8, 0], 9)];
    straddle((0..3).flat_map(far_vectors).collect(), &struck, &[])
}

fn far_steps() -> Vec<Job> {
    let job = spread(Job::new(F32, Call::Single, 3, [4, 160, 17]), 1, 5 << 26);
    through(
        &[Call::Single, Call::Strided, Call::Listed, Call::Fused],
        job,
    )
}

fn few_rows_may_be_multiplied_by_lines_that_are_far_apart(_: &Env) -> Result<()> {
    straddle(far_steps(), &[OF_CUDA_13_0], &[])
}

/// Few rows with a bias or a ReLU, where each operand in turn has 4 lines that span `extent` elements.
fn large_matrices_with_an_epilogue(extent: usize) -> Vec<Job> {
    let with = |operand| {
        let job = spread(
            Job::new(F32, Call::Fused, 2, [4, 16, 4]),
            operand,
            extent / 4,
        );
        let relu = Job {
            activation: Some(Activation::Relu),
            ..job.clone()
        };
        [
            relu,
            Job {
                bias: Some(0),
                ..job
            },
        ]
    };
    (0..3).flat_map(with).collect()
}

fn a_large_matrix_keeps_its_bias_and_activation(_: &Env) -> Result<()> {
    let choices = |job| {
        check_on(OF_CUDA_13_0, &job).map(|sim| sim.calls_to("cublasLtMatmulAlgoConfigGetAttribute"))
    };
    for job in large_matrices_with_an_epilogue(1 << 30) {
        assert!(choices(job)? > 0, "no algorithm was looked at");
    }
    for job in large_matrices_with_an_epilogue((1 << 30) - 32) {
        assert_eq!(choices(job)?, 0);
    }
    Ok(())
}

/// A layer of 4 GiB with no gaps. Its inputs are ones, and its bias is -1.
fn a_dense_layer_of_a_billion_weights_keeps_its_bias(env: &Env) -> Result<()> {
    let (queue, [k, n]) = (Queue::new(&env.device())?, [1 << 12, 1 << 18]);
    let (mut ones, mut y) = (queue.alloc::<f32>(k * n)?, queue.alloc::<f32>(2 * n)?);
    queue.fill(&mut ones, 1.0)?;
    let bias = queue.upload(&vec![-1.0; n])?;
    let (x, weights) = (ones.slice(..2 * k)?.matrix(2, k)?, ones.matrix(k, n)?);
    queue.gemm_fused(
        1.0,
        x,
        weights,
        0.0,
        y.matrix_mut(2, n)?,
        Fusion::new().bias(&bias),
    )?;
    same(&queue.to_vec(&y)?, &vec![k as f32 - 1.0; 2 * n]);
    Ok(())
}

fn far_lines_that_a_list_shares_are_copied_once(_: &Env) -> Result<()> {
    let copies = |count| {
        let mut job = spread(
            Job::new(F32, Call::Listed, count, [160, 160, 17]),
            1,
            5 << 26,
        );
        job.runs[0][1].count = 1;
        // A gap between the results keeps the batch from being folded into one product.
        job.runs[0][2].spacing = Spacing::Stacked { pitch: 160, gap: 1 };
        check_on(OF_CUDA_13_0, &job).map(|sim| sim.calls_to("cuMemcpy2DAsync_v2"))
    };
    assert_eq!(copies(4)?, copies(12)?);
    Ok(())
}

fn long_vector(len: usize) -> Vec<Job> {
    vec![Job {
        beta: 1.0,
        ..Job::new(F32, Call::Single, 1, [1, len, 1])
    }]
}

fn a_vector_of_millions_is_added_to(_: &Env) -> Result<()> {
    let faulty = release([13, 6, 0], 12);
    straddle(
        long_vector(3_145_681),
        &[faulty],
        &[release([13, 6, 1], 12)],
    )?;
    straddle(long_vector(3_145_680), &[], &[faulty])
}

fn vectors_with_a_bias() -> Vec<Job> {
    let shapes = [
        (F16, [1, 24, 40]),
        (F32, [24, 1, 40]),
        (F64, [1, 1, 9]),
        (E4_F16, [1, 16, 32]),
    ];
    let job = |(types, shape)| {
        through(
            &[Call::Fused],
            Job {
                bias: Some(0),
                ..Job::new(types, Call::Fused, 2, shape)
            },
        )
    };
    shapes.into_iter().flat_map(job).collect()
}

fn a_vector_gets_its_bias(_: &Env) -> Result<()> {
    straddle(
        vectors_with_a_bias(),
        &[release([12, 8, 3], 9)],
        &[release([12, 8, 4], 9)],
    )
}

fn empty_sums() -> Vec<Job> {
    through(&PLAIN_CALLS, Job::new(F32, Call::Single, 3, [200, 200, 0]))
}

fn an_empty_sum_raises_no_exception(_: &Env) -> Result<()> {
    straddle(
        empty_sums(),
        &[release([12, 5, 9], 8)],
        &[release([12, 6, 0], 8)],
    )
}

fn empty_complex_sums() -> Vec<Job> {
    let of = |types| Job {
        beta: -2.0,
        ..Job::new(types, Call::Single, 3, [200, 200, 0])
    };
    [C64, C128]
        .map(|types| through(&PLAIN_CALLS, of(types)))
        .concat()
}

fn an_empty_complex_sum_is_not_refused(_: &Env) -> Result<()> {
    straddle(
        empty_complex_sums(),
        &[release([12, 5, 9], 8), OF_CUDA_13_0],
        &[],
    )
}

/// Each A starts so many elements after the one before. Its lines have 40.
fn windows_of_a_complex_signal_are_not_refused(env: &Env) -> Result<()> {
    let check = |env: &Env| {
        let queue = Queue::new(&env.through_cublas().device())?;
        [1, 2, 39, 40, 41].into_iter().try_for_each(|step| {
            let mut job =
                super::explored::tensor_job(&"complex c64 40x40x40 nn beta=1 even=5".parse()?, 0);
            job.tensors[0].strides = [0, step, 300, 1];
            job.check(&queue)
        })
    };
    match env.sim() {
        Some(_) => on(OF_CUDA_13_0.profile(), |env, _| check(env)),
        None => check(env),
    }
}

fn an_empty_sum_is_not_taken_for_one_of_algorithm_66(_: &Env) -> Result<()> {
    let rounded = |job| Job { tf32: true, ..job };
    let spared = [release([13, 1, 0], 10), Release([13, 1, 0], (9, 0), true)];
    straddle(
        empty_sums().into_iter().map(rounded).collect(),
        &[],
        &spared,
    )
}

/// Their inputs are NaN. The last would take the grouped call.
fn alphas_of_zero() -> Vec<Job> {
    let of = |call, m| Job {
        alpha: 0.0,
        beta: -2.0,
        ..Job::new(BF16, call, 2, [m, 512, 136])
    };
    let mut jobs = Vec::from_iter(PLAIN_CALLS.map(|call| of(call, 160)));
    let runs = (2..7).flat_map(|m| of(Call::Listed, m).runs).collect();
    jobs.push(Job {
        runs,
        ..of(Call::Listed, 1)
    });
    jobs
}

fn no_input_counts_with_an_alpha_of_zero(_: &Env) -> Result<()> {
    straddle(
        alphas_of_zero(),
        &[release([12, 5, 9], 8), OF_CUDA_13_0],
        &[],
    )
}

/// Sums without terms, where a far operand sends others to scratch memory: the inputs' copies are empty.
fn far_operands_of_empty_sums() -> Vec<Job> {
    let mut jobs = Vec::new();
    let few_lines = [[1, 5, 3], [5, 1, 3], [5, 5, 3]].map(|shape| (shape, 5 << 27));
    let many_lines = [[1, 221, 3], [221, 1, 3]].map(|shape| (shape, 10_000_000));
    for (shape, pitch) in few_lines.into_iter().chain(many_lines) {
        for (far, layouts) in (0..3).flat_map(|far| (0..8).map(move |bits| (far, bits))) {
            let mut job = Job::new(F16_F32, Call::Single, 2, shape);
            for (index, store) in job.runs[0].iter_mut().enumerate() {
                *store = Store::dense(2, store.shape, layouts >> index & 1 == 1);
            }
            job.alpha = 0.0;
            jobs.extend(through(&[Call::Strided], spread(job, far, pitch)));
        }
    }
    jobs
}

fn an_empty_sum_may_have_far_operands(_: &Env) -> Result<()> {
    straddle(far_operands_of_empty_sums(), &[OF_CUDA_13_0], &[])
}

/// From 8 on, GELU changes no `f32`.
pub fn add_and_apply_gelu(queue: &Queue) -> Result<()> {
    let (ones, mut c) = (
        queue.upload(&[F8E4M3::from_f32(1.0); 256])?,
        queue.upload(&[3.0_f32; 256])?,
    );
    let (x, gelu) = (
        ones.matrix(16, 16)?,
        Fusion::new().activation(Activation::GeluTanh),
    );
    queue.gemm_fused(1.0, x, x.transpose(), 1.0, c.matrix_mut(16, 16)?, gelu)?;
    same(&queue.to_vec(&c)?, &[19.0; 256]);
    Ok(())
}

fn gelu_of_8_bit_floats_is_right_in_place(_: &Env) -> Result<()> {
    [[12, 2, 4], [12, 2, 5], [12, 3, 3], [12, 3, 4]]
        .into_iter()
        .try_for_each(|version| {
            on(release(version, 9).profile(), |env, _| {
                add_and_apply_gelu(&Queue::new(&env.device())?)
            })
        })
}

fn shared_inputs() -> Vec<Job> {
    let share = |operand: usize| {
        let mut job = Job::new(F16, Call::Single, 3, [40, 160, 168]);
        job.runs[0][operand].count = 1;
        // A gap between the results keeps the batch from being folded into one product.
        job.runs[0][2].spacing = Spacing::Stacked { pitch: 160, gap: 1 };
        through(&[Call::Strided, Call::Even, Call::Fused], job)
    };
    (0..2).flat_map(share).collect()
}

fn a_shared_input_is_read_within_its_bounds(_: &Env) -> Result<()> {
    let struck = [release([13, 1, 0], 12), release([13, 6, 0], 12)];
    let spared = [
        release([13, 0, 9], 12),
        release([13, 6, 1], 12),
        OF_CUDA_13_0,
    ];
    straddle(shared_inputs(), &struck, &spared)
}

fn wide_or_batched_integers() -> Vec<Job> {
    vec![
        Job::new(I8, Call::Fused, 3, [8, 8, 16]),
        Job::new(I8, Call::Fused, 1, [65_540, 4, 4]),
    ]
}

fn a_batch_with_a_bias() -> Vec<Job> {
    vec![Job {
        bias: Some(0),
        ..Job::new(F16, Call::Fused, 3, [8, 8, 16])
    }]
}

fn what_cublaslt_refuses_whole_is_done_in_pieces(_: &Env) -> Result<()> {
    let [first, last, fixed] = [[13, 0, 2], [13, 1, 9], [13, 2, 0]].map(|it| release(it, 9));
    straddle(wide_or_batched_integers(), &[first, last], &[fixed])?;
    straddle(
        a_batch_with_a_bias(),
        &[release([12, 5, 3], 9)],
        &[release([12, 6, 0], 9)],
    )
}

/// This release refuses the batch, and gets a vector with a bias wrong.
fn no_piece_of_a_refused_product_is_a_vector(_: &Env) -> Result<()> {
    let job = Job {
        bias: Some(0),
        ..Job::new(F16, Call::Fused, 2, [65_537, 2, 1])
    };
    straddle(vec![job], &[release([12, 5, 3], 9)], &[])
}

pub fn triggers_of_algorithm_66() -> Vec<Job> {
    [
        long_sums(),
        far_lines((1 << 30) + 64),
        common_products(),
        far_result_of_8_bit_floats(),
        long_far_lines(),
        Vec::from(
            [(1 << 20) - 1, 1 << 20, 1_377_633].map(|lines| far_results([424, 352, 352], lines)),
        ),
    ]
    .concat()
}

pub fn other_triggers() -> Vec<Job> {
    [
        (0..3).flat_map(far_vectors).collect(),
        far_steps(),
        large_matrices_with_an_epilogue(1 << 30),
        long_vector(3_145_681),
        vectors_with_a_bias(),
        empty_sums(),
        empty_complex_sums(),
        alphas_of_zero(),
        shared_inputs(),
        wide_or_batched_integers(),
        a_batch_with_a_bias(),
    ]
    .concat()
}

fn each_trigger_is_exact_on_this_cublas(env: &Env) -> Result<()> {
    each_trigger_is_exact_as_planned(env.through_cublas())
}

fn each_trigger_is_exact_as_planned(env: &Env) -> Result<()> {
    let jobs = [
        triggers_of_algorithm_66(),
        other_triggers(),
        far_operands_of_empty_sums(),
    ]
    .concat();
    jobs.iter().try_for_each(|job| check(&env.device(), job))
}

/// Hopper's kernels for aligned halves do so.
fn relu_keeps_a_nan(env: &Env) -> Result<()> {
    if env.device().abilities().compute_capability.0 != 9 {
        return skip("needs compute capability 9");
    }
    let (queue, mut values) = (Queue::new(&env.device())?, [f16::ZERO; 64 * 64]);
    [values[0], values[64], values[128]] = [f32::NAN, -2.0, 3.0].map(f16::from_f32);
    let (a, ones) = (queue.upload(&values)?, queue.upload(&[f16::ONE; 64 * 64])?);
    let (mut c, relu) = (
        queue.alloc::<f32>(64 * 64)?,
        Fusion::new().activation(Activation::Relu),
    );
    queue.gemm_fused(
        1.0,
        a.matrix(64, 64)?,
        ones.matrix(64, 64)?,
        0.0,
        c.matrix_mut(64, 64)?,
        relu,
    )?;
    let found = queue.to_vec(&c)?;
    assert!(found[..64].iter().all(|it| it.is_nan()), "{found:?}");
    same(&found[64..192], &[[0.0; 64], [3.0; 64]].concat());
    Ok(())
}

register! {
    both: [
        a_sum_of_11_528_ones_is_11_528,
        a_product_is_not_rounded_before_c_is_added,
        relu_keeps_a_nan,
        windows_of_a_complex_signal_are_not_refused,
    ],
    huge: [
        each_trigger_is_exact_on_this_cublas,
        each_trigger_is_exact_as_planned,
        a_dense_layer_of_a_billion_weights_keeps_its_bias,
    ],
    sim: [
        a_split_sum_keeps_its_last_terms,
        no_length_of_a_sum_loses_terms,
        only_a_release_that_rounds_early_gets_scalars_on_the_device,
        integers_are_refused_where_cublas_can_get_them_wrong,
        lines_may_be_2_gib_apart,
        long_lines_that_are_far_apart_get_another_algorithm,
        no_kernel_that_spoils_tensor_memory_is_taken,
        no_large_cluster_is_taken_under_mps,
        a_matrix_times_a_vector_may_span_over_31_bits,
        few_rows_may_be_multiplied_by_lines_that_are_far_apart,
        a_large_matrix_keeps_its_bias_and_activation,
        the_matrices_of_a_batch_may_be_2_gib_apart,
        far_lines_that_a_list_shares_are_copied_once,
        a_vector_of_millions_is_added_to,
        a_vector_gets_its_bias,
        an_empty_sum_raises_no_exception,
        an_empty_complex_sum_is_not_refused,
        no_input_counts_with_an_alpha_of_zero,
        an_empty_sum_may_have_far_operands,
        an_empty_sum_is_not_taken_for_one_of_algorithm_66,
        gelu_of_8_bit_floats_is_right_in_place,
        a_shared_input_is_read_within_its_bounds,
        what_cublaslt_refuses_whole_is_done_in_pieces,
        no_piece_of_a_refused_product_is_a_vector,
    ],
}
