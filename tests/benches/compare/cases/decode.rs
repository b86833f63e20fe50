//! One step of the `decode` example's GPT-2, against the same launches and products made raw.

#[path = "../../../examples/decode/model.rs"]
mod model;
#[path = "../../../examples/decode/simulated.rs"]
pub mod simulated;

use std::ffi::c_void;
use std::ptr::{self, without_provenance_mut};

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Kernel, Pod, Space, bf16};
use cuda_sys::cublas::*;

use self::model::{ARGMAX_THREADS, Affine, Config, Model, THREADS, random_weights};
use crate::MIB;
use crate::bench::Bench;
use crate::peers::{Raw, check_blas};
use crate::race::Race;
use crate::rig::Answer;
use crate::row::Figure;

/// Every step is at this position, so that all contenders attend to as much.
const POSITION: usize = 64;
const WORKSPACE: usize = 32 * MIB;

fn config(b: &Bench) -> Config {
    Config {
        n_layer: b.scale(6, 2) as u16,
        n_head: b.scale(12, 2) as u16,
        n_embd: b.scale(768, 16) as u16,
        n_positions: b.scale(1024, 128) as u16,
        vocab_size: b.scale(50_257, 97) as u32,
        layer_norm_epsilon: 1e-5,
    }
}

fn generate(b: &Bench, config: Config) -> Result<Model<bf16>> {
    let mut values = random_weights();
    Model::new(&b.setup, config, |name, shape| {
        Ok(b.setup.upload(&values(name, shape))?)
    })
}

/// What the pool reserves for 32 graphs of the step.
pub fn memory(b: &Bench) -> Result<()> {
    const GRAPHS: usize = 32;
    const BATCH: usize = 16;
    let (config, pool) = (config(b), b.setup.device().pool(Space::Device));
    let model = generate(b, config)?;
    let (input, mut cache) = (b.setup.zeros(1 + BATCH)?, model.new_cache(&b.setup, BATCH)?);
    let expected = b
        .setup
        .to_vec(&model.step(&b.setup, &input, &mut cache)?.best)?;
    let reserved = || {
        pool.trim()?;
        anyhow::Ok(pool.usage()?.reserved)
    };
    let ours = b.ours(|queue| {
        let before = reserved()?;
        let graphs = (0..GRAPHS).map(|_| queue.capture(|q| model.step(q, &input, &mut cache)));
        let graphs = graphs.collect::<Result<Vec<_>>>()?;
        for (graph, prediction) in &graphs {
            queue.replay(graph)?;
            ensure!(queue.to_vec(&prediction.best)? == expected, "wrong result");
        }
        Ok(Figure::memory(reserved()?.saturating_sub(before)))
    })?;
    for (setting, figure) in ours {
        b.record("", setting, &figure);
    }
    Ok(())
}

