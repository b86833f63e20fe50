//! Products with long sums, where cuBLAS may lose terms and we must look at its algorithm.

use std::ptr::{from_ref, without_provenance_mut};

use anyhow::Result;
use cuda_copy::sys::cublas::*;
use cuda_copy::{Buffer, MatRef, Space, f16};

use crate::bench::Bench;
use crate::peers::{Raw, check_blas};
use crate::rig::{Rig, Target};

const MOST_ELEMENTS: usize = 64 << 20;

/// One array of ones and twos, which is both A and B. So every lost term shows.
struct Terms {
    values: Vec<f16>,
    buffer: Buffer<f16>,
    address: u64,
}

/// The sizes m, n and k, and whether B is column-major.
type Shape = ([usize; 3], bool);

impl Terms {
    fn new(b: &Bench) -> Result<Self> {
        let (mut rng, choices) = (fastrand::Rng::with_seed(0), [1.0, 2.0].map(f16::from_f32));
        let values = (0..b.scale(MOST_ELEMENTS, 4096)).map(|_| choices[usize::from(rng.bool())]);
        let values = Vec::from_iter(values);
        let (buffer, address) = b.place(Space::Device, &values)?;
        Ok(Self {
            values,
            buffer,
            address,
        })
    }

    fn target(&self, b: &Bench, ([m, n, k], by_column): Shape) -> Result<Target<'_, f32>> {
        let [down, across] = if by_column { [1, k] } else { [n, 1] };
        let term = move |at: usize, i: usize| {
            self.values[at / n * k + i].to_f32() * self.values[i * down + at % n * across].to_f32()
        };
        Target::new(b, Space::Device, m * n, move |found: &[f32], _| {
            [0, m * n / 2, m * n - 1]
                .into_iter()
                .all(|at| found[at] == (0..k).map(|i| term(at, i)).sum::<f32>())
        })
    }

    fn multiply_raw(
        &self,
        raw: &Raw,
        ([m, n, k], by_column): Shape,
        c: u64,
    ) -> Result<impl Fn() -> Result<()>> {
        let ((cublas, handle), [m, n, k]) = (raw.blas(false)?, [m, n, k].map(|it| it as i32));
        let [input, c] = [self.address, c].map(|it| without_provenance_mut(it as usize));
        let (plain, half) = (cublasOperation_t::CUBLAS_OP_N, cudaDataType::CUDA_R_16F);
        let (of_b, ldb) = if by_column {
            (cublasOperation_t::CUBLAS_OP_T, k)
        } else {
            (plain, n)
        };
        let [one, zero] = [&1.0_f32, &0.0].map(|it| from_ref(it).cast());
        Ok(move || {
            // SAFETY: the buffers are large enough, and only this stream uses them until the wait.
            check_blas(unsafe {
                cublas.cublasGemmEx(
                    handle,
                    of_b,
                    plain,
                    n,
                    m,
                    k,
                    one,
                    input,
                    half,
                    ldb,
                    input,
                    half,
                    k,
                    zero,
                    c,
                    cudaDataType::CUDA_R_32F,
                    n,
                    cublasComputeType_t::CUBLAS_COMPUTE_32F,
                    cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            })?;
            raw.synchronize()
        })
    }

    fn cublas_is_right(&self, b: &Bench, shape: Shape) -> Result<bool> {
        let (mut target, raw) = (self.target(b, shape)?, b.raw_calls());
        target.poison(b, 0)?;
        raw.with_context(|| self.multiply_raw(raw, shape, target.address)?())?;
        target.is_right(b, 0)
    }

    /// The peer's result is not checked, since it may be wrong.
    fn compare(&self, b: &Bench, shape @ ([m, n, k], by_column): Shape) -> Result<()> {
        let (mut target, [down, across]) = (
            self.target(b, shape)?,
            if by_column { [1, k] } else { [n, 1] },
        );
        let left = MatRef::with_strides(&self.buffer, m, k, k, 1)?;
        let right = MatRef::with_strides(&self.buffer, k, n, down, across)?;
        let ours = b.ours(|queue| {
            b.time(&mut target, |it, _| {
                Ok(queue
                    .gemm(1.0, left, right, 0.0, it.buffer.matrix_mut(m, n)?)?
                    .wait()?)
            })
        })?;
        let peer = b.raw("raw cuBLAS", |raw| {
            let multiply = self.multiply_raw(raw, shape, target.address)?;
            b.timer.sample(|_| multiply())
        });
        let layout = if by_column { "ᵀ" } else { "" };
        b.compare_at(&format!("{m}×{n}×{k}{layout}"), &ours, peer);
        Ok(())
    }
}

/// For each m and n, the first length from 4,104 and from 40,008 on that cuBLAS gets wrong, of those that are
/// 8 past a multiple of 64. If it gets the next 200 right, the last of them.
pub fn mended(b: &Bench) -> Result<()> {
    let terms = Terms::new(b)?;
    for (index, sides) in [[1, 8], [8, 512], [64, 64], [128, 256], [512, 512]]
        .into_iter()
        .enumerate()
    {
        let [m, n] = sides.map(|it| b.scale(it, 8));
        for first in [4104, 40_008] {
            let mut shape = ([m, n, b.scale(first, 136)], index % 2 == 1);
            for _ in 0..b.scale(200, 1) {
                if !terms.cublas_is_right(b, shape)? {
                    break;
                }
                shape.0[2] += 64;
            }
            terms.compare(b, shape)?;
        }
    }
    Ok(())
}
