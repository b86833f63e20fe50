//! Swapping blocks of a KV cache out and in, as the manual says to, beside a model's step.

use std::time::Instant;

use anyhow::{Result, ensure};
use cuda_copy::{Buffer, Graph, Queue, Space, bf16};
use cuda_copy_tests::data::shuffled;

use crate::bench::{Bench, Peer};
use crate::rig::POISON;
use crate::row::Figure;
use crate::{KIB, MIB};

/// A graph of `bf16` products, each with its own weights. It begins and ends by writing the cache's last block, as
/// attention would, so that a swap has to be ordered with it.
struct Model {
    graph: Graph,
    outputs: Buffer<bf16>,
    /// Each output's sum: the length of a row.
    sums: [usize; 2],
    _weights: Buffer<bf16>,
}

impl Model {
    fn new(b: &Bench, queue: &Queue, cache: &mut Buffer<u8>) -> Result<Self> {
        let (rows, narrow, wide, layers) =
            (32, b.scale(4096, 16), b.scale(14_336, 48), b.scale(128, 2));
        let (mut x, mut weights) = (
            queue.alloc(rows * wide)?,
            queue.alloc(layers * narrow * wide)?,
        );
        let mut outputs = queue.zeros::<bf16>(2 * rows * wide)?;
        queue.fill(&mut x, bf16::ONE)?;
        // Values that toggle bits as real ones do, and whose mean is 1.
        let values = [0.75, 1.25, 3.5, -1.5, 0.125, 1.875, -0.625, 2.625].map(bf16::from_f32);
        queue.fill(weights.as_slice_mut().cast()?, values)?;
        let tail = cache.len() - 256..;
        let (graph, ()) = queue.capture(|q| {
            q.fill(cache.slice_mut(tail.clone())?, 0)?;
            for (layer, weights) in weights.as_slice().chunks(narrow * wide)?.enumerate() {
                let [n, k] = [[wide, narrow], [narrow, wide]][layer % 2];
                let (x, y) = (
                    x.slice(..rows * k)?,
                    outputs.slice_mut(layer % 2 * rows * wide..)?,
                );
                let y = y.slice(..rows * n)?.matrix_mut(rows, n)?;
                q.gemm(
                    1.0,
                    x.matrix(rows, k)?,
                    weights.matrix(n, k)?.transpose(),
                    0.0,
                    y,
                )?;
            }
            q.fill(cache.slice_mut(tail)?, 1).map(drop)
        })?;
        Ok(Self {
            graph,
            outputs,
            sums: [narrow, wide],
            _weights: weights,
        })
    }