/// Writes a token for each row, runs the step, and reads the next tokens.
pub fn step(b: &Bench, batch: usize, is_replayed: bool) -> Result<()> {
    let config = config(b);
    let (model, vocabulary) = (generate(b, config)?, config.vocab_size as usize);
    let (mut input, mut cache) = (
        b.setup.zeros::<u32>(1 + batch)?,
        model.new_cache(&b.setup, batch)?,
    );
    let words = |turn: usize| {
        let tokens = (0..batch).map(|row| (31 * turn + 7 * row) % vocabulary);
        Vec::from_iter([POSITION].into_iter().chain(tokens).map(|it| it as u32))
    };
    // Near a tie, another order of summing may choose another token.
    let is_right = |best: &[u32], turn| {
        let (input, mut cache) = (
            b.setup.upload(&words(turn))?,
            model.new_cache(&b.setup, batch)?,
        );
        let logits = b
            .setup
            .to_vec(&model.step(&b.setup, &input, &mut cache)?.logits)?;
        Ok(logits.chunks(vocabulary).zip(best).all(|(row, &best)| {
            let most = row.iter().copied().fold(f32::MIN, f32::max);
            row.get(best as usize).is_some_and(|&it| it >= 0.98 * most)
        }))
    };

    let (raw, step) = (b.raw_calls(), RawStep::new(b, &model, batch)?);
    let (host, host_at) = b.place(Space::Pinned, &words(0))?;
    let (blas @ (cublas, handle), raw_graph) = raw.with_context(|| {
        let blas @ (cublas, handle) = raw.blas(false)?;
        let exact = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle's next user sets its stream, which drops the workspace.
        unsafe {
            let workspace = without_provenance_mut(step.workspace as usize);
            check_blas(cublas.cublasSetWorkspace_v2(handle, workspace, WORKSPACE))?;
            check_blas(cublas.cublasSetMathMode(handle, exact))?;
        }
        // SAFETY: nothing runs until the graph is launched, as below.
        Ok((blas, raw.capture(|| unsafe { step.enqueue(raw, blas) })?))
    })?;
    // SAFETY: `host` has a word for the position and for each row, and each step is waited for.
    let peer = |best: &mut Answer<_>, turn| unsafe {
        let host = std::slice::from_raw_parts_mut(host_at as *mut u32, host.len());
        host.copy_from_slice(&words(turn));
        raw.copy(step.input, host_at, size_of_val(host))?;
        match is_replayed {
            true => raw_graph.launch()?,
            false => step.enqueue(raw, blas)?,
        }
        raw.copy(host_at, step.best, 4 * batch)?;
        raw.synchronize()?;
        best.0 = std::slice::from_raw_parts(host_at as *const u32, batch).to_vec();
        Ok(())
    };
    let race = Race {
        peer_name: if is_replayed { "raw graph" } else { "raw" },
        peer: Some(Box::new(peer)),
        moved: None,
    };
    let captured = (is_replayed.then(|| b.setup.capture(|q| model.step(q, &input, &mut cache))))
        .transpose()?;
    let outcome = b.race(
        &mut Answer(vec![0; batch], is_right),
        race,
        |queue, best, turn| {
            queue.write(&mut input, &words(turn))?;
            best.0 = match &captured {
                Some((graph, prediction)) => {
                    queue.replay(graph)?;
                    queue.to_vec(&prediction.best)?
                }
                None => queue.to_vec(&model.step(queue, &input, &mut cache)?.best)?,
            };
            Ok(())
        },
    );
    raw.with_context(|| {
        drop(raw_graph);
        // SAFETY: the handle is alive.
        check_blas(unsafe { cublas.cublasSetMathMode(handle, cublasMath_t::CUBLAS_DEFAULT_MATH) })
    })?;
    outcome.map(drop)
}

/// The step's memory, all allocated beforehand.
struct RawStep<'a> {
    model: &'a Model<bf16>,
    batch: u64,
    _memory: Vec<Buffer<u8>>,
    input: u64,
    best: u64,
    logits: u64,
    workspace: u64,
    /// The residual, its norm, a block's wide result, its mixed values, and its last product.
    temporaries: [u64; 5],
    /// The tokens' embeddings and the positions'.
    embeddings: [u64; 2],
    /// Each layer's cache, and the weights and biases of its parts in the order of their use.
    layers: Vec<(u64, [[u64; 2]; 6])>,
    last_norm: [u64; 2],
}

impl<'a> RawStep<'a> {
    fn new(b: &Bench, model: &'a Model<bf16>, batch: usize) -> Result<Self> {
        let mut memory = Vec::new();
        let mut zeros = |bytes| {
            memory.push(b.setup.zeros::<u8>(bytes)?);
            b.address(&memory[memory.len() - 1])
        };
        let both = |it: &Affine<bf16>| anyhow::Ok([b.address(&it.weight)?, b.address(&it.bias)?]);
        let mut layers = Vec::new();
        for it in &model.layers {
            let mut parts = [[0; 2]; 6];
            let all = [
                &it.attention_norm,
                &it.qkv,
                &it.attention_out,
                &it.mlp_norm,
                &it.up,
                &it.down,
            ];
            for (addresses, part) in parts.iter_mut().zip(all) {
                *addresses = both(part)?;
            }
            layers.push((zeros(4 * batch * model.positions.len())?, parts));
        }
        let row = 2 * batch * usize::from(model.config.n_embd);
        Ok(Self {
            model,
            batch: batch as u64,
            input: zeros(4 + 4 * batch)?,
            best: zeros(4 * batch)?,
            logits: zeros(4 * batch * model.config.vocab_size as usize)?,
            workspace: zeros(WORKSPACE)?,
            temporaries: [
                zeros(row)?,
                zeros(row)?,
                zeros(4 * row)?,
                zeros(row)?,
                zeros(row)?,
            ],
            embeddings: [b.address(&model.tokens)?, b.address(&model.positions)?],
            layers,
            last_norm: both(&model.last_norm)?,
            _memory: memory,
        })
    }

