//! A plain loop in which transfers should hide behind compute.

use std::collections::VecDeque;
use std::ptr::without_provenance_mut;

use anyhow::Result;
use cuda_copy::{Buffer, Downloaded, Queue, Space};
use cuda_copy_tests::data::shuffled;

use super::gemm::{PLAIN, integers};
use crate::bench::Bench;
use crate::peers::check_blas;
use crate::rig::Target;
use crate::row::Figure;

/// Multiplies the first `depth` columns of a square input by as many rows of weights.
struct Layer {
    side: usize,
    depth: usize,
    weights: Buffer<f32>,
}

impl Layer {
    fn apply(&self, queue: &Queue, output: &mut Buffer<f32>, input: &Buffer<f32>) -> Result<()> {
        let Self { side, depth, .. } = *self;
        let a = input.matrix(side, side)?.submatrix(.., ..depth)?;
        let b = self.weights.matrix(side, side)?.submatrix(..depth, ..)?;
        queue.gemm(1.0, a, b, 0.0, output.matrix_mut(side, side)?)?;
        Ok(())
    }

    /// Sets the depth at which the product takes as long as the upload. Gives both times.
    fn calibrate(&mut self, b: &Bench, pinned: &Buffer<f32>) -> Result<[Figure; 2]> {
        let queue = &b.setup;
        let (mut input, mut output) = (queue.alloc(pinned.len())?, queue.alloc(pinned.len())?);
        let transfer = b
            .timer
            .sample(|_| Ok(queue.copy(&mut input, pinned)?.wait()?))?;
        let mut time = |layer: &Self| {
            b.timer.sample(|_| {
                layer.apply(queue, &mut output, &input)?;
                Ok(queue.synchronize()?)
            })
        };
        for _ in 0..2 {
            let depth = self.depth as f64 * transfer.value / time(self)?.value;
            self.depth = ((depth / 32.0).round() as usize * 32).clamp(32, self.side);
        }
        Ok([transfer, time(self)?])
    }

    /// Runs the loop, taking each result a few steps after it was asked for. Gives the last.
    fn stream(
        &self,
        queue: &Queue,
        inputs: &[(Buffer<f32>, u64)],
        steps: usize,
        turn: usize,
    ) -> Result<Option<Downloaded<f32>>> {
        const BEHIND: usize = 3;
        let mut results = VecDeque::new();
        for step in 0..steps {
            let input = queue.copy_to(Space::Device, &inputs[(turn + step) % 2].0)?;
            let mut output = queue.alloc(input.len())?;
            self.apply(queue, &mut output, &input)?;
            results.push_back(queue.download(&output)?);
            if results.len() > BEHIND
                && let Some(oldest) = results.pop_front()
            {
                oldest.wait()?;
            }
        }
        Ok(results
            .into_iter()
            .try_fold(None, |_, result| result.wait().map(Some))?)
    }
}

/// The time of an upload and a download at once, which no step of the pipeline can beat.
fn both_ways(b: &Bench, pinned: &Buffer<f32>, resident: &Buffer<f32>) -> Result<Figure> {
    let queue = Queue::new(b.setup.device())?;
    let mut up = queue.copy_to(Space::Device, pinned)?;
    let mut down = queue.copy_to(Space::Pinned, resident)?;
    b.timer.sample(|_| {
        queue.copy(&mut up, pinned)?;
        queue.copy(&mut down, resident)?;
        Ok(queue.synchronize()?)
    })
}

/// 64 MiB in from pinned memory, a product, and 64 MiB out. The figures are for one step.
pub fn pipeline(b: &Bench) -> Result<()> {
    let (side, steps) = (b.scale(4096, 64), b.scale(32, 6));
    let (len, bytes) = (side * side, side * side * size_of::<f32>());
    let [even, odd, weights] = [1, 2, 3].map(|seed| integers(len, seed));
    let inputs = [
        b.place(Space::Pinned, &even)?,
        b.place(Space::Pinned, &odd)?,
    ];
    let (on_device, weights_at) = b.place(Space::Device, &weights)?;
    let mut layer = Layer {
        side,
        depth: side / 2,
        weights: on_device,
    };
    let [transfer, product] = layer.calibrate(b, &inputs[0].0)?;
    b.record("-transfer", "", &transfer);
    b.record("-gemm", "", &product);
    b.record(
        "-both-ways",
        "",
        &both_ways(b, &inputs[0].0, &layer.weights)?,
    );

    // The whole product would take the CPU too long, so one element of each row and column stands in.
    let columns = shuffled(4, side);
    let is_right = |found: &[f32], turn: usize| {
        let input = [&even, &odd][(turn + steps - 1) % 2];
        columns.iter().enumerate().all(|(row, col)| {
            let terms = (0..layer.depth).map(|k| input[row * side + k] * weights[k * side + col]);
            found[row * side + col] == terms.sum::<f32>()
        })
    };

    let pool = b.setup.device().pool(Space::Device);
    let measured = b.ours(|queue| {
        b.setup.synchronize()?;
        pool.trim()?;
        let others = pool.usage()?.live;
        let step = |turn| layer.stream(queue, &inputs, steps, turn);
        let time = b.time_output(step, |last, turn| {
            Ok(last.is_some_and(|last| is_right(&last, turn)))
        })?;
        // The pool gives nothing back by itself, so what it holds now is its peak since the trim.
        let peak = pool.usage()?.reserved.saturating_sub(others);
        queue.synchronize()?;
        Ok((time.per(steps), Figure::memory(peak)))
    })?;
    let (times, peaks): (_, Vec<_>) = measured
        .into_iter()
        .map(|(setting, (time, peak))| ((setting, time), (setting, peak)))
        .unzip();

    let ((_input, input), (_output, output)) = (
        b.place(Space::Device, &even)?,
        b.place(Space::Device, &even)?,
    );
    let mut result = Target::new(b, Space::Pinned, len, is_right)?;
    let serial = b.raw("one raw stream", |raw| {
        let (cublas, handle) = raw.blas(false)?;
        let [x, w, y] =
            [input, weights_at, output].map(|at| without_provenance_mut::<f32>(at as usize));
        let (n, k) = (side as i32, layer.depth as i32);
        let time = b.time(&mut result, |result, turn| {
            for step in 0..steps {
                // SAFETY: every buffer holds `side` rows of `side`, and only this stream uses them
                // until the wait. cuBLAS is column-major, so the weights come first.
                unsafe {
                    raw.copy(input, inputs[(turn + step) % 2].1, bytes)?;
                    check_blas(cublas.cublasSgemm_v2(
                        handle, PLAIN, PLAIN, n, n, k, &1.0, w, n, x, n, &0.0, y, n,
                    ))?;
                    raw.copy(result.address, output, bytes)?;
                }
            }
            raw.synchronize()
        })?;
        Ok(time.per(steps))
    });
    b.compare(&times, serial);
    for (setting, peak) in peaks {
        b.record("-memory", setting, &peak);
    }
    Ok(())
}