    fn is_right(&self, b: &Bench) -> Result<bool> {
        let found = b.setup.to_vec(&self.outputs)?;
        let halves = found.chunks(found.len() / 2).zip(self.sums);
        Ok(halves
            .into_iter()
            .all(|(half, sum)| half[..512].iter().all(|it| it.to_f32() == sum as f32)))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Swap {
    Out,
    In,
}

/// A cache, and a pool of pinned memory. Each has four times the blocks that move, and those are scattered in both.
struct Pools {
    cache: Buffer<u8>,
    host: Buffer<u8>,
    block: usize,
    /// The place of each block in the cache, and on the host.
    moved: Vec<(usize, usize)>,
}

/// The seconds for one swap.
#[derive(Default)]
struct Times {
    /// On the GPU, for two steps and all that the swap puts on the compute stream.
    steps: Vec<f64>,
    /// In the swap's calls.
    host: Vec<f64>,
}

impl Pools {
    /// Enqueues the swap between two steps, so that it runs beside one or both. The host works during the first.
    fn time(
        &mut self,
        queue: &Queue,
        model: &Model,
        swap: Option<Swap>,
        times: &mut Times,
    ) -> Result<()> {
        let (moved, block) = (self.moved.iter().copied(), self.block);
        let mut spare = queue.alloc::<u8>(moved.len() * block)?;
        let before = queue.stream().timestamp()?;
        queue.replay(&model.graph)?;
        let start = Instant::now();
        match swap {
            Some(Swap::Out) => drop(queue.copy_blocks(
                &mut self.host,
                &self.cache,
                block,
                moved.clone().map(|it| (it.1, it.0)),
            )?),
            Some(Swap::In) => drop(queue.copy_blocks(
                &mut spare,
                &self.host,
                block,
                moved.clone().map(|it| it.1).enumerate(),
            )?),
            None => {}
        }
        let mut host = start.elapsed();
        queue.replay(&model.graph)?;
        let mut steps = queue.stream().timestamp()?.duration_since(&before)?;
        if swap == Some(Swap::In) {
            // Steps go on until the blocks have arrived. The next one has them moved in first.
            spare.fence()?.wait()?;
            queue.replay(&model.graph)?;
            let (before, start) = (queue.stream().timestamp()?, Instant::now());
            queue.copy_blocks(
                &mut self.cache,
                &spare,
                block,
                moved.map(|it| it.0).zip(0..),
            )?;
            host += start.elapsed();
            steps += queue.stream().timestamp()?.duration_since(&before)?;
        }
        times.steps.push(steps.as_secs_f64());
        times.host.push(host.as_secs_f64());
        Ok(queue.synchronize()?)
    }

    fn have_the_same_blocks(&self, b: &Bench) -> Result<bool> {
        let (cache, host, len) = (b.setup.to_vec(&self.cache)?, self.host.view()?, self.block);
        Ok((self.moved.iter()).all(|&(a, b)| cache[a * len..][..len] == host[b * len..][..len]))
    }
}

/// 256 MiB in blocks of each size, beside a step over 15 GB of weights.
pub fn swap(b: &Bench, way: Swap) -> Result<()> {
    let bytes = b.scale(256 * MIB, MIB);
    let source = b.host.source(4 * bytes, 0);
    let queue = b.queue(Default::default())?;
    queue.warm_up()?;
    let mut pools = Pools {
        cache: queue.alloc(source.len() + 256)?,
        host: Buffer::new(queue.stream(), Space::Pinned, source.len())?,
        block: 0,
        moved: Vec::new(),
    };
    let model = Model::new(b, &queue, &mut pools.cache)?;
    for block in [64 * KIB, 16 * KIB, 4 * KIB] {
        let places = [1, 2].map(|seed| shuffled(seed, source.len() / block));
        pools.block = block;
        pools.moved = Vec::from_iter((0..bytes / block).map(|at| (places[0][at], places[1][at])));
        let (cache, host) = (
            pools.cache.slice_mut(..source.len())?,
            pools.host.as_slice_mut(),
        );
        let (dst, src) = if way == Swap::Out {
            (host, cache)
        } else {
            (cache, host)
        };
        queue.fill(dst, POISON)?;
        queue.write(src, source)?;

        let [mut first, mut with, mut alone] = [(); 3].map(|()| Times::default());
        pools.time(&queue, &model, Some(way), &mut first)?;
        for _ in 0..b.scale(9, 1) {
            pools.time(&queue, &model, None, &mut alone)?;
            pools.time(&queue, &model, Some(way), &mut with)?;
        }
        ensure!(
            pools.have_the_same_blocks(b)? && model.is_right(b)?,
            "wrong result"
        );
        let point = crate::args::size_name(block);
        // All the growth of both steps counts against one.
        let alone = Figure::seconds(alone.steps).per(2);
        let ours = Figure::seconds(Vec::from_iter(with.steps.iter().map(|it| it - alone.value)));
        b.compare_at(
            &point,
            &vec![("", ours)],
            Peer::new("the step alone", Ok(alone)),
        );
        b.record(
            &format!(" {point}, the host"),
            "",
            &Figure::seconds(with.host),
        );
    }
    Ok(())
}