    /// # Safety
    ///
    /// `self` must outlive the work, and nothing else may use its memory meanwhile.
    unsafe fn enqueue(&self, raw: &Raw, (cublas, handle): (&Cublas, cublasHandle_t)) -> Result<()> {
        let (config, kernels, rows) = (self.model.config, &self.model.kernels, self.batch);
        let [heads, width, context] =
            [config.n_head, config.n_embd, config.n_positions].map(u64::from);
        let (vocabulary, epsilon) = (
            config.vocab_size.into(),
            config.layer_norm_epsilon.to_bits(),
        );
        // SAFETY: the arguments are those of `Model::step`, over memory of the same sizes.
        let launch = |kernel: &Kernel, sizes, arguments: &[u64]| unsafe {
            raw.launch(kernel, sizes, arguments)
        };
        // cuBLAS is column-major, so the weights come first. Only the logits use them transposed.
        let product = |out: u64, x: u64, weight: u64, [k, n]: [u64; 2]| {
            let half = cudaDataType::CUDA_R_16BF;
            let (op, leading, result) = match out == self.logits {
                true => (cublasOperation_t::CUBLAS_OP_T, k, cudaDataType::CUDA_R_32F),
                false => (cublasOperation_t::CUBLAS_OP_N, n, half),
            };
            let [out, x, weight] = [out, x, weight].map(|it| without_provenance_mut(it as usize));
            let [m, n, k, leading] = [rows, n, k, leading].map(|it| it as i32);
            // SAFETY: as for the launches.
            check_blas(unsafe {
                cublas.cublasGemmEx(
                    handle,
                    op,
                    super::gemm::PLAIN,
                    n,
                    m,
                    k,
                    scalar(&1.0_f32),
                    weight,
                    half,
                    leading,
                    x,
                    half,
                    k,
                    scalar(&0.0_f32),
                    out,
                    result,
                    n,
                    cublasComputeType_t::CUBLAS_COMPUTE_32F,
                    cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            })
        };

        let ([x, normed, wide, mixed, delta], [tokens, positions]) =
            (self.temporaries, self.embeddings);
        let (each_row, head) = ([rows, 1, THREADS.into(), 0], width / heads);
        let each_head = [heads, rows, THREADS.into(), 4 * (head + context)];
        let add_norm = |[delta, delta_bias]: [u64; 2], [gain, bias]: [u64; 2]| {
            let arguments = [
                normed,
                x,
                delta,
                delta_bias,
                gain,
                bias,
                width,
                epsilon.into(),
            ];
            launch(&kernels.add_norm, each_row, &arguments)
        };
        launch(
            &kernels.embed,
            each_row,
            &[x, tokens, positions, self.input, width, vocabulary, context],
        )?;
        let mut last = [0; 2];
        for &(cache, [first_norm, qkv, out, second_norm, up, down]) in &self.layers {
            add_norm(last, first_norm)?;
            product(wide, normed, qkv[0], [width, 3 * width])?;
            launch(
                &kernels.attend,
                each_head,
                &[mixed, cache, wide, qkv[1], self.input, head, context],
            )?;
            product(delta, mixed, out[0], [width, width])?;
            add_norm([delta, out[1]], second_norm)?;
            product(wide, normed, up[0], [width, 4 * width])?;
            launch(&kernels.bias_gelu, each_row, &[wide, up[1], 4 * width])?;
            product(delta, wide, down[0], [4 * width, width])?;
            last = [delta, down[1]];
        }
        add_norm(last, self.last_norm)?;
        product(self.logits, normed, tokens, [width, vocabulary])?;
        launch(
            &kernels.argmax,
            [rows, 1, ARGMAX_THREADS.into(), 0],
            &[self.best, self.logits, vocabulary],
        )
    }
}

fn scalar<T: Pod>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}
