//! Fused and 8-bit products.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut, without_provenance_mut};

use anyhow::{Result, ensure};
use cuda_copy::sys::cublas_lt::{cublasLtMatmulDescAttributes_t as Attribute, *};
use cuda_copy::{Activation, Buffer, F8E4M3, Fusion, Pod, Queue, Space, bf16, raw::check};

use super::replay::Finish;
use crate::MIB;
use crate::bench::{Bench, Peer};
use crate::rig::{Rig, Target};

/// `x` is m × k, and the weights n × k. Every type holds their values exactly.
struct Layer {
    mnk: [usize; 3],
    values: [Vec<f32>; 3],
}

impl Layer {
    fn new(mnk @ [m, n, k]: [usize; 3]) -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        let values = [m * k, n * k, n]
            .map(|len| (0..len).map(|_| f32::from(rng.i8(-4..=4)) / 8.0).collect());
        Self { mnk, values }
    }

    /// The input, the weights and the bias.
    fn place<T: Pod>(&self, b: &Bench, narrow: fn(f32) -> T) -> Result<[(Buffer<T>, u64); 3]> {
        let [x, weights, bias] = (self.values.each_ref()).map(|it| {
            b.place(
                Space::Device,
                &Vec::from_iter(it.iter().copied().map(narrow)),
            )
        });
        Ok([x?, weights?, bias?])
    }

    /// Checks a sample of the result, with the bias and GELU if it `is_fused`.
    fn target(&self, b: &Bench, is_fused: bool) -> Result<Target<'_, bf16>> {
        let ([m, n, k], [x, weights, bias]) = (self.mnk, &self.values);
        Target::new(b, Space::Device, m * n, move |found: &[bf16], _| {
            (0..m * n).step_by((m * n / 500) | 1).all(|at| {
                let mut y: f32 = (0..k)
                    .map(|i| x[at / n * k + i] * weights[at % n * k + i])
                    .sum();
                if is_fused {
                    y += bias[at % n];
                    y *= 0.5 + 0.5 * (0.797_884_6 * (y + 0.044_715 * y.powi(3))).tanh();
                }
                (found[at].to_f32() - y).abs() <= 0.02 + y.abs() / 100.0
            })
        })
    }

    fn run(
        &self,
        queue: &Queue,
        inputs: &[(Buffer<bf16>, u64); 3],
        y: &mut Buffer<bf16>,
        is_fused: bool,
    ) -> Result<cuda_copy::Fence> {
        let ([m, n, k], [(x, _), (weights, _), (bias, _)]) = (self.mnk, inputs);
        let (x, weights, y) = (
            x.matrix(m, k)?,
            weights.matrix(n, k)?.transpose(),
            y.matrix_mut(m, n)?,
        );
        let fusion = Fusion::new().bias(bias).activation(Activation::GeluTanh);
        Ok(match is_fused {
            true => queue.gemm_fused(1.0, x, weights, 0.0, y, fusion)?,
            false => queue.gemm(1.0, x, weights, 0.0, y)?,
        })
    }
}

