//! A layer of experts with its router. The host never learns which experts a token gets.

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Kernel, LaunchConfig, Module, Queue, bf16};

#[derive(Clone, Copy)]
pub struct Sizes {
    /// The values of a token.
    pub width: usize,
    /// The values inside an expert.
    pub hidden: usize,
    pub experts: usize,
    pub top_k: usize,
}

/// Each matrix has a row for each output, as a checkpoint stores it.
pub struct Weights<B> {
    /// `[experts, width]`
    pub router: B,
    /// `[experts, 2 × hidden, width]`: the gate's rows, and then the others.
    pub up: B,
    /// `[experts, width, hidden]`
    pub down: B,
}

pub struct Layer {
    sizes: Sizes,
    pub weights: Weights<Buffer<bf16>>,
    choose: Kernel,
    activate: Kernel,
}

impl Layer {
    pub fn new(queue: &Queue, sizes: Sizes, weights: &Weights<Vec<bf16>>) -> Result<Self> {
        ensure!(
            (1..=32).contains(&sizes.top_k),
            "a token takes 1 to 32 experts"
        );
        // SAFETY: the image is PTX text, which the driver checks.
        let module = unsafe { Module::load(queue.device(), include_str!("experts.ptx")) }?;
        Ok(Self {
            sizes,
            weights: Weights {
                router: queue.upload(&weights.router)?,
                up: queue.upload(&weights.up)?,
                down: queue.upload(&weights.down)?,
            },
            choose: module.kernel("choose")?,
            activate: module.kernel("activate")?,
        })
    }

    /// Enqueues the layer for the tokens of `x`. It is the same code whether it runs or is captured.
    pub fn forward(&self, q: &Queue, x: &Buffer<bf16>) -> Result<Buffer<bf16>> {
        let (
            Sizes {
                width,
                hidden,
                experts,
                top_k,
            },
            weights,
        ) = (self.sizes, &self.weights);
        let tokens = x.len() / width;
        let (x, rows) = (x.matrix(tokens, width)?, tokens * top_k);

        // The router gives each token `top_k` ids, and a share for each.
        let mut logits = q.alloc::<f32>(tokens * experts)?;
        let router = weights.router.matrix(experts, width)?.transpose();
        q.gemm(1.0, x, router, 0.0, logits.matrix_mut(tokens, experts)?)?;
        let (mut ids, mut shares) = (q.alloc::<u32>(rows)?, q.alloc::<bf16>(rows)?);
        let arguments = (
            &mut ids,
            &mut shares,
            &logits,
            u32::try_from(experts)?,
            top_k as u32,
        );
        // SAFETY: these are the kernel's parameters. Each block is a warp, and has one token's part of each buffer.
        unsafe {
            q.launch(
                &self.choose,
                LaunchConfig::new(u32::try_from(tokens)?, 32),
                arguments,
            )
        }?;

        // Each token fans out to a row for each of its experts.
        let mut both = q.alloc::<bf16>(rows * 2 * hidden)?;
        let up = weights.up.matrices(2 * hidden, width)?.transpose();
        q.gemm_routed(1.0, x, up, &ids, 0.0, both.matrix_mut(rows, 2 * hidden)?)?;
        let mut active = q.alloc::<bf16>(rows * hidden)?;
        let arguments = (&mut active, &both, u32::try_from(hidden)?);
        // SAFETY: these are the kernel's parameters, and each block has one row of each buffer.
        unsafe {
            q.launch(
                &self.activate,
                LaunchConfig::new(u32::try_from(rows)?, 256),
                arguments,
            )
        }?;

        // The rows keep their order, so the same ids take them back down.
        let mut each = q.alloc::<bf16>(rows * width)?;
        let down = weights.down.matrices(width, hidden)?.transpose();
        q.gemm_routed(
            1.0,
            active.matrix(rows, hidden)?,
            down,
            &ids,
            0.0,
            each.matrix_mut(rows, width)?,
        )?;

        // A token's result is its shares times its rows.
        let mut y = q.alloc::<bf16>(tokens * width)?;
        q.gemm_batched(
            1.0,
            shares.matrices(1, top_k)?,
            each.matrices(top_k, width)?,
            0.0,
            y.matrices_mut(1, width)?,
        )?;
        Ok(y)
    }
}