/// Against cuBLASLt's call alone, with its descriptors and its algorithm made off the clock.
pub fn layer(b: &Bench) -> Result<()> {
    let layer = Layer::new([4096, 3072, 768].map(|size| b.scale(size, 32)));
    let (inputs, mut target) = (layer.place(b, bf16::from_f32)?, layer.target(b, true)?);
    let ours = b.ours(|queue| {
        b.time(&mut target, |it, _| {
            Ok(layer.run(queue, &inputs, &mut it.buffer, true)?.wait()?)
        })
    })?;

    let workspace = b.setup.alloc::<u8>(32 * MIB)?;
    let (room, workspace) = (workspace.len(), b.address(&workspace)?);
    let peer = b.raw("raw cuBLASLt", |raw| {
        let (lt, handle) = (
            b.setup.device().platform().libraries().cublas_lt()?,
            raw.blas(false)?.1.cast(),
        );
        let ([m, n, k], [x, weights, bias]) = (layer.mnk, inputs.each_ref().map(|it| it.1));
        let (mut product, mut preference, mut layouts) = (null_mut(), null_mut(), [null_mut(); 3]);
        let (mut best, mut found) = (cublasLtMatmulHeuristicResult_t::default(), 0);
        let (compute, epilogue) = (
            cublasComputeType_t::CUBLAS_COMPUTE_32F,
            cublasLtEpilogue_t::CUBLASLT_EPILOGUE_GELU_BIAS,
        );
        let pointer = |address: u64| without_provenance_mut::<c_void>(address as usize);
        // SAFETY: each value has its attribute's type and size. The buffers have the layouts' shapes, and
        // only this stream uses them until the wait.
        unsafe {
            check(lt.cublasLtMatmulDescCreate(&mut product, compute, cudaDataType::CUDA_R_32F))?;
            for (attribute, value, size) in [
                (Attribute::CUBLASLT_MATMUL_DESC_TRANSA, 1, 4),
                (
                    Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE,
                    epilogue.0.into(),
                    4,
                ),
                (Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias, 8),
            ] {
                check(lt.cublasLtMatmulDescSetAttribute(
                    product,
                    attribute,
                    value.to_le_bytes().as_ptr().cast(),
                    size,
                ))?;
            }
            for (layout, (rows, cols)) in layouts.iter_mut().zip([(k, n), (k, m), (n, m)]) {
                check(lt.cublasLtMatrixLayoutCreate(
                    layout,
                    cudaDataType::CUDA_R_16BF,
                    rows as u64,
                    cols as u64,
                    rows as i64,
                ))?;
            }
            let ([of_w, of_x, of_y], most) = (
                layouts,
                cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            );
            check(lt.cublasLtMatmulPreferenceCreate(&mut preference))?;
            check(lt.cublasLtMatmulPreferenceSetAttribute(
                preference,
                most,
                from_ref(&room).cast(),
                8,
            ))?;
            check(lt.cublasLtMatmulAlgoGetHeuristic(
                handle, product, of_w, of_x, of_y, of_y, preference, 1, &mut best, &mut found,
            ))?;
            let [one, zero] = [&1.0_f32, &0.0].map(|it| from_ref(it).cast());
            let time = b.time(&mut target, |it, _| {
                let y = pointer(it.address);
                check(lt.cublasLtMatmul(
                    handle,
                    product,
                    one,
                    pointer(weights),
                    of_w,
                    pointer(x),
                    of_x,
                    zero,
                    y,
                    of_y,
                    y,
                    of_y,
                    &best.algo,
                    pointer(workspace),
                    room,
                    raw.stream(),
                ))?;
                raw.synchronize()
            });
            check(lt.cublasLtMatmulPreferenceDestroy(preference))?;
            check(lt.cublasLtMatmulDescDestroy(product))?;
            layouts
                .into_iter()
                .try_for_each(|it| check(lt.cublasLtMatrixLayoutDestroy(it)))?;
            time
        }
    });
    b.compare(&ours, peer);
    Ok(())
}

/// The time inside the call with 16 rows, against that inside `gemm`.
pub fn host_time(b: &Bench) -> Result<()> {
    let layer = Layer::new([16, 3072, 768].map(|size| b.scale(size, 32)));
    let (inputs, queue) = (
        layer.place(b, bf16::from_f32)?,
        Queue::new(b.setup.device())?,
    );
    let time = |is_fused| {
        let mut target = layer.target(b, is_fused)?;
        target.poison(b, 0)?;
        let time = b.timer.sample(|_| {
            layer
                .run(&queue, &inputs, &mut target.buffer, is_fused)
                .map(Finish)
        })?;
        ensure!(target.is_right(b, 0)?, "wrong result");
        Ok(time)
    };
    b.compare(&vec![("", time(true)?)], Peer::new("our gemm", time(false)));
    Ok(())
}

/// A product with one scale for each input, against the same in `bf16`.
pub fn eight_bits(b: &Bench) -> Result<()> {
    let side = b.scale(4096, 32);
    let (layer, queue) = (Layer::new([side; 3]), Queue::new(b.setup.device())?);
    let ([(x, _), (weights, _), _], halves) = (
        layer.place(b, F8E4M3::from_f32)?,
        layer.place(b, bf16::from_f32)?,
    );
    let (mut target, scales) = (
        layer.target(b, false)?,
        [queue.upload(&[2.0])?, queue.upload(&[0.5])?],
    );
    let fusion = Fusion::new().scales(scales[0].as_slice(), scales[1].as_slice());
    let (x, weights) = (
        x.matrix(side, side)?,
        weights.matrix(side, side)?.transpose(),
    );
    let ours = b.time(&mut target, |it, _| {
        Ok(queue
            .gemm_fused(
                1.0,
                x,
                weights,
                0.0,
                it.buffer.matrix_mut(side, side)?,
                fusion,
            )?
            .wait()?)
    })?;
    let wide = b.time(&mut target, |it, _| {
        Ok(layer.run(&queue, &halves, &mut it.buffer, false)?.wait()?)
    });
    b.compare(&vec![("", ours)], Peer::new("our bf16 gemm", wide));
    Ok(())
}
